//! `mcp upgrade`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use mcp_client::{
    Client,
    model::fleet::{Fleet, Node},
    workspace::{config::OperatorConfig, ssh_entries},
};
use mcp_proto::{
    dial::Address,
    names::{NodeName, or_empty},
    node::{NodeRole, NodeStatus},
    release,
    ssh::Destination,
    v1::{MasterInfo, MasterList, NodeCheck},
};
use serde_json::{Value, json};

use super::{
    facts::Whose,
    fitness,
    programs::{Build, Folders},
    reach::Machine,
};
use crate::{Globals, arguments::Format, members::Consent, output};

/// In `--ssh`, it names the master's machine, unless a node has that name.
const MASTER: &str = "master";
const PUT_BACK: &str = "/usr/local/lib/metacircular/previous/put-back";
/// A node that fails one of these only with the new programs gets the old ones back. The others are about the machine.
const CHECKS_OF_PROGRAMS: [NodeCheck; 4] =
    [NodeCheck::Engine, NodeCheck::Proxy, NodeCheck::Records, NodeCheck::Network];

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    programs: Folders,
    /// How to reach a node, or `master`. It is remembered [default: as it was added, else root at its address]
    #[arg(long, value_name = "NODE=USER@HOST", value_parser = parse_way)]
    ssh: Vec<(NodeName, Destination)>,
    /// Only say what would be done
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    format: Format,
}

fn parse_way(text: &str) -> Result<(NodeName, Destination)> {
    let (node, destination) = text.split_once('=').context("write NODE=USER@HOST")?;
    Ok((node.parse()?, destination.parse()?))
}

struct Target<'a> {
    machine: Machine,
    has_master: bool,
    /// As it was before.
    node: Option<Node>,
    build: &'a Build,
    work: Option<Work>,
}

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Switch,
    /// An upgrade that was cut short has switched it.
    Check,
}

impl Target<'_> {
    fn name(&self) -> String {
        self.node.as_ref().map_or(MASTER.into(), |node| node.name.to_string())
    }

    fn change(&self) -> String {
        let facts = &self.machine.facts;
        if self.work == Some(Work::Check) {
            return format!(
                "check {}, which an upgrade that was cut short took to build {}",
                self.name(),
                self.build.id
            );
        }
        let from = if facts.build.is_empty() {
            facts.version.clone()
        } else {
            format!("{}, build {},", facts.version, facts.build)
        };
        let cut = if facts.agent.is_some() && !facts.proxy_reloads {
            ". Its proxy can't hand over, so requests fail while it restarts"
        } else {
            ""
        };
        format!("take {} from {from} to build {}{cut}", self.name(), self.build.id)
    }

    fn databases(&self) -> [String; 2] {
        let facts = &self.machine.facts;
        [
            facts.master.as_ref().map(|it| it.database.path()),
            facts.agent.as_ref().map(|it| it.database.path()),
        ]
        .map(or_empty)
    }

    /// The master's own view of the machine.
    async fn check(&self, client: &Client) -> Result<()> {
        if self.has_master {
            let running = masters_build(&client.masters().await?, self.node.as_ref());
            ensure!(running == self.build.id, "the master does not run the new programs");
        }
        let Some(before) = self.node.as_ref().filter(|it| it.status == NodeStatus::Healthy) else {
            return Ok(());
        };
        let fleet = client.fleet().await?;
        let node = fleet.nodes.get(&before.name).context("it has left the fleet")?;
        ensure!(node.status == NodeStatus::Healthy, "the master can't reach its agent: {}", node.problem);
        ensure!(
            node.build == self.build.id,
            "its agent does not run the new programs; see its unit's drop-ins"
        );
        let is_new = |check| {
            let had_it =
                self.work == Some(Work::Switch) && before.problems.iter().any(|it| it.check() == check);
            CHECKS_OF_PROGRAMS.contains(&check) && !had_it
        };
        node.problems
            .iter()
            .find(|it| is_new(it.check()))
            .map_or(Ok(()), |problem| Err(anyhow!("{}", problem.what)))
    }

    /// Every node that was up must still be heard, since the machine may be their master or their relay.
    async fn come_up(&self, client: &Client, before: &Fleet) -> Result<()> {
        let up = before
            .nodes
            .values()
            .filter(|it| it.status == NodeStatus::Healthy && it.last_heartbeat.is_some());
        super::persist(async || self.check(client).await).await?;
        super::hear_from(client, &Vec::from_iter(up.map(|node| &node.name))).await?;
        super::persist(async || self.check(client).await).await
    }

    async fn switch(&self, client: &Client, master: &Address) -> Result<()> {
        let (Machine { shell, facts }, name, [of_master, of_agent]) =
            (&self.machine, self.name(), self.databases());
        let (id, before) = (&self.build.id, super::persist(async || idle(client.fleet().await?)).await?);
        if self.work == Some(Work::Check) {
            // Its database may have taken changes for a long while, so going back is the admin's to decide.
            self.come_up(client, &before).await.with_context(|| {
                format!("{name} is not well on the new programs; mend it, or run {PUT_BACK} there")
            })?;
            return shell.run(&["end_trial", id]).await.map(drop);
        }
        shell.say(format_args!("switching {name} to the new programs"));
        if !facts.engine.is_empty() {
            shell.run(&["prepare_for", id]).await?;
        }
        let (host, port) = (master.host(), master.port.to_string());
        let told = shell.run(&["try_build", &host, &port, id, &of_master, &of_agent]).await?;
        let why = if told.has("refused") {
            told.text("refused")
        } else {
            let Err(error) = self.come_up(client, &before).await else {
                return shell.run(&["end_trial", id]).await.map(drop);
            };
            let put_back = shell.run(&["put_back", id, &of_master, &of_agent]).await;
            put_back
                .with_context(|| format!("{name} did not come up ({error:#}), and could not be put back"))?;
            format!("{error:#}")
        };
        bail!("{name} did not come up, and was put back as it was: {why}")
    }
}

/// Of the master on that node's machine, or of the only one. Empty if it is down, or is 0.1.0, which lists none.
fn masters_build(list: &MasterList, node: Option<&Node>) -> String {
    let is_there = |it: &&MasterInfo| list.masters.len() == 1 || it.node == or_empty(node.map(|it| &it.name));
    or_empty(list.masters.iter().find(is_there).map(|it| &it.build))
}

fn idle(fleet: Fleet) -> Result<Fleet> {
    if let Some(it) = fleet.services.values().find_map(|service| service.running_operation()) {
        bail!("{} is busy with a {}; upgrade when that has ended", it.service, it.kind());
    }
    Ok(fleet)
}

/// The masters' machines, and then each other node that is up. Each has said who it is.
async fn reach_all(
    config: &OperatorConfig,
    fleet: &Fleet,
    given: &BTreeMap<NodeName, Destination>,
) -> Result<Vec<(Machine, Option<Node>)>> {
    let way = |name: &NodeName| given.get(name).or(config.ssh.get(name));
    let usual = or_empty(config.master.address.as_ref());
    let healthy = fleet.masters.masters.iter().filter(|it| it.status == NodeStatus::Healthy.as_str());
    let first = healthy.min_by_key(|it| it.address != usual);
    let own_node = match first {
        Some(master) => fleet.nodes.get(master.node.as_str()),
        None => fleet.nodes.values().find(|node| node.role == NodeRole::Master),
    };
    let elsewhere = first
        .filter(|it| it.address != usual && fleet.masters.masters.len() > 1)
        .and_then(|it| it.address.parse().ok());
    let alias = Some(MASTER.parse()?).filter(|name| !fleet.nodes.contains_key(name));
    let known = alias.as_ref().and_then(way).or(own_node.and_then(|node| way(&node.name))).or(config
        .master
        .ssh
        .as_ref()
        .filter(|_| elsewhere.is_none()));
    let advice = |name: &str| {
        format!("nothing was changed, since {name} can't be reached; say how with --ssh {name}=USER@HOST")
    };
    let own_name = own_node.map_or(MASTER, |node| node.name.as_str());
    let master = Machine::open(config, known, elsewhere.as_ref().or(config.master.address.as_ref()))
        .await
        .with_context(|| advice(own_name))?;
    let is_ours = master.facts.master_is(&master.shell, config).await? == Some(Whose::Ours);
    ensure!(
        is_ours,
        "{}: {} does not have this fleet's master under systemd",
        advice(own_name),
        master.shell.label
    );
    let beside = master.node(config).await?.cloned();
    let mut all = vec![(master, beside.as_ref().and_then(|name| fleet.nodes.get(name)).cloned())];
    for node in fleet
        .nodes
        .values()
        .filter(|it| Some(&it.name) != beside.as_ref() && it.status == NodeStatus::Healthy)
    {
        let open = async {
            let machine = Machine::open(config, way(&node.name), node.address.parse().ok().as_ref()).await?;
            machine.expect_node(config, &node.name).await?;
            ensure!(
                machine.facts.master_is(&machine.shell, config).await? != Some(Whose::Other),
                "it has another fleet's master too, which would be upgraded with it"
            );
            Ok(machine)
        };
        all.push((open.await.with_context(|| advice(node.name.as_str()))?, Some(node.clone())));
    }
    all.sort_by_key(|(machine, _)| machine.facts.master.is_none());
    Ok(all)
}

/// Every machine gets the programs before any runs them.
async fn upgrade(client: &Client, due: &[&Target<'_>], master: &Address) -> Result<()> {
    let mut versions = Vec::new();
    for Target { machine: Machine { shell, facts }, build, .. } in due {
        let version = build.send(shell).await.context("nothing was switched")?;
        ensure!(
            !release::is_older(&version, &facts.version),
            "nothing was switched: {} runs {}, and the programs are {version}, which is older",
            shell.label,
            facts.version
        );
        versions.push(version);
    }
    versions.dedup();
    ensure!(
        versions.len() < 2,
        "nothing was switched: the folders have different releases, {}",
        versions.join(" and ")
    );
    for (done, target) in due.iter().enumerate() {
        if let Err(error) = target.switch(client, master).await {
            let names = Vec::from_iter(due[..done].iter().map(|it| it.name())).join(", ");
            bail!(
                "{error:#}\n{}",
                if done == 0 {
                    "No other machine was switched.".into()
                } else {
                    format!("Upgraded before that: {names}.")
                }
            );
        }
    }
    Ok(())
}

pub async fn run(
    globals: &Globals,
    Arguments { programs, ssh, dry_run, consent, format }: Arguments,
) -> Result<()> {
    let (client, given) = (globals.client()?, BTreeMap::from_iter(ssh));
    client.fleet().await.map_err(|error| {
        anyhow!("{error:#}\nIf an upgrade was cut short, {PUT_BACK} on the master's machine gives it its earlier programs.")
    })?;
    let (config, fleet, builds) = (client.config(), super::fleet_of_admin(&client).await?, programs.load()?);
    given.keys().filter(|name| name.as_str() != MASTER).try_for_each(|name| fleet.require_node(name))?;
    let mut targets = Vec::new();
    for (machine, node) in reach_all(config, &fleet, &given).await? {
        let build = fitness::build_for(&machine.facts, &builds)
            .map_err(|why| anyhow!("nothing was changed: {}: {why}", machine.shell.label))?;
        let (has_master, masters_build) =
            (machine.facts.master.is_some(), masters_build(&fleet.masters, node.as_ref()));
        let node_build = node.iter().filter(|it| it.status == NodeStatus::Healthy).map(|it| &it.build);
        let running = node_build.chain(has_master.then_some(&masters_build));
        let is_behind = running.chain([&machine.facts.build]).any(|it| *it != build.id);
        let work =
            is_behind.then_some(Work::Switch).or((machine.facts.trial == build.id).then_some(Work::Check));
        targets.push(Target { machine, has_master, node, build, work });
    }
    let down = fleet.nodes.values().filter(|node| node.status != NodeStatus::Healthy);
    let is_reached = |it: &&MasterInfo| {
        fleet.masters.masters.len() == 1
            || targets.iter().any(|target| {
                target.has_master && or_empty(target.node.as_ref().map(|it| &it.name)) == it.node
            })
    };
    for master in fleet.masters.masters.iter().filter(|it| !is_reached(it) && it.node.is_empty()) {
        output::note(format_args!(
            "warning: the master {} is on no node's machine, so upgrade it by hand",
            master.name
        ));
    }
    let down = Vec::from_iter(down.map(|node| node.name.as_str())).join(", ");
    let due = Vec::from_iter(targets.iter().filter(|it| it.work.is_some()));
    let changes = Vec::from_iter(due.iter().map(|it| it.change()));

    for (name, way) in given.iter().filter(|_| !dry_run) {
        ssh_entries::set_for_node(&config.file, name, Some(way))?;
    }
    let said = if due.is_empty() {
        "Every machine that is up runs these programs already.".into()
    } else if dry_run {
        changes.iter().map(|change| format!("would {change}")).collect::<Vec<_>>().join("\n")
    } else {
        super::announce("This will, one machine at a time:", &changes, &consent)?;
        // The master restarts, and dialling it again should ask for no password.
        let shared = targets
            .first()
            .map(|it| &it.machine.shell)
            .filter(|it| it.destination() == config.master.ssh.as_ref());
        let login = shared.map_or(config.login.clone(), |shell| shell.login());
        let master = config.master.address.as_ref().context("there is no master")?;
        upgrade(&Client::new(OperatorConfig { login, ..config.clone() }), &due, master).await?;
        format!("Upgraded {}.", Vec::from_iter(due.iter().map(|it| it.name())).join(", "))
    };
    let object = |it: &Target| {
        let from = &it.machine.facts;
        json!({ "name": it.name(), "from_version": from.version, "from_build": output::or_null(&from.build), "build": it.build.id, "changes": it.work == Some(Work::Switch) })
    };
    format.print(targets.iter().map(object).collect::<Value>(), said)?;
    ensure!(down.is_empty(), "the master can't reach {down}; upgrade again when every node is back");
    Ok(())
}
