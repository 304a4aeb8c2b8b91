//! `why`.

use std::process::ExitCode;

use anyhow::Result;
use mcp_client::{Client, actions::routes::first_broken};
use mcp_proto::{
    names::ServiceName,
    v1::{Hop, Outcome, RequestPath},
};
use serde_json::{Value, json};

use crate::{arguments::Format, output};

fn verdict(hop: &Hop) -> &'static str {
    match hop.outcome() {
        Outcome::Ok => "ok",
        Outcome::Warning => "warning",
        Outcome::Failed => "broken",
        Outcome::Unknown | Outcome::Running => "untested",
    }
}

fn object(path: &RequestPath) -> Value {
    let hop = |hop: &Hop| json!({ "name": hop.name, "result": verdict(hop), "detail": hop.detail, "advice": hop.advice });
    json!({ "title": path.title, "hops": path.hops.iter().map(hop).collect::<Value>() })
}

pub async fn run(client: &Client, service: &ServiceName, format: Format) -> Result<ExitCode> {
    let diagnosis = client.diagnose(service).await?;
    let broken = first_broken(&diagnosis);
    if format.json {
        let paths: Value = diagnosis.paths.iter().map(object).collect();
        output::json(&json!({ "first_broken": broken.map(|hop| &hop.name), "paths": paths }))?;
    } else {
        for path in &diagnosis.paths {
            output::line(&path.title)?;
            for hop in &path.hops {
                output::line(format_args!("  {:8}  {:16}  {}", verdict(hop), hop.name, hop.detail))?;
                if hop.outcome() == Outcome::Warning && !hop.advice.is_empty() {
                    output::line(format_args!("  {:8}  {:16}  {}", "", "", hop.advice))?;
                }
            }
            output::line("")?;
        }
        match broken {
            Some(hop) => output::line(format_args!(
                "First broken hop: {}: {}\nTo mend it: {}",
                hop.name, hop.detail, hop.advice
            ))?,
            None => output::line("No hop is broken.")?,
        }
    }
    Ok(if broken.is_some() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
