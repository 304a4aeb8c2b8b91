//! Plans, history and rollback, and which image a tag is taken to mean.

use std::fs;

use mcp_definition::Definition;
use mcp_proto::{
    Refusal,
    v1::{OperationKind, SubmitOperationRequest, mcp_master_service_client::McpMasterServiceClient},
};
use mcp_testkit::{Engine, Fleet, IMAGE, on_each_engine};
use serde_json::json;

use crate::{
    IDLE,
    visitor::{public, reconfigure, web},
};

/// No registry answers there.
const TAG: &str = "localhost:1/app:latest";

fn page(fleet: &Fleet, target: &str) -> String {
    fleet
        .mcp(&["exec", target, "--", "sh", "-c", "cat /www/index.html /etc/app.conf; echo \" $MODE\""])
        .stdout
}

fn component(fleet: &Fleet, name: &str, keys: &str) -> String {
    fleet.component(name, IDLE).replace(IMAGE, TAG) + keys + "\n"
}

on_each_engine!(a_rollback_runs_the_image_and_the_configuration_of_then_and_sync_leaves_it);
fn a_rollback_runs_the_image_and_the_configuration_of_then_and_sync_leaves_it(engine: &mut Engine) {
    let mut fleet = Fleet::on(engine);
    reconfigure(&mut fleet, "worker/agent", |it| it.replace("[agent]", "[agent]\nkept_revisions = 2"));
    let release = |name: &str| {
        engine.import(TAG, name);
        fs::write(fleet.dir().join("services/app.conf"), format!(" conf-{name}")).unwrap();
        let keys = format!("env = ['MODE={name}']\nfiles = {{ '/etc/app.conf' = 'app.conf' }}");
        fleet.define("app", &format!("node = 'worker'{}", component(&fleet, "web", &keys)));
    };
    release("one");
    fleet.mcp(&["deploy", "app"]).ok();
    release("two");
    let planned = fleet.mcp(&["plan", "app"]).ok();
    for part in
        ["~ web: env.MODE: one -> two", "- 1:  conf-one\n      + 1:  conf-two", "~ web: image id: sha256:"]
    {
        assert!(planned.contains(part), "{planned}");
    }
    fleet.mcp(&["deploy", "app"]).ok();
    assert_eq!(page(&fleet, "app"), "two conf-two two\n");

    assert!(fleet.mcp(&["plan", "app", "--rollback"]).ok().contains("env.MODE: two -> one"));
    fleet.mcp(&["rollback", "app"]).ok();
    assert_eq!(page(&fleet, "app"), "one conf-one one\n");
    let history = fleet.mcp(&["history", "app", "--json"]).json();
    assert_eq!(
        (&history[0]["revision"], &history[0]["restores"], &history[0]["author"]),
        (&json!(3), &json!(1), &json!("ada"))
    );
    assert_eq!(history[0]["images"], history[2]["images"]);
    assert_ne!(history[0]["images"], history[1]["images"]);

    // A container that is lost comes back as it was, whatever the tag names now.
    engine.remove(&engine.containers("app")[0]);
    mcp_testkit::until_eq(|| page(&fleet, "app"), "one conf-one one\n");
    assert!(fleet.mcp(&["sync"]).stdout.contains("rolled back"));
    assert_eq!(page(&fleet, "app"), "one conf-one one\n");

    release("three");
    fleet.mcp(&["deploy", "app"]).ok();
    let has = |index: usize| engine.has("image", &history[index]["images"][0]["id"].as_str().unwrap()[7..]);
    assert_eq!([has(0), has(1)], [true, false], "only the images of the last two revisions are kept");
    fleet.mcp(&["rollback", "app", "--to", "2"]).fails_with("is not on this node");
    fleet.mcp(&["rollback", "app", "--to", "9"]).fails_with("has no revision 9");
    assert_eq!(page(&fleet, "app"), "three conf-three three\n");
}

on_each_engine!(a_tag_that_has_moved_replaces_a_component_with_volumes_only_when_asked);
fn a_tag_that_has_moved_replaces_a_component_with_volumes_only_when_asked(engine: &mut Engine) {
    let fleet = Fleet::on(engine);
    let stack = |mode: &str| {
        component(&fleet, "web", "")
            + &component(&fleet, "db", &format!("volumes = ['./db:/db']\nenv = ['MODE={mode}']"))
    };
    engine.import(TAG, "one");
    fleet.deploy("app", &stack("a"));
    assert_eq!(fleet.mcp(&["plan", "app"]).ok(), "app: no changes\n");
    let database = engine.inspect("app", "db")["Id"].clone();

    engine.import(TAG, "two");
    let plan = fleet.mcp(&["plan", "app", "--json"]).json();
    assert_eq!(
        plan["components"],
        json!([{ "name": "web", "action": "replace" }, { "name": "db", "action": "keep" }])
    );
    assert!(plan["warnings"][0].as_str().unwrap().contains("only with --pull"));
    fleet.mcp(&["deploy", "app"]).ok();
    assert_eq!((page(&fleet, "app/web"), &engine.inspect("app", "db")["Id"]), ("two \n".into(), &database));

    fleet.deploy("app", &stack("b"));
    assert_eq!(page(&fleet, "app/db"), "one b\n", "an edit of the component itself does not upgrade it");
    fleet.mcp(&["undeploy", "app"]).ok();
    fleet.mcp(&["deploy", "app"]).ok();
    assert_eq!(page(&fleet, "app/db"), "one b\n");
    fleet.mcp(&["deploy", "app/db", "--pull"]).ok();
    assert_eq!(page(&fleet, "app/db"), "two b\n");
}

#[tokio::test]
async fn a_plan_says_where_and_why_changes_nothing_and_holds_only_while_the_fleet_is_the_same() {
    let fleet = Fleet::of_processes();
    fleet.deploy("other", &format!("node = 'hub'{}", fleet.component("app", IDLE)));
    let file = fleet.define("shop", &(web("hello") + &public("shop.example.test")));
    let plan = fleet.mcp(&["plan", "shop", "--json"]).json();
    let nodes = json!([
        { "name": "worker", "action": "run", "reason": "has room, and the fewest services (0)" },
        { "name": "hub", "action": "none", "reason": "has no fewer services (1)" },
        { "name": "edge", "action": "none", "reason": "is an edge" },
    ]);
    assert_eq!((&plan["nodes"], &plan["downtime"]), (&nodes, &json!(null)));
    assert_eq!(plan["route_changes"][1]["after"], "https://shop.example.test:4443/");
    assert!(fleet.mcp(&["plan"]).ok().starts_with("other: no changes\nshop: deploy"));
    assert!(fleet.row("shop", "web").is_null());

    let mut master = McpMasterServiceClient::new(fleet.dial("master", "token").await);
    let spec = Some((&Definition::load(&file).unwrap().spec).into());
    let request = SubmitOperationRequest {
        kind: OperationKind::Deploy.into(),
        service: "shop".into(),
        spec,
        ..Default::default()
    };
    let agreed = async |master: &mut McpMasterServiceClient<_>| SubmitOperationRequest {
        plan_token: master.plan_operation(request.clone()).await.unwrap().into_inner().token,
        ..request.clone()
    };
    let stale = agreed(&mut master).await;
    fleet.mcp(&["undeploy", "other"]).ok();
    assert!(Refusal::is_plan_changed(&master.submit_operation(stale).await.unwrap_err()));
    assert!(fleet.row("shop", "web").is_null());
    let fresh = agreed(&mut master).await;
    assert_eq!(master.submit_operation(fresh).await.unwrap().into_inner().node, "hub");
}
