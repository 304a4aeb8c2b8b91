//! Routes that an operator adds by hand. One that can't be served is not kept.

use std::{collections::BTreeMap, net::IpAddr, path::Path, time::Duration};

use anyhow::{Context, Result};
use mcp_chassis::{database::lock, stream::internal};
use mcp_proto::{
    BadValue, SmallSet,
    dial::{Address, ListenAddress},
    names::{Hostname, or_empty},
    publication,
    spec::RouteMode,
    store::{self, KeyFiles},
    v1::{AddProxyRouteRequest, EdgeRoute, SetupEdgeRouteRequest},
};
use tonic::Status;

use super::{
    Router,
    certificates::Wanted,
    entry::{Entry, Origin},
    plan,
};
use crate::store::{Record, Store};

const LOOKUP_LIMIT: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, PartialEq)]
pub struct ManualRoute {
    pub listener: ListenAddress,
    pub hostname: Hostname,
    pub backend: Address,
    pub backend_tls: bool,
    /// Present exactly for l7.
    pub files: Option<KeyFiles>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct ManualEdgeRoute {
    pub hostname: Hostname,
    pub backend_hostname: String,
    pub backend_port: u16,
    /// As resolved last. A name in the zone is looked up there instead.
    pub addresses: SmallSet<IpAddr>,
}

impl TryFrom<store::ManualRoute> for ManualRoute {
    type Error = BadValue;

    fn try_from(wire: store::ManualRoute) -> Result<Self, BadValue> {
        let (listener, hostname, backend) =
            (wire.listener.parse()?, wire.hostname.parse()?, wire.backend.parse()?);
        let paths = [&wire.tls_cert, &wire.tls_key];
        let files = match wire.mode.parse()? {
            RouteMode::L7 if paths.iter().all(|path| Path::new(path).is_absolute()) => {
                Some(KeyFiles { chain_path: wire.tls_cert, key_path: wire.tls_key })
            }
            RouteMode::L7 => {
                return Err(BadValue(
                    "l7 needs a TLS certificate and key (--tls-cert, --tls-key), as absolute paths on the node".into(),
                ));
            }
            RouteMode::L4 if wire.backend_tls || paths.iter().any(|path| !path.is_empty()) => {
                return Err(BadValue(
                    "l4 passes TLS through, so it takes no TLS settings; use mode l7".into(),
                ));
            }
            RouteMode::L4 => None,
            RouteMode::Tcp | RouteMode::Udp => {
                return Err(BadValue(
                    "a route by hand is l4 or l7; tcp and udp routes are written in a definition".into(),
                ));
            }
        };
        Ok(Self { listener, hostname, backend, backend_tls: wire.backend_tls, files })
    }
}

impl TryFrom<store::ManualEdgeRoute> for ManualEdgeRoute {
    type Error = BadValue;

    fn try_from(wire: store::ManualEdgeRoute) -> Result<Self, BadValue> {
        let backend = &wire.backend_hostname;
        Ok(Self {
            hostname: wire.hostname.parse()?,
            backend_hostname: match backend.parse::<IpAddr>() {
                Ok(address) => address.to_string(),
                Err(_) => backend.parse::<Hostname>()?.to_string(),
            },
            backend_port: publication::port(wire.backend_port)?,
            addresses: wire.addresses.iter().filter_map(|address| address.parse().ok()).collect(),
        })
    }
}

impl From<&ManualEdgeRoute> for store::ManualEdgeRoute {
    fn from(route: &ManualEdgeRoute) -> Self {
        Self {
            hostname: route.hostname.to_string(),
            backend_hostname: route.backend_hostname.clone(),
            backend_port: route.backend_port.into(),
            addresses: route.addresses.iter().map(ToString::to_string).collect(),
        }
    }
}

pub async fn load<R: Record, T: TryFrom<R, Error = BadValue>>(store: &Store) -> Result<BTreeMap<String, T>> {
    store.all::<R>().await?.into_iter().map(|(key, record)| Ok((key, record.try_into()?))).collect()
}

async fn resolve(name: &str) -> Result<SmallSet<IpAddr>> {
    let found = tokio::time::timeout(LOOKUP_LIMIT, tokio::net::lookup_host((name, 0)))
        .await
        .context("no answer")??;
    Ok(found.map(|address| address.ip()).collect())
}

fn not_ready(error: anyhow::Error) -> Status {
    Status::failed_precondition(format!("{error:#}"))
}

impl Router {
    fn refuse_if_a_services(&self, port: u16, hostname: &Hostname) -> Result<(), Status> {
        let shown = lock(&self.shown);
        let same =
            shown.entries.iter().filter(|entry| entry.listener.port == port && entry.hostname == *hostname);
        match same.into_iter().find_map(Entry::service) {
            Some(service) => {
                Err(Status::already_exists(format!("{hostname} belongs to {service}; change its definition")))
            }
            None => Ok(()),
        }
    }

    /// Puts a route into the table, or puts back what was there if the proxy can't serve it.
    async fn try_out<T, R: Record>(
        &self,
        routes: impl Fn(&mut plan::Stored) -> &mut BTreeMap<String, T>,
        (key, route, record): (String, T, R),
        is_it: impl Fn(&Entry) -> bool,
    ) -> Result<(), Status> {
        let mut stored = self.stored.lock().await;
        let before = routes(&mut stored).insert(key.clone(), route);
        self.apply_locked(&stored).await;
        let position = lock(&self.shown).entries.iter().position(is_it);
        let error =
            position.and_then(|position| Some(self.report.borrow().routes.get(position)?.error.clone()));
        let kept = match error.filter(|error| !error.is_empty()) {
            Some(error) => Err(Status::failed_precondition(error)),
            None => self.host.store.put(&key, &record).await.map_err(internal),
        };
        if kept.is_err() {
            routes(&mut stored).remove(&key);
            routes(&mut stored).extend(before.map(|before| (key, before)));
            self.apply_locked(&stored).await;
        }
        kept
    }

    pub async fn add_route(&self, request: AddProxyRouteRequest) -> Result<(), Status> {
        let AddProxyRouteRequest {
            listener_addr: listener,
            hostname,
            backend,
            mode,
            backend_tls,
            tls_cert,
            tls_key,
        } = request;
        let record = store::ManualRoute { listener, hostname, backend, mode, backend_tls, tls_cert, tls_key };
        let route = ManualRoute::try_from(record.clone())?;
        let (listener, hostname) = (route.listener, route.hostname.clone());
        publication::port(listener.port)?;
        self.refuse_if_a_services(listener.port, &hostname)?;
        let is_it = |entry: &Entry| {
            entry.origin == Origin::Manual && entry.listener == listener && entry.hostname == hostname
        };
        self.try_out(|stored| &mut stored.routes, (format!("{listener} {hostname}"), route, record), is_it)
            .await
    }

    pub async fn remove_route(&self, listener: ListenAddress, hostname: &Hostname) -> Result<(), Status> {
        let (key, mut stored) = (format!("{listener} {hostname}"), self.stored.lock().await);
        if !stored.routes.contains_key(&key) {
            self.refuse_if_a_services(listener.port, hostname)?;
            return Err(Status::not_found(format!(
                "there is no route for {hostname} on {listener}; see `mcp route list`"
            )));
        }
        self.host.store.write::<store::ManualRoute>([(key.clone(), None)]).await.map_err(internal)?;
        stored.routes.remove(&key);
        self.apply_locked(&stored).await;
        Ok(())
    }

    pub async fn set_up_edge_route(&self, request: SetupEdgeRouteRequest) -> Result<(), Status> {
        let SetupEdgeRouteRequest { hostname, backend_hostname, backend_port, backend_tls } = request;
        let backend_port = publication::port(backend_port)?.into();
        let mut route = ManualEdgeRoute::try_from(store::ManualEdgeRoute {
            hostname,
            backend_hostname,
            backend_port,
            addresses: Vec::new(),
        })?;
        if !backend_tls {
            return Err(Status::invalid_argument(
                "backend_tls must be true: an edge speaks only TLS across the overlay",
            ));
        }
        let (hostname, backend) = (route.hostname.clone(), route.backend_hostname.clone());
        let (in_zone, zone) = {
            let stored = self.stored.lock().await;
            (stored.look_up(&backend).cloned(), stored.zone())
        };
        route.addresses = match in_zone {
            Some(addresses) => addresses,
            None if backend.parse().is_ok_and(|name: Hostname| name.is_within(&zone)) => {
                return Err(Status::invalid_argument(format!("{backend} is not in the zone; see `mcp dns`")));
            }
            None => resolve(&backend)
                .await
                .map_err(|error| Status::invalid_argument(format!("cannot resolve {backend}: {error:#}")))?,
        };
        let entry = plan::of_edge_route(&self.site().map_err(not_ready)?, &*self.stored.lock().await, &route);
        if !entry.problem.is_empty() {
            return Err(Status::invalid_argument(entry.problem));
        }
        self.refuse_if_a_services(entry.listener.port, &hostname)?;
        self.proxy.status().await.map_err(not_ready)?;

        let _reserved = self.certificates.reserve(entry.certificates().collect());
        for wanted in entry.certificates() {
            let has_no_way =
                matches!(wanted, Wanted::BuiltIn(_)) && self.host.config.master.address.is_none();
            self.obtain_if_missing(&wanted).await.map_err(if has_no_way { not_ready } else { internal })?;
        }
        let record = store::ManualEdgeRoute::from(&route);
        let is_it = |entry: &Entry| entry.is_public() && entry.hostname == hostname;
        self.try_out(|stored| &mut stored.edge_routes, (hostname.to_string(), route, record), is_it).await
    }

    pub async fn remove_edge_route(&self, hostname: &Hostname) -> Result<(), Status> {
        let mut stored = self.stored.lock().await;
        if !stored.edge_routes.contains_key(hostname.as_str()) {
            return self.refuse_if_a_services(self.host.config.edge.listen.port, hostname);
        }
        self.host
            .store
            .write::<store::ManualEdgeRoute>([(hostname.to_string(), None)])
            .await
            .map_err(internal)?;
        stored.edge_routes.remove(hostname.as_str());
        self.apply_locked(&stored).await;
        Ok(())
    }

    pub fn edge_routes(&self) -> Vec<EdgeRoute> {
        let shown = lock(&self.shown);
        let listed = |entry: &Entry| {
            let Origin::Edge { backend_hostname, backend_port, .. } = &entry.origin else { return None };
            let served = super::table::view(entry, shown.status.as_ref(), &self.certificates).certificate;
            Some(EdgeRoute {
                hostname: entry.hostname.to_string(),
                backend_hostname: backend_hostname.clone(),
                backend_port: (*backend_port).into(),
                cert_serial: or_empty(served.as_ref().map(|certificate| &certificate.serial)),
                cert_expires: or_empty(served.as_ref().map(|certificate| &certificate.not_after)),
            })
        };
        shown.entries.iter().filter(|entry| entry.whole_port.is_none()).filter_map(listed).collect()
    }

    /// A name that does not resolve just now keeps its last addresses.
    pub(super) async fn refresh_backends(&self) {
        let (routes, zone) = {
            let stored = self.stored.lock().await;
            (stored.edge_routes.clone(), stored.zone())
        };
        let is_outside = |route: &ManualEdgeRoute| {
            route.backend_hostname.parse().is_ok_and(|name: Hostname| !name.is_within(&zone))
        };
        for (key, route) in routes.into_iter().filter(|(_, route)| is_outside(route)) {
            let Ok(addresses) = resolve(&route.backend_hostname).await else { continue };
            let mut stored = self.stored.lock().await;
            if let Some(kept) =
                stored.edge_routes.get_mut(&key).filter(|kept| **kept == route && kept.addresses != addresses)
            {
                kept.addresses = addresses;
                let _ = self.host.store.put(&key, &store::ManualEdgeRoute::from(&*kept)).await;
            }
        }
    }
}
