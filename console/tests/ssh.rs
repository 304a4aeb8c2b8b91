//! The console as it is mostly used: through a real sshd.

use std::{fs, net::TcpStream, path::PathBuf, process::Command};

use mcp_testkit::{Background, Fleet, Signal, Terminal, free_port, is_alive, program, run, signal, until_eq};

use crate::driver::{IDLE, Operator, number_in, open_with, wait_for};

/// On loopback, with keys and a configuration of its own.
struct Sshd {
    _server: Background,
    dir: PathBuf,
    port: u16,
}

impl Sshd {
    fn start(fleet: &Fleet) -> Self {
        let (dir, port) = (fleet.home().to_owned(), free_port());
        for key in ["host", "user"] {
            run(Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(dir.join(key)))
                .ok();
        }
        let home = dir.display();
        let settings = format!(
            "ListenAddress 127.0.0.1:{port}\nHostKey {home}/host\nAuthorizedKeysFile {home}/user.pub\nPidFile none\n\
             StrictModes no\nUsePAM no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
        );
        fs::write(dir.join("sshd_config"), settings).unwrap();
        let host_key = fs::read_to_string(dir.join("host.pub")).unwrap();
        fs::write(dir.join("known_hosts"), format!("[127.0.0.1]:{port} {host_key}")).unwrap();
        // As root, sshd wants this empty folder, which only its service makes.
        let _ = fs::create_dir("/run/sshd");
        let server = Background::start(
            Command::new("/usr/sbin/sshd").args(["-D", "-e", "-f"]).arg(dir.join("sshd_config")),
        );
        until_eq(|| TcpStream::connect(("127.0.0.1", port)).map(drop).map_err(|_| server.stderr()), Ok(()));
        Self { _server: server, dir, port }
    }

    fn log_in(&self, fleet: &Fleet) -> Terminal {
        let (home, config, console) =
            (self.dir.display(), fleet.dir().join("mcp.toml"), program("mcp-console"));
        let remote = format!(
            "echo $$ > {home}/pid; exec env HOME={home} LC_ALL=C.UTF-8 {} --config {}",
            console.display(),
            config.display()
        );
        let options = format!(
            "-t -F none -p {} -i {home}/user -o IdentitiesOnly=yes -o IdentityAgent=none -o BatchMode=yes \
             -o UserKnownHostsFile={home}/known_hosts 127.0.0.1",
            self.port
        );
        open_with(Command::new("ssh").args(options.split(' ')).arg(remote))
    }
}

#[test]
#[ignore = "needs sshd and root"]
fn a_deploy_outlives_a_cut_connection_and_is_in_the_events_at_the_next_login() {
    let fleet = Fleet::of_processes();
    let gate = fleet.home().join("gate");
    // The old version takes as long to stop as the test likes, which holds the deploy half way.
    let lingering = format!("trap '{}; exit' TERM; echo old; while :; do sleep 0.1; done", wait_for(&gate));
    fleet.deploy("app", &fleet.component("main", &lingering).replace("'1s'", "'2m'"));
    fleet.define("app", &fleet.component("main", IDLE));
    let sshd = Sshd::start(&fleet);

    let mut session = sshd.log_in(&fleet);
    let console = number_in(&fleet.home().join("pid"));
    session.until_line(&["app", "changed since deployed"]);
    session.until_line(&["main", "old"]);
    session.confirm("d", "Deploy app?");
    session.until_line(&["app", "deploying", "◐stop"]);
    signal(session.pid(), Signal::KILL);
    until_eq(|| is_alive(console), false);
    fs::write(gate, "").unwrap();

    let mut session = sshd.log_in(&fleet);
    session.until_line(&["main", "ready"]);
    session.until_line(&["app", "running"]);
    session.press("5z");
    session.until(|screen| screen.lines().filter(|line| line.contains("deployed app")).count() == 2);
    session.press("q");
    assert_eq!(session.until_exit(), 0);
}
