//! What each compose service is called from now on, and the values that still use another name for it.

use std::collections::BTreeMap;

use anyhow::Result;
use mcp_proto::names::ComponentName;

use crate::document::Key;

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
    /// By compose service.
    components: BTreeMap<String, String>,
    /// Host names that led to a component under compose, and no longer do.
    former: BTreeMap<String, String>,
}

impl Names {
    pub fn new(services: &[(&str, Key)]) -> Result<Self> {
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
        for (service, key) in services {
            let mut former = vec![(*service).to_owned()];
            former.extend(key.text_of("container_name")?.into_iter().chain(key.text_of("hostname")?));
            for (_, network) in key.names("networks")?.into_iter().filter(|(_, network)| network.is_map()) {
                former.extend(network.get("aliases")?.map(|it| it.texts()).transpose()?.unwrap_or_default());
            }
            former.into_iter().for_each(|name| names.retire(&name, service));
            for (link, _) in key.names("links")? {
                link.split_once(':').into_iter().for_each(|(service, alias)| names.retire(alias, service));
            }
        }
        Ok(names)
    }

    fn retire(&mut self, name: &str, service: &str) {
        let name = name.to_ascii_lowercase();
        if let Some(component) = self.components.get(service).filter(|component| **component != name) {
            self.former.insert(name, component.clone());
        }
    }

    pub fn component(&self, service: &str) -> Option<&str> {
        self.components.get(service).map(String::as_str)
    }

    pub fn services(&self) -> impl Iterator<Item = &str> {
        self.components.keys().map(String::as_str)
    }

    /// Values are left as they are, since the same word may be a database's or a user's name.
    pub fn point_out_former(&self, what: &str, text: &str, key: &Key) {
        for word in text.split(|it: char| !it.is_ascii_alphanumeric() && !"._-".contains(it)) {
            if let Some(component) = self.former.get(&word.to_ascii_lowercase()) {
                key.note(format!("{what} mentions {word}; if that is a host name, change it to {component}"));
            }
        }
    }
}
