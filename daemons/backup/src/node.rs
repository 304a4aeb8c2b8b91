//! A file's name, kind and attributes, as restic records them. Its modes are Go's.

use std::{ffi::OsStr, time::SystemTime};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
pub use rustic_core::repofile::{Node, NodeType};
use rustic_core::{jiff::Timestamp, repofile::Metadata};

/// Setuid, setgid and sticky: each as Unix has it, and as Go has it.
const SPECIAL_BITS: [(u32, u32); 3] = [(0o4000, 1 << 23), (0o2000, 1 << 22), (0o1000, 1 << 20)];
const NANOS: i128 = 1_000_000_000;

/// Tells the service's root from a 0 with no name, which is the agent's user.
pub const ROOT_NAME: &str = "root";

/// An extended attribute's name and value.
pub type Xattr = (String, Vec<u8>);

pub struct Attributes {
    pub permissions: u32,
    pub user: u32,
    pub group: u32,
    pub user_is_root: bool,
    pub group_is_root: bool,
    /// In nanoseconds since 1970.
    pub modified: i128,
    pub xattrs: Vec<Xattr>,
}

pub fn time(nanos: i128) -> Timestamp {
    Timestamp::from_nanosecond(nanos).unwrap_or_default()
}

impl Attributes {
    pub fn of(Node { meta, .. }: &Node) -> Self {
        let mode = meta.mode.unwrap_or(0o700);
        let xattrs = meta.extended_attributes.iter();
        Self {
            permissions: SPECIAL_BITS
                .iter()
                .filter(|(_, go)| mode & go != 0)
                .fold(mode & 0o777, |all, (unix, _)| all | unix),
            user: meta.uid.unwrap_or_default(),
            group: meta.gid.unwrap_or_default(),
            user_is_root: meta.user.as_deref() == Some(ROOT_NAME),
            group_is_root: meta.group.as_deref() == Some(ROOT_NAME),
            modified: meta.mtime.unwrap_or_default().as_nanosecond(),
            xattrs: xattrs.map(|it| (it.name.clone(), it.value.clone().unwrap_or_default())).collect(),
        }
    }

    /// In seconds and nanoseconds, of which only the first can be negative.
    pub fn modified_parts(&self) -> (i64, i64) {
        (self.modified.div_euclid(NANOS) as i64, self.modified.rem_euclid(NANOS) as i64)
    }

    pub fn into_node(self, name: &OsStr, kind: NodeType, size: u64) -> Result<Node> {
        let of_kind = match kind {
            NodeType::Dir => 1 << 31,
            NodeType::Symlink { .. } => 1 << 27,
            NodeType::Fifo => 1 << 25,
            _ => 0,
        };
        let special = SPECIAL_BITS.iter().filter(|(unix, _)| self.permissions & unix != 0).map(|(_, go)| go);
        // rustic does not export the type of these.
        let xattr = |(name, value): Xattr| {
            serde_json::from_value(
                serde_json::json!({ "name": name, "value": BASE64_STANDARD.encode(value) }),
            )
        };
        let meta = Metadata {
            mode: Some(special.fold(of_kind | self.permissions & 0o777, |all, bit| all | bit)),
            mtime: Some(time(self.modified)),
            atime: Some(time(self.modified)),
            // With none, a later snapshot would take a file of the same size and time for this one.
            ctime: Some(Timestamp::UNIX_EPOCH),
            uid: Some(self.user),
            gid: Some(self.group),
            user: self.user_is_root.then(|| ROOT_NAME.into()),
            group: self.group_is_root.then(|| ROOT_NAME.into()),
            size,
            links: 1,
            extended_attributes: self.xattrs.into_iter().map(xattr).collect::<Result<_, _>>()?,
            ..Metadata::default()
        };
        Ok(Node::new_node(name, kind, meta))
    }
}

/// Makes the file be read, whatever an earlier snapshot has of it, and makes the next snapshot read it again.
pub fn distrust(node: &mut Node) {
    node.meta.ctime = Timestamp::try_from(SystemTime::now()).ok();
}
