//! Telling the outside world. An alert's text is only ever data: no shell sees it.

use std::{process::Stdio, time::Duration};

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use http::Request;
use jiff::Timestamp;
use mcp_chassis::{
    paging::{self, Format, Undelivered},
    web::{self, Url},
};
use mcp_proto::{
    Refusal, files,
    store::{Page, Webhook},
    text::printable,
    v1::{Alert, ReceiverResult},
};
use tokio::{io::AsyncWriteExt, process::Command, time::timeout};

use super::board::Receiver;
use crate::{config::AlertsSection, model::view};

const COMMAND_LIMIT: Duration = Duration::from_secs(30);

pub fn receivers(config: &AlertsSection) -> Vec<Receiver> {
    let command = (!config.command.is_empty()).then_some(Receiver::Command);
    command.into_iter().chain(config.webhook.as_ref().map(|_| Receiver::Webhook)).collect()
}

pub fn webhook(config: &AlertsSection) -> Result<Option<Webhook>> {
    let ca_pem = config.ca_cert.as_deref().map(files::read_text).transpose()?.unwrap_or_default();
    Ok(config.webhook.as_ref().map(|url| Webhook {
        url: url.to_string(),
        format: config.format.unwrap_or_else(|| Format::of(url)).to_string(),
        ca_pem,
    }))
}

/// What it prints is dropped, since that may repeat a credential.
async fn run_command(command: &[String], page: &Page) -> Result<()> {
    let (program, arguments) = command.split_first().context("there is no command")?;
    let Alert { kind, subject, text, .. } = page.alert.clone().unwrap_or_default();
    let variables = [("STATE", paging::state(page)), ("KIND", &kind), ("SUBJECT", &subject), ("TEXT", &text)];
    let mut child = Command::new(program)
        .args(arguments)
        .envs(variables.map(|(name, value)| (format!("MCP_ALERT_{name}"), printable(value).into_owned())))
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .with_context(|| format!("cannot run {program}"))?;
    let finish = async {
        if let Some(mut input) = child.stdin.take() {
            // The command is free not to read it.
            let _ = input.write_all((paging::document(page) + "\n").as_bytes()).await;
        }
        child.wait().await
    };
    let status =
        timeout(COMMAND_LIMIT, finish).await.with_context(|| format!("{program} took over 30 s"))??;
    ensure!(status.success(), "{program} ended with {status}");
    Ok(())
}

pub async fn send(config: &AlertsSection, receiver: Receiver, page: &Page) -> Result<(), Undelivered> {
    match receiver {
        Receiver::Command => Ok(run_command(&config.command, page).await?),
        Receiver::Webhook => paging::post(&webhook(config)?.context("there is no webhook")?, page).await,
    }
}

pub async fn test(config: &AlertsSection, by: &str) -> Result<Vec<ReceiverResult>, Refusal> {
    let (text, since) = (format!("this is a test of MCP's alerts, by {by}"), view::time(Timestamp::now()));
    let alert =
        Some(Alert { kind: "test".into(), subject: "master".into(), text, since, ..Alert::default() });
    let page = &Page { alert, ..Page::default() };
    let results = join_all(receivers(config).into_iter().map(|receiver| async move {
        let error = send(config, receiver, page).await.err().map(|failure| failure.why).unwrap_or_default();
        ReceiverResult { receiver: receiver.to_string(), error }
    }));
    Some(results.await).filter(|results| !results.is_empty()).ok_or_else(|| {
        Refusal::unmet("alerts go nowhere; set [alerts] webhook or command in the master's configuration")
    })
}

pub async fn ping(config: &AlertsSection, Url(url): &Url) -> Result<()> {
    let request = Request::get(url).body(Default::default())?;
    let status = web::send(&web::client(config.ca_cert.as_deref())?, request).await?.status();
    ensure!(status.is_success(), "it answered {status}");
    Ok(())
}
