//! `requests`.

use std::{collections::BTreeMap, io};

use anyhow::Result;
use jiff::Timestamp;
use mcp_client::{
    Client, Error,
    actions::history::REQUESTS_EVERY,
    format::{bytes, millis},
};
use mcp_proto::{
    names::ServiceName,
    text::printable,
    v1::{RequestList, ServedRequest},
};
use serde_json::json;

use crate::output;

#[derive(clap::Args)]
pub struct RequestsArguments {
    pub service: ServiceName,
    /// Go on printing
    #[arg(short, long)]
    follow: bool,
    /// Only those with a status of 500 or more
    #[arg(long)]
    errors: bool,
    /// Print each as a JSON object, on a line of its own
    #[arg(long)]
    json: bool,
}

fn print(request: &ServedRequest, as_json: bool) -> io::Result<()> {
    let ServedRequest { unix_micros, client, method, host, path, status, duration_micros, bytes: size } =
        request;
    let (time, duration) =
        (Timestamp::from_microsecond(*unix_micros).unwrap_or_default(), *duration_micros as f64 / 1000.0);
    if as_json {
        let object = json!({ "time": time, "client": client, "method": method, "host": host, "path": path, "status": status, "duration_ms": duration, "bytes": size });
        return output::json_line(&object);
    }
    let line = format!(
        "{time:.3}  {status}  {:>6}  {:>4}  {client:15}  {method} {host}{path}",
        millis(duration),
        bytes(*size)
    );
    output::line(printable(&line))
}

pub async fn run(
    client: &Client,
    RequestsArguments { service, follow, errors, json }: RequestsArguments,
) -> Result<()> {
    let mut reader = client.requests(&service, errors);
    let (mut list, mut told) = (reader.next().await?, BTreeMap::new());
    if list.cursors.is_empty() && list.problems.is_empty() {
        client.survey().await?.require(&service)?;
        output::note(format_args!("{service} has no route now, and only requests to an l7 route are seen"));
    }
    loop {
        for (_, why) in list.problems.iter().filter(|(node, _)| !told.contains_key(*node)) {
            output::note(format_args!("warning: some requests are missing: {why}"));
        }
        if list.skipped {
            output::note("--- some requests came too fast to be listed");
        }
        list.requests.iter().try_for_each(|request| print(request, json))?;
        if !follow || output::reader_has_left() {
            return Ok(());
        }
        tokio::time::sleep(REQUESTS_EVERY).await;
        told = list.problems;
        list = match reader.next().await {
            Err(error @ Error::Unreachable { .. }) => RequestList {
                problems: [(String::new(), error.to_string())].into(),
                ..RequestList::default()
            },
            answer => answer?,
        };
    }
}
