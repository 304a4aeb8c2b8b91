//! Reading a tree out of a repository.

use std::{
    io::Write,
    path::{Component, Path},
};

use anyhow::{Context, Result, bail, ensure};
use rustic_core::IndexedFullStatus;
use serde::{Deserialize, Serialize};

use crate::{Kind, Repository, TreeId, archive::Writer, node::Node, plainly};

const DEEPEST: usize = 2000;

type Indexed = rustic_core::Repository<IndexedFullStatus>;

/// How an archive gets its compression.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Compression {
    /// One frame with a checksum, so that `zstd -t` vouches for the file.
    Anew,
    /// Large files go as the frames that the repository has, which is several times quicker.
    AsStored,
}

struct Export<'a> {
    stored: &'a Repository,
    repository: &'a Indexed,
    compression: Compression,
    tar: Writer<'a>,
    only: &'a Path,
    /// With the bytes of files so far.
    progress: &'a mut dyn FnMut(u64) -> Result<()>,
    done: u64,
}

struct Metered<'a>(&'a mut dyn Write, &'a mut u64, &'a mut dyn FnMut(u64) -> Result<()>);

impl Write for Metered<'_> {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        let count = self.0.write(bytes)?;
        *self.1 += count as u64;
        (self.2)(*self.1).map_err(std::io::Error::other).map(|()| count)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn children(repository: &Indexed, folder: &Node) -> Result<Vec<Node>> {
    let tree = folder.subtree.filter(|_| folder.is_dir());
    tree.map_or(Ok(Vec::new()), |tree| Ok(repository.get_tree(&tree).map_err(plainly)?.nodes))
}

impl Export<'_> {
    fn add_file(&mut self, path: &Path, node: &Node) -> Result<()> {
        let Self { stored, repository, tar, progress, done, .. } = self;
        let ids = node.content.as_deref().unwrap_or_default();
        // Small files compress better together.
        if self.compression == Compression::AsStored && ids.len() > 1 {
            let blobs = ids.iter().map(|id| repository.get_index_entry(id).map_err(plainly));
            let blobs = blobs.collect::<Result<Vec<_>>>()?;
            let lengths = blobs.iter().map(|it| Some(u64::from(it.location.uncompressed_length?.get())));
            if lengths.sum::<Option<u64>>() == Some(node.meta.size) {
                return tar.add_compressed_file((path, node), &mut |output| {
                    blobs.iter().try_for_each(|blob| {
                        let (start, length) = (blob.location.offset, blob.location.length);
                        let sealed = stored.files.read(
                            Kind::Pack,
                            &blob.pack,
                            Some(start..start.saturating_add(length)),
                        )?;
                        output.write_all(&stored.key.decrypt(&sealed)?)?;
                        *done += u64::from(blob.data_length());
                        progress(*done)
                    })
                });
            }
        }
        tar.add_file((path, node), Vec::new(), node.meta.size, &mut |output| {
            repository.dump(node, &mut Metered(output, done, *progress)).map_err(plainly)
        })
    }

    fn add(&mut self, path: &Path, node: &Node, depth: usize) -> Result<()> {
        ensure!(depth < DEEPEST, "its folders are nested over {DEEPEST} deep");
        if !self.tar.add_bare(path, node)? {
            self.add_file(path, node).with_context(|| format!("cannot read {}", path.display()))?;
        }
        for child in children(self.repository, node)? {
            let name = child.name();
            let parts = Vec::from_iter(Path::new(&name).components());
            ensure!(
                matches!(parts[..], [Component::Normal(plain)] if plain == name),
                "{name:?} leads outside the data folder"
            );
            let path = path.join(name);
            if path.starts_with(self.only) || self.only.starts_with(&path) {
                self.add(&path, &child, depth + 1)?;
            }
        }
        Ok(())
    }
}

impl Repository {
    /// The repository, the folder at the tree's top, and what is at `path` in that.
    fn find(&self, tree: TreeId, path: &Path) -> Result<(Indexed, Node, Node)> {
        let repository = self.open()?.to_indexed().map_err(plainly)?;
        let top = match &repository.get_tree(&tree).map_err(plainly)?.nodes[..] {
            [top] if top.is_dir() => top.clone(),
            _ => bail!("it is not a snapshot of one folder"),
        };
        let mut found = top.clone();
        for name in path {
            let child = children(&repository, &found)?.into_iter().find(|child| child.name() == name);
            found = child.with_context(|| format!("it has no {}", path.display()))?;
        }
        Ok((repository, top, found))
    }

    /// As tar.zst: what is at `only`, with the folders that lead to it.
    pub fn export(
        &self,
        tree: TreeId,
        only: &Path,
        compression: Compression,
        output: &mut dyn Write,
        progress: &mut dyn FnMut(u64) -> Result<()>,
    ) -> Result<()> {
        let (repository, top, _) = self.find(tree, only)?;
        let mut export = Export {
            stored: self,
            repository: &repository,
            compression,
            tar: Writer::new(output)?,
            only,
            progress,
            done: 0,
        };
        export.add(Path::new(""), &top, 0)?;
        export.tar.finish()
    }

    pub fn read_file(&self, tree: TreeId, path: &Path) -> Result<Vec<u8>> {
        let ((repository, _, node), mut contents) = (self.find(tree, path)?, Vec::new());
        repository.dump(&node, &mut contents).map_err(plainly).map(|()| contents)
    }
}
