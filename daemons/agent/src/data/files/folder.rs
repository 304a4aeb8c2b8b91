//! A service's data folder, held open. Its containers can change what is in it at any moment, so no path
//! is checked and then used: each is opened beneath the folder, or not at all.

use std::{
    ffi::OsString,
    fs::{self, File},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{ffi::OsStringExt, fs::MetadataExt},
    },
    path::{Component, Path, PathBuf},
};

use mcp_proto::{names::ServiceName, v1::FileLocation};
use rustix::{
    fs::{
        AtFlags, FileType, Gid, Mode, OFlags, Stat, Uid, fchmod, fchown, fstat, fsync, mkdirat, openat,
        readlinkat, renameat, statat, unlinkat,
    },
    io::Errno,
};
use serde::{Deserialize, Serialize};
use tonic::Status;

use super::beneath::{MOST_LINKS, beneath};
use crate::machine::mounts::MountRules;

const PERMISSIONS: u32 = 0o777;

/// A file's place in a data folder.
#[derive(Serialize, Deserialize)]
pub struct Location {
    root: PathBuf,
    /// Relative, with names only.
    inside: PathBuf,
}

fn outside(path: &Path, root: &Path) -> Status {
    Status::invalid_argument(format!(
        "{} leads outside the data folder {}; give a path inside it, with no \"..\" and no link that is \
         absolute or climbs out",
        path.display(),
        root.display()
    ))
}

/// An agent with no engine may not, and then the file is its own.
fn give_to_owner_of(file: impl AsFd, model: &Stat) {
    let _ = fchown(file, Some(Uid::from_raw(model.st_uid)), Some(Gid::from_raw(model.st_gid)));
}

impl Location {
    pub fn find(rules: &MountRules, location: &FileLocation) -> Result<Self, Status> {
        let service: ServiceName = location.service.parse()?;
        let forbidden = |error| Status::permission_denied(format!("{error:#}"));
        let root = rules.resolve(&service, Path::new("")).map_err(forbidden)?;
        let asked = Path::new(&location.path);
        let relative = asked.strip_prefix(rules.data_folder(&service)).unwrap_or(asked);
        let mut inside = PathBuf::new();
        for part in relative.components() {
            match part {
                Component::Normal(name) => inside.push(name),
                Component::CurDir => {}
                _ => return Err(outside(asked, &root)),
            }
        }
        if inside.as_os_str().is_empty() || location.path.contains('\0') {
            return Err(Status::invalid_argument(format!("{:?} is not the path of a file", location.path)));
        }
        Ok(Self { root, inside })
    }

    pub fn path(&self) -> PathBuf {
        self.root.join(&self.inside)
    }

    fn explain(&self, verb: &str, errno: Errno) -> Status {
        let path = self.path();
        let path = path.display();
        match errno {
            Errno::XDEV => outside(&self.inside, &self.root),
            Errno::NOENT => Status::not_found(format!("there is no {path}")),
            Errno::ISDIR => Status::invalid_argument(format!("{path} is a folder; name a file in it")),
            Errno::NXIO => Status::invalid_argument(format!("{path} is not a regular file")),
            _ => Status::failed_precondition(format!("cannot {verb} {path}: {errno}")),
        }
    }

    fn open_root(&self) -> Result<OwnedFd, Errno> {
        rustix::fs::open(&self.root, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
    }

    /// With its permission bits and its size.
    pub fn open(&self) -> Result<(File, u32, u64), Status> {
        let open = || {
            // Opening a pipe would wait and opening a device may act, so the first look opens nothing.
            let root = self.open_root()?;
            check_regular(&fstat(beneath(&root, &self.inside, OFlags::PATH)?)?)?;
            let file = beneath(&root, &self.inside, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)?;
            check_regular(&fstat(&file)?).map(|()| File::from(file))
        };
        let file = open().map_err(|errno| self.explain("read", errno))?;
        let facts = file.metadata()?;
        Ok((file, facts.mode() & PERMISSIONS, facts.len()))
    }

    /// Makes the folders that are missing, each for the owner of the one above.
    fn make_folders(&self, root: &OwnedFd) -> Result<(), Errno> {
        let (mut above, mut path) = (beneath(root, Path::new(""), OFlags::DIRECTORY)?, PathBuf::new());
        for name in self.inside.parent().into_iter().flatten() {
            path.push(name);
            let is_new = match mkdirat(&above, name, Mode::from_raw_mode(0o755)) {
                Err(Errno::EXIST) => false,
                made => made.map(|()| true)?,
            };
            let folder = beneath(root, &path, OFlags::DIRECTORY)?;
            if is_new {
                give_to_owner_of(&folder, &fstat(&above)?);
            }
            above = folder;
        }
        Ok(())
    }

    /// The folder and the name that a write lands on, and whose it should be. A link stays a link.
    fn destination(&self, root: &OwnedFd) -> Result<(OwnedFd, OsString, Stat), Errno> {
        let mut path = self.inside.clone();
        for _ in 0..MOST_LINKS {
            let (above, name) = path.parent().zip(path.file_name()).ok_or(Errno::ISDIR)?;
            let folder = beneath(root, above, OFlags::DIRECTORY)?;
            let owner = match statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => fstat(&folder)?,
                Ok(old) if FileType::from_raw_mode(old.st_mode) == FileType::Symlink => {
                    let target = readlinkat(&folder, name, Vec::new())?.into_bytes();
                    path = above.join(OsString::from_vec(target));
                    continue;
                }
                old => old.and_then(|old| check_regular(&old).map(|()| old))?,
            };
            return Ok((folder, name.to_owned(), owner));
        }
        Err(Errno::LOOP)
    }

    pub fn draft(&self) -> Result<(Draft, File), Status> {
        fs::create_dir_all(&self.root).map_err(|error| {
            Status::failed_precondition(format!("cannot create the folder {}: {error}", self.root.display()))
        })?;
        let draft = || {
            let root = self.open_root()?;
            self.make_folders(&root)?;
            let (folder, name, owner) = self.destination(&root)?;
            let passing = format!(".mcp-push-{:016x}", fastrand::u64(..));
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let file = openat(&folder, &passing, flags, Mode::from_raw_mode(0o600))?;
            give_to_owner_of(&file, &owner);
            Ok((Draft { folder, passing, name }, file.into()))
        };
        draft().map_err(|errno| self.explain("write", errno))
    }
}

fn check_regular(file: &Stat) -> Result<(), Errno> {
    match FileType::from_raw_mode(file.st_mode) {
        FileType::RegularFile => Ok(()),
        FileType::Directory => Err(Errno::ISDIR),
        _ => Err(Errno::NXIO),
    }
}

/// A file under a passing name. It is removed when dropped, unless it has taken its place.
pub struct Draft {
    folder: OwnedFd,
    passing: String,
    name: OsString,
}

impl Draft {
    pub fn commit(self, file: &File, mode: u32) -> std::io::Result<()> {
        fchmod(file, Mode::from_raw_mode(mode & PERMISSIONS))?;
        file.sync_all()?;
        renameat(&self.folder, &self.passing, &self.folder, &self.name)?;
        Ok(fsync(&self.folder)?)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = unlinkat(&self.folder, &self.passing, AtFlags::empty());
    }
}
