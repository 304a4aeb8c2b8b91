//! The operator's folder of definitions: one `<name>.toml` a service.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::Context;
use mcp_proto::{
    definition::{Definition, Diagnostic},
    files,
    names::ServiceName,
};
use toml::de::DeTable;

#[derive(Debug, Clone)]
pub struct Folder {
    pub path: PathBuf,
}

/// Changes whenever a file is saved.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stamp(Option<SystemTime>, u64);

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
    let text = files::read_verbatim(file)?;
    let edited = with_active(&text, active)
        .with_context(|| format!("{} is not a valid definition", file.display()))?;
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
