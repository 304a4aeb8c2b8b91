//! A definition's values and its secrets reach no viewer, alert or daemon's log, whatever fails.

use std::fs;

use mcp_testkit::{Engine, Fleet, free_port, on_each_engine, until};

use super::{User, assert_lacks, mcp};
use crate::{IDLE, alerts::record_alerts, secrets, visitor::reconfigure};

/// Prints all that it can reach, as a careless program does.
const SPILL: &str = "echo $TOKEN $PASSWORD >&2; echo $TOKEN $PASSWORD";
const VALUES: &str = "env = ['TOKEN=marker-variable']\nsecrets = { PASSWORD = 'password' }\n";

fn make_everything_fail(mut fleet: Fleet) {
    let nowhere =
        format!("http://user:marker-userinfo@127.0.0.1:{}/marker-path?key=marker-query", free_port());
    let alerts = record_alerts(
        &mut fleet,
        &format!("webhook = '{nowhere}'\nping_url = '{nowhere}'\nping_interval = '1s'\n"),
    );
    reconfigure(&mut fleet, "hub/agent", |config| config + "\n[log]\nlevel = 'debug'\n");
    secrets::set(&fleet, "password", "marker-secret");
    let component = |script: &str, keys: &str| {
        format!("node = 'hub'\n{}{VALUES}{keys}\n", fleet.component("web", script))
    };
    let soon = "timeout = '1s', interval = '200ms', start_within = '2s', retries = 1";

    let missing = component(IDLE, "").replace("'sh', '-c'", "'/nowhere', '--password=marker-argument'");
    for (service, definition) in [
        ("ends", component(&format!("{SPILL}; exit 3 # marker-command"), "")),
        ("joined", missing.replace("/nowhere', '", "/nowhere ")),
        ("missing", missing),
        (
            "checked",
            component(
                IDLE,
                &format!("health = {{ exec = ['sh', '-c', '{SPILL}; exit 1 # marker-check'], {soon} }}"),
            ),
        ),
        (
            "unchecked",
            component(IDLE, &format!("health = {{ exec = ['/nowhere', 'marker-check-argument'], {soon} }}")),
        ),
        (
            "probed",
            component(
                IDLE,
                &format!(
                    "health = {{ http = '/up?token=marker-url', port = 8000, {soon} }}\nroutes = [{{ port = 8443, mode = 'l7', container_port = 8000 }}]"
                ),
            ),
        ),
    ] {
        fleet.define(service, &definition);
        let failed = mcp(&fleet, &format!("deploy {service}"));
        assert!(
            failed.code == Some(1) && mcp(&fleet, &format!("events {service}")).ok().contains("failed"),
            "{failed:?}"
        );
    }

    let hook = format!("snapshot.method = 'exec: {SPILL}; no-such-dump postgres://marker-hook@db'\n");
    let check = "health = { exec = ['sh', '-c', 'echo $TOKEN $PASSWORD; test ! -e $HERE/sick # marker-check'], interval = '200ms', retries = 1 }";
    let data = fleet.dir().join("hub/data/app");
    let (here, volume) = if fleet.component("x", "").contains("process") {
        (".", "")
    } else {
        ("/data", "volumes = ['.:/data']\n")
    };
    let app = component(
        &format!("test -e {here}/broken && {{ {SPILL}; exit 4; }}; {IDLE}"),
        &format!("{volume}{}", check.replace("$HERE", here)),
    )
    .replace("node = 'hub'\n", "");
    fleet.deploy("app", &app);
    fs::write(data.join("rows"), "1").unwrap();
    mcp(&fleet, "snapshot app").ok();
    fleet.deploy("app", &format!("{hook}{app}"));
    let failed = mcp(&fleet, "snapshot app");
    assert!(
        failed.code == Some(1) && failed.stderr.contains("no-such-dump"),
        "an operator is told why: {failed:?}"
    );
    fs::write(data.join("sick"), "").unwrap();
    until(|| alerts("unhealthy").len() + alerts("crash-loop").len(), |count| *count > 0);
    fs::write(data.join("broken"), "").unwrap();
    for words in [
        "restart app",
        "migrate app --to worker",
        "node drain hub",
        "snapshot app",
        "exec app -- /nowhere marker-exec",
        "rollback app",
        "stop app",
        "start app",
        "snapshot restore app --yes",
    ] {
        assert_ne!(mcp(&fleet, words).code, Some(2), "{words}");
    }

    let viewer = User::invited(&fleet, "eve --role viewer");
    let seen = viewer.reads(&fleet, &["app", "ends", "missing", "checked", "unchecked", "probed"]);
    assert!(
        seen.contains("snapshot failed: app on hub by ada") && seen.contains("the alert webhook failed"),
        "{seen}"
    );
    assert_lacks(&seen, "marker");
    viewer.mcp(&fleet, "service show app").fails_with("has the role viewer");
    assert_lacks(&fs::read_to_string(fleet.home().join("alerts")).unwrap(), "marker");
    for log in ["master/mcp-master.log", "hub/mcp-agent.log", "hub/mcp-proxy.log", "worker/mcp-agent.log"] {
        assert_lacks(&fs::read_to_string(fleet.dir().join(log)).unwrap(), "marker");
    }
}

#[test]
fn nothing_of_a_process_leaks() {
    make_everything_fail(Fleet::of_processes());
}

on_each_engine!(nothing_of_a_container_leaks);
fn nothing_of_a_container_leaks(engine: &mut Engine) {
    make_everything_fail(Fleet::on(engine));
}
