//! Getting into a machine that is in the fleet already.

use std::net::UdpSocket;

use anyhow::{Context, Result, ensure};
use mcp_client::workspace::config::OperatorConfig;
use mcp_proto::{dial::Address, names::NodeName, ssh::Destination, v1::MasterInfo};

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

    /// The known way to a master's machine.
    pub fn way_to_master<'a>(config: &'a OperatorConfig, master: &MasterInfo) -> Option<&'a Destination> {
        let is_usual = config.master.address.as_ref().is_some_and(|it| it.to_string() == master.address);
        config.ssh.get(master.node.as_str()).or(config.master.ssh.as_ref().filter(|_| is_usual))
    }

    pub async fn of_master(config: &OperatorConfig, master: &MasterInfo) -> Result<Self> {
        let name = &master.name;
        let machine =
            Self::open(config, Self::way_to_master(config, master), master.address.parse().ok().as_ref())
                .await;
        let machine = machine.with_context(|| {
            format!(
                "cannot reach the master {name}; add {name} = \"USER@HOST\" under [ssh] in {}",
                config.file.display()
            )
        })?;
        let is_ours = machine.facts.master_is(&machine.shell, config).await? == Some(Whose::Ours);
        let is_there = machine
            .facts
            .node_name()
            .is_none_or(|node| master.node.is_empty() || node.as_str() == master.node);
        ensure!(is_ours && is_there, "{} does not have the master {name} under systemd", machine.shell.label);
        Ok(machine)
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
