//! Giving a node what [`plan::upkeep`] says that it is owed of one service.

use anyhow::{Result, bail, ensure};
use futures_util::future::join_all;
use jiff::Timestamp;
use mcp_proto::{
    assignment::{Order, TrialMode},
    names::{NodeName, ServiceName},
};
use tracing::{info, warn};

use super::resync;
use crate::{
    agents::{apply, images, pool, transfer},
    model::{fleet::Fleet, node::Link, rollout::TaskState},
    plan::{
        self,
        schedules::Handover,
        upkeep::{self, Upkeep},
    },
    state::Master,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    /// It stops as soon as an operation has the service.
    Idle,
    OwnOperation,
}

/// Returns whether the node was owed anything.
pub async fn settle(
    master: &Master,
    service: &ServiceName,
    node: &NodeName,
    occasion: Occasion,
) -> Result<bool> {
    let mut last = None;
    loop {
        let owed = master.read(|fleet| {
            let is_mine = occasion == Occasion::OwnOperation || fleet.running_operation(service).is_none();
            upkeep::owed(fleet, service, node).filter(|_| is_mine)
        });
        // The same again means that the node's report has yet to show it.
        let Some(owed) = owed.filter(|owed| last.as_ref() != Some(owed)) else { return Ok(last.is_some()) };
        match last.insert(owed).clone() {
            Upkeep::TakeOver => take_over(master, service, node).await?,
            Upkeep::Deliver(assignment) => {
                if occasion == Occasion::Idle {
                    check_data(master, service, node).await?;
                }
                // The node says what is wrong if an image is still missing.
                let _ =
                    images::supply(master, node, &assignment.clone().tried(TrialMode::Exact), &|_| {}).await;
                let ending = apply::give(master, node, &Order::Settled(assignment), None, &|_| {}).await;
                info!(%node, %service, error = ending.error, "sent an order that the node was owed");
                if !matches!(ending.state, TaskState::Done | TaskState::Outdated) {
                    bail!(ending.error);
                }
            }
            Upkeep::Schedules(Handover::Give(schedules)) => {
                apply::set_schedules(master, node, service, Some(schedules)).await?
            }
            Upkeep::Schedules(Handover::TakeAway) => {
                apply::set_schedules(master, node, service, None).await?
            }
            Upkeep::Forget(removal) => {
                if removal.sets_aside {
                    transfer::set_aside(master, service, node).await?;
                }
                master
                    .commit(|fleet| Ok(((), upkeep::forget(fleet, node, &removal, Timestamp::now()))))
                    .await?;
            }
        }
    }
}

/// Started empty, a service may stand open for its first sign-up, and its next snapshot would be of nothing.
async fn check_data(master: &Master, service: &ServiceName, node: &NodeName) -> Result<()> {
    let is_missing = master.read(|fleet| upkeep::may_have_lost_data(fleet, service, node))
        && !transfer::survey(master, service, node).await?.has_data;
    let place = (service.clone(), node.clone());
    master.observe(|fleet| {
        if is_missing {
            fleet.missing_data.insert(place)
        } else {
            fleet.missing_data.remove(&place)
        };
    });
    ensure!(!is_missing, "its data is gone, so it waits for a restore or a deploy");
    Ok(())
}

async fn take_over(master: &Master, service: &ServiceName, node: &NodeName) -> Result<()> {
    let theirs = apply::assignment_on(master, node, service).await?;
    master.commit(|fleet| Ok(((), plan::take_over(fleet, node, theirs, Timestamp::now())))).await?;
    resync::refresh(master, |fleet| upkeep::republication(fleet, service, Timestamp::now())).await?;
    // Another node may now be owed a removal, or be ahead of the placement that it was given.
    master.resync_nodes();
    Ok(())
}

/// Before anything is decided about the service, takes over what its nodes know and the master does not.
pub async fn catch_up_with_nodes(master: &Master, service: &ServiceName) {
    pool::until_tried_for(master, service).await;
    let ahead = |fleet: &Fleet| {
        let answering =
            fleet.nodes_concerned(service).filter(|node| node.link == Link::Up).map(|node| &node.record.name);
        Vec::from_iter(
            answering.filter(|node| upkeep::owed(fleet, service, node) == Some(Upkeep::TakeOver)).cloned(),
        )
    };
    let mut tried = Vec::new();
    // One node's record can lead to the next's. If one stays ahead, the decision is a refusal that says so.
    while let nodes = master.read(ahead)
        && !nodes.is_empty()
        && !tried.contains(&nodes)
    {
        for error in join_all(nodes.iter().map(|node| take_over(master, service, node)))
            .await
            .into_iter()
            .filter_map(Result::err)
        {
            warn!(%service, error = format!("{error:#}"), "cannot take over a node's record");
        }
        tried.push(nodes);
    }
    let forgetful = master.read(|fleet| {
        let answering = fleet.nodes_concerned(service).filter(|node| node.link == Link::Up);
        let names = answering.map(|node| node.record.name.clone());
        Vec::from_iter(names.filter(|node| upkeep::may_have_lost_data(fleet, service, node)))
    });
    // What it finds is noted in the fleet, where the decision sees it.
    join_all(forgetful.iter().map(|node| check_data(master, service, node))).await;
}
