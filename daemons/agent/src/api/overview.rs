//! This node in the shape of the master's fleet view, for clients that have no master.

use std::time::Duration;

use jiff::Timestamp;
use mcp_chassis::{stream::Feed, token::Caller};
use mcp_proto::{
    node::NodeStatus,
    traffic::DEFAULT_ERROR_RATE,
    v1::{
        FleetUpdate, NodeInfo, NodeProblem, NodeResources, NodeRoutes, PlacementView, ServiceView,
        SnapshotStart, Traffic,
    },
};
use tokio::time::{Instant, sleep, timeout_at};
use tonic::Status;

use crate::{node::Node, service::ServiceStatus};

const FIGURES_EVERY: Duration = Duration::from_secs(5);
/// Each update is a whole snapshot, so changes that come close together share one.
const GATHER: Duration = Duration::from_millis(50);

fn service(node: &Node, snapshot: &ServiceStatus) -> Option<ServiceView> {
    let (spec, info) = (snapshot.record.assignment.spec.as_ref()?, snapshot.info());
    let (node, drifted) = (node.host.owner.node.to_string(), !info.drift.is_empty());
    Some(ServiceView {
        name: info.name,
        comment: info.comment,
        tier: spec.tier.to_string(),
        // Zero would say that it can't be managed from here.
        revision: info.revision.max(1),
        placements: vec![PlacementView {
            node,
            components: info.components,
            drifted,
            ..PlacementView::default()
        }],
        operation: None,
        spec_digest: spec.digest(),
        ..ServiceView::default()
    })
}

fn traffic(node: &Node) -> Vec<Traffic> {
    let report = node.traffic.borrow();
    let by_service = report.routes.chunk_by(|one, next| one.service == next.service);
    by_service.map(|routes| Traffic::of(&routes[0].service, routes, DEFAULT_ERROR_RATE)).collect()
}

fn overview(node: &Node, caller: &Caller, (measured, resources): (Timestamp, NodeResources)) -> FleetUpdate {
    let name = node.host.owner.node.to_string();
    let services: Vec<_> = node.services().iter().filter_map(|it| service(node, &it.status())).collect();
    let problems = node.problems();
    let info = NodeInfo {
        name: name.clone(),
        role: node.host.config.master.role.to_string(),
        arch: mcp_proto::release::architecture().into(),
        status: NodeStatus::Healthy.to_string(),
        containers: node.running_instances(),
        last_heartbeat: measured.to_string(),
        services: services.len().try_into().unwrap_or(i32::MAX),
        version: mcp_proto::VERSION.into(),
        resources: Some(resources),
        problem: NodeProblem::summary(&problems),
        problems,
        ..NodeInfo::default()
    };
    let mut update = FleetUpdate {
        snapshot_start: Some(SnapshotStart {
            now: Timestamp::now().to_string(),
            caller: caller.name.clone(),
            role: caller.role.to_string(),
            ..SnapshotStart::default()
        }),
        snapshot_end: true,
        nodes: vec![info],
        services,
        routes: vec![NodeRoutes {
            node: name,
            routes: node.router.report.borrow().routes.clone(),
            stale: false,
        }],
        traffic: traffic(node),
        ..FleetUpdate::default()
    };
    caller.scope.limit(&mut update);
    update
}

pub async fn watch(node: &Node, caller: &Caller, feed: Feed<FleetUpdate>) -> Result<(), Status> {
    let mut reported = node.shared.reported.subscribe();
    loop {
        let (figures, next) = ((Timestamp::now(), node.machine.resources()), Instant::now() + FIGURES_EVERY);
        loop {
            reported = reported.resubscribe();
            feed.send(overview(node, caller, figures)).await?;
            if timeout_at(next, reported.recv()).await.is_err() {
                break;
            }
            sleep(GATHER).await;
        }
    }
}
