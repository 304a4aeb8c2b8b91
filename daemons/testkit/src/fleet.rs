//! A local fleet, driven through the real `mcp`.

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use mcp_proto::{
    dial::{self, Bearer, Connection, Peer},
    tls,
};
use serde_json::Value;
use tempfile::TempDir;

use crate::{Background, Engine, IMAGE, Ran, Signal, is_alive, program, run, signal, until, until_eq};

pub struct Fleet {
    home: TempDir,
    environment: Vec<(&'static str, OsString)>,
    /// What `mcp local up --json` said last.
    pub summary: Value,
    /// How a component is written on this fleet's runtime.
    runtime_key: String,
}

impl Fleet {
    /// Not started yet. It has a home folder of its own, in which it is the default local fleet.
    pub fn prepare() -> Self {
        let home = tempfile::tempdir().unwrap();
        let mut environment = vec![("HOME", home.path().into()), ("USER", "ada".into())];
        environment.extend(
            ["XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_DATA_HOME"].map(|name| (name, home.path().into())),
        );
        // A socket that is not there keeps the agents away from any engine of this machine's.
        environment.push(("CONTAINER_HOST", format!("unix://{}/no-engine", home.path().display()).into()));
        Self { home, environment, summary: Value::Null, runtime_key: "runtime = 'process'".into() }
    }

    /// With no engine and no examples.
    pub fn of_processes() -> Self {
        let mut fleet = Self::prepare();
        fleet.up_with(&["--no-examples", "--runtime", "process"]);
        fleet
    }

    /// With no examples. Drop it before `engine`.
    pub fn on(engine: &Engine) -> Self {
        Self::on_with(engine, &[])
    }

    pub fn on_with(engine: &Engine, options: &[&str]) -> Self {
        let mut fleet = Self::prepare();
        fleet.set_env("CONTAINER_HOST", format!("unix://{}", engine.socket().display()));
        fleet.runtime_key = format!("image = '{IMAGE}'");
        fleet.up_with(&[&["--no-examples", "--runtime", "engine"], options].concat());
        fleet
    }

    /// For every program that is started from here on.
    pub fn set_env(&mut self, name: &'static str, value: impl Into<OsString>) {
        self.environment.push((name, value.into()));
    }

    pub fn home(&self) -> &Path {
        self.home.path()
    }

    pub fn dir(&self) -> PathBuf {
        self.home().join("mcp/local")
    }

    #[track_caller]
    pub fn up_with(&mut self, options: &[&str]) {
        self.summary = self.mcp(&[&["local", "up", "--json"], options].concat()).json();
    }

    /// Starts again whatever has died.
    #[track_caller]
    pub fn up(&mut self) {
        self.up_with(&["--no-examples"]);
    }

    /// One of MCP's programs, in this fleet's environment.
    pub fn command(&self, name: &str) -> Command {
        let mut command = Command::new(program(name));
        command.env_remove("MCP_CONFIG").env_remove("DOCKER_HOST").envs(self.environment.iter().cloned());
        command
    }

    #[track_caller]
    pub fn mcp(&self, arguments: &[&str]) -> Ran {
        run(self.command("mcp").args(arguments))
    }

    pub fn mcp_in_background(&self, arguments: &[&str]) -> Background {
        Background::start(self.command("mcp").args(arguments))
    }

    /// A `[[components]]` table that runs a shell script, on this fleet's runtime. Keys may follow it.
    pub fn component(&self, name: &str, script: &str) -> String {
        let (runtime, script) = (&self.runtime_key, Value::from(script));
        format!(
            "\n[[components]]\nname = '{name}'\n{runtime}\nstop_timeout = '1s'\ncmd = ['sh', '-c', {script}]\n"
        )
    }

    /// Writes a definition. `rest` is all that follows its name.
    pub fn define(&self, service: &str, rest: &str) -> PathBuf {
        let file = self.dir().join(format!("services/{service}.toml"));
        fs::write(&file, format!("name = '{service}'\n{rest}")).unwrap();
        file
    }

    #[track_caller]
    pub fn deploy(&self, service: &str, rest: &str) -> String {
        self.define(service, rest);
        self.mcp(&["deploy", service]).ok()
    }

    /// A component's row in `mcp ps --json`, or null.
    pub fn row(&self, service: &str, component: &str) -> Value {
        let rows = self.mcp(&["ps", "--json"]).json();
        let is_it = |row: &&Value| row["service"] == service && row["component"] == component;
        rows.as_array().unwrap().iter().find(is_it).cloned().unwrap_or_default()
    }

    #[track_caller]
    pub fn until_state(&self, service: &str, component: &str, state: &str) -> Value {
        until(|| self.row(service, component), |row| row["state"] == state)
    }

    /// A node's entry in the summary.
    pub fn node(&self, name: &str) -> &Value {
        self.summary["nodes"].as_array().unwrap().iter().find(|node| node["name"] == name).unwrap()
    }

    /// `daemon` is "master", or a node and one of its daemons, as in "hub/agent" or "edge/proxy".
    pub fn pid(&self, daemon: &str) -> u32 {
        let pid = match daemon.split_once('/') {
            Some((node, daemon)) => &self.node(node)[format!("{daemon}_pid")],
            None => &self.summary[daemon]["pid"],
        };
        pid.as_u64().unwrap().try_into().unwrap()
    }

    /// With SIGKILL. Returns once it is gone.
    pub fn kill(&self, daemon: &str) {
        signal(self.pid(daemon), Signal::KILL);
        until_eq(|| is_alive(self.pid(daemon)), false);
    }

    /// Changes a file in the fleet's folder, such as a daemon's configuration.
    pub fn edit(&self, file: &str, edit: impl FnOnce(String) -> String) {
        let file = self.dir().join(file);
        fs::write(&file, edit(fs::read_to_string(&file).unwrap())).unwrap();
    }

    /// gRPC to "master" or to a node's agent, with the token in this file of the fleet's folder.
    pub async fn dial(&self, daemon: &str, token: &str) -> Connection {
        self.dial_with(daemon, dial::read_token(&self.dir().join(token)).unwrap()).await
    }

    pub async fn dial_with(&self, daemon: &str, token: String) -> Connection {
        let entry = if daemon == "master" { &self.summary["master"] } else { self.node(daemon) };
        let address = entry["address"].as_str().unwrap().parse().unwrap();
        let roots = tls::roots(Some(&self.dir().join("ca.pem"))).unwrap().into();
        Peer::master(vec![address], roots).dial(Bearer::of(token)).await.unwrap().0
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let folders = fs::read_dir(self.dir()).into_iter().flatten().flatten();
            let files =
                folders.flat_map(|folder| fs::read_dir(folder.path()).into_iter().flatten().flatten());
            for log in
                files.map(|file| file.path()).filter(|path| path.extension().is_some_and(|it| it == "log"))
            {
                let text = fs::read_to_string(&log).unwrap_or_default();
                let lines: Vec<_> = text
                    .lines()
                    .filter(|line| !line.contains(" INFO ") && !line.contains("rafthttp/"))
                    .collect();
                eprintln!("--- {}\n{}", log.display(), lines[lines.len().saturating_sub(8)..].join("\n"));
            }
        }
        let _ = self.command("mcp").args(["local", "down"]).output();
    }
}
