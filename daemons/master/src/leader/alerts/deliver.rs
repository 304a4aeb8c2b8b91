//! Telling the outside world. An alert's text is only ever data: no shell sees it.

use std::{process::Stdio, time::Duration};

use anyhow::{Context, Result, ensure};
use http::{Request, header};
use mcp_chassis::web::{self, Url};
use mcp_proto::{text::printable, v1::Alert};
use serde_json::json;
use tokio::{io::AsyncWriteExt, process::Command, time::timeout};

use super::board::News;
use crate::config::AlertsSection;

const COMMAND_LIMIT: Duration = Duration::from_secs(30);

fn parts(news: &News) -> (&'static str, &Alert) {
    match news {
        News::Firing(alert) => ("firing", alert),
        News::Resolved(alert) => ("resolved", alert),
    }
}

/// `text` makes it readable as it stands by chat webhooks.
fn document(news: &News) -> String {
    let (state, Alert { kind, subject, text, since, service, node }) = parts(news);
    let text = if matches!(news, News::Resolved(_)) { format!("resolved: {text}") } else { text.clone() };
    let service = Some(service).filter(|service| !service.is_empty());
    json!({ "state": state, "kind": kind, "subject": subject, "text": text, "since": since, "service": service, "node": node }).to_string()
}

pub async fn run_command(command: &[String], news: &News) -> Result<()> {
    let Some((program, arguments)) = command.split_first() else { return Ok(()) };
    let (state, Alert { kind, subject, text, .. }) = parts(news);
    let variables = [("STATE", state), ("KIND", kind), ("SUBJECT", subject), ("TEXT", text)];
    let mut child = Command::new(program)
        .args(arguments)
        .envs(variables.map(|(name, value)| (format!("MCP_ALERT_{name}"), printable(value).into_owned())))
        .stdin(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .with_context(|| format!("cannot run {program}"))?;
    let finish = async {
        if let Some(mut input) = child.stdin.take() {
            // The command is free not to read it.
            let _ = input.write_all((document(news) + "\n").as_bytes()).await;
        }
        child.wait().await
    };
    let status =
        timeout(COMMAND_LIMIT, finish).await.with_context(|| format!("{program} took over 30 s"))??;
    ensure!(status.success(), "{program} ended with {status}");
    Ok(())
}

async fn call(config: &AlertsSection, request: http::request::Builder, body: String) -> Result<()> {
    let (status, _) = web::send(&web::client(config.ca_cert.as_deref())?, request.body(body.into())?).await?;
    ensure!(status.is_success(), "it answered {status}");
    Ok(())
}

pub async fn post_webhook(config: &AlertsSection, news: &News) -> Result<()> {
    let Some(Url(url)) = &config.webhook else { return Ok(()) };
    call(config, Request::post(url).header(header::CONTENT_TYPE, "application/json"), document(news)).await
}

pub async fn ping(config: &AlertsSection, Url(url): &Url) -> Result<()> {
    call(config, Request::get(url), String::new()).await
}
