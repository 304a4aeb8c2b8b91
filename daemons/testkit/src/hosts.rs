//! A fleet of real hosts: a network namespace and a podman each, set up with the commands in the manual.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    os::fd::AsRawFd,
    path::PathBuf,
    process::Command,
};

use nix::sched::{CloneFlags, setns, unshare};
use serde_json::Value;
use tempfile::TempDir;

use crate::{Background, Engine, MasterHost, Network, Ran, Signal, program, run, until};

const NAMES: [(&str, &str); 3] = [("oak", "master"), ("elm", "worker"), ("gate", "edge")];

fn shell(script: &str) {
    run(Command::new("sh").args(["-ec", script])).ok();
}

pub struct Host {
    /// By program. Dropped, and so killed, before podman.
    daemons: BTreeMap<&'static str, Background>,
    pub podman: Engine,
    pub dir: PathBuf,
    /// Its own on the overlay, and its fallback.
    pub addresses: [String; 2],
}

impl Host {
    /// One of the daemons, with this host's configuration for it.
    pub fn command(&self, name: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new(program(name));
        command.args(arguments).arg("-c").arg(self.dir.join(format!("{name}.toml")));
        command.env("CONTAINER_HOST", format!("unix://{}", self.podman.socket().display()));
        command
    }

    /// Whatever `work` starts is on this host.
    pub fn inside<T>(&self, work: impl FnOnce() -> T) -> T {
        self.podman.enter();
        let value = work();
        self.podman.leave();
        value
    }

    pub fn start(&mut self, name: &'static str) {
        self.kill(name);
        let daemon = self.inside(|| Background::start(&mut self.command(name, &["server"])));
        self.daemons.insert(name, daemon);
    }

    /// With SIGKILL.
    pub fn kill(&mut self, name: &str) {
        self.daemons.remove(name);
    }
}

/// `oak` is the master's, `elm` a worker and `gate` an edge. The calling thread is the operator's machine,
/// in the namespace that holds the bridge.
pub struct Hosts {
    pub all: BTreeMap<&'static str, Host>,
    /// Empty if the master is on `oak`.
    pub masters: Vec<MasterHost>,
    pub home: TempDir,
    outer_network: File,
}

impl Hosts {
    /// Needs root.
    pub fn start() -> Self {
        Self::with_masters(&[])
    }

    /// On etcd, and each on a machine of its own.
    pub fn with_three_masters() -> Self {
        Self::with_masters(&["one", "two", "three"])
    }

    fn with_masters(masters: &[&'static str]) -> Self {
        let outer_network = File::open("/proc/thread-self/ns/net").unwrap();
        unshare(CloneFlags::CLONE_NEWNET).expect("this test needs root; run deploy/test");
        shell(
            "ip link set lo up; ip link add overlay type bridge; ip address add 100.64.0.254/10 dev overlay; ip link set overlay up",
        );
        shell(
            "nft 'add table bridge faults; add chain bridge faults cut { type filter hook prerouting priority 0; }'",
        );
        let switch = File::open("/proc/thread-self/ns/net").unwrap();
        let switch_path = format!("/proc/{}/fd/{}", std::process::id(), switch.as_raw_fd());

        let mut hosts = Self {
            all: BTreeMap::new(),
            masters: Vec::new(),
            home: tempfile::tempdir().unwrap(),
            outer_network,
        };
        for (number, (name, _)) in (1..).zip(NAMES) {
            let (podman, addresses) =
                (Engine::podman(), [64, 65].map(|network| format!("100.{network}.0.{number}")));
            let [own, fallback] = &addresses;
            shell(&format!(
                "ip link add eth0 type veth peer name {name} netns {switch_path}; ip link set eth0 up
                 ip address add {own}/16 dev eth0; ip address add {fallback}/16 dev eth0"
            ));
            podman.leave();
            shell(&format!("ip link set {name} master overlay up"));
            hosts.all.insert(
                name,
                Host { daemons: BTreeMap::new(), podman, dir: hosts.home.path().join(name), addresses },
            );
        }
        for (number, name) in (11..).zip(masters) {
            let (network, ip) = (Network::make(), format!("100.64.0.{number}"));
            let wire = format!(
                "ip link add eth0 type veth peer name {name} netns {switch_path}; ip link set eth0 up"
            );
            network.inside(|| shell(&format!("{wire}; ip address add {ip}/10 dev eth0")));
            shell(&format!("ip link set {name} master overlay up"));
            hosts.masters.push(MasterHost::new(name, ip, hosts.home.path().join(name), network));
        }
        shell("ip address add 100.65.0.254/16 dev overlay");
        hosts.set_up();
        hosts
    }

    fn set_up(&mut self) {
        let options = |host: &Host, port: u16, state: &str| {
            let addresses = host.addresses.iter().map(|ip| format!("--address={ip}:{port}"));
            Vec::from_iter(addresses.chain([format!("--state-dir={}", host.dir.join(state).display())]))
        };
        let last_word = |line: String| line.split_whitespace().last().unwrap().to_owned();
        let invite = last_word(match self.masters.split_first() {
            None => {
                let oak = self.host("oak");
                let init = || {
                    run(oak
                        .command("mcp-master", &["init", "--admin=ada"])
                        .args(options(oak, 9555, "master")))
                };
                let login = oak.inside(init).ok();
                oak.start("mcp-master");
                login
            }
            Some((first, others)) => {
                let login = first.make_fleet();
                others.iter().for_each(|other| other.copy_from(first));
                let members = Vec::from_iter(
                    self.masters.iter().map(|it| format!("{}=https://{}:9558", it.name, it.ip)),
                );
                self.masters.iter().for_each(|master| master.enlist(&members.join(",")));
                self.heal();
                login
            }
        });
        until(|| self.mcp(&["login", &invite]), |login| login.code == Some(0));
        until(
            || self.mcp(&["master", "list"]),
            |it| it.stdout.matches(" healthy ").count() >= self.masters.len(),
        );

        for (name, role) in NAMES {
            let (invite, host) =
                (last_word(self.mcp(&["node", "invite", name, "--role", role]).ok()), self.host(name));
            let mut join = host.command("mcp-agent", &["join", &invite]);
            // The edge is left to find its own address.
            join.args(options(host, 9444, "agent").split_off(if role == "edge" { 2 } else { 0 }))
                .arg("--data-root")
                .arg(host.dir.join("srv"));
            let said = host.inside(|| run(&mut join)).ok();
            assert!(!said.contains("PROBLEM"), "{said}");
            host.start("mcp-proxy");
            host.start("mcp-agent");
        }
        self.until_healthy();
    }

    pub fn host(&mut self, name: &str) -> &mut Host {
        self.all.get_mut(name).unwrap()
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(program("mcp"));
        command
            .args(arguments)
            .env_remove("MCP_CONFIG")
            .envs(["XDG_CONFIG_HOME", "XDG_STATE_HOME"].map(|name| (name, self.home.path())));
        command
    }

    #[track_caller]
    pub fn mcp(&self, arguments: &[&str]) -> Ran {
        run(&mut self.command(arguments))
    }

    pub fn define(&self, service: &str, rest: &str) {
        fs::write(
            self.home.path().join(format!("mcp/services/{service}.toml")),
            format!("name = '{service}'\n{rest}"),
        )
        .unwrap();
    }

    /// A node's row in `mcp node list --json`, or null.
    pub fn node(&self, name: &str) -> Value {
        let nodes: Value =
            serde_json::from_str(&self.mcp(&["node", "list", "--json"]).stdout).unwrap_or_default();
        nodes.as_array().into_iter().flatten().find(|node| node["name"] == name).cloned().unwrap_or_default()
    }

    #[track_caller]
    pub fn until_healthy(&self) {
        until(
            || self.mcp(&["node", "list"]),
            |listed| listed.stdout.matches(" healthy ").count() == 3 && !listed.stderr.contains(" is "),
        );
    }

    /// Silently drops every packet to or from these addresses, on the bridge.
    pub fn cut(&self, addresses: &[String]) {
        for address in addresses {
            shell(&format!(
                "nft 'add rule bridge faults cut ip saddr {address} drop; add rule bridge faults cut ip daddr {address} drop'"
            ));
        }
    }

    /// The same, but only between one address and the others.
    pub fn cut_between(&self, one: &str, others: &[String]) {
        for (from, to) in others.iter().flat_map(|other| [(one, &**other), (other, one)]) {
            shell(&format!("nft 'add rule bridge faults cut ip saddr {from} ip daddr {to} drop'"));
        }
    }

    pub fn mend_links(&self) {
        shell("nft flush chain bridge faults cut");
    }

    /// That, and every master and its etcd run again.
    pub fn heal(&mut self) {
        self.mend_links();
        for master in &mut self.masters {
            master.signal(Signal::CONT);
            master.start();
        }
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        for (name, host) in self.all.iter().filter(|_| std::thread::panicking()) {
            for (program, log) in host.daemons.iter().map(|(program, daemon)| (program, daemon.stderr())) {
                let lines: Vec<_> = log.lines().collect();
                eprintln!("--- {program} on {name}\n{}", lines[lines.len().saturating_sub(8)..].join("\n"));
            }
        }
        for master in self.masters.drain(..).filter(|_| std::thread::panicking()) {
            let log = master.log();
            eprintln!(
                "--- the master {}\n{}",
                master.name,
                &log[log.floor_char_boundary(log.len().saturating_sub(2500))..]
            );
        }
        self.all.clear();
        let _ = setns(&self.outer_network, CloneFlags::CLONE_NEWNET);
    }
}
