//! Paths on the machine that has the compose file.

use std::{
    fs,
    path::{Component, Path, PathBuf},
};

use crate::variables::Variables;

/// A link that leads in a circle ends here.
const DEEPEST: usize = 12;
/// More than this are not configuration.
const MOST_ENTRIES: usize = 500;

/// Absolute, with no `.` or `..`. `.\conf`, as typed on Windows, is `./conf`.
pub fn resolve(path: &str, folder: &Path, variables: &Variables) -> PathBuf {
    let path = PathBuf::from(if path.starts_with('.') { path.replace('\\', "/") } else { path.into() });
    let whole = match (path.strip_prefix("~"), variables.get("HOME")) {
        (Ok(rest), Some(home)) => Path::new(home).join(rest),
        _ => folder.join(path),
    };
    let mut resolved = PathBuf::new();
    for part in whole.components() {
        match part {
            Component::ParentDir => drop(resolved.pop()),
            _ => resolved.push(part),
        }
    }
    resolved
}

/// What a file or folder holds.
#[derive(Default)]
pub struct Contents {
    /// As a service's `files` count them, with their names.
    pub bytes: usize,
    /// Each file that is not empty.
    pub texts: Vec<(PathBuf, String)>,
    entries: usize,
}

impl Contents {
    /// `None` if it takes more than `room`, or has anything but readable files and folders.
    pub fn of(path: &Path, room: usize) -> Option<Self> {
        let mut contents = Self::default();
        contents.add(path, Path::new(""), room).map(|()| contents)
    }

    fn add(&mut self, path: &Path, name: &Path, room: usize) -> Option<()> {
        let metadata = fs::metadata(path).ok()?;
        self.entries += 1;
        self.bytes += name.to_str().filter(|name| !name.contains(char::is_control))?.len();
        self.bytes += if metadata.is_file() { usize::try_from(metadata.len()).ok()? } else { 0 };
        if self.bytes > room || self.entries > MOST_ENTRIES || name.components().count() > DEEPEST {
            return None;
        }
        if metadata.is_dir() {
            let mut entries = fs::read_dir(path).ok()?.map(Result::ok);
            return entries
                .try_for_each(|it| it.and_then(|it| self.add(&it.path(), &name.join(it.file_name()), room)));
        }
        let data = metadata.is_file().then(|| fs::read(path).ok())??;
        self.texts.extend((!data.is_empty()).then(|| (path.into(), String::from_utf8_lossy(&data).into())));
        Some(())
    }
}
