//! What must hold of any fleet, whatever is asked of it and however its nodes answer.

use std::{collections::BTreeSet, sync::Arc};

use mcp_proto::{assignment::Change, size::Size, spec::ServiceSpec, v1::NodeResources};
use proptest::{prelude::*, test_runner::RngSeed};

use super::{Facts, Preview, Relocation, Request, placement::reservation};
use crate::{
    model::{fleet::Fleet, operation::OperationRecord, rollout::TaskState},
    testing::{NOW, Rig, fleet, spec},
};

const NODES: [&str; 5] = ["ash", "edge", "elm", "master", "oak"];
/// Each node's memory, in the units that services ask for.
const SIZES: [u64; 5] = [4, 8, 6, 3, 8];
const UNIT: u64 = 64 << 20;

#[derive(Debug, Clone)]
enum Happening {
    Deploy(Box<ServiceSpec>),
    Undeploy(String),
    Migrate(String),
    /// The oldest operation under way ends, its tasks so.
    End(Vec<TaskState>),
    Lose(&'static str),
    Return(&'static str),
}

fn happening() -> impl Strategy<Value = Happening> {
    let (service, node) = (|| "[a-e]", || prop::sample::select(&NODES[..]));
    let deploy = (service(), 1..4u32, 0..5u64, 0..4u32, any::<bool>()).prop_map(
        |(name, replicas, memory, cpu, failover)| {
            let mut spec = ServiceSpec {
                replicas: mcp_proto::spec::Replicas::Count(replicas),
                failover,
                ..spec(&name, "")
            };
            spec.components[0].memory = Some(Size(memory * UNIT)).filter(|_| memory > 0);
            spec.components[0].millicores = Some(cpu * 500).filter(|_| cpu > 0);
            Happening::Deploy(spec.into())
        },
    );
    let state = prop::sample::select(
        &[TaskState::Done, TaskState::Done, TaskState::Done, TaskState::Failed, TaskState::Unconfirmed][..],
    );
    prop_oneof![
        6 => deploy,
        1 => service().prop_map(Happening::Undeploy),
        1 => service().prop_map(Happening::Migrate),
        6 => prop::collection::vec(state, 0..3).prop_map(Happening::End),
        1 => node().prop_map(Happening::Lose),
        2 => node().prop_map(Happening::Return),
    ]
}

fn deploy(spec: &ServiceSpec) -> Change {
    Change::Deploy { spec: Arc::new(spec.clone()), pull: false }
}

fn check_capacity(fleet: &Fleet) {
    for (node, size) in fleet.nodes.values().zip(SIZES) {
        let placed = node
            .placed
            .iter()
            .filter_map(|service| fleet.placement(service, &node.record.name)?.spec.as_deref());
        let [memory, cpu] = placed.map(reservation).fold([0, 0], |sum, it| [sum[0] + it[0], sum[1] + it[1]]);
        assert!(memory <= size * UNIT && cpu <= 2000, "{} is over capacity", node.record.name);
        assert!(node.record.name.as_str() != "edge" || node.placed.is_empty());
    }
}

/// Ends the operation, and checks what a success or a failure promises.
fn end(fleet: &mut Rig, begun: &OperationRecord, tasks: &[TaskState]) {
    let rollout = begun.rollout().unwrap();
    let copies = |fleet: &Fleet| {
        let deployed =
            fleet.services.get(begun.operation.service.as_str()).into_iter().flat_map(|it| it.deployed());
        Vec::from_iter(deployed.map(|(node, it)| (node.clone(), it.spec.clone())))
    };
    let before = copies(fleet);
    let has_failed = tasks
        .iter()
        .zip(&rollout.tasks)
        .any(|(ending, task)| *ending != TaskState::Done && task.state == TaskState::Pending);
    fleet.end(begun, tasks);
    let Some(spec) = rollout.trials().next().and_then(|(_, trial)| trial.assignment.spec.clone()) else {
        return;
    };
    if has_failed {
        return assert_eq!(copies(fleet), before, "a failure leaves every copy as it was");
    }
    assert_eq!(copies(fleet).len().to_string(), spec.replicas.to_string());
    assert!(copies(fleet).iter().all(|(_, it)| it.as_ref() == Some(&spec)));
    if copies(fleet).iter().all(|(node, _)| super::reachable(&fleet.nodes[node]).is_ok()) {
        let again = fleet.intent(deploy(&spec), spec.name.as_str()).unwrap();
        assert!(Preview::of(fleet, &again, &Facts::default()).complete(&[]).empty, "a second plan is empty");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_node_is_over_capacity_or_has_two_replicas_and_a_second_plan_is_empty(story in prop::collection::vec(happening(), 1..60)) {
        let mut fleet = fleet(&NODES);
        for (node, size) in fleet.nodes.values_mut().zip(SIZES) {
            let memory_total_bytes = (size * UNIT).cast_signed();
            node.resources = Some(NodeResources { memory_total_bytes, cpu_total_millicores: 2000, ..Default::default() });
        }
        let mut under_way = Vec::new();
        for happening in story {
            let intent = match happening {
                Happening::Deploy(spec) => fleet.intent(deploy(&spec), spec.name.as_str()).ok(),
                Happening::Undeploy(service) => fleet.intent(Change::Undeploy, &service).ok(),
                Happening::Migrate(service) => {
                    super::intend(&fleet, &Request::Migrate(Relocation::default()), &service.parse().unwrap(), NOW).ok()
                }
                Happening::End(tasks) if !under_way.is_empty() => {
                    end(&mut fleet, &under_way.remove(0), &tasks);
                    None
                }
                Happening::End(_) => None,
                Happening::Lose(node) => {
                    fleet.lose(node);
                    None
                }
                Happening::Return(node) => {
                    fleet.join(node);
                    None
                }
            };
            if let Some(intent) = intent {
                let nodes = Vec::from_iter(intent.rollout.tasks.iter().map(|task| &task.node).chain(&intent.rollout.dropped));
                prop_assert_eq!(BTreeSet::from_iter(&nodes).len(), nodes.len());
                under_way.push(fleet.launch(intent));
            }
            check_capacity(&fleet);
        }
    }
}
