//! The local fleet, and the commands that need none.

use std::{
    fs,
    net::{TcpListener, TcpStream},
    os::unix::{fs::PermissionsExt, net::UnixDatagram},
};

use mcp_testkit::{Background, DEADLINE, Fleet, is_alive, until};

#[test]
fn with_no_engine_the_examples_run_as_processes_and_their_state_survives_a_stop() {
    let mut fleet = Fleet::prepare();
    let up = fleet.mcp(&["local", "up"]);
    assert!(up.stderr.contains("services run as host processes: $CONTAINER_HOST"), "{up:?}");
    fleet.up();
    assert_eq!(fleet.summary["runtime"], "process");
    until(|| fleet.mcp(&["logs", "hello"]).ok(), |log| log.contains("GET /health 200"));
    let nodes = fleet.mcp(&["node", "list", "--json"]).json();
    let roles: Vec<_> =
        nodes.as_array().unwrap().iter().map(|it| [&it["name"], &it["role"], &it["status"]]).collect();
    assert_eq!(
        roles,
        [["edge", "edge", "healthy"], ["hub", "master", "healthy"], ["worker", "worker", "healthy"]]
    );
    for secret in
        ["token", "hub/token", "hub/tls.key", "master/state/keys/root.key", "master/state/master.db"]
    {
        assert_eq!(
            fs::metadata(fleet.dir().join(secret)).unwrap().permissions().mode() & 0o777,
            0o600,
            "{secret}"
        );
    }

    let (master, agent) = (fleet.pid("master"), fleet.pid("hub/agent"));
    fleet.kill("hub/agent");
    fleet.up();
    assert!(fleet.pid("master") == master && fleet.pid("hub/agent") != agent);

    fleet.mcp(&["stop", "primes"]).ok();
    fleet.mcp(&["local", "down"]).ok();
    assert!(!is_alive(master) && !is_alive(fleet.pid("hub/agent")));
    let processes = fs::read_dir("/proc").unwrap().flatten();
    let in_fleet = processes
        .filter(|it| fs::read_link(it.path().join("cwd")).is_ok_and(|cwd| cwd.starts_with(fleet.dir())));
    assert_eq!(in_fleet.count(), 0);
    fleet.mcp(&["ps"]).fails_with("`mcp local up` to try one here");

    fleet.up_with(&[]);
    fleet.until_state("hello", "web", "running");
    assert_eq!(fleet.row("primes", "search")["state"], "stopped");
}

#[test]
fn a_fleet_that_cannot_start_says_why_and_leaves_nothing_running() {
    let fleet = Fleet::of_processes();
    fleet.mcp(&["local", "down"]).ok();
    fleet.mcp(&["local", "up", "--runtime", "engine"]).fails_with("was made with --runtime process");
    let _taken = std::net::TcpListener::bind(fleet.node("edge")["address"].as_str().unwrap()).unwrap();
    fleet.mcp(&["local", "up"]).fails_with("cannot listen on");
    fleet.mcp(&["ps"]).fails_with("there is no fleet");
}

#[test]
fn check_reports_every_file_and_prints_the_defaults() {
    let fleet = Fleet::prepare();
    let (bad, good) = (fleet.home().join("bad.toml"), fleet.home().join("good.toml"));
    fs::write(&bad, "name = 'bad'\nteir = 'core'\n").unwrap();
    fs::write(&good, "\u{feff}name = 'good'\r\n[[components]]\r\nname = 'web'\r\nimage = 'nginx'\r\n")
        .unwrap();
    let (bad, good) = (bad.to_str().unwrap(), good.to_str().unwrap());

    let checked = fleet.mcp(&["check", bad, good]).fails_with("did you mean \"tier\"?");
    assert!(
        checked.stderr.contains("bad.toml:2:1") && checked.stdout.ends_with("good.toml: ok\n"),
        "{checked:?}"
    );
    let printed = &fleet.mcp(&["check", "--json", good]).json()[0];
    assert_eq!([&printed["tier"], &printed["components"][0]["restart"]], ["worker", "unless-stopped"]);
    assert_eq!(printed["active"], true);
}

#[test]
fn each_daemon_tells_systemd_that_it_is_ready_only_once_it_listens() {
    let fleet = Fleet::of_processes();
    let ip = fleet.node("hub")["address"].as_str().unwrap().split(':').next().unwrap().to_owned();
    fleet.mcp(&["local", "down"]).ok();
    // As `init` and `join` write them: a port alone, and the address elsewhere.
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let port_alone = |text: String, usual| text.replacen(&format!("{ip}:{usual}"), &format!(":{port}"), 1);
    fleet.edit("master/mcp-master.toml", |text| {
        port_alone(text, 9555)
            + &format!(
                "
[master]
addresses = ['{ip}:{port}']
"
            )
    });
    fleet.edit("hub/mcp-agent.toml", |text| {
        port_alone(text, 9444).replace(
            "[agent]",
            &format!(
                "[agent]
address = '{ip}:{port}'"
            ),
        )
    });
    let path = fleet.home().join("notify");
    let systemd = UnixDatagram::bind(&path).unwrap();
    systemd.set_read_timeout(Some(DEADLINE)).unwrap();
    for (name, folder, port) in
        [("mcp-master", "master", port), ("mcp-agent", "hub", port), ("mcp-proxy", "hub", 9053)]
    {
        let config = fleet.dir().join(folder).join(format!("{name}.toml"));
        let _daemon = Background::start(
            fleet.command(name).args(["server", "-c"]).arg(config).env("NOTIFY_SOCKET", &path),
        );
        let mut message = [0; 64];
        systemd.recv(&mut message).unwrap();
        assert!(message.starts_with(b"READY=1"), "{name}");
        assert!(TcpStream::connect((ip.as_str(), port)).is_ok(), "{name}");
    }
}

#[test]
fn the_manuals_definitions_are_valid() {
    let pages = [
        include_str!("../../README.md"),
        include_str!("../../docs/definitions.md"),
        include_str!("../../docs/routes.md"),
    ];
    for page in pages {
        let example = page.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
        assert_eq!(mcp_definition::Definition::parse("example".as_ref(), example).unwrap().warnings, []);
    }
}
