//! Where a service's data is on the disk, and moving it there so that a crash loses nothing.
//!
//! ```text
//! <data root>/<service>                 its data
//! <data root>/.aside/<service>/<time>   data that it had
//! <data root>/.work/<service>           the staging: a folder being unpacked, or copies for a snapshot
//! ```

use std::{
    fs::{self, File, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant, UNIX_EPOCH},
};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use mcp_proto::{
    files::create_private_dir,
    internal::{AsideFolder, DataSurvey},
    names::{ServiceName, or_empty},
    size::Size,
};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::{Deserialize, Serialize};

use super::{shown, walk};
use crate::{config::AgentConfig, machine::mounts::MountRules};

pub const STAGING: &str = ".work";
/// A new folder's name is this and its inode. Once they differ, a swap has put the old data there.
const NEW: &str = "new-";
/// For an earlier helper to clear up.
const STAGING_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Serialize, Deserialize)]
pub struct Layout {
    folder: PathBuf,
    /// The folder's real path, which differs if it is a link.
    pub contents: PathBuf,
    aside: PathBuf,
    staging: PathBuf,
    min_free: Size,
    /// Some of the service runs as the agent's own user.
    pub has_processes: bool,
}

fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let listed = fs::read_dir(folder).and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
    match listed {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        listed => listed.with_context(|| format!("cannot read {}", folder.display())),
    }
}

fn has_anything(folder: &Path) -> Result<bool> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        all => Ok(all.with_context(|| format!("cannot read {}", folder.display()))?.next().is_some()),
    }
}

/// Anything but empty folders, which are all that a failed first deploy leaves.
fn has_files(folder: &Path) -> Result<bool> {
    let mut folders = vec![folder.to_owned()];
    while let Some(folder) = folders.pop() {
        for path in entries(&folder)? {
            if !path.symlink_metadata()?.is_dir() {
                return Ok(true);
            }
            folders.push(path);
        }
    }
    Ok(false)
}

/// Whatever it is, if it is there at all. No link is followed.
pub fn remove(path: &Path) -> io::Result<()> {
    fn unlock(folder: &Path) -> io::Result<()> {
        fs::set_permissions(folder, Permissions::from_mode(0o700))?;
        let mut inner = fs::read_dir(folder)?.flatten();
        inner.try_for_each(|entry| if entry.file_type()?.is_dir() { unlock(&entry.path()) } else { Ok(()) })
    }
    match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Ok(found) if found.is_dir() => {
            fs::remove_dir_all(path).or_else(|_| unlock(path).and_then(|()| fs::remove_dir_all(path)))
        }
        _ => fs::remove_file(path),
    }
}

/// A rename keeps it. An inode's number is soon used again, so its time of birth counts too, where there is one.
pub fn id_of(folder: &Path) -> Result<u64> {
    let metadata = folder.symlink_metadata()?;
    let born =
        metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
    Ok(metadata.ino() ^ (born.as_nanos() as u64).rotate_left(32))
}

/// Makes a change to the name `path` last.
fn sync_name(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
}

impl Layout {
    /// Refuses a name under which a daemon keeps its own state.
    pub fn of(config: &AgentConfig, service: &ServiceName) -> Result<Self> {
        let rules = MountRules::of(config);
        let folder = rules.data_folder(service);
        let beside = |name| rules.resolve(service, &folder.with_file_name(name).join(service.as_str()));
        Ok(Self {
            contents: rules.resolve(service, Path::new(""))?,
            aside: beside(".aside")?,
            staging: beside(STAGING)?,
            min_free: config.agent.min_free,
            has_processes: false,
            folder,
        })
    }

    fn free_bytes(&self) -> Result<u64> {
        let disk = self.folder.ancestors().skip(1).find_map(|folder| rustix::fs::statvfs(folder).ok());
        let disk = disk.context("cannot measure the data root's disk")?;
        Ok((disk.f_bavail * disk.f_frsize).saturating_sub(self.min_free.0))
    }

    pub fn check_room(&self, bytes: u64) -> Result<()> {
        ensure!(
            self.free_bytes()? >= bytes,
            "the disk of {} would have less than [agent] min_free ({}) left; free some space",
            self.folder.display(),
            self.min_free
        );
        Ok(())
    }

    /// A rename would carry off a link without its data, or a mount with another disk's.
    pub fn check_movable(&self) -> Result<()> {
        let folder = shown(&self.folder);
        ensure!(!self.folder.is_symlink(), "{folder} is a symbolic link, so it has to be moved by hand");
        let mounts = fs::read("/proc/self/mountinfo").unwrap_or_default();
        for point in String::from_utf8_lossy(&mounts).lines().filter_map(|line| line.split(' ').nth(4)) {
            let point = point.replace("\\040", " ");
            if [&self.folder, &self.aside].iter().any(|folder| Path::new(&point).starts_with(folder)) {
                bail!("{point} is a mount point, so it has to be moved by hand; or unmount it");
            }
        }
        Ok(())
    }

    /// Zero if there is nothing at that path of the data folder.
    pub fn id_at(&self, path: &Path) -> Result<u64> {
        let _no_other_helper = self.staging_if_used()?;
        Ok(id_of(&self.folder.join(path)).unwrap_or(0))
    }

    pub fn survey(&self) -> Result<DataSurvey> {
        let has_data = has_anything(&self.contents)?;
        let mut aside = entries(&self.aside)?;
        aside.sort();
        let measured = |path: &PathBuf| AsideFolder {
            path: shown(path),
            bytes: path
                .symlink_metadata()
                .map_or(0, |it| if it.is_dir() { walk::measure(path).unwrap_or(0) } else { it.len() }),
        };
        Ok(DataSurvey {
            path: shown(&self.folder),
            exists: self.contents.exists(),
            has_data,
            has_files: has_files(&self.contents)?,
            bytes: if has_data { walk::measure(&self.contents)? } else { 0 },
            free_bytes: self.free_bytes()?,
            aside: aside.iter().map(measured).collect(),
            immovable: or_empty(self.check_movable().err()),
        })
    }

    /// Returns where `old` went. An empty one is just removed.
    fn put_aside(&self, old: &Path) -> Result<Option<PathBuf>> {
        let put = || {
            if old.symlink_metadata().ok().is_none_or(|it| it.is_dir()) && !has_anything(old)? {
                return Ok(remove(old).map(|()| None)?);
            }
            create_private_dir(&self.aside)?;
            self.aside.ancestors().take(2).try_for_each(sync_name)?;
            let time = Timestamp::now().strftime("%Y%m%dT%H%M%SZ").to_string();
            let names = [time.clone()].into_iter().chain((2..).map(|count| format!("{time}.{count}")));
            let path =
                names.map(|name| self.aside.join(name)).find(|path| !path.exists()).unwrap_or_default();
            fs::rename(old, &path)?;
            sync_name(&path).and(sync_name(old))?;
            anyhow::Ok(Some(path))
        };
        put().with_context(|| format!("cannot set {} aside", old.display()))
    }

    pub fn set_aside(&self) -> Result<Option<PathBuf>> {
        self.check_movable()?;
        let _no_other_chore = self.staging_if_used()?;
        self.put_aside(&self.folder)
    }

    pub fn remove_aside(&self, name: &str) -> Result<()> {
        self.check_movable()?;
        let path = entries(&self.aside)?.into_iter().find(|path| path.file_name() == Some(name.as_ref()));
        let path =
            path.with_context(|| format!("nothing named {name:?} is set aside; see `mcp aside list`"))?;
        remove(&path).with_context(|| format!("cannot delete {}", path.display()))
    }

    pub fn erase(&self) -> Result<()> {
        self.check_movable()?;
        let _no_other_chore = self.staging_if_used()?;
        for path in [&self.folder, &self.aside] {
            remove(path).with_context(|| format!("cannot delete {}", path.display()))?;
        }
        Ok(())
    }

    /// It makes nothing, so it works on a full disk.
    fn staging_if_used(&self) -> Result<Option<Staging<'_>>> {
        self.staging.exists().then(|| self.staging()).transpose()
    }

    /// Waits for any other helper to leave it, and clears what a killed one left.
    pub fn staging(&self) -> Result<Staging<'_>> {
        let (path, began) = (&self.staging, Instant::now());
        if let Some(root) = self.folder.parent() {
            fs::create_dir_all(root).with_context(|| format!("cannot create {}", root.display()))?;
        }
        loop {
            create_private_dir(path)?;
            // Whoever had the lock removes the folder, so the one that was opened may be gone.
            let is_current = |lock: &File| lock.metadata().is_ok_and(|folder| folder.nlink() > 0);
            if let Some(lock) = File::open(path).ok().filter(|it| it.try_lock().is_ok() && is_current(it)) {
                let staging = Staging { layout: self, path, _lock: lock };
                return staging.clear().map(|()| staging);
            }
            ensure!(began.elapsed() < STAGING_PATIENCE, "other work holds {}; try again", path.display());
            sleep(Duration::from_millis(50));
        }
    }
}

/// Room to work in, on the data's file system. It is cleared when dropped.
pub struct Staging<'a> {
    layout: &'a Layout,
    pub path: &'a Path,
    _lock: File,
}

impl Staging<'_> {
    pub fn new_folder(&self) -> Result<PathBuf> {
        let unnamed = self.path.join("unnamed");
        fs::create_dir(&unnamed)?;
        let path = self.path.join(format!("{NEW}{}", unnamed.metadata()?.ino()));
        fs::rename(unnamed, &path)?;
        Ok(path)
    }

    /// In one step, so that the service always has a whole folder. Returns where the old one went.
    pub fn swap_in(&self, new: &Path) -> Result<Option<PathBuf>> {
        let folder = &self.layout.folder;
        let how = if has_anything(folder)? { RenameFlags::EXCHANGE } else { RenameFlags::empty() };
        renameat_with(CWD, new, CWD, folder, how)
            .with_context(|| format!("cannot swap the new folder with {}", folder.display()))?;
        sync_name(folder)?;
        self.layout.put_aside(new).context("the data was replaced")
    }

    /// As [`Self::swap_in`], for what is at `only` in both. Where its folder is missing, that comes with it.
    pub fn swap_part_in(&self, new: &Path, only: &Path) -> Result<Option<PathBuf>> {
        let (mut part, mut names) = (PathBuf::new(), only.iter());
        let how = loop {
            let there = self.layout.folder.join(&part);
            match (there.symlink_metadata(), names.next()) {
                (Err(error), _) if error.kind() == ErrorKind::NotFound => break RenameFlags::NOREPLACE,
                (found, None) => break found.map(|_| RenameFlags::EXCHANGE)?,
                (found, Some(name)) => {
                    ensure!(found?.is_dir(), "{} is no longer a folder; restore that too", there.display());
                    part.push(name);
                }
            }
        };
        ensure!(part.parent().is_some(), "there is no data folder; restore all of it");
        let (from, to) = (new.join(&part), self.layout.folder.join(&part));
        let held = self.path.join(format!("{NEW}{}", from.symlink_metadata()?.ino()));
        fs::rename(from, &held)?;
        renameat_with(CWD, &held, CWD, &to, how)
            .with_context(|| format!("cannot replace {}", to.display()))?;
        sync_name(&to)?;
        self.layout.put_aside(&held).context("the data was replaced")
    }

    fn clear(&self) -> Result<()> {
        for path in entries(self.path)? {
            let named = path.file_name().and_then(|name| name.to_str()?.strip_prefix(NEW)?.parse().ok());
            let inode = path.symlink_metadata()?.ino();
            if named.is_some_and(|named: u64| named != inode) {
                self.layout.put_aside(&path)?;
            } else {
                remove(&path).with_context(|| format!("cannot delete {}", path.display()))?;
            }
        }
        Ok(())
    }
}

impl Drop for Staging<'_> {
    fn drop(&mut self) {
        // What stays is cleared, or reported, by the next to come.
        let _ = self.clear();
        let _ = fs::remove_dir(self.path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place_with_data(root: &Path) -> Layout {
        let [folder, aside, staging] = ["app", ".aside/app", ".work/app"].map(|name| root.join(name));
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join("file"), "old").unwrap();
        Layout { contents: folder.clone(), folder, aside, staging, min_free: Size(0), has_processes: false }
    }

    fn held(layout: &Layout) -> (String, Vec<String>) {
        let read = |folder: &PathBuf| fs::read_to_string(folder.join("file")).unwrap();
        (read(&layout.folder), entries(&layout.aside).unwrap().iter().map(read).collect())
    }

    #[test]
    fn clearing_up_after_a_kill_deletes_an_unused_folder_and_keeps_a_replaced_one() {
        let root = tempfile::tempdir().unwrap();
        let layout = place_with_data(root.path());
        for (was_swapped, wanted) in [(false, ("old", vec![])), (true, ("new", vec!["old".to_owned()]))] {
            let killed = layout.staging().unwrap();
            let new = killed.new_folder().unwrap();
            fs::write(new.join("file"), "new").unwrap();
            if was_swapped {
                renameat_with(CWD, &new, CWD, &layout.folder, RenameFlags::EXCHANGE).unwrap();
            }
            killed._lock.unlock().unwrap();
            std::mem::forget(killed);

            drop(layout.staging().unwrap());
            assert_eq!((held(&layout), layout.staging.exists()), ((wanted.0.into(), wanted.1), false));
        }
    }

    #[test]
    fn setting_aside_and_erasing_can_be_repeated_and_follow_no_link() {
        let root = tempfile::tempdir().unwrap();
        let layout = place_with_data(root.path());
        let old = layout.set_aside().unwrap().unwrap();
        assert_eq!(layout.set_aside().unwrap(), None);
        let survey = layout.survey().unwrap();
        assert_eq!((survey.exists, survey.aside), (false, vec![AsideFolder { path: shown(&old), bytes: 3 }]));

        std::os::unix::fs::symlink(&old, &layout.folder).unwrap();
        assert!(layout.erase().is_err() && old.join("file").exists());
        fs::remove_file(&layout.folder).unwrap();
        layout.erase().and(layout.erase()).unwrap();
        assert!(!layout.aside.exists());
    }
}
