//! A repository's files on this machine, laid out as restic has them. Beside them:
//!
//! ```text
//! removed/<kind>-<id>   a file that was deleted on purpose, and that a remote may still have
//! damaged/<id>          a pack that no longer matches its name
//! ```

use std::{
    fs::{self, DirBuilder, File},
    io::{self, ErrorKind, Write},
    ops::Range,
    os::unix::fs::{DirBuilderExt, FileExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::{self, SHA256};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::{Files, Id, Kind, in_hex};

/// Each refers only to those before it.
pub const KINDS: [Kind; 5] = [Kind::Key, Kind::Config, Kind::Pack, Kind::Index, Kind::Snapshot];
const PARTIAL: &str = ".partial-";
const REMOVED: &str = "removed";

/// One file of a repository.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Name(pub Kind, pub Id);

impl Name {
    /// From the repository's top.
    pub fn path(&self) -> String {
        let (folder, id) = (self.0.dirname(), self.1.to_hex());
        match self.0 {
            Kind::Config => folder.into(),
            Kind::Pack => format!("{folder}/{}/{}", &id.as_str()[..2], id.as_str()),
            _ => format!("{folder}/{}", id.as_str()),
        }
    }

    pub fn parse(path: &str) -> Option<Self> {
        let kind = KINDS.into_iter().find(|kind| path.split('/').next() == Some(kind.dirname()))?;
        let id = if kind == Kind::Config { Id::default() } else { path.rsplit('/').next()?.parse().ok()? };
        Some(Self(kind, id)).filter(|name| name.path() == path)
    }

    /// Every file but the configuration is named by its hash.
    fn is_of(&self, hash: digest::Digest) -> bool {
        self.0 == Kind::Config || in_hex(hash.as_ref()) == self.1.to_hex().as_str()
    }

    pub fn fits(&self, contents: &[u8]) -> bool {
        self.is_of(digest::digest(&SHA256, contents))
    }
}

/// None if there is no such folder.
pub fn entries(folder: &Path) -> Result<Vec<fs::DirEntry>> {
    match fs::read_dir(folder).and_then(Iterator::collect) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(Vec::new())
        }
        listed => listed.with_context(|| format!("cannot read {}", folder.display())),
    }
}

/// Private, and on the disk when this returns.
pub fn make(folder: &Path) -> io::Result<()> {
    if let Some(parent) = folder.parent().filter(|_| !folder.is_dir()) {
        make(parent)?;
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        File::open(parent)?.sync_all()?;
    }
    Ok(())
}

/// A file that is arriving. Dropped, it leaves nothing.
pub struct Draft(NamedTempFile, digest::Context);

impl Draft {
    pub fn path(&self) -> &Path {
        self.0.path()
    }
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.0.write(bytes)?;
        self.1.update(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Folder(pub PathBuf);

impl Folder {
    pub fn path(&self, name: Name) -> PathBuf {
        self.0.join(name.path())
    }

    pub fn names(&self, kind: Kind) -> Result<Vec<Name>> {
        Ok(self.list(kind)?.into_iter().map(|(id, _)| Name(kind, id)).collect())
    }

    pub fn draft(&self) -> Result<Draft> {
        let file = make(&self.0).and_then(|()| NamedTempFile::with_prefix_in(PARTIAL, &self.0));
        let file = file.with_context(|| format!("cannot write in {}", self.0.display()))?;
        file.as_file().lock()?;
        Ok(Draft(file, digest::Context::new(&SHA256)))
    }

    /// Since a name must fit its contents, no writer can change a file that is there.
    pub fn keep(&self, Draft(file, hash): Draft, name: Name) -> Result<()> {
        let path = self.path(name);
        ensure!(name.is_of(hash.finish()), "{} does not match its checksum", name.path());
        let keep = || {
            let folder = path.parent().unwrap_or(&self.0);
            make(folder)?;
            file.as_file().sync_all()?;
            file.persist(&path)?;
            File::open(folder)?.sync_all()
        };
        keep().with_context(|| format!("cannot write {}", path.display()))
    }

    /// Those of a process that was killed. One in use is locked.
    pub fn clear_drafts(&self) -> Result<()> {
        for entry in
            entries(&self.0)?.iter().filter(|it| it.file_name().to_string_lossy().starts_with(PARTIAL))
        {
            if File::open(entry.path()).is_ok_and(|file| file.try_lock().is_ok()) {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }

    fn tombstone(&self, name: Name) -> PathBuf {
        self.0.join(REMOVED).join(name.path().replace('/', "-"))
    }

    pub fn removed(&self) -> Result<Vec<Name>> {
        let name = |entry: &fs::DirEntry| Name::parse(&entry.file_name().to_str()?.replace('-', "/"));
        Ok(entries(&self.0.join(REMOVED))?.iter().filter_map(name).collect())
    }

    pub fn note_removal(&self, name: Name) -> Result<()> {
        make(&self.0.join(REMOVED))?;
        Ok(fs::write(self.tombstone(name), "")?)
    }

    pub fn forget_removal(&self, name: Name) -> Result<()> {
        match fs::remove_file(self.tombstone(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => Ok(removed?),
        }
    }

    /// Reads every pack, and moves those that are damaged out of the repository. Returns how many those were.
    pub fn set_damaged_aside(&self) -> Result<usize> {
        let mut damaged = self.names(Kind::Pack)?;
        damaged.retain(|name| fs::read(self.path(*name)).is_ok_and(|contents| !name.fits(&contents)));
        for name in &damaged {
            make(&self.0.join("damaged"))?;
            fs::rename(self.path(*name), self.0.join("damaged").join(name.1.to_hex().as_str()))?;
        }
        Ok(damaged.len())
    }
}

impl Files for Folder {
    fn list(&self, kind: Kind) -> Result<Vec<(Id, u32)>> {
        let top = self.0.join(kind.dirname());
        let files = match kind {
            Kind::Config => {
                return Ok(Vec::from_iter(top.metadata().map(|it| (Id::default(), it.len() as u32))));
            }
            Kind::Pack => entries(&top)?.iter().map(|it| entries(&it.path())).collect::<Result<Vec<_>>>()?,
            _ => vec![entries(&top)?],
        };
        let sized = |entry: &fs::DirEntry| {
            Some((entry.file_name().to_str()?.parse().ok()?, entry.metadata().ok()?.len().try_into().ok()?))
        };
        Ok(files.iter().flatten().filter_map(sized).collect())
    }

    fn read(&self, kind: Kind, id: &Id, part: Option<Range<u32>>) -> Result<Bytes> {
        let path = self.path(Name(kind, *id));
        let read = || {
            let Some(part) = part else { return fs::read(&path) };
            let file = File::open(&path)?;
            if u64::from(part.end) > file.metadata()?.len() {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            let mut bytes = vec![0; part.len()];
            file.read_exact_at(&mut bytes, part.start.into()).map(|()| bytes)
        };
        Ok(read().with_context(|| format!("cannot read {}", path.display()))?.into())
    }

    fn write(&self, kind: Kind, id: &Id, pieces: &[Bytes]) -> Result<()> {
        let mut draft = self.draft()?;
        let written = pieces.iter().try_for_each(|piece| draft.write_all(piece));
        written.with_context(|| format!("cannot write in {}", self.0.display()))?;
        self.keep(draft, Name(kind, *id))
    }

    /// The tombstone comes second, so none ever stands for a file that is still needed here.
    fn remove(&self, kind: Kind, id: &Id) -> Result<()> {
        let name = Name(kind, *id);
        match fs::remove_file(self.path(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            removed => removed.with_context(|| format!("cannot delete {}", self.path(name).display()))?,
        }
        self.note_removal(name)
    }
}
