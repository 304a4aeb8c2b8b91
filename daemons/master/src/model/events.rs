//! The timeline: operations, state changes, node health and alerts, each put into one sentence.

use jiff::Timestamp;
use mcp_proto::{
    internal::ServiceReport,
    names::{NodeName, ServiceName},
    v1::{ComponentInfo, ComponentState, Event, Operation, OperationKind, Outcome, Severity},
};

use super::{node::Link, records::Write};

const LONGEST_TEXT: usize = 1000;

/// Its time and its id are set when it is stored.
pub fn event(kind: &str, severity: Severity, text: String) -> Event {
    let text = text[..text.floor_char_boundary(LONGEST_TEXT)].to_owned();
    Event { kind: kind.into(), severity: severity.into(), text, ..Event::default() }
}

fn past_tense(kind: OperationKind) -> &'static str {
    match kind {
        OperationKind::Deploy => "deployed",
        OperationKind::Undeploy => "undeployed",
        OperationKind::Stop => "stopped",
        OperationKind::Start => "started",
        OperationKind::Restart => "restarted",
        OperationKind::Rollback => "rolled back",
        OperationKind::Adopt => "adopted",
        OperationKind::Failover => "replaced a lost copy of",
        OperationKind::Snapshot => "took a snapshot of",
        OperationKind::Restore => "restored",
        OperationKind::Drill => "drilled",
        OperationKind::Migrate => "moved",
        OperationKind::Purge => "purged",
        OperationKind::Drain => "drained",
        OperationKind::Spread => "spread",
        OperationKind::Unknown => "changed",
    }
}

/// For one that has finished. The outcome comes first, since a narrow screen cuts off the end.
pub fn of_operation(operation: &Operation) -> Event {
    let (Operation { service, node, caller, error, change, .. }, kind) =
        (operation.clone(), operation.kind());
    let names_nodes =
        matches!(kind, OperationKind::Migrate | OperationKind::Failover | OperationKind::Spread)
            && !change.is_empty();
    let on = if service.is_empty() || node.is_empty() || names_nodes {
        String::new()
    } else {
        format!(" on {node}")
    };
    let what = format!("{}{on} by {caller}", format!("{} {change}", operation.target()).trim_end());
    let said = match operation.outcome() {
        Outcome::Failed => {
            event("operation", Severity::Error, format!("{kind} {}: {what}: {error}", operation.verdict()))
        }
        Outcome::Ok | Outcome::Warning | Outcome::Running | Outcome::Unknown => {
            event("operation", Severity::Info, format!("{} {what}", past_tense(kind)))
        }
    };
    Event { service, node, caller, ..said }
}

/// For a change to the fleet that is no service's or node's.
pub fn recorded(by: &str, done: String, now: Timestamp) -> Write {
    of_action(by, &done, "", "", now)
}

/// For a change that has no steps. `service` may be empty.
pub fn of_action(by: &str, done: &str, service: &str, node: &str, now: Timestamp) -> Write {
    let said = event("operation", Severity::Info, format!("{by} {done}"));
    Write::Action(now, Event { caller: by.into(), service: service.into(), node: node.into(), ..said })
}

pub fn of_node(node: &NodeName, severity: Severity, what: &str) -> Event {
    Event { node: node.to_string(), ..event("node", severity, format!("{node} {what}")) }
}

pub fn of_link(node: &NodeName, link: &Link) -> Event {
    match link {
        Link::Down { why, .. } => of_node(node, Severity::Error, &format!("is unreachable: {why}")),
        Link::Up | Link::Untried => of_node(node, Severity::Info, "is healthy again"),
    }
}

fn of_component(before: &ComponentInfo, now: &ComponentInfo) -> Option<(Severity, String)> {
    if let Some((before, job)) = before.job.as_deref().zip(now.job.as_deref()) {
        // One that runs each minute would fill the timeline, so only a failure is an event. A missed run is an alert.
        let known = before.runs.last().map(|run| (run.number, run.is_under_way()));
        let run = job.last_ended().filter(|run| run.outcome() == Outcome::Failed);
        let run =
            run.filter(|run| known.is_some_and(|known| known.0 < run.number || known == (run.number, true)))?;
        return Some((Severity::Error, format!("has failed: run {} {}", run.number, run.error)));
    }
    let (state, detail) = (now.state(), &now.detail);
    let is_back = before.state() != state && !now.last_failure.is_empty();
    match state {
        // A crash loop is one event and one alert, however long it lasts.
        _ if before.unstable && now.unstable => None,
        ComponentState::Running if now.restarts > before.restarts || is_back => {
            Some((Severity::Info, "was restarted".into()))
        }
        _ if state == before.state() || before.state() == ComponentState::Unknown => None,
        ComponentState::Starting | ComponentState::Waiting | ComponentState::Unknown => None,
        ComponentState::Running | ComponentState::Stopped => Some((Severity::Info, format!("is {state}"))),
        ComponentState::Exited => Some((Severity::Info, detail.clone())),
        ComponentState::Paused | ComponentState::Restarting => {
            Some((Severity::Warning, format!("is {state}: {detail}")))
        }
        ComponentState::Unhealthy => Some((Severity::Error, format!("is unhealthy: {detail}"))),
        ComponentState::CrashLoop => Some((Severity::Error, format!("is in a crash loop: {detail}"))),
        ComponentState::Failed => Some((Severity::Error, format!("has failed: {detail}"))),
    }
}

pub fn of_report(
    service: &ServiceName,
    node: &NodeName,
    before: &ServiceReport,
    now: &ServiceReport,
) -> Vec<Event> {
    let earlier =
        |name: &str| before.info.iter().flat_map(|info| &info.components).find(|it| it.name == name);
    let describe = |component: &ComponentInfo| {
        let (severity, what) = of_component(earlier(&component.name)?, component)?;
        let said = event("state", severity, format!("{service}/{} on {node} {what}", component.name));
        Some(Event { service: service.to_string(), node: node.to_string(), ..said })
    };
    let is_new = now.direct != before.direct;
    let direct = now.direct.as_ref().filter(|_| is_new).map(|done| Event {
        service: service.to_string(),
        node: node.to_string(),
        caller: done.caller.clone(),
        ..event("operation", Severity::Warning, format!("{done}, directly on {node}"))
    });
    direct.into_iter().chain(now.info.iter().flat_map(|info| &info.components).filter_map(describe)).collect()
}
