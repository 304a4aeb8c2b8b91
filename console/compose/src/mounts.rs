//! `volumes`, `configs` and `secrets`, which become `volumes`, `files` and `secret_files`.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::Result;
use mcp_proto::{
    names::SecretName,
    spec::{Tmpfs, Volume, is_named_as_a_file},
};

use crate::{
    binds::{Binds, FILE_ROOM},
    document::Key,
    mount_forms::{Request, requests},
    names::label,
    paths::Contents,
    variables::Values,
};

#[derive(Default)]
pub struct Mounts {
    pub volumes: Vec<Volume>,
    /// These two are by path in the container.
    pub files: Values,
    pub secret_files: Values,
    pub tmpfs: Vec<Tmpfs>,
}

/// What the components' mounts share.
pub struct Storage<'a> {
    root: Key<'a>,
    binds: Binds<'a>,
    service: &'a str,
    file_room: usize,
    /// The entries of the data folder, by what they were in compose. Two origins never share one.
    places: BTreeMap<Origin, String>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Origin {
    /// By its key or, after a slash, by its name in the engine.
    Named(String),
    Anonymous {
        component: String,
        target: String,
    },
    Local(PathBuf),
}

impl<'a> Storage<'a> {
    pub fn new(root: Key<'a>, binds: Binds<'a>, service: &'a str) -> Self {
        Self { root, binds, service, file_room: FILE_ROOM, places: BTreeMap::new() }
    }

    pub fn mounts(&mut self, service: &Key<'a>, component: &str) -> Result<Mounts> {
        let mut mounts = Mounts::default();
        let mut targets = Vec::new();
        let mut secrets = BTreeMap::new();
        for item in service.list("secrets")? {
            let (name, declared, target) = self.reference(&item, "secrets", "/run/secrets")?;
            secrets.insert(target, (name, declared)).iter().for_each(|(_, replaced)| replaced.pass_over());
        }
        for (target, (name, declared)) in secrets {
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
        let requests = requests(service)?;
        targets.extend(requests.iter().map(|request| request.target.clone()));
        targets.extend(crate::container::tmpfs(service)?.iter().map(|it| it.path.display().to_string()));
        for request in &requests {
            let host = match &*request.kind {
                "volume" => Some(self.volume(request, component)?),
                "bind" => self.bind(request, &targets, &mut mounts),
                "tmpfs" => {
                    mounts.tmpfs.push(request.tmpfs()?);
                    None
                }
                other => {
                    request.key.lose(format!("there is no mount of type {other}"));
                    None
                }
            };
            let Some(host) = host else { continue };
            let text = format!("{host}:{}:{}", request.target, request.options.join(","));
            mounts.volumes.push(request.key.parse(text.trim_end_matches(':'))?);
        }
        Ok(mounts)
    }

    /// The volume's source, if it becomes one.
    fn bind(&mut self, request: &Request, targets: &[String], mounts: &mut Mounts) -> Option<String> {
        let Request { source, target, .. } = request;
        let (path, key) = (request.key.resolve(source), request.key.about(source));
        if source.get(1..2) == Some(":") {
            request.key.lose("a node has no drive letters; use a named volume");
            return None;
        }
        if self.binds.is_on_node(&path) {
            // The usual data root.
            if !path.starts_with("/srv") {
                key.warn("a path on the node; add it to allowed_mounts under [agent]");
            }
            return Some(path.display().to_string());
        }
        let is_covered = targets.iter().any(|other| other != target && Path::new(other).starts_with(target));
        let why = match self.binds.as_files(&path, request, self.file_room) {
            Ok(_) if is_covered => "something else is mounted inside it",
            Ok(contents) => {
                if !request.is_read_only() {
                    key.note("becomes `files`, which are read-only; if it is written to, mark it :rw and import again");
                }
                self.add_files(mounts, target, (path, contents), &request.key);
                return None;
            }
            Err(why) => why,
        };
        let top = self.binds.top_of(&path);
        let wanted = if self.binds.is_project(top) {
            "project".into()
        } else {
            top.file_name().unwrap_or("root".as_ref()).to_string_lossy()
        };
        let mut host = Path::new(".").join(self.place(Origin::Local(top.into()), &wanted));
        host.extend(path.strip_prefix(top).unwrap_or(&path));
        let is_file = path.is_file()
            || (!path.exists() && [&path, Path::new(target)].into_iter().any(is_named_as_a_file));
        if is_file || path.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
            key.warn(format!(
                "not copied; it starts empty in the data folder on the node, so send what it needs with `mcp push`\n\
                 # {source} is a volume ({}) and not `files`, since {why}",
                host.display()
            ));
        } else {
            key.note("now in the service's data folder on the node");
        }
        Some(host.display().to_string())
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
                format!(
                    "mcp secret set {name} < {}",
                    quote(&declared.require("file")?.resolve(&file).to_string_lossy())?
                )
            }
            (None, Some(variable)) => {
                format!("printf %s \"${{{}:?}}\" | mcp secret set {name}", quote(&variable)?)
            }
            (None, None) => format!("mcp secret set {name} < FILE"),
        };
        declared.get("name")?.iter().chain(&declared.get("external")?).for_each(Key::pass_over);
        declared.warn(format!("store it before the first deploy:\n{command}"));
        Ok(name.to_string())
    }

    fn config(&self, declared: &Key, target: &str) -> Result<Option<(PathBuf, Contents)>> {
        declared.get("name")?;
        let Some(file) = declared.text_of("file")? else {
            declared.lose(format!("save its content in a file, and add that to `files`\n# at {target}"));
            return Ok(None);
        };
        let path = declared.require("file")?.resolve(&file);
        let contents = Contents::of(&path, self.file_room);
        if contents.is_none() {
            declared.lose(format!("{file} cannot be read, or takes the service's `files` past 1 MiB"));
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
    }

    fn volume(&mut self, request: &Request, component: &str) -> Result<String> {
        let Request { key, source, target, .. } = request;
        if source.is_empty() {
            let origin = Origin::Anonymous { component: component.into(), target: target.clone() };
            let name = self.place(origin, &label(&format!("{component}{target}")));
            key.about(target).note("this volume had no name; it has one now, and outlives deploys");
            return Ok(name);
        }
        if !source.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it))
            || source.starts_with('.')
        {
            return Err(key.error(format!("{source:?} is not a volume's name; start a path with ./ or /")));
        }
        let declared = self.declaration("volumes", source, key)?;
        let shared_name = declared.text_of("name")?.map(|name| format!("/{name}"));
        if declared.get("external")?.is_some_and(|it| it.is_map()) || declared.flag("external")? == Some(true)
        {
            declared.require("external")?.lose("for data that is on the node already, mount its path");
        }
        declared
            .get("driver_opts")?
            .iter()
            .for_each(|it| it.lose("for data that is on the node already, mount its path"));
        if let Some(driver) = declared.get("driver")?
            && driver.text()? != "local"
        {
            driver.lose("a volume is a folder in the service's data folder");
        }
        declared.note("starts with the image's contents; data that compose holds is not copied");
        Ok(self.place(Origin::Named(shared_name.unwrap_or(source.clone())), source))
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
