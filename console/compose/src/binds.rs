//! What becomes of a mount of a path: a path on the node, `files`, or a volume in the data folder.
//! Paths that overlap on this machine still do afterwards.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::{
    document::Key,
    mount_forms::{Request, requests},
    paths::Contents,
};

/// What a service's `files` may hold.
pub const FILE_ROOM: usize = 1 << 20;
const MOST_BINDS: usize = 1000;
/// A path with one of these words in it is probably written to.
const DATA_WORDS: [&str; 14] = [
    "data", "db", "database", "lib", "log", "logs", "cache", "uploads", "storage", "backup", "backups",
    "media", "tmp", "run",
];

/// All of a project's.
pub struct Binds<'a> {
    folder: &'a Path,
    on_node: Vec<PathBuf>,
    /// Those that can't be `files`.
    data: Vec<PathBuf>,
}

fn overlap(a: &Path, b: &Path) -> bool {
    a.starts_with(b) || b.starts_with(a)
}

impl<'a> Binds<'a> {
    pub fn survey(folder: &'a Path, services: &[(&str, Key)]) -> Result<Self> {
        let mut all = Vec::new();
        for (_, service) in services {
            let binds = requests(service)?.into_iter().filter(|it| it.kind == "bind");
            all.extend(binds.map(|request| (request.key.resolve(&request.source), request)));
        }
        ensure!(all.len() <= MOST_BINDS, "the services mount more than the limit of {MOST_BINDS} paths");
        // `$PWD/conf` is beside the compose file, however it is spelled.
        let (absolute, local): (Vec<_>, Vec<_>) = all.into_iter().partition(|(path, request)| {
            request.source.starts_with('/') && (folder.parent().is_none() || !path.starts_with(folder))
        });
        let mut binds =
            Self { folder, on_node: absolute.into_iter().map(|it| it.0).collect(), data: Vec::new() };
        let is_read_elsewhere = |path: &Path| {
            path.is_dir() && local.iter().any(|(other, it)| it.is_read_only() && other.starts_with(path))
        };
        let data = local.iter().filter(|(path, request)| {
            binds.as_configuration(path, request, FILE_ROOM).is_err()
                || (!request.is_read_only() && is_read_elsewhere(path))
        });
        binds.data = data.map(|(path, _)| path.clone()).collect();
        let shared = Vec::from_iter(local.iter().map(|it| it.0.clone()).filter(|path| binds.is_shared(path)));
        binds.data.extend(shared);
        Ok(binds)
    }

    pub fn is_on_node(&self, path: &Path) -> bool {
        // A monitor's mount of / says nothing of where the others' data should be.
        let is_beside = |other: &PathBuf| !overlap(other, self.folder) && overlap(other, path);
        self.on_node.iter().any(|other| other == path || is_beside(other))
    }

    fn is_shared(&self, path: &Path) -> bool {
        self.data.iter().any(|data| !self.folder.starts_with(data) && overlap(data, path))
    }

    /// What `files` would hold, or why the mount can't be that.
    pub fn as_files(&self, path: &Path, request: &Request, room: usize) -> Result<Contents, &'static str> {
        let contents = self.as_configuration(path, request, room)?;
        if self.is_shared(path) { Err("it shares its data with another mount") } else { Ok(contents) }
    }

    fn as_configuration(
        &self,
        path: &Path,
        request: &Request,
        room: usize,
    ) -> Result<Contents, &'static str> {
        if !path.exists() {
            return Err("it does not exist here");
        }
        if request.is_marked_writable {
            return Err("it is written to");
        }
        if self.folder.starts_with(path) {
            return Err("it holds the whole project, which belongs in an image");
        }
        let contents = Contents::of(path, room).ok_or("it is too large for `files`, or unreadable")?;
        let target = &request.target;
        let words = format!("{}/{target}", path.file_name().unwrap_or_default().display()).to_lowercase();
        let is_named_as_data =
            target == "/config" || words.split(['/', '-', '_', '.']).any(|it| DATA_WORDS.contains(&it));
        let is_binary = contents.texts.iter().any(|(_, text)| text.contains('\0'));
        let is_data = contents.texts.is_empty() || is_binary || (path.is_dir() && is_named_as_data);
        if is_data && !request.is_read_only() { Err("it looks like data") } else { Ok(contents) }
    }

    /// The path that gets an entry of the data folder, with `path` in it.
    pub fn top_of<'p>(&self, path: &'p Path) -> &'p Path {
        let is_top = |it: &&Path| it.parent() == Some(self.folder) || self.data.iter().any(|data| data == it);
        path.ancestors().filter(is_top).last().unwrap_or(path)
    }

    pub fn is_project(&self, path: &Path) -> bool {
        path == self.folder
    }
}
