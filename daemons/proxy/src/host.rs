//! A virtual host: one name on one listener, its certificate, and its routes by path.

use std::{cmp::Reverse, sync::Arc};

use anyhow::Context;
use mcp_proto::{names::Hostname, store::KeyFiles, tls::provider};
use rustls::ServerConfig;

use crate::{
    certificate::{Certificate, Reread},
    failure::rejected,
    protocol,
    route::Route,
    trust::EdgeTrust,
};

pub struct VirtualHost {
    pub name: Hostname,
    /// The longest path first. There is at least one.
    pub routes: Vec<Arc<Route>>,
    /// `None`: its route is not `l7`.
    pub termination: Option<Result<Arc<Termination>, String>>,
}

pub struct Termination {
    pub certificate: Arc<Certificate>,
    pub trust: Arc<EdgeTrust>,
    /// Holds the sessions that may be resumed, so none is resumed under another name or authority.
    pub server: Arc<ServerConfig>,
}

impl VirtualHost {
    pub fn build(
        name: Hostname,
        mut routes: Vec<Arc<Route>>,
        trust: &Arc<EdgeTrust>,
        previous: Option<&Self>,
    ) -> Self {
        routes.sort_by_key(|route| Reverse(route.path().len()));
        let termination = routes.iter().find(|route| route.is_http()).map(|route| {
            let files = route.certificate_files().context("an l7 route needs a certificate");
            let built = files.and_then(|files| {
                Termination::build(files, &name, trust, previous.and_then(Self::terminated))
            });
            built.map_err(|error| rejected(name.as_str(), &error))
        });
        Self { name, routes, termination }
    }

    pub fn terminated(&self) -> Option<&Arc<Termination>> {
        self.termination.as_ref()?.as_ref().ok()
    }

    /// The route that has exactly this path.
    pub fn route(&self, path: &str) -> Option<&Arc<Route>> {
        self.routes.iter().find(|route| route.path() == path)
    }

    pub fn has_paths(&self) -> bool {
        self.routes.iter().any(|route| !route.path().is_empty())
    }

    pub fn refresh(&self, reread: Reread) {
        self.terminated().inspect(|it| it.certificate.refresh(reread));
        self.routes.iter().for_each(|route| route.refresh(reread));
    }

    pub fn errors(&self) -> Vec<String> {
        match &self.termination {
            None => Vec::new(),
            Some(Ok(it)) => it.certificate.error().into_iter().chain(it.trust.error.clone()).collect(),
            Some(Err(error)) => vec![error.clone()],
        }
    }
}

impl Termination {
    fn build(
        files: &KeyFiles,
        name: &Hostname,
        trust: &Arc<EdgeTrust>,
        previous: Option<&Arc<Self>>,
    ) -> anyhow::Result<Arc<Self>> {
        let certificate = Certificate::new(files, Some(name), previous.map(|previous| &previous.certificate));
        if let Some(unchanged) =
            previous.filter(|it| Arc::ptr_eq(&it.certificate, &certificate) && Arc::ptr_eq(&it.trust, trust))
        {
            return Ok(unchanged.clone());
        }
        let mut server = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(trust.verifier.clone())
            .with_cert_resolver(certificate.clone());
        let for_edges =
            [protocol::HTTP2, protocol::HTTP1].into_iter().filter(|_| trust.verifier.offer_client_auth());
        server.alpn_protocols = for_edges.chain(["h2", "http/1.1", "http/1.0"]).map(Vec::from).collect();
        Ok(Arc::new(Self { certificate, trust: trust.clone(), server: server.into() }))
    }
}
