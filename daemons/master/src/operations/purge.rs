//! Forgetting services that are deployed nowhere and, if asked, deleting their data.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow};
use mcp_proto::{
    dial,
    internal::{DataRequest, ReleaseImagesRequest, node_client::NodeClient},
    names::{NodeName, ServiceName},
    v1::{PurgeRequest, PurgeResponse, PurgedService},
};
use tonic::Status;

use super::snapshots;
use crate::{
    access::membership::recorded,
    agents::pool,
    model::{fleet::Fleet, records::Write},
    state::Master,
};

impl Fleet {
    /// The nodes that may have something of it. They remember a service that the master has forgotten.
    fn check_dead(&self, service: &ServiceName) -> Result<BTreeSet<NodeName>, Status> {
        self.check_idle(service)?;
        let record = self.services.get(service);
        if let Some(node) = self.node_of(service) {
            return Err(Status::failed_precondition(format!(
                "{service} is deployed on {node}; undeploy it first"
            )));
        }
        if let Some(node) = record.and_then(|it| it.placements.keys().next()) {
            let message = format!(
                "{node} has yet to confirm the removal of {service}; wait for it, or remove the node"
            );
            return Err(Status::failed_precondition(message));
        }
        let visited = record.into_iter().flat_map(|it| &it.visited).filter(|it| self.nodes.contains_key(*it));
        // An order that it never took leaves a node with a report, and no generation.
        let remembering = self.nodes_concerned(service).filter(|node| node.generation_of(service) > 0);
        let nodes = BTreeSet::from_iter(visited.chain(remembering.map(|node| &node.record.name)).cloned());
        if nodes.is_empty() && record.is_none() { Err(self.unknown_service(service)) } else { Ok(nodes) }
    }
}

pub async fn run(master: &Master, by: &str, request: PurgeRequest) -> Result<PurgeResponse, Status> {
    pool::until_all_tried(master).await;
    let named = ServiceName::optional(&request.service)?;
    let dead = master.read(|fleet| match &named {
        Some(service) => fleet.check_dead(service).map(|nodes| vec![(service.clone(), nodes)]),
        None => Ok(fleet
            .services
            .keys()
            .filter_map(|it| Some((it.clone(), fleet.check_dead(it).ok()?)))
            .collect()),
    })?;
    let mut services = Vec::new();
    for (service, nodes) in dead {
        let mut purged = PurgedService { service: service.to_string(), ..PurgedService::default() };
        if let Err(error) = purge(master, by, &service, &nodes, &request, &mut purged.data_nodes).await {
            purged.error = format!("{error:#}");
        }
        services.push(purged);
    }
    Ok(PurgeResponse { services })
}

/// A service whose data can't be deleted is not forgotten, so that it can be tried again.
async fn purge(
    master: &Master,
    by: &str,
    service: &ServiceName,
    nodes: &BTreeSet<NodeName>,
    request: &PurgeRequest,
    with_data: &mut Vec<String>,
) -> Result<()> {
    for node in nodes {
        let has_data = match snapshots::survey(master, service, node).await {
            Ok(found) => found.has_data || !found.aside.is_empty(),
            Err(error) if request.data => return Err(error),
            Err(_) => true,
        };
        with_data.extend(has_data.then(|| node.to_string()));
    }
    if request.dry_run {
        return Ok(());
    }
    let said = |status| anyhow!(dial::describe(&status));
    for node in nodes.iter().filter(|_| request.data) {
        master.read(|fleet| fleet.check_dead(service).map(drop)).map_err(said)?;
        snapshots::data(master, node)?
            .erase(DataRequest { service: service.to_string() })
            .await
            .map_err(said)?;
    }
    // Images that stay on a node that does not answer are only untidy.
    for connection in nodes.iter().filter_map(|node| pool::connection(master, node).ok()) {
        let request = ReleaseImagesRequest { service: service.to_string() };
        let _ = NodeClient::new(connection).release_images(request).await;
    }
    let done = format!("purged {service}{}", if request.data { " and its data" } else { "" });
    let forget = |fleet: &Fleet| {
        fleet
            .check_dead(service)
            .map(|_| ((), vec![Write::ServiceRemoved(service.clone()), recorded(by, done)]))
    };
    master.commit(forget).await.map_err(said)
}
