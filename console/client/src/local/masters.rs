//! A local fleet's masters and, where there are several, their members of etcd.

use anyhow::{Context, Result, ensure};
use mcp_proto::files;

use super::{
    LocalFleet, MasterSummary,
    daemon::{self, Daemon, until},
    layout::{NODES, Plan, master_folder},
};

const SECRETS_KEY: &str = "state/keys/secrets.key";

pub fn check_count(count: usize) -> Result<()> {
    ensure!(
        [1, NODES.len()].contains(&count),
        "a local fleet has one master or three; two survive the loss of neither"
    );
    if count > 1 {
        daemon::on_path("etcd")
            .context("several masters need etcd 3.4 or later; install it, such as Debian's etcd-server")?;
    }
    Ok(())
}

impl LocalFleet {
    /// `index` is that of its node.
    pub(super) fn master(&self, index: usize) -> Daemon {
        Daemon::new(self.dir.join(master_folder(index)), "mcp-master")
    }

    pub(super) fn etcd(&self, index: usize) -> Daemon {
        Daemon::new(self.dir.join(master_folder(index)), "etcd")
    }

    /// The first master has made the fleet's keys.
    pub(super) async fn start_masters(&self, plan: &Plan) -> Result<Vec<Daemon>> {
        let (first, all) = (self.master(0), 0..plan.masters);
        let members = all.clone().map(|index| {
            let address = plan.master_address(index);
            format!("{}=https://{}:{}", NODES[index].name, address.ip(), address.port() + 3)
        });
        let (members, mut started) = (Vec::from_iter(members).join(","), Vec::new());
        for index in all.clone() {
            let (master, etcd) = (self.master(index), self.etcd(index));
            if plan.masters > 1 && etcd.process().is_none() {
                let key = files::read_text(&first.folder.join(SECRETS_KEY))?;
                files::write_atomically(&master.folder.join(SECRETS_KEY), key, files::PRIVATE)?;
                let options = [NODES[index].name, "--members", &members, "--token", &plan.id];
                daemon::run(master.command("enlist")?.args(options)).await?;
                etcd.start(master.command("etcd")?.as_std_mut())?;
            }
            if master.process().is_none() {
                let host = plan.master_address(index).ip().to_string();
                daemon::run(first.command("provision")?.arg(&master.folder).args(["--host", &host])).await?;
                master.serve()?;
            }
            started.extend([master].into_iter().chain((plan.masters > 1).then_some(etcd)));
        }
        let listen = || {
            all.clone()
                .try_for_each(|index| std::net::TcpStream::connect(plan.master_address(index)).map(drop))
        };
        until(&started, async || Ok(listen()?)).await?;
        Ok(started)
    }

    pub(super) fn master_summary(&self, plan: &Plan, index: usize) -> MasterSummary {
        let pid = |daemon: Daemon| daemon.process().map(|process| process.pid);
        let (name, address) = (NODES[index].name, plan.master_address(index));
        MasterSummary { name, address, pid: pid(self.master(index)), etcd_pid: pid(self.etcd(index)) }
    }
}
