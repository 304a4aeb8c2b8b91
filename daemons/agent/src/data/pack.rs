//! Writing a data folder as tar.zst for a move, to the agent.
//!
//! A file with holes, or one that the target has from a first part, goes as a patch: blocks, each after its offset.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs::{File, Metadata},
    os::unix::{ffi::OsStrExt, fs::FileExt},
    path::Path,
};

use anyhow::Result;
use mcp_backup::{archive::Writer, node::Node};
use mcp_chassis::helper::{self, Meter, Pieces};
use mcp_proto::internal::{ArchiveEnd, ArchivePart, archive_piece::Piece};

use super::{
    entries::Entries,
    layout::Layout,
    stamps::{Unsettled, short_hash, stamp},
    walk,
};

pub const BLOCK: u64 = 128 << 10;
/// Of the whole file, in a patch's record.
pub const LENGTH: &str = "MCP.length";
/// The patch is to the first part's file of that name.
pub const ON_FIRST_PART: &str = "MCP.patch";

/// What the target has of a file.
struct Sent {
    /// `None`: it says nothing of the contents.
    stamp: Option<u128>,
    /// By offset. `None` for a small file, which is simply sent again.
    blocks: Option<BTreeMap<u64, u128>>,
}

struct Packer<'a> {
    part: ArchivePart,
    unsettled: Unsettled,
    /// By the hash of each path.
    sent: &'a mut HashMap<u128, Sent>,
    tar: Writer<'a>,
    meter: Meter,
}

/// With zeros for what is gone, if the file has shrunk.
fn read_block(file: &File, offset: u64, length: u64) -> Result<Vec<u8>> {
    let (mut block, mut filled) = (vec![0; BLOCK.min(length - offset) as usize], 0);
    while let count @ 1.. = file.read_at(&mut block[filled..], offset + filled as u64)? {
        filled += count;
    }
    Ok(block)
}

impl Packer<'_> {
    fn add_file(&mut self, path: &Path, node: &Node, file: &File, metadata: &Metadata) -> Result<()> {
        let (key, length) = (short_hash(path.as_os_str().as_bytes()), metadata.len());
        let stamp = Some(stamp(path, metadata)).filter(|_| !self.unsettled.has(metadata));
        let extents = walk::extents(file, length)?.into_iter();
        let mut offsets = BTreeSet::from_iter(
            extents.flat_map(|it| (it.start / BLOCK * BLOCK..it.end).step_by(BLOCK as usize)),
        );
        let mut records = vec![(LENGTH.to_owned(), length.to_string().into())];
        match self.sent.remove(&key) {
            Some(before) if stamp.is_some() && before.stamp == stamp => {
                records.push((ON_FIRST_PART.into(), "1".into()));
                offsets.clear();
            }
            Some(Sent { blocks: Some(before), .. }) => {
                records.push((ON_FIRST_PART.into(), "1".into()));
                offsets.extend(before.range(..length).map(|(offset, _)| offset));
                for (offset, hash) in before.range(..length) {
                    if short_hash(&read_block(file, *offset, length)?) == *hash {
                        offsets.remove(offset);
                    }
                }
            }
            _ if offsets.len() as u64 == length.div_ceil(BLOCK) => records.clear(),
            _ => {}
        }
        let (is_patch, is_first) = (!records.is_empty(), self.part == ArchivePart::First);
        let size =
            offsets.iter().map(|offset| BLOCK.min(length - offset) + if is_patch { 8 } else { 0 }).sum();
        let mut blocks = (is_first && length > BLOCK).then(BTreeMap::new);
        self.tar.add_file((path, node), records, size, &mut |output| {
            for offset in &offsets {
                let block = read_block(file, *offset, length)?;
                blocks.iter_mut().for_each(|blocks| _ = blocks.insert(*offset, short_hash(&block)));
                if is_patch {
                    output.write_all(&offset.to_be_bytes())?;
                }
                output.write_all(&block)?;
                self.meter.add(block.len() as u64)?;
            }
            Ok(())
        })?;
        self.sent.extend(is_first.then_some((key, Sent { stamp, blocks })));
        Ok(())
    }
}

fn pack_part(
    layout: &Layout,
    part: ArchivePart,
    pids: &[Option<u32>],
    sent: &mut HashMap<u128, Sent>,
) -> Result<()> {
    let (entries, mut output) = (Entries::of(layout, &[])?, Pieces::default());
    let (top, total) =
        (entries.top()?, if part == ArchivePart::Rest { 0 } else { walk::measure(&layout.contents)? });
    let mut packer = Packer {
        part,
        unsettled: Unsettled::now(pids),
        sent,
        tar: Writer::new(&mut output)?,
        meter: Meter::new(total),
    };
    packer.meter.add(0)?;
    packer.tar.add_bare(Path::new(""), &top)?;
    entries.visit(&mut |found| {
        if !found.metadata.is_file() {
            return entries
                .node(found)?
                .map_or(Ok(()), |node| packer.tar.add_bare(found.path, &node).map(drop));
        }
        match entries.open(found)? {
            Some((node, file, metadata)) if !packer.tar.add_bare(found.path, &node)? => {
                packer.add_file(found.path, &node, &file, &metadata)
            }
            _ => Ok(()),
        }
    })?;
    let data_bytes = packer.meter.progress.done;
    { packer }.tar.finish()?;
    let crc32 = output.finish()?;
    let end = ArchiveEnd { crc32, data_bytes, warnings: entries.take_warnings(), ..ArchiveEnd::default() };
    Ok(helper::send_piece(Piece::End(end))?)
}

pub fn pack(layout: &Layout, in_two_parts: bool, pids: &[Option<u32>]) -> Result<()> {
    let sent = &mut HashMap::new();
    if !in_two_parts {
        return pack_part(layout, ArchivePart::Whole, pids, sent);
    }
    pack_part(layout, ArchivePart::First, pids, sent)?;
    helper::receive::<()>()?;
    pack_part(layout, ArchivePart::Rest, &[], sent)
}
