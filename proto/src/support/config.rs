//! Loading configuration files. An unknown key is a warning, since files written for the Go
//! implementation hold keys that this one does not use.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value as Known;

use crate::{Diagnostic, files, text::nearest};

/// A configuration file's contents. It must serialize every key that it reads, which is how the known
/// keys are found.
pub trait Config: Serialize + DeserializeOwned {
    /// Every path in it.
    fn paths(&mut self) -> Vec<&mut PathBuf>;
}

pub struct Loaded<C> {
    pub config: C,
    pub warnings: Vec<String>,
}

/// Reads the file, expanding `~` in its paths and making them absolute from the file's folder.
pub fn load<C: Config>(path: &Path) -> anyhow::Result<Loaded<C>> {
    let text = files::read_text(path)?;
    let located = |error: toml::de::Error| anyhow!(Diagnostic::syntax(path, &text, &error));
    let written: toml::Table = toml::from_str(&text).map_err(located)?;
    let mut config: C = toml::from_str(&text).map_err(located)?;

    let file = std::path::absolute(path).with_context(|| format!("cannot locate {}", path.display()))?;
    for path in config.paths() {
        *path = resolve(path, file.parent().unwrap_or(&file));
    }

    let mut warnings = Vec::new();
    find_unknown(&written, &serde_json::to_value(&config)?, "", &mut warnings);
    let warnings = warnings.into_iter().map(|warning| format!("{}: {warning}", path.display())).collect();
    Ok(Loaded { config, warnings })
}

fn resolve(path: &Path, base: &Path) -> PathBuf {
    match (path.strip_prefix("~"), directories::BaseDirs::new()) {
        (Ok(rest), Some(dirs)) => dirs.home_dir().join(rest),
        _ => base.join(path),
    }
}

fn find_unknown(written: &toml::Table, known: &Known, prefix: &str, warnings: &mut Vec<String>) {
    let Known::Object(known) = known else { return };
    for (key, value) in written {
        let inner = format!("{prefix}{key}.");
        match (value, known.get(key)) {
            (_, None) => {
                let near = nearest(key, known.keys().map(String::as_str));
                let hint = near.map(|near| format!("; did you mean {near:?}?")).unwrap_or_default();
                warnings.push(format!("unknown key {:?} is ignored{hint}", format!("{prefix}{key}")));
            }
            (toml::Value::Table(table), Some(known)) => find_unknown(table, known, &inner, warnings),
            (toml::Value::Array(items), Some(Known::Array(known))) => {
                for (table, known) in items.iter().filter_map(toml::Value::as_table).zip(known) {
                    find_unknown(table, known, &inner, warnings);
                }
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[derive(Serialize, Deserialize)]
    struct Sample {
        auth: Auth,
    }

    #[derive(Serialize, Deserialize)]
    struct Auth {
        token_path: PathBuf,
        ca_cert: Option<PathBuf>,
    }

    impl Config for Sample {
        fn paths(&mut self) -> Vec<&mut PathBuf> {
            vec![&mut self.auth.token_path]
        }
    }

    fn load_text(text: &str) -> (tempfile::TempDir, anyhow::Result<Loaded<Sample>>) {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("mcp.toml");
        std::fs::write(&file, text).unwrap();
        (dir, load(&file))
    }

    #[test]
    fn paths_start_at_the_file_and_unknown_keys_only_warn() {
        let (dir, loaded) = load_text("\u{feff}[auth]\r\ntoken_path = 'token'\r\nca_crt = 'x'\r\n");
        let loaded = loaded.unwrap();
        assert_eq!(loaded.config.auth.token_path, dir.path().join("token"));
        assert!(loaded.warnings[0].ends_with(r#""auth.ca_crt" is ignored; did you mean "ca_cert"?"#));
    }

    #[test]
    fn a_wrong_type_is_located() {
        let error = load_text("[auth]\ntoken_path = 7\n").1.err().unwrap().to_string();
        assert!(error.contains("mcp.toml:2:14"), "{error}");
    }
}
