//! A service's log, from all its copies. A follower stays with the service as they come, go and move.

mod history;
mod replica;

use std::{collections::BTreeMap, pin::pin};

use mcp_chassis::stream::Feed;
use mcp_proto::{
    names::{NodeName, ServiceName},
    v1::{LogBatch, LogsRequest},
};
use replica::{CopyLog, unreadable};
use tokio_stream::{StreamExt, StreamMap};
use tonic::Status;

use crate::{agents::pool, model::fleet::Fleet, state::Master};

/// The client's end.
pub struct Outlet<'a> {
    feed: &'a Feed<LogBatch>,
    /// Components are named `component@node`.
    names_nodes: bool,
    /// The nodes that have a copy now.
    present: Vec<NodeName>,
    cursors: BTreeMap<(NodeName, String), String>,
}

impl Outlet<'_> {
    pub async fn send(&mut self, node: &NodeName, mut batch: LogBatch) -> Result<(), Status> {
        if !batch.cursor.is_empty() {
            self.cursors.insert((node.clone(), batch.component.clone()), batch.cursor.clone());
        }
        // The client keeps one cursor for each name, which must be that of a node it would ask again.
        if !self.present.contains(node) {
            batch.cursor.clear();
            if batch.lines.is_empty() {
                return Ok(());
            }
        }
        if self.names_nodes && !batch.component.is_empty() {
            batch.component = format!("{}@{node}", batch.component);
        }
        self.feed.send(batch).await
    }

    /// The client keeps its cursors by name, so when the names change it is given them again.
    async fn keep_to(&mut self, nodes: &[NodeName]) -> Result<(), Status> {
        self.present = nodes.into();
        if std::mem::replace(&mut self.names_nodes, nodes.len() > 1) != self.names_nodes {
            for ((node, component), cursor) in
                self.cursors.clone().into_iter().filter(|((node, _), _)| nodes.contains(node))
            {
                self.send(&node, LogBatch { component, cursor, lines: Vec::new() }).await?;
            }
        }
        Ok(())
    }
}

fn copies(fleet: &Fleet, service: &ServiceName) -> Vec<NodeName> {
    let replicated =
        fleet.services.get(service).filter(|record| record.spec.replicas != mcp_proto::spec::Replicas::ONE);
    let nodes =
        Vec::from_iter(replicated.into_iter().flat_map(|it| it.deployed()).map(|(node, _)| node.clone()));
    if nodes.is_empty() { Vec::from_iter(fleet.node_of(service).cloned()) } else { nodes }
}

fn chosen_copies(
    fleet: &Fleet,
    service: &ServiceName,
    only: Option<&NodeName>,
) -> Result<Vec<NodeName>, Status> {
    let all = copies(fleet, service);
    match only {
        _ if all.is_empty() && fleet.nodes_visited(service).is_empty() => {
            Err(fleet.unknown_service(service).into())
        }
        None => Ok(all),
        Some(node) if all.contains(node) || fleet.nodes_visited(service).contains(node) => {
            Ok(vec![node.clone()])
        }
        Some(node) => {
            let nodes = Vec::from_iter(all.iter().map(NodeName::as_str)).join(", ");
            let place = if all.is_empty() { "no node" } else { &nodes };
            Err(Status::not_found(format!("{service} has no copy on {node}; it is on {place}")))
        }
    }
}

/// A cursor that names no node is from when there was one copy. A node whose own it is not starts afresh.
fn request_for(node: &NodeName, request: &LogsRequest) -> LogsRequest {
    let own = request.cursors.iter().filter_map(|(name, cursor)| {
        let (component, whose) = name.split_once('@').unwrap_or((name, node.as_str()));
        (whose == node.as_str()).then(|| (component.to_owned(), cursor.clone()))
    });
    LogsRequest { cursors: own.collect(), ..request.clone() }
}

fn comings_and_goings(before: &[NodeName], now: &[NodeName]) -> Vec<String> {
    let mut gone = before.iter().filter(|node| !now.contains(node));
    let came = now.iter().filter(|node| !before.contains(node)).map(|to| match gone.next() {
        Some(from) => format!("moved from {from} to {to}"),
        None => format!("a copy was added on {to}"),
    });
    let mut news = Vec::from_iter(came);
    news.extend(gone.map(|node| format!("the copy on {node} was removed")));
    news
}

pub async fn logs(master: &Master, request: LogsRequest, feed: &Feed<LogBatch>) -> Result<(), Status> {
    let (service, only): (ServiceName, _) = (request.service.parse()?, NodeName::optional(&request.node)?);
    pool::until_all_tried(master).await;
    let mut nodes = master.read(|fleet| chosen_copies(fleet, &service, only.as_ref()))?;
    let mut outlet =
        Outlet { feed, names_nodes: nodes.len() > 1, present: nodes.clone(), cursors: BTreeMap::new() };
    let mut logs = Vec::from_iter(
        nodes.iter().map(|node| CopyLog::new(master, node.clone(), request_for(node, &request))),
    );
    // A reader that is only resuming has had the lines of the nodes that the service has left.
    let mut former = master.read(|fleet| fleet.nodes_visited(&service));
    former.retain(|node| !nodes.contains(node) && only.is_none() && request.cursors.is_empty());
    logs.extend(former.into_iter().map(|node| CopyLog::former(master, node, &request)));
    if let [log] = &mut logs[..] {
        while let Some(batch) = log.next_of_history().await.map_err(unreadable)? {
            outlet.send(&log.node, batch).await?;
        }
    } else {
        history::merge(&mut logs, request.tail.filter(|_| request.cursors.is_empty()), &mut outlet).await?;
    }
    if !request.follow {
        return Ok(());
    }
    feed.send(LogBatch::default()).await?;

    let mut following: StreamMap<_, _> = logs
        .into_iter()
        .filter(|log| nodes.contains(&log.node))
        .map(|log| (log.node.clone(), log.follow()))
        .collect();
    loop {
        let before = nodes.clone();
        let mut changed = pin!(master.wait_for(|fleet| {
            Some(copies(fleet, &service)).filter(|now| only.is_none() && !now.is_empty() && *now != before)
        }));
        nodes = loop {
            tokio::select! {
                next = following.next(), if !following.is_empty() => match next {
                    Some((node, batch)) => outlet.send(&node, batch).await?,
                    None => return Ok(()),
                },
                now = &mut changed => break now,
            }
        };
        for news in comings_and_goings(&before, &nodes) {
            feed.send(LogBatch::marker("", news)).await?;
        }
        outlet.keep_to(&nodes).await?;
        for node in before.iter().filter(|node| !nodes.contains(node)) {
            following.remove(node);
        }
        for node in nodes.iter().filter(|node| !before.contains(node)) {
            let own = outlet.cursors.iter().filter(|((whose, _), _)| whose == node);
            let cursors = own.map(|((_, component), cursor)| (component.clone(), cursor.clone())).collect();
            let rest = LogsRequest { tail: None, cursors, ..request.clone() };
            following.insert(node.clone(), CopyLog::new(master, node.clone(), rest).follow());
        }
    }
}
