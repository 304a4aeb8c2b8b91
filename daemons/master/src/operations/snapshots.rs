//! Snapshots: taking, keeping and restoring them. Also the carrying of data from one node to another.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use jiff::Timestamp;
use mcp_chassis::{
    access,
    stream::{Reply, internal},
};
use mcp_proto::{
    names::{NodeName, ServiceName},
    v1::{
        self, Operation, OperationKind, Outcome, SnapshotInfo, Step,
        mcp_snapshot_service_server::{McpSnapshotService, McpSnapshotServiceServer},
    },
};
use tokio::time::timeout;
use tonic::{Request, Response, Status, service::Routes};

use super::tasks::{self, Task};
use crate::{agents::transfer, model::fleet::Fleet, plan, state::Master, store::snapshots::SnapshotStore};
pub use crate::{
    agents::transfer::{Progress, copy, data, survey, unpack_snapshot},
    leader::schedule::{keep, overdue},
};

pub fn serve(routes: Routes, master: &Arc<Master>) -> Routes {
    routes.add_service(McpSnapshotServiceServer::new(Api { master: master.clone() }))
}

pub async fn newest(master: &Master, service: &ServiceName) -> Result<Option<SnapshotInfo>> {
    Ok(SnapshotStore::of(&master.config).list(Some(service)).await?.into_iter().next())
}

/// The nodes that the service is deployed on or, if there are none, that have its data. Never empty.
fn homes(fleet: &Fleet, service: &ServiceName) -> Result<Vec<NodeName>, Status> {
    let record = fleet.services.get(service).ok_or_else(|| fleet.unknown_service(service))?;
    let mut nodes = Vec::from_iter(record.deployed().map(|(node, _)| node.clone()));
    nodes.sort_by_key(|node| record.seniority(node));
    if nodes.is_empty() {
        nodes.extend(record.data_nodes.iter().filter(|node| fleet.nodes.contains_key(*node)).cloned());
    }
    if nodes.is_empty() { Err(fleet.unknown_service(service)) } else { Ok(nodes) }
}

fn check_reachable(fleet: &Fleet, name: &NodeName) -> Result<(), Status> {
    let node = fleet.nodes.get(name).ok_or_else(|| fleet.unknown_node(name))?;
    plan::reachable(node).map_err(|unfit| Status::failed_precondition(format!("{name} {unfit}")))
}

/// The first of its homes that can be reached.
pub fn source(fleet: &Fleet, service: &ServiceName) -> Result<NodeName, Status> {
    let checked = homes(fleet, service)?.into_iter().map(|node| check_reachable(fleet, &node).map(|()| node));
    checked.min_by_key(Result::is_err).unwrap_or_else(|| Err(fleet.unknown_service(service)))
}

async fn in_time(master: &Master, work: impl Future<Output = Result<String>>) -> Result<String> {
    let limit = master.config.timeouts.snapshot;
    let late = |_| anyhow!("it took over {limit}; raise [timeouts] snapshot in the master's configuration");
    timeout(limit.0, work).await.map_err(late)?
}

pub async fn begin_taking(
    master: &Arc<Master>,
    service: ServiceName,
    caller: String,
) -> Result<Operation, Status> {
    let name = service.clone();
    let work = async |task: Task| in_time(&task.master, take(&task)).await;
    tasks::begin(master, OperationKind::Snapshot, service, caller, move |fleet| source(fleet, &name), work)
        .await
}

async fn take(task: &Task) -> Result<String> {
    let Task { master, service, node, .. } = task;
    let record =
        master.read(|fleet| fleet.services.get(service).cloned()).context("it has been forgotten")?;
    let config = v1::SnapshotConfig::from(&record.spec.snapshot);
    let store = SnapshotStore::of(&master.config);
    let mut draft = store.draft().await?;
    let info = SnapshotInfo {
        service: service.to_string(),
        created_at: crate::model::view::time(Timestamp::now()),
        node: node.to_string(),
        // A command may hold a password, and viewers can list snapshots.
        method: config.method.split(':').next().unwrap_or_default().into(),
        revision: record.revision,
        ..SnapshotInfo::default()
    };

    let progress = |step| task.record(step);
    let mut archive =
        transfer::Archive::open(master, service, node, Some(config), "archive", &progress).await?;
    let end = loop {
        match archive.next().await? {
            transfer::Next::Data(data) => draft = draft.append(data).await?,
            transfer::Next::End(end) => break end,
        }
    };
    // Snapshots of nothing would in time push out those of something.
    ensure!(
        end.data_bytes > 0 || survey(master, service, node).await?.has_data,
        "its data folder on {node} is empty, so there is nothing to keep"
    );
    archive.conclude(&end);
    let info =
        SnapshotInfo { data_bytes: end.data_bytes, sha256: end.sha256, warnings: end.warnings, ..info };
    let kept = draft.keep(info).await?;
    note_newest(master, &kept);
    if let Err(error) = store.prune(service).await {
        let warning = format!("older snapshots could not be deleted: {error:#}");
        task.record(Step::new("retention", None, Outcome::Warning, warning));
    }
    Ok(kept.id)
}

pub fn note_newest(master: &Master, snapshot: &SnapshotInfo) {
    let (Ok(service), Ok(time)) = (snapshot.service.parse::<ServiceName>(), snapshot.created_at.parse())
    else {
        return;
    };
    master.observe(|fleet| {
        fleet.touched.services.extend(fleet.services.contains_key(&service).then(|| service.clone()));
        fleet.snapshots.insert(service, time);
    });
}

async fn restore(task: &Task, snapshot: SnapshotInfo) -> Result<String> {
    let Task { master, service, .. } = task;
    let nodes = master.read(|fleet| homes(fleet, service)).map_err(|it| anyhow!(it.message().to_owned()))?;
    task.record(Step::new("verify", None, Outcome::Running, ""));
    SnapshotStore::of(&master.config).verify(&snapshot).await?;
    task.record(Step::new("verify", None, Outcome::Ok, ""));
    for (index, node) in nodes.iter().enumerate() {
        let share = if nodes.len() > 1 { node.to_string() } else { String::new() };
        let progress = |step| task.record(Step { node: share.clone(), ..step });
        let done = Vec::from_iter(nodes[..index].iter().map(NodeName::as_str)).join(", ");
        match unpack_snapshot(master, &snapshot, node, true, &progress).await {
            Err(error) if index > 0 => return Err(error.context(format!("it was restored only on {done}"))),
            outcome => outcome?,
        }
    }
    Ok(snapshot.id)
}

struct Api {
    master: Arc<Master>,
}

#[tonic::async_trait]
impl McpSnapshotService for Api {
    async fn list_snapshots(
        &self,
        request: Request<v1::ListSnapshotsRequest>,
    ) -> Reply<v1::ListSnapshotsResponse> {
        let service = ServiceName::optional(&request.get_ref().service)?;
        let snapshots =
            SnapshotStore::of(&self.master.config).list(service.as_ref()).await.map_err(internal)?;
        self.master.read(|fleet| match service {
            Some(name) if snapshots.is_empty() && !fleet.services.contains_key(&name) => {
                Err(fleet.unknown_service(&name))
            }
            _ => Ok(Response::new(v1::ListSnapshotsResponse { snapshots })),
        })
    }

    async fn take_snapshot(&self, request: Request<v1::TakeSnapshotRequest>) -> Reply<Operation> {
        let (service, caller) = (request.get_ref().service.parse()?, access::caller(&request)?.name);
        begin_taking(&self.master, service, caller).await.map(Response::new)
    }

    async fn restore_snapshot(&self, request: Request<v1::RestoreSnapshotRequest>) -> Reply<Operation> {
        let caller = access::caller(&request)?.name;
        let v1::RestoreSnapshotRequest { service, id } = request.into_inner();
        let service: ServiceName = service.parse()?;
        let all = SnapshotStore::of(&self.master.config).list(Some(&service)).await.map_err(internal)?;
        let snapshot = all.into_iter().find(|it| id.is_empty() || it.id == id).ok_or_else(|| {
            let which = if id.is_empty() { String::new() } else { format!(" {id:?}") };
            Status::not_found(format!("{service} has no snapshot{which}; see `mcp snapshot list`"))
        })?;
        let name = service.clone();
        let check = move |fleet: &Fleet| {
            homes(fleet, &name)?.iter().try_for_each(|node| check_reachable(fleet, node))?;
            source(fleet, &name)
        };
        let work = async |task: Task| in_time(&task.master, restore(&task, snapshot)).await;
        tasks::begin(&self.master, OperationKind::Restore, service, caller, check, work)
            .await
            .map(Response::new)
    }
}
