//! An etcd of one member with its default settings, as a cluster that exists.

use std::process::Command;

use tempfile::TempDir;

use crate::{Background, Ran, free_port, run, until};

pub struct Etcd {
    _server: Background,
    _data: TempDir,
    pub port: u16,
}

impl Etcd {
    pub fn start() -> Self {
        let (data, port) = (tempfile::tempdir().unwrap(), free_port());
        let [client, peer] = [port, free_port()].map(|port| format!("http://127.0.0.1:{port}"));
        let mut command = Command::new("etcd");
        command.current_dir(data.path()).args([
            "--listen-client-urls",
            &client,
            "--advertise-client-urls",
            &client,
        ]);
        command.args(["--listen-peer-urls", &peer, "--initial-advertise-peer-urls", &peer]);
        let server = Background::start(command.args(["--initial-cluster", &format!("default={peer}")]));
        let etcd = Self { _server: server, _data: data, port };
        until(|| etcd.ctl(&["endpoint", "health"]), |ran| ran.code == Some(0));
        etcd
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    pub fn ctl(&self, arguments: &[&str]) -> Ran {
        run(Command::new("etcdctl").args(["--endpoints", &self.url()]).args(arguments))
    }
}
