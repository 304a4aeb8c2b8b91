//! `mcp node add USER@HOST`.

use anyhow::{Context, Result, bail, ensure};
use mcp_client::{
    Client,
    model::fleet::{Fleet, Node},
};
use mcp_proto::{
    names::NodeName,
    node::{NodeRole, NodeStatus},
    ssh::Destination,
    v1::{PeerLink, Setup},
};
use serde_json::json;

pub use super::enrol::Options;
use super::{
    enrol::Newcomer,
    facts::{Facts, Whose},
    shell::Shell,
};
use crate::arguments::Format;

/// Who the machine is to be. It takes no other machine's place, but for a lost one's that the operator names.
async fn identify(
    client: &Client,
    (fleet, setup): (&Fleet, &Setup),
    (shell, facts): (&Shell, &Facts),
    role: Option<NodeRole>,
    options: &Options,
) -> Result<(NodeName, NodeRole)> {
    let (master, node) =
        (facts.master_is(shell, client.config()).await?, facts.node_is(shell, client.config()).await?);
    ensure!(master != Some(Whose::Other), "it is the master of another fleet");
    ensure!(
        node != Some(Whose::Other),
        "it is a node of another fleet; remove it from that with `mcp node remove --clean`"
    );
    let name = options.name_for(facts)?;
    let known = fleet.nodes.get(&name);
    if let Some(known) = known.filter(|_| facts.is_replaced(setup)) {
        ensure!(
            known.status == NodeStatus::Unhealthy && options.name.is_some(),
            "it was the node {name}, and another machine is now; clean it first, with `mcp node remove {name} --clean=USER@HOST`"
        );
    }
    if let Some(known) = known.filter(|_| node.is_none()) {
        ensure!(
            known.status == NodeStatus::Unhealthy,
            "another machine is the node {name}; give this one a --name"
        );
        ensure!(
            options.name.is_some() || facts.agent.is_some(),
            "the node {name} is down; give `--name {name}` if this machine takes its place for good, or else another name"
        );
    }
    let own = facts
        .agent
        .as_ref()
        .map(|file| file.master.role)
        .or(master.map(|_| NodeRole::Master))
        .or(known.map(|it| it.role));
    // Among several masters, the first machine keeps its role whatever becomes of its master.
    let may_be_first = known.is_some_and(|it| it.role == NodeRole::Master)
        && fleet.masters.masters.iter().any(|it| it.is_leader && it.node != name.as_str());
    match (own, role) {
        (Some(own), Some(role)) if own != role => bail!("{name} has the role {own}; leave --role out"),
        _ if own.or(role) == Some(NodeRole::Master) && master.is_none() && !may_be_first => {
            bail!(
                "the role master is for the master's own machine; give --role worker or edge, and another name"
            )
        }
        _ => Ok((name, own.or(role).unwrap_or_default())),
    }
}

/// A machine that is fit to be a node.
pub struct Applicant<'a> {
    pub newcomer: Newcomer<'a>,
    pub name: NodeName,
    role: NodeRole,
    setup: &'a Setup,
}

impl<'a> Applicant<'a> {
    pub async fn check(
        client: &Client,
        (fleet, setup): (&Fleet, &'a Setup),
        (shell, facts): (&'a Shell, &'a Facts),
        role: Option<NodeRole>,
        options: &Options,
    ) -> Result<Self> {
        let range = Some(&setup.network).filter(|it| !it.is_empty()).map(|it| it.parse()).transpose()?;
        let identified = identify(client, (fleet, setup), (shell, facts), role, options).await;
        let (name, role) = identified.with_context(|| format!("{} was left as it is", shell.label))?;
        Ok(Self { newcomer: Newcomer::check(shell, facts, options, role, range).await?, name, role, setup })
    }

    pub fn changes(&self) -> Vec<String> {
        let (name, mut changes) = (&self.name, self.newcomer.changes());
        changes.push(match self.role {
            NodeRole::Edge => format!("make it the edge {name}, which serves ports 80 and 443"),
            role => format!("make it the node {name}, with the role {role}"),
        });
        changes
    }

    pub async fn enrol(&self, client: &Client) -> Result<Node> {
        let Self { newcomer, name, setup, .. } = self;
        newcomer.install_programs(Some(&setup.version)).await?;
        newcomer.install_engine().await?;
        if let Some(range) = newcomer.range {
            let address = newcomer.become_peer(client, name, newcomer.install_wireguard().await?).await?;
            newcomer.start_network(range, address).await?;
        }
        newcomer.join(client, name, setup).await
    }
}

pub async fn run(
    client: &Client,
    machine: Destination,
    role: Option<NodeRole>,
    options: Options,
    format: Format,
) -> Result<()> {
    let fleet = super::fleet_of_admin(client).await?;
    let setup =
        client.setup().await.context("the master can't say how to set a node up; run `mcp upgrade` first")?;
    let shell = Shell::open(Some(machine), None).await?;
    shell.say("checking the machine");
    let facts = Facts::of(&shell).await?;
    let applicant = Applicant::check(client, (&fleet, &setup), (&shell, &facts), role, &options).await?;
    let Applicant { newcomer, name, role, .. } = &applicant;
    newcomer.warn_of_firewall();
    super::announce(&format!("On {}, this will:", shell.label), &applicant.changes(), &options.consent)?;
    let node = applicant.enrol(client).await.map_err(super::to_run_again)?;
    let mut lines = vec![format!("{name} has joined as {role}, at {}.", node.address)];
    lines.extend(node.peers.iter().map(|link: &PeerLink| format!("  {}: {}", link.peer, link.route())));
    let public = newcomer.public_address().filter(|_| *role == NodeRole::Edge);
    lines.extend(public.map(|ip| format!("Point your public names at {ip}. A route that exists comes here at its service's next deploy after that.")));
    format.print(json!({ "name": name, "role": role, "address": node.address }), lines.join("\n"))
}
