//! Reading the files and folders that a definition's `files` name.

use std::{collections::BTreeMap, fs, io::Read, os::unix::fs::PermissionsExt, path::Path};

use anyhow::{Context, Result, ensure};

use mcp_proto::{
    spec::{FieldPath, InvalidField, MOST_FILE_BYTES, TOO_MANY_FILES},
    v1::{self, FileContents},
};

/// A link that leads in a circle ends here.
const DEEPEST: usize = 16;

/// Fills in the contents of every source. Relative ones start at `folder`.
pub fn read_all(spec: &mut v1::ServiceSpec, folder: &Path) -> Result<(), InvalidField> {
    let mut room = MOST_FILE_BYTES;
    for (position, component) in spec.components.iter_mut().enumerate() {
        for (index, mounted) in component.files.values_mut().enumerate() {
            let at = FieldPath::default().item("components", position).item("files", index);
            if mounted.source.is_empty() {
                return Err(at.invalid("name a file or folder beside the definition"));
            }
            read(&folder.join(&mounted.source), "", &mut mounted.entries, &mut room)
                .map_err(|error| at.invalid(format!("{error:#}")))?;
        }
    }
    Ok(())
}

fn read(
    path: &Path,
    name: &str,
    entries: &mut BTreeMap<String, FileContents>,
    room: &mut usize,
) -> Result<()> {
    let unreadable = || format!("cannot read {}", path.display());
    let metadata = fs::metadata(path).with_context(unreadable)?;
    *room = room.checked_sub(name.len()).context(TOO_MANY_FILES)?;
    if metadata.is_dir() {
        ensure!(name.matches('/').count() < DEEPEST, "{} is over {DEEPEST} folders deep", path.display());
        for entry in fs::read_dir(path).with_context(unreadable)? {
            let entry = entry.with_context(unreadable)?;
            let own = entry.file_name().into_string().ok();
            let own = own.with_context(|| format!("the name of {} is not UTF-8", entry.path().display()))?;
            read(&entry.path(), &if name.is_empty() { own } else { format!("{name}/{own}") }, entries, room)?;
        }
        return Ok(());
    }
    ensure!(metadata.is_file(), "{} is neither a file nor a folder", path.display());
    let mut data = Vec::new();
    fs::File::open(path)
        .and_then(|file| file.take(*room as u64 + 1).read_to_end(&mut data))
        .with_context(unreadable)?;
    *room = room.checked_sub(data.len()).context(TOO_MANY_FILES)?;
    entries.insert(
        name.to_owned(),
        FileContents { data, executable: metadata.permissions().mode() & 0o100 != 0 },
    );
    Ok(())
}
