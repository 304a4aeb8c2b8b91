//! Registry credentials, as `podman login` and `docker login` store them. They are read for each pull, so
//! logging in needs no restart.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use base64::{
    Engine as _,
    engine::general_purpose::{STANDARD, URL_SAFE},
};
use mcp_proto::{files, spec::ImageRef};
use serde_json::{Value, json};

const HUB: &str = "docker.io";

pub struct Login {
    pub file: PathBuf,
    /// As the Engine API takes it.
    pub header: String,
}

/// In podman's order.
fn usual_files() -> Vec<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let at_home = |folder| Some(env::home_dir()?.join(folder));
    let user = rustix::process::getuid().as_raw();
    let running = match variable("XDG_RUNTIME_DIR") {
        Some(folder) => vec![folder.join("containers")],
        None => vec![format!("/run/containers/{user}").into(), format!("/run/user/{user}/containers").into()],
    };
    let lasting = variable("XDG_CONFIG_HOME").or_else(|| at_home(".config")).map(|it| it.join("containers"));
    let podman = running.into_iter().chain(lasting).map(|folder| folder.join("auth.json"));
    let docker = variable("DOCKER_CONFIG").or_else(|| at_home(".docker")).map(|it| it.join("config.json"));
    variable("REGISTRY_AUTH_FILE").into_iter().chain(podman).chain(docker).filter(|it| it.is_file()).collect()
}

/// A key is a host, a host and the start of a path, or in older files a URL.
fn scope(key: &str) -> String {
    let (host, path) = match key.split_once("://") {
        Some((_, url)) => (url.split('/').next().unwrap_or(url), ""),
        None => key.split_once('/').unwrap_or((key, "")),
    };
    let host = if ["index.docker.io", "registry-1.docker.io"].contains(&host) { HUB } else { host };
    format!("{}/{path}", host.to_lowercase()).trim_end_matches('/').to_owned() + "/"
}

/// The most specific entry that covers the image.
fn entry<'a>(document: &'a Value, image: &ImageRef) -> Option<&'a Value> {
    let repository = image.repository();
    let wanted =
        scope(&image.registry().map_or_else(|| format!("{HUB}/{repository}"), |_| repository.into()));
    let has_secret =
        |entry: &Value| ["auth", "password", "identitytoken"].iter().any(|key| entry[key].is_string());
    let entries = document["auths"].as_object()?.iter().map(|(key, entry)| (scope(key), entry));
    let covering = entries.filter(|(scope, entry)| wanted.starts_with(scope) && has_secret(entry));
    covering.max_by_key(|(scope, _)| scope.len()).map(|(_, entry)| entry)
}

fn header(entry: &Value, registry: &str) -> Option<String> {
    let text = |key| entry[key].as_str().unwrap_or_default();
    let joined = String::from_utf8(STANDARD.decode(text("auth").trim()).ok()?).ok()?;
    let (user, password) =
        if joined.is_empty() { (text("username"), text("password")) } else { joined.split_once(':')? };
    let login = json!({
        "username": user,
        "password": password,
        "identitytoken": text("identitytoken"),
        "serveraddress": registry,
    });
    Some(URL_SAFE.encode(login.to_string()))
}

/// Looks only in `named`, if there is one.
pub fn find(named: Option<&Path>, image: &ImageRef) -> Result<Option<Login>> {
    let registry = image.registry().unwrap_or(HUB);
    for file in named.map_or_else(usual_files, |file| vec![file.to_owned()]) {
        let text = match files::read_text(&file) {
            Ok(text) if !text.trim().is_empty() => text,
            Err(error) if named.is_some() => return Err(error.context("[agent] auth_file")),
            _ => continue,
        };
        let damaged = || format!("{} is damaged; remove it, and log in to {registry} again", file.display());
        let document: Value = serde_json::from_str(&text).with_context(damaged)?;
        if let Some(entry) = entry(&document, image) {
            let header = header(entry, registry).with_context(damaged)?;
            return Ok(Some(Login { file, header }));
        }
    }
    Ok(None)
}

#[cfg(test)]
#[test]
fn credentials_go_only_to_their_own_registry_and_the_nearest_entry_wins() {
    let document = json!({ "auths": {
        "https://index.docker.io/v1/": { "auth": "hub" },
        "r.example.test": { "auth": "host" },
        "r.example.test/team": { "auth": "team" },
        "kept-elsewhere.example.test": {},
    }});
    for (image, wanted) in [
        ("nginx", Some("hub")),
        ("docker.io/me/app:v1", Some("hub")),
        ("r.example.test/team/app", Some("team")),
        ("r.example.test/teamwork", Some("host")),
        ("r.example.test:5000/app", None),
        ("r.example.test.other.test/app", None),
        ("kept-elsewhere.example.test/app", None),
    ] {
        let found = entry(&document, &image.parse().unwrap());
        assert_eq!(found.and_then(|entry| entry["auth"].as_str()), wanted, "{image}");
    }
}
