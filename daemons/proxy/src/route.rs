//! One path of a virtual host, and where its traffic goes.

use std::{
    net::IpAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::ensure;
use mcp_proto::{
    dial::ListenAddress,
    names::Hostname,
    spec::RouteMode,
    store::{KeyFiles, ProxyRoute},
    v1::{CertificateInfo, ProxyRouteInfo},
};

use crate::{
    backend::{Backends, Upstream},
    certificate::Reread,
    failure::{Cause, Failure, Tally, rejected},
    proxy_protocol::ProxyProtocol,
    requests::Requests,
    rules::Rules,
};

pub struct Route {
    wire: ProxyRoute,
    /// `None`: it is not one that this proxy knows.
    pub mode: Option<RouteMode>,
    pub tally: Arc<Tally>,
    pub requests: Arc<Requests>,
    pub handling: Handling,
}

pub enum Handling {
    /// Bytes or datagrams, as they come.
    Pass(Backends, Option<ProxyProtocol>),
    Forward(Upstream, Option<Box<Rules>>),
    Refuse(String),
}

fn mode(wire: &ProxyRoute) -> anyhow::Result<RouteMode> {
    Ok(if wire.mode == ProxyRoute::WITH_RULES { RouteMode::L7 } else { wire.mode.parse()? })
}

impl Handling {
    fn build(wire: &ProxyRoute, name: &Hostname, previous: Option<&Route>) -> anyhow::Result<Self> {
        if mode(wire)? == RouteMode::L7 {
            let earlier = previous.and_then(Route::upstream);
            let upstream =
                Upstream::build(&wire.backends, wire.backend_tls.as_ref(), &name.server_name(), earlier)?;
            let rules = wire.rules.as_ref().map(|it| Rules::build(it, previous.and_then(Route::rules)));
            return Ok(Self::Forward(upstream, rules.transpose()?.map(Box::new)));
        }
        ensure!(wire.path.is_empty() && wire.rules.is_none(), "only an l7 route has a path or rules");
        let announcing = wire.proxy_protocol.as_ref().map(ProxyProtocol::parse).transpose()?;
        let earlier =
            previous.filter(|it| it.wire.mode == wire.mode && it.wire.proxy_protocol == wire.proxy_protocol);
        let source = announcing.as_ref().and_then(|it| it.source);
        Ok(Self::Pass(
            Backends::parse(&wire.backends, source, earlier.and_then(Route::backends))?,
            announcing,
        ))
    }
}

impl Route {
    pub fn build(
        wire: ProxyRoute,
        name: &Hostname,
        listener: ListenAddress,
        previous: Option<&Arc<Self>>,
    ) -> Arc<Self> {
        if let Some(unchanged) = previous.filter(|previous| previous.wire == wire) {
            return unchanged.clone();
        }
        let subject = match wire.service.as_str() {
            "" => format!("{name}{} at {listener}", wire.path),
            service => format!("{name}{} at {listener} ({service})", wire.path),
        };
        let handling = Handling::build(&wire, name, previous.map(Arc::as_ref));
        Arc::new(Self {
            mode: mode(&wire).ok(),
            handling: handling.unwrap_or_else(|error| Handling::Refuse(rejected(&subject, &error))),
            tally: previous.map_or_else(|| Arc::new(Tally::new(subject)), |previous| previous.tally.clone()),
            // A name may pass to another service, whose users must not see these.
            requests: previous
                .filter(|it| it.service() == wire.service)
                .map(|it| it.requests.clone())
                .unwrap_or_default(),
            wire,
        })
    }

    /// A route that no connection can reach, kept to show its error.
    pub fn nameless(wire: ProxyRoute, error: &anyhow::Error) -> Arc<Self> {
        let handling = Handling::Refuse(rejected(&wire.hostname, error));
        Arc::new(Self { wire, mode: None, tally: Arc::default(), requests: Arc::default(), handling })
    }

    /// Empty if it was added by hand.
    pub fn service(&self) -> &str {
        &self.wire.service
    }

    /// Empty: every path.
    pub fn path(&self) -> &str {
        &self.wire.path
    }

    pub fn is_http(&self) -> bool {
        self.mode == Some(RouteMode::L7)
    }

    pub fn has_the_rules_of(&self, other: &Self) -> bool {
        self.wire.rules == other.wire.rules && self.wire.path == other.wire.path
    }

    pub fn is_verifier(&self, path: &str) -> bool {
        self.wire.verifier_paths.iter().any(|own| own == path)
    }

    pub fn certificate_files(&self) -> Option<&KeyFiles> {
        self.wire.certificate.as_ref()
    }

    pub fn upstream(&self) -> Option<&Upstream> {
        if let Handling::Forward(upstream, _) = &self.handling { Some(upstream) } else { None }
    }

    pub fn rules(&self) -> Option<&Rules> {
        if let Handling::Forward(_, rules) = &self.handling { rules.as_deref() } else { None }
    }

    pub fn backends(&self) -> Option<&Backends> {
        match &self.handling {
            Handling::Pass(backends, _) | Handling::Forward(Upstream { backends, .. }, _) => Some(backends),
            Handling::Refuse(_) => None,
        }
    }

    /// How long a client may wait while there is no backend.
    pub fn hold(&self) -> Duration {
        Duration::from_secs(self.wire.hold_seconds.into())
    }

    pub fn record(&self, failure: Failure, client: IpAddr) -> Cause {
        self.tally.record(&failure, Some(client));
        failure.cause
    }

    pub fn refresh(&self, reread: Reread) {
        self.upstream().inspect(|upstream| upstream.refresh(reread));
        self.rules().inspect(|rules| rules.refresh(reread));
    }

    /// With its virtual host's certificate and errors.
    pub fn describe(&self, certificate: Option<CertificateInfo>, errors: Vec<String>) -> ProxyRouteInfo {
        let own = match &self.handling {
            Handling::Pass(..) => None,
            Handling::Forward(upstream, _) => upstream.error(),
            Handling::Refuse(error) => Some(error.clone()),
        };
        ProxyRouteInfo {
            hostname: self.wire.hostname.clone(),
            path: self.wire.path.clone(),
            backends: self.wire.backends.clone(),
            mode: self.mode.map_or_else(|| self.wire.mode.clone(), |mode| mode.to_string()),
            backend_tls: self.wire.backend_tls.is_some(),
            service: self.wire.service.clone(),
            certificate,
            error: Vec::from_iter(errors.into_iter().chain(own)).join("; "),
            served: self.tally.served.load(Relaxed),
            failures: self.tally.failures(),
            last_failure: self.tally.last_failure(),
        }
    }
}
