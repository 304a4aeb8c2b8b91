//! Turns a compose file into a service definition. Values are what compose makes of them, the result is
//! valid, and every key that is not carried over is named in a note. Nothing is written or run.

mod binds;
mod command;
mod component;
mod container;
mod document;
mod env_file;
mod environment;
mod images;
mod left_over;
mod limits;
mod lookalikes;
mod merge;
mod mount_forms;
mod mounts;
mod names;
mod network;
mod notes;
mod numbers;
mod passwords;
mod paths;
mod placement;
mod ports;
mod project;
mod startup;
mod variables;
mod writer;
mod yaml;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use binds::Binds;
use component::Stack;
use document::Key;
use mcp_definition::Definition;
use mcp_proto::names::ServiceName;
use mounts::Storage;
use names::{Names, label};
pub use notes::Notes;
use project::Project;
use writer::{Table, comment};

const MOST_SERVICES: usize = 64;
const LARGEST_DEFINITION: usize = 1 << 20;

pub struct Imported {
    pub name: ServiceName,
    /// TOML. Paths of this machine are absolute, so it can be saved anywhere.
    pub definition: String,
    pub notes: Notes,
}

/// This process's, as compose would see it.
pub fn environment() -> BTreeMap<String, String> {
    std::env::vars_os()
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
        .collect()
}

/// `files` is a project's folder, or its files in order. `shell` is the environment that compose would be run in.
pub fn import(
    files: &[PathBuf],
    name: Option<ServiceName>,
    shell: BTreeMap<String, String>,
) -> Result<Imported> {
    let project = Project::read(files, shell)?;
    let file = project.document.first_file().display();
    ensure!(
        project.root.get("services").is_some(),
        "{file} has no `services`; is it a compose file of version 2 or later?"
    );
    let name = match name {
        Some(name) => name,
        None => label(&project.name)
            .parse()
            .ok()
            .filter(|_| project.name.is_ascii())
            .with_context(|| format!("{:?} makes no service name; give one with --name", project.name))?,
    };
    let mut notes = Notes::default();
    let definition = convert(&project, name.as_str(), &mut notes)?;
    check(&definition, &project.folder).with_context(|| format!("{file} makes no valid definition"))?;
    Ok(Imported { name, definition, notes })
}

fn convert(project: &Project, name: &str, notes: &mut Notes) -> Result<String> {
    let Project { document, folder, .. } = project;
    let root = &document.key(&project.root, "");
    let mut comments = |within: &str| notes.add(document.take_notes(), within);
    let (services, left_out) = chosen_services(&root.require("services")?)?;
    let names = Names::new(&project.name, &services)?;
    let mut head = Table::default();
    head.text("name", Some(name));
    placement::write(&services, &mut head)?;
    network::review(root, &services)?;
    let component_of = |service| names.component(service).unwrap_or_default();
    let mut dependencies = Vec::new();
    for (service, key) in &services {
        let own = startup::dependencies(key, &names, &left_out)?;
        dependencies.extend(own.into_iter().map(|dependency| (component_of(service), dependency)));
    }
    let storage = Storage::new(root.clone(), Binds::survey(folder, &services)?, name);
    let mut stack = Stack {
        name,
        folder,
        names: &names,
        dependencies,
        storage,
        builds: BTreeMap::new(),
        taken_ports: Vec::new(),
        has_route: false,
    };

    let mut remarks = comments("");
    let mut components = String::new();
    for (service, key) in &services {
        let component = component_of(service);
        if component != *service {
            key.remark("renamed, since a component's name is a DNS label; the old name is an alias");
        }
        let keys = stack.component(component, service, key)?;
        components += &format!("\n{}[[components]]\n{keys}", comments(service));
    }
    images::review(&services, &stack.builds)?;
    leave_the_unused(root)?;
    remarks += &comments("");

    let source = document.first_file().file_name().unwrap_or_default().display();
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
    let active = all.variables().get("COMPOSE_PROFILES").unwrap_or_default();
    let is_active = |profile: &str| active.split(',').any(|it| [profile, "*"].contains(&it.trim()));
    let (mut chosen, mut left_out) = (Vec::new(), Vec::new());
    for (name, service) in all.entries()? {
        let profiles = service.names("profiles")?;
        match profiles.first().filter(|_| !profiles.iter().any(|(profile, _)| is_active(profile))) {
            Some((profile, _)) => {
                service.leave(format!("it has `profiles`, so to import it set COMPOSE_PROFILES={profile}"));
                left_out.push(name);
            }
            None if placement::copies(&service)?
                .is_some_and(|count| count.number().is_ok_and(|it| it == 0)) =>
            {
                service.leave("compose starts no copy of it");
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
        let unused = root.get(section)?.map(|section| section.unasked()).transpose()?.unwrap_or_default();
        for key in unused {
            key.remark("not carried over; no component uses it");
            key.pass_over();
        }
    }
    root.get("name")?;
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
