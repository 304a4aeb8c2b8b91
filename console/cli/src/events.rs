//! `events`.

use std::{io, time::Duration};

use anyhow::Result;
use mcp_client::{Client, Error, model::fleet::Event};
use mcp_proto::{names::ServiceName, text::printable, v1::Severity};
use serde_json::{Value, json};

use crate::{arguments::Format, output};

const RECONNECT: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct EventsArguments {
    /// Only this service's
    service: Option<ServiceName>,
    /// Go on printing. With --json, each event is an object on a line of its own
    #[arg(short, long)]
    follow: bool,
    /// How many past events to begin with
    #[arg(long, value_name = "N", default_value_t = 100)]
    tail: u32,
    #[command(flatten)]
    format: Format,
}

fn severity(event: &Event) -> &'static str {
    match event.severity {
        Severity::Info => "info",
        Severity::Warning => "warning",
        Severity::Error => "error",
    }
}

pub fn object(event: &Event) -> Value {
    json!({
        "id": event.id,
        "time": event.time,
        "kind": event.kind,
        "severity": severity(event),
        "service": event.service,
        "node": event.node,
        "caller": Some(&event.caller).filter(|caller| !caller.is_empty()),
        "text": event.text,
    })
}

pub fn print(event: &Event) -> io::Result<()> {
    let Event { time, kind, text, .. } = event;
    let rest = format_args!("  {kind:9}  {}", printable(text));
    output::verdict(format_args!("{time:.0}  "), &format!("{:7}", severity(event)), rest)
}

pub async fn run(client: &Client, arguments: EventsArguments) -> Result<()> {
    let EventsArguments { service, follow, tail, format } = arguments;
    // A service that is gone still has its events.
    if let Some(name) = &service
        && client.events(Some(name), 1, 0, false).await?.next().await?.is_none_or(|events| events.is_empty())
    {
        client.survey().await?.require(name)?;
    }
    let (mut listed, mut last) = (Vec::new(), 0);
    let mut watch = client.events(service.as_ref(), tail, last, follow).await?;
    while !output::reader_has_left() {
        let events = match watch.next().await {
            Ok(Some(events)) => events,
            Ok(None) if !follow => break,
            Ok(None) | Err(Error::Unreachable { .. }) if follow => {
                tokio::time::sleep(RECONNECT).await;
                let missed = if last == 0 { tail } else { u32::MAX };
                watch = client.events(service.as_ref(), missed, last, follow).await.unwrap_or(watch);
                continue;
            }
            other => return Ok(other.map(drop)?),
        };
        for event in &events {
            last = event.id;
            match (format.json, follow) {
                (true, false) => listed.push(object(event)),
                (true, true) => output::json_line(&object(event))?,
                (false, _) => print(event)?,
            }
        }
    }
    if format.json {
        output::json(&listed)?;
    }
    Ok(())
}
