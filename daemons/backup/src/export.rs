//! Reading a tree out of a repository.

use std::{
    io::Write,
    path::{Component, Path},
};

use anyhow::{Context, Result, bail, ensure};
use rustic_core::IndexedFullStatus;

use crate::{Repository, TreeId, archive::Writer, node::Node, plainly};

const DEEPEST: usize = 2000;

type Indexed = rustic_core::Repository<IndexedFullStatus>;

struct Export<'a> {
    repository: &'a Indexed,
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
    fn add(&mut self, path: &Path, node: &Node, depth: usize) -> Result<()> {
        ensure!(depth < DEEPEST, "its folders are nested over {DEEPEST} deep");
        if !self.tar.add_bare(path, node)? {
            let Self { repository, tar, progress, done, .. } = self;
            let mut dump = |output: &mut dyn Write| {
                repository.dump(node, &mut Metered(output, done, *progress)).map_err(plainly)
            };
            tar.add_file((path, node), Vec::new(), node.meta.size, &mut dump)
                .with_context(|| format!("cannot read {}", path.display()))?;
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
        output: &mut dyn Write,
        progress: &mut dyn FnMut(u64) -> Result<()>,
    ) -> Result<()> {
        let (repository, top, _) = self.find(tree, only)?;
        let mut export =
            Export { repository: &repository, tar: Writer::new(output)?, only, progress, done: 0 };
        export.add(Path::new(""), &top, 0)?;
        export.tar.finish()
    }

    pub fn read_file(&self, tree: TreeId, path: &Path) -> Result<Vec<u8>> {
        let ((repository, _, node), mut contents) = (self.find(tree, path)?, Vec::new());
        repository.dump(&node, &mut contents).map_err(plainly).map(|()| contents)
    }
}
