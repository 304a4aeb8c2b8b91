//! Finding a project's files and joining them into one tree: override files, `include` and `extends`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::{
    document::{Document, Key, Source},
    env_file::{self, Format},
    merge::{drop_tags, merge},
    variables::{Values, Variables},
    yaml::Node,
};

/// Both in the order in which compose looks for them.
const USUAL: [&str; 4] = ["compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml"];
const OVERRIDES: [&str; 4] = [
    "compose.override.yml",
    "compose.override.yaml",
    "docker-compose.override.yml",
    "docker-compose.override.yaml",
];
/// Of files that include each other, and of services that extend each other. A circle ends here.
const LONGEST_CHAIN: usize = 16;

pub struct Project {
    pub document: Document,
    pub root: Node,
    pub name: String,
    pub folder: PathBuf,
}

impl Project {
    /// `given` is a folder, or one file, or files that are laid over each other.
    pub fn read(given: &[PathBuf], shell: Values) -> Result<Self> {
        let first = given.first().context("name a compose file")?;
        let folder = folder_of(first)?;
        let (mut document, mut variables) = (Document::new(&folder), Variables::new(shell));
        add_env_files(&document, &mut variables, &Vec::from_iter(dot_env(&folder)))?;

        let files = files(given, &variables)?;
        let read = |file: &PathBuf| {
            document.read(Source { file: file.clone(), folder: folder.clone(), variables: variables.clone() })
        };
        let trees = files.iter().map(read).collect::<Result<Vec<_>>>()?;
        let name = name(&document, &trees, &folder, &variables)?;
        document.define("COMPOSE_PROJECT_NAME", &name);
        for tree in trees.iter().skip(given.len()) {
            document.key(tree, "").remark("this file is laid over the first, as compose does");
        }
        if let ([file], Some(_), Some(tree)) = (given, variables.get("COMPOSE_FILE"), trees.first())
            && !file.is_dir()
        {
            document
                .key(tree, "")
                .note("$COMPOSE_FILE names the project's files; to follow it, import the folder");
        }
        let mut root = join(&mut document, trees, 0)?;
        drop_tags(&mut root);
        Ok(Self { document, root, name, folder })
    }
}

/// For a pipe, the current folder.
fn folder_of(given: &Path) -> Result<PathBuf> {
    let parent = given.parent().filter(|it| given.is_file() && !["", "/dev"].map(Path::new).contains(it));
    let folder = if given.is_dir() { given } else { parent.unwrap_or(Path::new(".")) };
    folder.canonicalize().with_context(|| format!("cannot find the folder {}", folder.display()))
}

fn files(given: &[PathBuf], variables: &Variables) -> Result<Vec<PathBuf>> {
    let [only] = given else { return Ok(given.into()) };
    let first_of =
        |names: [&str; 4], folder: &Path| names.iter().map(|it| folder.join(it)).find(|it| it.is_file());
    let file = match (only.is_dir(), variables.get("COMPOSE_FILE").filter(|it| !it.is_empty())) {
        (true, Some(list)) => {
            let separator =
                variables.get("COMPOSE_PATH_SEPARATOR").filter(|it| !it.is_empty()).unwrap_or(":");
            return Ok(list.split(separator).map(|file| only.join(file)).collect());
        }
        (true, None) => first_of(USUAL, only)
            .with_context(|| format!("{} has no compose.yaml; name the compose file", only.display()))?,
        (false, _) => only.clone(),
    };
    let beside = file.parent().filter(|_| USUAL.iter().any(|usual| file.ends_with(usual)));
    let over = beside.and_then(|folder| first_of(OVERRIDES, folder));
    Ok([file].into_iter().chain(over).collect())
}

fn dot_env(folder: &Path) -> Option<PathBuf> {
    Some(folder.join(".env")).filter(|file| file.is_file())
}

fn add_env_files(document: &Document, variables: &mut Variables, files: &[PathBuf]) -> Result<()> {
    let mut values = Values::new();
    for file in files {
        for warning in env_file::read(file, Format::Compose, variables, &mut values)? {
            document.add_note(warning.weight, file, warning.line, warning.subject, warning.message);
        }
    }
    variables.add(values);
    Ok(())
}

fn name(document: &Document, trees: &[Node], folder: &Path, variables: &Variables) -> Result<String> {
    let mut in_files = None;
    for root in trees.iter().map(|tree| document.key(tree, "")).filter(Key::is_map) {
        in_files = root.text_of("name")?.or(in_files);
    }
    let outside = variables.get("COMPOSE_PROJECT_NAME").filter(|name| !name.is_empty());
    let of_folder = || {
        let name = folder.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        name.replace(|it: char| !it.is_ascii_alphanumeric() && !"_-".contains(it), "")
            .trim_start_matches(['_', '-'])
            .into()
    };
    Ok(outside.map(Into::into).or(in_files).unwrap_or_else(of_folder))
}

/// Each tree, with what it includes and extends, over those before it.
fn join(document: &mut Document, trees: Vec<Node>, depth: usize) -> Result<Node> {
    let mut joined = None;
    for mut tree in trees {
        if let Some(list) = tree.remove("include") {
            let listed = document.key(&list, "include").items()?;
            let sources = listed.iter().map(|item| included(item, depth)).collect::<Result<Vec<_>>>()?;
            for sources in sources {
                let trees = sources.into_iter().map(|source| document.read(source)).collect::<Result<_>>()?;
                let mut other = join(document, trees, depth + 1)?;
                other.remove("name");
                drop_tags(&mut other);
                tree = merge(other, tree, &[]);
            }
        }
        if let Some(services) = tree.get_mut("services") {
            let as_written = services.clone();
            let names = Vec::from_iter(
                document.key(&as_written, "services").entries()?.into_iter().map(|it| it.0.to_owned()),
            );
            ensure!(names.len() <= 1000, "there are more than the limit of 1000 services");
            for name in names {
                let service = extended(document, &as_written, &name, 0)?;
                if let Some((place, service)) = services.get_mut(&name).zip(service) {
                    *place = service;
                }
            }
        }
        joined = Some(match joined {
            Some(earlier) => merge(earlier, tree, &[]),
            None => tree,
        });
    }
    joined.context("`include` names no file")
}

/// The files of one item of `include`. They are a project of their own, with its folder and its `.env`.
fn included(item: &Key, depth: usize) -> Result<Vec<Source>> {
    if depth >= LONGEST_CHAIN {
        return Err(item.error(format!(
            "files include each other in a circle, or deeper than the limit of {LONGEST_CHAIN}"
        )));
    }
    let long = |name| if item.is_map() { item.one_or_more(name) } else { Ok(Vec::new()) };
    let files = if item.is_map() { long("path")? } else { vec![item.clone()] };
    let files = files.iter().map(local_file).collect::<Result<Vec<_>>>()?;
    let first = files.first().ok_or_else(|| item.error("`path` is missing"))?;
    let folder = match long("project_directory")?.first() {
        Some(folder) => folder.resolve(&folder.text()?),
        None => first.parent().unwrap_or(first).into(),
    };
    let mut env_files = long("env_file")?.iter().map(local_file).collect::<Result<Vec<_>>>()?;
    env_files.extend(dot_env(&folder).filter(|_| env_files.is_empty()));
    let mut variables = item.variables().clone();
    add_env_files(item.document, &mut variables, &env_files)?;
    if let Some((_, unknown)) = item.left_over().first() {
        return Err(unknown.error("`include` takes path, project_directory and env_file"));
    }
    Ok(files
        .into_iter()
        .map(|file| Source { file, folder: folder.clone(), variables: variables.clone() })
        .collect())
}

fn local_file(key: &Key) -> Result<PathBuf> {
    let text = key.text()?;
    if text.contains("://") || text.starts_with("git@") {
        return Err(key.error("only files on this machine are read; fetch it, and name the copy"));
    }
    let file = key.resolve(&text);
    if !file.is_file() {
        return Err(key.error(format!("there is no file {}", file.display())));
    }
    Ok(file)
}

/// The service, laid over the one that it extends. `None` if `services` has none of that name.
fn extended(document: &mut Document, services: &Node, name: &str, depth: usize) -> Result<Option<Node>> {
    let Some(mut service) = services.get(name).cloned() else { return Ok(None) };
    document.spend(&service)?;
    let Some(extends) = service.remove("extends") else { return Ok(Some(service)) };
    let path = format!("services.{name}.extends");
    let key = document.key(&extends, &path);
    if depth >= LONGEST_CHAIN {
        bail!(key.error(format!(
            "services extend each other in a circle, or deeper than the limit of {LONGEST_CHAIN}"
        )));
    }
    let (base, file) = match key.is_map() {
        true => (key.require("service")?.text()?, key.get("file")?.as_ref().map(local_file).transpose()?),
        false => (key.text()?, None),
    };
    let found = match file {
        Some(file) => {
            let (folder, variables) = (file.parent().unwrap_or(&file).into(), key.variables().clone());
            let others = document.read(Source { file, folder, variables })?.remove("services");
            others.map(|others| extended(document, &others, &base, depth + 1)).transpose()?.flatten()
        }
        None => extended(document, services, &base, depth + 1)?,
    };
    let mut found = found.ok_or_else(|| {
        document.key(&extends, &path).error(format!("there is no service {base:?} to extend"))
    })?;
    drop_tags(&mut found);
    Ok(Some(merge(found, service, &["services", name])))
}
