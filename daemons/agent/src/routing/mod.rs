//! Keeping the node's proxy in step: its routes, its names and its certificates.
//!
//! The agent is the proxy's only writer, and always sends the whole table. All that the table is made
//! of is in the store, so a proxy that has lost its state gets it back with no master.

mod acme;
mod certificates;
mod diagnose;
mod entry;
mod manual;
pub mod mounted;
mod plan;
mod proxy;
mod renewal;
pub mod request;
mod rules;
mod slot;
mod table;
mod whole_ports;

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    io::ErrorKind,
    net::{IpAddr, Ipv4Addr, TcpListener, UdpSocket},
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use certificates::{Certificates, Wanted};
pub use diagnose::Running;
use entry::Entry;
use futures_util::future::join_all;
use ipnet::IpNet;
use mcp_chassis::database::lock;
use mcp_proto::{
    files, holder,
    internal::{ProxyStatus, RoutingReport},
    names::{ComponentName, Hostname, NodeName, ServiceName},
    publication::{self, Publication},
    spec::{Protocol, ServiceSpec},
    store,
    v1::ListDnsRecordsResponse,
};
use plan::{Inputs, Site, Stored};
use proxy::Proxy;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};

use crate::{host::Host, machine::ports::BACKEND_IP, runtime::Launch, store::ServiceRecord};

/// For what nothing announces: a new file in the certificate folder, a backend's new address.
const RESYNC: Duration = Duration::from_secs(30);
/// An engine that hangs must not hold up the table.
const BRIEF_LOOK: Duration = Duration::from_secs(2);
const RECONNECT: Duration = Duration::from_millis(250);
const SETTINGS: &str = "fleet";

pub struct Router {
    host: Arc<Host>,
    pub proxy: Proxy,
    certificates: Certificates,
    /// Held from reading the inputs until the proxy has the table, so that no older one overtakes it.
    stored: tokio::sync::Mutex<Stored>,
    shown: Mutex<Shown>,
    pub report: watch::Sender<RoutingReport>,
    resync: Notify,
    services: Mutex<Services>,
    looking: tokio::sync::Mutex<()>,
    acme_account: tokio::sync::Mutex<()>,
}

/// The last table, and what the proxy made of it.
struct Shown {
    entries: Vec<Entry>,
    table_id: String,
    status: Result<ProxyStatus, String>,
    /// In order, which podman does not list them in.
    container_networks: BTreeSet<IpNet>,
    public_addresses: Vec<String>,
    interfaces: Vec<IpAddr>,
}

/// A node that is listed with no address keeps the one that it has in `known`.
fn node_addresses(
    wire: &store::NodeAddresses,
    known: &BTreeMap<NodeName, IpAddr>,
) -> BTreeMap<NodeName, IpAddr> {
    let of = |(node, ip): (&String, &String)| {
        Some((node.parse().ok()?, ip.parse().ok().or(known.get(&**node).copied())?))
    };
    wire.addresses.iter().filter_map(of).collect()
}

impl Router {
    pub async fn open(host: Arc<Host>) -> Result<Self> {
        let (store, acme) = (&host.store, host.config.acme());
        acme.iter().try_for_each(|acme| acme.check())?;
        let authority = acme.map(|acme| acme.digest()).unwrap_or_default();
        let publication = |(name, wire): (String, store::Publication)| Ok((name.parse()?, wire.try_into()?));
        let stored = Stored {
            settings: store.all::<store::FleetSettings>().await?.remove(SETTINGS),
            publications: store.all().await?.into_iter().map(publication).collect::<Result<_>>()?,
            routes: manual::load::<store::ManualRoute, _>(store).await?,
            edge_routes: manual::load::<store::ManualEdgeRoute, _>(store).await?,
            node_addresses: node_addresses(
                &store.all().await?.remove(SETTINGS).unwrap_or_default(),
                &BTreeMap::new(),
            ),
            revoked_nodes: holder::of_nodes(store.revocations().await?),
        };
        let shown = Shown {
            entries: Vec::new(),
            table_id: String::new(),
            status: Err("the proxy has not been reached yet".into()),
            container_networks: BTreeSet::new(),
            public_addresses: Vec::new(),
            interfaces: Vec::new(),
        };
        Ok(Self {
            proxy: Proxy::new(host.config.proxy_socket()),
            certificates: Certificates::open(host.config.database.beside("certs"), authority),
            stored: stored.into(),
            shown: shown.into(),
            report: watch::Sender::default(),
            resync: Notify::new(),
            services: Mutex::default(),
            looking: tokio::sync::Mutex::default(),
            acme_account: tokio::sync::Mutex::default(),
            host,
        })
    }

    pub async fn keep(&self) -> Infallible {
        tokio::select! {
            never = self.keep_table() => never,
            never = self.watch_proxy() => never,
            never = self.keep_certificates() => never,
        }
    }

    async fn keep_table(&self) -> Infallible {
        let mut address = self.host.address.known.subscribe();
        loop {
            self.refresh_backends().await;
            self.look_around(BRIEF_LOOK).await;
            self.apply().await;
            tokio::select! {
                () = self.resync.notified() => {}
                _ = address.changed() => {}
                () = sleep(RESYNC) => {}
            }
        }
    }

    /// Has the proxy answer a new network's questions before its first container asks any.
    pub async fn admit(&self, launch: &Launch) {
        if launch.name_servers.is_empty() || launch.spec.on_host_network() {
            return;
        }
        let before = lock(&self.shown).container_networks.clone();
        self.look_around(RESYNC).await;
        if lock(&self.shown).container_networks != before {
            self.apply().await;
        }
    }

    pub fn services(&self) -> Services {
        lock(&self.services).clone()
    }

    /// Takes what a service now holds, and updates the proxy if that matters to it.
    pub fn set_service(&self, routed: Routed) {
        let (name, mut services) = (routed.record.assignment.service.clone(), lock(&self.services));
        let before = services.get(&name);
        if before
            .is_none_or(|it| it.record.assignment != routed.record.assignment || it.gates != routed.gates)
        {
            self.resync.notify_one();
        }
        services.insert(name, Arc::new(routed));
    }

    pub async fn zone(&self) -> Hostname {
        self.stored.lock().await.zone()
    }

    /// One at a time, so that an older list of networks never replaces a newer.
    async fn look_around(&self, patience: Duration) {
        let (_one_look, mut networks) = (self.looking.lock().await, BTreeSet::new());
        for runtime in self.host.runtimes.values() {
            networks.extend(timeout(patience, runtime.networks()).await.into_iter().flatten().flatten());
        }
        let edge = &self.host.config.edge;
        let listening = edge.listen.ip.map_or_else(crate::machine::interface_addresses, |ip| vec![ip]);
        let mut shown = lock(&self.shown);
        shown.public_addresses =
            edge.public_addresses.iter().chain(&listening).map(ToString::to_string).collect();
        // While the engine's API is down its containers still run, and still need their names.
        if !networks.is_empty() {
            shown.container_networks = networks;
        }
        let is_a_bridges = |ip: &IpAddr| shown.container_networks.iter().any(|network| network.contains(ip));
        shown.interfaces = listening.into_iter().filter(|ip| !is_a_bridges(ip)).collect();
    }

    async fn watch_proxy(&self) -> Infallible {
        loop {
            let watching = self.proxy.watch(|status| {
                // During an update the proxy is a moment ahead of us or behind, and `apply` has the last word.
                if lock(&self.shown).table_id == status.table_id {
                    self.show(|shown| shown.status = Ok(status));
                } else {
                    self.resync.notify_one();
                }
            });
            let Err(error) = watching.await;
            // It may only have been replaced.
            if self.proxy.status().await.is_err() {
                self.show(|shown| shown.status = Err(format!("{error:#}")));
            }
            sleep(RECONNECT).await;
        }
    }

    fn site(&self) -> Result<Site<'_>> {
        let config = &self.host.config;
        let files = config.edge.cert_dir.iter().flat_map(|folder| certificates::operators_files(folder));
        Ok(Site {
            config,
            ip: self.host.ip()?,
            interfaces: lock(&self.shown).interfaces.clone(),
            certificate_files: files.collect(),
        })
    }

    /// Sends the proxy the table as it should be now. What came of it is in the report.
    pub async fn apply(&self) {
        self.apply_locked(&*self.stored.lock().await).await;
    }

    async fn apply_locked(&self, stored: &Stored) {
        let site = match self.site() {
            Ok(site) => site,
            // The proxy's own last table is better than one made without this node's address.
            Err(error) => return self.show(|shown| shown.status = Err(format!("{error:#}"))),
        };
        let services = self.services();
        let entries = plan::entries(&Inputs { site: &site, stored, services: &services });
        let of_components = entries.iter().filter_map(|entry| entry.component_certificate.clone());
        let of_components =
            BTreeSet::from_iter(of_components.filter(|_| site.config.master.address.is_some()));
        let served = entries.iter().filter(|entry| entry.can_be_certified());
        self.certificates.want(served.flat_map(Entry::certificates).chain(of_components.clone()));
        for wanted in of_components.iter().filter(|wanted| !self.certificates.is_being_replaced(wanted)) {
            self.mount(wanted);
        }
        let networks = Vec::from_iter(lock(&self.shown).container_networks.clone());
        let table = table::build(&site, stored, &entries, &self.certificates, &networks);
        let table_id = table.id.clone();
        let status = self.proxy.set_table(table).await.map_err(|error| format!("{error:#}"));
        if status.is_ok() {
            self.certificates.discard_unwanted();
        }
        self.show(|shown| (shown.entries, shown.table_id, shown.status) = (entries, table_id, status));
    }

    fn show(&self, change: impl FnOnce(&mut Shown)) {
        let mut shown = lock(&self.shown);
        change(&mut shown);
        let status = shown.status.as_ref();
        let mut next = RoutingReport {
            routes: shown
                .entries
                .iter()
                .map(|entry| table::view(entry, status, &self.certificates))
                .collect(),
            dns_error: status.map_or_else(Clone::clone, |status| status.dns_error.clone()),
            public_addresses: shown.public_addresses.clone(),
            public_port: self.host.config.edge.listen.port.into(),
            proxy_error: status.err().filter(|_| !shown.entries.is_empty()).cloned().unwrap_or_default(),
            sequence: 0,
        };
        self.report.send_if_modified(|report| {
            next.sequence = report.sequence;
            let changed = *report != next;
            *report = RoutingReport { sequence: next.sequence + u64::from(changed), ..next };
            changed
        });
    }

    pub async fn adopt_settings(&self, settings: store::FleetSettings) -> Result<()> {
        settings.zone.parse::<Hostname>()?;
        let mut stored = self.stored.lock().await;
        if stored.settings.as_ref() != Some(&settings) || !self.host.root_certificate().exists() {
            files::write_atomically(&self.host.root_certificate(), &settings.root_pem, files::PUBLIC)?;
            self.host.store.put(SETTINGS, &settings).await?;
            stored.settings = Some(settings);
            self.apply_locked(&stored).await;
        }
        Ok(())
    }

    pub async fn adopt_node_addresses(&self, wire: store::NodeAddresses) -> Result<()> {
        let mut stored = self.stored.lock().await;
        let known = node_addresses(&wire, &stored.node_addresses);
        if known != stored.node_addresses {
            let addresses = known.iter().map(|(node, ip)| (node.to_string(), ip.to_string())).collect();
            self.host.store.put(SETTINGS, &store::NodeAddresses { addresses }).await?;
            stored.node_addresses = known;
        }
        Ok(())
    }

    /// This node's own are among them if it has joined again, and are then obtained anew.
    pub async fn distrust(&self, revoked: holder::Revocations) {
        let mut stored = self.stored.lock().await;
        stored.revoked_nodes = holder::of_nodes(revoked);
        self.certificates.renew_revoked(&stored.revoked_nodes);
        self.apply_locked(&stored).await;
    }

    /// Takes only what is newer, so that a master with an older database changes nothing.
    pub async fn publish(&self, offered: Vec<Publication>, await_certificates: bool) -> Result<()> {
        let services: BTreeSet<_> = offered.iter().map(|publication| publication.service.clone()).collect();
        {
            let mut stored = self.stored.lock().await;
            let is_newer = |new: &Publication| {
                stored.publications.get(&new.service).is_none_or(|it| it.generation < new.generation)
            };
            let newer: Vec<_> = offered.into_iter().filter(is_newer).collect();
            let records: Vec<_> = newer.iter().map(store::Publication::from).collect();
            self.host
                .store
                .write(records.iter().map(|it| (it.service.clone(), Some(it).filter(|_| !it.purged))))
                .await?;
            for publication in newer {
                match publication.is_purged {
                    true => stored.publications.remove(&publication.service),
                    false => stored.publications.insert(publication.service.clone(), publication),
                };
            }
            self.apply_locked(&stored).await;
        }
        if await_certificates {
            let is_theirs = |entry: &&Entry| {
                entry.is_public()
                    && entry.can_be_certified()
                    && entry.service().is_some_and(|it| services.contains(it))
            };
            let wanted: BTreeSet<_> =
                lock(&self.shown).entries.iter().filter(is_theirs).flat_map(Entry::certificates).collect();
            // Each failure is in the report, beside its route.
            join_all(wanted.iter().map(|wanted| self.obtain_if_missing(wanted))).await;
            self.apply().await;
        }
        Ok(())
    }

    /// Checks that the service's routes can be served, and gets their certificates, which are kept for
    /// as long as the returned value is.
    pub async fn prepare(&self, spec: &ServiceSpec) -> Result<certificates::Reservation<'_>> {
        let mut planned = Vec::new();
        if spec.routes().next().is_some() {
            // Held throughout, so that no other deploy opens a listener between the two looks at it.
            let stored = self.stored.lock().await;
            planned = plan::of_service(&self.site()?, &stored, spec, None);
            let status = self.proxy.status().await.context("its routes need the node's proxy")?;
            planned.iter().try_for_each(|entry| self.check_free(entry, &spec.name, &status))?;
        }
        let wanted: BTreeSet<Wanted> = planned.iter().flat_map(Entry::certificates).collect();
        let (zone, has_master) = (self.zone().await, self.host.config.master.address.is_some());
        let of_components = spec.components.iter().filter_map(|it| Wanted::of_component(spec, it, &zone));
        let of_components = BTreeSet::from_iter(of_components.filter(|_| has_master));
        let reservation = self.certificates.reserve(&wanted | &of_components);
        for outcome in join_all(wanted.iter().map(|wanted| self.obtain_if_missing(wanted))).await {
            outcome?;
        }
        for wanted in &of_components {
            // A component may bring its own, and must then deploy with the master down. A failure shows beside its route.
            let _ = self.obtain_if_missing(wanted).await;
            self.mount(wanted);
        }
        Ok(reservation)
    }

    fn check_free(&self, entry: &Entry, service: &ServiceName, status: &ProxyStatus) -> Result<()> {
        let Entry { listener, hostname, .. } = entry;
        ensure!(entry.problem.is_empty(), "{}", entry.problem);
        let shown = lock(&self.shown);
        let rival = |other: &&Entry| other.listener.port == listener.port && entry.clashes_with(other);
        if let Some(other) = shown.entries.iter().filter(rival).find(|other| other.service() != Some(service))
        {
            ensure!(
                entry.whole_port.or(other.whole_port).is_none(),
                "port {} belongs to {}; change the route's `port`",
                listener.port,
                other.owner()
            );
            bail!(
                "{hostname} on port {} belongs to {}; choose another `hostname`",
                listener.port,
                other.owner()
            );
        }
        let is_udp = entry.whole_port == Some(Protocol::Udp);
        let port = format!(":{}{}", listener.port, if is_udp { "/udp" } else { "" });
        let is_ours = status.listeners.iter().any(|open| open.error.is_empty() && open.addr.ends_with(&port));
        let address = (listener.ip.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), listener.port);
        let bound =
            if is_udp { UdpSocket::bind(address).map(drop) } else { TcpListener::bind(address).map(drop) };
        // Any other failure may be ours alone: the proxy can have rights that the agent lacks.
        let is_taken = bound.is_err_and(|error| error.kind() == ErrorKind::AddrInUse);
        ensure!(
            is_ours || !is_taken,
            "port {listener} is already in use; free it, or change the route's `port`"
        );
        Ok(())
    }

    /// What is wrong with the service's own routes on this node.
    pub fn problems_of(&self, service: &ServiceName) -> Vec<String> {
        let report = self.report.borrow();
        let own = report.routes.iter().filter(|route| route.service == service.as_str() && !route.public);
        let problems: BTreeSet<_> =
            own.map(|route| route.error.clone()).filter(|error| !error.is_empty()).collect();
        problems.into_iter().collect()
    }

    pub async fn dns_records(&self) -> ListDnsRecordsResponse {
        let stored = self.stored.lock().await;
        publication::list_records(&stored.zone(), stored.publications.values())
    }

    /// Sends the table, and waits for what is in flight to those of `ports` that it no longer leads to.
    /// Returns how much was still unfinished after `patience`.
    pub async fn drain(&self, ports: impl IntoIterator<Item = u32>, patience: Duration) -> u32 {
        let mut backends = Vec::from_iter(ports.into_iter().map(|port| format!("{BACKEND_IP}:{port}")));
        self.apply().await;
        let is_routed =
            |backend: &String| lock(&self.shown).entries.iter().any(|it| it.backends.contains(backend));
        backends.retain(|backend| !is_routed(backend));
        if backends.is_empty() {
            return 0;
        }
        // A proxy that does not answer has nothing in flight.
        self.proxy.drain(backends, patience).await.unwrap_or_default()
    }

    pub async fn proxy_status(&self) -> Result<ProxyStatus> {
        self.proxy.status().await
    }
}

/// What the router needs to know of the services on this node.
pub type Services = BTreeMap<ServiceName, Arc<Routed>>;

pub struct Routed {
    pub record: ServiceRecord,
    /// The components that are told to run, and are to get no traffic just now.
    pub gates: BTreeMap<ComponentName, Gate>,
    /// Another copy answers, and the edge does better to ask that than to wait for this one.
    pub is_covered: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Gate {
    /// Requests wait for it.
    Held,
    Closed,
}
