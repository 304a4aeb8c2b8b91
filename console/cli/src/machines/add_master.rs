//! `mcp master add`.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use mcp_client::{
    Client,
    model::fleet::{Fleet, Node},
};
use mcp_proto::{
    dial::Address,
    files::BOM,
    ips::is_public,
    names::NodeName,
    node::NodeStatus,
    ssh::Destination,
    v1::{MasterInfo, StoreKind},
};
use toml_edit::{Array, DocumentMut, value};

use super::{
    add::{Applicant, Options},
    facts::Facts,
    fitness, persist,
    reach::Machine,
    shell::Shell,
    up::MASTER_PORT,
};
use crate::{arguments::Format, masters, output};

/// etcd wants its election timeout, which is 500 ms, to be ten round trips or more.
const SLOWEST_ROUND_TRIP: Duration = Duration::from_millis(50);
/// Of 3.x. It is the first with members that don't vote.
const OLDEST_ETCD: u32 = 4;
const STATE: &str = "/var/lib/mcp-master";

#[derive(clap::Args)]
pub struct Arguments {
    /// As for ssh. One that is not a node yet becomes one
    #[arg(required = true, value_name = "USER@HOST")]
    machines: Vec<Destination>,
    /// Go on even if the links between the masters are too slow for etcd
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    node: Options,
}

/// Warns of a count that buys nothing.
pub fn warn_if_even(count: usize) {
    match count {
        2 => output::note(
            "warning: two masters stop when either is lost, which is worse than one; have one or three",
        ),
        _ if count.is_multiple_of(2) => output::note(format_args!(
            "warning: {count} masters survive no more losses than {}; have an odd number",
            count - 1
        )),
        _ => {}
    }
}

/// A host that does not answer is passed over.
async fn check_links(from: &Shell, to: &[(String, Address)], force: bool) -> Result<()> {
    for (name, address) in to {
        let told = from.run(&["round_trip", &address.host(), &address.port.to_string()]).await?;
        let least = told.all("microseconds").flat_map(str::parse).min().map(Duration::from_micros);
        if let Some(slow) = least.filter(|it| *it > SLOWEST_ROUND_TRIP) {
            let (label, limit) = (&from.label, SLOWEST_ROUND_TRIP.as_millis());
            let said = format!(
                "a round trip from {label} to {name} takes {} ms, and etcd needs {limit} ms or less to keep its leader",
                slow.as_millis()
            );
            ensure!(force, "no master was added: {said}; choose machines that are closer, or give --force");
            output::note(format_args!("warning: {said}"));
        }
    }
    Ok(())
}

fn objections(facts: &Facts) -> Vec<String> {
    let ours = ["mcp-master", "etcd"];
    let taken = facts
        .listeners
        .iter()
        .filter(|it| it.is_tcp && [MASTER_PORT, MASTER_PORT + 2, MASTER_PORT + 3].contains(&it.port));
    let taken = taken.filter(|it| facts.master.is_none() || !ours.contains(&it.program.as_str()));
    let mut found =
        Vec::from_iter(taken.map(|it| format!("port {} is taken by {}; stop that", it.port, it.program)));
    if !facts.commands.iter().any(|it| it == "etcd" || it == "apt-get") {
        found.push("it lacks the command etcd; install release 3.4 or later".into());
    }
    if facts.master.is_none() && facts.has_master_data {
        found.push(format!("it has a master's data in {STATE}; move that away"));
    }
    found
}

/// Returns the x of its release, 3.x.
async fn install_etcd(shell: &Shell) -> Result<u32> {
    shell.say("installing etcd");
    let version = shell.run(&["install_etcd"]).await?.text("version");
    let minor = version.strip_prefix("3.").and_then(|rest| rest.split('.').next()?.parse().ok());
    minor.filter(|minor| *minor >= OLDEST_ETCD).with_context(|| {
        format!(
            "{} has etcd {version}; put release 3.{OLDEST_ETCD} or later in /usr/local/bin there",
            shell.label
        )
    })
}

/// The first master's, with only what is a machine's own changed.
fn config_for(first: &str, address: SocketAddr) -> Result<String> {
    let mut config: DocumentMut = first.trim_start_matches(BOM).parse()?;
    config["server"]["grpc_addr"] = value(format!(":{}", address.port()));
    for (section, key, file) in [
        ("server", "tls_cert", "tls.pem"),
        ("server", "tls_key", "tls.key"),
        ("database", "path", "master.db"),
    ] {
        config[section][key] = value(format!("{STATE}/{file}"));
    }
    config["master"]["addresses"] = value(Array::from_iter([address.to_string()]));
    for (section, key) in [("master", "name"), ("snapshots", "dir"), ("metrics", "listen")] {
        config.get_mut(section).and_then(|it| it.as_table_like_mut()?.remove(key));
    }
    Ok(config.to_string())
}

async fn master_address(shell: &Shell, node: &Node) -> Result<SocketAddr> {
    let host = node.address.parse::<Address>()?.host();
    let found = shell.run(&["look_up", &host]).await?;
    let ip = found.all("address").flat_map(str::parse).find(|ip| !is_public(ip));
    let ip =
        ip.with_context(|| format!("etcd runs only on a private network, and {} is at {host}", node.name))?;
    Ok(SocketAddr::new(ip, MASTER_PORT))
}

fn is_healthy(master: &MasterInfo) -> bool {
    master.status == NodeStatus::Healthy.as_str()
}

/// Moves the state into an etcd of one member, or else leaves it where it was.
async fn found(client: &Client, Machine { shell, .. }: &Machine, name: &str) -> Result<()> {
    shell.say("moving the fleet's state into etcd");
    let moved = async {
        shell.run(&["found_etcd", name]).await?;
        persist(async || {
            ensure!(client.masters().await?.store() == StoreKind::OwnEtcd, "the master is still on SQLite");
            Ok(())
        })
        .await
    };
    let Err(error) = moved.await else { return Ok(()) };
    let journal = shell.run(&["journal_of_masters"]).await?.text("journal");
    shell.run(&["leave_etcd"]).await.with_context(|| format!("{error:#}\n{journal}"))?;
    bail!("the state stays on SQLite: {error:#}\n{journal}")
}

async fn join(
    client: &Client,
    donor: &Machine,
    shell: &Shell,
    name: &NodeName,
    address: SocketAddr,
) -> Result<()> {
    shell.say(format_args!("making {name} a master"));
    let show =
        async |file: &str| anyhow::Ok(donor.shell.run(&["show", "mcp-master", file]).await?.text("text"));
    let keys = donor.facts.master.as_ref().context("it has no master")?.database.beside("keys");
    let (key, root) = (show(&format!("{keys}/secrets.key")).await?, show(&format!("{keys}/ca.pem")).await?);
    let config = config_for(&show("/etc/mcp/mcp-master.toml").await?, address)?;
    ensure!(!key.is_empty(), "cannot read {keys}/secrets.key on {}", donor.shell.label);
    shell.run(&["receive_master", &key, &root, &config]).await?;

    let place = super::unless_refused(async || client.add_master(name, address.to_string()).await).await?;
    let id = place.member_id.to_string();
    let mut step = vec!["join_etcd", name.as_str(), "--members", &place.members, "--joins", &id];
    step.extend(place.has_started.then_some("--has-started"));
    let follows = async {
        shell.run(&step).await?;
        persist(async || {
            let masters = client.masters().await?.masters;
            ensure!(
                masters.iter().any(|it| it.name == name.as_str() && is_healthy(it)),
                "{name} has not come up"
            );
            Ok(())
        })
        .await
    };
    let Err(error) = follows.await else { return Ok(()) };
    let journal = shell.run(&["journal_of_masters"]).await?.text("journal");
    bail!("{error:#}\n{journal}\n`mcp master remove {name}` takes it out again.")
}

async fn grow(
    client: &Client,
    fleet: &Fleet,
    donor: &Machine,
    new: &[&Applicant<'_>],
    force: bool,
) -> Result<()> {
    let named = |it: &MasterInfo| Some((it.name.clone(), it.address.parse().ok()?));
    let (mut others, mut joining) =
        (Vec::from_iter(fleet.masters.masters.iter().filter_map(named)), Vec::new());
    for applicant in new {
        let (shell, node) = (applicant.newcomer.shell, applicant.enrol(client).await?);
        ensure!(!node.behind, "{} runs older programs than the master; run `mcp upgrade` first", node.name);
        check_links(shell, &others, force).await?;
        others.push((node.name.to_string(), node.address.parse()?));
        joining.push((shell, master_address(shell, &node).await?, node.name));
    }
    let is_first = fleet.masters.store() == StoreKind::Sqlite;
    let first = install_etcd(&donor.shell).await?;
    for (shell, ..) in &joining {
        let its = install_etcd(shell).await?;
        ensure!(
            !is_first || (first..=first + 1).contains(&its),
            "{} has etcd 3.{its}, which can't join the 3.{first} of {}; put the same release in /usr/local/bin on both",
            shell.label,
            donor.shell.label
        );
    }
    if let Some(only) = fleet.masters.masters.first().filter(|_| is_first) {
        found(client, donor, &only.name).await?;
    }
    for (shell, address, name) in joining {
        join(client, donor, shell, &name, address).await?;
    }
    super::until_masters_are_known(client).await?;
    let supplied = persist(async || {
        ensure!(
            client.masters().await?.masters.iter().all(|it| it.has_snapshots || !is_healthy(it)),
            "not yet"
        );
        Ok(())
    });
    if supplied.await.is_err() {
        output::note(
            "warning: the new masters do not have every snapshot yet; `mcp master list` shows when they do",
        );
    }
    Ok(())
}

pub async fn run(
    client: &Client,
    Arguments { machines, force, node }: Arguments,
    format: Format,
) -> Result<()> {
    let (fleet, setup) = (super::fleet_of_admin(client).await?, client.setup().await?);
    let known = &fleet.masters.masters;
    ensure!(
        fleet.masters.store() != StoreKind::OutsideEtcd,
        "this fleet uses the cluster in [store] etcd; start another master with that section, and a copy of keys/secrets.key"
    );
    ensure!(machines.len() == 1 || node.name.is_none(), "--name is for one machine");
    let leader =
        known.iter().find(|it| it.is_leader).context("the master is too old for this; run `mcp upgrade`")?;
    let donor = Machine::of_master(client.config(), leader).await?;
    let mut surveyed = Vec::new();
    for machine in machines {
        let shell = Shell::open(Some(machine), None).await?;
        shell.say("checking the machine");
        surveyed.push((Facts::of(&shell).await?, shell));
    }

    let (mut applicants, mut hosts) = (Vec::<Applicant>::new(), Vec::new());
    for shell in [&donor.shell].into_iter().chain(surveyed.iter().map(|(_, shell)| shell)) {
        let address = shell.dialled_host().await.and_then(|host| format!("{host}:22").parse().ok());
        hosts.extend(address.map(|address| (shell.label.clone(), address)));
    }
    hosts.extend(known.iter().filter_map(|it| Some((it.name.clone(), it.address.parse().ok()?))));
    for (facts, shell) in &surveyed {
        let applicant = Applicant::check(client, (&fleet, &setup), (shell, facts), None, &node).await?;
        ensure!(
            applicants.iter().all(|it| it.name != applicant.name),
            "two of the machines are called {}",
            applicant.name
        );
        fitness::refuse_for(&shell.label, &objections(facts))?;
        // One that is no node yet has no way to a private address.
        let is_in_reach = |(_, it): &&(_, Address)| facts.agent.is_some() || it.port != MASTER_PORT;
        check_links(shell, &Vec::from_iter(hosts.iter().filter(is_in_reach).cloned()), force).await?;
        applicants.push(applicant);
    }
    let is_master = |it: &Applicant, wanted: fn(&MasterInfo) -> bool| {
        known.iter().any(|master| master.node == it.name.as_str() && wanted(master))
    };
    let new = Vec::from_iter(applicants.iter().filter(|it| !is_master(it, is_healthy)));
    if !new.is_empty() {
        let mut changes = Vec::new();
        if fleet.masters.store() == StoreKind::Sqlite {
            changes.push(format!(
                "{}: install etcd, move the fleet's state into it, and restart the master. Services are not touched",
                leader.name
            ));
        }
        for applicant in &new {
            let as_node =
                if fleet.nodes.contains_key(&applicant.name) { Vec::new() } else { applicant.changes() };
            let own = "install etcd and a master, with the fleet's keys and a copy of every snapshot".into();
            changes.extend(
                as_node.into_iter().chain([own]).map(|change| format!("{}: {change}", applicant.name)),
            );
        }
        warn_if_even(known.len() + new.iter().filter(|it| !is_master(it, |_| true)).count());
        super::announce("This will:", &changes, &node.consent)?;
        grow(client, &fleet, &donor, &new, force).await.map_err(super::to_run_again)?;
    }
    let now = client.masters().await?.masters;
    let names = Vec::from_iter(now.iter().map(|it| it.name.as_str())).join(", ");
    format.print(masters::objects(&now), format_args!("The masters are {names}."))
}

#[cfg(test)]
#[test]
fn a_new_master_has_the_first_ones_settings_and_its_own_places() {
    let first = "\u{feff}[server]\r\ngrpc_addr = '10.0.0.1:1'\r\n[database]\r\npath = 'here.db'\r\n\
                 [snapshots]\r\ndir = '/mnt'\r\nretain = 3 # mine\r\n";
    let config: toml::Table = config_for(first, "10.0.0.2:9555".parse().unwrap()).unwrap().parse().unwrap();
    let wanted = toml::toml! {
        server = { grpc_addr = ":9555", tls_cert = "/var/lib/mcp-master/tls.pem", tls_key = "/var/lib/mcp-master/tls.key" }
        database = { path = "/var/lib/mcp-master/master.db" }
        master = { addresses = ["10.0.0.2:9555"] }
        snapshots = { retain = 3 }
    };
    assert_eq!(config, wanted);
}
