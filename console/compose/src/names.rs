//! What each compose service is called from now on, and the other names that it answers to.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use mcp_proto::{names::ComponentName, spec::NetworkName};

use crate::{container::once_each, document::Key, network::Network};

const MOST_NAMES: usize = 2000;

/// The nearest DNS label, if `text` has a letter or digit.
pub fn label(text: &str) -> String {
    let words: Vec<_> =
        text.split(|it: char| !it.is_ascii_alphanumeric()).filter(|it| !it.is_empty()).collect();
    words.join("-").to_ascii_lowercase()
}

/// `wanted`, with a number after it if need be.
pub fn unused(wanted: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let (mut name, mut number) = (wanted.to_owned(), 1);
    while is_taken(&name) {
        number += 1;
        name = format!("{wanted}-{number}");
    }
    name
}

#[derive(Default)]
pub struct Names {
    /// Both by compose service.
    components: BTreeMap<String, String>,
    aliases: BTreeMap<String, Vec<NetworkName>>,
}

impl Names {
    pub fn new(project: &str, services: &[(&str, Key)]) -> Result<Self> {
        let mut names = Self::default();
        let is_kept = |name: &str| name.parse::<ComponentName>().is_ok();
        for (service, key) in services {
            let is_taken = |name: &str| {
                services.iter().any(|it| it.0 == name) || names.components.values().any(|it| it == name)
            };
            let name = if is_kept(service) { (*service).into() } else { unused(&label(service), is_taken) };
            key.parse::<ComponentName>(&name)?;
            names.components.insert((*service).into(), name);
        }
        let claims = claims(project, services)?;
        for Claim { name, service, key } in &claims {
            if names.components.get(service).is_none_or(|component| component == name) {
                continue;
            }
            let is_shared = claims.iter().any(|other| other.name == *name && other.service != *service)
                || names.components.values().any(|other| other == name);
            match name.parse() {
                _ if is_shared => key
                    .about(name)
                    .lose("on the one network it would be several components; call each by its own name"),
                Ok(alias) => names.aliases.entry(service.clone()).or_default().push(alias),
                Err(error) => key.lose(error),
            }
        }
        Ok(names)
    }

    pub fn aliases(&self, service: &str) -> Vec<NetworkName> {
        once_each(self.aliases.get(service).cloned().unwrap_or_default())
    }

    pub fn component(&self, service: &str) -> Option<&str> {
        self.components.get(service).map(String::as_str)
    }

    pub fn services(&self) -> impl Iterator<Item = &str> {
        self.components.keys().map(String::as_str)
    }
}

/// A name that led to a service under compose.
struct Claim<'a> {
    name: String,
    service: String,
    key: Key<'a>,
}

fn claims<'a>(project: &str, services: &[(&str, Key<'a>)]) -> Result<Vec<Claim<'a>>> {
    let mut claims = Vec::new();
    let mut claim = |name: &str, service: &str, key: &Key<'a>| {
        claims.push(Claim { name: name.to_ascii_lowercase(), service: service.into(), key: key.clone() });
    };
    for (service, key) in services {
        let container = key.text_of("container_name")?;
        if Network::of(key)? != Network::Own {
            continue;
        }
        claim(service, service, key);
        let numbered = Some(format!("{project}-{service}-1")).filter(|it| it.parse::<NetworkName>().is_ok());
        container.or(numbered).iter().for_each(|name| claim(name, service, key));
        for (_, network) in key.names("networks")?.into_iter().filter(|(_, network)| network.is_map()) {
            for alias in network.list("aliases")? {
                claim(&alias.text()?, service, &alias);
            }
        }
        for (link, item) in key.names("links")? {
            link.split_once(':').into_iter().for_each(|(linked, alias)| claim(alias, linked, &item));
        }
    }
    ensure!(claims.len() <= MOST_NAMES, "the services have more than the limit of {MOST_NAMES} names");
    Ok(claims)
}
