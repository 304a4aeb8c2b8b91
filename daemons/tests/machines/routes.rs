//! Ports by name across rootless nodes, and proxies that systemd replaces.

use mcp_testkit::{Debian, Machine, Rig, Wiring, program, until, until_eq};

use super::{component, on, until_well};
use crate::{
    IDLE,
    load::{Load, serving, site},
    ports::{ECHO_ROUTES, ECHOES, converse, is_echoed_by_udp},
    snapshots::instant::DATABASE,
    stacks::make_postgres_image,
};

const BUSYBOX: &str = "docker.io/library/busybox:1.37";

fn one_database_is_reached_by_name_from_both_nodes(rig: &Rig, nodes: [&Machine; 2]) {
    make_postgres_image(&rig.engine);
    rig.deploy("db", &format!("{DATABASE}routes = [{{ port = 5432, mode = 'tcp', container_port = 5432 }}]"));
    let clients = nodes.map(|machine| {
        let service = format!("app-{}", machine.name);
        rig.deploy(
            &service,
            &(on(machine) + &component("app", IDLE).replace(BUSYBOX, "localhost/postgres:v1")),
        );
        service
    });
    let psql = |client: &str, query: &str| {
        rig.mcp(&["exec", client, "--", "psql", "-Atqh", "db.svc.mcp.internal", "-c", query])
    };
    psql(&clients[0], "create table rows as select 'kept' as word").ok();
    let read_from_both = || {
        clients.iter().for_each(|client| until_eq(|| psql(client, "select word from rows").stdout, "kept\n"))
    };
    read_from_both();
    let home = rig.list(&["ps"]).into_iter().find(|row| row["service"] == "db").unwrap()["node"].clone();
    rig.mcp(&["migrate", "db", "--to", if home == "oak" { "elm" } else { "oak" }]).ok();
    read_from_both();
    rig.mcp(&["why", "db"]).ok();
}

fn echoes_answer_in_both_scopes(rig: &Rig, [oak, elm, gate]: [&Machine; 3]) {
    rig.engine.import_with("localhost/socat:v1", "", &["/usr/bin/socat"]);
    let with_socat = |script| component("echo", script).replace(BUSYBOX, "localhost/socat:v1");
    rig.deploy("echo", &(on(elm) + &with_socat(ECHOES) + ECHO_ROUTES));
    rig.deploy("caller", &(on(oak) + &with_socat("exec nc -ll -p 9 -e cat")));
    let private = "echo ping | /usr/bin/socat -t 1 - UDP4:echo.svc.mcp.internal:7007";
    until_eq(|| rig.mcp(&["exec", "caller", "--", "sh", "-c", private]).stdout, "ping\n");
    let public = format!("{}:7777", gate.public_address());
    until_eq(|| (is_echoed_by_udp(&public), converse(&public, b"ping")), (true, Ok(b"ping".to_vec())));

    let forward =
        mcp_testkit::Background::start(rig.command(program("mcp")).args(["forward", "caller", "0:9"]));
    let (said, _) = until(|| (forward.stdout(), forward.stderr()), |(said, _)| said.ends_with('\n'));
    assert_eq!(converse(said.split(' ').next().unwrap(), b"ping"), Ok(b"ping".to_vec()));
}

fn systemd_replaces_the_proxies_under_load(rig: &Rig, [oak, elm, gate]: [&Machine; 3]) {
    oak.sh("sed -i '/^allowed_domains/s/]/, \"example.test\"]/' /etc/mcp/mcp-master.toml; systemctl restart mcp-master").ok();
    [oak, elm, gate].into_iter().for_each(|machine| until_well(rig, machine));
    rig.deploy("site", &(on(elm) + &site(BUSYBOX, "v1", &serving())));
    let load = Load::start(&rig.config_dir().join("mcp.ca.pem"), &format!("{}:443", gate.public_address()));
    let main = |machine: &Machine| machine.sh("systemctl show -P MainPID mcp-proxy").ok();
    for verb in ["reload", "restart", "restart", "reload", "reload"] {
        for machine in [gate, elm] {
            let before = main(machine);
            machine.sh(&format!("systemctl {verb} mcp-proxy; systemctl is-active mcp-proxy")).ok();
            assert_ne!(main(machine), before);
            load.expect("v1");
        }
    }
    let broken = "cd /etc/mcp; cp -p mcp-proxy.toml kept; echo nonsense >> mcp-proxy.toml; ! systemctl reload mcp-proxy; mv kept mcp-proxy.toml";
    let before = main(gate);
    gate.sh(broken).ok();
    load.expect("v1");
    let failures = load.failures();
    assert!(failures.is_empty() && main(gate) == before, "{failures:?}");

    // systemd supervises the successor, and keeps no port of a route that has gone or a proxy that is stopped.
    gate.sh(&format!("kill -9 {before}")).ok();
    until(|| main(gate), |now| *now != before && now != "0\n");
    gate.sh("systemctl restart mcp-proxy").ok();
    until_well(rig, gate);
    rig.mcp(&["undeploy", "echo"]).ok();
    until_eq(|| gate.sh("ss -Hlntu sport = 7777").ok(), "");
    assert_eq!(gate.sh("systemctl stop mcp-proxy; ss -Hlnt sport = 443").ok(), "");
}

#[test]
#[ignore = "needs root and the test images"]
fn on_rootless_podman() {
    let rig = Rig::new(Wiring::Overlay);
    let (oak, elm) = (rig.machine("oak", 1, Debian::Bookworm), rig.machine("elm", 2, Debian::Trixie));
    let gate = rig.machine("gate", 3, Debian::Bookworm);
    rig.set_up_by_hand(&[&oak, &elm, &gate]);
    one_database_is_reached_by_name_from_both_nodes(&rig, [&oak, &elm]);
    echoes_answer_in_both_scopes(&rig, [&oak, &elm, &gate]);
    systemd_replaces_the_proxies_under_load(&rig, [&oak, &elm, &gate]);
}
