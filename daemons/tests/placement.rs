//! Labels, and a copy on every node that qualifies.

use mcp_testkit::{Fleet, until, until_eq};

use crate::{IDLE, visitor::reconfigure};

fn nodes(fleet: &Fleet, service: &str) -> Vec<String> {
    let rows = fleet.mcp(&["ps", "--json"]).json();
    let own = rows.as_array().unwrap().iter().filter(|row| row["service"] == service);
    own.map(|row| format!("{} {}", row["node"].as_str().unwrap(), row["state"].as_str().unwrap())).collect()
}

#[test]
fn a_copy_on_every_node_follows_labels_drains_and_a_restart_of_the_master() {
    let mut fleet = Fleet::of_processes();
    let probe = fleet.component("probe", IDLE);
    fleet.deploy("everywhere", &format!("replicas = 'all'\n{probe}"));
    assert_eq!(nodes(&fleet, "everywhere"), ["hub running", "worker running"]);
    fleet.define("fast", &format!("replicas = 'all'\nrequire = {{ disk = 'ssd' }}\n{probe}"));
    fleet.mcp(&["deploy", "fast"]).fails_with("lacks the label disk=ssd");

    fleet.mcp(&["node", "label", "hub", "disk=ssd"]).ok();
    fleet.mcp(&["deploy", "fast"]).ok();
    assert_eq!(nodes(&fleet, "fast"), ["hub running"]);
    fleet.kill("master");
    reconfigure(&mut fleet, "worker/agent", |config| {
        config.replace("[agent]\n", "[agent]\nlabels = { disk = 'ssd' }\n")
    });
    until_eq(|| nodes(&fleet, "fast"), ["hub running", "worker running"]);
    fleet.mcp(&["node", "label", "worker", "disk-"]).fails_with("take it out of its [agent] labels");
    fleet.mcp(&["node", "label", "hub", "disk-"]).ok();
    until_eq(|| nodes(&fleet, "fast"), ["worker running"]);

    assert!(fleet.mcp(&["node", "drain", "hub"]).ok().contains("removed, as it has a copy on every node"));
    until_eq(|| nodes(&fleet, "everywhere"), ["worker running"]);
    fleet.mcp(&["node", "resume", "hub"]).ok();
    until_eq(|| nodes(&fleet, "everywhere"), ["hub running", "worker running"]);

    until(|| fleet.mcp(&["undeploy", "fast"]), |ran| ran.code == Some(0));
    fleet.kill("worker/agent");
    until(|| fleet.mcp(&["node", "remove", "worker", "--yes"]), |ran| ran.code == Some(0));
    until_eq(|| nodes(&fleet, "everywhere"), ["hub running"]);
}
