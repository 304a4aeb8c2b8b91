//! Bearer tokens: Ed25519 JWTs that the master signs and every daemon verifies offline.

use std::time::Duration;

use anyhow::anyhow;
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use jiff::Timestamp;
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation, errors::ErrorKind};
use mcp_proto::{names::NodeName, node::NodeRole};
use serde::{Deserialize, Serialize};

const BY_MASTER: &str = "mcp-master";
const BY_NODE: &str = "mcp-node";
pub const AGENT_PREFIX: &str = "agent-";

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

/// Who made a call.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Caller {
    pub name: String,
    pub role: Role,
    /// For an agent, the role that its node was invited in.
    pub node_role: Option<NodeRole>,
    /// For an agent, the digest of its node's key. For an invite, the name of whoever made it.
    pub vouched_by: Option<String>,
}

impl Caller {
    pub fn new(name: &str, role: Role) -> Self {
        Self { name: name.to_owned(), role, node_role: None, vouched_by: None }
    }

    pub fn agent(node: &NodeName, node_role: NodeRole) -> Self {
        Self {
            name: format!("{AGENT_PREFIX}{node}"),
            role: Role::Agent,
            node_role: Some(node_role),
            vouched_by: None,
        }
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
}

impl Audience {
    fn claim(&self) -> String {
        match self {
            Self::Fleet => "mcp".into(),
            Self::Agent(node) => format!("{AGENT_PREFIX}{node}"),
            Self::Invite => "invite".into(),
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
        let claims = Claims {
            iss: if to.role == Role::NodeKey { BY_NODE } else { BY_MASTER }.into(),
            sub: to.name.clone(),
            aud: audience.claim(),
            role: to.role,
            node_role: to.node_role,
            by: to.vouched_by.clone(),
            jti: matches!(audience, Audience::Invite).then(|| mcp_proto::spec::digest(&id)),
            iat: now.as_second(),
            exp: now.checked_add(life)?.as_second(),
        };
        Ok(jsonwebtoken::encode(&Header::new(Algorithm::EdDSA), &claims, &self.key)?)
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
        unverified(token).is_some_and(|claims| claims.iss == BY_MASTER)
    }

    pub fn verify(&self, token: &str) -> Result<Bearing, &'static str> {
        let claims = jsonwebtoken::decode::<Claims>(token, &self.key, &self.rules).map_err(explain)?.claims;
        let caller = Caller {
            name: claims.sub,
            role: claims.role,
            node_role: claims.node_role,
            vouched_by: claims.by,
        };
        if claims.aud != Audience::Invite.claim() {
            return Ok(Bearing { caller, issued: claims.iat, invite: None });
        }
        // The daemons' own clocks may differ by the minute that other tokens are allowed. Here one clock rules.
        if claims.exp < Timestamp::now().as_second() {
            return Err("the invite has expired; ask for a new one");
        }
        let invitee = Caller::new(&caller.name, Role::Invitee);
        Ok(Bearing {
            caller: invitee,
            issued: claims.iat,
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
        Ok(Bearing { caller: Caller::new(&name, Role::NodeKey), issued: i64::MAX, invite: None })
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
