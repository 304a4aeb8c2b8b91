//! `ps` and `node list`.

use anyhow::Result;
use jiff::Timestamp;
use mcp_client::{
    Client,
    format::{percent, span},
    model::fleet::{Component, Fleet, Node, Placement, Service},
};
use mcp_proto::{
    node::NodeStatus,
    v1::{NodeProblem, Traffic},
};
use serde_json::{Value, json};

use crate::{
    arguments::Format,
    output::{self, or_dash},
};

pub fn warn_of_nodes(fleet: &Fleet) {
    if let Some(address) = &fleet.fallback {
        output::note(format_args!("warning: the master answers only at its fallback address, {address}"));
    }
    for Node { name, status, problem, .. } in fleet.nodes.values().filter(|node| !node.problem.is_empty()) {
        let state = if *status == NodeStatus::Healthy { "degraded" } else { "unreachable" };
        output::note(format_args!("warning: {name} is {state}: {problem}"));
    }
}

struct Row<'a> {
    service: &'a Service,
    placement: &'a Placement,
    component: &'a Component,
    traffic: Option<&'a Traffic>,
}

impl Row<'_> {
    fn state(&self) -> String {
        self.placement.state_of(self.component).word()
    }

    /// A component that runs may still fail its users.
    fn detail(&self) -> String {
        let own = Some(self.component.detail.clone()).filter(|detail| !detail.is_empty());
        own.or_else(|| self.service.trouble(self.traffic)).unwrap_or_default()
    }

    fn started_at(&self) -> Option<Timestamp> {
        self.component.started_at.filter(|_| !self.placement.stale)
    }
}

pub async fn ps(client: &Client, format: Format) -> Result<()> {
    let fleet = client.fleet().await?;
    warn_of_nodes(&fleet);
    let placements =
        fleet.services.values().flat_map(|service| service.placements.iter().map(move |it| (service, it)));
    let rows = placements.flat_map(|(service, placement)| {
        let traffic = fleet.traffic.get(service.name.as_str());
        placement.components.iter().map(move |component| Row { service, placement, component, traffic })
    });
    if format.json {
        let object = |row: Row| {
            json!({
                "service": row.service.name,
                "component": row.component.name,
                "node": row.placement.node,
                "state": row.state(),
                "version": row.component.version.as_str(),
                "started_at": row.started_at(),
                "restarts": row.component.restarts,
                "detail": row.detail(),
                "comment": row.service.comment,
            })
        };
        return Ok(output::json(&rows.map(object).collect::<Value>())?);
    }
    let now = fleet.master_time(Timestamp::now());
    let cells = |row: Row| {
        let notes = [row.detail(), row.service.comment.clone()].into_iter().filter(|note| !note.is_empty());
        [
            row.service.name.to_string(),
            row.component.name.to_string(),
            row.placement.node.to_string(),
            row.state(),
            or_dash(Some(&row.component.version)),
            or_dash(row.started_at().map(|since| span(since, now))),
            notes.collect::<Vec<_>>().join("; "),
        ]
    };
    Ok(output::table(
        ["SERVICE", "COMPONENT", "NODE", "STATE", "VERSION", "UPTIME", "COMMENT"],
        rows.map(cells),
    )?)
}

pub async fn nodes(client: &Client, format: Format) -> Result<()> {
    let fleet = client.fleet().await?;
    warn_of_nodes(&fleet);
    if format.json {
        let problem =
            |it: &NodeProblem| json!({ "check": it.check().to_string(), "what": it.what, "fix": it.fix });
        let object = |node: &Node| {
            json!({
                "name": node.name,
                "role": node.role,
                "status": node.status,
                "draining": node.draining,
                "address": node.address,
                "arch": node.arch,
                "labels": node.labels,
                "containers": node.containers,
                "services": node.services,
                "last_heartbeat": node.last_heartbeat,
                "version": node.version,
                "build": output::or_null(&node.build),
                "behind": node.behind,
                "problems": node.problems.iter().map(problem).collect::<Value>(),
            })
        };
        return Ok(output::json(&fleet.nodes.values().map(object).collect::<Value>())?);
    }
    let now = fleet.master_time(Timestamp::now());
    let cells = |node: &Node| {
        let figure =
            |share: Option<f64>| or_dash(share.filter(|_| node.status == NodeStatus::Healthy).map(percent));
        [
            node.name.to_string(),
            node.role.to_string(),
            format!("{}{}", node.condition(), if node.draining { ", draining" } else { "" }),
            node.address.clone(),
            or_dash(node.last_heartbeat.map(|beat| format!("{} ago", span(beat, now)))),
            figure(node.cpu_used()),
            figure(node.memory_used()),
            figure(node.disk_used()),
            node.services.to_string(),
            node.containers.to_string(),
            or_dash(Some(&node.version)) + if node.behind { ", behind" } else { "" },
            or_dash(Some(mcp_proto::labels::in_one_line(&node.labels))),
        ]
    };
    let header = [
        "NAME",
        "ROLE",
        "STATUS",
        "ADDRESS",
        "HEARTBEAT",
        "CPU",
        "MEM",
        "DISK",
        "SERVICES",
        "CONTAINERS",
        "VERSION",
        "LABELS",
    ];
    Ok(output::table(header, fleet.nodes.values().map(cells))?)
}
