//! `mcp node remove --clean`.

use anyhow::{Context, Result};
use mcp_client::Client;
use mcp_proto::{names::NodeName, ssh::Destination};

use super::reach::Machine;

pub struct Leaver(Machine);

impl Leaver {
    /// It is reached before it is removed, so that nothing changes if it can't be.
    pub async fn reach(client: &Client, name: &NodeName, given: Option<&Destination>) -> Result<Self> {
        let (config, fleet) = (client.config(), super::fleet_of_admin(client).await?);
        // The fleet's own network is no way to a node that has left it.
        let address = fleet
            .nodes
            .get(name)
            .filter(|node| node.peers.is_empty())
            .and_then(|node| node.address.parse().ok());
        let opened = Machine::open(config, given.or(config.ssh.get(name)), address.as_ref()).await;
        let machine = opened
            .with_context(|| format!("cannot reach {name}; give --clean=USER@HOST, or leave --clean out"))?;
        machine.expect_node(config, name).await?;
        Ok(Self(machine))
    }

    pub async fn clean(self) -> Result<()> {
        self.0.shell.say("removing its containers, daemons and credentials");
        self.0.shell.run(&["clean"]).await.map(drop).map_err(super::to_run_again)
    }
}
