//! `tcp` and `udp` routes, the names of services and nodes, and `mcp forward`.

use std::{
    fs,
    io::{Read, Write},
    net::{Shutdown, TcpStream, UdpSocket},
    process::Command,
    time::Duration,
};

use mcp_testkit::{DEADLINE, Engine, Fleet, IMAGE, on_each_engine, run, until, until_eq};

use crate::{
    IDLE,
    visitor::{dig, ip},
};

/// What comes back for `text`, or why nothing does.
pub fn converse(address: &str, text: &[u8]) -> Result<Vec<u8>, std::io::ErrorKind> {
    let talk = || {
        let (mut tcp, mut answer) = (TcpStream::connect(address)?, Vec::new());
        tcp.set_read_timeout(Some(DEADLINE))?;
        std::thread::scope(|scope| {
            let mut writer = tcp.try_clone()?;
            scope.spawn(move || writer.write_all(text).and_then(|()| writer.shutdown(Shutdown::Write)));
            tcp.read_to_end(&mut answer).map(|_| answer)
        })
    };
    talk().map_err(|error: std::io::Error| error.kind())
}

pub fn is_echoed_by_udp(address: &str) -> bool {
    let (socket, mut answer) = (UdpSocket::bind("0.0.0.0:0").unwrap(), [0; 4]);
    socket.set_read_timeout(Some(Duration::from_millis(500))).unwrap();
    socket.connect(address).and_then(|()| socket.send(b"ping")).and_then(|_| socket.recv(&mut answer)).is_ok()
        && answer == *b"ping"
}

/// For an image that has socat.
pub const ECHOES: &str =
    "/usr/bin/socat TCP4-LISTEN:7,fork EXEC:cat & exec /usr/bin/socat UDP4-RECVFROM:7,fork EXEC:cat";
pub const ECHO_ROUTES: &str = "routes = [{ port = 7007, mode = 'tcp', container_port = 7, public = true, public_port = 7777 }, \
    { port = 7007, mode = 'udp', container_port = 7, public = true, public_port = 7777 }]";

on_each_engine!(tcp_and_udp_are_carried_in_both_scopes_and_follow_a_move);
fn tcp_and_udp_are_carried_in_both_scopes_and_follow_a_move(engine: &mut Engine) {
    engine.import_with("localhost/socat:v1", "", &["/usr/bin/socat"]);
    let fleet = Fleet::on(engine);
    let echo = fleet.component("echo", ECHOES).replace(IMAGE, "localhost/socat:v1") + ECHO_ROUTES;
    let deployed = fleet.deploy("echo", &echo);
    assert!(deployed.contains("port 7777/udp is on edge"), "{deployed}");
    let home = fleet.row("echo", "echo")["node"].as_str().unwrap().to_owned();
    let check = |node: &str| {
        until_eq(|| dig(&fleet, "edge", &["echo.svc.mcp.internal"]), ip(&fleet, node));
        for address in [format!("{}:7007", ip(&fleet, node)), format!("{}:7777", ip(&fleet, "edge"))] {
            until_eq(|| converse(&address, b"ping"), Ok(b"ping".to_vec()));
            until_eq(|| is_echoed_by_udp(&address), true);
        }
        assert!(fleet.mcp(&["why", "echo"]).ok().contains("takes connections on port 7"));
    };
    check(&home);
    fleet.define("rival", &echo);
    fleet.mcp(&["plan", "rival"]).fails_with("belongs to the service echo");

    let away = if home == "hub" { "worker" } else { "hub" };
    fleet.mcp(&["migrate", "echo", "--to", away]).ok();
    check(away);
    fleet.mcp(&["stop", "echo"]).ok();
    assert_eq!(
        converse(&format!("{}:7007", ip(&fleet, away)), b""),
        Err(std::io::ErrorKind::ConnectionRefused)
    );
    assert_eq!(fleet.mcp(&["why", "echo"]).code, Some(1));
    fleet.mcp(&["undeploy", "echo"]).ok();
    assert_eq!(
        converse(&format!("{}:7777", ip(&fleet, "edge")), b""),
        Err(std::io::ErrorKind::ConnectionRefused)
    );
}

#[test]
#[ignore = "needs socat and dig"]
fn a_name_and_an_edge_lead_only_to_the_healthy_copies() {
    let fleet = Fleet::of_processes();
    let copy = fleet.component("db", "basename $(realpath ../..) > node; exec socat TCP4-LISTEN:$PORT,bind=$HOST,fork,reuseaddr 'SYSTEM:cat node'");
    let keys = "health = { exec = ['test', '!', '-e', 'ill'], interval = '100ms', retries = 1 }\nroutes = [{ port = 5432, mode = 'tcp', public = true }]";
    fleet.deploy("db", &format!("replicas = 2\n{copy}{keys}"));
    let names = || dig(&fleet, "edge", &["db.svc.mcp.internal"]);
    let ask = || String::from_utf8(converse(&format!("{}:5432", ip(&fleet, "edge")), b"").unwrap()).unwrap();
    until_eq(|| names().lines().count(), 2);
    until(|| [ask(), ask()], |[one, other]| one != other && !one.is_empty() && !other.is_empty());

    let ill = fleet.dir().join("hub/data/db/ill");
    fs::write(&ill, "").unwrap();
    until_eq(names, ip(&fleet, "worker"));
    until_eq(|| [ask(), ask(), ask()], ["worker\n"; 3]);
    fs::remove_file(ill).unwrap();
    until_eq(|| names().lines().count(), 2);
}

#[test]
#[ignore = "needs dig"]
fn every_service_and_node_has_a_name() {
    let fleet = Fleet::of_processes();
    fleet.deploy("quiet", &format!("node = 'worker'\n{}", fleet.component("main", IDLE)));
    until_eq(|| dig(&fleet, "hub", &["quiet.svc.mcp.internal"]), ip(&fleet, "worker"));
    until_eq(|| dig(&fleet, "hub", &["edge.node.svc.mcp.internal"]), ip(&fleet, "edge"));
    fleet.mcp(&["undeploy", "quiet"]).ok();
    until_eq(|| dig(&fleet, "hub", &["quiet.svc.mcp.internal"]), "");
}

#[test]
#[ignore = "needs root, sshd, git and socat"]
fn git_clones_over_ssh_through_the_edge() {
    let fleet = Fleet::of_processes();
    let home = fleet.home().display();
    let sh = |script: &str| {
        run(Command::new("sh").args(["-ec", script]).current_dir(fleet.home()).env("HOME", fleet.home()))
    };
    sh("mkdir -p /run/sshd; for key in host user; do ssh-keygen -q -t ed25519 -N '' -f $key; done
        git init -q origin; cd origin; head -c 3000000 /dev/urandom > noise; git add noise
        git -c user.name=ada -c user.email=ada@example.test commit -qm first")
    .ok();
    let sshd = format!(
        "exec /usr/sbin/sshd -D -e -f /dev/null -h {home}/host -o ListenAddress=$HOST:$PORT -o PidFile=none \
         -o AuthorizedKeysFile={home}/user.pub -o StrictModes=no -o UsePAM=no"
    );
    let route = "health.tcp = true\nroutes = [{ port = 2200, mode = 'tcp', public = true, public_port = 2222, hostname = 'git.example.test' }]";
    fleet.deploy("git", &(fleet.component("sshd", &sshd) + route));
    let ssh = "ssh -F /dev/null -i user -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null";
    sh(&format!(
        "GIT_SSH_COMMAND='{ssh}' git clone -q ssh://{}:2222{home}/origin copy; cmp origin/noise copy/noise",
        ip(&fleet, "edge")
    ))
    .ok();
    assert!(fleet.mcp(&["edge", "list"]).ok().contains("git.example.test:2222/tcp"));
}

on_each_engine!(forward_reaches_a_port_with_or_without_a_route_and_outlasts_a_deploy);
fn forward_reaches_a_port_with_or_without_a_route_and_outlasts_a_deploy(engine: &mut Engine) {
    let fleet = Fleet::on(engine);
    let app = fleet.component("app", "exec nc -ll -p 7 -e cat");
    fleet.deploy("app", &(app.clone() + "health = { exec = ['sh', '-c', 'nc localhost 7 </dev/null'] }"));
    fleet.mcp(&["forward", "app", "0:8"]).fails_with("cannot reach port 8 of app");
    let forward = fleet.mcp_in_background(&["forward", "app", "0:7"]);
    let said = until(|| forward.stdout(), |said| said.ends_with('\n'));
    let address = said.split(' ').next().unwrap();
    assert!(address.starts_with("127.0.0.1:"), "{said}");

    let bytes = Vec::from_iter((0..3_000_000).map(|number| (number % 251) as u8));
    assert!(converse(address, &bytes) == Ok(bytes.clone()));
    fleet.deploy(
        "app",
        &(app + "health.tcp = true\nroutes = [{ port = 7007, mode = 'tcp', container_port = 7 }]"),
    );
    assert!(converse(address, &bytes) == Ok(bytes.clone()));
    assert!(fleet.mcp(&["audit", "app"]).ok().contains("connected to port 7 of app"));
}
