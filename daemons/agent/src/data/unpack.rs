//! Reading a tar.zst into a new folder, and never outside it.
//!
//! An entry is made only directly inside a folder that an earlier entry made and that is still open, as in
//! any archive of a walk. So no path leads through a link, and only the open folders are remembered.

use std::{
    fs::{self, File, Permissions},
    io::{self, BufRead, Read},
    os::unix::fs::{FileExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use bytes::{Buf, Bytes};
use mcp_backup::{
    archive::{self, DAMAGED, Item, Member, Record},
    node::Attributes,
};
use mcp_chassis::helper;
use mcp_proto::internal::{ArchivePart, UnpackInput, unpack_input::Input};
use rustix::fs::{Advice, AtFlags, CWD, FileType, Mode, Timespec, Timestamps};

use super::{
    layout::{Layout, remove},
    owners::Owner,
    pack::{BLOCK, LENGTH, ON_FIRST_PART},
};

const WRITE_BEHIND: u64 = 8 << 20;
static ZEROS: [u8; BLOCK as usize] = [0; BLOCK as usize];

#[derive(Default)]
struct FromAgent {
    piece: Bytes,
    checksum: crc32fast::Hasher,
    /// Known once all has come.
    promised: Option<u32>,
}

impl BufRead for FromAgent {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.promised.is_none() && self.piece.is_empty() {
            match helper::receive::<UnpackInput>()?.input {
                Some(Input::Data(data)) => {
                    self.checksum.update(&data);
                    self.piece = data;
                }
                Some(Input::Crc32(sum)) => self.promised = Some(sum),
                _ => return Err(io::Error::other("a message is out of place")),
            }
        }
        Ok(&self.piece)
    }

    fn consume(&mut self, count: usize) {
        self.piece.advance(count);
    }
}

impl Read for FromAgent {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?.read(buffer).inspect(|count| self.consume(*count))
    }
}

/// Fills `top` from the agent, and returns any warning. By then all is verified and on the disk.
pub fn receive(top: &Path, layout: &Layout, part: ArchivePart, first: Option<&Path>) -> Result<Vec<String>> {
    let mut input = FromAgent::default();
    // Opened now, since the archive may leave it unreadable.
    let (disk, check_room) = (File::open(top)?, || layout.check_room(BLOCK));
    let tree = Tree::new(top, Owner::standing_for_root(layout.has_processes), &check_room);
    let warning = Tree { first, is_first: part == ArchivePart::First, ..tree }.extract(&mut input)?;
    let is_whole = input.promised == Some(input.checksum.finalize());
    ensure!(is_whole, "the archive does not match its checksum");
    rustix::fs::syncfs(disk).context("cannot write the files to the disk")?;
    Ok(Vec::from_iter(warning))
}

/// `name` in `top`, if no link leads there.
fn directly_in(top: &Path, name: &Path) -> Option<PathBuf> {
    Some(top.join(name))
        .filter(|path| path.parent().is_some_and(|it| it.canonicalize().is_ok_and(|real| real == it)))
}

struct Tree<'a> {
    /// A real path.
    top: &'a Path,
    root: Owner,
    /// Where the first part of a move is.
    first: Option<&'a Path>,
    /// This is that part. Its files are yet to be patched, so they get no owner or mode.
    is_first: bool,
    /// From the top down to the latest folder. Each gets its attributes once it is full.
    open: Vec<(PathBuf, Option<Attributes>)>,
    block: Vec<u8>,
    check_room: &'a dyn Fn() -> Result<()>,
    warning: Option<String>,
}

impl<'a> Tree<'a> {
    fn new(top: &'a Path, root: Owner, check_room: &'a dyn Fn() -> Result<()>) -> Self {
        let (open, block) = (vec![(PathBuf::new(), None)], ZEROS.to_vec());
        Self { top, root, first: None, is_first: false, open, block, check_room, warning: None }
    }

    fn extract(mut self, input: &mut dyn BufRead) -> Result<Option<String>> {
        archive::read(input, &mut |item| self.add(item))?;
        self.close_folders(0).map(|()| self.warning)
    }

    /// The owner comes first, since changing it clears the setuid bit and any capability.
    fn apply(&mut self, name: &Path, attributes: &Attributes) -> Result<()> {
        let path = &self.top.join(name);
        if self.is_first {
            return Ok(());
        }
        Owner::on_disk(attributes, self.root, Owner::of_agent()).give(path)?;
        for (key, value) in &attributes.xattrs {
            // Data that lacks one is better than none, as on a file system that has no such thing.
            if let Err(error) = xattr::set(path, key, value) {
                self.warning.get_or_insert(format!(
                    "some extended attributes could not be set, such as {key} of {name:?}: {error}"
                ));
            }
        }
        if let (mode, false) = (attributes.permissions, path.is_symlink()) {
            fs::set_permissions(path, Permissions::from_mode(mode))
                .with_context(|| format!("cannot set its mode to {mode:o}"))?;
        }
        let (tv_sec, tv_nsec) = attributes.modified_parts();
        let times = Timestamps {
            last_access: Timespec { tv_sec, tv_nsec },
            last_modification: Timespec { tv_sec, tv_nsec },
        };
        Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    fn close_folders(&mut self, keep: usize) -> Result<()> {
        for (folder, attributes) in self.open.split_off(keep).into_iter().rev() {
            let applied = attributes.map_or(Ok(()), |it| self.apply(&folder, &it));
            applied.with_context(|| format!("cannot unpack {:?}", Path::new(".").join(folder)))?;
        }
        Ok(())
    }

    fn add(&mut self, Item { path: name, member, attributes, records }: Item) -> Result<()> {
        let Some(parent) = name.parent() else {
            self.open[0].1 = Some(attributes);
            return Ok(());
        };
        let depth = self.open.iter().position(|(folder, _)| folder == parent);
        self.close_folders(depth.context("it is not inside a folder that comes before it")? + 1)?;
        (self.check_room)()?;

        let path = self.top.join(&name);
        // A name that was made anew while the archive was written may come twice. The later one counts.
        remove(&path)?;
        match member {
            Member::Folder => {
                self.open.push((name, Some(attributes)));
                return Ok(fs::create_dir(path)?);
            }
            Member::HardLink(target) => {
                let outside = || format!("it is a hard link to {target:?}, which is not in the data folder");
                return Ok(fs::hard_link(directly_in(self.top, &target).with_context(outside)?, path)?);
            }
            Member::File { length, contents } => self.add_file(&name, &records, length, contents)?,
            Member::Symlink(target) => symlink(target, &path)?,
            Member::Fifo => rustix::fs::mknodat(CWD, &path, FileType::Fifo, Mode::RUSR, 0)?,
        }
        self.apply(&name, &attributes)
    }

    /// Blocks of zeros become holes, so that a sparse file stays small.
    fn add_file(
        &mut self,
        name: &Path,
        records: &[Record],
        size: u64,
        contents: &mut dyn Read,
    ) -> Result<()> {
        let record =
            |key| records.iter().find(|(it, _)| it == key).map(|(_, value)| String::from_utf8_lossy(value));
        let (path, is_patch, is_new) =
            (self.top.join(name), record(LENGTH).is_some(), record(ON_FIRST_PART).is_none());
        let length = record(LENGTH).map_or(Ok(size), |text| text.parse())?;
        if !is_new {
            let earlier = self.first.and_then(|first| directly_in(first, name));
            let earlier = earlier.filter(|it| it.symlink_metadata().is_ok_and(|it| it.is_file()));
            fs::rename(earlier.context("it is not in the first part")?, &path)?;
        }
        let (file, mut left) = (File::options().write(true).create_new(is_new).open(path)?, size);
        while left > 0 {
            let mut offset = (size - left).to_be_bytes();
            if is_patch {
                contents.read_exact(&mut offset).context(DAMAGED)?;
                left -= 8;
            }
            let offset = u64::from_be_bytes(offset);
            let block = &mut self.block[..length.checked_sub(offset).context(DAMAGED)?.min(BLOCK) as usize];
            contents.read_exact(block).context(DAMAGED)?;
            left -= block.len() as u64;
            if !is_new || *block != ZEROS[..block.len()] {
                (self.check_room)()?;
                file.write_all_at(block, offset)?;
            }
            // This has the kernel begin to write, so that little is left for the flush at the end.
            if (offset + BLOCK).is_multiple_of(WRITE_BEHIND) {
                let _ = rustix::fs::fadvise(&file, 0, None, Advice::DontNeed);
            }
        }
        Ok(file.set_len(length)?)
    }
}

#[cfg(test)]
mod tests {
    use tar::EntryType::{self, Char, Directory, GNULongName, Link, Regular, Symlink};

    use super::*;
    use mcp_backup::archive::plain_header;

    fn tar_of(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut tar = tar::Builder::new(Vec::new());
        for (kind, name, rest) in entries {
            let (target, body) = if [Link, Symlink].contains(kind) { (*rest, "") } else { ("", *rest) };
            let mut header = plain_header(*kind, name.as_bytes(), target.as_bytes(), body.len() as u64);
            header.set_cksum();
            tar.append(&header, body.as_bytes()).unwrap();
        }
        tar.into_inner().unwrap()
    }

    fn compressed(tar: &[u8]) -> Vec<u8> {
        zstd::encode_all(tar, 1).unwrap()
    }

    /// Unpacks beside a file named "secret", which must come to no harm.
    fn refusal(archive: &[u8]) -> Option<String> {
        let dir = tempfile::tempdir().unwrap();
        let (top, secret) = (dir.path().canonicalize().unwrap().join("top"), dir.path().join("secret"));
        fs::create_dir(&top).unwrap();
        fs::write(&secret, "kept").unwrap();
        let state = || {
            let file = fs::metadata(&secret).unwrap();
            let names = std::os::unix::fs::MetadataExt::nlink(&file);
            (fs::read(&secret).unwrap(), file.permissions(), file.modified().unwrap(), names)
        };
        let before = state();
        let outcome = Tree::new(&top, Owner::of_agent(), &|| Ok(())).extract(&mut &*archive);
        assert_eq!((state(), fs::read_dir(&dir).unwrap().count()), (before, 2));
        outcome.err().map(|error| format!("{error:#}"))
    }

    #[test]
    fn no_entry_reaches_outside_the_folder() {
        let elsewhere = tempfile::tempdir().unwrap();
        let absolute = format!("{}/new", elsewhere.path().display());
        let (up, endless) = ((Symlink, "up", ".."), "x".repeat(2 << 20));
        for (entries, cause) in [
            (&[(Regular, "../secret", "x")][..], "leads outside"),
            (&[(Regular, &*absolute, "x")], "leads outside"),
            (&[(Directory, "a", ""), (Regular, "a/../../secret", "x")], "leads outside"),
            (&[up, (Regular, "up/secret", "x")], "not inside a folder"),
            (&[(Directory, "up", ""), up, (Regular, "up/secret", "x")], "not inside a folder"),
            (&[(Link, "a", "../secret")], "leads outside"),
            (&[up, (Link, "a", "up/secret")], "hard link"),
            (&[(Symlink, ".", "..")], "not a folder"),
            (&[(Char, "null", "")], "device"),
            (&[(GNULongName, "long", &*endless), (Regular, "a", "")], "too long"),
        ] {
            let refusal = refusal(&compressed(&tar_of(entries))).unwrap_or_default();
            assert!(refusal.contains(cause), "wanted {cause:?}: {refusal:?}");
        }
        assert_eq!(fs::read_dir(elsewhere.path()).unwrap().count(), 0);
        // A link is replaced, and not written through.
        let twice = [(Symlink, "a", "../secret"), (Link, "b", "a"), (Regular, "a", "x"), (Regular, "b", "x")];
        assert_eq!(refusal(&compressed(&tar_of(&twice))), None);
    }

    #[test]
    fn an_archive_cut_anywhere_is_refused() {
        let tar = tar_of(&[(Directory, "a", ""), (Regular, "a/b", &"text".repeat(300)), (Regular, "c", "x")]);
        let whole = compressed(&tar);
        assert_eq!(refusal(&whole), None);
        assert!((0..whole.len()).all(|length| refusal(&whole[..length]).is_some()));
        assert!((0..tar.len()).step_by(256).all(|length| refusal(&compressed(&tar[..length])).is_some()));
    }
}
