//! The node as a whole: its services, and the runtimes' events that wake them.

pub mod audit;
pub mod boot;
pub mod checks;
pub mod credentials;
pub mod exec;
pub mod forward;
pub mod heartbeat;
pub mod isolation;
mod measuring;
pub mod metrics;
pub mod namespace;
pub mod run;
pub mod standby;
mod traffic;

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::join_all;
use mcp_chassis::{
    database::lock,
    token::{Audience, Caller, Verifier},
    trust::Trust,
};
use mcp_proto::{
    internal::{NetworkReport, TrafficReport},
    names::ServiceName,
    spec::{RuntimeKind, ServiceSpec},
    store,
    text::suggest,
    v1::{NodeCheck, NodeProblem, Outcome, Step},
};
use tokio::{
    sync::{Notify, watch},
    task::JoinSet,
    time::sleep,
};
use tonic::Status;
use tracing::{info, warn};

use crate::{
    config::AgentConfig,
    host::{self, Host},
    machine::{self, Machine},
    routing::Router,
    runtime::{Notice, Runtime},
    service::{Failure, Progress, Service, Shared},
    store::{REVOKED, ServiceRecord},
};

const REWATCH: Duration = Duration::from_secs(1);
const TOKEN_KEY: &str = "token";

pub struct Node {
    pub host: Arc<Host>,
    pub router: Arc<Router>,
    pub shared: Arc<Shared>,
    pub machine: Machine,
    /// By runtime, why it can't be used. Empty if it can, and absent until it has been tried.
    pub runtime_problems: watch::Sender<BTreeMap<RuntimeKind, String>>,
    /// What the node's checks have found wrong.
    pub findings: watch::Sender<BTreeMap<NodeCheck, NodeProblem>>,
    /// The node has its address again, so the master may be in reach.
    pub overlay_returned: Notify,
    /// The master has begun to watch, so it is up and has no figures yet.
    pub master_called: Notify,
    services: Mutex<BTreeMap<ServiceName, Arc<Service>>>,
    keepers: Mutex<JoinSet<Infallible>>,
    /// By service, why its stored record can't be read. What it runs is left alone until it is deployed again.
    unreadable: Mutex<BTreeMap<String, String>>,
    pub trust: Arc<Trust>,
    pub audit: audit::Outbox,
    pub standby: standby::Watchdog,
    pub meter: Mutex<traffic::Meter>,
    pub traffic: watch::Sender<TrafficReport>,
    pub network: watch::Sender<NetworkReport>,
    /// The engine has come back, perhaps from a reboot of its own.
    pub engine_returned: Notify,
}

impl Node {
    pub async fn open(config: AgentConfig) -> anyhow::Result<Arc<Self>> {
        let host = Arc::new(Host::open(config)?);
        let refused = RuntimeKind::ALL.iter().filter(|kind| !host.runtimes.contains_key(kind));
        // Containers that are made again at once need it to find their names. The checks try again.
        if host.ip().is_err() {
            let _ = host.address.refresh(&host.config).await;
        }
        let router = Arc::new(Router::open(host.clone()).await?);
        let node = Arc::new(Self {
            shared: Arc::new(Shared::new(host.clone(), router.clone())),
            router,
            keepers: Mutex::default(),
            unreadable: Mutex::default(),
            machine: Machine::new(host.config.agent.data_root.clone())?,
            runtime_problems: watch::Sender::new(
                refused.map(|kind| (*kind, host::not_allowed(&host.owner.node, *kind))).collect(),
            ),
            findings: watch::Sender::default(),
            overlay_returned: Notify::new(),
            master_called: Notify::new(),
            services: Mutex::default(),
            trust: Arc::new(Trust::new(host.config.mcias.as_ref(), None)?),
            audit: audit::Outbox::new(host.clone()),
            standby: standby::Watchdog::open(host.clone()).await?,
            meter: Mutex::default(),
            traffic: watch::Sender::default(),
            network: watch::Sender::default(),
            engine_returned: Notify::new(),
            host,
        });
        if let Some(key) = node.host.store.all::<Vec<u8>>().await?.get(TOKEN_KEY) {
            node.verify_with(key);
        }
        node.trust.revoke(node.host.store.revocations().await?);
        node.trust.follow(node.host.store.epoch().await?);
        for (name, record) in node.host.store.services().await? {
            match record {
                Ok(record) => drop(
                    lock(&node.services)
                        .insert(record.assignment.service.clone(), node.start_keeping(record)),
                ),
                Err(error) => {
                    warn!(service = name, error = format!("{error:#}"), "cannot read its record");
                    lock(&node.unreadable).insert(name, format!("{error:#}"));
                }
            }
        }
        Ok(node)
    }

    fn start_keeping(&self, record: ServiceRecord) -> Arc<Service> {
        let service = Arc::new(Service::new(self.shared.clone(), record));
        lock(&self.keepers).spawn(service.clone().keep());
        service
    }

    /// Known already or not.
    pub fn service(&self, name: &ServiceName) -> Arc<Service> {
        let mut services = lock(&self.services);
        services
            .entry(name.clone())
            .or_insert_with(|| self.start_keeping(ServiceRecord::nothing(name.clone())))
            .clone()
    }

    pub fn services(&self) -> Vec<Arc<Service>> {
        lock(&self.services).values().cloned().collect()
    }

    pub fn deployed(&self, name: &ServiceName) -> Result<Arc<Service>, Status> {
        let mut services = self.services();
        services.retain(|service| service.status().is_deployed());
        services.iter().find(|service| service.name == *name).cloned().ok_or_else(|| {
            let hint = suggest(
                name.as_str(),
                services.iter().map(|service| service.name.as_str()),
                "deploy it first",
            );
            Status::not_found(format!("{name} is not deployed on {}; {hint}", self.host.owner.node))
        })
    }

    /// A command or a file in a host process, or on the host's network, reaches what the node can.
    pub fn check_confined(&self, caller: &Caller, service: &str) -> Result<(), Status> {
        caller.scope.check(service)?;
        let shares_host = |it: Arc<Service>| {
            it.status().record.assignment.spec.as_ref().is_some_and(|it| it.shares_its_host())
        };
        if !caller.scope.is_whole() && shares_host(self.deployed(&service.parse()?)?) {
            return Err(Status::permission_denied(format!(
                "{service} runs as a host process, privileged or on the host's network, which needs rights on the whole fleet"
            )));
        }
        Ok(())
    }

    /// Does `work` on a service, with its routes checked before and served after. `deploying` is the
    /// definition that it brings, if any. A route that can't be served afterwards is a failed step.
    pub async fn with_routes<T>(
        &self,
        deploying: Option<&ServiceSpec>,
        progress: Progress<'_>,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let attempt = async {
            let _reserved = match deploying {
                Some(spec) => {
                    machine::check_room(&self.host.config)?;
                    Some(self.router.prepare(spec).await?)
                }
                None => None,
            };
            let done = work.await?;
            self.router.apply().await;
            Ok(done)
        };
        let outcome: Result<T, Failure> = attempt.await;
        match (&outcome, deploying.map(|spec| self.router.problems_of(&spec.name).join("; "))) {
            // This drops the certificates that were obtained for it.
            (Err(_), _) => self.router.apply().await,
            (Ok(_), Some(problems)) if !problems.is_empty() => {
                progress(Step::new("routes", None, Outcome::Failed, problems))
            }
            (Ok(_), _) => {}
        }
        outcome
    }

    pub fn running_instances(&self) -> i32 {
        let running =
            |service: &Arc<Service>| service.status().components.values().filter(|c| c.is_running()).count();
        self.services().iter().map(running).sum::<usize>().try_into().unwrap_or(i32::MAX)
    }

    /// It has been reached, and still answers.
    pub fn has_engine(&self) -> bool {
        self.runtime_problems.borrow().get(&RuntimeKind::Container).is_some_and(String::is_empty)
    }

    /// Those that answer, and the engine if the node is meant to have one.
    pub fn runtimes_in_use(&self) -> BTreeSet<RuntimeKind> {
        let is_used = |kind: &RuntimeKind| {
            *kind != RuntimeKind::Container || self.has_engine() || self.host.config.needs_engine()
        };
        self.host.runtimes.keys().copied().filter(is_used).collect()
    }

    /// All that keeps the node from doing its job.
    pub fn problems(&self) -> Vec<NodeProblem> {
        let config = &self.host.config;
        let engine = self.runtime_problems.borrow().get(&RuntimeKind::Container).cloned();
        let engine = engine.filter(|why| !why.is_empty() && config.needs_engine());
        let proxy = Some(self.router.report.borrow().proxy_error.clone()).filter(|why| !why.is_empty());
        let found = self.findings.borrow().clone().into_values();
        let engine = engine.map(|why| checks::engine_problem(config, why));
        engine
            .into_iter()
            .chain(proxy.as_deref().map(checks::proxy_problem))
            .chain(found)
            .chain(self.unreadable_record())
            .collect()
    }

    fn unreadable_record(&self) -> Option<NodeProblem> {
        let mut unreadable = lock(&self.unreadable);
        let is_replaced = |name: &str| {
            lock(&self.services).get(name).is_some_and(|it| it.status().record.assignment.generation > 0)
        };
        unreadable.retain(|name, _| !is_replaced(name));
        let (service, why) = unreadable.first_key_value()?;
        let what =
            format!("its record of {service} is not valid ({why}), so that is not restarted or routed");
        Some(NodeProblem::new(NodeCheck::Records, what, format!("deploy a valid definition of {service}")))
    }

    pub fn set_finding(&self, check: NodeCheck, problem: Option<NodeProblem>) {
        self.findings.send_if_modified(|findings| {
            let before = match &problem {
                Some(problem) => findings.insert(check, problem.clone()),
                None => findings.remove(&check),
            };
            match (&before, &problem) {
                (None, Some(problem)) => warn!(%check, "{problem}"),
                (Some(_), None) if check == NodeCheck::Address => self.overlay_returned.notify_one(),
                _ => {}
            }
            before != problem
        });
    }

    fn verify_with(&self, key: &[u8]) {
        let audiences = [Audience::Fleet, Audience::Limited, Audience::Agent(self.host.owner.node.clone())];
        self.trust.believe(Verifier::new(key, &audiences));
    }

    /// Kept on disk, so that callers can be checked while the master is down.
    pub async fn believe(&self, key: Vec<u8>) -> anyhow::Result<()> {
        self.verify_with(&key);
        // With nothing to write, a full disk does not keep the node from registering.
        if self.host.store.all::<Vec<u8>>().await?.get(TOKEN_KEY) == Some(&key) {
            return Ok(());
        }
        self.host.store.put(TOKEN_KEY, &key).await
    }

    pub async fn revoke(&self, revocations: store::Revocations) -> anyhow::Result<()> {
        if self.trust.revoke(revocations.until) {
            self.router.distrust(self.trust.revocations()).await;
            self.host.store.put(REVOKED, &store::Revocations { until: self.trust.revocations() }).await?;
        }
        Ok(())
    }

    pub async fn keep(&self) -> Infallible {
        let watching =
            join_all(self.host.runtimes.iter().map(|(kind, runtime)| self.watch(*kind, &**runtime)));
        tokio::join!(watching, measuring::keep(self)).1
    }

    async fn watch(&self, kind: RuntimeKind, runtime: &dyn Runtime) -> Infallible {
        let set_problem = |problem: String| {
            self.runtime_problems.send_if_modified(|all| all.insert(kind, problem.clone()) != Some(problem))
        };
        let look_at_all = || self.services().iter().for_each(|service| service.look_again());
        let notify = |notice| match notice {
            Notice::Changed(name) => {
                lock(&self.services).get(&name).into_iter().for_each(|it| it.look_again())
            }
            Notice::Watching => {
                let was_down =
                    self.runtime_problems.borrow().get(&kind).is_some_and(|problem| !problem.is_empty());
                if was_down {
                    // Set here and now, so that nothing starts out of turn when it looks again.
                    self.shared.boot_stage.send_replace(0);
                    self.engine_returned.notify_one();
                }
                if set_problem(String::new()) {
                    info!(runtime = %kind, "ready");
                }
                look_at_all();
            }
        };
        loop {
            let Err(error) = runtime.watch(&notify).await;
            if set_problem(format!("{error:#}")) {
                warn!(runtime = %kind, error = format!("{error:#}"), "not available");
                look_at_all();
            }
            sleep(REWATCH).await;
        }
    }
}
