//! TLS towards a route's backends.

use std::sync::Arc;

use anyhow::Context;
use mcp_proto::{
    holder, store,
    tls::{self, provider},
};
use rustls::{ClientConfig, client::Resumption, pki_types::ServerName};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::{Protocol, blame, socket::BackendSocket};
use crate::{certificate::Certificate, failure::Failure, protocol, trust};

pub struct BackendTls {
    wire: store::BackendTls,
    pub name: ServerName<'static>,
    pub client_certificate: Option<Arc<Certificate>>,
    any_version: TlsConnector,
    http1_only: TlsConnector,
}

impl BackendTls {
    /// Gives `previous` itself if nothing changed.
    pub fn build(
        wire: &store::BackendTls,
        name: &str,
        previous: Option<&Arc<Self>>,
    ) -> anyhow::Result<Arc<Self>> {
        if let Some(unchanged) =
            previous.filter(|previous| previous.wire == *wire && previous.name.to_str() == name)
        {
            return Ok(unchanged.clone());
        }
        let earlier = previous.and_then(|previous| previous.client_certificate.as_ref());
        let client_certificate =
            wire.client_certificate.as_ref().map(|files| Certificate::new(files, None, earlier));
        let mut roots = trust::roots(&wire.roots_pem).context("cannot use the backend's roots")?;
        if wire.system_roots {
            roots.extend(tls::roots(None).into_iter().flat_map(|system| system.roots));
        }
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        let mut config = match &client_certificate {
            Some(certificate) => builder.with_client_cert_resolver(certificate.clone()),
            None => builder.with_no_client_auth(),
        };
        // A resumed session would go on using a client certificate that has been replaced.
        config.resumption = Resumption::disabled();
        let offering = |protocols: &[&str], between_proxies: &str| {
            let mut config = config.clone();
            config.alpn_protocols = protocols.iter().copied().map(Vec::from).collect();
            // Only an edge has a certificate to show.
            config.alpn_protocols.extend(wire.client_certificate.as_ref().map(|_| between_proxies.into()));
            TlsConnector::from(Arc::new(config))
        };
        Ok(Arc::new(Self {
            wire: wire.clone(),
            name: name.to_string().try_into()?,
            client_certificate,
            any_version: offering(&["h2", "http/1.1"], protocol::HTTP2),
            http1_only: offering(&["http/1.1"], protocol::HTTP1),
        }))
    }

    /// `only` is `None` to let the backend choose.
    pub async fn connect(
        &self,
        tcp: BackendSocket,
        only: Option<Protocol>,
    ) -> Result<TlsStream<BackendSocket>, Failure> {
        let connector = if only == Some(Protocol::Http1) { &self.http1_only } else { &self.any_version };
        let stream = connector.connect(self.name.clone(), tcp).await.map_err(|error| blame(&error))?;
        let leaf = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        if leaf.is_some_and(|leaf| holder::is_revoked(leaf, &self.wire.revoked_nodes)) {
            let revoked = rustls::Error::InvalidCertificate(rustls::CertificateError::Revoked);
            return Err(blame(&std::io::Error::other(revoked)));
        }
        Ok(stream)
    }
}
