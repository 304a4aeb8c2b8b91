//! Whom the proxy believes: backends, by their route's roots, and edges, by their listener's authority.

use std::sync::Arc;

use anyhow::{Context, ensure};
use mcp_proto::{
    holder::{self, Revocations},
    tls::provider,
};
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, UnixTime, pem::PemObject},
    server::{WebPkiClientVerifier, danger::ClientCertVerifier},
};

pub fn roots(pem: &str) -> anyhow::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(pem.as_bytes()) {
        roots.add(certificate?)?;
    }
    ensure!(!roots.is_empty(), "it holds no PEM certificate");
    Ok(roots)
}

/// A listener's `edge_ca_pem`. One value lasts for as long as that and its `revoked_nodes` stay the same.
pub struct EdgeTrust {
    pub pem: String,
    pub revoked: Revocations,
    pub verifier: Arc<dyn ClientCertVerifier>,
    /// Why no client is taken for an edge although an authority is named.
    pub error: Option<String>,
}

impl EdgeTrust {
    pub fn new(pem: String, revoked: Revocations) -> Self {
        let optional = || {
            let roots = roots(&pem).context("cannot use the edges' authority")?;
            let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), provider());
            anyhow::Ok(builder.allow_unauthenticated().build()?)
        };
        let (verifier, error) = match (!pem.trim().is_empty()).then(optional) {
            Some(Ok(verifier)) => (verifier, None),
            Some(Err(error)) => (
                WebPkiClientVerifier::no_client_auth(),
                Some(crate::failure::rejected("edge_ca_pem", &error)),
            ),
            None => (WebPkiClientVerifier::no_client_auth(), None),
        };
        Self { pem, revoked, verifier, error }
    }
}

/// The chain that a client proved in its handshake.
pub struct EdgeProof {
    pub chain: Vec<CertificateDer<'static>>,
    pub checked_by: Arc<EdgeTrust>,
}

impl EdgeProof {
    /// `None` for a removed node's chain. Its holder is then a client like any other.
    pub fn of(chain: &[CertificateDer<'static>], trust: &Arc<EdgeTrust>) -> Option<Self> {
        let is_revoked = holder::is_revoked(chain.first()?, &trust.revoked);
        (!is_revoked).then(|| Self { chain: chain.to_vec(), checked_by: trust.clone() })
    }

    /// A connection may outlive the authority that let it in, or its node.
    pub fn satisfies(&self, trust: &Arc<EdgeTrust>) -> bool {
        let verifies = |(leaf, rest)| {
            trust.verifier.verify_client_cert(leaf, rest, UnixTime::now()).is_ok()
                && !holder::is_revoked(leaf, &trust.revoked)
        };
        Arc::ptr_eq(&self.checked_by, trust)
            || trust.verifier.offer_client_auth() && self.chain.split_first().is_some_and(verifies)
    }
}
