//! Forgetting services that are deployed nowhere and, if asked, deleting their data. Each is an operation.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use mcp_chassis::token::Caller;
use mcp_proto::{
    Refusal,
    names::{NodeName, ServiceName},
    v1::{PurgeRequest, PurgeResponse, PurgedService},
};

use crate::{
    agents::{pool, transfer},
    plan::data::{begin_purge, check_dead},
    state::Master,
};

pub async fn run(master: &Master, caller: &Caller, request: PurgeRequest) -> Result<PurgeResponse, Refusal> {
    let (by, scope) = (&caller.name, caller.scope.narrow(&request.service)?);
    pool::until_all_tried(master).await;
    let named = ServiceName::optional(&request.service)?;
    let dead = master.read(|fleet| match &named {
        Some(service) => check_dead(fleet, service).map(|nodes| vec![(service.clone(), nodes)]),
        None => Ok(fleet
            .services
            .keys()
            .filter(|it| scope.has(it.as_str()))
            .filter_map(|it| Some((it.clone(), check_dead(fleet, it).ok()?)))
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

async fn purge(
    master: &Master,
    by: &str,
    service: &ServiceName,
    nodes: &BTreeSet<NodeName>,
    request: &PurgeRequest,
    with_data: &mut Vec<String>,
) -> Result<()> {
    for node in nodes {
        let has_data = match transfer::survey(master, service, node).await {
            Ok(found) => found.has_data || !found.aside.is_empty(),
            Err(error) if request.data => return Err(error),
            Err(_) => true,
        };
        with_data.extend(has_data.then(|| node.to_string()));
    }
    if !request.dry_run {
        let begun =
            master.commit(|fleet| begin_purge(fleet, service, request.data, by, Timestamp::now())).await?;
        let ended = super::follow(master, begun.id, |_| async { true }).await?;
        ensure!(ended.error.is_empty(), ended.error);
    }
    Ok(())
}
