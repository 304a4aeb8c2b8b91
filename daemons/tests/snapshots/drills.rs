//! Drills, and the snapshot before a deploy.

use std::fs;

use mcp_testkit::{Engine, Fleet, IMAGE, on_each_engine, until, until_eq};

use super::{alerts, data_root, deploy_app, names_in, shelf, snapshots, text};
use crate::IDLE;

on_each_engine!(a_drill_runs_cut_off_on_the_snapshot_and_fails_if_that_does_not_start);
fn a_drill_runs_cut_off_on_the_snapshot_and_fails_if_that_does_not_start(engine: &mut Engine) {
    let fleet = Fleet::on(engine);
    // Only a drill finds the file "drill", and it must then have no way out.
    let script = format!(
        "cd /data; echo >> starts; if [ -e drill ]; then grep -q first file || {{ echo bad data; exit 3; }}; \
         test -z \"$(ip route)\" || exit 4; fi; httpd -p 80 -h /www; {IDLE}"
    );
    let keys = "volumes = ['.:/data']\nroutes = [{ port = 8443, mode = 'l7', container_port = 80 }]\nhealth.http = '/'";
    let folder = deploy_app(&fleet, &script, keys);
    let drill = || fleet.mcp(&["snapshot", "drill", "app"]);
    drill().fails_with("has no snapshot");
    fs::write(folder.join("drill"), "").unwrap();
    let running = engine.containers("app");

    fleet.mcp(&["snapshot", "app"]).ok();
    assert!(drill().ok().contains("health: ok: main"));
    fs::write(folder.join("file"), "torn").unwrap();
    fleet.mcp(&["snapshot", "app"]).ok();
    drill().fails_with("bad data");
    until(|| alerts(&fleet), |all| all.contains("drill-failed"));

    assert_eq!((engine.containers("app"), text(&folder, "starts")), (running, "\n".into()));
    until_eq(|| names_in(&data_root(&fleet, "hub").join(".work")).len(), 0);

    fs::write(folder.join("file"), "first").unwrap();
    fleet.mcp(&["snapshot", "app"]).ok();
    fs::remove_file(folder.join("drill")).unwrap();
    deploy_app(&fleet, &script, &format!("{keys}\n[snapshot]\ndrill = '2s'"));
    until(|| alerts(&fleet), |all| !all.contains("drill-failed"));
}

on_each_engine!(a_new_image_is_preceded_by_a_snapshot_which_a_rollback_can_bring_back);
fn a_new_image_is_preceded_by_a_snapshot_which_a_rollback_can_bring_back(engine: &mut Engine) {
    engine.import("localhost/box:v2", "page of v2");
    let fleet = Fleet::on(engine);
    let folder =
        deploy_app(&fleet, &format!("cat /www/index.html >> /data/seen; {IDLE}"), "volumes = ['.:/data']");
    until_eq(|| text(&folder, "seen"), "page of v1");
    assert_eq!(fleet.mcp(&["plan", "app", "--json"]).json()["snapshot"], false);

    fleet.edit("services/app.toml", |definition| definition.replace(IMAGE, "localhost/box:v2"));
    assert!(fleet.mcp(&["plan", "app"]).stdout.contains("snapshot: one is taken first"));
    fleet.mcp(&["deploy", "app"]).ok();
    until_eq(|| text(&folder, "seen"), "page of v1page of v2");
    assert_eq!(Vec::from_iter(snapshots(&fleet).iter().map(|it| it["revision"].clone())), [1]);

    fleet
        .mcp(&["rollback", "app", "--with-data"])
        .fails_with("It lacks all that app has written in the last");
    // A restore that is refused leaves the new version running on its own data.
    let data = shelf(&fleet).join("app/data");
    fs::rename(&data, data.with_extension("away")).unwrap();
    fleet.mcp(&["rollback", "app", "--with-data", "-y"]).fails_with("snapshot");
    until_eq(|| text(&folder, "seen"), "page of v1page of v2page of v2");
    fs::rename(data.with_extension("away"), &data).unwrap();

    until(|| fleet.mcp(&["rollback", "app", "--with-data", "-y"]), |ran| ran.code == Some(0));
    until_eq(|| text(&folder, "seen"), "page of v1page of v1");
    fleet.until_state("app", "main", "running");

    let deploy_with = |from: &str, to: &str, edit: [&str; 2]| {
        fleet.edit("services/app.toml", |it| it.replace(from, to).replace(edit[0], edit[1]));
        let count = snapshots(&fleet).len();
        fleet.mcp(&["deploy", "app"]).ok();
        assert_eq!(snapshots(&fleet).len(), count + 1, "{edit:?}");
    };
    let other = "localhost/box:v2";
    deploy_with(IMAGE, other, ["'main'", "'renamed'"]);
    deploy_with(other, IMAGE, ["'hub'", "'worker'"]);
    fleet.mcp(&["undeploy", "app"]).ok();
    deploy_with(IMAGE, other, ["'worker'", "'worker'"]);
}
