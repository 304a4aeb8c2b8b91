//! A route's rules, parsed, with what they remember between requests.

mod passwords;
mod rate;

use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue};
use mcp_proto::{names::Hostname, network::Network, spec::VerifierUrl, store};
pub use passwords::Passwords;
pub use rate::Limiter;

use crate::{backend::Upstream, certificate::Reread};

pub struct Rules {
    pub strips_path: bool,
    pub redirect_to: Option<Hostname>,
    pub allow: Vec<Network>,
    pub is_in_maintenance: bool,
    pub drops_identity: bool,
    pub limiter: Option<Arc<Limiter>>,
    pub passwords: Option<Passwords>,
    pub verifier: Option<(VerifierUrl, Upstream)>,
    /// An empty value removes the header.
    headers: Vec<(HeaderName, HeaderValue)>,
}

impl Rules {
    pub fn build(wire: &store::RouteRules, previous: Option<&Self>) -> anyhow::Result<Self> {
        let limiter = |rate| {
            let kept = previous.and_then(|it| it.limiter.clone()).filter(|it| it.rate == rate);
            kept.unwrap_or_else(|| Arc::new(Limiter::new(rate)))
        };
        let verifier = |wire: &store::Verifier| {
            let (url, earlier) =
                (wire.url.parse::<VerifierUrl>()?, previous.and_then(|it| it.verifier.as_ref()));
            let upstream = Upstream::build(
                &wire.backends,
                wire.tls.as_ref(),
                url.host.trim_matches(['[', ']']),
                earlier.map(|it| &it.1),
            )?;
            anyhow::Ok((url, upstream))
        };
        let header =
            |(name, value): (&String, &String)| anyhow::Ok((name.try_into()?, value.trim().try_into()?));
        Ok(Self {
            strips_path: wire.strip_path,
            redirect_to: Hostname::optional(&wire.redirect_to)?,
            allow: wire.allow.iter().map(|it| it.parse()).collect::<Result<_, _>>()?,
            drops_identity: wire.drop_identity,
            is_in_maintenance: wire.in_maintenance,
            limiter: (!wire.rate_limit.is_empty())
                .then(|| wire.rate_limit.parse().map(limiter))
                .transpose()?,
            passwords: wire.htpasswd.as_deref().map(Passwords::parse).transpose()?,
            verifier: wire.forward_auth.as_ref().map(verifier).transpose()?,
            headers: wire.headers.iter().map(header).collect::<Result<_, _>>()?,
        })
    }

    pub fn set_headers(&self, headers: &mut HeaderMap) {
        for (name, value) in &self.headers {
            match value.is_empty() {
                true => headers.remove(name),
                false => headers.insert(name, value.clone()),
            };
        }
    }

    pub fn refresh(&self, reread: Reread) {
        self.limiter.as_ref().inspect(|limiter| limiter.forget_idle());
        self.verifier.as_ref().inspect(|(_, upstream)| upstream.refresh(reread));
    }
}
