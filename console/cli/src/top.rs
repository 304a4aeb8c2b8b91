//! `top`.

use anyhow::{Result, bail};
use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use mcp_client::{
    Client,
    actions::history::Subject,
    format::{bytes, error_percent, millis, percent, rate},
    model::fleet::{Fleet, Service},
};
use mcp_proto::{
    names::ServiceName,
    v1::{RequestCounts, Sample},
};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    arguments::{Format, parse_time},
    listings::warn_of_nodes,
    output::{self, or_dash},
};

/// As many as a screen shows, and a script wants for a graph.
const ROWS: i64 = 24;
const SAMPLES: i64 = 720;
const ASKED_AT_ONCE: usize = 16;

#[derive(clap::Args)]
pub struct TopArguments {
    /// Only this service
    service: Option<ServiceName>,
    /// Also its history, from a time (2026-03-01T12:00:00Z) or so long ago (6h), up to a week
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Timestamp>,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Reading {
    /// In cores.
    cpu: Option<f64>,
    memory_bytes: Option<u64>,
    requests_per_second: f64,
    errors_per_second: f64,
    error_share: Option<f64>,
    p95_ms: Option<f64>,
}

impl Reading {
    fn now(fleet: &Fleet, service: &Service) -> Self {
        let heard = || service.placements.iter().filter(|it| !it.stale).flat_map(|it| &it.components);
        let traffic = fleet.traffic.get(service.name.as_str()).cloned().unwrap_or_default();
        Self {
            cpu: heard().filter_map(|it| it.cpu_millicores).reduce(u32::saturating_add).map(cores),
            memory_bytes: heard().filter_map(|it| it.memory_bytes).reduce(u64::saturating_add),
            requests_per_second: traffic.requests_per_second,
            errors_per_second: traffic.errors_per_second,
            error_share: traffic.error_share,
            p95_ms: traffic.p95_ms,
        }
    }

    fn of(sample: &Sample) -> Self {
        Self {
            cpu: sample.cpu_millicores.map(cores),
            memory_bytes: sample.memory_bytes,
            requests_per_second: sample.requests_per_second(),
            errors_per_second: sample.errors_per_second(),
            error_share: sample.traffic.as_ref().and_then(RequestCounts::error_share),
            p95_ms: sample.traffic.as_ref().and_then(RequestCounts::p95_ms),
        }
    }

    fn cells(&self, first: impl ToString) -> [String; 6] {
        let rate = self.error_share.map(|_| rate(self.requests_per_second));
        let figures = [
            self.cpu.map(percent),
            self.memory_bytes.map(bytes),
            rate,
            self.error_share.map(error_percent),
            self.p95_ms.map(millis),
        ];
        let [cpu, memory, rate, errors, p95] = figures.map(or_dash);
        [first.to_string(), cpu, memory, rate, errors, p95]
    }
}

fn cores(millicores: u32) -> f64 {
    f64::from(millicores) / 1000.0
}

fn time_of(sample: &Sample) -> Timestamp {
    Timestamp::from_second(sample.unix_seconds).unwrap_or_default()
}

async fn history(client: &Client, service: &ServiceName, since: Timestamp, most: i64) -> Result<Vec<Sample>> {
    let step = (Timestamp::now().duration_since(since).as_secs().clamp(0, 8 * 86_400) / most) as u32;
    let figures = client.figures(&Subject::Service(service.clone()), since, None, step).await?;
    figures
        .problems
        .values()
        .for_each(|why| output::note(format_args!("warning: some figures of {service} are missing: {why}")));
    Ok(figures.samples)
}

pub async fn run(client: &Client, TopArguments { service: only, since, format }: TopArguments) -> Result<()> {
    let fleet = client.fleet().await?;
    warn_of_nodes(&fleet);
    if let Some(name) = only.as_ref().filter(|name| !fleet.services.contains_key(*name)) {
        client.survey().await?.require(name)?;
        bail!("{name} is not deployed");
    }
    let services = Vec::from_iter(
        fleet.services.values().filter(|it| only.as_ref().is_none_or(|only| *only == it.name)),
    );
    let most = if format.json { SAMPLES } else { ROWS };
    let asked = services.iter().filter_map(|it| Some(history(client, &it.name, since?, most)));
    let histories: Vec<_> = stream::iter(asked).buffered(ASKED_AT_ONCE).try_collect().await?;

    if format.json {
        let sample = |sample: &Sample| {
            let mut object = json!(Reading::of(sample));
            (object["time"], object["seconds"], object["restarts"]) =
                (json!(time_of(sample)), json!(sample.seconds), json!(sample.restarts));
            object
        };
        let object = |(index, service): (usize, &&Service)| {
            let mut object = json!(Reading::now(&fleet, service));
            object["service"] = json!(service.name);
            histories
                .get(index)
                .into_iter()
                .for_each(|samples| object["samples"] = samples.iter().map(sample).collect());
            object
        };
        return Ok(output::json(&services.iter().enumerate().map(object).collect::<Value>())?);
    }
    let header = |first| [first, "CPU", "MEM", "REQ/S", "5XX", "P95"];
    output::table(header("SERVICE"), services.iter().map(|it| Reading::now(&fleet, it).cells(&it.name)))?;
    for (service, samples) in services.iter().zip(histories) {
        output::heading(service.name.as_str())?;
        output::table(header("TIME"), samples.iter().map(|it| Reading::of(it).cells(time_of(it))))?;
    }
    Ok(())
}
