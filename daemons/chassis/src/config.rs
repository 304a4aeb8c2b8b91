//! The sections that daemons' configuration files share.

use std::path::PathBuf;

use mcp_proto::dial::ListenAddress;
use serde::{Deserialize, Serialize};

/// As a TOML string, for writing a configuration.
pub fn quoted(value: impl ToString) -> String {
    toml::Value::from(value.to_string()).to_string()
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ServerSection {
    pub grpc_addr: ListenAddress,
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
