//! Reading a tar.zst into a new folder, and never outside it.
//!
//! An entry is made only directly inside a folder that an earlier entry made and that is still open, as in
//! any archive of a walk. So no path leads through a link, and only the open folders are remembered.

use std::{
    cell::Cell,
    fs::{self, File, Permissions},
    io::{self, Cursor, Read},
    os::unix::fs::{FileExt, PermissionsExt, symlink},
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::digest;
use jiff::{SignedDuration, Timestamp};
use mcp_proto::internal::{UnpackInput, unpack_input::Input};
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps};
use tar::{Entry, EntryType};

use super::{
    helper,
    layout::{Layout, remove},
    owners::Owner,
};

const DAMAGED: &str = "the archive is damaged or cut short";
const BLOCK: usize = 128 << 10;
static ZEROS: [u8; BLOCK] = [0; BLOCK];
/// These two bound the memory that an archive can ask for.
const LARGEST_HEADERS: u64 = 1 << 20;
const LARGEST_WINDOW_LOG: u32 = 24;

struct FromAgent {
    piece: Cursor<Vec<u8>>,
    hash: digest::Context,
    /// Known once all has come.
    promised: Option<String>,
}

impl Read for FromAgent {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.promised.is_none() && self.piece.position() == self.piece.get_ref().len() as u64 {
            match helper::receive::<UnpackInput>()?.input {
                Some(Input::Data(data)) => {
                    self.hash.update(&data);
                    self.piece = Cursor::new(data);
                }
                Some(Input::Sha256(sum)) => self.promised = Some(sum),
                _ => return Err(io::Error::other("a message is out of place")),
            }
        }
        self.piece.read(buffer)
    }
}

/// Fills `top` from the agent. When it returns, all is verified and on the disk.
pub fn receive(top: &Path, layout: &Layout) -> Result<()> {
    let hash = digest::Context::new(&digest::SHA256);
    let mut input = FromAgent { piece: Cursor::default(), hash, promised: None };
    // Opened now, since the archive may leave it unreadable.
    let disk = File::open(top)?;
    extract(&mut input, top, Owner::standing_for_root(layout.has_processes), &|| {
        layout.check_room(BLOCK as u64)
    })?;
    let is_whole = input.promised == Some(helper::in_hex(input.hash));
    ensure!(is_whole, "the archive does not match its checksum");
    rustix::fs::syncfs(disk).context("cannot write the files to the disk")
}

/// A reader that fails once it has given as much as it was allowed.
struct Rationed<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(count as u64);
        self.1.set(left.ok_or_else(|| io::Error::other("a header is too long"))?);
        Ok(count)
    }
}

fn extract(input: impl Read, top: &Path, root: Owner, check_room: &dyn Fn() -> Result<()>) -> Result<()> {
    let mut decoder = zstd::Decoder::new(input)?;
    decoder.window_log_max(LARGEST_WINDOW_LOG)?;
    let ration = Cell::new(LARGEST_HEADERS);
    let mut archive = tar::Archive::new(Rationed(decoder, &ration));
    let mut tree = Tree { top, root, open: vec![(PathBuf::new(), None)], block: vec![0; BLOCK], check_room };
    for entry in archive.entries().context(DAMAGED)? {
        let mut entry = entry.context(DAMAGED)?;
        let name = entry.path()?.into_owned();
        ration.set(u64::MAX);
        tree.add(&name, &mut entry).with_context(|| format!("cannot unpack {name:?}"))?;
        ration.set(LARGEST_HEADERS);
    }
    // A tar ends with two empty blocks, of which one has been read.
    let rest = io::copy(&mut archive.into_inner(), &mut io::sink()).context(DAMAGED)?;
    ensure!(rest >= 512, DAMAGED);
    tree.close_folders(0)
}

fn inside(name: &Path) -> Result<PathBuf> {
    let parts = name.components().filter(|part| *part != Component::CurDir);
    let is_inside = parts.clone().all(|part| matches!(part, Component::Normal(_)));
    ensure!(is_inside, "it leads outside the data folder");
    Ok(parts.collect())
}

struct Attributes {
    owner: Owner,
    /// A symbolic link has none.
    mode: Option<u32>,
    changed: Timespec,
}

impl Attributes {
    fn of(entry: &mut Entry<impl Read>, root: Owner) -> Result<Self> {
        let extensions = entry.pax_extensions()?.into_iter().flatten().flatten();
        let exact = extensions.filter(|it| it.key() == Ok("mtime")).last().and_then(|it| {
            let since_epoch: SignedDuration = format!("{}s", it.value().ok()?).parse().ok()?;
            Some(Timestamp::from_duration(since_epoch).ok()?.as_nanosecond())
        });
        let header = entry.header();
        let changed = exact.unwrap_or(i128::from(header.mtime()?) * 1_000_000_000);
        Ok(Self {
            owner: Owner::on_disk(header, root, Owner::of_agent())?,
            mode: Some(header.mode()? & 0o7777).filter(|_| !header.entry_type().is_symlink()),
            changed: Timespec {
                tv_sec: changed.div_euclid(1_000_000_000).try_into()?,
                tv_nsec: changed.rem_euclid(1_000_000_000).try_into()?,
            },
        })
    }

    /// The owner comes first, since changing it clears the setuid bit.
    fn apply(&self, path: &Path) -> Result<()> {
        self.owner.give(path)?;
        if let Some(mode) = self.mode {
            fs::set_permissions(path, Permissions::from_mode(mode))
                .with_context(|| format!("cannot set its mode to {mode:o}"))?;
        }
        let times = Timestamps { last_access: self.changed, last_modification: self.changed };
        Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }
}

struct Tree<'a> {
    /// A real path.
    top: &'a Path,
    root: Owner,
    /// From the top down to the latest folder. Each gets its attributes once it is full.
    open: Vec<(PathBuf, Option<Attributes>)>,
    block: Vec<u8>,
    check_room: &'a dyn Fn() -> Result<()>,
}

impl Tree<'_> {
    fn close_folders(&mut self, keep: usize) -> Result<()> {
        for (folder, attributes) in self.open.drain(keep..).rev() {
            let applied = attributes.map_or(Ok(()), |it| it.apply(&self.top.join(&folder)));
            applied.with_context(|| format!("cannot unpack {:?}", Path::new(".").join(folder)))?;
        }
        Ok(())
    }

    fn add(&mut self, name: &Path, entry: &mut Entry<impl Read>) -> Result<()> {
        let (name, kind, attributes) =
            (inside(name)?, entry.header().entry_type(), Attributes::of(entry, self.root)?);
        let Some(parent) = name.parent() else {
            ensure!(kind.is_dir(), "the top of the archive is not a folder");
            self.open[0].1 = Some(attributes);
            return Ok(());
        };
        let depth = self.open.iter().position(|(folder, _)| folder == parent);
        self.close_folders(depth.context("it is not inside a folder that comes before it")? + 1)?;
        (self.check_room)()?;

        let path = self.top.join(&name);
        // A name that was made anew while the archive was written may come twice. The later one counts.
        remove(&path)?;
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        match kind {
            EntryType::Directory => {
                self.open.push((name, Some(attributes)));
                return Ok(fs::create_dir(path)?);
            }
            EntryType::Link => {
                let original = self.top.join(inside(&target)?);
                let is_direct =
                    original.parent().is_some_and(|it| it.canonicalize().is_ok_and(|real| real == it));
                ensure!(is_direct, "it is a hard link to {target:?}, which is not in the data folder");
                return Ok(fs::hard_link(original, path)?);
            }
            EntryType::Regular => self.fill(&File::create_new(&path)?, entry.size(), entry)?,
            EntryType::Symlink => symlink(target, &path)?,
            EntryType::Fifo => rustix::fs::mknodat(CWD, &path, FileType::Fifo, Mode::RUSR, 0)?,
            _ => bail!("it is a device, or something else that a data folder does not hold"),
        }
        attributes.apply(&path)
    }

    /// Blocks of zeros become holes, so that a sparse file stays small.
    fn fill(&mut self, file: &File, length: u64, contents: &mut impl Read) -> Result<()> {
        for offset in (0..length).step_by(BLOCK) {
            let block = &mut self.block[..(length - offset).min(BLOCK as u64) as usize];
            contents.read_exact(block).context(DAMAGED)?;
            if *block != ZEROS[..block.len()] {
                (self.check_room)()?;
                file.write_all_at(block, offset)?;
            }
        }
        Ok(file.set_len(length)?)
    }
}

#[cfg(test)]
mod tests {
    use tar::EntryType::{Char, Directory, GNULongName, Link, Regular, Symlink};

    use super::*;
    use crate::data::pack::plain_header;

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
        let outcome = extract(archive, &top, Owner::of_agent(), &|| Ok(()));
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
