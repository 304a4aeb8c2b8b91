//! The fleet with no master: each agent reports its own node, and their reports are merged.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Context;
use mcp_proto::{
    dial::Address,
    names::NodeName,
    node::{NodeEntry, NodeStatus},
    v1,
};
use tokio::{sync::mpsc, task::JoinSet};

use super::{
    Client, Error, FleetWatch, Result,
    agents::{agent_on, from_agent},
};
use crate::model::fleet::{Change, Fleet};

const RECONNECT: Duration = Duration::from_secs(1);

/// A node's latest snapshot and the address that it came from, or why there is none.
type Word = Result<(v1::FleetUpdate, Address)>;

pub(crate) struct DirectWatch {
    nodes: Vec<NodeEntry>,
    words: mpsc::Receiver<(NodeName, Word)>,
    /// What each said last, and whether that still holds.
    known: BTreeMap<NodeName, (v1::FleetUpdate, Option<Error>)>,
    _watchers: JoinSet<()>,
}

#[tonic::async_trait]
impl FleetWatch for DirectWatch {
    /// The first waits for every node to answer or fail.
    async fn next(&mut self) -> Result<Change> {
        while let Some((name, word)) = self.words.recv().await {
            let (last, failure) = self.known.entry(name).or_default();
            *failure = word.as_ref().err().cloned();
            if let Ok((mut update, address)) = word {
                update.nodes.iter_mut().for_each(|node| node.address = address.to_string());
                *last = update;
            }
            if self.known.len() == self.nodes.len() {
                break;
            }
        }
        let failures: Vec<_> =
            self.known.values().filter_map(|(_, failure)| Some(failure.as_ref()?.to_string())).collect();
        let start = self
            .known
            .values()
            .filter(|(_, failure)| failure.is_none())
            .find_map(|(update, _)| update.snapshot_start.as_ref());
        let mut fleet = Fleet::starting(
            start.ok_or_else(|| Error::Local(format!("no node answers: {}", failures.join("; "))))?,
        );
        // The snapshot that this came from may be old, so its clock says nothing of now.
        fleet.clock_offset = Default::default();
        for (entry, (update, failure)) in
            self.nodes.iter().filter_map(|entry| Some((entry, self.known.get(&entry.name)?)))
        {
            let mut rows = crate::model::fleet::Rows::from(
                failure.as_ref().map_or_else(|| update.clone(), |why| stale(entry, update, why)),
            );
            for service in &mut rows.services {
                service
                    .placements
                    .extend(fleet.services.remove(&service.name).into_iter().flat_map(|it| it.placements));
            }
            for traffic in &mut rows.traffic {
                fleet.traffic.remove(&traffic.service).into_iter().for_each(|other| traffic.absorb(other));
            }
            fleet.apply(Change::Rows(rows));
        }
        Ok(Change::Snapshot(Box::new(fleet)))
    }
}

fn stale(entry: &NodeEntry, last: &v1::FleetUpdate, why: &Error) -> v1::FleetUpdate {
    let mut update = last.clone();
    let unheard = || v1::NodeInfo {
        name: entry.name.to_string(),
        role: entry.role.to_string(),
        address: entry.address.to_string(),
        ..Default::default()
    };
    let node = v1::NodeInfo {
        status: NodeStatus::Unhealthy.to_string(),
        problem: why.to_string(),
        problems: Vec::new(),
        ..update.nodes.pop().unwrap_or_else(unheard)
    };
    for placement in update.services.iter_mut().flat_map(|service| &mut service.placements) {
        (placement.stale, placement.seen_at) = (true, node.last_heartbeat.clone());
    }
    update.routes.iter_mut().for_each(|routes| routes.stale = true);
    v1::FleetUpdate { nodes: vec![node], traffic: Vec::new(), ..update }
}

impl Client {
    pub(super) fn watch_directly(&self) -> Result<DirectWatch> {
        let nodes = self.known_nodes(self.config().only_node.as_ref())?;
        let ((sender, words), mut watchers) = (mpsc::channel(nodes.len()), JoinSet::new());
        for entry in nodes.clone() {
            let (client, sender) = (self.clone(), sender.clone());
            watchers.spawn(async move {
                loop {
                    let Err(error) = client.relay_node(&entry, &sender).await;
                    let _ = sender.send((entry.name.clone(), Err(error))).await;
                    tokio::time::sleep(RECONNECT).await;
                }
            });
        }
        Ok(DirectWatch { nodes, words, known: BTreeMap::new(), _watchers: watchers })
    }

    async fn relay_node(
        &self,
        entry: &NodeEntry,
        to: &mpsc::Sender<(NodeName, Word)>,
    ) -> Result<std::convert::Infallible> {
        let (name, (connection, address)) = (&entry.name, self.dial_node(entry).await?);
        let mut updates = agent_on(connection)
            .watch_fleet(v1::WatchFleetRequest {})
            .await
            .map_err(|status| from_agent(name, status))?
            .into_inner();
        loop {
            let update = updates.message().await.map_err(|status| from_agent(name, status))?;
            let _ = to
                .send((
                    name.clone(),
                    Ok((update.with_context(|| format!("{name} hung up"))?, address.clone())),
                ))
                .await;
        }
    }
}
