//! Watching the services folder, and the files that its definitions mount.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime},
};

use mcp_client::folder::{Folder, Stamp};
use mcp_proto::names::ServiceName;
use tokio::{sync::mpsc::Sender, task::spawn_blocking, time::sleep};

use crate::{event::Event, model::DefinitionFile};

const POLL: Duration = Duration::from_millis(400);
/// A large folder is looked at less often: a look takes at most one part in so many of a core.
const THRIFT: u32 = 400;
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

pub async fn watch(folder: Folder, news: Sender<Event>) {
    let mut known = BTreeMap::new();
    loop {
        let folder = folder.clone();
        let looking = spawn_blocking(move || {
            let began = Instant::now();
            let changes = look(&folder, &mut known);
            // Reading what was saved is no measure of the next look.
            let took = if changes.is_empty() { began.elapsed() } else { Duration::ZERO };
            (changes, known, took)
        });
        let Ok((changes, now_known, took)) = looking.await else { return };
        known = now_known;
        if !changes.is_empty() {
            let _ = news.send(Event::Definitions(changes)).await;
        }
        sleep((took * THRIFT).clamp(POLL, 25 * POLL)).await;
    }
}
