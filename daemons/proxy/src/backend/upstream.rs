//! Backends that are spoken to in HTTP, and the TLS towards them.

use std::sync::Arc;

use mcp_proto::store;

use super::{BackendTls, Backends};
use crate::certificate::{Certificate, Reread};

pub struct Upstream {
    pub backends: Backends,
    pub tls: Option<Arc<BackendTls>>,
}

impl Upstream {
    /// `name` is what they must prove.
    pub fn build(
        addresses: &[String],
        tls: Option<&store::BackendTls>,
        name: &str,
        previous: Option<&Self>,
    ) -> anyhow::Result<Self> {
        let previous_tls = previous.and_then(|previous| previous.tls.as_ref());
        let tls = tls.map(|tls| BackendTls::build(tls, name, previous_tls)).transpose()?;
        // A pooled connection is good only under the rules by which it was opened.
        let reusable = previous.filter(|_| previous_tls.map(Arc::as_ptr) == tls.as_ref().map(Arc::as_ptr));
        Ok(Self { backends: Backends::parse(addresses, None, reusable.map(|it| &it.backends))?, tls })
    }

    fn client_certificate(&self) -> Option<&Certificate> {
        self.tls.as_ref()?.client_certificate.as_deref()
    }

    pub fn refresh(&self, reread: Reread) {
        self.client_certificate().inspect(|certificate| certificate.refresh(reread));
        self.backends.close_idle();
    }

    pub fn error(&self) -> Option<String> {
        self.client_certificate()?.error()
    }
}
