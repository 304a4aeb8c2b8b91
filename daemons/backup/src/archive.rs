//! A data folder as tar.zst: GNU tar, with pax records for exact times and extended attributes.

use std::{
    collections::HashMap,
    io::{self, BufRead, Read, Write},
    os::unix::ffi::OsStrExt,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use rustic_core::jiff::SignedDuration;
use tar::{EntryType, Header};

use crate::node::{Attributes, Node, NodeType, ROOT_NAME};

pub const DAMAGED: &str = "the archive is damaged or cut short";
/// The room for a name in a tar header.
const SHORT_NAME: usize = 100;
const BLOCK: u64 = 512;
/// As GNU tar writes them.
const XATTR: &str = "SCHILY.xattr.";
/// As bsdtar does, in base64. The tar crate can't read a record that holds a line feed.
const ENCODED_XATTR: &str = "LIBARCHIVE.xattr.";
/// These two bound the memory that an archive can ask for.
const LARGEST_HEADERS: u64 = 1 << 20;
const LARGEST_WINDOW_LOG: u32 = 24;

pub type Record = (String, Vec<u8>);

type Compressor<'a> = zstd::Encoder<'static, Box<dyn Write + 'a>>;

fn compressor<'a>(output: Box<dyn Write + 'a>) -> io::Result<Compressor<'a>> {
    let mut compressor = zstd::Encoder::new(output, 1)?;
    compressor.include_checksum(true).map(|()| compressor)
}

pub struct Writer<'a> {
    tar: tar::Builder<Compressor<'a>>,
    /// The first name of each file that has several, by device, inode and time of change.
    linked: HashMap<(u64, u64, i128), PathBuf>,
}

struct Counted<'a>(&'a mut dyn Write, u64);

impl Write for Counted<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|count| self.1 += *count as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<'a> Writer<'a> {
    pub fn new(output: &'a mut dyn Write) -> Result<Self> {
        Ok(Self { tar: tar::Builder::new(compressor(Box::new(output))?), linked: HashMap::new() })
    }

    /// Adds whatever has no contents of its own, a file's second name too. Returns false for any other.
    pub fn add_bare(&mut self, path: &Path, node: &Node) -> Result<bool> {
        let (kind, target) = match &node.node_type {
            NodeType::Dir => (EntryType::Directory, PathBuf::new()),
            NodeType::Fifo => (EntryType::Fifo, PathBuf::new()),
            link @ NodeType::Symlink { .. } => (EntryType::Symlink, link.to_link().to_owned()),
            NodeType::File if node.meta.links > 1 => {
                let identity = (node.meta.device_id, node.meta.inode, Attributes::of(node).modified);
                match self.linked.entry(identity).or_insert_with(|| path.to_owned()) {
                    first if first == path => return Ok(false),
                    first => (EntryType::Link, first.clone()),
                }
            }
            NodeType::File => return Ok(false),
            _ => bail!("{} is a device or a socket, which a data folder does not hold", path.display()),
        };
        self.add_header(kind, path, node, &target, 0, Vec::new()).map(|()| true)
    }

    /// `contents` must write `length` bytes.
    pub fn add_file(
        &mut self,
        (path, node): (&Path, &Node),
        records: Vec<Record>,
        length: u64,
        contents: &mut dyn FnMut(&mut dyn Write) -> Result<()>,
    ) -> Result<()> {
        self.add_header(EntryType::Regular, path, node, Path::new(""), length, records)?;
        let mut output = Counted(self.tar.get_mut(), 0);
        contents(&mut output)?;
        ensure!(output.1 == length, "{} has {} of its {length} bytes", path.display(), output.1);
        self.pad(length)
    }

    /// The same, of contents that are zstd frames already, and hold the node's size. A zstd stream is any row of frames.
    pub fn add_compressed_file(
        &mut self,
        (path, node): (&Path, &Node),
        frames: &mut dyn FnMut(&mut dyn Write) -> Result<()>,
    ) -> Result<()> {
        self.add_header(EntryType::Regular, path, node, Path::new(""), node.meta.size, Vec::new())?;
        let mut output = std::mem::replace(self.tar.get_mut(), compressor(Box::new(io::sink()))?).finish()?;
        frames(&mut output)?;
        *self.tar.get_mut().get_mut() = output;
        self.pad(node.meta.size)
    }

    fn pad(&mut self, length: u64) -> Result<()> {
        Ok(self.tar.get_mut().write_all(&vec![0; (length.next_multiple_of(BLOCK) - length) as usize])?)
    }

    pub fn finish(self) -> Result<()> {
        Ok(self.tar.into_inner()?.finish()?.flush()?)
    }

    /// Writes ahead of it what does not fit. Names are set as bytes, since the tar crate would tidy them.
    fn add_header(
        &mut self,
        kind: EntryType,
        path: &Path,
        node: &Node,
        target: &Path,
        length: u64,
        mut records: Vec<Record>,
    ) -> Result<()> {
        let attributes = Attributes::of(node);
        let (seconds, nanos) = attributes.modified_parts();
        if nanos != 0 || seconds < 0 {
            let (sign, since) = (if seconds < 0 { "-" } else { "" }, attributes.modified.abs());
            records.push((
                "mtime".into(),
                format!("{sign}{}.{:09}", since / 1_000_000_000, since % 1_000_000_000).into(),
            ));
        }
        records.extend(attributes.xattrs.iter().map(|(name, value)| {
            match value.contains(&b'\n') || name.contains(['\n', '=', '%']) {
                true => (
                    format!("{ENCODED_XATTR}{}", utf8_percent_encode(name, NON_ALPHANUMERIC)),
                    BASE64_STANDARD_NO_PAD.encode(value).into(),
                ),
                false => (format!("{XATTR}{name}"), value.clone()),
            }
        }));
        self.tar
            .append_pax_extensions(records.iter().map(|(key, value)| (key.as_str(), value.as_slice())))?;

        let path = if path.as_os_str().is_empty() { b"." } else { path.as_os_str().as_bytes() };
        let (name, target) =
            ([path, if kind.is_dir() { b"/" } else { b"" }].concat(), target.as_os_str().as_bytes());
        for (kind, text) in [(EntryType::GNULongName, &name[..]), (EntryType::GNULongLink, target)] {
            if text.len() > SHORT_NAME {
                let mut long = plain_header(kind, b"././@LongLink", b"", text.len() as u64 + 1);
                long.set_cksum();
                self.tar.append(&long, text.chain(&[0][..]))?;
            }
        }
        let mut header = plain_header(kind, &name, target, length);
        if attributes.user_is_root {
            header.set_username(ROOT_NAME)?;
        }
        if attributes.group_is_root {
            header.set_groupname(ROOT_NAME)?;
        }
        header.set_mode(attributes.permissions);
        header.set_uid(attributes.user.into());
        header.set_gid(attributes.group.into());
        header.set_mtime(seconds.try_into().unwrap_or(0));
        header.set_cksum();
        Ok(self.tar.get_mut().write_all(header.as_bytes())?)
    }
}

pub fn plain_header(kind: EntryType, name: &[u8], target: &[u8], length: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(length);
    header.set_mode(0o700);
    header.set_uid(0);
    header.set_gid(0);
    let fields = header.as_old_mut();
    for (field, text) in [(&mut fields.name, name), (&mut fields.linkname, target)] {
        field.iter_mut().zip(text).for_each(|(place, byte)| *place = *byte);
    }
    header
}

/// A reader that fails once it has given as much as it was allowed.
struct Rationed<'a, R>(R, &'a std::cell::Cell<u64>);

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(count as u64);
        self.1.set(left.ok_or_else(|| io::Error::other("a header is too long"))?);
        Ok(count)
    }
}

pub enum Member<'a> {
    Folder,
    File {
        length: u64,
        contents: &'a mut dyn Read,
    },
    /// Another name for the file at this path.
    HardLink(PathBuf),
    Symlink(PathBuf),
    Fifo,
}

pub struct Item<'a> {
    /// It has only plain names. The top's is empty.
    pub path: PathBuf,
    pub member: Member<'a>,
    pub attributes: Attributes,
    /// Those that are neither a time nor an extended attribute.
    pub records: Vec<Record>,
}

/// Refuses what is not within the folder that it is relative to.
pub fn inside(name: &Path) -> Result<PathBuf> {
    let parts = name.components().filter(|part| *part != Component::CurDir);
    ensure!(
        parts.clone().all(|part| matches!(part, Component::Normal(_))),
        "it leads outside the data folder"
    );
    Ok(parts.collect())
}

fn item<'a>(entry: &'a mut tar::Entry<impl Read>) -> Result<Item<'a>> {
    let (header, length) = (entry.header().clone(), entry.size());
    let (path, target) = (inside(&entry.path()?)?, entry.link_name()?.unwrap_or_default().into_owned());
    let is_root = |name: Option<&[u8]>| name == Some(ROOT_NAME.as_bytes());
    let (mut records, mut attributes) = (
        Vec::new(),
        Attributes {
            permissions: header.mode()? & 0o7777,
            user: header.uid()?.try_into()?,
            group: header.gid()?.try_into()?,
            user_is_root: is_root(header.username_bytes()),
            group_is_root: is_root(header.groupname_bytes()),
            modified: i128::from(header.mtime()?) * 1_000_000_000,
            xattrs: Vec::new(),
        },
    );
    for record in entry.pax_extensions()?.into_iter().flatten().flatten() {
        let (key, value) = (record.key()?, record.value_bytes());
        if key == "mtime" {
            attributes.modified = format!("{}s", record.value()?)
                .parse::<SignedDuration>()
                .map_or(attributes.modified, |it| it.as_nanos());
        } else if let Some(name) = key.strip_prefix(XATTR) {
            attributes.xattrs.push((name.into(), value.into()));
        } else if let Some(name) = key.strip_prefix(ENCODED_XATTR) {
            let value = BASE64_STANDARD_NO_PAD.decode(record.value()?.trim_end_matches('='))?;
            attributes.xattrs.push((percent_decode_str(name).decode_utf8()?.into(), value));
        } else {
            ensure!(
                !key.starts_with("GNU.sparse."),
                "it is sparse in a way that can't be read; make the archive without --sparse"
            );
            records.push((key.into(), value.into()));
        }
    }
    attributes.xattrs.sort();
    attributes.xattrs.dedup_by(|one, other| one.0 == other.0);
    let member = match header.entry_type() {
        EntryType::Directory => Member::Folder,
        _ if path.as_os_str().is_empty() => bail!("the top of the archive is not a folder"),
        EntryType::Regular | EntryType::GNUSparse => Member::File { length, contents: entry },
        EntryType::Link => Member::HardLink(inside(&target)?),
        EntryType::Symlink => Member::Symlink(target),
        EntryType::Fifo => Member::Fifo,
        _ => bail!("it is a device, or something else that a data folder does not hold"),
    };
    Ok(Item { path, member, attributes, records })
}

/// Succeeds only if the archive is whole.
pub fn read(input: &mut dyn BufRead, each: &mut dyn FnMut(Item) -> Result<()>) -> Result<()> {
    let mut decoder = zstd::Decoder::with_buffer(input)?;
    decoder.window_log_max(LARGEST_WINDOW_LOG)?;
    let ration = std::cell::Cell::new(LARGEST_HEADERS);
    let mut archive = tar::Archive::new(Rationed(decoder, &ration));
    for entry in archive.entries().context(DAMAGED)? {
        let mut entry = entry.context(DAMAGED)?;
        let name = entry.path()?.into_owned();
        ration.set(u64::MAX);
        if !entry.header().entry_type().is_pax_global_extensions() {
            item(&mut entry).and_then(&mut *each).with_context(|| format!("cannot unpack {name:?}"))?;
        }
        ration.set(LARGEST_HEADERS);
    }
    // A tar ends with two empty blocks, of which one has been read.
    let rest = io::copy(&mut archive.into_inner(), &mut io::sink()).context(DAMAGED)?;
    ensure!(rest >= BLOCK, DAMAGED);
    Ok(())
}
