//! `mcp node remove --clean`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use mcp_client::Client;
use mcp_proto::{names::NodeName, ssh::Destination};

use super::{facts::AgentFile, reach::Machine};

/// The folder that the step `clean` empties.
const STATE: &str = "/var/lib/mcp-agent";

pub struct Leaver {
    machine: Machine,
    /// Another machine is the node now, and must stay in the fleet.
    pub is_replaced: bool,
}

fn has_usual_folders(AgentFile { database, agent, .. }: &AgentFile) -> bool {
    Path::new(&database.path()).parent() == Some(STATE.as_ref())
        && agent.data_root.as_ref().is_none_or(|root| root.is_absolute() && !root.starts_with(STATE))
}

impl Leaver {
    /// It is reached before it is removed, so that nothing changes if it can't be.
    pub async fn reach(client: &Client, name: &NodeName, given: Option<&Destination>) -> Result<Self> {
        let (config, fleet) = (client.config(), super::fleet_of_admin(client).await?);
        let known = fleet.nodes.get(name);
        // The fleet's own network is no way to a node that has left it.
        let address = known.filter(|node| node.peers.is_empty()).and_then(|node| node.address.parse().ok());
        let opened = Machine::open(config, given.or(config.ssh.get(name)), address.as_ref()).await;
        let machine = opened
            .with_context(|| format!("cannot reach {name}; give --clean=USER@HOST, or leave --clean out"))?;
        let Machine { shell, facts } = &machine;
        let is_half_made = facts.agent.is_none() && facts.master.is_none() && !facts.build.is_empty();
        if !(is_half_made && known.is_none()) {
            machine.expect_node(config, name).await?;
        }
        ensure!(
            facts.agent.iter().all(has_usual_folders),
            "{name} has its data in {STATE}, or its state elsewhere; leave --clean out, and clean it by hand"
        );
        let is_replaced = facts.is_replaced(&client.setup().await?);
        ensure!(
            !is_replaced || given.is_some(),
            "{} is no longer {name}; give --clean=USER@HOST for the machine that you mean",
            shell.label
        );
        Ok(Self { machine, is_replaced })
    }

    pub async fn clean(self) -> Result<()> {
        self.machine.shell.say("removing its containers, daemons and credentials");
        self.machine.shell.run(&["clean"]).await.map(drop).map_err(super::to_run_again)
    }
}
