//! `mcp-proxy`: serves a node's routes and its zone from the last table that its agent sent, with or
//! without that agent.

mod backend;
mod certificate;
mod client;
mod client_hello;
mod config;
mod connection;
mod control;
mod dns;
mod failure;
mod hold;
mod key_pair;
mod metrics;
mod pauses;
mod ports;
mod protocol;
mod reload;
pub mod requests;
mod responses;
mod route;
mod table;
mod tcp;
#[cfg(test)]
mod tests;
mod trust;
mod upload;
mod web;
mod zone;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::Parser;
use mcp_chassis::daemon;

use crate::config::ProxyConfig;

/// Serves a node's routes and its zone, as its agent directs
#[derive(Parser)]
#[command(name = "mcp-proxy", version)]
enum Command {
    /// Run the proxy
    Server {
        /// The configuration file
        #[arg(short, long, value_name = "FILE", default_value = "/etc/mcp/mcp-proxy.toml")]
        config: PathBuf,
    },
    /// Print the version
    Version,
}

pub fn main() -> ExitCode {
    match Command::parse() {
        Command::Server { config } => daemon::exit(server(&config)),
        Command::Version => {
            println!("mcp-proxy {}", mcp_proto::VERSION);
            ExitCode::SUCCESS
        }
    }
}

fn server(path: &Path) -> anyhow::Result<()> {
    let config = daemon::configure(path, |config: &ProxyConfig| config.log.level)?;
    daemon::raise_file_limit();
    daemon::run(control::serve(config))
}
