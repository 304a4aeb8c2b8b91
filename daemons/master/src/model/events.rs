//! The timeline: operations, state changes, node health and alerts, each put into one sentence.

use std::{convert::Infallible, time::Duration};

use jiff::Timestamp;
use mcp_chassis::stream::{Feed, internal};
use mcp_proto::{
    internal::ServiceReport,
    names::{NodeName, ServiceName},
    v1::{ComponentInfo, ComponentState, Event, EventBatch, EventsRequest, Operation, Outcome, Severity},
};
use tokio::{sync::mpsc, time::sleep};
use tonic::Status;
use tracing::warn;

use super::{fleet::Link, records::Write};
use crate::state::Master;

const PAGE: u32 = 500;
const LONGEST_TEXT: usize = 1000;

/// Its time and its id are set when it is stored.
pub fn event(kind: &str, severity: Severity, text: String) -> Event {
    let text = text[..text.floor_char_boundary(LONGEST_TEXT)].to_owned();
    Event { kind: kind.into(), severity: severity.into(), text, ..Event::default() }
}

/// For one that has finished.
pub fn of_operation(operation: &Operation) -> Event {
    let Operation { service, node, caller, error, .. } = operation.clone();
    let what = format!("{} of {} on {node} by {caller}", operation.kind(), operation.target());
    let said = match operation.outcome() {
        Outcome::Failed => event("operation", Severity::Error, format!("{what} failed: {error}")),
        Outcome::Ok | Outcome::Warning | Outcome::Running | Outcome::Unknown => {
            event("operation", Severity::Info, format!("{what} succeeded"))
        }
    };
    Event { service, node, caller, ..said }
}

/// For a change that has no steps.
pub fn of_action(caller: &str, done: &str, node: &NodeName) -> Event {
    Event {
        caller: caller.into(),
        node: node.to_string(),
        ..event("operation", Severity::Info, format!("{caller} {done}"))
    }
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
    let (state, detail) = (now.state(), &now.detail);
    match state {
        // A crash loop is one event and one alert, however long it lasts.
        _ if before.unstable && now.unstable => None,
        ComponentState::Running if now.restarts > before.restarts => {
            Some((Severity::Info, "was restarted".into()))
        }
        _ if state == before.state() || before.state() == ComponentState::Unknown => None,
        ComponentState::Starting | ComponentState::Unknown => None,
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
    let drift = |report: &ServiceReport| {
        report.info.as_ref().map(|info| info.drift.clone()).filter(|drift| !drift.is_empty())
    };
    let direct = drift(now).filter(|_| drift(now) != drift(before)).map(|done| Event {
        service: service.to_string(),
        node: node.to_string(),
        caller: done.rsplit(" by ").next().unwrap_or_default().to_owned(),
        ..event("operation", Severity::Warning, format!("{done}, directly on {node}"))
    });
    direct.into_iter().chain(now.info.iter().flat_map(|info| &info.components).filter_map(describe)).collect()
}

/// Stores what was observed, in batches, so that a storm of changes costs few writes.
pub async fn keep(master: &Master, mut observed: mpsc::Receiver<(Timestamp, Event)>) -> Infallible {
    let mut batch = Vec::new();
    loop {
        observed.recv_many(&mut batch, PAGE as usize).await;
        let writes = batch.drain(..).map(|(time, event)| Write::Event(time, event)).collect();
        if let Err(status) = master.commit(|_| Ok(((), writes))).await {
            warn!(error = status.message(), "events were lost");
        }
        sleep(Duration::from_millis(50)).await;
    }
}

pub async fn serve(master: &Master, request: EventsRequest, feed: &Feed<EventBatch>) -> Result<(), Status> {
    let service = ServiceName::optional(&request.service)?;
    let start = master.store.before_last_events(service.clone(), request.tail).await.map_err(internal)?;
    let (mut after, mut is_first) = (start.max(request.after), true);
    loop {
        let written = master.read(|fleet| fleet.events_written);
        let events = master.store.events(service.clone(), after, PAGE).await.map_err(internal)?;
        let is_caught_up = events.len() < PAGE as usize;
        after = events.last().map_or(after, |event| event.id);
        if std::mem::take(&mut is_first) || !events.is_empty() {
            feed.send(EventBatch { events }).await?;
        }
        if is_caught_up && !request.follow {
            return Ok(());
        } else if is_caught_up {
            master.wait_for(|fleet| (fleet.events_written != written).then_some(())).await;
        }
    }
}
