//! A proxy to test, and the things around it.

mod backend;
mod client;
mod load;
mod pki;

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::{Arc, Mutex},
    thread::JoinHandle,
    time::Duration,
};

pub use backend::*;
pub use client::*;
use hyper_util::rt::TokioIo;
pub use load::*;
use mcp_chassis::sockets::connect_unix;
use mcp_proto::{
    internal::{DrainRequest, GetStatusRequest, ProxyStatus, proxy_client::ProxyClient},
    store::{BackendTls, Listener, ProxyRoute, ProxyTable},
    v1::ProxyRouteInfo,
};
pub use pki::*;
use tempfile::TempDir;
use tokio::sync::{RwLock, oneshot};
use tonic::transport::{Channel, Endpoint};

use crate::config::{Limits, ProxyConfig};

pub const NAME: &str = "wiki.example.test";
pub const OTHER: &str = "mail.example.test";
pub const DEADLINE: Duration = Duration::from_secs(20);

pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(DEADLINE, future).await.expect("the deadline passed")
}

pub async fn until(mut condition: impl AsyncFnMut() -> bool) {
    let mut looks = tokio::time::interval(Duration::from_millis(10));
    soon(async {
        while !condition().await {
            looks.tick().await;
        }
    })
    .await;
}

/// A child process begins with a copy of every test's sockets, so none starts while a port is being closed.
static CLOSING_PORTS: RwLock<()> = RwLock::const_new(());

pub async fn shell(script: &str) {
    let _alone = CLOSING_PORTS.write().await;
    let status = std::process::Command::new("sh").args(["-ec", script]).status();
    assert!(status.unwrap().success(), "{script}");
}

pub async fn spawn(command: &mut std::process::Command) -> std::process::Child {
    let _alone = CLOSING_PORTS.write().await;
    command.spawn().unwrap()
}

/// A loopback address that no other test uses.
pub fn own_ip() -> Ipv4Addr {
    Ipv4Addr::new(127, fastrand::u8(1..255), fastrand::u8(..), fastrand::u8(1..255))
}

/// Nothing listens on it.
pub fn free_address() -> SocketAddr {
    (own_ip(), 8443).into()
}

pub fn listener(address: impl ToString, routes: Vec<ProxyRoute>) -> Listener {
    Listener { address: address.to_string(), routes, ..Listener::default() }
}

pub fn table(listeners: Vec<Listener>) -> ProxyTable {
    ProxyTable { id: fastrand::u64(..).to_string(), listeners, ..Default::default() }
}

pub fn l4(name: &str, backends: &[SocketAddr]) -> ProxyRoute {
    let backends = backends.iter().map(ToString::to_string).collect();
    ProxyRoute { hostname: name.into(), mode: "l4".into(), backends, ..Default::default() }
}

/// `route` while its backend is being replaced.
pub fn held(route: &ProxyRoute, hold_seconds: u32) -> ProxyRoute {
    ProxyRoute { backends: vec![], hold_seconds, ..route.clone() }
}

pub fn ruled(route: ProxyRoute, path: &str, rules: mcp_proto::store::RouteRules) -> ProxyRoute {
    ProxyRoute { mode: ProxyRoute::WITH_RULES.into(), path: path.into(), rules: Some(rules), ..route }
}

pub fn leading_to(route: &ProxyRoute, backend: SocketAddr) -> ProxyRoute {
    ProxyRoute { backends: vec![backend.to_string()], ..route.clone() }
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// On a runtime of its own, so that stopping it ends all of it, as the end of a process does.
pub struct Running(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

impl Running {
    pub fn has_ended(&self) -> bool {
        self.0.as_ref().unwrap().1.is_finished()
    }

    fn start(config: ProxyConfig, log: Log) -> Self {
        let (keep, stopped) = oneshot::channel();
        let thread = std::thread::spawn(move || {
            let logger = tracing_subscriber::fmt().with_ansi(false).with_writer(move || log.clone()).finish();
            let logger = tracing::Dispatch::new(logger);
            let _logging = tracing::dispatcher::set_default(&logger);
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .on_thread_start(move || std::mem::forget(tracing::dispatcher::set_default(&logger)))
                .build();
            runtime.unwrap().block_on(async {
                tokio::select! {
                    outcome = crate::server::run(config, Vec::new(), std::future::pending()) => outcome.unwrap(),
                    _ = stopped => {}
                }
            });
        });
        Self(Some((keep, thread)))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let (keep, thread) = self.0.take().unwrap();
        drop(keep);
        let _ = thread.join();
    }
}

pub struct Rig {
    running: Option<Running>,
    pub config: ProxyConfig,
    /// Where [`Rig::serve`] listens.
    pub address: SocketAddr,
    pub ca: Authority,
    log: Log,
    folder: TempDir,
}

impl Rig {
    pub fn start() -> Self {
        Self::limited(|_| {})
    }

    pub fn limited(adjust: impl FnOnce(&mut Limits)) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("proxy.toml");
        std::fs::write(&file, "[proxy]\nsocket = 'run/proxy.sock'\n").unwrap();
        let mut config = mcp_proto::config::load::<ProxyConfig>(&file).unwrap().config;
        config.limits.upkeep_interval = Duration::from_millis(50);
        // So that a busy machine does not change whose turn it is.
        config.limits.head_start = DEADLINE;
        // So that clients share kept connections, and a test of what they must not share can fail.
        config.limits.workers = 1;
        adjust(&mut config.limits);
        let ca = Authority::root("Root").intermediate("Signer");
        let mut rig =
            Self { running: None, config, address: free_address(), ca, log: Log::default(), folder };
        rig.restart();
        rig
    }

    pub fn restart(&mut self) {
        if let Some(running) = self.running.take() {
            let _closing = std::thread::spawn(|| CLOSING_PORTS.blocking_read()).join().unwrap();
            drop(running);
        }
        self.running = Some(Running::start(self.config.clone(), self.log.clone()));
    }

    /// Gives the proxy that a new one has taken over from.
    pub async fn replace(&mut self) -> Running {
        let starts = |rig: &Self| rig.log().matches("proxy started").count();
        let before = starts(self);
        let old = self.running.replace(Running::start(self.config.clone(), self.log.clone())).unwrap();
        until(async || starts(self) > before).await;
        old
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn log(&self) -> String {
        String::from_utf8(self.log.0.lock().unwrap().clone()).unwrap()
    }

    pub async fn control(&self) -> ProxyClient<Channel> {
        let socket = self.config.proxy.socket.clone();
        until(async || connect_unix(&socket).await.is_ok()).await;
        let connector = tower::service_fn(move |_| {
            let socket = socket.clone();
            async move { connect_unix(&socket).await.map(TokioIo::new) }
        });
        ProxyClient::new(
            Endpoint::from_static("http://proxy").connect_with_connector(connector).await.unwrap(),
        )
    }

    pub async fn set(&self, table: ProxyTable) -> ProxyStatus {
        let _closing = CLOSING_PORTS.read().await;
        soon(self.control().await.set_table(table)).await.unwrap().into_inner()
    }

    /// Gives the status of the first route.
    pub async fn serve(&self, routes: Vec<ProxyRoute>) -> ProxyRouteInfo {
        self.set(table(vec![listener(self.address, routes)])).await.listeners.remove(0).routes.remove(0)
    }

    /// Gives the number unfinished.
    pub async fn drain(&self, backend: SocketAddr, patience: Duration) -> u32 {
        let patience_millis = patience.as_millis().try_into().unwrap();
        let request = DrainRequest { backends: vec![backend.to_string()], patience_millis };
        self.control().await.drain(request).await.unwrap().into_inner().unfinished
    }

    /// Serves `route` to edges with a certificate from `edges`.
    pub async fn work(&self, edges: &Authority, route: ProxyRoute) {
        let listener = listener(self.address, vec![route]);
        self.set(table(vec![Listener { edge_ca_pem: edges.root_pem.clone(), ..listener }])).await;
    }

    /// Serves [`NAME`] as an edge with a certificate from `edges`.
    pub async fn front(&self, edges: &Authority, workers: &[&Rig]) {
        self.front_for(NAME, edges, workers).await;
    }

    pub async fn front_for(&self, name: &str, edges: &Authority, workers: &[&Rig]) {
        let roots_pem = workers.iter().map(|worker| worker.ca.root_pem.as_str()).collect();
        let client_certificate = Some(edges.issue("edge").write(&self.path("edge")));
        let addresses: Vec<_> = workers.iter().map(|worker| worker.address).collect();
        let backend_tls = Some(BackendTls { roots_pem, client_certificate, ..BackendTls::default() });
        assert_eq!(self.serve(vec![ProxyRoute { backend_tls, ..self.l7(name, &addresses) }]).await.error, "");
    }

    /// Waits until the first route has been asked that often.
    pub async fn has_served(&self, count: u64) {
        until(async || self.route().await.served >= count).await;
    }

    pub async fn status(&self) -> ProxyStatus {
        soon(self.control().await.get_status(GetStatusRequest {})).await.unwrap().into_inner()
    }

    pub async fn route(&self) -> ProxyRouteInfo {
        self.status().await.listeners.remove(0).routes.remove(0)
    }

    /// Waits until the first listener, or its first route, has counted that many.
    pub async fn counts(&self, cause: &str, count: u64) {
        until(async || {
            let listener = self.status().await.listeners.remove(0);
            listener.failures.get(cause).or(listener.routes[0].failures.get(cause)) == Some(&count)
        })
        .await;
    }

    pub fn l7(&self, name: &str, backends: &[SocketAddr]) -> ProxyRoute {
        let certificate = Some(self.ca.issue(name).write(&self.path(name)));
        ProxyRoute { mode: "l7".into(), certificate, ..l4(name, backends) }
    }

    /// For a backend with a certificate from `ca`.
    pub fn reencrypting(&self, backend: SocketAddr, ca: &Authority) -> ProxyRoute {
        let backend_tls = Some(BackendTls { roots_pem: ca.root_pem.clone(), ..BackendTls::default() });
        ProxyRoute { backend_tls, ..self.l7(NAME, &[backend]) }
    }

    pub fn visitor(&self) -> Visitor {
        Visitor::new(self.address, &self.ca)
    }

    /// Serves [`NAME`] from `backends`, and connects to it.
    pub async fn visit(&self, backends: &[SocketAddr], protocol: &'static str) -> Http {
        assert_eq!(self.serve(vec![self.l7(NAME, backends)]).await.error, "");
        self.visitor().http(protocol).await
    }
}

/// An edge in front of a worker, which serves [`NAME`] from `backend`.
pub async fn two_hops(backend: SocketAddr) -> (Rig, Rig) {
    let (edge, worker, edges) = (Rig::start(), Rig::start(), Authority::root("Edges"));
    worker.work(&edges, worker.l7(NAME, &[backend])).await;
    edge.front(&edges, &[&worker]).await;
    (edge, worker)
}
