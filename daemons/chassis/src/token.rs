//! Bearer tokens: Ed25519 JWTs that the master signs and every daemon verifies offline.

use std::time::Duration;

use anyhow::anyhow;
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation, errors::ErrorKind};
use mcp_proto::{
    names::NodeName,
    node::NodeRole,
    user_token::{BY_MASTER, DirectKey, Proof, SEPARATOR},
};
use serde::{Deserialize, Serialize};

use crate::scope::Scope;

pub use mcp_proto::holder::AGENT_PREFIX;

const BY_NODE: &str = "mcp-node";

mcp_proto::keywords! {
    pub enum Role as "role" {
        Viewer = "viewer",
        Operator = "operator",
        Admin = "admin",
        Agent = "agent",
        Master = "master",
        /// Holds an invite, and has yet to use it.
        Invitee = "invitee",
        /// Holds a node's key, and no token.
        NodeKey = "node-key",
    }
}

/// Orders the leaders of a fleet that has, or has had, several masters.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Epoch {
    /// Rises whenever the state moves to another store, so that no master of the old one is obeyed again.
    pub lineage: u64,
    pub term: u64,
}

/// Who made a call.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Caller {
    pub name: String,
    pub role: Role,
    /// For an agent, the role that its node was invited in.
    pub node_role: Option<NodeRole>,
    /// For an agent, the digest of its node's key. For an invite, the name of whoever made it.
    pub vouched_by: Option<String>,
    pub scope: Scope,
    /// For a master.
    pub epoch: Option<Epoch>,
}

impl Caller {
    pub fn new(name: &str, role: Role) -> Self {
        Self {
            name: name.to_owned(),
            role,
            node_role: None,
            vouched_by: None,
            scope: Scope::default(),
            epoch: None,
        }
    }

    pub fn agent(node: &NodeName, node_role: NodeRole) -> Self {
        Self { node_role: Some(node_role), ..Self::new(&format!("{AGENT_PREFIX}{node}"), Role::Agent) }
    }

    pub fn is_user(&self) -> bool {
        self.role <= Role::Admin
    }

    /// The node that this caller speaks for.
    pub fn node(&self) -> Option<NodeName> {
        self.name
            .strip_prefix(AGENT_PREFIX)
            .filter(|_| matches!(self.role, Role::Agent | Role::NodeKey))?
            .parse()
            .ok()
    }
}

/// What a verified token says.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Bearing {
    pub caller: Caller,
    /// In Unix seconds.
    pub issued: i64,
    /// Of a token that the master signed for the whole fleet, which it renews.
    pub life: Option<Duration>,
    pub invite: Option<Invitation>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Invitation {
    pub id: String,
    /// Whom its holder becomes.
    pub as_caller: Caller,
}

/// Where a token is good.
#[derive(Debug, Clone)]
pub enum Audience {
    Fleet,
    /// So that an agent can't show the master's token to another.
    Agent(NodeName),
    /// For the one call that uses it up.
    Invite,
    /// As `Fleet`, for a user with rights on some services. A daemon that knows nothing of those refuses it.
    Limited,
    /// Nowhere, unless it comes with a proof of its key.
    Grant,
}

impl Audience {
    fn claim(&self) -> String {
        match self {
            Self::Fleet => "mcp".into(),
            Self::Agent(node) => format!("{AGENT_PREFIX}{node}"),
            Self::Invite => "invite".into(),
            Self::Limited => "mcp-limited".into(),
            Self::Grant => "grant".into(),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Claims {
    iss: String,
    sub: String,
    aud: String,
    role: Role,
    #[serde(skip_serializing_if = "Option::is_none")]
    node_role: Option<NodeRole>,
    #[serde(skip_serializing_if = "Option::is_none")]
    jti: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    by: Option<String>,
    #[serde(default, skip_serializing_if = "Scope::is_whole")]
    services: Scope,
    /// Of a user's token.
    #[serde(skip_serializing_if = "Option::is_none")]
    direct: Option<DirectKey>,
    /// Of a grant: the public key, in base64.
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    epoch: Option<Epoch>,
    iat: i64,
    exp: i64,
}

fn unverified(token: &str) -> Option<Claims> {
    jsonwebtoken::dangerous::insecure_decode(token).ok().map(|token| token.claims)
}

/// When a token of the master's was issued and when it expires, by its own word.
pub fn validity(token: &str) -> Option<(Timestamp, Timestamp)> {
    let claims = unverified(token)?;
    Timestamp::from_second(claims.iat).ok().zip(Timestamp::from_second(claims.exp).ok())
}

pub struct Issuer {
    key: EncodingKey,
    public_key: Vec<u8>,
}

impl Issuer {
    pub fn from_pkcs8(der: &[u8]) -> anyhow::Result<Self> {
        let pair = Ed25519KeyPair::from_pkcs8(der).map_err(|_| anyhow!("it is not an Ed25519 key"))?;
        Ok(Self { key: EncodingKey::from_ed_der(der), public_key: pair.public_key().as_ref().to_vec() })
    }

    pub fn public_key(&self) -> &[u8] {
        &self.public_key
    }

    pub fn issue(&self, caller: &Caller, audience: &Audience, life: Duration) -> anyhow::Result<String> {
        self.issue_at(Timestamp::now(), caller, audience, life)
    }

    pub fn issue_at(
        &self,
        now: Timestamp,
        to: &Caller,
        audience: &Audience,
        life: Duration,
    ) -> anyhow::Result<String> {
        let mut id = [0; 12];
        aws_lc_rs::rand::fill(&mut id)?;
        let mut claims = Claims {
            iss: if to.role == Role::NodeKey { BY_NODE } else { BY_MASTER }.into(),
            sub: to.name.clone(),
            aud: audience.claim(),
            role: to.role,
            node_role: to.node_role,
            by: to.vouched_by.clone(),
            jti: matches!(audience, Audience::Invite).then(|| mcp_proto::spec::digest(&id)),
            services: to.scope.clone(),
            direct: None,
            key: None,
            epoch: to.epoch,
            iat: now.as_second(),
            exp: now.checked_add(life)?.as_second(),
        };
        let sign = |claims: &Claims| jsonwebtoken::encode(&Header::new(Algorithm::EdDSA), claims, &self.key);
        if to.is_user() && matches!(audience, Audience::Fleet) {
            let pair = Ed25519KeyPair::generate()?;
            (claims.aud, claims.key) =
                (Audience::Grant.claim(), Some(BASE64_STANDARD.encode(pair.public_key())));
            let direct = DirectKey { grant: sign(&claims)?, key: BASE64_STANDARD.encode(pair.to_pkcs8v1()?) };
            claims.aud = if to.scope.is_whole() { Audience::Fleet } else { Audience::Limited }.claim();
            (claims.key, claims.direct) = (None, Some(direct));
        }
        Ok(sign(&claims)?)
    }
}

pub(crate) fn explain(error: jsonwebtoken::errors::Error) -> &'static str {
    match error.kind() {
        ErrorKind::ExpiredSignature => "the token or invite has expired; get a new invite",
        ErrorKind::InvalidAudience => "the token is meant for another daemon",
        ErrorKind::InvalidSignature => "the token was not signed by an issuer that this fleet trusts",
        _ => "the token is not one of this fleet's; check the file that token_path names",
    }
}

pub struct Verifier {
    key: DecodingKey,
    rules: Validation,
}

impl Verifier {
    pub fn new(public_key: &[u8], audiences: &[Audience]) -> Self {
        let mut rules = Validation::new(Algorithm::EdDSA);
        rules.set_issuer(&[BY_MASTER]);
        rules.set_audience(&audiences.iter().map(Audience::claim).collect::<Vec<_>>());
        Self { key: DecodingKey::from_ed_der(public_key), rules }
    }

    pub(crate) fn claims_to_be_ours(token: &str) -> bool {
        token.contains(SEPARATOR) || unverified(token).is_some_and(|claims| claims.iss == BY_MASTER)
    }

    /// The grant's claims, if the proof is by its key and names this agent.
    fn proven(&self, grant: &str, proof: &str) -> jsonwebtoken::errors::Result<Claims> {
        let mut rules = self.rules.clone();
        rules.set_audience(&[Audience::Grant.claim()]);
        let claims = jsonwebtoken::decode::<Claims>(grant, &self.key, &rules)?.claims;
        let key = claims
            .key
            .as_ref()
            .and_then(|key| BASE64_STANDARD.decode(key).ok())
            .ok_or(ErrorKind::InvalidToken)?;
        let mut rules = Validation::new(Algorithm::EdDSA);
        rules.set_audience(&Vec::from_iter(
            self.rules.aud.iter().flatten().filter(|it| it.starts_with(AGENT_PREFIX)),
        ));
        jsonwebtoken::decode::<Proof>(proof, &DecodingKey::from_ed_der(&key), &rules).map(|_| claims)
    }

    pub fn verify(&self, token: &str) -> Result<Bearing, &'static str> {
        let claims = match token.split_once(SEPARATOR) {
            Some((grant, proof)) => self.proven(grant, proof),
            None => jsonwebtoken::decode::<Claims>(token, &self.key, &self.rules).map(|token| token.claims),
        };
        let claims = claims.map_err(explain)?;
        let life =
            claims.exp.checked_sub(claims.iat).map(|seconds| Duration::from_secs(seconds.unsigned_abs()));
        let caller = Caller {
            name: claims.sub,
            role: claims.role,
            node_role: claims.node_role,
            vouched_by: claims.by,
            scope: claims.services,
            epoch: claims.epoch,
        };
        if claims.aud != Audience::Invite.claim() {
            return Ok(Bearing { caller, issued: claims.iat, life, invite: None });
        }
        // The daemons' own clocks may differ by the minute that other tokens are allowed. Here one clock rules.
        if claims.exp < Timestamp::now().as_second() {
            return Err("the invite has expired; ask for a new one");
        }
        let invitee = Caller::new(&caller.name, Role::Invitee);
        Ok(Bearing {
            caller: invitee,
            issued: claims.iat,
            life: None,
            invite: claims.jti.map(|id| Invitation { id, as_caller: caller }),
        })
    }
}

/// `None` if the token does not claim to be signed by a node. `key_of` has the keys, by identity.
pub fn verify_node_proof(
    token: &str,
    key_of: impl FnOnce(&str) -> Option<Vec<u8>>,
) -> Option<Result<Bearing, &'static str>> {
    let name = unverified(token).filter(|claims| claims.iss == BY_NODE)?.sub;
    let verify = || {
        let mut verifier = Verifier::new(
            &key_of(&name).ok_or("the master has no key of this node; join it again")?,
            &[Audience::Fleet],
        );
        verifier.rules.set_issuer(&[BY_NODE]);
        verifier.verify(token)?;
        // Whatever it says of itself, it proves the key and no more. A revoked node has no key.
        Ok(Bearing { caller: Caller::new(&name, Role::NodeKey), issued: i64::MAX, life: None, invite: None })
    };
    Some(verify())
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn issuer() -> Issuer {
        Issuer::from_pkcs8(Ed25519KeyPair::generate().unwrap().to_pkcs8v1().unwrap().as_ref()).unwrap()
    }

    fn agent(node: &str) -> Audience {
        Audience::Agent(node.parse().unwrap())
    }

    #[test]
    fn a_token_is_good_only_from_its_issuer_for_its_audience_and_in_its_time() {
        let (issuer, stranger) = (issuer(), issuer());
        let caller = Caller::new("master", Role::Master);
        let oak = Verifier::new(issuer.public_key(), &[Audience::Fleet, agent("oak")]);
        let verify =
            |token: anyhow::Result<String>| oak.verify(&token.unwrap()).map(|bearing| bearing.caller);

        assert_eq!(verify(issuer.issue(&caller, &agent("oak"), HOUR)), Ok(caller.clone()));
        assert!(verify(issuer.issue(&caller, &agent("elm"), HOUR)).unwrap_err().contains("another daemon"));
        assert!(verify(issuer.issue(&caller, &Audience::Invite, HOUR)).is_err());
        assert!(verify(stranger.issue(&caller, &agent("oak"), HOUR)).unwrap_err().contains("not signed"));
        let old = issuer.issue_at(Timestamp::now() - 2 * HOUR, &caller, &agent("oak"), HOUR);
        assert!(verify(old).unwrap_err().contains("expired"));
    }

    #[test]
    fn a_nodes_key_proves_that_node_and_no_other() {
        let (oak, elm) = (issuer(), issuer());
        let proof = |key: &Issuer| {
            key.issue(&Caller::new("agent-oak", Role::NodeKey), &Audience::Fleet, HOUR).unwrap()
        };
        let verify = |token: String| verify_node_proof(&token, |_| Some(oak.public_key().to_vec())).unwrap();
        assert_eq!(verify(proof(&oak)).unwrap().caller.node().unwrap().as_str(), "oak");
        assert!(verify(proof(&elm)).is_err());
        assert_eq!(Caller::new("agent-oak", Role::Admin).node(), None);
    }
}
