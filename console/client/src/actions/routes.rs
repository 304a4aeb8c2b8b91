//! Routes and their certificates.

use std::net::SocketAddr;

use jiff::Timestamp;
use mcp_proto::{
    names::{Hostname, NodeName, ServiceName},
    node::CertificateSource,
    spec::RouteMode,
    v1::{self, DiagnoseRequest, Diagnosis, Hop, Outcome, change_route_request::Change},
};

use crate::{Client, Result, workspace::config::OperatorConfig};

/// A name that a node's proxy should answer to.
#[derive(Debug, Clone, PartialEq)]
pub struct Route {
    pub hostname: Hostname,
    /// Empty: every path.
    pub path: String,
    pub redirect_to: Option<Hostname>,
    pub node: NodeName,
    /// `None`: added by hand.
    pub service: Option<ServiceName>,
    /// On an edge's public listener.
    pub public: bool,
    /// Where its listener is reached from the overlay.
    pub address: Option<SocketAddr>,
    pub mode: RouteMode,
    pub backends: Vec<String>,
    /// The one being served.
    pub certificate: Option<Certificate>,
    pub source: CertificateSource,
    /// Why it is not being served as it should be.
    pub error: String,
    pub renewal_error: String,
    /// The node is out of reach, and this is what it said last.
    pub stale: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Certificate {
    /// In decimal.
    pub serial: String,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
    /// The subjects, the leaf's first.
    pub chain: Vec<String>,
    /// Of the last in the chain.
    pub issuer: String,
}

impl Route {
    pub(crate) fn from_wire(wire: v1::RouteView, node: &NodeName, stale: bool) -> Option<Self> {
        let certificate = wire.certificate.and_then(|wire| {
            let (not_before, not_after) = (wire.not_before.parse().ok()?, wire.not_after.parse().ok()?);
            Some(Certificate {
                serial: wire.serial,
                not_before,
                not_after,
                chain: wire.chain,
                issuer: wire.issuer,
            })
        });
        Some(Self {
            hostname: wire.hostname.parse().ok()?,
            path: wire.path,
            redirect_to: wire.redirect_to.parse().ok(),
            node: node.clone(),
            service: wire.service.parse().ok(),
            public: wire.public,
            address: wire.address.parse().ok(),
            mode: wire.mode.parse().unwrap_or_default(),
            backends: wire.backends,
            certificate,
            source: wire.certificate_source.parse().unwrap_or_default(),
            error: wire.error,
            renewal_error: wire.renewal_error,
            stale,
        })
    }

    pub fn expires(&self) -> Option<Timestamp> {
        self.certificate.as_ref().map(|certificate| certificate.not_after)
    }

    /// Its hostname, with what tells it from that name's other routes.
    pub fn label(&self) -> String {
        match (self.mode.whole_port(), self.address) {
            (Some(protocol), Some(address)) => format!("{}:{}/{protocol}", self.hostname, address.port()),
            _ => format!("{}{}", self.hostname, self.path),
        }
    }

    /// `None`: it has no certificate to come from anywhere.
    pub fn certificate_source(&self) -> Option<CertificateSource> {
        Some(self.source).filter(|_| self.mode.whole_port().is_none())
    }

    pub fn url(&self) -> String {
        match (self.mode.whole_port(), self.address) {
            // The service's name in the zone does not lead to its edge.
            (Some(protocol), Some(address)) if self.public => {
                format!("port {}/{protocol} of {}", address.port(), self.node)
            }
            (Some(_), _) => self.label(),
            (None, address) => {
                self.hostname.example().https_url(address.map(|it| it.port()))
                    + self.path.trim_start_matches('/')
            }
        }
    }

    /// A command that fetches it even if its name is not in DNS and its authority is the fleet's own.
    pub fn curl_command(&self, config: &OperatorConfig) -> String {
        if let Some((protocol, address)) = self.mode.whole_port().zip(self.address) {
            let flag = if protocol == mcp_proto::spec::Protocol::Udp { " -u" } else { "" };
            return format!("nc{flag} {} {}", address.ip(), address.port());
        }
        let mut command = String::from("curl");
        if let Some(root) = config.ca_cert().filter(|_| self.source == CertificateSource::BuiltIn) {
            command += &format!(" --cacert {}", shell_word(&root.to_string_lossy()));
        }
        if let Some(address) = self.address {
            command += &format!(" --connect-to {}", shell_word(&format!("::{address}")));
        }
        format!("{command} {}", shell_word(&self.url()))
    }
}

pub fn shell_word(text: &str) -> String {
    if text.chars().all(|character| character.is_ascii_alphanumeric() || "/._:-".contains(character)) {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

pub fn first_broken(diagnosis: &Diagnosis) -> Option<&Hop> {
    diagnosis.paths.iter().flat_map(|path| &path.hops).find(|hop| hop.outcome() == Outcome::Failed)
}

impl Client {
    /// Returns the node that made the change.
    pub async fn change_route(&self, node: Option<&NodeName>, change: Change) -> Result<String> {
        self.backend().change_route(node, change).await
    }

    pub async fn set_maintenance(&self, service: &ServiceName, on: bool) -> Result<()> {
        let request = v1::SetMaintenanceRequest { service: service.to_string(), on };
        self.call(async move |mut master| master.set_maintenance(request).await).await.map(drop)
    }

    /// What a node's proxy is serving at this moment, with its counts.
    pub async fn proxy_routes(&self, node: &NodeName) -> Result<v1::ListProxyRoutesResponse> {
        self.backend().proxy_routes(node).await
    }

    pub async fn dns_records(&self) -> Result<v1::ListDnsRecordsResponse> {
        self.backend().dns_records().await
    }

    /// Tests each hop of a request to the service, now. It takes a few seconds at most.
    pub async fn diagnose(&self, service: &ServiceName) -> Result<Diagnosis> {
        let request = DiagnoseRequest { service: service.to_string() };
        self.call(async move |mut master| master.diagnose(request).await).await
    }

    /// Whether each public name leads to its edge.
    pub async fn check_dns(&self) -> Result<Vec<v1::DnsCheck>> {
        Ok(self.call(async |mut master| master.check_dns(v1::CheckDnsRequest {}).await).await?.checks)
    }
}
