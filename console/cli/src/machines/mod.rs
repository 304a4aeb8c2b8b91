//! Setting machines up, upgrading them and cleaning them up. It is all done over SSH, by someone who is root there, so no
//! daemon has that power. The console runs these commands too, on its own terminal.

pub mod add;
pub mod add_master;
pub mod clean;
mod enrol;
mod facts;
mod fitness;
mod programs;
mod reach;
pub mod remove_master;
mod shell;
mod up;
mod upgrade;

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use mcp_client::{Client, Error, model::fleet::Fleet};
use mcp_proto::{names::NodeName, node::NodeStatus};

use crate::{
    Globals,
    members::{Consent, ask},
    output,
};

const PATIENCE: Duration = Duration::from_secs(60);
const LOOK_EVERY: Duration = Duration::from_millis(500);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a bare machine a fleet of one, over SSH, and log in to it. Safe to run again
    #[command(
        after_help = "Examples:\n  mcp up root@203.0.113.1 --domain example.net\n  mcp up ada@oak --restore s3://backups/mcp"
    )]
    Up(Box<up::Arguments>),
    /// Give every machine these programs, one at a time, and put back any that does not come up
    #[command(
        after_help = "Examples:\n  mcp upgrade --dry-run\n  mcp upgrade --programs metacircular-0.2.0-arm64"
    )]
    Upgrade(upgrade::Arguments),
    /// Write the units and scripts that belong to these programs
    #[command(hide = true)]
    Unpack { folder: PathBuf },
}

pub async fn run(globals: &Globals, command: Command) -> Result<()> {
    match command {
        Command::Up(arguments) => up::run(globals, *arguments).await,
        Command::Upgrade(arguments) => upgrade::run(globals, arguments).await,
        Command::Unpack { folder } => programs::unpack(&folder),
    }
}

/// Says what is about to change and, where there is someone to ask, waits for their word.
fn announce(heading: &str, changes: &[String], consent: &Consent) -> Result<()> {
    output::note(heading);
    changes.iter().for_each(|change| output::note(format_args!("  - {change}")));
    if !consent.yes && io::stdin().is_terminal() {
        let answer = ask("Go on? [y/N]")?.to_lowercase();
        ensure!(["y", "yes"].contains(&answer.as_str()), "nothing was changed");
    }
    Ok(())
}

fn to_run_again(error: anyhow::Error) -> anyhow::Error {
    anyhow::anyhow!("{error:#}\nOnce that is mended, run the same command again. It goes on from here.")
}

async fn fleet_of_admin(client: &Client) -> Result<Fleet> {
    ensure!(client.has_master(), "only the master can do this, and it is bypassed");
    let fleet = client.fleet().await?;
    ensure!(
        fleet.role == "admin",
        "only an admin may do this, and {} has the role {}",
        fleet.caller,
        fleet.role
    );
    Ok(fleet)
}

/// Tries until it works, and fails as the last try did.
async fn persist<T>(attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt().await {
            Err(_) if Instant::now() < deadline => tokio::time::sleep(LOOK_EVERY).await,
            outcome => return outcome,
        }
    }
}

/// Returns once each of these has sent a heartbeat. Until then, `healthy` may be from before a change.
async fn hear_from(client: &Client, nodes: &[&NodeName]) -> Result<()> {
    let before = client.fleet().await?;
    let last = |fleet: &Fleet, name: &NodeName| fleet.nodes.get(name).and_then(|node| node.last_heartbeat);
    persist(async || {
        let fleet = client.fleet().await?;
        match nodes.iter().find(|name| last(&fleet, name) <= last(&before, name)) {
            Some(name) => bail!("the master does not hear from {name}; see `mcp-agent doctor` there"),
            None => Ok(()),
        }
    })
    .await
}

/// As [`persist`], while the masters are busy or have no leader.
async fn unless_refused<T>(attempt: impl AsyncFn() -> Result<T, Error>) -> Result<T> {
    let settled = persist(async || match attempt().await {
        Err(error) if error.may_pass() => Err(error.into()),
        settled => Ok(settled),
    });
    Ok(settled.await??)
}

/// An agent learns the masters from the answer to a heartbeat, and needs that before the one that it knew is lost.
async fn until_masters_are_known(client: &Client) -> Result<()> {
    let fleet = persist(async || Ok(client.fleet().await?)).await?;
    let up = fleet.nodes.values().filter(|node| node.status == NodeStatus::Healthy);
    hear_from(client, &Vec::from_iter(up.map(|node| &node.name))).await
}
