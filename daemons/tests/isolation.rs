//! No service reaches a port that another has not published.

use mcp_testkit::{Brand, Engine, Fleet, Ran, on_each_engine, until, until_eq};

use crate::IDLE;

/// Serves on a port that is not published.
pub fn listener() -> String {
    format!("httpd -p 9000 -h /www; {IDLE}")
}

/// Tries every pair of services, each of which runs [`listener`]. That each reaches itself shows that the probe works.
#[track_caller]
pub fn assert_apart(mcp: impl Fn(&[&str]) -> Ran, services: &[&str]) {
    let inside = |service, script: &str| mcp(&["exec", service, "--", "sh", "-c", script]);
    let address_of = |service| {
        let script =
            "nc 127.0.0.1 9000 </dev/null && ip -4 -o address show scope global | awk -F'[ /]+' '{print $4}'";
        until(|| inside(service, script), |ran| ran.code == Some(0)).stdout.trim().to_owned()
    };
    let addresses: Vec<_> = services.iter().copied().map(address_of).collect();
    let probe = format!(
        "for it in {}; do (nc -w 1 $it 9000 </dev/null && echo $it) & done; wait",
        addresses.join(" ")
    );
    for (service, own) in services.iter().zip(&addresses) {
        assert_eq!(
            inside(service, &probe).ok().trim(),
            own,
            "from {service}, of {services:?} at {addresses:?}"
        );
    }
}

on_each_engine!(no_pair_of_services_meets_whatever_stops_and_starts);
fn no_pair_of_services_meets_whatever_stops_and_starts(engine: &mut Engine) {
    let mut fleet = Fleet::on(engine);
    for service in ["a", "b", "c", "d"] {
        fleet.deploy(service, &format!("node = 'hub'\n{}", fleet.component("web", &listener())));
    }
    assert_apart(|it| fleet.mcp(it), &["a", "b", "c", "d"]);

    // Netavark 1.4 takes away a rule that all networks share when the last container of one stops.
    fleet.mcp(&["stop", "d"]).ok();
    assert_apart(|it| fleet.mcp(it), &["a", "b", "c"]);
    fleet.mcp(&["start", "d"]).ok();
    fleet.mcp(&["restart", "b"]).ok();
    fleet.mcp(&["undeploy", "a"]).ok();
    assert_apart(|it| fleet.mcp(it), &["b", "c", "d"]);

    fleet.kill("hub/agent");
    engine.kill_service();
    if engine.brand == Brand::Podman {
        engine.run(&["kill", "--all"]).ok();
        until_eq(|| engine.run(&["ps", "--quiet"]).ok(), "");
    }
    engine.start_service();
    fleet.up();
    assert_apart(|it| fleet.mcp(it), &["b", "c", "d"]);
}
