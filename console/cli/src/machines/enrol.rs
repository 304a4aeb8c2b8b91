//! What `up` and `node add` both do: make a machine a node.

use std::{
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use mcp_client::{
    Client,
    actions::members::Invitee,
    model::fleet::{Fleet, Node},
    workspace::ssh_entries,
};
use mcp_proto::{
    dial::Address,
    invite::Invite,
    ips::is_public,
    names::{NodeName, or_empty},
    node::{NodeRole, NodeStatus},
    peers::{self, Range},
    v1::{AddPeerRequest, Setup},
};

use super::{
    facts::Facts,
    fitness,
    programs::{Build, Folders},
    shell::Shell,
};
use crate::{members::Consent, output};

const INVITE_LIFE: Duration = Duration::from_secs(600);

#[derive(clap::Args, Default)]
pub struct Options {
    /// The node's name [default: the machine's hostname]
    #[arg(long)]
    pub name: Option<NodeName>,
    /// What runs its containers [default: podman, which is rootless, and none for an edge]
    #[arg(long, value_parser = ["podman", "rootful-podman", "docker", "none"])]
    engine: Option<String>,
    /// An address that leads to it through NAT [default: the one that ssh dials]
    #[arg(long = "public-address", value_name = "IP")]
    public_addresses: Vec<IpAddr>,
    #[command(flatten)]
    pub programs: Folders,
    #[command(flatten)]
    pub consent: Consent,
}

impl Options {
    pub fn is_given(&self) -> bool {
        self.name.is_some()
            || self.engine.is_some()
            || !self.public_addresses.is_empty()
            || self.programs.is_given()
    }

    /// The one that it has, else the one that was given, else its hostname.
    pub fn name_for(&self, facts: &Facts) -> Result<NodeName> {
        match (facts.node_name(), &self.name) {
            (Some(own), Some(given)) if own != given => {
                bail!("it is the node {own} already; leave --name out")
            }
            (Some(name), _) | (_, Some(name)) => Ok(name.clone()),
            (None, None) => {
                let first = facts.hostname.split('.').next().unwrap_or_default().to_lowercase();
                first.parse().ok().with_context(|| {
                    format!("its hostname {:?} is no name for a node; give --name", facts.hostname)
                })
            }
        }
    }
}

pub struct Newcomer<'a> {
    pub shell: &'a Shell,
    facts: &'a Facts,
    pub role: NodeRole,
    pub range: Option<Range>,
    engine: String,
    port: u16,
    /// `None`: it keeps the programs that it has, since changing a daemon's is an upgrade.
    build: Option<Build>,
    /// Hosts that lead to it from outside, and those of their addresses that it does not know as its own.
    given_hosts: Vec<String>,
    outer_addresses: Vec<IpAddr>,
}

impl<'a> Newcomer<'a> {
    /// Fails with all that is in the way.
    pub async fn check(
        shell: &'a Shell,
        facts: &'a Facts,
        options: &Options,
        role: NodeRole,
        range: Option<Range>,
    ) -> Result<Self> {
        let usual = if role == NodeRole::Edge { "none" } else { "podman" };
        let own = Some(facts.engine.clone()).filter(|it| !it.is_empty());
        let engine = options.engine.clone().or(own).unwrap_or(usual.into());
        let mut objections = fitness::objections(facts, role, &engine, range);
        if facts.agent.is_some() && !facts.engine.is_empty() && facts.engine != engine {
            objections.push(format!("it runs its containers in {}; leave --engine out", facts.engine));
        }
        let mut build = None;
        if facts.version.is_empty() || facts.master.is_none() && facts.agent.is_none() {
            let builds = options.programs.load()?;
            match fitness::build_for(facts, &builds).map(|it| it.id.clone()) {
                Ok(id) => build = builds.into_iter().find(|it| it.id == id),
                Err(why) => objections.insert(0, why),
            }
        }
        fitness::refuse_for(&shell.label, &objections)?;

        let (mut outer_addresses, port) = (options.public_addresses.clone(), fitness::wireguard_port(facts));
        let mut given_hosts = Vec::from_iter(outer_addresses.iter().map(ToString::to_string));
        if let Some(host) = shell.dialled_host().await.filter(|_| given_hosts.is_empty()) {
            let found = tokio::net::lookup_host((host.as_str(), port)).await.into_iter().flatten();
            let public = Vec::from_iter(found.map(|it| it.ip()).filter(is_public));
            given_hosts.extend((!public.is_empty()).then(|| host.clone()));
            outer_addresses.extend(public.into_iter().filter(|ip| !facts.has_address(*ip)));
        }
        Ok(Self { shell, facts, role, range, engine, port, build, given_hosts, outer_addresses })
    }

    pub fn changes(&self) -> Vec<String> {
        let mut changes = Vec::from_iter(self.build.as_ref().map(|build| {
            format!(
                "install the programs from {} in /usr/local, with their users and units",
                build.folder.display()
            )
        }));
        changes.extend(
            (self.engine != "none").then(|| {
                format!("install {} if it is missing, and keep services' data in /srv", self.engine)
            }),
        );
        changes.push("let any user bind ports from 53 up".into());
        changes.extend(self.range.map(|range| {
            format!("install WireGuard, and join the private network {range}, on UDP port {}", self.port)
        }));
        changes
    }

    /// Its owner's rules are not ours to change.
    pub fn warn_of_firewall(&self) {
        let mut ports =
            Vec::from_iter(self.range.map(|_| format!("UDP port {}, everything on mcp0", self.port)));
        ports.extend((self.role != NodeRole::Worker).then(|| "TCP ports 80 and 443".into()));
        if !self.facts.firewall.is_empty() && !ports.is_empty() {
            let (label, firewall) = (&self.shell.label, &self.facts.firewall);
            output::note(format_args!(
                "warning: {label} runs {firewall}, which must let in {}",
                ports.join(", ")
            ));
        }
    }

    /// Where visitors reach it.
    pub fn public_address(&self) -> Option<IpAddr> {
        self.outer_addresses
            .iter()
            .chain(self.facts.addresses.iter().map(|(_, ip)| ip))
            .copied()
            .find(is_public)
    }

    /// `version` is the one that the programs must have.
    pub async fn install_programs(&self, version: Option<&str>) -> Result<()> {
        let Some(build) = &self.build else { return Ok(()) };
        let sent = build.send(self.shell).await?;
        if let Some(wanted) = version.filter(|wanted| *wanted != sent) {
            bail!(
                "the programs are {sent}, and the master runs {wanted}; run `mcp upgrade` first, or give --programs for {wanted}"
            );
        }
        self.shell.run(&["activate", &build.id]).await.map(drop)
    }

    /// A node that has joined has its engine, and setting that up again would restart its agent.
    pub async fn install_engine(&self) -> Result<()> {
        if self.facts.agent.is_none() || self.facts.engine.is_empty() {
            self.shell.say(if self.engine == "none" {
                "preparing the machine".into()
            } else {
                format!("installing {}", self.engine)
            });
            self.shell.run(&["install_agent", &self.engine]).await?;
        }
        Ok(())
    }

    /// Returns its public key.
    pub async fn install_wireguard(&self) -> Result<String> {
        self.shell.say("installing WireGuard");
        Ok(self.shell.run(&["install_wireguard"]).await?.text("key"))
    }

    pub async fn start_network(&self, range: Range, address: Ipv4Addr) -> Result<()> {
        if let Some(own) = self
            .facts
            .network
            .as_ref()
            .map(|it| &it.network)
            .filter(|it| (it.range, it.address) != (range, address))
        {
            bail!(
                "{} has the private address {}, and this fleet gives it {address}; {}",
                self.shell.label,
                own.address,
                LEFT_OVER
            );
        }
        self.shell.say(format_args!("starting the private network, at {address}"));
        self.shell
            .run(&["start_network", &range.to_string(), &address.to_string(), &self.port.to_string()])
            .await
            .map(drop)
    }

    /// Tells the master of it, and it of the others. Returns its address.
    pub async fn become_peer(
        &self,
        client: &Client,
        name: &NodeName,
        public_key: String,
    ) -> Result<Ipv4Addr> {
        let addresses = self.facts.addresses.iter().map(|(interface, ip)| (interface.as_str(), *ip));
        let request = AddPeerRequest {
            node: name.to_string(),
            role: self.role.to_string(),
            public_key,
            given_endpoints: self.given_hosts.iter().map(|host| format!("{host}:{}", self.port)).collect(),
            found_endpoints: peers::endpoints_among(addresses, self.port)
                .iter()
                .map(ToString::to_string)
                .collect(),
        };
        let granted = client.add_peer(request).await?;
        self.shell.feed(&["take_peers"], &granted.table).await?;
        Ok(granted.address.parse()?)
    }

    pub async fn reach_master(&self, address: &Address) -> Result<()> {
        let told = self.shell.run(&["reach_master", &address.host(), &address.port.to_string()]).await?;
        let fix = match self.range.filter(|_| self.role != NodeRole::Master) {
            Some(_) => format!(
                "one node needs a public address at which its WireGuard port is open, such as UDP {} here, and no firewall may block mcp0",
                self.port
            ),
            None => "the machine must be on the network that this address is in".into(),
        };
        ensure!(told.has("reached"), "{} can't reach the master at {address}; {fix}", self.shell.label);
        Ok(())
    }

    /// Unless it is in the fleet and well already.
    pub async fn join(&self, client: &Client, name: &NodeName, setup: &Setup) -> Result<Node> {
        if let Some(destination) = self.shell.destination() {
            ssh_entries::set_for_node(&client.config().file, name, Some(destination))?;
        }
        if self.facts.agent.is_some() {
            // One that has lost its credentials is mended below.
            let _ = self.shell.run(&["start", "mcp-proxy", "mcp-agent"]).await;
        }
        if self.facts.agent.is_none()
            || self.facts.is_replaced(setup)
            || well(&client.fleet().await?, name).is_err()
        {
            self.shell.say(format_args!("joining as {name}"));
            let invite = client.invite(Invitee::Node(name, self.role), INVITE_LIFE).await?.invite;
            self.reach_master(
                invite.parse::<Invite>()?.addresses.first().context("the invite has no address")?,
            )
            .await?;
            let mut step = vec!["join_fleet".into(), invite];
            if self.role != NodeRole::Worker {
                step.extend(self.outer_addresses.iter().map(|ip| format!("--public-address={ip}")));
                step.extend(acme_options(&setup.acme_directory, &setup.acme_email));
            }
            self.shell.run(&Vec::from_iter(step.iter().map(String::as_str))).await?;
        }
        self.shell.say("checking the node");
        let until_well = || super::persist(async || well(&client.fleet().await?, name).cloned());
        until_well().await?;
        super::hear_from(client, &[name]).await?;
        until_well().await
    }
}

const LEFT_OVER: &str = "there, delete /etc/mcp/mcp-network.toml and /var/lib/mcp-network, and reboot";

/// Either may be empty.
pub fn acme_options(directory: &str, email: &str) -> Vec<String> {
    let given =
        [("directory", directory), ("email", email)].into_iter().take_while(|(_, value)| !value.is_empty());
    given.map(|(option, value)| format!("--acme-{option}={value}")).collect()
}

fn well<'a>(fleet: &'a Fleet, name: &NodeName) -> Result<&'a Node> {
    let node = fleet.nodes.get(name).with_context(|| {
        format!("{name} has not reported to the master; see `journalctl -u mcp-agent` there")
    })?;
    ensure!(node.status == NodeStatus::Healthy, "the master can't reach {name}: {}", node.problem);
    let fix = or_empty(node.problems.first().map(|problem| format!("; {}", problem.fix)));
    ensure!(node.problem.is_empty(), "{name} has joined, and can't do all its work: {}{fix}", node.problem);
    Ok(node)
}
