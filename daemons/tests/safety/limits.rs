//! What a node gives a container unasked: private ports, and safe capabilities and devices.

use mcp_testkit::{Engine, Fleet, on_each_engine};

use super::mcp;
use crate::{IDLE, visitor::reconfigure};

on_each_engine!(a_capability_or_device_beyond_the_safe_set_needs_the_nodes_consent);
fn a_capability_or_device_beyond_the_safe_set_needs_the_nodes_consent(engine: &mut Engine) {
    let mut fleet = Fleet::on(engine);
    let web = fleet.component("web", IDLE);
    fleet.deploy(
        "app",
        &format!("node = 'hub'\n{web}cap_add = ['NET_ADMIN']\ndevices = ['/dev/zero:/dev/nothing']"),
    );
    for (keys, cause) in [
        ("cap_add = ['SYS_ADMIN']", "allowed_capabilities"),
        ("cap_add = ['cap_dac_read_search']", "allowed_capabilities"),
        ("cap_add = ['ALL']", "ALL"),
        ("cap_add = ['NET_ADMIN']\nnetwork = 'host'", "allowed_capabilities"),
        ("devices = ['/dev/kmsg']", "allowed_devices"),
        ("devices = ['/dev/dri/../kmsg']", "kmsg"),
    ] {
        fleet.define("app", &format!("node = 'hub'\n{web}{keys}"));
        for words in ["plan app", "deploy app", "--direct deploy app -n hub"] {
            mcp(&fleet, words).fails_with(cause);
        }
    }
    reconfigure(&mut fleet, "worker/agent", |config| {
        config.replace("[agent]\n", "[agent]\nallowed_capabilities = ['cap_sys_ptrace']\n")
    });
    fleet.deploy("filler", &format!("node = 'worker'\n{web}"));
    fleet.deploy("tracer", &format!("{web}cap_add = ['SYS_PTRACE']"));
    assert_eq!(fleet.row("tracer", "web")["node"], "worker");
}
