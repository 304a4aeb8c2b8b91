//! Watching the services folder, and the files that its definitions mount.

use std::{
    collections::BTreeMap,
    fs, iter,
    os::{fd::OwnedFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use mcp_client::workspace::folder::{Folder, Stamp};
use mcp_proto::names::ServiceName;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::{
    sync::{Notify, mpsc::Sender},
    task::spawn_blocking,
    time::{sleep, timeout},
};

use crate::{event::Event, model::DefinitionFile};

const POLL: Duration = Duration::from_millis(400);
/// The kernel tells of a save in the folder itself. A link's target, a mounted file and a network file system need
/// a look at every file, which waits one poll for each so many of them.
const FILES_FOR_EACH_POLL: usize = 32;
const MANY_FILES: usize = 256;
const MOST_POLLS: usize = 150;
/// Ends the walk of a folder that has come to hold a link to itself.
const MOST_MOUNTED: usize = 10_000;

/// Each file's path, time, length and mode.
type Marks = Vec<(PathBuf, Option<SystemTime>, u64, u32)>;

struct Known {
    stamp: Stamp,
    file: DefinitionFile,
    sources: Vec<PathBuf>,
    /// Taken before the sources were read, so that no save goes unseen.
    marks: Marks,
}

fn marks_of(sources: &[PathBuf]) -> Marks {
    let (mut unseen, mut marks) = (sources.to_vec(), Marks::new());
    while let Some(path) = unseen.pop().filter(|_| marks.len() < MOST_MOUNTED) {
        let Ok(metadata) = fs::metadata(&path) else { continue };
        if metadata.is_dir() {
            unseen.extend(fs::read_dir(&path).into_iter().flatten().flatten().map(|entry| entry.path()));
        }
        marks.push((path, metadata.modified().ok(), metadata.len(), metadata.permissions().mode()));
    }
    marks
}

/// An invalid one is always read again: the file that it lacks may have come, and has no mark.
fn refresh(folder: &Folder, name: &ServiceName, stamp: Stamp, before: Option<&Known>) -> Option<Known> {
    let marks = marks_of(before.map_or(&[], |it| &it.sources));
    if before.is_some_and(|it| {
        matches!(it.file, DefinitionFile::Valid(_)) && it.stamp == stamp && it.marks == marks
    }) {
        return None;
    }
    let loaded = folder.load(name);
    let mounted = loaded.iter().flat_map(|it| &it.spec.components).flat_map(|it| it.files.values());
    let sources = mounted.map(|it| folder.path.join(&it.source)).collect();
    Some(Known { stamp, sources, marks, file: loaded.into() })
}

/// Returns what has changed.
fn look(
    folder: &Folder,
    known: &mut BTreeMap<ServiceName, Known>,
) -> Vec<(ServiceName, Option<DefinitionFile>)> {
    let mut stamps = folder.list();
    // A TOML file that a definition mounts is not a service's.
    let is_mounted = |file: &Path| known.values().flat_map(|it| &it.sources).any(|source| source == file);
    stamps.retain(|name, _| {
        known.get(name).is_some_and(|it| matches!(it.file, DefinitionFile::Valid(_)))
            || !is_mounted(&folder.file(name))
    });
    let gone = known.extract_if(.., |name, _| !stamps.contains_key(name));
    let mut changes = Vec::from_iter(gone.map(|(name, _)| (name, None)));
    for (name, stamp) in stamps {
        let Some(now) = refresh(folder, &name, stamp, known.get(&name)) else { continue };
        if known.get(&name).is_none_or(|before| before.file != now.file) {
            changes.push((name.clone(), Some(now.file.clone())));
        }
        known.insert(name, now);
    }
    changes
}

/// Rings when something in a folder is saved, moved or removed.
struct Bell(OwnedFd);

impl Bell {
    fn new() -> Option<Self> {
        inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok().map(Self)
    }

    fn hang_on(&self, folder: &Path) -> bool {
        let changes = WatchFlags::MODIFY | WatchFlags::ATTRIB | WatchFlags::CREATE | WatchFlags::DELETE;
        inotify::add_watch(&self.0, folder, changes | WatchFlags::MOVE | WatchFlags::MOVE_SELF).is_ok()
    }

    fn has_rung(&self) -> bool {
        let mut events = [0; 4096];
        iter::from_fn(|| rustix::io::read(&self.0, &mut events).ok()).take(64).count() > 0
    }
}

pub async fn watch(folder: Folder, news: Sender<Event>, has_fleet: Arc<Notify>) {
    // No row is shown before the fleet has come, and reading a large folder would take a core from that.
    let path = folder.path.clone();
    let is_large =
        spawn_blocking(|| fs::read_dir(path).is_ok_and(|mut files| files.nth(MANY_FILES).is_some()));
    if is_large.await.unwrap_or_default() {
        let _ = timeout(POLL, has_fleet.notified()).await;
    }
    let (mut known, bell) = (BTreeMap::new(), Bell::new());
    loop {
        // Each time, since the folder may have been made or replaced.
        let bell = bell.as_ref().filter(|bell| bell.hang_on(&folder.path));
        let folder = folder.clone();
        let Ok((changes, now_known)) = spawn_blocking(move || (look(&folder, &mut known), known)).await
        else {
            return;
        };
        known = now_known;
        if !changes.is_empty() {
            let _ = news.send(Event::Definitions(changes)).await;
        }
        let files: usize = known.values().map(|it| 1 + it.marks.len()).sum();
        let share = if bell.is_some() { FILES_FOR_EACH_POLL } else { 8 * FILES_FOR_EACH_POLL };
        for _ in 0..(files / share).clamp(1, MOST_POLLS) {
            sleep(POLL).await;
            if bell.is_some_and(Bell::has_rung) {
                break;
            }
        }
    }
}

#[cfg(test)]
#[tokio::test]
async fn a_save_in_a_large_folder_is_seen_without_waiting_for_the_next_full_look() {
    let dir = tempfile::tempdir().unwrap();
    let save = |number, comment| {
        let text = format!(
            "name = 'app-{number}'\ncomment = '{comment}'\ncomponents = [{{ name = 'web', image = 'web' }}]"
        );
        fs::write(dir.path().join(format!("app-{number}.toml")), text).unwrap();
    };
    let count = FILES_FOR_EACH_POLL * MOST_POLLS;
    (0..count).for_each(|number| save(number, ""));
    let (news, mut inbox) = tokio::sync::mpsc::channel(1);
    tokio::spawn(watch(Folder::new(dir.path().into()), news, Arc::default()));
    assert!(matches!(inbox.recv().await, Some(Event::Definitions(all)) if all.len() == count));
    save(7, "edited");
    let seen = timeout(POLL * MOST_POLLS as u32 / 2, inbox.recv()).await.unwrap();
    assert!(matches!(seen, Some(Event::Definitions(one)) if one.len() == 1 && one[0].0.as_str() == "app-7"));
}
