//! Choosing a service's nodes: its pin, else the master node for `core`, else where it or its data is,
//! else the fit node with the fewest services. Ties go by free memory, free disk and name. A degraded node comes last.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use mcp_proto::{
    Refusal,
    names::NodeName,
    node::NodeRole,
    size::Size,
    spec::{Replicas, RuntimeKind, ServiceSpec, Tier},
    text::suggest,
    v1::{NodeAction, NodeCheck, NodeProblem},
};

use super::ports::{self, PortClash};
use crate::model::{fleet::Fleet, node::NodeState};

/// Why a node can't take a service.
#[derive(Debug, PartialEq)]
pub enum Unfit {
    Edge,
    Draining,
    ShortOfMemory { needed: Size, free: Size },
    ShortOfCpu { needed: u64, free: u64 },
    Unreachable(String),
    Runtime(RuntimeKind, String),
    Degraded(NodeProblem),
    PortTaken(PortClash),
    NotAllowed(String),
    Unlabelled { key: String, wanted: String, has: Option<String> },
    Architecture { has: String, image: String },
}

impl fmt::Display for Unfit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Edge => f.write_str("is an edge"),
            Self::Draining => f.write_str("is draining (see `mcp node resume`)"),
            Self::ShortOfMemory { needed, free } => {
                write!(f, "has {}MiB of memory unreserved, and it needs {needed}", free.0 >> 20)
            }
            Self::ShortOfCpu { needed, free } => write!(
                f,
                "has {} cpus unreserved, and it needs {}",
                *free as f64 / 1000.0,
                *needed as f64 / 1000.0
            ),
            Self::Unreachable(why) | Self::NotAllowed(why) => f.write_str(why),
            Self::Runtime(kind, why) => write!(f, "can't run a {kind} ({why})"),
            Self::Degraded(problem) => write!(f, "is degraded ({problem})"),
            Self::PortTaken(clash) => clash.fmt(f),
            Self::Unlabelled { key, wanted, has: Some(has) } => {
                write!(f, "has {key}={has}, and it requires {wanted}")
            }
            Self::Unlabelled { key, wanted, has: None } => {
                write!(f, "lacks the label {key}={wanted} (see `mcp node label`)")
            }
            Self::Architecture { has, image } => write!(f, "is {has}, and {image} has no build for that"),
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Choice {
    pub node: NodeName,
    pub action: NodeAction,
    /// It follows the node's name.
    pub reason: String,
}

impl Choice {
    fn new(node: &NodeName, action: NodeAction, reason: impl ToString) -> Self {
        Self { node: node.clone(), action, reason: reason.to_string() }
    }

    pub fn run(node: &NodeName, reason: impl ToString) -> Self {
        Self::new(node, NodeAction::Run, reason)
    }

    pub fn remove(node: &NodeName, reason: &str) -> Self {
        Self::new(node, NodeAction::Remove, reason)
    }
}

/// The bytes of memory and the millicores that it reserves.
pub fn reservation(spec: &ServiceSpec) -> [u64; 2] {
    spec.components.iter().fold([0, 0], |[bytes, millicores], it| {
        [
            bytes.saturating_add(it.memory.map_or(0, |size| size.0)),
            millicores + u64::from(it.millicores.unwrap_or(0)),
        ]
    })
}

pub fn reachable(node: &NodeState) -> Result<(), Unfit> {
    node.why_unreachable().map_or(Ok(()), |why| Err(Unfit::Unreachable(why)))
}

pub fn has_labels(node: &NodeState, spec: &ServiceSpec) -> Result<(), Unfit> {
    let lacking = spec.require.iter().find(|(key, wanted)| node.record.label(key) != Some(wanted));
    lacking.map_or(Ok(()), |(key, wanted)| {
        Err(Unfit::Unlabelled {
            key: key.clone(),
            wanted: wanted.clone(),
            has: node.record.label(key).cloned(),
        })
    })
}

pub fn fits(fleet: &Fleet, node: &NodeState, spec: &ServiceSpec) -> Result<(), Unfit> {
    reachable(node)?;
    has_labels(node, spec)?;
    let mut images = spec
        .components
        .iter()
        .filter_map(|it| Some((it.image.as_ref()?.to_string(), node.record.arch.clone())));
    if let Some((image, has)) = images.find(|pair| fleet.misfits.contains(pair)) {
        return Err(Unfit::Architecture { has, image });
    }
    let is_here = node.runs(&spec.name)
        || fleet.placement(&spec.name, &node.record.name).is_some_and(|it| it.spec.is_some());
    if node.record.is_draining && !is_here {
        return Err(Unfit::Draining);
    }
    if let Some(problem) = node.ailment(NodeCheck::DataRoot).filter(|_| !is_here) {
        return Err(Unfit::Degraded(problem.clone()));
    }
    has_room(fleet, node, spec)?;
    for kind in spec.runtimes() {
        if let Some(problem) = node.ailment(NodeCheck::Engine).filter(|_| kind == RuntimeKind::Container) {
            return Err(Unfit::Runtime(kind, problem.to_string()));
        }
        match node.runtimes.get(&kind).map(String::as_str) {
            Some("") => {}
            why => return Err(Unfit::Runtime(kind, why.unwrap_or("it has not said that it can").into())),
        }
    }
    if let Some(why) = spec.components.iter().find_map(|it| node.privileges.as_ref()?.refusal(it)) {
        return Err(Unfit::NotAllowed(why));
    }
    ports::clash(fleet, node, spec).map_or(Ok(()), |clash| Err(Unfit::PortTaken(clash)))
}

/// Whether it reserves more than the node has left.
pub(super) fn has_room(fleet: &Fleet, node: &NodeState, spec: &ServiceSpec) -> Result<(), Unfit> {
    let needed = reservation(spec);
    let had = fleet
        .placement(&spec.name, &node.record.name)
        .and_then(|it| it.spec.as_deref())
        .map_or([0, 0], reservation);
    if needed[0] <= had[0] && needed[1] <= had[1] {
        return Ok(());
    }
    // A service that is being changed may end up as either version.
    let mut reserved = BTreeMap::<_, [u64; 2]>::new();
    for other in fleet.specs_on(node).filter(|other| other.name != spec.name) {
        let (most, this) = (reserved.entry(&other.name).or_default(), reservation(other));
        *most = [most[0].max(this[0]), most[1].max(this[1])];
    }
    let resources = node.resources.unwrap_or_default();
    let total = [resources.memory_total_bytes, resources.cpu_total_millicores].map(i64::unsigned_abs);
    let free =
        [0, 1].map(|kind| reserved.values().fold(total[kind], |free, it| free.saturating_sub(it[kind])));
    if needed[0] > free[0] {
        return Err(Unfit::ShortOfMemory { needed: Size(needed[0]), free: Size(free[0]) });
    }
    if needed[1] > free[1] {
        return Err(Unfit::ShortOfCpu { needed: needed[1], free: free[1] });
    }
    Ok(())
}

/// The nodes that the service is tied to, with how a refusal and a plan put that.
fn ties<'a>(fleet: &'a Fleet, spec: &ServiceSpec) -> Result<(Vec<&'a NodeName>, [&'static str; 2]), Refusal> {
    let service = &spec.name;
    if let Some(pinned) = &spec.node {
        let (name, _) = fleet.nodes.get_key_value(pinned).ok_or_else(|| {
            let hint =
                suggest(pinned.as_str(), fleet.nodes.keys().map(NodeName::as_str), "see `mcp node list`");
            Refusal::not_found(format!(
                "cannot deploy {service}: it is pinned to {pinned}, which is not a node; {hint}"
            ))
        })?;
        return Ok((vec![name], ["it is pinned to", "is the node that it is pinned to"]));
    }
    if spec.tier == Tier::Core {
        let master =
            fleet.nodes.values().find(|node| node.record.role == NodeRole::Master).ok_or_else(|| {
                Refusal::unmet("tier \"core\" needs a node with the role master, and none has registered")
            })?;
        return Ok((
            vec![&master.record.name],
            ["core services run on", "is the master node, where core services run"],
        ));
    }
    let has_it = |(name, node): &(&NodeName, &NodeState)| {
        fleet.placement(service, name).map_or_else(|| node.runs(service), |it| it.spec.is_some())
    };
    let running = Vec::from_iter(fleet.nodes.iter().filter(has_it).map(|(name, _)| name));
    Ok(match fleet.services.get(service).filter(|_| running.is_empty() && !spec.failover) {
        Some(record) => (record.data_nodes.iter().collect(), ["its data is on", "has its data"]),
        None => (running, ["it runs on", "runs it already"]),
    })
}

/// Whether the node is one that a service may be placed on unasked, and can take this one.
pub(super) fn qualifies(fleet: &Fleet, node: &NodeState, spec: &ServiceSpec) -> Result<(), Unfit> {
    if node.record.role == NodeRole::Edge { Err(Unfit::Edge) } else { fits(fleet, node, spec) }
}

/// The position of the one with the most free memory, and then disk. Figures within a tenth of the best count as
/// equal, since they drift between a plan and its deploy.
fn roomiest(fleet: &Fleet, tied: &[(bool, usize, &NodeName)]) -> usize {
    let free = |index: &usize| {
        let resources = fleet.nodes.get(tied[*index].2).and_then(|node| node.resources).unwrap_or_default();
        [resources.memory_free_bytes, resources.disk_free_bytes]
    };
    let mut best = Vec::from_iter(0..tied.len());
    for kind in [0, 1] {
        let most = best.iter().map(|index| free(index)[kind]).max().unwrap_or_default();
        best.retain(|index| free(index)[kind] >= most - most / 10);
    }
    best.first().copied().unwrap_or_default()
}

/// The best `count` of the nodes that `may_take` it, and why each of the others was passed over.
pub(super) fn pick(
    fleet: &Fleet,
    spec: &ServiceSpec,
    count: usize,
    may_take: impl Fn(&NodeName) -> bool,
) -> Result<(Vec<Choice>, Vec<Choice>), Refusal> {
    let (mut fit, mut refused) = (Vec::new(), Vec::new());
    for (name, node) in fleet.nodes.iter().filter(|(name, _)| may_take(name)) {
        match qualifies(fleet, node, spec) {
            Ok(()) => {
                let services = BTreeSet::from_iter(fleet.specs_on(node).map(|it| &it.name)).len();
                fit.push((!node.ailments().is_empty(), services, name));
            }
            Err(unfit) => refused.push(Choice::new(name, NodeAction::None, unfit)),
        }
    }
    if fit.len() < count {
        let taken = fleet
            .nodes
            .keys()
            .filter(|name| !may_take(name))
            .map(|name| format!("{name} has a copy already"));
        let reasons = refused
            .iter()
            .map(|it| format!("{} {}", it.node, it.reason))
            .chain(taken)
            .chain(fit.iter().map(|(.., name)| format!("{name} can take one")));
        let why = if fleet.nodes.is_empty() {
            "no agent has registered".into()
        } else {
            Vec::from_iter(reasons).join("; ")
        };
        return Err(Refusal::unmet(match spec.replicas {
            Replicas::ONE | Replicas::All => format!("no node can take {}: {why}", spec.name),
            replicas => format!("too few nodes can take the {replicas} replicas of {}: {why}", spec.name),
        }));
    }
    fit.sort();
    for place in 0..count {
        let (is_degraded, services, _) = fit[place];
        let tied = fit[place..].partition_point(|it| (it.0, it.1) == (is_degraded, services));
        let best = place + roomiest(fleet, &fit[place..place + tied]);
        fit[place..=best].rotate_right(1);
    }
    let passed_over = fit.split_off(count).into_iter().map(|(is_degraded, services, name)| {
        let reason = if count == 0 {
            "is not needed".into()
        } else if is_degraded {
            "is degraded (see `mcp node list`)".into()
        } else {
            format!("has no fewer services ({services})")
        };
        Choice::new(name, NodeAction::None, reason)
    });
    let chosen = fit.into_iter().map(|(_, services, name)| match spec.replicas {
        Replicas::All => Choice::run(name, "qualifies"),
        Replicas::Count(_) => Choice::run(name, format!("has room, and the fewest services ({services})")),
    });
    Ok((chosen.collect(), passed_over.chain(refused).collect()))
}

/// A verdict on every node. New copies come first, so that their failure disturbs none that serves.
pub fn place(fleet: &Fleet, spec: &ServiceSpec) -> Result<Vec<Choice>, Refusal> {
    let (service, (mut tied, [tie, reason])) = (&spec.name, ties(fleet, spec)?);
    // Unless it is pinned, it leaves a node that no longer has its labels.
    let unlabelled = |name: &NodeName| has_labels(fleet.nodes.get(name)?, spec).err();
    tied.retain(|name| spec.node.is_some() || spec.tier == Tier::Core || unlabelled(name).is_none());
    let replicas = match spec.replicas {
        Replicas::Count(count) => count as usize,
        Replicas::All => {
            let is_able = |name: &&NodeName| {
                fleet.nodes.get(*name).is_some_and(|it| qualifies(fleet, it, spec).is_ok())
            };
            tied.retain(|name| fleet.is_deployed_on(service, name) || is_able(name));
            (tied.len() + fleet.nodes.keys().filter(|name| !tied.contains(name)).filter(is_able).count())
                .max(1)
        }
    };
    let is_lost = |name: &NodeName| fleet.nodes.get(name).is_none_or(|node| reachable(node).is_err());
    let record = fleet.services.get(service).filter(|_| !spec.failover);
    let is_draining = |name: &NodeName| fleet.nodes.get(name).is_some_and(|it| it.record.is_draining);
    tied.sort_by_key(|name| (record.map(|it| it.seniority(name)), is_lost(name), is_draining(name)));
    tied.truncate(replicas);
    let answering = Vec::from_iter(tied.iter().copied().filter(|name| !is_lost(name)));
    if spec.failover && pick(fleet, spec, replicas - answering.len(), |name| !tied.contains(&name)).is_ok() {
        tied = answering;
    }

    let refuse = |name, why: &dyn fmt::Display| format!("cannot deploy {service}: {tie} {name}, which {why}");
    for name in &tied {
        let node = fleet.nodes.get(*name).ok_or_else(|| {
            Refusal::not_found(refuse(name, &"is no longer a node; set `node` to start it empty elsewhere"))
        })?;
        match fits(fleet, node, spec) {
            Err(Unfit::Unreachable(_)) if replicas > 1 => {}
            fit => fit.map_err(|unfit| Refusal::unmet(refuse(name, &unfit)))?,
        }
    }
    let (mut choices, others) = pick(fleet, spec, replicas - tied.len(), |name| !tied.contains(&name))?;
    choices.extend(tied.iter().map(|name| Choice::run(name, reason)));
    let (losing, others): (Vec<_>, Vec<_>) = others
        .into_iter()
        .partition(|it| fleet.placement(service, &it.node).is_some_and(|it| it.spec.is_some()));
    choices.extend(losing.iter().map(|it| {
        let usual = if is_lost(&it.node) { "is lost" } else { "is no longer needed" };
        Choice::remove(&it.node, &unlabelled(&it.node).map_or(usual.into(), |why| why.to_string()))
    }));
    choices.extend(others);
    Ok(choices)
}

#[cfg(test)]
mod tests {
    use mcp_proto::{assignment::Change, v1::ComponentState};

    use crate::testing::{fleet, spec};

    #[test]
    fn the_emptiest_worker_is_chosen_and_never_an_edge() {
        let mut fleet = fleet(&["edge", "elm", "master"]);
        let chosen: Vec<_> = ["a", "b", "c"].map(|name| fleet.deploy(spec(name, ""))).into();
        assert_eq!(chosen, ["elm", "master", "elm"]);
    }

    #[test]
    fn a_pin_overrides_the_tier() {
        let mut fleet = fleet(&["elm", "master"]);
        let mut core = spec("a", "");
        core.tier = mcp_proto::spec::Tier::Core;
        assert_eq!(super::place(&fleet, &core).unwrap()[0].node.as_str(), "master");
        core.node = Some("elm".parse().unwrap());
        assert_eq!(fleet.deploy(core), "elm");
    }

    #[test]
    fn a_redeploy_stays_on_its_node_though_another_is_emptier() {
        let mut fleet = fleet(&["elm"]);
        fleet.deploy(spec("a", ""));
        fleet.deploy(spec("b", ""));
        fleet.join("ash");
        assert_eq!(fleet.deploy(spec("a", "env = ['NEW=1']")), "elm");
        fleet.lose("elm");
        assert!(
            super::place(&fleet, &spec("a", ""))
                .unwrap_err()
                .message
                .contains("it runs on elm, which is unreachable")
        );
    }

    #[test]
    fn an_unhealthy_node_is_passed_over_however_empty() {
        let mut fleet = fleet(&["ash", "elm"]);
        fleet.lose("ash");
        assert_eq!([fleet.deploy(spec("a", "")), fleet.deploy(spec("b", ""))], ["elm", "elm"]);
        fleet.lose("elm");
        let refusal = super::place(&fleet, &spec("c", "")).unwrap_err();
        assert!(refusal.message.contains("ash is unreachable (cut off); elm is unreachable"), "{refusal}");
    }

    #[test]
    fn a_node_that_has_just_come_back_and_said_nothing_yet_does_not_look_empty() {
        let mut fleet = fleet(&["ash", "elm"]);
        assert_eq!(fleet.deploy(spec("a", "")), "ash");
        fleet.lose("ash");
        fleet.join("ash");
        assert!(fleet.nodes["ash"].reports.is_empty());
        assert_eq!(fleet.deploy(spec("b", "")), "elm");
    }

    #[test]
    fn deploys_under_way_count_towards_their_nodes() {
        let mut fleet = fleet(&["ash", "elm"]);
        let chosen = ["a", "b", "c", "d"].map(|name| fleet.begin_deploy(spec(name, "")).operation.node);
        assert_eq!(chosen, ["ash", "elm", "ash", "elm"]);
    }

    #[test]
    fn after_an_undeploy_a_service_returns_to_its_data() {
        let mut fleet = fleet(&["elm"]);
        fleet.deploy(spec("db", "volumes = ['data:/data']"));
        fleet.deploy(spec("other", ""));
        fleet.change("db", Change::Undeploy);
        fleet.join("ash");
        assert_eq!(fleet.deploy(spec("db", "volumes = ['data:/data']")), "elm");
    }

    #[test]
    fn a_service_that_the_master_has_forgotten_is_deployed_where_it_runs() {
        let mut fleet = fleet(&["ash", "elm"]);
        fleet.hear("elm", "wiki", 7, ComponentState::Running);
        let begun = fleet.begin_deploy(spec("wiki", ""));
        assert_eq!(
            (
                &*begun.operation.node,
                begun.rollout().unwrap().trials().next().unwrap().1.assignment.precedence(7)
            ),
            ("elm", mcp_proto::assignment::Precedence::Newer)
        );
    }

    #[test]
    fn a_node_whose_port_is_taken_is_passed_over() {
        let mut fleet = fleet(&["ash", "elm"]);
        let web = |name| spec(name, "ports = ['80:80']");
        assert_eq!(
            [fleet.deploy(web("a")), fleet.deploy(spec("b", "")), fleet.deploy(web("c"))],
            ["ash", "elm", "elm"]
        );
        assert!(super::place(&fleet, &web("d")).unwrap_err().message.contains("ash has port 80 in use by a"));
    }
}
