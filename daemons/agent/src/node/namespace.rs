//! Work inside another process's namespaces. Only a process with one thread can enter a user namespace, so the
//! agent runs itself again for it.

use std::{
    fs::{self, File},
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    os::{
        fd::{AsFd, OwnedFd},
        unix::process::CommandExt,
    },
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use clap::Subcommand;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional},
    net::{TcpStream, UnixStream},
    process::Command,
    time::timeout,
};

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
    /// Join standard input, a socket, to a port on loopback
    Connect { port: u16 },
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
            Self::Connect { port } => mcp_chassis::daemon::run(async {
                let loopback: [SocketAddr; 2] =
                    [(Ipv6Addr::LOCALHOST, port).into(), (Ipv4Addr::LOCALHOST, port).into()];
                let mut far = TcpStream::connect(&loopback[..]).await?;
                let mut near = UnixStream::from_std(std::io::stdin().as_fd().try_clone_to_owned()?.into())?;
                far.set_nodelay(true).and(near.write_u8(0).await)?;
                Ok(copy_bidirectional(&mut near, &mut far).await.map(drop)?)
            }),
            Self::Nft { commands } => {
                // A user's PATH often lacks the folders that nft is in.
                let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default());
                Err(std::process::Command::new("nft").arg(commands).env("PATH", path).exec())
                    .context("cannot run nft")
            }
        }
    }

    fn command(self, pid: u32) -> Command {
        let words = match self {
            Self::Resolve { zone } => ["resolve".into(), zone],
            Self::Ask { question } => ["ask".into(), question],
            Self::Connect { port } => ["connect".into(), port.to_string()],
            Self::Nft { commands } => ["nft".into(), commands],
        };
        let mut helper = Command::new("/proc/self/exe");
        helper.args(["inside", &pid.to_string()]).args(words).stdin(Stdio::null());
        helper
    }

    /// Runs it in the network of `pid`.
    pub async fn run(self, pid: u32) -> Result<()> {
        let output = timeout(LIMIT, self.command(pid).kill_on_drop(true).output())
            .await
            .context("it took too long")??;
        if output.status.success() { Ok(()) } else { Err(complaint(&output.stderr)) }
    }
}

fn complaint(stderr: &[u8]) -> anyhow::Error {
    anyhow!(
        "{}",
        String::from_utf8_lossy(stderr).lines().next().unwrap_or_default().trim_start_matches("error: ")
    )
}

/// To a port on the loopback of `pid`, through a helper that ends with the connection.
pub async fn connect(pid: u32, port: u16) -> Result<UnixStream> {
    let (mut ours, theirs) = UnixStream::pair()?;
    let theirs = OwnedFd::from(theirs.into_std()?);
    let helper = Inside::Connect { port }.command(pid).stdin(theirs).stderr(Stdio::piped()).spawn()?;
    match timeout(LIMIT, ours.read_u8()).await.context("it took too long")? {
        Ok(_) => Ok(ours),
        Err(_) => Err(complaint(&helper.wait_with_output().await?.stderr)),
    }
}
