//! Choosing a service's node: its pin, else the master node for `core`, else where it or its data is,
//! else the fit node with the fewest services, ties by name.

use std::fmt;

use mcp_proto::{
    names::{NodeName, ServiceName},
    node::NodeRole,
    spec::{PortMapping, RuntimeKind, ServiceSpec, Tier},
    text::suggest,
};
use tonic::Status;

use crate::fleet::{Fleet, Link, NodeState};

/// Why a node can't take a service.
#[derive(Debug, PartialEq)]
pub enum Unfit {
    Edge,
    Unreachable(String),
    Runtime(RuntimeKind, String),
    PortTaken { port: PortMapping, by: ServiceName },
}

impl fmt::Display for Unfit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Edge => f.write_str("is an edge"),
            Self::Unreachable(why) => write!(f, "is unreachable ({why})"),
            Self::Runtime(_, why) if why.starts_with("does not") => f.write_str(why),
            Self::Runtime(kind, why) => write!(f, "can't run a {kind} ({why})"),
            Self::PortTaken { port, by } => {
                write!(f, "has port {} in use by {by} (change `ports`)", port.host)
            }
        }
    }
}

pub fn reachable(node: &NodeState) -> Result<(), Unfit> {
    match &node.link {
        Link::Up => Ok(()),
        Link::Down { why, .. } => Err(Unfit::Unreachable(why.clone())),
        Link::Untried => Err(Unfit::Unreachable("it has not answered yet".into())),
    }
}

impl Fleet {
    /// What is on the node and what is on its way there, by the master's records and not the node's word.
    pub fn specs_on<'a>(&'a self, node: &'a NodeState) -> impl Iterator<Item = &'a ServiceSpec> {
        let name = &node.record.name;
        let placed = node.placed.iter().filter_map(move |service| self.placement(service, name));
        let arriving = self.operations.values().filter(move |record| record.node == *name);
        let arriving = arriving.filter_map(|record| Some(&record.trial.as_ref()?.assignment));
        placed.chain(arriving).filter_map(|assignment| assignment.spec.as_deref())
    }

    pub fn fits(&self, node: &NodeState, spec: &ServiceSpec) -> Result<(), Unfit> {
        reachable(node)?;
        for kind in spec.runtimes() {
            match node.runtimes.get(&kind).map(String::as_str) {
                Some("") => {}
                why => return Err(Unfit::Runtime(kind, why.unwrap_or("it has not said that it can").into())),
            }
        }
        let ports = |spec: &ServiceSpec| {
            spec.components.iter().flat_map(|part| part.ports.clone()).collect::<Vec<_>>()
        };
        let wanted = ports(spec);
        for other in self.specs_on(node).filter(|other| !wanted.is_empty() && other.name != spec.name) {
            if let Some(port) =
                ports(other).into_iter().find(|port| wanted.iter().any(|it| it.clashes_with(port)))
            {
                return Err(Unfit::PortTaken { port, by: other.name.clone() });
            }
        }
        Ok(())
    }

    /// The node that the service must be on, if there is one, and why.
    fn required_node(&self, spec: &ServiceSpec) -> Result<Option<(NodeName, &'static str)>, Status> {
        if let Some(pinned) = &spec.node {
            return Ok(Some((pinned.clone(), "it is pinned to")));
        }
        if spec.tier == Tier::Core {
            let master =
                self.nodes.values().find(|node| node.record.role == NodeRole::Master).ok_or_else(|| {
                    Status::failed_precondition(
                        "tier \"core\" needs a node with the role master, and none has registered",
                    )
                })?;
            return Ok(Some((master.record.name.clone(), "core services run on")));
        }
        let data = self.services.get(&spec.name).and_then(|record| record.data_node.clone());
        Ok(self
            .node_of(&spec.name)
            .map(|node| (node.clone(), "it runs on"))
            .or(data.map(|node| (node, "its data is on"))))
    }

    pub fn place(&self, spec: &ServiceSpec) -> Result<NodeName, Status> {
        let service = &spec.name;
        if let Some((name, reason)) = self.required_node(spec)? {
            let node = self.nodes.get(&name).ok_or_else(|| {
                let hint =
                    suggest(name.as_str(), self.nodes.keys().map(NodeName::as_str), "see `mcp node list`");
                Status::not_found(format!(
                    "cannot deploy {service}: {reason} {name}, which is not a node; {hint}"
                ))
            })?;
            return match self.fits(node, spec) {
                Ok(()) => Ok(name),
                Err(unfit) => Err(Status::failed_precondition(format!(
                    "cannot deploy {service}: {reason} {name}, which {unfit}"
                ))),
            };
        }

        let (mut fit, mut refusals) = (Vec::new(), Vec::new());
        for (name, node) in &self.nodes {
            match if node.record.role == NodeRole::Edge { Err(Unfit::Edge) } else { self.fits(node, spec) } {
                Ok(()) => {
                    let services: std::collections::BTreeSet<_> =
                        self.specs_on(node).map(|it| &it.name).collect();
                    fit.push((services.len(), name));
                }
                Err(unfit) => refusals.push(format!("{name} {unfit}")),
            }
        }
        fit.into_iter().min().map(|(_, name)| name.clone()).ok_or_else(|| {
            let why =
                if refusals.is_empty() { "no agent has registered".into() } else { refusals.join("; ") };
            Status::failed_precondition(format!("no node can take {service}: {why}"))
        })
    }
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
        assert_eq!(fleet.place(&core).unwrap().as_str(), "master");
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
            fleet
                .place(&spec("a", ""))
                .unwrap_err()
                .message()
                .contains("it runs on elm, which is unreachable")
        );
    }

    #[test]
    fn an_unhealthy_node_is_passed_over_however_empty() {
        let mut fleet = fleet(&["ash", "elm"]);
        fleet.lose("ash");
        assert_eq!([fleet.deploy(spec("a", "")), fleet.deploy(spec("b", ""))], ["elm", "elm"]);
        fleet.lose("elm");
        let refusal = fleet.place(&spec("c", "")).unwrap_err();
        assert!(refusal.message().contains("ash is unreachable (cut off); elm is unreachable"), "{refusal}");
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
        let chosen = ["a", "b", "c", "d"].map(|name| fleet.begin_deploy(spec(name, "")).node.to_string());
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
        assert_eq!((begun.node.as_str(), begun.trial.unwrap().assignment.generation), ("elm", 8));
    }

    #[test]
    fn a_node_whose_port_is_taken_is_passed_over() {
        let mut fleet = fleet(&["ash", "elm"]);
        let web = |name| spec(name, "ports = ['80:80']");
        assert_eq!(
            [fleet.deploy(web("a")), fleet.deploy(spec("b", "")), fleet.deploy(web("c"))],
            ["ash", "elm", "elm"]
        );
        assert!(fleet.place(&web("d")).unwrap_err().message().contains("ash has port 80 in use by a"));
    }
}
