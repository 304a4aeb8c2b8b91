//! The folder as of one instant: a list of all its entries, and a copy of each file that has changed since it was read.

use std::{
    collections::HashSet,
    fs::{self, File, Metadata},
    io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write},
    path::PathBuf,
};

use anyhow::{Context, Result};
use mcp_backup::node::{self, Node};

use crate::data::{
    entries::Entries,
    layout::{Layout, Staging},
    stamps::{Unsettled, stamp},
    walk,
};

const LIST: &str = "entries";

/// An entry's depth, and the number of its copy.
type Line = (usize, Node, Option<u64>);

pub struct Capture<'a> {
    staging: Staging<'a>,
    pub bytes: u64,
}

/// At no cost where the file system shares blocks. Holes stay holes.
fn copy(layout: &Layout, mut from: &File, metadata: &Metadata, to: PathBuf) -> Result<()> {
    let mut to = File::create_new(to)?;
    if rustix::fs::ioctl_ficlone(&to, from).is_ok() {
        return Ok(());
    }
    layout.check_room(walk::allocated(metadata))?;
    for extent in walk::extents(from, metadata.len())? {
        from.seek(SeekFrom::Start(extent.start)).and(to.seek(SeekFrom::Start(extent.start)))?;
        io::copy(&mut from.take(extent.end - extent.start), &mut to)?;
    }
    Ok(to.set_len(metadata.len())?)
}

impl<'a> Capture<'a> {
    /// While nothing writes. `read` has the stamps of the files that the repository has.
    pub fn take(
        layout: &'a Layout,
        entries: &Entries,
        read: &HashSet<u128>,
        unsettled: &Unsettled,
    ) -> Result<Self> {
        let (staging, mut copies, mut bytes) = (layout.staging()?, 0, 0);
        let mut list = BufWriter::new(File::create_new(staging.path.join(LIST))?);
        let mut add = |line: Line| {
            bytes += line.1.meta.size;
            serde_json::to_writer(&mut list, &line)?;
            anyhow::Ok(list.write_all(b"\n")?)
        };
        add((0, entries.top()?, None))?;
        entries.visit(&mut |found| {
            let (depth, metadata) = (found.path.iter().count(), &found.metadata);
            if !metadata.is_file() || !unsettled.has(metadata) && read.contains(&stamp(found.path, metadata))
            {
                return entries.node(found)?.map_or(Ok(()), |node| add((depth, node, None)));
            }
            let Some((mut node, file, metadata)) = entries.open(found)? else { return Ok(()) };
            copies += 1;
            copy(layout, &file, &metadata, staging.path.join(copies.to_string()))?;
            node::distrust(&mut node);
            add((depth, node, Some(copies)))
        })?;
        list.flush()?;
        Ok(Self { staging, bytes })
    }

    /// Each entry, with the file if it was copied. A copy's room is free once that is closed.
    pub fn replay(&self, each: &mut dyn FnMut(PathBuf, Node, Option<File>) -> Result<()>) -> Result<()> {
        let mut names = Vec::new();
        for line in BufReader::new(File::open(self.staging.path.join(LIST))?).lines() {
            let (depth, node, copy): Line = serde_json::from_str(&line?)?;
            names.truncate(depth);
            names.push(node.name().into_owned());
            let open = |number: u64| {
                let path = self.staging.path.join(number.to_string());
                File::open(&path)
                    .and_then(|file| fs::remove_file(&path).map(|()| file))
                    .context("a copy is gone")
            };
            each(PathBuf::from_iter(&names[1..]), node, copy.map(open).transpose()?)?;
        }
        Ok(())
    }
}
