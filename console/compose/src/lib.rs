//! Turns a compose file into a service definition. Values are what compose makes of them, the result is
//! valid, and every key that is not carried over is named in a note. Nothing is written or run.

mod command;
mod component;
mod document;
mod env_file;
mod environment;
mod images;
mod left_over;
mod limits;
mod lookalikes;
mod mount_forms;
mod mounts;
mod names;
mod passwords;
mod paths;
mod ports;
mod startup;
mod variables;
mod writer;
mod yaml;

use std::{
    collections::{BTreeMap, HashSet},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use component::Stack;
use document::{Document, Key};
use mcp_definition::Definition;
use mcp_proto::names::ServiceName;
use mounts::Storage;
use names::{Names, label};
use variables::{Values, Variables};
use writer::{Table, comment};

/// The way round whatever joins several compose files.
const FLATTEN: &str = "import what `docker compose config` prints";
const MOST_SERVICES: usize = 64;
const LARGEST_DEFINITION: usize = 1 << 20;

pub struct Imported {
    /// TOML. Paths of this machine are absolute, so it can be saved anywhere.
    pub definition: String,
    /// What the operator should know or do, each with its place in the file.
    pub notes: Vec<String>,
}

/// `shell` is the environment that compose would be run in.
pub fn import(file: &Path, name: Option<ServiceName>, shell: BTreeMap<String, String>) -> Result<Imported> {
    ensure!(!file.is_dir(), "{} is a folder; name the compose file in it", file.display());
    let mut document = Document::read(file, Variables::new(shell))?;
    let folder = folder_of(file)?;
    let mut notes = read_dot_env(&folder, &mut document.variables)?;
    let services = document.root().is_map().then(|| document.root().get("services")).transpose()?.flatten();
    ensure!(
        services.is_some(),
        "{} has no `services`; is it a compose file of version 2 or later?",
        file.display()
    );
    let project = project_name(&document, &folder)?;
    let name = match name {
        Some(name) => name,
        None => label(&project)
            .parse()
            .ok()
            .filter(|_| project.is_ascii())
            .with_context(|| format!("{project:?} makes no service name; give one with --name"))?,
    };
    document.variables.add(Values::from([("COMPOSE_PROJECT_NAME".into(), project)]));
    notes.extend(
        override_beside(file)
            .map(|other| format!("{} is not read; to include it, {FLATTEN}", other.display())),
    );

    let mut report = Report { document: &document, notes, seen: HashSet::new() };
    let definition = convert(&document.root(), name.as_str(), &folder, &mut report)?;
    check(&definition, &folder).with_context(|| format!("{} makes no valid definition", file.display()))?;
    Ok(Imported { definition, notes: report.notes })
}

/// For a pipe, the current folder.
fn folder_of(file: &Path) -> Result<PathBuf> {
    let folder =
        file.parent().filter(|folder| file.is_file() && !["", "/dev"].map(Path::new).contains(folder));
    let folder = folder.unwrap_or(Path::new("."));
    folder.canonicalize().with_context(|| format!("cannot find the folder {}", folder.display()))
}

fn read_dot_env(folder: &Path, variables: &mut Variables) -> Result<Vec<String>> {
    let (file, mut values) = (folder.join(".env"), Values::new());
    if !file.is_file() {
        return Ok(Vec::new());
    }
    let warnings = env_file::read(&file, env_file::Format::Compose, variables, &mut values)?;
    variables.add(values);
    Ok(warnings)
}

fn project_name(document: &Document, folder: &Path) -> Result<String> {
    let in_file = document.root().text_of("name")?;
    let outside = document.variables.get("COMPOSE_PROJECT_NAME").filter(|name| !name.is_empty());
    let of_folder = || {
        let name = folder.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        name.replace(|it: char| !it.is_ascii_alphanumeric() && !"_-".contains(it), "")
            .trim_start_matches(['_', '-'])
            .into()
    };
    Ok(outside.map(Into::into).or(in_file).unwrap_or_else(of_folder))
}

/// The file that compose would lay over this one unasked.
fn override_beside(file: &Path) -> Option<PathBuf> {
    ["override.yaml", "override.yml"]
        .into_iter()
        .map(|ending| file.with_extension(ending))
        .find(|it| it.exists())
}

/// Each note goes to the operator once, and into the definition as a comment.
struct Report<'a> {
    document: &'a Document,
    notes: Vec<String>,
    seen: HashSet<String>,
}

impl Report<'_> {
    /// For the notes since the last call. `within` is the path that goes without saying.
    fn comments(&mut self, within: &str) -> String {
        let mut comments = String::new();
        for document::Note { line, path, message } in self.document.take_notes() {
            let note = format!(
                "{}:{line}: {path}: {}",
                self.document.file.display(),
                message.replace('\n', "\n    ")
            );
            if self.seen.insert(note.clone()) {
                self.notes.push(note);
                comments +=
                    &comment(&match path.strip_prefix(within).and_then(|rest| rest.strip_prefix('.')) {
                        Some(rest) => format!("{rest}: {message}"),
                        None if path == within => message,
                        None => format!("{path}: {message}"),
                    });
            }
        }
        comments
    }
}

fn convert(root: &Key, name: &str, folder: &Path, report: &mut Report) -> Result<String> {
    let (services, left_out) = chosen_services(&root.require("services")?)?;
    let names = Names::new(&services)?;
    let component_of = |service| names.component(service).unwrap_or_default();
    let mut dependencies = Vec::new();
    for (service, key) in &services {
        let own = startup::dependencies(key, &names, &left_out)?;
        dependencies.extend(own.into_iter().map(|dependency| (component_of(service), dependency)));
    }
    let storage = Storage::new(root.clone(), folder, name);
    let mut stack = Stack {
        name,
        folder,
        names: &names,
        dependencies,
        storage,
        builds: BTreeMap::new(),
        has_route: false,
    };

    let mut remarks = report.comments("");
    let mut components = String::new();
    for (service, key) in &services {
        let component = component_of(service);
        if component != *service {
            key.note(format!("{service} becomes {component}, since a component's name is a DNS label"));
        }
        let keys = stack.component(component, key)?;
        components += &format!("\n{}[[components]]\n{keys}", report.comments(&format!("services.{service}")));
    }
    leave_the_unused(root)?;
    remarks += &report.comments("");

    let source = root.document.file.file_name().unwrap_or_default().display();
    let mut head = Table::default();
    head.text("name", Some(name));
    head.text("path", (!stack.builds.is_empty()).then(|| folder.display()));
    let mut text = format!("{}{remarks}{}", comment(&format!("Imported from {source}.")), head.under(""));
    for (image, table) in &stack.builds {
        let path = format!("build.images.{}", writer::key(image));
        text += &format!("\n[{path}]\n{}", table.under(&path));
    }
    Ok(text + &components)
}

type Services<'a> = Vec<(&'a str, Key<'a>)>;

/// Those that `docker compose up` would start, and the names of the others.
fn chosen_services<'a>(all: &Key<'a>) -> Result<(Services<'a>, Vec<&'a str>)> {
    let active = all.document.variables.get("COMPOSE_PROFILES").unwrap_or_default();
    let is_active = |profile: &str| active.split(',').any(|it| [profile, "*"].contains(&it.trim()));
    let (mut chosen, mut left_out) = (Vec::new(), Vec::new());
    for (name, service) in all.entries()? {
        let profiles = service.names("profiles")?;
        match profiles.first().filter(|_| !profiles.iter().any(|(profile, _)| is_active(profile))) {
            Some((profile, _)) => {
                service.leave(format!("it has `profiles`, so to import it set COMPOSE_PROFILES={profile}"));
                left_out.push(name);
            }
            None => chosen.push((name, service)),
        }
    }
    if !(1..=MOST_SERVICES).contains(&chosen.len()) {
        let count = chosen.len();
        return Err(all.error(format!(
            "{count} would start, outside `profiles`; a service has 1 to {MOST_SERVICES} components"
        )));
    }
    Ok((chosen, left_out))
}

fn leave_the_unused(root: &Key) -> Result<()> {
    for section in ["volumes", "secrets", "configs"] {
        // Asking for a section has its unused entries named one by one.
        root.get(section)?;
    }
    if let Some(networks) = root.get("networks")? {
        networks.leave("a service has one network of its own; to share one, set `network` in its components");
    }
    left_over::name_all(root);
    Ok(())
}

/// Whatever was not refused at its line is refused here, by the rules of `mcp check`.
fn check(definition: &str, folder: &Path) -> Result<()> {
    ensure!(definition.len() <= LARGEST_DEFINITION, "it would be larger than the limit of 1 MiB");
    let Err(invalid) = Definition::parse(&folder.join("imported.toml"), definition) else { return Ok(()) };
    // The excerpt is left out: it is of a file that nobody has, and may hold a password.
    let before = definition.lines().take(invalid.line.unwrap_or_default());
    Err(match before.filter_map(|line| line.strip_prefix("name = ")).skip(1).last() {
        Some(component) => anyhow!("in the component {component}, {}", invalid.message),
        None => anyhow!(invalid.message),
    })
}
