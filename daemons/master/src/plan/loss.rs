//! What would follow if a node's machine were lost, by the same decisions that would then be made.

use std::collections::BTreeSet;

use jiff::Timestamp;
use mcp_proto::{
    Refusal,
    duration::Period,
    names::{NodeName, ServiceName, or_empty},
    node::NodeStatus,
    v1::{Fate, LossPlan, ServiceLoss, StoreKind},
};

use super::{moves, peers, spread};
use crate::model::{fleet::Fleet, node::Link, records::Write, view};

/// Where the copy would be replaced. The next service then finds that node so much fuller.
fn fail_over(
    after: &mut Fleet,
    service: &ServiceName,
    lost: &NodeName,
    now: Timestamp,
) -> Result<NodeName, Refusal> {
    let intent = moves::intend_failover(after, lost, &service.clone().into(), now)?;
    let mut record = after.service(service)?.clone();
    record.placements.remove(lost);
    let (to, trial) = intent.rollout.trials().next().ok_or_else(|| Refusal::unmet("no node can take it"))?;
    record.placements.insert(to.clone(), trial.assignment.clone());
    after.apply(Write::Service(record));
    Ok(to.clone())
}

fn of_masters(fleet: &Fleet, lost: &NodeName) -> LossPlan {
    let list = fleet.master_list();
    let left = list
        .masters
        .iter()
        .filter(|it| it.node != lost.as_str() && it.status == NodeStatus::Healthy.as_str());
    let (masters, masters_left) = (list.masters.len() as u32, left.count() as u32);
    let voters = list.masters.iter().filter(|it| it.votes).count();
    let needed = if list.store() == StoreKind::OwnEtcd { voters as u32 / 2 + 1 } else { 1 };
    let master = or_empty(fleet.master_on(lost));
    LossPlan { master, masters, masters_left, keeps_quorum: masters_left >= needed, ..LossPlan::default() }
}

pub fn foresee(
    fleet: &Fleet,
    lost: &NodeName,
    failover: Period,
    now: Timestamp,
) -> Result<LossPlan, Refusal> {
    let (node, mut plan, mut after) = (fleet.node(lost)?, of_masters(fleet, lost), fleet.clone());
    after.set_link(lost, Link::Down { why: "lost".into(), last_heard: None });
    let is_up = |name: &&NodeName| after.nodes.get(*name).is_some_and(|it| it.link == Link::Up);

    let (mut dark, mut impaired) = (BTreeSet::new(), BTreeSet::new());
    for content in fleet.publications.values().map(|it| &it.content) {
        for (name, _) in content.public_names().filter(|(_, edge)| *edge == lost) {
            let has_other = content.edges_of(name).iter().any(|edge| is_up(&edge));
            if has_other { &mut impaired } else { &mut dark }.insert(name.to_string());
        }
    }
    for record in node.placed.iter().filter_map(|service| fleet.services.get(service)) {
        let Some(spec) = record.placements.get(lost).and_then(|it| it.spec.as_ref()) else { continue };
        let (service, backup) = (&record.name, fleet.backups.get(&record.name));
        let serving = record
            .deployed()
            .map(|(name, _)| name)
            .filter(|name| after.nodes.get(*name).is_some_and(|it| it.link == Link::Up && it.runs(service)));
        let other_nodes = Vec::from_iter(serving.map(ToString::to_string));
        let replaced = match () {
            () if spread::is_spread(record) => Err("it is on every node that qualifies".into()),
            () if !spec.failover => Err("it does not have `failover = true`".into()),
            () if !plan.keeps_quorum => Err("no master would lead".into()),
            () => fail_over(&mut after, service, lost, now).map_err(|refusal| refusal.message),
        };
        let fate = match () {
            () if !other_nodes.is_empty() => Fate::Survives,
            () if replaced.is_ok() => Fate::FailsOver,
            () => Fate::Dark,
        };
        let snapshot = fleet.snapshots.get(service);
        let is_elsewhere = backup.is_some_and(|it| it.is_off_machine) || fleet.has_snapshots_beside(lost);
        plan.services.push(ServiceLoss {
            service: service.to_string(),
            fate: fate.into(),
            to: or_empty(replaced.as_ref().ok()),
            why: replaced.err().unwrap_or_default(),
            other_nodes,
            keeps_data: spec.keeps_data() && !spec.failover,
            snapshot_at: or_empty(snapshot.copied().map(view::time)),
            snapshot_lost: snapshot.is_some() && !is_elsewhere,
        });
    }
    let cut = peers::only_through(fleet, lost)
        .map(|(one, other)| [one.as_str().min(other), one.as_str().max(other)].join(" and "));
    Ok(LossPlan {
        node: lost.to_string(),
        dark_names: dark.into_iter().collect(),
        impaired_names: impaired.into_iter().collect(),
        failover_seconds: failover.0.as_secs().try_into().unwrap_or(u32::MAX),
        cut_links: BTreeSet::from_iter(cut).into_iter().collect(),
        ..plan
    })
}

#[cfg(test)]
mod tests {
    use mcp_proto::{internal::Presence, spec::ServiceSpec};

    use super::*;
    use crate::{
        model::masters::MasterRecord,
        testing::{NOW, Rig, fleet, pinned, spec},
    };

    fn lose(rig: &Rig, node: &str) -> LossPlan {
        foresee(rig, &node.parse().unwrap(), Period::seconds(180), NOW).unwrap()
    }

    fn fates(plan: &LossPlan) -> Vec<String> {
        let fate = |it: &ServiceLoss| {
            format!("{} {:?} {}{} {}", it.service, it.fate(), it.to, it.why, it.snapshot_lost)
        };
        plan.services.iter().map(fate).collect()
    }

    #[test]
    fn services_fail_over_to_different_nodes_and_only_while_a_master_leads() {
        let mut rig = fleet(&["master-oak"]);
        for name in ["a", "b"] {
            rig.deploy(ServiceSpec { failover: true, ..spec(name, "") });
        }
        rig.deploy(pinned(spec("db", "volumes = ['db:/db']"), "master-oak"));
        rig.snapshots.insert("db".parse().unwrap(), NOW);
        ["elm", "birch"].into_iter().for_each(|name| rig.join(name));
        let no_failover = "db Dark it does not have `failover = true`";
        assert_eq!(
            fates(&lose(&rig, "master-oak")),
            [
                "a Dark no master would lead false",
                "b Dark no master would lead false",
                &format!("{no_failover} true")
            ]
        );
        assert!(lose(&rig, "elm").keeps_quorum);

        for (port, name) in ["master-oak", "elm", "birch"].into_iter().enumerate() {
            let (name, address): (NodeName, _) = (name.parse().unwrap(), format!("10.0.0.{port}:9555"));
            let presence =
                Presence { name: name.to_string(), address: address.clone(), ..Presence::default() };
            rig.masters.voters.insert(name.clone());
            rig.masters.present.insert(name.clone(), (presence.clone(), 0));
            (rig.masters.own, rig.masters.store) = (presence, StoreKind::OwnEtcd);
            rig.commit(vec![Write::Master(MasterRecord {
                name,
                address: address.parse().unwrap(),
                peer_url: String::new(),
            })]);
        }
        let plan = lose(&rig, "master-oak");
        assert_eq!(
            fates(&plan),
            ["a FailsOver birch false", "b FailsOver elm false", &format!("{no_failover} false")]
        );
        assert_eq!((plan.masters, plan.masters_left, plan.keeps_quorum), (3, 2, true));
        rig.masters.present.remove("elm");
        assert!(!lose(&rig, "master-oak").keeps_quorum);
    }
}
