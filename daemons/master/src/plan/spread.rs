//! Keeping a service with `replicas = "all"` on exactly the nodes that qualify.

use jiff::Timestamp;
use mcp_proto::{
    Refusal,
    assignment::{Assignment, TrialMode},
    names::{NodeName, ServiceName, Target},
    spec::Replicas,
    v1::OperationKind,
};

use super::{
    Choice, Intent, generations,
    placement::{has_labels, qualifies},
    reachable,
};
use crate::model::{fleet::Fleet, records::ServiceRecord, rollout::NodeTask};

pub fn is_spread(record: &ServiceRecord) -> bool {
    record.spec.replicas == Replicas::All
}

/// A copy that is as the master ordered it, to make another from.
fn model(record: &ServiceRecord) -> Option<&Assignment> {
    let is_plain = |it: &&Assignment| it.direct.is_none() && it.spec.as_ref() == Some(&record.spec);
    record.deployed().map(|(_, it)| it).filter(is_plain).max_by_key(|it| it.generation)
}

/// Each service with a node that should gain or lose a copy of it. The last copy is never taken away.
pub fn uneven(fleet: &Fleet) -> Vec<(ServiceName, NodeName)> {
    let mut found = Vec::new();
    for record in fleet.services.values().filter(|it| is_spread(it)) {
        for (name, node) in &fleet.nodes {
            let is_due = match fleet.placement(&record.name, name) {
                Some(placed) => {
                    placed.spec.is_some()
                        && has_labels(node, &record.spec).is_err()
                        && record.deployed().count() > 1
                }
                None => {
                    model(record).is_some()
                        && !node.runs(&record.name)
                        && qualifies(fleet, node, &record.spec).is_ok()
                }
            };
            found.extend(is_due.then(|| (record.name.clone(), name.clone())));
        }
    }
    found
}

pub fn intend_removal(fleet: &Fleet, name: &NodeName, target: &Target) -> Result<Intent, Refusal> {
    let (service, record) = (&target.service, fleet.service(&target.service)?);
    let answers =
        |other: &NodeName| other != name && fleet.nodes.get(other).is_some_and(|it| reachable(it).is_ok());
    if !record.deployed().any(|(other, _)| answers(other)) {
        return Err(Refusal::unmet(format!(
            "{name} has the only copy of {service} that answers; undeploy it, or add a node first"
        )));
    }
    let mut intent =
        Intent::new(OperationKind::Spread, target.clone(), vec![Choice::remove(name, "gives it up")]);
    intent.warnings.extend(record.spec.has_volumes().then(|| format!("its data on {name} stays there")));
    Ok(intent)
}

/// Gives the node a copy, or takes away the one that it has.
pub fn intend(fleet: &Fleet, name: &NodeName, target: &Target, now: Timestamp) -> Result<Intent, Refusal> {
    let (service, record) = (&target.service, fleet.service(&target.service)?);
    let even = || Refusal::unmet(format!("{name} has what it should of {service}"));
    if !uneven(fleet).contains(&(service.clone(), name.clone())) {
        return Err(even());
    }
    if fleet.is_deployed_on(service, name) {
        return intend_removal(fleet, name, target);
    }
    fleet.check_secrets(&record.spec)?;
    let (generation, replaces) =
        (generations::next(fleet, service, now), generations::known(fleet, service, name));
    let model = model(record).ok_or_else(even)?.clone();
    let copy = Assignment {
        generation,
        replaces,
        replica: generation,
        placed_at: generation,
        is_taken_over: false,
        ..model
    };
    let mut intent = Intent::new(OperationKind::Spread, target.clone(), vec![Choice::run(name, "qualifies")]);
    intent.rollout.tasks.push(NodeTask::new(name.clone(), Some(copy.tried(TrialMode::Exact))));
    Ok(intent)
}
