//! Keeping every node's copy of the names, the peers and the revocations up to date.

use futures_util::future::join_all;
use jiff::Timestamp;
use mcp_proto::{
    Refusal,
    internal::PublishRequest,
    names::{NodeName, ServiceName},
    publication::Publication,
    store,
};
use tracing::warn;

use super::publish::{NAMES_PATIENCE, update_mcns};
use crate::{
    agents::publish::send,
    model::{fleet::Fleet, records::Write},
    plan::upkeep,
    state::Master,
};

const PER_MESSAGE: usize = 1000;

/// Publishes again what a node's new address, a new zone, a takeover or a crash has left out of date.
pub async fn refresh(
    master: &Master,
    outdated: impl Fn(&Fleet) -> Option<Publication>,
) -> Result<(), Refusal> {
    let decide = |fleet: &Fleet| {
        let found = outdated(fleet).map(|publication| (fleet.published(&publication.service), publication));
        let writes = found.iter().map(|(_, publication)| Write::Publication(publication.clone())).collect();
        Ok((found, writes))
    };
    while let Some((before, publication)) = master.commit(decide).await? {
        master.resync_nodes();
        if let Err(error) = update_mcns(master, &publication.service, &publication.content, &before).await {
            warn!(error = format!("{error:#}"), "MCNS is out of date");
        }
    }
    Ok(())
}

async fn send_peers(master: &Master, node: &NodeName) {
    let untold = |fleet: &Fleet| {
        let stamp = fleet.peers.stamp();
        (fleet.nodes.get(node)?.told_peers != stamp).then(|| (stamp, store::PeerTable::from(&fleet.peers)))
    };
    let Some((stamp, table)) = master.read(untold) else { return };
    match send(
        master,
        node,
        PublishRequest { peers: Some(table), ..PublishRequest::default() },
        NAMES_PATIENCE,
    )
    .await
    {
        Ok(_) => _ = master.observe(|fleet| fleet.nodes.get_mut(node).map(|node| node.told_peers = stamp)),
        Err(why) => warn!(why, "cannot send the peer table"),
    }
}

/// Sends the node its peers, the revocations, and every publication that it has yet to get.
pub async fn catch_up(master: &Master, node: &NodeName) {
    send_peers(master, node).await;
    let until = master.trust.revocations();
    if !until.is_empty() {
        let request =
            PublishRequest { revocations: Some(store::Revocations { until }), ..PublishRequest::default() };
        if let Err(why) = send(master, node, request, NAMES_PATIENCE).await {
            warn!(why, "cannot send revocations");
        }
    }
    let untold = |fleet: &Fleet| {
        Some(fleet.node_addresses_digest())
            .filter(|it| fleet.nodes.get(node).is_some_and(|node| node.told_addresses != *it))
    };
    if let Some((digest, addresses)) = master.read(|fleet| Some((untold(fleet)?, fleet.node_addresses()))) {
        let request = PublishRequest { node_addresses: Some(addresses), ..PublishRequest::default() };
        if send(master, node, request, NAMES_PATIENCE).await.is_ok() {
            master.observe(|fleet| fleet.nodes.get_mut(node).map(|node| node.told_addresses = digest));
        }
    }
    let outdated = |fleet: &Fleet| {
        fleet
            .nodes
            .get(node)?
            .placed
            .iter()
            .find_map(|service| upkeep::republication(fleet, service, Timestamp::now()))
    };
    if let Err(refusal) = refresh(master, outdated).await {
        warn!(error = refusal.message, "cannot publish");
    }
    let (missed, newest) = master.read(|fleet| {
        let sent = fleet.nodes.get(node).map_or(0, |node| node.published_through);
        let all = fleet.publications.values().take_while(|_| fleet.last_publication > sent);
        let missed = all.filter(|publication| publication.generation > sent);
        (missed.map(store::Publication::from).collect::<Vec<_>>(), fleet.last_publication)
    });
    let (has_missed, mut missed) = (!missed.is_empty(), missed.into_iter());
    while missed.len() > 0 {
        let request = PublishRequest {
            publications: missed.by_ref().take(PER_MESSAGE).collect(),
            ..PublishRequest::default()
        };
        if let Err(why) = send(master, node, request, NAMES_PATIENCE * 6).await {
            return warn!(why, "cannot send names");
        }
    }
    if has_missed {
        master.observe(|fleet| fleet.nodes.get_mut(node).map(|node| node.published_through = newest));
        let _ = master.commit(|fleet| Ok(((), upkeep::spent_publications(fleet)))).await;
    }
}

/// Sends every node the service's publication. False if any did not take it.
pub async fn announce(master: &Master, service: &ServiceName) -> bool {
    let (publications, nodes) = master.read(|fleet| {
        (
            Vec::from_iter(fleet.publications.get(service).map(Into::into)),
            Vec::from_iter(fleet.nodes.keys().cloned()),
        )
    });
    let request = PublishRequest { publications, ..PublishRequest::default() };
    let told =
        join_all(nodes.iter().map(|node| send(master, node, request.clone(), NAMES_PATIENCE * 6))).await;
    told.iter().all(Result::is_ok)
}

pub async fn ask_for_report(master: &Master, node: &NodeName) {
    let _ = send(master, node, PublishRequest::default(), NAMES_PATIENCE).await;
}
