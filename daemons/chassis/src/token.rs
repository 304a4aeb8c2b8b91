//! Bearer tokens: Ed25519 JWTs that the master signs and every daemon verifies offline.

use std::time::Duration;

use anyhow::anyhow;
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use jiff::Timestamp;
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation, errors::ErrorKind};
use mcp_proto::names::NodeName;
use serde::{Deserialize, Serialize};

const ISSUER: &str = "mcp-master";
const AGENT_PREFIX: &str = "agent-";

mcp_proto::keywords! {
    pub enum Role as "role" {
        Viewer = "viewer",
        Operator = "operator",
        Admin = "admin",
        Agent = "agent",
        Master = "master",
    }
}

/// Who made a call.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Caller {
    pub name: String,
    pub role: Role,
}

impl Caller {
    /// The node that this caller is the agent of.
    pub fn node(&self) -> Option<NodeName> {
        self.name.strip_prefix(AGENT_PREFIX).filter(|_| self.role == Role::Agent)?.parse().ok()
    }
}

/// Where a token is good.
#[derive(Debug, Clone)]
pub enum Audience {
    Fleet,
    /// So that an agent can't show the master's token to another.
    Agent(NodeName),
}

impl Audience {
    fn claim(&self) -> String {
        match self {
            Self::Fleet => "mcp".into(),
            Self::Agent(node) => format!("{AGENT_PREFIX}{node}"),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Claims {
    iss: String,
    sub: String,
    aud: String,
    role: Role,
    iat: i64,
    exp: i64,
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

    fn issue_at(
        &self,
        now: Timestamp,
        to: &Caller,
        audience: &Audience,
        life: Duration,
    ) -> anyhow::Result<String> {
        let claims = Claims {
            iss: ISSUER.into(),
            sub: to.name.clone(),
            aud: audience.claim(),
            role: to.role,
            iat: now.as_second(),
            exp: now.checked_add(life)?.as_second(),
        };
        Ok(jsonwebtoken::encode(&Header::new(Algorithm::EdDSA), &claims, &self.key)?)
    }
}

pub struct Verifier {
    key: DecodingKey,
    rules: Validation,
}

impl Verifier {
    pub fn new(public_key: &[u8], audiences: &[Audience]) -> Self {
        let mut rules = Validation::new(Algorithm::EdDSA);
        rules.set_issuer(&[ISSUER]);
        rules.set_audience(&audiences.iter().map(Audience::claim).collect::<Vec<_>>());
        Self { key: DecodingKey::from_ed_der(public_key), rules }
    }

    pub fn verify(&self, token: &str) -> Result<Caller, &'static str> {
        match jsonwebtoken::decode::<Claims>(token, &self.key, &self.rules) {
            Ok(token) => Ok(Caller { name: token.claims.sub, role: token.claims.role }),
            Err(error) => Err(match error.kind() {
                ErrorKind::ExpiredSignature => "the token has expired; get a new one",
                ErrorKind::InvalidAudience => "the token is meant for another daemon",
                ErrorKind::InvalidSignature => "the token was not signed by this fleet's master",
                _ => "the token is not one of this fleet's; check the file that token_path names",
            }),
        }
    }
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
        let caller = Caller { name: "master".into(), role: Role::Master };
        let oak = Verifier::new(issuer.public_key(), &[Audience::Fleet, agent("oak")]);
        let verify = |token: anyhow::Result<String>| oak.verify(&token.unwrap());

        assert_eq!(verify(issuer.issue(&caller, &agent("oak"), HOUR)), Ok(caller.clone()));
        assert!(verify(issuer.issue(&caller, &agent("elm"), HOUR)).unwrap_err().contains("another daemon"));
        assert!(verify(stranger.issue(&caller, &agent("oak"), HOUR)).unwrap_err().contains("not signed"));
        let old = issuer.issue_at(Timestamp::now() - 2 * HOUR, &caller, &agent("oak"), HOUR);
        assert!(verify(old).unwrap_err().contains("expired"));
    }

    #[test]
    fn only_an_agent_is_a_node() {
        let node = |role| Caller { name: "agent-oak".into(), role }.node();
        assert_eq!(node(Role::Agent).unwrap().as_str(), "oak");
        assert_eq!(node(Role::Admin), None);
    }
}
