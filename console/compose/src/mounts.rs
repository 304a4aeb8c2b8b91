//! `volumes`, `configs` and `secrets`, which become `volumes`, `files` and `secret_files`.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::Result;
use mcp_proto::{names::SecretName, spec::Volume};

use crate::{
    document::Key,
    mount_forms::{Request, request},
    names::label,
    paths::{self, Contents},
    variables::Values,
};

/// What a service's `files` may hold.
const FILE_ROOM: usize = 1 << 20;
/// A path with one of these words in it is probably written to.
const DATA_WORDS: [&str; 14] = [
    "data", "db", "database", "lib", "log", "logs", "cache", "uploads", "storage", "backup", "backups",
    "media", "tmp", "run",
];

#[derive(Default)]
pub struct Mounts {
    pub volumes: Vec<Volume>,
    /// These two are by path in the container.
    pub files: Values,
    pub secret_files: Values,
    /// What `files` hold.
    pub texts: Vec<(PathBuf, String)>,
}

/// What the components' mounts share.
pub struct Storage<'a> {
    root: Key<'a>,
    folder: &'a Path,
    service: &'a str,
    file_room: usize,
    /// The entries of the data folder, by what they were in compose. Two origins never share one.
    places: BTreeMap<Origin, String>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Origin {
    Named(String),
    Anonymous { component: String, target: String },
    Local(PathBuf),
}

impl<'a> Storage<'a> {
    pub fn new(root: Key<'a>, folder: &'a Path, service: &'a str) -> Self {
        Self { root, folder, service, file_room: FILE_ROOM, places: BTreeMap::new() }
    }

    pub fn mounts(&mut self, service: &Key<'a>, component: &str) -> Result<Mounts> {
        let mut mounts = Mounts::default();
        let mut targets = Vec::new();
        for item in service.list("secrets")? {
            let (name, declared, target) = self.reference(&item, "secrets", "/run/secrets")?;
            mounts.secret_files.insert(target.clone(), self.secret(&name, &declared)?);
            targets.push(target);
        }
        for item in service.list("configs")? {
            let (_, declared, target) = self.reference(&item, "configs", "/")?;
            if let Some(found) = self.config(&declared, &target)? {
                self.add_files(&mut mounts, &target, found, &declared);
            }
            targets.push(target);
        }
        let requests = service.list("volumes")?.into_iter().map(request).collect::<Result<Vec<_>>>()?;
        targets.extend(requests.iter().map(|request| request.target.clone()));
        for (index, request) in requests.iter().enumerate() {
            if requests[index + 1..].iter().any(|later| later.target == request.target) {
                request.key.leave("a later volume is mounted at the same path");
                continue;
            }
            let host = match &*request.kind {
                "volume" => self.volume(request, component)?,
                "bind" if request.source.get(1..2) == Some(":") => {
                    request.key.leave("a node has no drive letters; use a named volume");
                    continue;
                }
                "bind" if self.is_on_node(&request.source) => {
                    if !request.source.starts_with("/srv/") {
                        request.key.note(format!(
                            "{} is a path on the node, and must be in its agent's `allowed_mounts`",
                            request.source
                        ));
                    }
                    self.resolve(&request.source).display().to_string()
                }
                "bind" => match self.as_files(request, &targets) {
                    Ok(found) => {
                        self.add_files(&mut mounts, &request.target, found, &request.key);
                        continue;
                    }
                    Err(why) => self.in_data_folder(request, why),
                },
                other => {
                    request.key.leave(format!("there is no mount of type {other}"));
                    continue;
                }
            };
            let text = format!("{host}:{}:{}", request.target, request.options.join(","));
            mounts.volumes.push(request.key.parse(text.trim_end_matches(':'))?);
        }
        Ok(mounts)
    }

    fn resolve(&self, path: &str) -> PathBuf {
        paths::resolve(path, self.folder, &self.root.document.variables)
    }

    /// `$PWD/conf` is not, for it is beside the compose file.
    fn is_on_node(&self, source: &str) -> bool {
        source.starts_with('/')
            && (self.folder.parent().is_none() || !self.resolve(source).starts_with(self.folder))
    }

    /// The entry that `user` refers to, in a top-level section.
    fn declaration(&self, section: &str, name: &str, user: &Key) -> Result<Key<'a>> {
        let declared = self.root.get(section)?.map(|all| all.declared(name)).transpose()?.flatten();
        declared
            .ok_or_else(|| user.error(format!("{name:?} is not in the top-level `{section}`; add it there")))
    }

    /// The name, declaration and path in the container of a secret or config.
    fn reference(&self, item: &Key, section: &str, base: &str) -> Result<(String, Key<'a>, String)> {
        let (name, target) = match item.is_map() {
            true => (item.require("source")?.text()?, item.text_of("target")?),
            false => (item.text()?, None),
        };
        let target: PathBuf = Path::new(base).join(target.as_ref().unwrap_or(&name)).components().collect();
        Ok((name.clone(), self.declaration(section, &name, item)?, target.display().to_string()))
    }

    fn secret(&self, name: &str, declared: &Key) -> Result<String> {
        // The whole fleet has one store, and many stacks have a db_password.
        let name: SecretName = declared.parse(&format!("{}-{name}", self.service))?;
        let quote =
            |text: &str| shlex::try_quote(text).map(String::from).map_err(|error| declared.error(error));
        let command = match (declared.text_of("file")?, declared.text_of("environment")?) {
            (Some(file), _) => {
                format!("mcp secret set {name} < {}", quote(&self.resolve(&file).to_string_lossy())?)
            }
            (None, Some(variable)) => format!("printf %s \"${}\" | mcp secret set {name}", quote(&variable)?),
            (None, None) => format!("mcp secret set {name} < FILE"),
        };
        declared.get("name")?.iter().chain(&declared.get("external")?).for_each(Key::pass_over);
        declared.note(format!("store it before the first deploy:\n{command}"));
        Ok(name.to_string())
    }

    fn config(&self, declared: &Key, target: &str) -> Result<Option<(PathBuf, Contents)>> {
        declared.get("name")?;
        let Some(file) = declared.text_of("file")? else {
            declared.leave(format!("save its content in a file, and add that to `files` at {target:?}"));
            return Ok(None);
        };
        let path = self.resolve(&file);
        let contents = Contents::of(&path, self.file_room);
        if contents.is_none() {
            declared.leave(format!("{file} cannot be read, or takes the service's `files` past 1 MiB"));
        }
        Ok(contents.map(|contents| (path, contents)))
    }

    fn add_files(
        &mut self,
        mounts: &mut Mounts,
        target: &str,
        (path, contents): (PathBuf, Contents),
        key: &Key,
    ) {
        self.file_room -= contents.bytes;
        if contents.texts.iter().any(|(_, text)| text.contains("PRIVATE KEY-----")) {
            key.note("this holds a private key, which every revision would store; move it to `secret_files`");
        }
        mounts.files.insert(target.into(), path.display().to_string());
        mounts.texts.extend(contents.texts);
    }

    /// The source for `files`, or why the mount is not configuration.
    fn as_files(&self, request: &Request, targets: &[String]) -> Result<(PathBuf, Contents), &'static str> {
        let Request { key, source, target, options, .. } = request;
        let path = self.resolve(source);
        if !path.exists() {
            return Err("it does not exist here");
        }
        if self.folder.starts_with(&path) {
            return Err("it holds the whole project, which belongs in an image");
        }
        if targets.iter().any(|other| other != target && Path::new(other).starts_with(target)) {
            return Err("something else is mounted inside it");
        }
        let contents =
            Contents::of(&path, self.file_room).ok_or("it is too large for `files`, or unreadable")?;
        let is_read_only = options.iter().any(|option| option == "ro");
        if !is_read_only {
            let words = format!("{}/{target}", path.file_name().unwrap_or_default().display()).to_lowercase();
            let is_named_as_data =
                target == "/config" || words.split(['/', '-', '_', '.']).any(|it| DATA_WORDS.contains(&it));
            let is_binary = contents.texts.iter().any(|(_, text)| text.contains('\0'));
            if contents.texts.is_empty() || is_binary || (path.is_dir() && is_named_as_data) {
                return Err("it looks like data");
            }
            key.note(format!(
                "{source} becomes `files`, which are read-only; if it is written to, make it a volume"
            ));
        }
        Ok((path, contents))
    }

    fn in_data_folder(&mut self, request: &Request, why: &str) -> String {
        let path = self.resolve(&request.source);
        // What is outside the project keeps only its last name.
        let base = if path.starts_with(self.folder) { self.folder } else { path.parent().unwrap_or(&path) };
        let mut parts = path.strip_prefix(base).unwrap_or(&path).iter();
        let top = parts.next().unwrap_or_default();
        let wanted = if top.is_empty() { "project".into() } else { top.to_string_lossy() };
        let mut host = Path::new(".").join(self.place(Origin::Local(base.join(top)), &wanted));
        host.extend(parts);
        request.key.note(format!(
            "{} is not copied, since {why}; the volume is {} in the data folder on the node, and starts empty (see `mcp push`)",
            request.source,
            host.display()
        ));
        host.display().to_string()
    }

    fn volume(&mut self, request: &Request, component: &str) -> Result<String> {
        let Request { key, source, target, .. } = request;
        if source.is_empty() {
            let origin = Origin::Anonymous { component: component.into(), target: target.clone() };
            let name = self.place(origin, &label(&format!("{component}{target}")));
            key.note(format!("the volume at {target} had no name; it is now {name}, and outlives deploys"));
            return Ok(name);
        }
        if !source.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it))
            || source.starts_with('.')
        {
            return Err(key.error(format!("{source:?} is not a volume's name; start a path with ./ or /")));
        }
        let declared = self.declaration("volumes", source, key)?;
        declared.get("name")?;
        if let Some(driver) = declared.get("driver")?
            && driver.text()? != "local"
        {
            driver.leave("a volume is a folder in the service's data folder");
        }
        declared.note("it starts with the image's contents; data that compose holds is not copied");
        Ok(self.place(Origin::Named(source.clone()), source))
    }

    fn place(&mut self, origin: Origin, wanted: &str) -> String {
        if let Some(name) = self.places.get(&origin) {
            return name.clone();
        }
        let name = crate::names::unused(wanted, |name| self.places.values().any(|taken| taken == name));
        self.places.insert(origin, name.clone());
        name
    }
}
