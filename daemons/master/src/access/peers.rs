//! Letting machines into the private network.

use jiff::Timestamp;
use mcp_chassis::token::AGENT_PREFIX;
use mcp_proto::{
    Refusal,
    names::{NodeName, or_empty},
    peers::{self, Peer},
    release,
    spec::digest,
    v1::{AddPeerRequest, AddPeerResponse, Setup},
};
use tracing::warn;

use crate::{
    model::{fleet::Fleet, records::Identity},
    plan::{self, peers::Applicant},
    state::Master,
};

pub fn setup(master: &Master) -> Setup {
    let config = &master.config;
    let node_key =
        |it: &Identity| Some((it.name.strip_prefix(AGENT_PREFIX)?.to_owned(), digest(it.node_key.as_ref()?)));
    Setup {
        network: or_empty(config.range()),
        acme_directory: or_empty(config.acme.as_ref().map(|acme| &acme.directory)),
        acme_email: or_empty(config.acme.as_ref().and_then(|acme| acme.email.as_ref())),
        version: mcp_proto::VERSION.into(),
        build: release::own_build(),
        node_keys: master.read(|fleet| fleet.identities.values().filter_map(node_key).collect()),
    }
}

pub async fn add(master: &Master, by: &str, request: AddPeerRequest) -> Result<AddPeerResponse, Refusal> {
    let range =
        master.config.range().ok_or_else(|| Refusal::unmet("this fleet is on an overlay of its own"))?;
    let applicant = Applicant {
        node: request.node.parse()?,
        role: request.role.parse()?,
        key: request.public_key.parse()?,
        given_endpoints: peers::endpoints(&request.given_endpoints)?,
        found_endpoints: peers::endpoints(&request.found_endpoints)?,
    };
    let address =
        master.commit(|fleet| plan::peers::admit(fleet, range, applicant, by, Timestamp::now())).await?;
    master.resync_nodes();
    Ok(AddPeerResponse { address: address.to_string(), table: master.read(|fleet| fleet.peers.encode()) })
}

/// Takes in a node's own entry.
pub async fn learn(master: &Master, node: &NodeName, own: Option<Peer>) {
    let Some((range, own)) = master.config.range().zip(own) else { return };
    let news = |fleet: &Fleet| plan::peers::learn(fleet, range, node, &own, Timestamp::now());
    if master.read(news).is_some() {
        match master.commit(|fleet| Ok(((), Vec::from_iter(news(fleet))))).await {
            Ok(()) => master.resync_nodes(),
            Err(refusal) => warn!(%node, error = refusal.message, "cannot store its endpoints"),
        }
    }
}
