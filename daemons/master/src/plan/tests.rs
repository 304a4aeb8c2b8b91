use mcp_proto::{spec::Replicas, v1::NodeResources};

use super::*;
use crate::{
    model::rollout::TaskState,
    testing::{NOW, Rig, fleet, pinned, spec},
};

fn refusal(fleet: &Rig, change: Change, target: &str) -> String {
    fleet.intent(change, target).unwrap_err().message
}

fn deploy(spec: ServiceSpec) -> Change {
    Change::Deploy { spec: spec.into(), pull: false }
}

#[test]
fn only_a_changed_definition_is_a_new_revision() {
    let mut fleet = fleet(&["oak"]);
    let revisions = ["", "", "env = ['A=1']"].map(|keys| {
        fleet.deploy(spec("wiki", keys));
        fleet.services["wiki"].revision
    });
    assert_eq!(revisions, [1, 1, 2]);
}

#[test]
fn a_service_has_one_operation_at_a_time() {
    let mut fleet = fleet(&["oak"]);
    fleet.begin_deploy(spec("wiki", ""));
    assert!(refusal(&fleet, deploy(spec("wiki", "")), "wiki").contains("busy with a deploy by ada"));
}

#[test]
fn a_failed_first_deploy_leaves_no_service() {
    let mut fleet = fleet(&["oak"]);
    let begun = fleet.begin_deploy(spec("wiki", ""));
    let ended = fleet.end(&begun, &[TaskState::Failed]);
    assert_eq!((ended.outcome(), ended.error.as_str()), (Outcome::Failed, "no luck"));
    assert!(fleet.services.is_empty() && fleet.service_views().is_empty());
}

#[test]
fn an_unconfirmed_deploy_is_outranked_by_what_ran_before() {
    let mut fleet = fleet(&["oak"]);
    fleet.deploy(spec("wiki", ""));
    let begun = fleet.begin_deploy(spec("wiki", "env = ['A=1']"));
    assert_eq!(fleet.end(&begun, &[TaskState::Unconfirmed]).outcome(), Outcome::Failed);
    let restated = fleet.services["wiki"].placements.get("oak").unwrap();
    assert_eq!(restated.spec.as_deref(), Some(&spec("wiki", "")));
    let tried = &begun.rollout().unwrap().trials().next().unwrap().1.assignment;
    assert_eq!(restated.precedence(tried.generation), mcp_proto::assignment::Precedence::Newer);
}

#[test]
fn a_new_pin_moves_a_service_and_its_data() {
    let mut fleet = fleet(&["ash", "elm"]);
    fleet.deploy(pinned(spec("db", "volumes = ['d:/d']"), "ash"));
    let moved = deploy(pinned(spec("db", "volumes = ['d:/d']"), "elm"));
    assert_eq!(fleet.intent(moved, "db").unwrap().rollout.movement.unwrap().source.as_str(), "ash");

    fleet.deploy(pinned(spec("web", ""), "ash"));
    fleet.deploy(pinned(spec("web", ""), "elm"));
    let placements = &fleet.services["web"].placements;
    assert!(placements.get("ash").unwrap().spec.is_none() && placements.get("elm").unwrap().spec.is_some());
}

#[test]
fn a_failover_that_is_not_confirmed_leaves_one_copy_even_if_the_service_holds() {
    let mut fleet = fleet(&["ash", "elm"]);
    fleet.deploy(ServiceSpec {
        failover: true,
        on_failure: mcp_proto::spec::OnFailure::Hold,
        ..spec("wiki", "")
    });
    fleet.lose("ash");
    let intent = intend(&fleet, &Request::Failover("ash".parse().unwrap()), &"wiki".parse().unwrap(), NOW);
    let begun = fleet.launch(intent.unwrap());
    fleet.end(&begun, &[TaskState::Unconfirmed]);
    assert_eq!(Vec::from_iter(fleet.services["wiki"].deployed().map(|(node, _)| node.as_str())), ["ash"]);
}

#[test]
fn fewer_replicas_keep_the_copy_with_the_oldest_data() {
    let mut fleet = fleet(&["oak"]);
    let db = |count| ServiceSpec { replicas: Replicas::Count(count), ..spec("db", "volumes = ['d:/d']") };
    fleet.deploy(db(1));
    fleet.join("ash");
    fleet.deploy(db(2));
    assert_eq!(fleet.node_of(&"db".parse().unwrap()).unwrap().as_str(), "oak");
    assert_eq!(fleet.deploy(db(1)), "oak");
}

#[test]
fn with_its_node_down_a_stop_is_refused_and_an_undeploy_is_kept() {
    let mut fleet = fleet(&["oak"]);
    fleet.deploy(spec("wiki", ""));
    fleet.lose("oak");
    assert!(refusal(&fleet, Change::Stop, "wiki").contains("oak is unreachable"));
    let begun = fleet.start(Change::Undeploy, "wiki");
    fleet.end(&begun, &[TaskState::Unconfirmed]);
    assert!(fleet.service_views()[0].placements[0].removing);
}

fn label(fleet: &mut Rig, node: &str, key: &str, value: &str) {
    let writes =
        labels::change(fleet, &node.parse().unwrap(), &[(key.into(), value.into())].into(), "ada", NOW);
    fleet.commit(writes.unwrap());
}

#[test]
fn a_service_goes_where_its_labels_and_its_images_architecture_allow() {
    let mut fleet = fleet(&["ash", "elm", "oak"]);
    let requiring = |key: &str, value: &str| ServiceSpec {
        require: [(key.into(), value.into())].into(),
        ..spec("db", "")
    };
    assert!(refusal(&fleet, deploy(requiring("disk", "ssd")), "db").contains("lacks the label disk=ssd"));
    assert!(
        refusal(&fleet, deploy(requiring("arch", "arm64")), "db")
            .contains("has arch=amd64, and it requires arm64")
    );
    label(&mut fleet, "oak", "disk", "ssd");
    assert_eq!(fleet.deploy(requiring("disk", "ssd")), "oak");

    fleet.nodes.get_mut("ash").unwrap().record.arch = "arm64".into();
    fleet.misfits.insert(("web:v1".into(), "arm64".into()));
    assert_eq!(fleet.deploy(spec("wiki", "")), "elm");
}

#[test]
fn free_memory_and_then_free_disk_break_a_tie() {
    for (free, chosen) in
        [([(4, 9), (8, 1), (2, 9)], "elm"), ([(100, 1), (95, 1), (99, 5)], "oak"), ([(99, 99); 3], "ash")]
    {
        let mut fleet = fleet(&["ash", "elm", "oak"]);
        for (node, (memory, disk)) in fleet.nodes.values_mut().zip(free) {
            let (memory_free_bytes, disk_free_bytes) = (memory << 30, disk << 30);
            node.resources = Some(NodeResources { memory_free_bytes, disk_free_bytes, ..Default::default() });
        }
        assert_eq!(fleet.deploy(spec("wiki", "")), chosen);
    }
}

#[test]
fn a_node_that_joins_gets_a_copy_of_what_runs_everywhere_unless_it_is_an_edge() {
    let mut fleet = fleet(&["oak"]);
    fleet.deploy(ServiceSpec { replicas: Replicas::All, ..spec("probe", "") });
    ["ash", "edge-1"].into_iter().for_each(|name| fleet.join(name));
    let [(service, node)] = &spread::uneven(&fleet)[..] else { panic!() };
    let begun =
        spread::intend(&fleet, node, &service.clone().into(), NOW).map(|it| fleet.launch(it)).unwrap();
    fleet.end(&begun, &[]);
    assert_eq!(
        Vec::from_iter(fleet.services["probe"].deployed().map(|(node, _)| node.as_str())),
        ["ash", "oak"]
    );
    assert_eq!(spread::uneven(&fleet), []);
}
