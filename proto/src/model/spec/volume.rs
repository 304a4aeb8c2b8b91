//! Volumes: `host_path:container_path[:options]`.

use std::{
    fmt,
    path::{Component, Path, PathBuf},
    str::FromStr,
};

use crate::BadValue;

/// `z` and `Z` ask the engine to relabel the folder for SELinux.
const OPTIONS: [&str; 4] = ["ro", "rw", "z", "Z"];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Volume {
    /// If relative, it is inside the service's data folder. It has no `..` in it.
    pub host: PathBuf,
    pub container: PathBuf,
    pub options: Vec<String>,
}

impl Volume {
    /// A bare name starts with the image's contents and owner.
    pub fn is_named(&self) -> bool {
        matches!(self.host.components().collect::<Vec<_>>()[..], [Component::Normal(_)])
    }

    pub fn is_read_only(&self) -> bool {
        self.options.iter().any(|option| option == "ro")
    }
}

pub(super) fn climbs(path: &str) -> bool {
    Path::new(path).components().any(|part| part == Component::ParentDir)
}

impl FromStr for Volume {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let bad = |why: &str| Err(BadValue(format!("{text:?} is not a valid volume; {why}")));
        let (host, container, options) = match text.trim().split(':').collect::<Vec<_>>()[..] {
            [host, container] if !host.is_empty() => (host, container, Vec::new()),
            [host, container, options] if !host.is_empty() => (host, container, options.split(',').collect()),
            _ => return bad("write host_path:container_path, as in \"./data:/data\""),
        };
        if text.contains(char::is_control) {
            return bad("it holds a control character");
        }
        if host.starts_with('~') {
            return bad("~ means nothing on a node, so write the whole path, or one inside the data folder");
        }
        if [host, container].into_iter().any(climbs) {
            return bad("write its paths without \"..\"");
        }
        if [host, container].into_iter().any(|path| path.trim() != path) {
            return bad("leave out the space beside the colon");
        }
        if !container.starts_with('/') {
            return bad("the container path must start with /");
        }
        if !options.iter().all(|option| OPTIONS.contains(option)) {
            return bad(&format!("its options are: {}", OPTIONS.join(", ")));
        }
        if options.contains(&"ro") && options.contains(&"rw") {
            return bad("it is either ro or rw");
        }
        let options = options.into_iter().map(Into::into).collect();
        Ok(Self { host: host.into(), container: container.into(), options })
    }
}

impl fmt::Display for Volume {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host.display(), self.container.display())?;
        if self.options.is_empty() { Ok(()) } else { write!(f, ":{}", self.options.join(",")) }
    }
}

crate::serde_as_text!(Volume);

/// Endings of what is mounted as one file. A folder's name with a dot, such as `conf.d` or `example.com`, has none.
const FILE_ENDINGS: &[&str] = &[
    "cfg",
    "cnf",
    "conf",
    "config",
    "crt",
    "csv",
    "db",
    "env",
    "hcl",
    "htm",
    "html",
    "ini",
    "js",
    "json",
    "key",
    "list",
    "log",
    "pem",
    "php",
    "properties",
    "py",
    "rb",
    "sh",
    "sock",
    "sql",
    "sqlite",
    "sqlite3",
    "toml",
    "txt",
    "xml",
    "yaml",
    "yml",
];

pub fn is_named_as_a_file(path: &std::path::Path) -> bool {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let ending = path.extension().and_then(|ending| ending.to_str()).unwrap_or_default();
    FILE_ENDINGS.contains(&ending.to_ascii_lowercase().as_str())
        || [".env", ".htpasswd", "Caddyfile", "Corefile"].contains(&name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn volumes_read_back_what_they_print() {
        for text in ["/srv/wiki:/srv/wiki", "./db:/data:ro", "db:/data:ro,Z"] {
            assert_eq!(text.parse::<Volume>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn a_volume_cannot_climb_out_of_its_folder() {
        for bad in [
            "../other:/data",
            "/srv/../etc:/data",
            "~/x:/data",
            "/data",
            ":/data",
            "a:data",
            "a:/b:rx",
            "a:/b:ro,rw",
        ] {
            assert!(bad.parse::<Volume>().is_err(), "{bad}");
        }
    }
}
