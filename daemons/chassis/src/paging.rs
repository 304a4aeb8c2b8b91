//! Sending a page to a webhook, in the form that its receiver wants.

use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use http::{Request, StatusCode, header};
use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};
use mcp_proto::{
    store::{Page, Webhook},
    text::printable,
    tls,
    v1::Alert,
};
use serde_json::json;

use crate::web::{self, Url};

/// Within Discord's 2,000 characters and ntfy's 4,096 bytes.
const LONGEST_TEXT: usize = 1900;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A receiver that asks for more is tried again after this.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);

mcp_proto::keywords! {
    pub enum Format as "alert format" {
        Json = "json",
        Slack = "slack",
        Discord = "discord",
        GoogleChat = "google-chat",
        Ntfy = "ntfy",
    }
}

impl Format {
    /// By the hosts of the public services. One that is self-hosted needs `[alerts] format`.
    pub fn of(Url(url): &Url) -> Self {
        let host = url.host().unwrap_or_default().to_ascii_lowercase();
        match host.as_str() {
            "hooks.slack.com" => Self::Slack,
            "discord.com" | "discordapp.com" if url.path().ends_with("/slack") => Self::Slack,
            "discord.com" | "discordapp.com" | "ptb.discord.com" | "canary.discord.com" => Self::Discord,
            "chat.googleapis.com" => Self::GoogleChat,
            "ntfy.sh" => Self::Ntfy,
            _ => Self::Json,
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Undelivered {
    pub why: String,
    pub retry_after: Option<Duration>,
    /// The receiver refuses this page itself, so it must not hold up the next for long.
    pub is_refused: bool,
}

impl From<anyhow::Error> for Undelivered {
    fn from(error: anyhow::Error) -> Self {
        Self { why: format!("{error:#}"), retry_after: None, is_refused: false }
    }
}

impl Undelivered {
    /// How long to wait after this, the last of `failures` in a row.
    pub fn pause(&self, failures: u32) -> Duration {
        let doubled = Duration::from_secs(2u64.saturating_pow(failures.saturating_sub(1))).min(LONGEST_PAUSE);
        doubled.max(self.retry_after.unwrap_or_default().min(LONGEST_RETRY_AFTER))
    }
}

pub fn state(page: &Page) -> &'static str {
    if page.resolved { "resolved" } else { "firing" }
}

fn sentence(page: &Page) -> String {
    let text = page.alert.as_ref().map_or("", |alert| &alert.text);
    if page.resolved { format!("resolved: {text}") } else { text.to_owned() }
}

/// For a command, or a plain receiver.
pub fn document(page: &Page) -> String {
    let Alert { kind, subject, since, service, node, .. } = page.alert.clone().unwrap_or_default();
    let service = Some(service).filter(|service| !service.is_empty());
    json!({ "state": state(page), "kind": kind, "subject": subject, "text": sentence(page), "since": since, "service": service, "node": node }).to_string()
}

/// An alert's text may hold anything, and must mention nobody.
fn request(webhook: &Webhook, page: &Page) -> Result<Request<Bytes>> {
    let text = printable(&sentence(page)).into_owned();
    let text = &text[..text.floor_char_boundary(LONGEST_TEXT)];
    let post = Request::post(&webhook.url);
    let (post, body) = match webhook.format.parse()? {
        Format::Json => (post, document(page)),
        Format::Slack => {
            let escaped = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
            (post, json!({ "text": escaped, "mrkdwn": false }).to_string())
        }
        // It asks for a user agent of this form.
        Format::Discord => (
            post.header(header::USER_AGENT, format!("DiscordBot (metacircular, {})", mcp_proto::VERSION)),
            json!({ "content": text, "allowed_mentions": { "parse": [] } }).to_string(),
        ),
        // It refuses a field that it does not know, and has no escape for the `<` of a mention.
        Format::GoogleChat => (post, json!({ "text": text.replace('<', "‹") }).to_string()),
        Format::Ntfy => {
            let kind = page.alert.as_ref().map_or("", |alert| &alert.kind);
            let (priority, tag) =
                if page.resolved { ("default", "white_check_mark") } else { ("high", "warning") };
            let post =
                post.header("Title", format!("MCP: {kind}")).header("Priority", priority).header("Tags", tag);
            return Ok(post
                .header(header::CONTENT_TYPE, "text/plain; charset=utf-8")
                .body(text.to_owned().into())?);
        }
    };
    Ok(post.header(header::CONTENT_TYPE, "application/json").body(body.into())?)
}

/// Seconds, which Discord gives with a fraction, or a date.
pub fn retry_after(text: &str, now: Timestamp) -> Option<Duration> {
    match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => DateTimeParser::new().parse_timestamp(text).ok()?.duration_since(now).try_into().ok(),
    }
}

/// One try. Its error has nothing of the URL but the host.
pub async fn post(webhook: &Webhook, page: &Page) -> Result<(), Undelivered> {
    let client = web::client_trusting(tls::roots_in(&webhook.ca_pem)?)?;
    let answer = web::send(&client, request(webhook, page)?).await?;
    let status = answer.status();
    if status.is_success() {
        return Ok(());
    }
    let asked = answer
        .headers()
        .get(header::RETRY_AFTER)
        .and_then(|it| retry_after(it.to_str().ok()?, Timestamp::now()));
    let is_refused =
        [StatusCode::BAD_REQUEST, StatusCode::PAYLOAD_TOO_LARGE, StatusCode::UNPROCESSABLE_ENTITY]
            .contains(&status);
    let hint = if is_refused { "; check [alerts] format" } else { "" };
    Err(Undelivered { why: format!("it answered {status}{hint}"), retry_after: asked, is_refused })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_service_gets_its_own_form_and_nobody_is_mentioned() {
        let alert =
            Alert { kind: "disk".into(), text: "<!here> & <users/all> @everyone".into(), ..Alert::default() };
        let page = Page { alert: Some(alert), resolved: true, queued_at: 0 };
        for (url, wanted) in [
            (
                "https://hooks.slack.com/services/T/B/x",
                r#"{"text":"resolved: &lt;!here&gt; &amp; &lt;users/all&gt; @everyone","mrkdwn":false}"#,
            ),
            (
                "https://discord.com/api/webhooks/1/x",
                r#"{"content":"resolved: <!here> & <users/all> @everyone","allowed_mentions":{"parse":[]}}"#,
            ),
            (
                "https://chat.googleapis.com/v1/spaces/A/messages?key=k",
                r#"{"text":"resolved: ‹!here> & ‹users/all> @everyone"}"#,
            ),
            ("https://user:password@ntfy.sh/topic", "resolved: <!here> & <users/all> @everyone"),
        ] {
            let format = Format::of(&url.parse().unwrap()).to_string();
            let body = request(&Webhook { url: url.into(), format, ca_pem: String::new() }, &page)
                .unwrap()
                .into_body();
            let parsed =
                |text: &[u8]| serde_json::from_slice::<serde_json::Value>(text).map_err(|_| text.to_vec());
            assert_eq!(parsed(&body), parsed(wanted.as_bytes()));
        }
    }

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = "2026-03-01T10:00:00Z".parse().unwrap();
        let waits =
            ["120", "0.5", "Sun, 01 Mar 2026 10:05:00 GMT", "-1", "soon"].map(|text| retry_after(text, now));
        assert_eq!(
            waits.map(|wait| wait.map(|it| it.as_millis())),
            [Some(120_000), Some(500), Some(300_000), None, None]
        );
    }
}
