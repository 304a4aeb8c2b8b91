//! Reading files as people save them, and writing files so that a crash never leaves half of one.

use std::{
    fs::{self, File, Permissions},
    io::{self, Read, Write},
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::Path,
};

use anyhow::{Context, bail};

/// The largest definition or config file.
const LARGEST_TEXT: u64 = 1 << 20;

pub const PRIVATE: u32 = 0o600;
pub const PUBLIC: u32 = 0o644;

pub const BOM: char = '\u{feff}';

/// A small UTF-8 file, as it stands.
pub fn read_verbatim(path: &Path) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(LARGEST_TEXT + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    if bytes.len() as u64 > LARGEST_TEXT {
        bail!("{} is larger than the limit of 1 MiB", path.display());
    }
    if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
        bail!("{} is saved as UTF-16; save it as UTF-8", path.display());
    }
    String::from_utf8(bytes).or_else(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = valid.iter().filter(|byte| **byte == b'\n').count() + 1;
        bail!("{}:{line}: this line is not UTF-8; save the file as UTF-8", path.display())
    })
}

/// A small UTF-8 file, less its byte order mark.
pub fn read_text(path: &Path) -> anyhow::Result<String> {
    Ok(read_verbatim(path)?.trim_start_matches(BOM).to_owned())
}

pub fn write_atomically(path: &Path, contents: impl AsRef<[u8]>, mode: u32) -> anyhow::Result<()> {
    let write = || -> io::Result<()> {
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(contents.as_ref())?;
        file.as_file().set_permissions(Permissions::from_mode(mode))?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        File::open(folder)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Makes the folder, and any missing above it, for its owner alone.
pub fn create_private_dir(path: &Path) -> anyhow::Result<()> {
    fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .with_context(|| format!("cannot create the folder {}", path.display()))
}
