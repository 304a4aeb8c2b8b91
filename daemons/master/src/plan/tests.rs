use mcp_proto::spec::Replicas;

use super::*;
use crate::{
    model::rollout::TaskState,
    testing::{Rig, fleet, pinned, spec},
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
    let restated = &fleet.services["wiki"].placements["oak"];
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
    assert!(placements["ash"].spec.is_none() && placements["elm"].spec.is_some());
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
    let intent = intend(
        &fleet,
        &Request::Failover("ash".parse().unwrap()),
        &"wiki".parse().unwrap(),
        crate::testing::NOW,
    );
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
