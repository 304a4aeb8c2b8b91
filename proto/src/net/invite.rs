//! An invite, as one word that can be pasted into a shell.

use std::{fmt, str::FromStr};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use prost::Message;
use rustls::{RootCertStore, pki_types::TrustAnchor};

use crate::{
    BadValue,
    dial::{self, Address, Bearer, Peer},
    names::NodeName,
    ssh::Tunnel,
    v1::{self, Credentials, JoinRequest, mcp_master_service_client::McpMasterServiceClient},
};

pub const PREFIX: &str = "mcp1-";

/// It is a secret, so it has no `Debug`.
#[derive(Clone)]
pub struct Invite {
    pub addresses: Vec<Address>,
    pub roots: RootCertStore,
    pub token: String,
}

impl Invite {
    /// The node that it is for, by its own unverified word. `None`: it is for a user.
    pub fn node(&self) -> Option<NodeName> {
        let claims = URL_SAFE_NO_PAD.decode(self.token.split('.').nth(1)?).ok()?;
        let claims: serde_json::Value = serde_json::from_slice(&claims).ok()?;
        claims["sub"].as_str()?.strip_prefix("agent-")?.parse().ok()
    }

    /// Uses it up. The token goes only to a master that the invite's own authority vouches for.
    pub async fn redeem(&self, request: JoinRequest, tunnel: Option<Tunnel>) -> anyhow::Result<Credentials> {
        let token = self.token.clone();
        let master = Peer::master(self.addresses.clone(), self.roots.clone().into()).through(tunnel);
        let dialled = master.dial(Bearer::minted_by(move || Ok(token.clone()))).await;
        let (connection, _) =
            dialled.map_err(|error| anyhow::anyhow!("cannot reach the master: {error:#}"))?;
        let joined = McpMasterServiceClient::new(connection).join(request).await;
        joined.map(tonic::Response::into_inner).map_err(|status| anyhow::anyhow!(dial::describe(&status)))
    }
}

impl fmt::Display for Invite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let anchor = |root: &TrustAnchor| v1::TrustAnchor {
            subject: root.subject.to_vec(),
            public_key_info: root.subject_public_key_info.to_vec(),
        };
        let wire = v1::Invite {
            addresses: self.addresses.iter().map(ToString::to_string).collect(),
            anchors: self.roots.roots.iter().map(anchor).collect(),
            token: self.token.clone(),
        };
        write!(f, "{PREFIX}{}", URL_SAFE_NO_PAD.encode(wire.encode_to_vec()))
    }
}

impl FromStr for Invite {
    type Err = BadValue;

    /// A terminal may have broken it into lines.
    fn from_str(text: &str) -> Result<Self, BadValue> {
        let word: String = text.split_whitespace().collect();
        let parse = || {
            let wire = v1::Invite::decode(&*URL_SAFE_NO_PAD.decode(word.strip_prefix(PREFIX)?).ok()?).ok()?;
            let anchor = |it: v1::TrustAnchor| TrustAnchor {
                subject: it.subject.into(),
                subject_public_key_info: it.public_key_info.into(),
                name_constraints: None,
            };
            let addresses =
                wire.addresses.iter().map(|address| address.parse().ok()).collect::<Option<_>>()?;
            Some(Self { addresses, roots: wire.anchors.into_iter().map(anchor).collect(), token: wire.token })
        };
        let whole = parse().filter(|invite| !invite.token.is_empty());
        whole.ok_or_else(|| {
            BadValue(format!("this is not a whole invite; copy all of the word that starts with {PREFIX}"))
        })
    }
}
