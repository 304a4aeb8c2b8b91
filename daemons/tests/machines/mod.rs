//! The package, the units and the manual's commands, on Debian machines that boot systemd.

mod bare;
mod disaster;
mod fleets;
mod homes;
mod masters;
mod one;
mod readme;
mod rejoin;
mod routes;
mod scan;
mod tutorial;
mod up;
mod upgrade;

use mcp_testkit::{Machine, Ran, Rig, until};
use serde_json::Value;

use crate::visitor::curl_trusting;

const PAGE: &str = "Hello from MCP\n";

/// A `[[components]]` table that runs a script in the manual's image, on one node. Keys may follow it.
fn component(name: &str, script: &str) -> String {
    let script = Value::from(script);
    format!(
        "\n[[components]]\nname = '{name}'\nimage = 'docker.io/library/busybox:1.37'\nstop_timeout = '1s'\n\
         cmd = ['sh', '-c', {script}]\n"
    )
}

fn on(machine: &Machine) -> String {
    format!("node = '{}'\n", machine.name)
}

fn root_at(machine: &Machine) -> String {
    format!("root@{}", machine.public_address())
}

/// How `node` reaches `peer`, as a row of `mcp node peers`, or null.
fn link(rig: &Rig, node: &str, peer: &str) -> Value {
    rig.list(&["node", "peers"])
        .into_iter()
        .find(|it| it["node"] == node && it["peer"] == peer)
        .unwrap_or_default()
}

fn ask(rig: &Rig, address: &str, hostname: &str, options: &[&str]) -> Ran {
    curl_trusting(&rig.config_dir().join("mcp.ca.pem"), address, hostname, options)
}

/// As a visitor from outside.
fn visit(rig: &Rig, edge: &Machine, hostname: &str, options: &[&str]) -> Ran {
    ask(rig, &format!("{}:443", edge.public_address()), hostname, options)
}

#[track_caller]
fn until_page(rig: &Rig, edge: &Machine, hostname: &str, page: &str) {
    until(|| visit(rig, edge, hostname, &[]), |ran| ran.stdout == page);
}

#[track_caller]
fn until_well(rig: &Rig, machine: &Machine) {
    until(
        || rig.node(&machine.name),
        |node| node["status"] == "healthy" && node["problems"] == serde_json::json!([]),
    );
}

/// What a container of the service is told of a name, by the name servers that it was given.
fn look_up(rig: &Rig, service: &str, name: &str) -> String {
    rig.mcp(&["exec", service, "--", "nslookup", "-type=a", &format!("{name}.")]).stdout
}
