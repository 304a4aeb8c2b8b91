//! What goes wrong with traffic: its causes by name, their counts, and a log that a flood can't fill.

use std::{
    collections::BTreeMap,
    fmt::Display,
    net::IpAddr,
    str::FromStr,
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicI64, AtomicU64},
    },
    time::{Duration, Instant},
};

use mcp_chassis::database::lock;
use mcp_proto::text;
use tracing::warn;

use crate::responses::Responses;

/// One line for each cause on each route or listener in this time.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// In characters. A detail may quote a client.
const LONGEST_DETAIL: usize = 400;

mcp_proto::keywords! {
    /// From `ConnectionLimit` on, the words are RFC 9209's.
    pub enum Cause as "cause" {
        HandshakeFailed = "handshake_failed",
        HandshakeTimeout = "handshake_timeout",
        UnknownName = "unknown_name",
        UnknownPath = "unknown_path",
        Misdirected = "misdirected_request",
        ServerError = "server_error",
        DownloadStalled = "download_stalled",
        ConnectionLimit = "connection_limit_reached",
        Misconfigured = "proxy_configuration_error",
        Internal = "proxy_internal_error",
        BadRequest = "http_request_error",
        Denied = "http_request_denied",
        NoBackend = "destination_unavailable",
        Unresolved = "dns_error",
        Unroutable = "destination_ip_unroutable",
        Refused = "connection_refused",
        ConnectTimeout = "connection_timeout",
        Terminated = "connection_terminated",
        BackendCertificate = "tls_certificate_error",
        BackendAlert = "tls_alert_received",
        BackendTls = "tls_protocol_error",
        BackendHttp = "http_protocol_error",
        ResponseTimeout = "http_response_timeout",
        ResponseIncomplete = "http_response_incomplete",
    }
}

impl Cause {
    pub fn because(self, detail: impl Display) -> Failure {
        Failure { cause: self, detail: detail.to_string() }
    }
}

#[derive(Debug)]
pub struct Failure {
    pub cause: Cause,
    /// For the operator, never the client.
    pub detail: String,
}

impl Failure {
    pub fn at(self, place: impl Display) -> Self {
        self.cause.because(format_args!("{place}: {}", self.detail))
    }
}

/// The counts of one route or listener. Each table hands it on to the next.
#[derive(Default)]
pub struct Tally {
    /// What is counted, for the log.
    subject: String,
    pub served: AtomicU64,
    pub open: AtomicI64,
    /// Made only if metrics are served.
    pub responses: OnceLock<Box<Responses>>,
    failures: Mutex<Failures>,
}

#[derive(Default)]
struct Failures {
    by_cause: BTreeMap<Cause, Count>,
    last: String,
}

#[derive(Default)]
struct Count {
    total: u64,
    logged_at: Option<Instant>,
}

impl Tally {
    pub fn new(subject: impl Display) -> Self {
        Self { subject: text::printable(&subject.to_string()).into_owned(), ..Self::default() }
    }

    pub fn record(&self, failure: &Failure, client: Option<IpAddr>) {
        let detail: String = text::printable(&failure.detail).chars().take(LONGEST_DETAIL).collect();
        let mut failures = lock(&self.failures);
        failures.last = format!("{}: {detail}", failure.cause);
        let count = failures.by_cause.entry(failure.cause).or_default();
        count.total += 1;
        if count.logged_at.is_some_and(|at| at.elapsed() < LOG_INTERVAL) {
            return;
        }
        count.logged_at = Some(Instant::now());
        let total = count.total;
        drop(failures);
        let client = client.map(tracing::field::display);
        warn!(on = self.subject, cause = %failure.cause, detail, client, total, "traffic failed");
    }

    pub fn failures(&self) -> BTreeMap<String, u64> {
        lock(&self.failures).by_cause.iter().map(|(cause, count)| (cause.to_string(), count.total)).collect()
    }

    pub fn last_failure(&self) -> String {
        lock(&self.failures).last.clone()
    }
}

/// A trouble that is found again at every check, and worth logging only when it is new.
#[derive(Debug, Default)]
pub struct Complaint(Option<String>);

impl Complaint {
    /// Gives `found` back if it differs from what the last check found.
    pub fn renew(&mut self, found: Option<String>) -> Option<&str> {
        let is_new = self.0 != found;
        self.0 = found;
        self.current().filter(|_| is_new)
    }

    pub fn current(&self) -> Option<&str> {
        self.0.as_deref()
    }
}

/// `None`, and a line in the log, for an item of the table that makes no sense.
pub fn valid<T: FromStr<Err: Into<anyhow::Error>>>(text: &impl AsRef<str>) -> Option<T> {
    text.as_ref().parse().map_err(|bad: T::Err| rejected(text.as_ref(), &bad.into())).ok()
}

/// Logs that a part of the table is not served, and gives the reason as the status shows it.
pub fn rejected(part: &str, error: &anyhow::Error) -> String {
    let error = format!("{error:#}");
    warn!(part, error, "a part of the table is not served");
    error
}
