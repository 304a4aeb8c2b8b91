//! `alerts`.

use anyhow::{Result, ensure};
use jiff::Timestamp;
use mcp_client::{Client, actions::alerts::Matcher, model::fleet::Alert};
use mcp_proto::{
    duration::Period,
    v1::{ReceiverResult, Silence},
};
use serde_json::{Value, json};

use crate::{
    arguments::Format,
    output::{self, or_dash, or_null},
};

#[derive(clap::Args)]
pub struct AlertsCommand {
    #[command(flatten)]
    format: Format,
    #[command(subcommand)]
    verb: Option<Verb>,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Send a page to each receiver, and fail if one does not take it
    #[command(after_help = "Example:\n  mcp alerts test")]
    Test,
    /// Keep alerts from paging for a while. They still show
    #[command(after_help = "Examples:\n  mcp alerts silence wiki --for 2h\n  mcp alerts silence wiki --end")]
    Silence {
        /// A service, a node or a hostname [default: any]
        subject: Option<String>,
        /// Only alerts of this kind [default: any]
        #[arg(long)]
        kind: Option<String>,
        /// For how long
        #[arg(long = "for", value_name = "DURATION", default_value = "1h")]
        length: Period,
        /// End the silence that has this subject and kind
        #[arg(long, conflicts_with = "length")]
        end: bool,
    },
}

pub async fn run(client: &Client, AlertsCommand { format, verb }: AlertsCommand) -> Result<()> {
    match verb {
        None => list(client, format).await,
        Some(Verb::Test) => test(client, format).await,
        Some(Verb::Silence { subject, kind, length, end }) => {
            let matcher = Matcher { subject: subject.unwrap_or_default(), kind: kind.unwrap_or_default() };
            let silences = client.silence(matcher.clone(), (!end).then_some(length.0)).await?;
            let text = if end {
                format!("the silence of {matcher} has ended")
            } else {
                format!("{matcher} are silenced for {length}")
            };
            let object = |it: &Silence| json!({ "subject": or_null(&it.subject), "kind": or_null(&it.kind), "until": end_of(it), "by": it.by });
            format.print(silences.iter().map(object).collect(), text)
        }
    }
}

fn end_of(silence: &Silence) -> Option<Timestamp> {
    Timestamp::from_second(silence.until_unix_seconds).ok()
}

async fn list(client: &Client, format: Format) -> Result<()> {
    let (alerts, silences) = client.alerts().await?;
    if format.json {
        let object = |Alert { kind, subject, text, since, silenced_until, service, node }| json!({ "kind": kind, "subject": subject, "text": text, "since": since, "service": service, "node": node, "silenced_until": silenced_until });
        return Ok(output::json(&alerts.into_iter().map(object).collect::<Value>())?);
    }
    if alerts.is_empty() {
        output::line("No alerts.")?;
    } else {
        let row = |it: Alert| {
            let (since, state) = (
                it.since.map(|since| format!("{since:.0}")),
                if it.silenced_until.is_some() { "silenced" } else { "firing" },
            );
            [it.kind, it.subject, state.into(), or_dash(since), it.text]
        };
        output::table(["KIND", "SUBJECT", "STATE", "SINCE", "TEXT"], alerts.into_iter().map(row))?;
    }
    if !silences.is_empty() {
        output::heading("Silences")?;
        let row = |it: &Silence| [Matcher::from(it).to_string(), or_dash(end_of(it)), it.by.clone()];
        output::table(["OF", "UNTIL", "BY"], silences.iter().map(row))?;
    }
    Ok(())
}

async fn test(client: &Client, format: Format) -> Result<()> {
    let results = client.test_alerts().await?;
    if format.json {
        let object = |it: &ReceiverResult| json!({ "receiver": it.receiver, "ok": it.error.is_empty(), "error": or_null(&it.error) });
        output::json(&results.iter().map(object).collect::<Value>())?;
    } else {
        for ReceiverResult { receiver, error } in &results {
            let (word, why) =
                if error.is_empty() { ("ok", String::new()) } else { ("failed", format!(": {error}")) };
            output::verdict(format_args!("{receiver}: "), word, why)?;
        }
    }
    ensure!(
        results.iter().all(|it| it.error.is_empty()),
        "a page would not arrive; see [alerts] in the master's configuration"
    );
    Ok(())
}
