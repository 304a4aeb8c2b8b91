//! A master with its member of etcd, on a machine that is no node, so that it can be cut off by itself.

use std::{fs, path::PathBuf, process::Command};

use crate::{Background, Network, Signal, program, run, signal};

pub struct MasterHost {
    /// The master and its etcd.
    running: [Option<Background>; 2],
    pub name: &'static str,
    pub ip: String,
    pub dir: PathBuf,
    network: Network,
}

impl MasterHost {
    /// `network` has the address.
    pub(crate) fn new(name: &'static str, ip: String, dir: PathBuf, network: Network) -> Self {
        Self { running: [None, None], name, ip, dir, network }
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(program("mcp-master"));
        command.args(arguments).arg("-c").arg(self.dir.join("mcp-master.toml"));
        command
    }

    /// Returns the first admin's command to log in.
    pub(crate) fn make_fleet(&self) -> String {
        let address = format!("--address={}:9555", self.ip);
        run(self.command(&["init", "--admin=ada", &address]).arg("--state-dir").arg(&self.dir)).ok()
    }

    pub(crate) fn copy_from(&self, first: &Self) {
        let config = fs::read_to_string(first.dir.join("mcp-master.toml")).unwrap();
        fs::create_dir_all(self.dir.join("keys")).unwrap();
        let config = config
            .replace(&first.ip, &self.ip)
            .replace(&format!("/{}/", first.name), &format!("/{}/", self.name));
        fs::write(self.dir.join("mcp-master.toml"), config).unwrap();
        fs::copy(first.dir.join("keys/secrets.key"), self.dir.join("keys/secrets.key")).unwrap();
    }

    pub(crate) fn enlist(&self, members: &str) {
        run(&mut self.command(&["enlist", self.name, "--members", members, "--token=test"])).ok();
    }

    /// Whichever of the two is not running.
    pub fn start(&mut self) {
        for (index, verb) in ["server", "etcd"].into_iter().enumerate() {
            if self.running[index].is_none() {
                self.running[index] =
                    Some(self.network.inside(|| Background::start(&mut self.command(&[verb]))));
            }
        }
    }

    /// These three with SIGKILL.
    pub fn kill(&mut self) {
        self.running = [None, None];
    }

    pub fn kill_master(&mut self) {
        self.running[0] = None;
    }

    pub fn kill_etcd(&mut self) {
        self.running[1] = None;
    }

    /// To both.
    pub fn signal(&self, which: Signal) {
        self.running.iter().flatten().for_each(|daemon| signal(daemon.pid(), which));
    }

    pub fn log(&self) -> String {
        self.running[0].as_ref().map(Background::stderr).unwrap_or_default()
    }
}
