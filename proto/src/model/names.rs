//! Names. Each is safe as it stands in a path, a URL, a container name and DNS.

use std::{borrow::Borrow, fmt, str::FromStr};

use crate::{BadValue, serde_as_text};
use compact_str::{CompactString, format_compact};

const LONGEST_LABEL: usize = 63;
const LONGEST_HOSTNAME: usize = 253;

fn is_label(text: &str) -> bool {
    (1..=LONGEST_LABEL).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-')
        && !text.starts_with('-')
        && !text.ends_with('-')
}

fn label(text: &str, what: &str) -> Result<String, BadValue> {
    if is_label(text) {
        return Ok(text.to_owned());
    }
    if text.is_empty() {
        return Err(BadValue(format!("a {what} name is required")));
    }
    if let Some(stem) = text.strip_suffix(".toml") {
        return Err(BadValue(format!(
            "{text:?} is a file, not a {what} name; leave out .toml, as in {stem:?}"
        )));
    }
    let mended = text.trim().to_ascii_lowercase().replace(['_', ' ', '.'], "-");
    let example = if is_label(&mended) { format!(", as in {mended:?}") } else { String::new() };
    Err(BadValue(format!(
        "{text:?} is not a valid {what} name; use up to {LONGEST_LABEL} lower-case letters, digits and \
         inner hyphens{example}"
    )))
}

fn hostname(text: &str) -> Result<String, BadValue> {
    let trimmed = text.trim();
    let name = trimmed.strip_suffix('.').unwrap_or(trimmed).to_ascii_lowercase();
    let numeric = |label: &str| label.bytes().all(|byte| byte.is_ascii_digit());
    let is_address = name.rsplit('.').next().is_some_and(numeric);
    let below = name.strip_prefix("*.").filter(|rest| rest.contains('.')).unwrap_or(&name);
    if name.len() <= LONGEST_HOSTNAME && below.split('.').all(is_label) && !is_address {
        return Ok(name);
    }
    let fix = if text.is_ascii() {
        "write a name such as wiki.example.net or *.example.net, with no scheme, port or path"
    } else {
        "write an international name in its xn-- form"
    };
    Err(BadValue(format!("{text:?} is not a valid hostname; {fix}")))
}

fn secret(text: &str) -> Result<String, BadValue> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if text.len() <= 128
        && text.starts_with(|it: char| it.is_ascii_alphanumeric())
        && text.bytes().all(is_allowed)
    {
        return Ok(text.to_owned());
    }
    // What stands here by mistake may be the secret itself, so it is not quoted back.
    Err(BadValue("a secret's name is up to 128 letters, digits and . _ -, as in \"db-password\"".into()))
}

/// A short name is kept inline, so that a lookup among thousands follows no pointer.
macro_rules! name_type {
    ($(#[$meta:meta])* $name:ident, $parse:expr) => {
        $(#[$meta])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(CompactString);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }

            /// Empty text is `None`, as proto3 has it.
            pub fn optional(text: &str) -> Result<Option<Self>, BadValue> {
                (!text.is_empty()).then(|| text.parse()).transpose()
            }
        }

        impl FromStr for $name {
            type Err = BadValue;

            fn from_str(text: &str) -> Result<Self, BadValue> {
                $parse(text).map(|name| Self(name.into()))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        serde_as_text!($name);
    };
}

name_type!(ServiceName, |text| label(text, "service"));
name_type!(ComponentName, |text| label(text, "component"));
name_type!(NodeName, |text| label(text, "node"));
name_type!(FleetName, |text| label(text, "fleet"));
name_type!(SecretName, secret);
name_type!(
    /// In lower case, with no final dot. A first label of `*` stands for any one label.
    Hostname,
    hostname
);

impl Hostname {
    pub fn default_zone() -> Self {
        Self("svc.mcp.internal".into())
    }

    /// The service's name in this zone.
    pub fn of_service(&self, service: &ServiceName) -> Self {
        Self(format_compact!("{service}.{self}"))
    }

    /// The node's name in this zone.
    pub fn of_node(&self, node: &NodeName) -> Self {
        Self(format_compact!("{node}.node.{self}"))
    }

    pub fn is_wildcard(&self) -> bool {
        self.0.starts_with('*')
    }

    /// Whether a certificate for this is good for `name`.
    pub fn covers(&self, name: &str) -> bool {
        self.0 == name
            || self.0.strip_prefix("*.").is_some_and(|own| name.split_once('.').is_some_and(|it| it.1 == own))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.covers(other.as_str()) || other.covers(self.as_str())
    }

    /// Itself, or one of the names that it stands for.
    pub fn example(&self) -> Self {
        Self(self.0.replace('*', "any").into())
    }

    /// The same for a handshake with another node. No route can have the name that a wildcard's is.
    pub fn server_name(&self) -> String {
        self.0.replace('*', "_any")
    }

    pub fn https_url(&self, port: Option<u16>) -> String {
        match port {
            None | Some(443) => format!("https://{self}/"),
            Some(port) => format!("https://{self}:{port}/"),
        }
    }

    /// Whether this is `domain` or a name below it, by whole labels.
    pub fn is_within(&self, domain: &Hostname) -> bool {
        self.0.strip_suffix(domain.as_str()).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    }
}

/// The text of an optional value, as proto3 has it.
pub fn or_empty(value: Option<impl fmt::Display>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// `service` or `service/component`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Target {
    pub service: ServiceName,
    pub component: Option<ComponentName>,
}

impl Target {
    pub fn from_wire(service: &str, component: &str) -> Result<Self, BadValue> {
        Ok(Self { service: service.parse()?, component: ComponentName::optional(component)? })
    }

    pub fn covers(&self, component: &ComponentName) -> bool {
        self.component.as_ref().is_none_or(|only| only == component)
    }
}

impl From<ServiceName> for Target {
    fn from(service: ServiceName) -> Self {
        Self { service, component: None }
    }
}

impl FromStr for Target {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        match text.split_once('/') {
            Some((service, component)) => {
                Ok(Self { service: service.parse()?, component: Some(component.parse()?) })
            }
            None => text.parse::<ServiceName>().map(Self::from),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.component {
            Some(component) => write!(f, "{}/{component}", self.service),
            None => self.service.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(text: &str) -> Hostname {
        text.parse().unwrap()
    }

    #[test]
    fn a_name_that_is_no_dns_label_is_refused_with_a_mended_one() {
        let error = "My_Wiki".parse::<ServiceName>().unwrap_err().0;
        assert!(error.ends_with(r#"as in "my-wiki""#), "{error}");
        for bad in ["", "-a", "a-", "a/b", "..", "é", &"a".repeat(64)] {
            assert!(bad.parse::<ServiceName>().is_err(), "{bad}");
        }
    }

    #[test]
    fn hostnames_ignore_case_and_a_final_dot() {
        assert_eq!(host("Wiki.Example.NET."), host("wiki.example.net"));
    }

    #[test]
    fn a_hostname_can_never_name_another_folder() {
        for bad in [
            "../etc/passwd",
            "a/b",
            "..",
            ".",
            "",
            "a..b",
            "a\0b",
            "*",
            "*.net",
            "a.*.net",
            "*a.b.net",
            "*.*.a.net",
            "a.net:443",
            "10.0.0.1",
        ] {
            assert!(bad.parse::<Hostname>().is_err(), "{bad}");
        }
    }

    #[test]
    fn domains_match_by_whole_labels() {
        let domain = host("example.net");
        assert!(host("example.net").is_within(&domain));
        assert!(host("a.b.EXAMPLE.net").is_within(&domain));
        assert!(!host("badexample.net").is_within(&domain));
    }

    #[test]
    fn a_target_names_a_service_or_one_component() {
        for text in ["wiki", "wiki/web"] {
            assert_eq!(text.parse::<Target>().unwrap().to_string(), text);
        }
        assert!("wiki/".parse::<Target>().is_err());
        assert!("wiki/web/x".parse::<Target>().is_err());
    }
}
