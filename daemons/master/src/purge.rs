//! Forgetting services that are deployed nowhere and, if asked, deleting their data.

use anyhow::{Result, anyhow};
use mcp_proto::{
    dial,
    internal::DataRequest,
    names::{NodeName, ServiceName},
    v1::{PurgeRequest, PurgeResponse, PurgedService},
};
use tonic::Status;

use crate::{
    desired::{ServiceRecord, Write},
    fleet::Fleet,
    link,
    master::Master,
    membership::recorded,
    snapshots,
};

impl Fleet {
    fn check_dead(&self, service: &ServiceName) -> Result<&ServiceRecord, Status> {
        self.check_idle(service)?;
        let record = self.services.get(service).ok_or_else(|| self.unknown_service(service))?;
        match (self.node_of(service), record.placements.keys().next()) {
            (Some(node), _) => Err(Status::failed_precondition(format!(
                "{service} is deployed on {node}; undeploy it first"
            ))),
            (None, Some(node)) => Err(Status::failed_precondition(format!(
                "{node} has yet to confirm the removal of {service}; wait for it, or remove the node"
            ))),
            (None, None) => Ok(record),
        }
    }
}

pub async fn run(master: &Master, by: &str, request: PurgeRequest) -> Result<PurgeResponse, Status> {
    link::until_all_tried(master).await;
    let named = ServiceName::optional(&request.service)?;
    let dead = master.read(|fleet| match &named {
        Some(service) => fleet.check_dead(service).map(|record| vec![record.clone()]),
        None => {
            Ok(fleet.services.keys().filter_map(|service| fleet.check_dead(service).ok()).cloned().collect())
        }
    })?;
    let mut services = Vec::new();
    for record in dead {
        let mut purged = PurgedService { service: record.name.to_string(), ..PurgedService::default() };
        if let Err(error) = purge(master, by, &record, &request, &mut purged.data_nodes).await {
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
    record: &ServiceRecord,
    request: &PurgeRequest,
    with_data: &mut Vec<String>,
) -> Result<()> {
    let service = &record.name;
    let nodes: Vec<&NodeName> =
        master.read(|fleet| record.visited.iter().filter(|it| fleet.nodes.contains_key(*it)).collect());
    for node in &nodes {
        let has_data = match snapshots::survey(master, service, node).await {
            Ok(found) => found.has_data || !found.aside.is_empty(),
            Err(error) if request.data => return Err(error),
            Err(_) => record.data_nodes.contains(*node),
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
    let done = format!("purged {service}{}", if request.data { " and its data" } else { "" });
    let forget = |fleet: &Fleet| {
        fleet
            .check_dead(service)
            .map(|_| ((), vec![Write::ServiceRemoved(service.clone()), recorded(by, done)]))
    };
    master.commit(forget).await.map_err(said)
}
