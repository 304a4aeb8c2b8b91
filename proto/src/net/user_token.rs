//! What a client does with its own token.
//!
//! A user's token is good on every daemon, so no agent is shown it. It holds a key, and the master's grant of the
//! same rights to whoever proves that key. An agent is shown the grant, and a proof that names that agent.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde::{Deserialize, Serialize};

use super::holder::AGENT_PREFIX;
use crate::names::NodeName;

pub const BY_MASTER: &str = "mcp-master";
/// Between the grant and the proof. No JWT has it.
pub const SEPARATOR: char = '~';
const DAY: i64 = 86_400;

/// The `direct` claim.
#[derive(Serialize, Deserialize)]
pub struct DirectKey {
    pub grant: String,
    /// Ed25519, as PKCS #8 in base64.
    pub key: String,
}

#[derive(Deserialize)]
struct Claims {
    iss: String,
    iat: i64,
    direct: Option<DirectKey>,
}

#[derive(Serialize, Deserialize)]
pub struct Proof {
    aud: String,
    exp: i64,
}

/// `None` for an outside issuer's token.
fn own_claims(token: &str) -> Option<Claims> {
    let claims = jsonwebtoken::dangerous::insecure_decode::<Claims>(token).ok()?.claims;
    (claims.iss == BY_MASTER).then_some(claims)
}

pub fn is_due_for_renewal(token: &str, now: Timestamp) -> bool {
    own_claims(token).is_some_and(|claims| claims.direct.is_none() || now.as_second() - claims.iat > DAY)
}

/// What to show `node`. An outside issuer's token has no other form.
pub fn for_agent(token: &str, node: &NodeName) -> Result<String> {
    let Some(claims) = own_claims(token) else { return Ok(token.to_owned()) };
    let DirectKey { grant, key } = claims.direct.context(
        "this token can't be limited to one node, so it is shown to none; run any command while the master is up, which renews it",
    )?;
    // A day outlasts the difference between two clocks.
    let proof = Proof { aud: format!("{AGENT_PREFIX}{node}"), exp: Timestamp::now().as_second() + DAY };
    let key = EncodingKey::from_ed_der(&BASE64_STANDARD.decode(key)?);
    Ok(format!("{grant}{SEPARATOR}{}", jsonwebtoken::encode(&Header::new(Algorithm::EdDSA), &proof, &key)?))
}
