//! The sections that daemons' configuration files share.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr},
    path::PathBuf,
    str::FromStr,
};

use mcp_proto::{BadValue, dial::ListenAddress, names::or_empty};
use serde::{Deserialize, Serialize};

use crate::web::Url;

/// As a TOML string, for writing a configuration.
pub fn quoted(value: impl ToString) -> String {
    toml::Value::from(value.to_string()).to_string()
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ServerSection {
    pub grpc_addr: ControlAddress,
    pub tls_cert: PathBuf,
    pub tls_key: PathBuf,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DatabaseSection {
    pub path: PathBuf,
}

impl DatabaseSection {
    /// The daemon's other state is kept beside its database.
    pub fn beside(&self, name: &str) -> PathBuf {
        self.path.with_file_name(name)
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LogSection {
    pub level: LogLevel,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MetricsSection {
    /// `None`: there are none.
    pub listen: Option<ListenAddress>,
}

mcp_proto::keywords! {
    pub enum LogLevel as "log level" { Info = "info", Debug = "debug", Warn = "warn", Error = "error" }
}

/// Where a daemon serves gRPC. `:port` is its own addresses, and `0.0.0.0:port` every interface.
#[derive(Debug, Clone, Copy)]
pub struct ControlAddress {
    pub ip: Option<IpAddr>,
    pub port: u16,
    pub is_everywhere: bool,
}

impl FromStr for ControlAddress {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let ListenAddress { ip, port } = text.parse()?;
        Ok(Self { ip, port, is_everywhere: ip.is_none() && !text.trim().starts_with(':') })
    }
}

impl fmt::Display for ControlAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ip = self.ip.or(self.is_everywhere.then_some(Ipv4Addr::UNSPECIFIED.into()));
        ListenAddress { ip, port: self.port }.fmt(f)
    }
}

mcp_proto::serde_as_text!(ControlAddress);

/// The options of `init` and `join` that become an `[acme]` section.
#[derive(clap::Args)]
pub struct AcmeOptions {
    /// Get public names' certificates from this ACME authority, whose terms you accept
    #[arg(long, value_name = "URL")]
    acme_directory: Option<Url>,
    /// For that authority to write to
    #[arg(long, value_name = "ADDRESS", requires = "acme_directory")]
    acme_email: Option<String>,
}

impl AcmeOptions {
    /// Empty if there is no authority.
    pub fn section(&self) -> String {
        let email = or_empty(self.acme_email.as_ref().map(|email| format!("email = {}\n", quoted(email))));
        or_empty(
            self.acme_directory.as_ref().map(|url| format!("\n[acme]\ndirectory = {}\n{email}", quoted(url))),
        )
    }
}
