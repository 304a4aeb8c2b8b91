//! `list` and `status`: what is wanted beside what is observed.

use anyhow::Result;
use mcp_client::{
    Client,
    actions::containers::{Orphan, Orphans},
    model::{
        fleet::{Component, Event, Fleet, Placement},
        survey::{Standing, Survey},
    },
};
use mcp_proto::names::{ComponentName, NodeName, ServiceName};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    arguments::Format,
    edge, events,
    listings::warn_of_nodes,
    output::{self, or_dash},
};

const RECENT_EVENTS: u32 = 10;

#[derive(Serialize)]
struct Row<'a> {
    service: &'a ServiceName,
    component: Option<&'a ComponentName>,
    node: Option<&'a NodeName>,
    desired: &'static str,
    observed: String,
    version: &'a str,
    detail: String,
    comment: &'a str,
    /// The kind of the one under way.
    operation: Option<String>,
}

fn desired(is_active: bool) -> &'static str {
    if is_active { "running" } else { "stopped" }
}

/// One for each copy of each component, or one for a service that is nowhere.
fn rows<'a>(fleet: &Fleet, standing: Standing<'a>) -> Vec<Row<'a>> {
    let Standing { name, service, definition, .. } = standing;
    let comment = service.map(|it| &it.comment).or(definition.map(|file| &file.spec.comment));
    let absent = || Row {
        service: name,
        component: None,
        node: None,
        desired: if definition.is_some_and(|file| file.active) { "running" } else { "absent" },
        observed: "absent".into(),
        version: "",
        detail: if standing.has_file && definition.is_none() { "its file is invalid" } else { "" }.into(),
        comment: comment.map_or("", String::as_str),
        operation: service.and_then(|it| it.running_operation()).map(|it| it.kind().to_string()),
    };
    let (mut rows, failure) =
        (Vec::new(), service.and_then(|it| it.trouble(fleet.traffic.get(name.as_str()))));
    for placement @ Placement { node, removing, .. } in service.into_iter().flat_map(|it| &it.placements) {
        for component @ Component { name, version, detail, active, .. } in &placement.components {
            rows.push(Row {
                component: Some(name),
                node: Some(node),
                desired: if *removing { "absent" } else { desired(*active) },
                observed: placement.state_of(component).word(),
                version,
                detail: failure.clone().filter(|_| detail.is_empty()).unwrap_or_else(|| detail.clone()),
                ..absent()
            });
        }
    }
    if rows.is_empty() { vec![absent()] } else { rows }
}

fn print_rows(rows: &[Row]) -> Result<()> {
    let cells = |row: &Row| {
        let busy = row.operation.as_ref().map(|kind| format!("{kind} under way")).unwrap_or_default();
        let notes =
            Vec::from_iter([busy.as_str(), &row.detail, row.comment].into_iter().filter_map(output::or_null));
        [
            row.service.to_string(),
            or_dash(row.component),
            or_dash(row.node),
            row.desired.into(),
            row.observed.clone(),
            or_dash(Some(row.version)),
            notes.join("; "),
        ]
    };
    let header = ["SERVICE", "COMPONENT", "NODE", "DESIRED", "OBSERVED", "VERSION", "COMMENT"];
    Ok(output::table(header, rows.iter().map(cells))?)
}

/// With `--direct --node`, a service that is not on that node may well be on another.
fn shown<'a>(client: &Client, survey: &'a Survey) -> Vec<Standing<'a>> {
    warn_of_nodes(&survey.fleet);
    survey.standings().filter(|it| it.service.is_some() || client.config().only_node.is_none()).collect()
}

pub async fn list(client: &Client, format: Format) -> Result<()> {
    let survey = client.survey().await?;
    let rows = Vec::from_iter(shown(client, &survey).into_iter().flat_map(|it| rows(&survey.fleet, it)));
    if format.json { Ok(output::json(&rows)?) } else { print_rows(&rows) }
}

/// Only the master has events.
async fn recent_events(client: &Client, service: Option<&ServiceName>) -> Result<Vec<Event>> {
    let mut recent = Vec::new();
    if client.has_master() {
        let mut watch = client.events(service, RECENT_EVENTS, 0, false).await?;
        while let Some(events) = watch.next().await? {
            recent.extend(events);
        }
    }
    Ok(recent)
}

/// Of one service: those that were made for it, or that `mcp adopt` would take by their names.
async fn orphans(client: &Client, fleet: &Fleet, only: Option<&ServiceName>) -> Result<Vec<Orphan>> {
    let Orphans { mut orphans, problems } = client.orphans().await?;
    let is_warned_of = |node: &str| fleet.nodes.get(node).is_some_and(|node| !node.problem.is_empty());
    for (node, why) in problems.iter().filter(|(node, _)| !is_warned_of(node)) {
        output::note(format_args!("warning: cannot list the containers on {node}: {why}"));
    }
    if let Some(service) = only.map(ServiceName::as_str) {
        let prefix = format!("{service}-");
        orphans.retain(|it| it.service == service || it.name == service || it.name.starts_with(&prefix));
    }
    Ok(orphans)
}

fn orphan_object(Orphan { node, id, name, image, state, service }: &Orphan) -> Value {
    let service = output::or_null(service);
    json!({ "name": name, "node": node, "state": state, "image": image, "id": id, "service": service })
}

/// Starts a part of the report, if it has anything in it.
fn section<T>(title: &str, items: &[T]) -> Result<bool> {
    if !items.is_empty() {
        output::heading(title)?;
    }
    Ok(!items.is_empty())
}

pub async fn status(client: &Client, only: Option<&ServiceName>, format: Format) -> Result<()> {
    let survey = client.survey().await?;
    let mut standings = shown(client, &survey);
    only.map(|name| survey.require(name)).transpose()?;
    let is_asked = |service: Option<&ServiceName>| only.is_none() || service == only;
    standings.retain(|standing| is_asked(Some(standing.name)));

    let rows = Vec::from_iter(standings.iter().copied().flat_map(|it| rows(&survey.fleet, it)));
    let drift =
        standings.iter().flat_map(|it| it.drift().into_iter().map(|(kind, text)| (it.name, kind, text)));
    let drift = Vec::from_iter(drift);
    let mut routes = survey.fleet.public_routes();
    routes.retain(|route| is_asked(route.service.as_ref()));
    let draining = Vec::from_iter(survey.fleet.nodes.values().filter(|it| it.draining).map(|it| &it.name));
    let (orphans, recent) =
        tokio::try_join!(orphans(client, &survey.fleet, only), recent_events(client, only))?;

    if format.json {
        let drift =
            drift.iter().map(|(it, kind, text)| json!({ "service": it, "kind": kind, "detail": text }));
        return Ok(output::json(&json!({
            "components": rows,
            "drift": drift.collect::<Value>(),
            "draining_nodes": draining,
            "orphans": orphans.iter().map(orphan_object).collect::<Value>(),
            "edge_routes": routes.iter().copied().map(edge::object).collect::<Value>(),
            "events": recent.iter().map(events::object).collect::<Value>(),
        }))?);
    }
    print_rows(&rows)?;
    if section("Drift", &drift)? {
        drift.iter().try_for_each(|(service, _, text)| output::line(format_args!("{service}: {text}")))?;
    }
    if section("Draining nodes", &draining)? {
        for node in draining {
            output::line(format_args!("{node} takes no new service until `mcp node resume {node}`"))?;
        }
    }
    if section("Orphans", &orphans)? {
        let cells = |it: Orphan| [it.name, it.node, it.state, it.image];
        output::table(["CONTAINER", "NODE", "STATE", "IMAGE"], orphans.into_iter().map(cells))?;
    }
    if section("Edge routes", &routes)? {
        edge::print_routes(&survey.fleet, &routes)?;
    }
    if section("Recent events", &recent)? {
        recent.iter().try_for_each(events::print)?;
    }
    Ok(())
}
