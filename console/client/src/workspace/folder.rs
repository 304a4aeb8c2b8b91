//! The operator's folder of definitions: one `<name>.toml` a service.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::Context;
use mcp_definition::{Definition, Diagnostic};
use mcp_proto::{files, names::ServiceName};
use toml::de::DeTable;

#[derive(Debug, Clone)]
pub struct Folder {
    pub path: PathBuf,
}

/// Changes whenever a file is saved.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stamp(Option<SystemTime>, u64);

/// All of a folder, read.
#[derive(Debug, Default)]
pub struct Contents {
    pub path: PathBuf,
    pub definitions: BTreeMap<ServiceName, Result<Definition, Diagnostic>>,
    /// What may hide a definition, such as a file named `Wiki.toml`, or a folder that can't be read.
    strays: Vec<Diagnostic>,
}

impl Contents {
    pub fn problems(&self) -> impl Iterator<Item = &Diagnostic> {
        self.definitions.values().filter_map(|file| file.as_ref().err()).chain(&self.strays)
    }
}

impl Folder {
    pub fn new(path: PathBuf) -> Self {
        Self { path }
    }

    pub fn file(&self, service: &ServiceName) -> PathBuf {
        self.path.join(format!("{service}.toml"))
    }

    /// The files that are there, without reading them. A missing folder is an empty one.
    pub fn list(&self) -> BTreeMap<ServiceName, Stamp> {
        let entry = |entry: fs::DirEntry| {
            let name = entry.file_name().to_str()?.strip_suffix(".toml")?.parse().ok()?;
            let metadata = fs::metadata(entry.path()).ok().filter(fs::Metadata::is_file)?;
            Some((name, Stamp(metadata.modified().ok(), metadata.len())))
        };
        fs::read_dir(&self.path).into_iter().flatten().flatten().filter_map(entry).collect()
    }

    /// Every TOML file that is not hidden counts, but for `config` and those that a definition mounts.
    /// A missing folder is an empty one.
    pub fn read(&self, config: &Path) -> Contents {
        let mut contents = Contents { path: self.path.clone(), ..Contents::default() };
        let listed = fs::read_dir(&self.path).and_then(|entries| entries.collect::<io::Result<Vec<_>>>());
        let entries = listed.unwrap_or_else(|error| {
            let problem = Diagnostic::unlocated(format!("cannot read {}: {error}", self.path.display()));
            contents.strays.extend((error.kind() != io::ErrorKind::NotFound).then_some(problem));
            Vec::new()
        });
        let mut misnamed = Vec::new();
        for entry in entries {
            let name = entry.file_name().to_string_lossy().into_owned();
            match name.strip_suffix(".toml").and_then(|stem| stem.parse().ok()) {
                Some(service) => {
                    drop(contents.definitions.insert(ServiceName::clone(&service), self.load(&service)))
                }
                None if name.starts_with('.') || !name.to_lowercase().ends_with(".toml") => {}
                None => misnamed.push(entry.path()),
            }
        }
        let components = contents.definitions.values().flatten().flat_map(|file| &file.spec.components);
        let mounted = components.flat_map(|it| it.files.values()).map(|it| self.path.join(&it.source));
        let others: BTreeSet<_> = mounted.chain([config.into()]).flat_map(|it| it.canonicalize()).collect();
        let is_other = |path: &Path| path.canonicalize().is_ok_and(|path| others.contains(&path));
        contents.definitions.retain(|service, file| file.is_ok() || !is_other(&self.file(service)));
        misnamed.sort();
        contents.strays.extend(misnamed.iter().filter(|path| !is_other(path)).map(|path| {
            let rule = "name it after its service, in lower-case letters, digits and hyphens, with .toml";
            Diagnostic::unlocated(format!("{} is not read; {rule}", path.display()))
        }));
        contents
    }

    pub fn load(&self, service: &ServiceName) -> Result<Definition, Diagnostic> {
        load_as(&self.file(service), service)
    }
}

/// Loads a file that must be the definition of `service`.
pub fn load_as(file: &Path, service: &ServiceName) -> Result<Definition, Diagnostic> {
    let definition = Definition::load(file)?;
    if definition.spec.name == *service {
        return Ok(definition);
    }
    let (file, name) = (file.display(), &definition.spec.name);
    Err(Diagnostic::unlocated(format!("{file} has name = \"{name}\", not \"{service}\"; make the two agree")))
}

/// Sets `active` in a definition, and changes no other byte of it.
pub fn set_active(file: &Path, active: bool) -> anyhow::Result<()> {
    rewrite(file, |text| {
        with_active(text, active).with_context(|| format!("{} is not a valid definition", file.display()))
    })
}

/// Keeps the file's mode, and a link to it.
pub(crate) fn rewrite(file: &Path, edit: impl FnOnce(&str) -> anyhow::Result<String>) -> anyhow::Result<()> {
    let text = files::read_verbatim(file)?;
    let edited = edit(&text)?;
    if edited == text {
        return Ok(());
    }
    let real = file.canonicalize()?;
    files::write_atomically(&real, edited, fs::metadata(&real)?.permissions().mode())
}

fn with_active(text: &str, active: bool) -> Option<String> {
    let body = text.trim_start_matches(files::BOM);
    let document = DeTable::parse(body).ok()?.into_inner();
    let (replaced, replacement) = match document.get("active") {
        Some(value) => (value.span(), active.to_string()),
        None if active => return Some(text.to_owned()),
        None => {
            let after_name = document.get("name")?.span().end;
            let line_end =
                body[after_name..].find(['\r', '\n']).map_or(body.len(), |length| after_name + length);
            let newline = if body.contains("\r\n") { "\r\n" } else { "\n" };
            (line_end..line_end, format!("{newline}active = false"))
        }
    };
    let (mut edited, bom) = (text.to_owned(), text.len() - body.len());
    edited.replace_range(bom + replaced.start..bom + replaced.end, &replacement);
    Some(edited)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn setting_active_keeps_comments_line_ends_and_the_byte_order_mark() {
        let original = "\u{feff}# notes\r\nname = 'wiki' # why\r\n\r\n[[components]]\r\nname = 'web'\r\n";
        let stopped = with_active(original, false).unwrap();
        assert_eq!(stopped, original.replace("# why", "# why\r\nactive = false"));
        assert_eq!(with_active(&stopped, true).unwrap(), stopped.replace("false", "true"));
        assert_eq!(with_active(original, true).unwrap(), original);
    }

    #[test]
    fn a_linked_definition_stays_a_link() {
        let dir = tempfile::tempdir().unwrap();
        let (real, link) = (dir.path().join("real"), dir.path().join("wiki.toml"));
        fs::write(&real, "name = 'wiki'").unwrap();
        std::os::unix::fs::symlink(&real, &link).unwrap();
        set_active(&link, false).unwrap();
        assert!(link.is_symlink());
        assert_eq!(fs::read_to_string(real).unwrap(), "name = 'wiki'\nactive = false");
    }
}
