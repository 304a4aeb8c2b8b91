//! Image references: `[registry/]repository[:tag][@digest]`.

use std::{fmt, net::Ipv6Addr, num::NonZeroU16, str::FromStr};

use crate::BadValue;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ImageRef {
    repository: String,
    tag: Option<String>,
    digest: Option<String>,
}

impl ImageRef {
    /// With its registry, if one was written.
    pub fn repository(&self) -> &str {
        &self.repository
    }

    /// The host that it begins with, if it does.
    pub fn registry(&self) -> Option<&str> {
        let (first, _) = self.repository.split_once('/')?;
        (first == "localhost" || first.contains(['.', ':'])).then_some(first)
    }

    /// Docker leaves out the `docker.io/` and `library/` that podman writes.
    pub fn full_repository(&self) -> String {
        let path = match self.registry() {
            None => &self.repository[..],
            Some(hub @ ("docker.io" | "index.docker.io" | "registry-1.docker.io")) => {
                &self.repository[hub.len() + 1..]
            }
            Some(_) => return self.repository.clone(),
        };
        format!("docker.io/{}{path}", if path.contains('/') { "" } else { "library/" })
    }

    pub fn is_on_docker_hub(&self) -> bool {
        self.full_repository().starts_with("docker.io/")
    }

    /// What to pull: the digest, else the tag.
    pub fn selector(&self) -> &str {
        self.digest.as_deref().or(self.tag.as_deref()).unwrap_or("latest")
    }

    /// What to show: the tag, else the start of the digest.
    pub fn version(&self) -> &str {
        let short = || self.digest.as_deref()?.split_once(':')?.1.get(..12);
        self.tag.as_deref().or_else(short).unwrap_or("latest")
    }
}

/// Runs of letters and digits, joined by a dot, one or two underscores, or hyphens.
fn is_path_part(text: &str) -> bool {
    let is_plain = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit();
    let is_joint = |it: &str| [".", "_", "__"].contains(&it) || it.bytes().all(|byte| byte == b'-');
    text.starts_with(is_plain) && text.ends_with(is_plain) && text.split(is_plain).all(is_joint)
}

fn is_registry(text: &str) -> bool {
    let host = match text.rsplit_once(':') {
        Some((host, port)) if !port.starts_with('+') && port.parse::<NonZeroU16>().is_ok() => host,
        _ => text,
    };
    match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => host.split('.').all(|label| is_path_part(&label.to_ascii_lowercase())),
    }
}

fn is_tag(text: &str) -> bool {
    (1..=128).contains(&text.len())
        && !text.starts_with(['.', '-'])
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

impl FromStr for ImageRef {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let bad = |why: &str| Err(BadValue(format!("{text:?} is not a valid image; {why}")));
        let whole = text.trim();
        if whole.contains("://") {
            return bad("leave out the scheme, as in \"registry.example.net/wiki:v1\"");
        }
        let (named, digest) = whole.split_once('@').map_or((whole, None), |(name, hash)| (name, Some(hash)));
        let (repository, tag) = match named.rsplit_once(':') {
            Some((repository, tag)) if !tag.contains('/') => (repository, Some(tag)),
            _ => (named, None),
        };
        let path = match repository.split_once('/') {
            Some((registry, path)) if registry.contains(['.', ':']) && is_registry(registry) => path,
            _ => repository,
        };
        if repository.len() > 255 || !path.split('/').all(is_path_part) {
            return bad("its name may hold lower-case letters, digits and, between those, . _ - /");
        }
        if tag.is_some_and(|tag| !is_tag(tag)) {
            return bad("its tag may hold up to 128 letters, digits and . _ -");
        }
        let is_hash = |hex: &str| hex.len() == 64 && hex.bytes().all(|byte| byte.is_ascii_hexdigit());
        if digest.is_some_and(|digest| !digest.strip_prefix("sha256:").is_some_and(is_hash)) {
            return bad("a digest is sha256: and 64 hexadecimal digits");
        }
        Ok(Self { repository: repository.into(), tag: tag.map(Into::into), digest: digest.map(Into::into) })
    }
}

impl fmt::Display for ImageRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.repository)?;
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))?;
        self.digest.iter().try_for_each(|digest| write!(f, "@{digest}"))
    }
}

crate::serde_as_text!(ImageRef);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_registry_port_is_not_a_tag() {
        let pinned = format!("wiki@sha256:{}", "ab".repeat(32));
        for (text, version) in [
            ("registry.example.net:8443/wiki:v1.4.0", "v1.4.0"),
            ("registry.example.net:8443/wiki", "latest"),
            ("nginx:1.27-alpine", "1.27-alpine"),
            (&pinned, "abababababab"),
        ] {
            let image: ImageRef = text.parse().unwrap();
            assert_eq!((image.version(), image.to_string().as_str()), (version, text));
        }
    }

    #[test]
    fn a_reference_cannot_escape_a_url_path() {
        for bad in ["", "../x", "a/../b", "a b", "a?x=1", "a#b", "Wiki", "a:", "a@b", "https://r.net/a"] {
            assert!(bad.parse::<ImageRef>().is_err(), "{bad}");
        }
    }
}
