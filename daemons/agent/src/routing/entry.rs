//! One route of the node's proxy, as it is planned.

use std::net::SocketAddr;

use mcp_proto::{
    dial::ListenAddress,
    names::{Hostname, ServiceName},
    node::CertificateSource,
    spec::{PathPrefix, Protocol, RouteMode},
    store::{KeyFiles, ProxyProtocol, RouteRules},
};

use super::certificates::Wanted;

#[derive(Debug, Clone, PartialEq)]
pub enum Origin {
    /// A route of a service on this node.
    Service(ServiceName),
    Manual,
    /// On the public listener. `None`: set up by hand.
    Edge {
        service: Option<ServiceName>,
        backend_hostname: String,
        backend_port: u16,
    },
}

#[derive(Debug, Clone, PartialEq)]
pub enum Credential {
    /// It passes TLS through.
    None,
    Files(KeyFiles),
    Managed(Wanted),
}

/// How the proxy speaks to what is behind an l7 route.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Onward {
    Plain,
    Tls,
    /// To another node's proxy, showing this edge's own certificate.
    TlsAsEdge,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Entry {
    pub listener: ListenAddress,
    /// Where the listener is reached from the overlay.
    pub address: SocketAddr,
    pub hostname: Hostname,
    pub path: PathPrefix,
    /// `None`: it shares its listener, by SNI.
    pub whole_port: Option<Protocol>,
    pub origin: Origin,
    pub credential: Credential,
    pub backends: Vec<String>,
    /// Requests wait for it to have a backend.
    pub is_held: bool,
    pub onward: Onward,
    /// Less the authorities that a verifier may be from.
    pub rules: RouteRules,
    pub verifier_paths: Vec<String>,
    pub proxy_protocol: Option<ProxyProtocol>,
    /// The one that its component is given. The route is served without it too.
    pub component_certificate: Option<Wanted>,
    /// Why it is left out of the table.
    pub problem: String,
}

impl Entry {
    pub fn service(&self) -> Option<&ServiceName> {
        match &self.origin {
            Origin::Service(service) => Some(service),
            Origin::Edge { service, .. } => service.as_ref(),
            Origin::Manual => None,
        }
    }

    pub fn owner(&self) -> String {
        self.service()
            .map_or("a route that was added by hand".into(), |service| format!("the service {service}"))
    }

    pub fn is_public(&self) -> bool {
        matches!(self.origin, Origin::Edge { .. })
    }

    pub fn mode(&self) -> RouteMode {
        let by_sni = if self.credential == Credential::None { RouteMode::L4 } else { RouteMode::L7 };
        self.whole_port.map_or(by_sni, Into::into)
    }

    /// As the proxy's table and status have it.
    pub fn socket(&self) -> String {
        format!("{}{}", self.listener, if self.whole_port == Some(Protocol::Udp) { "/udp" } else { "" })
    }

    /// Whether one listener can't have both.
    pub fn clashes_with(&self, other: &Self) -> bool {
        let have_own_paths = [self.mode(), other.mode()] == [RouteMode::L7; 2] && self.path != other.path;
        self.mode().protocol() == other.mode().protocol()
            && (self.whole_port.or(other.whole_port).is_some()
                || self.hostname == other.hostname && !have_own_paths)
    }

    /// An order for a wildcard that is held back, as for want of DNS-01, would only use up the authority's patience.
    pub fn can_be_certified(&self) -> bool {
        self.problem.is_empty() || !self.hostname.is_wildcard()
    }

    /// Those that the agent must obtain before it can be served.
    pub fn certificates(&self) -> impl Iterator<Item = Wanted> + use<> {
        let own = match &self.credential {
            Credential::Managed(wanted) => Some(wanted.clone()),
            Credential::None | Credential::Files(_) => None,
        };
        own.into_iter().chain((self.onward == Onward::TlsAsEdge).then_some(Wanted::EdgeIdentity))
    }

    pub fn source(&self) -> Option<CertificateSource> {
        match self.credential {
            Credential::None => None,
            Credential::Files(_) => Some(CertificateSource::File),
            Credential::Managed(Wanted::Acme(_)) => Some(CertificateSource::Acme),
            Credential::Managed(Wanted::BuiltIn(_) | Wanted::EdgeIdentity | Wanted::Component(..)) => {
                Some(CertificateSource::BuiltIn)
            }
        }
    }
}
