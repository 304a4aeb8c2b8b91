//! Storing a tar.zst in a repository. An archive has any order and a tree has one, so its files wait on the disk.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs::File,
    io::{self, Cursor, Read},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};

use crate::{
    Entry, Repository, Stored,
    archive::{self, DAMAGED, Item, Member},
    node::{Attributes, Node, NodeType},
};

const BLOCK: usize = 128 << 10;

/// Reads on from an offset.
struct At(Arc<File>, u64);

impl Read for At {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|count| self.1 += *count as u64)
    }
}

fn plain(name: &OsStr, kind: NodeType, size: u64) -> Result<Node> {
    let permissions = if kind == NodeType::Dir { 0o755 } else { 0o600 };
    let attributes = Attributes {
        permissions,
        user: 0,
        group: 0,
        user_is_root: false,
        group_is_root: false,
        modified: 0,
        xattrs: Vec::new(),
    };
    attributes.into_node(name, kind, size)
}

struct Spool<'a> {
    file: Arc<File>,
    length: u64,
    /// Each with where its contents begin.
    nodes: BTreeMap<PathBuf, (Node, u64)>,
    check_room: &'a dyn Fn() -> Result<()>,
}

impl Spool<'_> {
    fn add(&mut self, Item { path, member, attributes, .. }: Item) -> Result<()> {
        for folder in path.ancestors().skip(1) {
            if !self.nodes.contains_key(folder) {
                self.nodes.insert(
                    folder.into(),
                    (plain(folder.file_name().unwrap_or_default(), NodeType::Dir, 0)?, 0),
                );
            }
            ensure!(self.nodes[folder].0.is_dir(), "it is inside something that is not a folder");
        }
        let (name, mut start) = (path.file_name().unwrap_or_default(), self.length);
        let node = match member {
            Member::Folder => attributes.into_node(name, NodeType::Dir, 0)?,
            Member::Fifo => attributes.into_node(name, NodeType::Fifo, 0)?,
            Member::Symlink(target) => attributes.into_node(name, NodeType::from_link(&target), 0)?,
            Member::File { length, contents } => {
                self.copy(contents, length)?;
                attributes.into_node(name, NodeType::File, length)?
            }
            Member::HardLink(target) => {
                let first = self.nodes.get_mut(&target).filter(|(node, _)| !node.is_dir());
                let (first, at) = first.with_context(|| {
                    format!("it is a hard link to {target:?}, which is not in the archive")
                })?;
                (first.meta.links, first.meta.inode, start) = (2, *at + 1, *at);
                Node::new_node(name, first.node_type.clone(), first.meta.clone())
            }
        };
        // So that each file has an offset of its own, which serves as its inode.
        self.length += 1;
        let is_folder = node.is_dir();
        let earlier = self.nodes.insert(path, (node, start));
        ensure!(earlier.is_none_or(|(it, _)| is_folder || !it.is_dir()), "it is both a folder and a file");
        Ok(())
    }

    fn copy(&mut self, contents: &mut dyn Read, length: u64) -> Result<()> {
        let mut block = vec![0; length.min(BLOCK as u64) as usize];
        for offset in (0..length).step_by(BLOCK) {
            let block = &mut block[..(length - offset).min(BLOCK as u64) as usize];
            contents.read_exact(block).context(DAMAGED)?;
            if block.iter().any(|byte| *byte != 0) {
                (self.check_room)()?;
                self.file.write_all_at(block, self.length + offset)?;
            }
        }
        self.length += length;
        Ok(())
    }
}

impl Repository {
    pub fn import(
        &self,
        input: &mut dyn Read,
        scratch: &Path,
        check_room: &dyn Fn() -> Result<()>,
    ) -> Result<Stored> {
        let file = Arc::new(tempfile::tempfile_in(scratch)?);
        let mut spool = Spool { file, length: 0, nodes: BTreeMap::new(), check_room };
        archive::read(&mut std::io::BufReader::new(input), &mut |item| spool.add(item))?;
        ensure!(spool.nodes.len() > 1, "the archive is empty");
        self.store(None, &mut |emit| {
            for (path, (node, start)) in std::mem::take(&mut spool.nodes) {
                check_room()?;
                emit(Entry { path, node, contents: Some(Box::new(At(spool.file.clone(), start))) })?;
            }
            Ok(())
        })
    }

    /// As a folder with this one file.
    pub fn store_file(&self, name: &str, contents: &[u8]) -> Result<Stored> {
        self.store(None, &mut |emit| {
            emit(Entry {
                path: PathBuf::new(),
                node: plain(name.as_ref(), NodeType::Dir, 0)?,
                contents: None,
            })?;
            let node = plain(name.as_ref(), NodeType::File, contents.len() as u64)?;
            emit(Entry { path: name.into(), node, contents: Some(Box::new(Cursor::new(contents.to_vec()))) })
        })
    }
}
