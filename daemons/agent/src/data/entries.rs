//! A data folder's entries, as snapshots and moves record them.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    ffi::OsStr,
    fs::{self, File, Metadata},
    io::ErrorKind,
    os::{
        fd::AsRawFd,
        unix::{
            ffi::OsStrExt,
            fs::{FileTypeExt, MetadataExt},
        },
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use mcp_backup::node::{self, Attributes, Node, NodeType, Xattr};
use rustix::io::Errno;

use super::{
    exclude::Excludes,
    layout::Layout,
    owners::Owner,
    walk::{self, Found, Then},
};

/// It is the machine's, and the engine sets it at each start.
const SELINUX_LABEL: &str = "security.selinux";

pub struct Entries {
    top: PathBuf,
    root: Owner,
    excludes: Excludes,
    /// One of each kind, so that they stay few.
    warnings: RefCell<BTreeMap<&'static str, String>>,
}

fn nanos(seconds: i64, nanos: i64) -> i128 {
    i128::from(seconds) * 1_000_000_000 + i128::from(nanos)
}

impl Entries {
    pub fn of(layout: &Layout, exclude: &[String]) -> Result<Self> {
        let (top, root) = (layout.contents.clone(), Owner::standing_for_root(layout.has_processes));
        Ok(Self { top, root, excludes: Excludes::new(exclude)?, warnings: RefCell::default() })
    }

    pub fn warn(&self, kind: &'static str, warning: String) {
        self.warnings.borrow_mut().entry(kind).or_insert(warning);
    }

    pub fn take_warnings(&self) -> Vec<String> {
        self.warnings.take().into_values().collect()
    }

    /// All that is below the top and is to be kept, in the order of their paths.
    pub fn visit(&self, each: &mut dyn FnMut(&Found) -> Result<()>) -> Result<()> {
        walk::walk(&self.top, &mut |found| {
            let kind = found.metadata.file_type();
            let is_excluded = self.excludes.cover(found.path, kind.is_dir());
            if kind.is_block_device() || kind.is_char_device() {
                self.warn("device", format!("devices, such as {}, were left out", found.path.display()));
            } else if kind.is_dir() || !(is_excluded || kind.is_socket()) {
                // An excluded folder is kept, empty: it may be a volume, or have an owner that matters.
                each(found)?;
            }
            Ok(if is_excluded { Then::PassOver } else { Then::Enter })
        })
    }

    /// The lengths of the files.
    pub fn measure(&self) -> Result<u64> {
        let mut bytes = 0;
        self.visit(&mut |found| {
            bytes += if found.metadata.is_file() { found.metadata.len() } else { 0 };
            Ok(())
        })?;
        Ok(bytes)
    }

    /// The agent made the data folder itself, and has to be able to write in it on any node.
    pub fn top(&self) -> Result<Node> {
        let metadata =
            fs::metadata(&self.top).with_context(|| format!("cannot read {}", self.top.display()))?;
        let attributes = self.attributes(&self.top, Path::new("."), &metadata, Owner::of_agent());
        Attributes { user_is_root: false, group_is_root: false, ..attributes }.into_node(
            OsStr::new("."),
            NodeType::Dir,
            0,
        )
    }

    /// `None` if it has gone.
    pub fn node(&self, found: &Found) -> Result<Option<Node>> {
        let Found { folder, name, path, metadata } = found;
        let (kind, size) = match metadata.file_type() {
            kind if kind.is_dir() => (NodeType::Dir, 0),
            kind if kind.is_fifo() => (NodeType::Fifo, 0),
            kind if kind.is_symlink() => match rustix::fs::readlinkat(folder, *name, Vec::new()) {
                Err(Errno::NOENT | Errno::INVAL) => return Ok(None),
                target => (NodeType::from_link(OsStr::from_bytes(target?.as_bytes()).as_ref()), 0),
            },
            _ => (NodeType::File, metadata.len()),
        };
        let place = Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name);
        let mut node = self.attributes(&place, path, metadata, self.root).into_node(name, kind, size)?;
        node.meta.ctime = Some(node::time(nanos(metadata.ctime(), metadata.ctime_nsec())));
        if metadata.is_file() && metadata.nlink() > 1 {
            (node.meta.links, node.meta.inode, node.meta.device_id) =
                (metadata.nlink(), metadata.ino(), metadata.dev());
        }
        Ok(Some(node))
    }

    /// Of a file, as it is once it has been opened. `None` if it has gone.
    pub fn open(&self, found: &Found) -> Result<Option<(Node, File, Metadata)>> {
        let Some(file) = walk::open_file(found.folder, found.name)? else { return Ok(None) };
        let opened = Found { metadata: file.metadata()?, ..*found };
        Ok(self.node(&opened)?.map(|node| (node, file, opened.metadata)))
    }

    fn attributes(&self, place: &Path, path: &Path, metadata: &Metadata, root: Owner) -> Attributes {
        let Owner { user, group } = Owner::of(metadata, root);
        let xattrs = xattrs_of(place).unwrap_or_else(|error| {
            if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Unsupported) {
                self.warn(
                    "xattr",
                    format!("the extended attributes of {} were left out: {error}", path.display()),
                );
            }
            Vec::new()
        });
        let (permissions, modified) =
            (metadata.mode() & 0o7777, nanos(metadata.mtime(), metadata.mtime_nsec()));
        Attributes {
            permissions,
            user,
            group,
            user_is_root: user == 0,
            group_is_root: group == 0,
            modified,
            xattrs,
        }
    }
}

fn xattrs_of(place: &Path) -> std::io::Result<Vec<Xattr>> {
    let mut xattrs = Vec::new();
    for name in xattr::list(place)?.filter(|name| name != SELINUX_LABEL) {
        let text = name.to_str().ok_or_else(|| std::io::Error::other("a name is not UTF-8"))?;
        xattrs.extend(xattr::get(place, &name)?.map(|value| (text.to_owned(), value)));
    }
    xattrs.sort();
    Ok(xattrs)
}
