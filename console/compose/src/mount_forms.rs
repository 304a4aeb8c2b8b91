//! The short and long forms of an item of `volumes`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use mcp_proto::spec::Tmpfs;

use crate::{document::Key, limits};

pub struct Request<'a> {
    pub key: Key<'a>,
    /// `volume`, `bind`, `tmpfs` and so on.
    pub kind: String,
    pub source: String,
    pub target: String,
    pub options: Vec<String>,
    /// The file says so outright, and does not just leave out `ro`.
    pub is_marked_writable: bool,
}

impl Request<'_> {
    pub fn is_read_only(&self) -> bool {
        self.options.iter().any(|option| option == "ro")
    }

    /// For `type: tmpfs`.
    pub fn tmpfs(&self) -> Result<Tmpfs> {
        let option = |name| self.key.below(&["tmpfs", name]);
        let mode = |key: Key| {
            let mode = u16::try_from(key.number()?).ok().filter(|mode| *mode <= 0o7777);
            mode.ok_or_else(|| key.error("this takes a mode in octal, such as 01777"))
        };
        Ok(Tmpfs {
            size: option("size")?.map(limits::size).transpose()?.flatten(),
            mode: option("mode")?.map(mode).transpose()?,
            is_read_only: self.is_read_only(),
            ..self.key.parse(&self.target)?
        })
    }
}

/// Of several at one path, only the last, which is the one that counts.
pub fn requests<'a>(service: &Key<'a>) -> Result<Vec<Request<'a>>> {
    let mut all: Vec<Request> = Vec::new();
    for key in service.list("volumes")? {
        let request = request(key)?;
        all.extract_if(.., |earlier| earlier.target == request.target).for_each(|it| it.key.pass_over());
        all.push(request);
    }
    Ok(all)
}

fn request(key: Key) -> Result<Request> {
    let mut request = if key.is_map() { long_form(key)? } else { short_form(key)? };
    if !request.target.starts_with('/') {
        return Err(request
            .key
            .error(format!("the path in the container, {:?}, must start with /", request.target)));
    }
    request.target = Path::new(&request.target).components().collect::<PathBuf>().display().to_string();
    Ok(request)
}

fn long_form(key: Key) -> Result<Request> {
    let mut options = Vec::from_iter((key.flag("read_only")? == Some(true)).then(|| "ro".to_owned()));
    if let Some(bind) = key.get("bind")? {
        // A missing folder is always made.
        bind.get("create_host_path")?;
        options.extend(bind.text_of("selinux")?);
    }
    // Its keys are named one by one if it has any.
    key.get("volume")?;
    let (kind, target) = (key.require("type")?.text()?, key.require("target")?.text()?);
    let source = if kind == "bind" {
        key.require("source")?.text()?
    } else {
        key.text_of("source")?.unwrap_or_default()
    };
    Ok(Request {
        is_marked_writable: key.flag("read_only")? == Some(false),
        key,
        kind,
        source,
        target,
        options,
    })
}

fn short_form(key: Key) -> Result<Request> {
    let text = key.text()?;
    let has_drive = matches!(text.as_bytes(), [letter, b':', b'\\' | b'/', ..] if letter.is_ascii_alphabetic())
        && text[2..].contains(":/");
    let (drive, rest) = text.split_at(if has_drive { 2 } else { 0 });
    let (source, target, options) = match rest.split(':').collect::<Vec<_>>()[..] {
        [target] => ("", target, ""),
        [source, target] if !source.is_empty() => (source, target, ""),
        [source, target, options] if !source.is_empty() => (source, target, options),
        _ => {
            return Err(key.error(format!(
                "{text:?} is not a volume; write it like \"data:/data\" or \"./conf:/conf:ro\""
            )));
        }
    };
    let is_marked_writable = options.split(',').rfind(|option| ["ro", "rw"].contains(option)) == Some("rw");
    let (options, others): (Vec<_>, _) =
        options.split(',').partition(|option| ["ro", "z", "Z"].contains(option));
    for option in others
        .into_iter()
        .filter(|option: &&str| !["", "rw", "cached", "delegated", "consistent"].contains(option))
    {
        key.note(format!("the option {option:?} is not carried over"));
    }
    let kind = if has_drive || source.starts_with(['.', '/', '~']) { "bind" } else { "volume" };
    let options =
        options.into_iter().filter(|it| !is_marked_writable || *it != "ro").map(Into::into).collect();
    Ok(Request {
        kind: kind.into(),
        source: format!("{drive}{source}"),
        target: target.into(),
        options,
        is_marked_writable,
        key,
    })
}
