//! Whose tokens a daemon believes: the master's, an outside issuer's, and nobody's who has been revoked.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use anyhow::Context;
use futures_util::FutureExt;
use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use mcp_proto::files;
use rustls::pki_types::{SubjectPublicKeyInfoDer, pem::PemObject};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::watch;

use crate::{
    database::lock,
    token::{Bearing, Caller, Epoch, Role, Verifier, explain},
};

pub use mcp_proto::holder::Revocations;

/// An issuer of Ed25519 JWTs, such as MCIAS.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OutsideSection {
    pub public_key: PathBuf,
    pub issuer: Option<String>,
    pub audience: Option<String>,
    pub name_claim: Option<String>,
    pub role_claim: Option<String>,
    /// From the issuer's names for roles to ours. One that is not here stands for ours of that name.
    #[serde(default)]
    pub roles: BTreeMap<String, Role>,
}

struct Outside {
    config: OutsideSection,
    key: DecodingKey,
    rules: Validation,
}

impl Outside {
    fn new(config: &OutsideSection) -> anyhow::Result<Self> {
        /// What comes before the key's 32 bytes in its DER.
        const ED25519: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";
        let der =
            SubjectPublicKeyInfoDer::from_pem_slice(files::read_text(&config.public_key)?.as_bytes()).ok();
        let key = der.as_ref().and_then(|der| der.strip_prefix(ED25519));
        let key = key.with_context(|| {
            format!(
                "{} ([mcias] public_key) is not an Ed25519 public key in PEM",
                config.public_key.display()
            )
        })?;
        let mut rules = Validation::new(Algorithm::EdDSA);
        (rules.validate_nbf, rules.validate_aud) = (true, config.audience.is_some());
        if let Some(issuer) = &config.issuer {
            rules.set_issuer(&[issuer]);
            rules.required_spec_claims.insert("iss".into());
        }
        if let Some(audience) = &config.audience {
            rules.set_audience(&[audience]);
            rules.required_spec_claims.insert("aud".into());
        }
        Ok(Self { config: config.clone(), key: DecodingKey::from_ed_der(key), rules })
    }

    fn verify(&self, token: &str) -> Result<Bearing, &'static str> {
        let claims = jsonwebtoken::decode::<Value>(token, &self.key, &self.rules).map_err(explain)?.claims;
        let OutsideSection { name_claim, role_claim, roles, .. } = &self.config;
        let name = claims[name_claim.as_deref().unwrap_or("sub")].as_str().filter(|name| !name.is_empty());
        let name = name.ok_or("the token has no name; check [mcias] name_claim")?;
        let claimed = &claims[role_claim.as_deref().unwrap_or("roles")];
        let claimed = claimed.as_array().into_iter().flatten().chain([claimed]).filter_map(Value::as_str);
        let ours =
            |word: &str| roles.get(word).or(Role::ALL.iter().find(|role| role.as_str() == word)).copied();
        let role = claimed.filter_map(ours).filter(|role| *role <= Role::Master).max();
        let role =
            role.ok_or("the token has no role that this fleet knows; check [mcias] role_claim and roles")?;
        // With no time of issue, any revocation of its name holds.
        Ok(Bearing {
            caller: Caller::new(name, role),
            issued: claims["iat"].as_i64().unwrap_or(i64::MIN),
            life: None,
            invite: None,
        })
    }
}

/// Verifies a token that a node signed with its own key.
pub type NodeProofs = Box<dyn Fn(&str) -> Option<Result<Bearing, &'static str>> + Send + Sync>;

pub struct Trust {
    master: Mutex<Option<Arc<Verifier>>>,
    outside: Option<Outside>,
    nodes: Option<NodeProofs>,
    revoked: watch::Sender<Revocations>,
    /// Of the newest leader that has called.
    epoch: watch::Sender<Epoch>,
}

fn is_revoked(revoked: &Revocations, bearing: &Bearing) -> bool {
    bearing.caller.role != Role::Master
        && revoked.get(&bearing.caller.name).is_some_and(|until| bearing.issued <= *until)
}

pub const REVOKED: &str = "this identity has been revoked; ask an admin for a new invite";
const SUPERSEDED: &str = "a newer leader has taken over from this master";

impl Trust {
    pub fn new(outside: Option<&OutsideSection>, nodes: Option<NodeProofs>) -> anyhow::Result<Self> {
        Ok(Self {
            master: Mutex::default(),
            outside: outside.map(Outside::new).transpose()?,
            nodes,
            revoked: watch::Sender::default(),
            epoch: watch::Sender::default(),
        })
    }

    pub fn believe(&self, master: Verifier) {
        *lock(&self.master) = Some(Arc::new(master));
    }

    /// Only ever adds, so that a master with an older database lets nobody back in. True if there was news.
    pub fn revoke(&self, revocations: Revocations) -> bool {
        self.revoked.send_if_modified(|known| {
            let news: Vec<_> =
                revocations.into_iter().filter(|(name, until)| known.get(name) < Some(until)).collect();
            let has_news = !news.is_empty();
            known.extend(news);
            has_news
        })
    }

    pub fn revocations(&self) -> Revocations {
        self.revoked.borrow().clone()
    }

    /// From now on, older leaders are refused.
    pub fn follow(&self, epoch: Epoch) {
        self.epoch.send_if_modified(|newest| std::mem::replace(newest, epoch.max(*newest)) < epoch);
    }

    pub(crate) fn identify(&self, token: &str) -> Result<Bearing, &'static str> {
        let master = lock(&self.master).clone();
        let by_master =
            || master.ok_or("this agent has not yet learnt from its master whom to trust")?.verify(token);
        let bearing = match (self.nodes.as_ref().and_then(|nodes| nodes(token)), &self.outside) {
            (Some(proved), _) => proved,
            (None, Some(outside)) if !Verifier::claims_to_be_ours(token) => outside.verify(token),
            (None, _) => by_master(),
        }?;
        // Only the master knows nodes' keys, and only there has a node any business.
        if bearing.caller.role == Role::Agent && self.nodes.is_none() {
            return Err("a node's token is good only on the master");
        }
        if let Some(epoch) = bearing.caller.epoch {
            self.follow(epoch);
            if epoch < *self.epoch.borrow() {
                return Err(SUPERSEDED);
            }
        }
        if is_revoked(&self.revoked.borrow(), &bearing) { Err(REVOKED) } else { Ok(bearing) }
    }

    /// Ends with the reason.
    pub(crate) fn until_refused(
        &self,
        bearing: Bearing,
    ) -> impl Future<Output = &'static str> + Send + use<> {
        let (mut revoked, mut newest) = (self.revoked.subscribe(), self.epoch.subscribe());
        async move {
            match bearing.caller.epoch {
                Some(epoch) => newest.wait_for(|newest| epoch < *newest).map(|_| SUPERSEDED).await,
                None => revoked.wait_for(|revoked| is_revoked(revoked, &bearing)).map(|_| REVOKED).await,
            }
        }
    }
}
