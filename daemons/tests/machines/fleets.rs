//! The life of a fleet of three, with both Debians in it, so that each step is taken on each.

use std::fs;

use mcp_testkit::{Debian, Machine, Rig, Terminal, Wiring, program, until, until_eq};

use super::{PAGE, ask, component, look_up, on, scan::open_ports, until_page, until_well, visit};
use crate::{
    compose::{fixture, with_route},
    isolation::{assert_apart, listener},
    stacks::make_images,
    visitor::NameServer,
};

const SHOP: &str = "shop.example.net";
const ZONE: &str = "svc.mcp.internal";

/// Imports the stack, whose images only the operator has, and deploys it by key.
fn deploy_shop_from_the_console(rig: &Rig) {
    make_images(&rig.engine);
    let imported = rig.mcp(&["import", fixture("shop/compose.yaml").to_str().unwrap()]);
    fs::write(rig.config_dir().join("services/shop.toml"), with_route(&imported.stdout)).unwrap();
    rig.sh(imported.stderr.lines().find(|line| line.trim().starts_with("mcp secret set ")).unwrap()).ok();

    let mut console = Terminal::start(&rig.command(program("mcp-console")), 140, 40);
    console.until_line(&["shop", "not deployed"]);
    console.press(":shop\r");
    console.until_line(&["Logs: shop "]);
    console.press("d");
    console.until_line(&["Deploy shop?"]);
    console.press("y");
    console.until_line_within(DEPLOY_TIME, &["shop", "running"]);
    console.until_line(&[SHOP]);
}

const DEPLOY_TIME: std::time::Duration = std::time::Duration::from_secs(240);

fn node_of(rig: &Rig, service: &str) -> String {
    let row = rig.list(&["ps"]).into_iter().find(|row| row["service"] == service).unwrap();
    row["node"].as_str().unwrap().into()
}

/// The database's folder is 0700, and a user's whom the machine does not know.
fn restore_and_copy_files(rig: &Rig, gate: &Machine, rows: &str) {
    rig.mcp(&["snapshot", "shop"]).ok();
    until_page(rig, gate, SHOP, &format!("hello: {rows}\n"));
    assert_eq!(visit(rig, gate, SHOP, &["--data", "regret"]).ok(), format!("hello: {rows} regret\n"));
    rig.mcp(&["snapshot", "restore", "shop", "--yes"]).ok();
    until_page(rig, gate, SHOP, &format!("hello: {rows}\n"));

    rig.sh(&format!("echo {rows} >note; mcp push note shop rows/note")).ok();
    assert_eq!(rig.mcp(&["pull", "shop", "rows/note", "-"]).ok(), format!("{rows}\n"));
    let read = ["exec", "shop/db", "--", "cat", "/var/lib/postgresql/data/note"];
    assert_eq!(rig.mcp(&read).ok(), format!("{rows}\n"));
}

fn deploy_listener(rig: &Rig, machine: &Machine, number: u8) -> String {
    let service = format!("{}{number}", machine.name);
    let keys = "volumes = ['./data:/data']\nroutes = [{ port = 8443, mode = 'l7', container_port = 8000 }]";
    let script = format!("touch /data/started; httpd -p 8000 -h /www; {}", listener());
    rig.deploy(&service, &(on(machine) + &component("web", &script) + keys));
    service
}

fn check_network(rig: &Rig, machine: &Machine, services: &[String]) {
    assert_apart(|it| rig.mcp(it), &Vec::from_iter(services.iter().map(String::as_str)));

    let (name, address) = (format!("{}.{ZONE}", services[0]), machine.address());
    until(|| look_up(rig, &services[1], &name), |said| said.contains(&format!("Address: {address}\n")));
    assert!(look_up(rig, &services[1], "outside.example.org").contains("192.0.2.7"));
    rig.mcp(&["exec", &services[1], "--", "sh", "-c", &format!("nc -w 5 {address} 8443 </dev/null")]).ok();

    until(|| ask(rig, &format!("{address}:8443"), &name, &[]), |ran| ran.stdout == "page of v1");
    if machine.public_address() != address {
        let refused = Some(7);
        assert_eq!(ask(rig, &format!("{}:8443", machine.public_address()), &name, &[]).code, refused);
    }
}

fn deploy_database(rig: &Rig, machine: &Machine) {
    let keys = "ports = ['5432:5432', '5433:5433/udp']";
    rig.deploy(
        &format!("db-{}", machine.name),
        &(on(machine) + &component("db", "exec httpd -f -p 5432 -h /www") + keys),
    );
}

fn assert_only_the_edge_is_public(rig: &Rig, [oak, elm, gate]: [&Machine; 3]) {
    for machine in [oak, elm] {
        until_eq(
            || rig.sh(&format!("curl -s --noproxy '*' {}:5432", machine.address())).stdout,
            "page of v1",
        );
        machine.sh("bash -c ': </dev/tcp/127.0.0.1/5432'").ok();
    }
    if gate.public_address() != gate.address() {
        assert_eq!([oak, elm, gate].map(open_ports), [&[][..], &[], &["80/tcp", "443/tcp"]]);
    }
}

fn live_through_a_reboot(wiring: Wiring, [first, second]: [Debian; 2], options: &str) {
    let rig = Rig::new(wiring);
    let outside = NameServer::start_at((rig.gateway(), 53).into());
    outside.point("outside.example.org", &["192.0.2.7"]);
    let (mut oak, mut elm) = (rig.machine("oak", 1, first), rig.machine("elm", 2, second));
    let mut gate = rig.machine("gate", 3, first);
    let printed = rig.set_up_by_hand_with(options, &[&oak, &elm, &gate]);
    assert!(printed.ends_with(PAGE), "{printed}");
    assert_eq!(gate.sh("command -v podman dockerd").stdout, "");

    [&oak, &elm].into_iter().for_each(|machine| deploy_database(&rig, machine));
    assert_only_the_edge_is_public(&rig, [&oak, &elm, &gate]);

    deploy_shop_from_the_console(&rig);
    until_page(&rig, &gate, SHOP, "hello: \n");
    assert_eq!(visit(&rig, &gate, SHOP, &["--data", "apple"]).ok(), "hello: apple\n");
    restore_and_copy_files(&rig, &gate, "apple");
    let home = node_of(&rig, "shop");
    let away = if home == "oak" { "elm" } else { "oak" };
    rig.mcp(&["migrate", "shop", "--to", away]).ok();
    assert_eq!(node_of(&rig, "shop"), away);
    until_page(&rig, &gate, SHOP, "hello: apple\n");
    assert_eq!(visit(&rig, &gate, SHOP, &["--data", "bread"]).ok(), "hello: apple bread\n");
    let before = [&oak, &elm].map(|machine| [1, 2].map(|number| deploy_listener(&rig, machine, number)));

    // The master comes back last, so the others must manage without it.
    [&mut oak, &mut elm, &mut gate].into_iter().for_each(Machine::shut_down);
    [&mut gate, &mut elm, &mut oak].into_iter().for_each(Machine::boot);
    until_page(&rig, &gate, "hello.example.net", PAGE);
    until_page(&rig, &gate, SHOP, "hello: apple bread\n");
    [&oak, &elm, &gate].into_iter().for_each(|machine| until_well(&rig, machine));
    assert_only_the_edge_is_public(&rig, [&oak, &elm, &gate]);

    if wiring != Wiring::OneNic {
        // The master answers by the public network too. The node must keep to its private address all the same.
        let detour = format!("{} via {}", oak.address(), oak.public_address());
        elm.sh(&format!("ip route add {detour}; systemctl restart mcp-agent; ip route delete {detour}")).ok();
        assert_eq!(fs::read_to_string(elm.path("/var/lib/mcp-agent/address")).unwrap(), "100.64.0.2\n");
        until_well(&rig, &elm);
    }
    for (machine, [one, two]) in [&oak, &elm].into_iter().zip(before) {
        let services = [one, two, deploy_listener(&rig, machine, 3), deploy_listener(&rig, machine, 4)];
        rig.mcp(&["restart", &services[0]]).ok();
        rig.mcp(&["undeploy", &services[3]]).ok();
        rig.mcp(&["purge", &services[3], "--data", "--yes"]).ok();
        assert!(!machine.path("/srv").join(&services[3]).exists());
        check_network(&rig, machine, &services[..3]);
        machine.sh("mcp-agent doctor").ok();
    }
    restore_and_copy_files(&rig, &gate, "apple bread");
    rig.mcp(&["migrate", "shop", "--to", &home]).ok();
    until_page(&rig, &gate, SHOP, "hello: apple bread\n");
    for machine in [&oak, &elm, &gate] {
        until_eq(|| machine.sh("systemctl list-units --failed --plain --no-legend 'mcp-*'").ok(), "");
    }
}

#[test]
#[ignore = "needs root and the test images"]
fn rootless_with_the_overlay_on_its_own_interface() {
    live_through_a_reboot(Wiring::Overlay, [Debian::Bookworm, Debian::Trixie], "");
}

#[test]
#[ignore = "needs root and the test images"]
fn rootless_with_one_interface() {
    live_through_a_reboot(Wiring::OneNic, [Debian::Trixie, Debian::Bookworm], "");
}

#[test]
#[ignore = "needs root and the test images"]
fn rootless_with_an_overlay_that_comes_up_after_the_agent() {
    live_through_a_reboot(Wiring::LateOverlay, [Debian::Bookworm, Debian::Trixie], "");
}

#[test]
#[ignore = "needs root and the test images"]
fn on_docker() {
    live_through_a_reboot(Wiring::Overlay, [Debian::Trixie, Debian::Bookworm], "--engine docker");
}
