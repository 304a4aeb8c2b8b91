//! `mcp-proxy`: serves a node's routes and its zone from the last table that its agent sent, with or
//! without that agent.

mod backend;
mod certificate;
mod client;
mod client_hello;
mod config;
mod connection;
mod control;
mod datagrams;
mod departure;
mod dns;
mod download;
mod failure;
mod hold;
mod host;
mod key_pair;
mod listener;
mod metrics;
mod pauses;
mod ports;
mod protocol;
mod proxy_protocol;
mod reload;
pub mod requests;
mod responses;
mod route;
mod rules;
mod server;
mod splice;
mod streams;
mod succession;
mod table;
mod tcp;
#[cfg(test)]
mod tests;
mod trust;
mod upload;
mod web;
mod workers;
mod zone;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::Parser;
use mcp_chassis::daemon;
use tokio::runtime::Builder;

use crate::config::ProxyConfig;

/// Serves a node's routes and its zone, as its agent directs
#[derive(Parser)]
#[command(name = "mcp-proxy", version)]
enum Command {
    /// Run the proxy. It takes over from one that is running
    Server(ConfigFile),
    /// Replace the running proxy with a new process, and drop no connection
    Reload(ConfigFile),
    /// Print the version
    Version,
}

#[derive(clap::Args)]
struct ConfigFile {
    /// The configuration file
    #[arg(short, long, value_name = "FILE", default_value = "/etc/mcp/mcp-proxy.toml")]
    config: PathBuf,
}

pub fn main() -> ExitCode {
    match Command::parse() {
        Command::Server(file) => daemon::exit(server(&file.config)),
        Command::Reload(file) => daemon::exit(reload(&file.config)),
        Command::Version => {
            println!("mcp-proxy {}", mcp_proto::VERSION);
            ExitCode::SUCCESS
        }
    }
}

fn server(path: &Path) -> anyhow::Result<()> {
    let config = daemon::configure(path, |config: &ProxyConfig| config.log.level)?;
    daemon::raise_file_limit();
    let sockets = succession::fd_store::take();
    // The clients have threads of their own.
    daemon::run_to_end(Builder::new_current_thread(), async |stop| server::run(config, sockets, stop).await)
}

fn reload(path: &Path) -> anyhow::Result<()> {
    let config = mcp_proto::config::load::<ProxyConfig>(path)?.config;
    daemon::run(succession::start_successor(path, &config.proxy.socket))
}
