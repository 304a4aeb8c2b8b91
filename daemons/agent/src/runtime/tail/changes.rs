//! Learning that a file has changed. All share one inotify instance, since a user may have only 128.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    mem::MaybeUninit,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::Path,
    sync::{Arc, LazyLock, Mutex},
    thread,
    time::Duration,
};

use mcp_chassis::database::lock;
use rustix::{
    fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags},
    io::Errno,
};

/// Lets the kernel make one event of many writes.
const REST: Duration = Duration::from_millis(1);

pub trait Listener: Send + Sync {
    /// Called on the watching thread. `new_file` is the name of one that has appeared in the folder.
    fn changed(&self, new_file: Option<&OsStr>);
}

static LISTENERS: Mutex<BTreeMap<i32, Vec<Arc<dyn Listener>>>> = Mutex::new(BTreeMap::new());
static INOTIFY: LazyLock<Option<Arc<OwnedFd>>> = LazyLock::new(|| {
    let inotify = Arc::new(inotify::init(CreateFlags::CLOEXEC).ok()?);
    let events = inotify.clone();
    thread::Builder::new().name("log-watch".into()).spawn(move || dispatch(&events)).ok().map(|_| inotify)
});

fn dispatch(inotify: &OwnedFd) {
    let mut buffer = [MaybeUninit::uninit(); 16 << 10];
    let mut events = inotify::Reader::new(inotify, &mut buffer);
    loop {
        match events.next() {
            Ok(event) if event.events().contains(ReadFlags::QUEUE_OVERFLOW) => {
                lock(&LISTENERS).values().flatten().for_each(|listener| listener.changed(None));
            }
            Ok(event) => {
                let name = event
                    .file_name()
                    .filter(|_| event.events().intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO));
                let name = name.map(|name| OsStr::from_bytes(name.to_bytes()));
                lock(&LISTENERS)
                    .get(&event.wd())
                    .into_iter()
                    .flatten()
                    .for_each(|listener| listener.changed(name));
            }
            Err(Errno::INTR) => {}
            Err(error) => return tracing::error!(%error, "cannot watch logs any longer"),
        }
        if events.is_buffer_empty() {
            thread::sleep(REST);
        }
    }
}

/// It lasts until it is dropped.
pub struct Watch(i32, Arc<dyn Listener>);

impl Watch {
    /// `None` if the user's share of inotify is used up.
    pub fn on(folder: &Path, listener: Arc<dyn Listener>) -> Option<Self> {
        let (inotify, mut listeners) = (INOTIFY.as_ref()?, lock(&LISTENERS));
        let id = inotify::add_watch(
            inotify,
            folder,
            WatchFlags::MODIFY | WatchFlags::CREATE | WatchFlags::MOVED_TO,
        )
        .ok()?;
        listeners.entry(id).or_default().push(listener.clone());
        Some(Self(id, listener))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut listeners = lock(&LISTENERS);
        let others = listeners.entry(self.0).or_default();
        others.retain(|listener| !Arc::ptr_eq(listener, &self.1));
        if others.is_empty() {
            listeners.remove(&self.0);
            INOTIFY.iter().for_each(|inotify| _ = inotify::remove_watch(inotify, self.0));
        }
    }
}
