//! Work inside another process's namespaces. Only a process with one thread can enter a user namespace, so the
//! agent runs itself again for it.

use std::{
    fs::{self, File},
    os::{fd::AsFd, unix::process::CommandExt},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tokio::{process::Command, time::timeout};

use super::checks::names;
use crate::service::health::probe::Question;

const LIMIT: Duration = Duration::from_secs(20);

#[derive(Subcommand)]
pub enum Inside {
    /// Ask the process's name servers for the zone
    Resolve { zone: String },
    /// Give these commands to nft
    Nft { commands: String },
    /// Ask a health check's question, which is in JSON
    Ask { question: String },
}

fn enter(pid: u32, name: &str, kind: LinkNameSpaceType) -> Result<()> {
    let theirs = format!("/proc/{pid}/ns/{name}");
    let enter = || -> std::io::Result<()> {
        if fs::read_link(&theirs)? != fs::read_link(format!("/proc/self/ns/{name}"))? {
            move_into_link_name_space(File::open(&theirs)?.as_fd(), Some(kind))?;
        }
        Ok(())
    };
    enter().with_context(|| format!("cannot enter {theirs}"))
}

/// Takes on the rights that the process's user namespace gives its owner.
pub fn enter_user(pid: u32) -> Result<()> {
    enter(pid, "user", LinkNameSpaceType::User)
}

impl Inside {
    /// In the helper.
    pub fn run_inside(self, pid: u32) -> Result<()> {
        enter_user(pid)?;
        enter(pid, "net", LinkNameSpaceType::Network)?;
        match self {
            Self::Resolve { zone } => names::resolve_as(pid, &zone),
            Self::Ask { question } => mcp_chassis::daemon::run(async {
                serde_json::from_str::<Question>(&question)?.ask_port().await.map_err(anyhow::Error::msg)
            }),
            Self::Nft { commands } => {
                // A user's PATH often lacks the folders that nft is in.
                let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default());
                Err(std::process::Command::new("nft").arg(commands).env("PATH", path).exec())
                    .context("cannot run nft")
            }
        }
    }

    /// Runs it in the network of `pid`.
    pub async fn run(self, pid: u32) -> Result<()> {
        let words = match self {
            Self::Resolve { zone } => ["resolve".into(), zone],
            Self::Ask { question } => ["ask".into(), question],
            Self::Nft { commands } => ["nft".into(), commands],
        };
        let mut helper = Command::new("/proc/self/exe");
        helper.args(["inside", &pid.to_string()]).args(words).stdin(Stdio::null()).kill_on_drop(true);
        let output = timeout(LIMIT, helper.output()).await.context("it took too long")??;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "{}",
            said.lines().next().unwrap_or_default().trim_start_matches("error: ")
        );
        Ok(())
    }
}
