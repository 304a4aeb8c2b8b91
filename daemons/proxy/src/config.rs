//! The configuration file. What to serve is not in it: that is the agent's table.

use std::{num::NonZeroU32, path::PathBuf, time::Duration};

use anyhow::ensure;
use mcp_chassis::config::{LogSection, MetricsSection};
use mcp_proto::{config::Config, dial::ListenAddress, duration::Period};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ProxyConfig {
    pub proxy: ProxySection,
    #[serde(default)]
    pub log: LogSection,
    #[serde(default)]
    pub metrics: MetricsSection,
    #[serde(default)]
    pub limits: Limits,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ProxySection {
    pub socket: PathBuf,
    state_path: Option<PathBuf>,
}

impl ProxySection {
    pub fn state_path(&self) -> PathBuf {
        self.state_path.clone().unwrap_or_else(|| self.socket.with_file_name("proxy-table.bin"))
    }
}

impl Config for ProxyConfig {
    fn paths(&mut self) -> Vec<&mut PathBuf> {
        [&mut self.proxy.socket].into_iter().chain(&mut self.proxy.state_path).collect()
    }
}

/// The skipped fields are fixed, and are here so that tests can shorten them.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Limits {
    pub max_connections: NonZeroU32,
    /// For a client to send the whole head of its next request.
    pub idle_timeout: Period,
    /// For a backend to begin its answer, counted from the last piece of the request.
    pub response_timeout: Period,
    /// For a client to take the next piece of a response.
    pub send_timeout: Period,
    /// Each holds buffers of about 1 MiB.
    pub max_stalled_downloads: usize,
    /// For the connections of a proxy that has been replaced.
    pub drain_timeout: Period,
    #[serde(skip)]
    pub workers: usize,
    #[serde(skip)]
    pub handshake_timeout: Duration,
    /// For each address of a backend.
    #[serde(skip)]
    pub connect_timeout: Duration,
    /// Before the next backend is tried as well.
    #[serde(skip)]
    pub head_start: Duration,
    /// Added to the time for a handshake or an answer that a worker may be holding.
    #[serde(skip)]
    pub hold_allowance: Duration,
    /// Requests and connections that wait for a backend, on all routes together.
    #[serde(skip)]
    pub most_held: usize,
    /// How long a connection to an application that speaks TLS is given new requests.
    #[serde(skip)]
    pub secure_reuse: Duration,
    /// How often files are checked, and failed binds and backends are tried again.
    #[serde(skip)]
    pub upkeep_interval: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_connections: const { NonZeroU32::new(10_000).unwrap() },
            idle_timeout: Period::seconds(60),
            // Longer than any usual long poll.
            response_timeout: Period::seconds(300),
            send_timeout: Period::seconds(60),
            max_stalled_downloads: 256,
            drain_timeout: Period::seconds(3600),
            workers: std::thread::available_parallelism().map_or(1, usize::from),
            handshake_timeout: Duration::from_secs(10),
            connect_timeout: Duration::from_secs(5),
            // Enough to connect and shake hands across a continent.
            head_start: Duration::from_millis(300),
            hold_allowance: Duration::from_secs(60),
            most_held: 4096,
            secure_reuse: Duration::from_secs(5),
            upkeep_interval: Duration::from_secs(1),
        }
    }
}

impl Limits {
    pub fn check(&self) -> anyhow::Result<()> {
        ensure!(!self.idle_timeout.0.is_zero(), "limits.idle_timeout must be longer than 0s");
        ensure!(!self.response_timeout.0.is_zero(), "limits.response_timeout must be longer than 0s");
        ensure!(!self.send_timeout.0.is_zero(), "limits.send_timeout must be longer than 0s");
        Ok(())
    }
}

pub fn listen_address(text: &str) -> anyhow::Result<ListenAddress> {
    let address: ListenAddress = text.parse()?;
    ensure!(address.port != 0, "{text:?} names no port");
    Ok(address)
}

#[cfg(test)]
#[test]
fn the_example_loads_with_every_key_known() {
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/examples/mcp-proxy.toml");
    assert_eq!(mcp_proto::config::load::<ProxyConfig>(example.as_ref()).unwrap().warnings, [""; 0]);
}
