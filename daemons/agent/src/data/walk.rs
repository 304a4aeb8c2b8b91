//! Going through a folder that a service may be changing. Each step is from an open folder and follows no
//! link, so nothing that the service does can lead outside.

use std::{
    ffi::OsStr,
    fs::{File, Metadata},
    ops::Range,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use rustix::{
    fs::{Dir, Mode, OFlags, SeekFrom, openat, seek},
    io::Errno,
};

const LONGEST_PATH: usize = 3800;

pub struct Found<'a> {
    pub folder: &'a File,
    pub name: &'a OsStr,
    /// From the top.
    pub path: &'a Path,
    pub metadata: Metadata,
}

#[derive(PartialEq)]
pub enum Then {
    Enter,
    PassOver,
}

/// `None` if it has gone, or has become something else.
fn open(folder: &File, name: &OsStr, flags: OFlags) -> Result<Option<File>> {
    match openat(folder, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()) {
        Err(Errno::NOENT | Errno::LOOP | Errno::NOTDIR | Errno::NXIO) => Ok(None),
        opened => Ok(Some(opened?.into())),
    }
}

/// `None` unless it is a plain file.
pub fn open_file(folder: &File, name: &OsStr) -> Result<Option<File>> {
    let is_plain = |file: &File| file.metadata().is_ok_and(|metadata| metadata.is_file());
    // Merely opening a pipe or a device has effects.
    if !open(folder, name, OFlags::PATH)?.as_ref().is_some_and(is_plain) {
        return Ok(None);
    }
    Ok(open(folder, name, OFlags::RDONLY | OFlags::NONBLOCK)?.filter(is_plain))
}

/// Visits all that is in `top`, in the order of their paths.
pub fn walk(top: &Path, visit: &mut dyn FnMut(&Found) -> Result<Then>) -> Result<()> {
    let folder = File::open(top).with_context(|| format!("cannot read {}", top.display()))?;
    descend(top, &folder, Path::new(""), visit)
}

fn descend(
    top: &Path,
    folder: &File,
    within: &Path,
    visit: &mut dyn FnMut(&Found) -> Result<Then>,
) -> Result<()> {
    let trouble = |path: &Path| format!("cannot read {}", top.join(path).display());
    let entries = match Dir::read_from(folder) {
        Err(Errno::NOENT) => return Ok(()),
        entries => entries.with_context(|| trouble(within))?,
    };
    let names = entries.map(|entry| entry.map(|it| it.file_name().to_owned()));
    let mut names = names.collect::<Result<Vec<_>, _>>().with_context(|| trouble(within))?;
    names.sort_unstable();
    for name in &names {
        let name = OsStr::from_bytes(name.to_bytes());
        if name == "." || name == ".." {
            continue;
        }
        let path = within.join(name);
        let mut look = || {
            ensure!(path.as_os_str().len() <= LONGEST_PATH, "its path is over {LONGEST_PATH} bytes long");
            let Some(handle) = open(folder, name, OFlags::PATH)? else { return Ok(None) };
            let found = Found { folder, name, path: &path, metadata: handle.metadata()? };
            if visit(&found)? == Then::PassOver || !found.metadata.is_dir() {
                return Ok(None);
            }
            open(folder, name, OFlags::RDONLY | OFlags::DIRECTORY)
        };
        if let Some(inner) = look().with_context(|| trouble(&path))? {
            descend(top, &inner, &path, visit)?;
        }
    }
    Ok(())
}

/// The room that a file's contents take up, which for a sparse one is less than its length.
pub fn allocated(metadata: &Metadata) -> u64 {
    metadata.len().min(metadata.blocks().saturating_mul(512))
}

/// The parts of the file's first `length` bytes that are not holes.
pub fn extents(file: &File, length: u64) -> Result<Vec<Range<u64>>> {
    let (mut extents, mut offset) = (Vec::new(), 0);
    while offset < length {
        let extent = seek(file, SeekFrom::Data(offset))
            .and_then(|start| Ok(start..seek(file, SeekFrom::Hole(start))?));
        let Range { start, end } = match extent {
            Err(Errno::NXIO) => break,
            extent => extent?,
        };
        extents.extend(Some(start..end.min(length)).filter(|it| !it.is_empty()));
        offset = end.max(start + 1);
    }
    Ok(extents)
}

/// The room that the files in `top` take up. A file with several names counts once.
pub fn measure(top: &Path) -> Result<u64> {
    let mut bytes = 0_u64;
    walk(top, &mut |Found { metadata, .. }| {
        if metadata.is_file() {
            bytes = bytes.saturating_add(allocated(metadata) / metadata.nlink().max(1));
        }
        Ok(Then::Enter)
    })?;
    Ok(bytes)
}
