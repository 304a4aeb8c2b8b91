//! Getting into a machine that is in the fleet already.

use std::net::UdpSocket;

use anyhow::{Result, ensure};
use mcp_client::workspace::config::OperatorConfig;
use mcp_proto::{dial::Address, names::NodeName, ssh::Destination};

use super::{
    facts::{Facts, Whose},
    shell::Shell,
};

pub struct Machine {
    pub shell: Shell,
    pub facts: Facts,
}

impl Machine {
    /// By the way that is known, else as this machine if it has the address, else as root at the address.
    pub async fn open(
        config: &OperatorConfig,
        known: Option<&Destination>,
        address: Option<&Address>,
    ) -> Result<Self> {
        let jump = config.master.ssh.as_ref();
        // Behind SSH, the address may also be one of another fleet that this machine is in.
        let is_here = jump.is_none()
            && address.and_then(Address::ip).is_some_and(|ip| UdpSocket::bind((ip, 0)).is_ok());
        let shell = match (known, address) {
            (Some(known), _) => Shell::open(Some(known.clone()), None).await?,
            (None, Some(address)) if !is_here => {
                Shell::open(Some(Destination::root_at(address)), jump).await?
            }
            (None, Some(_)) => Shell::open(None, None).await?,
            (None, None) => anyhow::bail!("there is no known way to it"),
        };
        Ok(Self { facts: Facts::of(&shell).await?, shell })
    }

    /// The node of this fleet that it is.
    pub async fn node(&self, config: &OperatorConfig) -> Result<Option<&NodeName>> {
        let is_ours = self.facts.node_is(&self.shell, config).await? == Some(Whose::Ours);
        Ok(self.facts.node_name().filter(|_| is_ours))
    }

    /// A node chooses its own address, and a name may have come to mean another machine.
    pub async fn expect_node(&self, config: &OperatorConfig, name: &NodeName) -> Result<()> {
        ensure!(
            self.node(config).await? == Some(name),
            "{} is not this fleet's node {name}",
            self.shell.label
        );
        Ok(())
    }
}
