//! What an `l7` route does with a request, beside passing it on.

use std::{collections::BTreeMap, fmt, num::NonZeroU32, str::FromStr, time::Duration};

use serde::Serialize;

use crate::{
    BadValue,
    names::{Hostname, SecretName},
    network::Network,
};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Rules {
    #[serde(skip_serializing_if = "PathPrefix::is_root")]
    pub path: PathPrefix,
    pub strip_path: bool,
    pub redirect_from: Vec<Hostname>,
    pub basic_auth: Option<SecretName>,
    pub forward_auth: Option<VerifierUrl>,
    /// Empty: any client.
    pub allow: Vec<Network>,
    pub rate_limit: Option<Rate>,
    pub headers: BTreeMap<String, String>,
}

/// Whole segments, with no final slash. So the root is empty.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PathPrefix(String);

impl PathPrefix {
    pub fn is_root(&self) -> bool {
        self.0.is_empty()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Some applications ignore case, so two paths that differ only in that can't be told apart.
    pub fn is_like(&self, other: &Self) -> bool {
        self.0.eq_ignore_ascii_case(&other.0)
    }
}

impl FromStr for PathPrefix {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let path = text.trim().strip_suffix('/').unwrap_or(text.trim());
        let is_plain = |segment: &str| {
            !["", ".", ".."].contains(&segment)
                && segment.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._~@".contains(&byte))
        };
        if path.is_empty()
            || path.len() <= 1024 && path.strip_prefix('/').is_some_and(|it| it.split('/').all(is_plain))
        {
            return Ok(Self(path.into()));
        }
        Err(BadValue(format!(
            "{text:?} is not a path; write it like \"/api\", with letters, digits and - . _ ~ @. It covers all below it"
        )))
    }
}

impl fmt::Display for PathPrefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// So many requests in a second, a minute or an hour.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rate {
    pub requests: NonZeroU32,
    pub period: Duration,
}

const UNITS: [(u64, [&str; 3]); 3] =
    [(1, ["s", "sec", "second"]), (60, ["m", "min", "minute"]), (3600, ["h", "hr", "hour"])];

impl FromStr for Rate {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let rate = text.split_once('/').and_then(|(requests, unit)| {
            let (seconds, _) = UNITS.iter().find(|(_, words)| words.contains(&unit.trim()))?;
            Some(Self { requests: requests.trim().parse().ok()?, period: Duration::from_secs(*seconds) })
        });
        rate.ok_or_else(|| {
            BadValue(format!("{text:?} is not a rate; write it like \"100/s\", \"30/m\" or \"500/h\""))
        })
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = UNITS.iter().find(|(seconds, _)| *seconds == self.period.as_secs());
        write!(f, "{}/{}", self.requests, unit.map_or("s", |(_, words)| words[0]))
    }
}

/// Where `forward_auth` asks.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct VerifierUrl {
    pub is_https: bool,
    /// A name, or an address as a URL has it.
    pub host: String,
    pub port: u16,
    /// The path and the query.
    pub target: String,
}

impl VerifierUrl {
    pub fn authority(&self) -> String {
        let usual = if self.is_https { 443 } else { 80 };
        if self.port == usual { self.host.clone() } else { format!("{}:{}", self.host, self.port) }
    }

    pub fn path(&self) -> &str {
        self.target.split('?').next().unwrap_or_default()
    }

    pub fn hostname(&self) -> Option<Hostname> {
        self.host.parse().ok()
    }
}

impl FromStr for VerifierUrl {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let parse = || {
            let uri: http::Uri = text.trim().parse().ok()?;
            let is_https = uri.scheme_str().filter(|it| ["http", "https"].contains(it))? == "https";
            let authority =
                uri.authority().filter(|it| !it.as_str().contains(['@', '*']) && !it.host().is_empty())?;
            let port = match &authority.as_str()[authority.host().len()..] {
                "" if is_https => 443,
                "" => 80,
                _ => authority.port_u16().filter(|port| *port != 0)?,
            };
            let target = uri.query().map_or(uri.path().into(), |query| format!("{}?{query}", uri.path()));
            Some(Self {
                is_https,
                host: authority.host().trim_end_matches('.').to_ascii_lowercase(),
                port,
                target,
            })
        };
        // It may hold a password, so it is not quoted back.
        parse().ok_or_else(|| {
            BadValue(
                "write a URL with no user in it, like \"https://auth.svc.mcp.internal:8443/verify\"".into(),
            )
        })
    }
}

impl fmt::Display for VerifierUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}{}", if self.is_https { "https" } else { "http" }, self.authority(), self.target)
    }
}

crate::serde_as_text!(PathPrefix);
crate::serde_as_text!(Rate);
crate::serde_as_text!(VerifierUrl);
