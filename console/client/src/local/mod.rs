//! The local fleet: a real master and three real nodes, as separate processes on loopback addresses.

mod daemon;
mod engine;
mod examples;
mod layout;
mod masters;

use std::{
    fs::File,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
pub use daemon::program;
use daemon::{Daemon, until};
use layout::{ALLOWED_DOMAIN, NODES, Plan, ZONE};
use mcp_proto::{files, node::NodeStatus, v1::ComponentState};
use serde::Serialize;

use crate::{
    Client,
    model::fleet::Component,
    workspace::config::{self, OperatorConfig},
};

const SETTLING: std::time::Duration = std::time::Duration::from_secs(15);

mcp_proto::keywords! {
    pub enum RuntimeChoice as "runtime" {
        /// An engine if one can really run a container here, else processes.
        Auto = "auto",
        Engine = "engine",
        Process = "process",
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct UpOptions {
    pub runtime: RuntimeChoice,
    pub no_examples: bool,
    /// `None`: as many as it has, or one.
    pub masters: Option<usize>,
}

/// A running local fleet, as `mcp local up --json` prints it.
#[derive(Debug, Serialize)]
pub struct Summary {
    pub config: PathBuf,
    pub services_dir: PathBuf,
    pub ca_cert: PathBuf,
    pub token_path: PathBuf,
    pub zone: &'static str,
    pub runtime: RuntimeChoice,
    /// The first of `masters`.
    pub master: MasterSummary,
    pub masters: Vec<MasterSummary>,
    pub edge: SocketAddr,
    pub allowed_domains: [&'static str; 1],
    pub nodes: Vec<NodeSummary>,
    /// Which runtime and why, in a sentence.
    #[serde(skip)]
    pub runtime_reason: String,
}

#[derive(Debug, Serialize)]
pub struct MasterSummary {
    pub name: &'static str,
    pub address: SocketAddr,
    pub pid: Option<u32>,
    pub etcd_pid: Option<u32>,
}

#[derive(Debug, Serialize)]
pub struct NodeSummary {
    pub name: &'static str,
    pub ip: Ipv4Addr,
    pub address: SocketAddr,
    pub dns: SocketAddr,
    pub data_root: PathBuf,
    pub agent_pid: Option<u32>,
    pub proxy_pid: Option<u32>,
}

#[derive(Debug, Clone)]
pub struct LocalFleet {
    pub dir: PathBuf,
}

/// Takes a line that says what is going on.
pub type Say<'a> = &'a (dyn Fn(&str) + Sync);

impl LocalFleet {
    /// `None`: the default one, in the user's state folder.
    pub fn at(dir: Option<&Path>) -> Result<Self> {
        let dir = match dir {
            Some(dir) => std::path::absolute(dir)?,
            None => config::state_folder()?.join("local"),
        };
        Ok(Self { dir })
    }

    pub fn config_file(&self) -> PathBuf {
        self.dir.join("mcp.toml")
    }

    /// Whether any part of it is.
    pub fn is_running(&self) -> bool {
        self.daemons().any(|daemon| daemon.process().is_some())
    }

    fn agent(&self, node: &str) -> Daemon {
        Daemon::new(self.dir.join(node), "mcp-agent")
    }

    fn proxy(&self, node: &str) -> Daemon {
        Daemon::new(self.dir.join(node), "mcp-proxy")
    }

    fn daemons(&self) -> impl Iterator<Item = Daemon> {
        let of_node = |(index, node): (usize, &layout::LocalNode)| {
            [self.master(index), self.etcd(index), self.proxy(node.name), self.agent(node.name)]
        };
        NODES.iter().enumerate().flat_map(of_node)
    }

    /// Makes two commands on one fleet take turns.
    fn take_turn(&self) -> Result<File> {
        let folder = File::open(&self.dir).with_context(|| format!("cannot open {}", self.dir.display()))?;
        folder.lock().with_context(|| format!("cannot lock {}", self.dir.display()))?;
        Ok(folder)
    }

    /// Starts whatever is not running, and returns when the fleet is ready. If a fleet that was not
    /// running fails to start, nothing of it is left running.
    pub async fn up(&self, options: UpOptions, say: Say<'_>) -> Result<Summary> {
        files::create_private_dir(&self.dir)?;
        let _turn = self.take_turn()?;
        let was_running = self.is_running();
        let started = self.start(options, say).await;
        if started.is_err() && !was_running {
            let _ = self.stop().await;
        }
        started
    }

    async fn start(&self, options: UpOptions, say: Say<'_>) -> Result<Summary> {
        let mut plan = match Plan::load(&self.dir)? {
            Some(plan) => {
                let made_with = plan.runtime();
                ensure!(
                    [RuntimeChoice::Auto, made_with].contains(&options.runtime),
                    "the fleet in {} was made with --runtime {made_with}; use another --dir, or stop and delete it",
                    self.dir.display()
                );
                ensure!(
                    options.masters.is_none_or(|count| count == plan.masters),
                    "the fleet in {} was made with --masters {}; use another --dir, or stop and delete it",
                    self.dir.display(),
                    plan.masters
                );
                masters::check_count(plan.masters)?;
                engine::revive(&self.dir, plan.engine.as_ref()).await?;
                plan
            }
            None => {
                layout::check_unused(&self.dir)?;
                let count = options.masters.unwrap_or(1);
                masters::check_count(count)?;
                let plan = Plan::new(engine::choose(&self.dir, options.runtime, say).await?, count)?;
                plan.save(&self.dir)?;
                plan
            }
        };
        say(&plan.runtime_reason());
        plan.write_missing_configs(&self.dir)?;
        let started = self.start_daemons(&plan).await?;

        let began = std::time::Instant::now();
        let client = Client::new(OperatorConfig::load(&self.config_file())?.config);
        until(&started, async || {
            let fleet = client.fleet().await?;
            let is_ready = |name: &str| {
                fleet
                    .nodes
                    .get(name)
                    .is_some_and(|node| node.status == NodeStatus::Healthy && node.cpu_used().is_some())
            };
            if let Some(node) = NODES.iter().find(|node| !is_ready(node.name)) {
                bail!("{} has not joined; see {}", node.name, self.agent(node.name).log().display());
            }
            let healthy = fleet.masters.masters.iter().filter(|it| it.status == NodeStatus::Healthy.as_str());
            ensure!(
                healthy.count() >= plan.masters,
                "a master has not joined; see the logs in {}",
                self.dir.display()
            );
            let is_settling = |it: &Component| it.state == ComponentState::Starting;
            // Services get a while to come back, but one that is slow to pull does not fail the fleet.
            ensure!(
                began.elapsed() > SETTLING
                    || !fleet.services.values().flat_map(|it| it.components()).any(is_settling),
                "starting"
            );
            for node in NODES.iter().flat_map(|node| node.name.parse()) {
                client.proxy_routes(&node).await?;
            }
            Ok(())
        })
        .await?;

        if let Some(engine) = plan.engine.as_ref().filter(|_| plan.has_examples) {
            examples::mend_image(&client, &engine.socket).await?;
        }
        if !options.no_examples && !plan.has_examples {
            say("deploying the examples");
            examples::deploy(&client, &plan).await?;
            plan.has_examples = true;
            plan.save(&self.dir)?;
        }
        Ok(self.summary(&plan))
    }

    /// Returns them all. Each gets fresh credentials, so that a fleet left off for months still starts.
    async fn start_daemons(&self, plan: &Plan) -> Result<Vec<Daemon>> {
        let master = self.master(0);
        let provision = async |folder: &Path, options: &[&str]| {
            daemon::run(master.command("provision")?.arg(folder).args(options)).await.map(drop)
        };
        provision(&self.dir, &["--name", &layout::operator_name(), "--role", "admin"]).await?;
        let mut started = self.start_masters(plan).await?;
        for node in &NODES {
            let (proxy, agent) = (self.proxy(node.name), self.agent(node.name));
            if proxy.process().is_none() {
                proxy.serve()?;
            }
            if agent.process().is_none() {
                let (host, identity) = (plan.ip(node).to_string(), format!("agent-{}", node.name));
                provision(&agent.folder, &["--host", &host, "--name", &identity, "--role", "agent"]).await?;
                agent.serve()?;
            }
            started.extend([proxy, agent]);
        }
        Ok(started)
    }

    /// Stops its daemons and its services. Its state and its services' data are kept.
    pub async fn down(&self) -> Result<()> {
        ensure!(Plan::load(&self.dir)?.is_some(), "there is no local fleet in {}", self.dir.display());
        let _turn = self.take_turn()?;
        self.stop().await
    }

    async fn stop(&self) -> Result<()> {
        daemon::stop_all(self.daemons()).await;
        let halted = self.halt_services().await;
        daemon::stop_all([engine::service(&self.dir)]).await;
        halted
    }

    async fn halt_services(&self) -> Result<()> {
        let Some(plan) = Plan::load(&self.dir)? else { return Ok(()) };
        engine::revive(&self.dir, plan.engine.as_ref()).await?;
        let halt = async |node: &layout::LocalNode| {
            let halted = daemon::run(self.agent(node.name).command("local")?.arg("halt")).await;
            halted.with_context(|| format!("cannot stop the services of {}", node.name))
        };
        let halted = tokio::join!(halt(&NODES[0]), halt(&NODES[1]), halt(&NODES[2]));
        halted.0.and(halted.1).and(halted.2).map(drop)
    }

    fn summary(&self, plan: &Plan) -> Summary {
        let pid = |daemon: Daemon| daemon.process().map(|process| process.pid);
        let node = |node: &layout::LocalNode| NodeSummary {
            name: node.name,
            ip: plan.ip(node),
            address: plan.agent_address(node),
            dns: plan.dns_address(node),
            data_root: self.dir.join(node.name).join("data"),
            agent_pid: pid(self.agent(node.name)),
            proxy_pid: pid(self.proxy(node.name)),
        };
        Summary {
            config: self.config_file(),
            services_dir: self.dir.join("services"),
            ca_cert: self.dir.join("ca.pem"),
            token_path: self.dir.join("token"),
            zone: ZONE,
            runtime: plan.runtime(),
            master: self.master_summary(plan, 0),
            masters: (0..plan.masters).map(|index| self.master_summary(plan, index)).collect(),
            edge: plan.edge_address(),
            allowed_domains: [ALLOWED_DOMAIN],
            nodes: NODES.iter().map(node).collect(),
            runtime_reason: plan.runtime_reason(),
        }
    }

    /// As [`Self::down`], in a process of its own, for a caller that must exit now.
    pub fn down_in_background(&self) -> Result<()> {
        let mut command = std::process::Command::new(daemon::program("mcp")?);
        daemon::detach(command.args(["local", "down", "--dir"]).arg(&self.dir), &self.dir.join("down.log"))
            .map(drop)
    }
}
