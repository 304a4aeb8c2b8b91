//! Debian machines that boot systemd, on a network of the test's own, with an operator's machine beside them.

mod delay;
mod machine;
mod manual;
mod network;
mod ssh;

use std::{
    fs,
    net::{Ipv4Addr, TcpStream},
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use serde_json::{Value, json};
use tempfile::TempDir;

pub use machine::{Debian, Machine, Uplink};
pub use network::Wiring;

use crate::{Background, Engine, IMAGE, Ran, program, run, until};

/// For a step that installs packages or shuts a machine down.
const LONG_DEADLINE: Duration = Duration::from_secs(300);

const REGISTRY_PORT: u16 = 5000;

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}

/// The calling thread is the operator's machine, and is on every network. Drop the machines first.
pub struct Rig {
    _registry: Background,
    /// The operator's podman.
    pub engine: Engine,
    wiring: Wiring,
    home: TempDir,
}

impl Rig {
    pub fn new(wiring: Wiring) -> Self {
        let (engine, home) = (Engine::podman(), tempfile::tempdir().unwrap());
        wiring.make_switch();
        let rig = Self { _registry: start_registry(home.path()), engine, wiring, home };
        rig.publish(IMAGE, "library/busybox:1.37");
        rig
    }

    /// Boots a fresh machine, which has the package in root's home. Its addresses end in `number`.
    pub fn machine(&self, name: &str, number: u8, debian: Debian) -> Machine {
        let machine = Machine::new(name, number, debian, self.wiring, Uplink::Direct);
        machine.bring_package();
        machine
    }

    /// Where the machines find their resolver and their mirror of Docker Hub.
    pub fn gateway(&self) -> Ipv4Addr {
        self.wiring.gateway()
    }

    /// Puts one of the operator's images where the machines pull `docker.io/<name>` from.
    pub fn publish(&self, image: &str, name: &str) {
        self.engine.run(&["push", "--quiet", image, &format!("{}/{name}", Engine::REGISTRY)]).ok();
    }

    /// The operator's home, and current folder.
    pub fn home(&self) -> &Path {
        self.home.path()
    }

    pub fn config_dir(&self) -> PathBuf {
        self.home().join(".config/mcp")
    }

    /// A program on the operator's machine.
    pub fn command(&self, name: impl AsRef<std::ffi::OsStr>) -> Command {
        let path =
            format!("{}/bin:{}:/usr/sbin:/usr/bin:/sbin:/bin", self.home().display(), program("").display());
        let mut command = Command::new(name);
        command.current_dir(self.home());
        // One by one, since a `Terminal` can't see `env_clear`.
        for (name, _) in std::env::vars_os().filter(|(name, _)| name != "TERM" && name != "LANG") {
            command.env_remove(name);
        }
        command.env("HOME", self.home()).env("PATH", path).envs(self.engine.environment());
        command
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> Ran {
        Background::start(self.command("bash").args(["-ec", script])).finish_within(LONG_DEADLINE)
    }

    #[track_caller]
    pub fn mcp(&self, arguments: &[&str]) -> Ran {
        Background::start(self.command(program("mcp")).args(arguments)).finish_within(LONG_DEADLINE)
    }

    /// Writes a definition. `rest` is all that follows its name.
    pub fn define(&self, service: &str, rest: &str) {
        let folder = self.config_dir().join("services");
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(format!("{service}.toml")), format!("name = '{service}'\n{rest}")).unwrap();
    }

    #[track_caller]
    pub fn deploy(&self, service: &str, rest: &str) {
        self.define(service, rest);
        self.mcp(&["deploy", service]).ok();
    }

    /// What a listing prints with `--json`, or nothing while the master is away.
    pub fn list(&self, arguments: &[&str]) -> Vec<Value> {
        serde_json::from_str(&self.mcp(&[arguments, &["--json"]].concat()).stdout).unwrap_or_default()
    }

    /// A node's row in `mcp node list --json`, or null.
    pub fn node(&self, name: &str) -> Value {
        self.list(&["node", "list"]).into_iter().find(|node| node["name"] == name).unwrap_or_default()
    }
}

fn start_registry(home: &Path) -> Background {
    let settings = json!({
        "version": "0.1",
        "http": { "addr": format!("0.0.0.0:{REGISTRY_PORT}") },
        "storage": { "filesystem": { "rootdirectory": home.join("registry") } },
    });
    fs::write(home.join("registry.yml"), settings.to_string()).unwrap();
    let registry =
        Background::start(Command::new("docker-registry").arg("serve").arg(home.join("registry.yml")));
    until(|| (TcpStream::connect(Engine::REGISTRY).is_ok(), registry.stderr()), |(is_up, _)| *is_up);
    registry
}

fn ip(arguments: &str) {
    run(Command::new("ip").args(arguments.split(' '))).ok();
}
