//! `[store]`: a cluster of etcd that exists.

use std::{fmt, path::PathBuf, str::FromStr};

use anyhow::ensure;
use mcp_proto::{BadValue, dial::Address};
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct StoreSection {
    /// Empty: SQLite, or the fleet's own etcd.
    pub etcd: Vec<EtcdUrl>,
    pub prefix: String,
    pub ca_cert: Option<PathBuf>,
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
}

impl Default for StoreSection {
    fn default() -> Self {
        Self { etcd: Vec::new(), prefix: "/mcp/".into(), ca_cert: None, tls_cert: None, tls_key: None }
    }
}

impl StoreSection {
    pub(super) fn check(&self) -> anyhow::Result<()> {
        ensure!(
            self.etcd.iter().all(|url| url.is_https == self.ca_cert.is_some()),
            "[store] needs ca_cert, the authority of etcd's certificates, with https:// and only then"
        );
        ensure!(
            self.tls_cert.is_some() == self.tls_key.is_some(),
            "[store] needs tls_cert and tls_key together"
        );
        Ok(())
    }
}

#[derive(Debug, Clone)]
pub struct EtcdUrl {
    is_https: bool,
    address: Address,
}

impl FromStr for EtcdUrl {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let (scheme, rest) = text.trim().trim_end_matches('/').split_once("://").unwrap_or_default();
        let is_local = |it: &Address| it.ip().is_some_and(|ip| ip.is_loopback()) || it.host() == "localhost";
        match (scheme, rest.parse()) {
            ("https", Ok(address)) => Ok(Self { is_https: true, address }),
            ("http", Ok(address)) if is_local(&address) => Ok(Self { is_https: false, address }),
            ("http", Ok(_)) => Err(BadValue(
                "whoever can write to etcd can run anything on the nodes, so use https:// unless it is on loopback".into(),
            )),
            _ => Err(BadValue(format!("{text:?} is not an endpoint of etcd; write it as \"https://host:2379\""))),
        }
    }
}

impl fmt::Display for EtcdUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", if self.is_https { "https" } else { "http" }, self.address)
    }
}

mcp_proto::serde_as_text!(EtcdUrl);

#[cfg(test)]
#[test]
fn plain_http_is_only_for_loopback() {
    let read = |text: &str| text.parse::<EtcdUrl>().map(|url| url.to_string()).map_err(|error| error.0);
    assert_eq!(read(" https://etcd.example.net:2379/").unwrap(), "https://etcd.example.net:2379");
    assert_eq!(read("http://[::1]:2379").unwrap(), "http://[::1]:2379");
    assert!(read("http://10.0.0.1:2379").unwrap_err().contains("use https://"));
    assert!(read("10.0.0.1:2379").unwrap_err().contains("write it as"));
}
