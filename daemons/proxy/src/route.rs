//! One hostname on one listener, and what becomes of its connections.

use std::{
    net::IpAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::Context;
use mcp_proto::{
    dial::ListenAddress, names::Hostname, spec::RouteMode, store::ProxyRoute, tls::provider,
    v1::ProxyRouteInfo,
};
use rustls::ServerConfig;

use crate::{
    backend::{BackendTls, Backends},
    certificate::{Certificate, Reread},
    failure::{Cause, Failure, Tally, rejected},
    protocol,
    requests::Requests,
    trust::EdgeTrust,
};

pub struct Route {
    wire: ProxyRoute,
    pub tally: Arc<Tally>,
    pub requests: Arc<Requests>,
    pub handling: Handling,
}

pub enum Handling {
    Pass(Backends),
    Terminate(Termination),
    Refuse(String),
}

pub struct Termination {
    pub certificate: Arc<Certificate>,
    pub trust: Arc<EdgeTrust>,
    /// Holds the sessions that may be resumed, so none is resumed under another name or authority.
    pub server: Arc<ServerConfig>,
    pub backends: Backends,
    pub backend_tls: Option<Arc<BackendTls>>,
}

impl Route {
    pub fn build(
        wire: ProxyRoute,
        name: &Hostname,
        listener: ListenAddress,
        trust: &Arc<EdgeTrust>,
        previous: Option<&Arc<Self>>,
    ) -> Arc<Self> {
        let terminated = previous.and_then(|previous| previous.termination());
        let same_trust = terminated.is_none_or(|terminated| Arc::ptr_eq(&terminated.trust, trust));
        if let Some(unchanged) = previous.filter(|previous| previous.wire == wire && same_trust) {
            return unchanged.clone();
        }
        let subject = match wire.service.as_str() {
            "" => format!("{name} at {listener}"),
            service => format!("{name} at {listener} ({service})"),
        };
        let handling = || {
            anyhow::Ok(match wire.mode.parse()? {
                RouteMode::L4 => {
                    let passed =
                        previous.filter(|_| terminated.is_none()).and_then(|previous| previous.backends());
                    Handling::Pass(Backends::parse(&wire.backends, passed)?)
                }
                RouteMode::L7 => Handling::Terminate(Termination::build(&wire, name, trust, terminated)?),
            })
        };
        Arc::new(Self {
            handling: handling().unwrap_or_else(|error| Handling::Refuse(rejected(&subject, &error))),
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
        Arc::new(Self { wire, tally: Arc::default(), requests: Arc::default(), handling })
    }

    /// Empty if it was added by hand.
    pub fn service(&self) -> &str {
        &self.wire.service
    }

    pub fn termination(&self) -> Option<&Termination> {
        match &self.handling {
            Handling::Terminate(termination) => Some(termination),
            Handling::Pass(_) | Handling::Refuse(_) => None,
        }
    }

    pub fn backends(&self) -> Option<&Backends> {
        match &self.handling {
            Handling::Pass(backends) | Handling::Terminate(Termination { backends, .. }) => Some(backends),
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
        if let Some(termination) = self.termination() {
            termination.certificates().for_each(|certificate| certificate.refresh(reread));
            termination.backends.close_idle();
        }
    }

    pub fn describe(&self) -> ProxyRouteInfo {
        let errors: Vec<String> = match &self.handling {
            Handling::Pass(_) => Vec::new(),
            Handling::Terminate(termination) => {
                let of_certificates = termination.certificates().filter_map(Certificate::error);
                of_certificates.chain(termination.trust.error.clone()).collect()
            }
            Handling::Refuse(error) => vec![error.clone()],
        };
        ProxyRouteInfo {
            hostname: self.wire.hostname.clone(),
            backends: self.wire.backends.clone(),
            mode: self.wire.mode.clone(),
            backend_tls: self.wire.backend_tls.is_some(),
            service: self.wire.service.clone(),
            certificate: self.termination().and_then(|termination| termination.certificate.describe()),
            error: errors.join("; "),
            served: self.tally.served.load(Relaxed),
            failures: self.tally.failures(),
            last_failure: self.tally.last_failure(),
        }
    }
}

impl Termination {
    fn build(
        wire: &ProxyRoute,
        name: &Hostname,
        trust: &Arc<EdgeTrust>,
        previous: Option<&Self>,
    ) -> anyhow::Result<Self> {
        let files = wire.certificate.as_ref().context("an l7 route needs a certificate")?;
        let certificate = Certificate::new(files, Some(name), previous.map(|previous| &previous.certificate));
        let mut server = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(trust.verifier.clone())
            .with_cert_resolver(certificate.clone());
        let for_edges =
            [protocol::HTTP2, protocol::HTTP1].into_iter().filter(|_| trust.verifier.offer_client_auth());
        server.alpn_protocols = for_edges.chain(["h2", "http/1.1", "http/1.0"]).map(Vec::from).collect();

        let previous_tls = previous.and_then(|previous| previous.backend_tls.as_ref());
        let backend_tls =
            wire.backend_tls.as_ref().map(|tls| BackendTls::build(tls, name, previous_tls)).transpose()?;
        // A pooled connection is good only under the rules by which it was opened.
        let same_tls = previous_tls.map(Arc::as_ptr) == backend_tls.as_ref().map(Arc::as_ptr);
        let reusable = previous.filter(|_| same_tls).map(|previous| &previous.backends);
        let backends = Backends::parse(&wire.backends, reusable)?;
        Ok(Self { certificate, trust: trust.clone(), server: server.into(), backends, backend_tls })
    }

    fn certificates(&self) -> impl Iterator<Item = &Certificate> {
        let client = self.backend_tls.as_ref().and_then(|tls| tls.client_certificate.as_deref());
        [&*self.certificate].into_iter().chain(client)
    }
}
