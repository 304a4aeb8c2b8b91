//! Prometheus's text format, and the plain HTTP listener that serves it. A page is made for each scrape,
//! so a daemon that nobody scrapes does no work for it.

use std::{
    convert::Infallible,
    fmt::{Display, Write},
    future::pending,
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderValue, Method, Request, Response, StatusCode, header::CONTENT_TYPE};
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use mcp_proto::{dial::ListenAddress, v1::CertificateInfo};
use tokio::{
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};
use tracing::{info, warn};

use crate::{
    config::{MetricsSection, ServerSection},
    sockets,
    validity::Validity,
};

const MOST_CLIENTS: usize = 16;
/// For a whole connection. It is Prometheus's own default for a scrape.
const PATIENCE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);
const TEXT_FORMAT: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Names and values. One whose value is empty is left out, which means the same to Prometheus.
pub type Labels<'a> = [(&'static str, &'a str)];

pub struct Page {
    prefix: &'static str,
    text: String,
}

/// The samples of one metric, which must stand together.
pub struct Family<'a> {
    name: String,
    text: &'a mut String,
}

impl Page {
    /// Every name on it starts with `prefix`.
    pub fn new(prefix: &'static str) -> Self {
        let mut page = Self { prefix, text: String::new() };
        page.gauge("build_info", "The daemon's release.").add(&[("version", mcp_proto::VERSION)], 1);
        page
    }

    fn family(&mut self, kind: &str, name: &str, help: &str) -> Family<'_> {
        let name = format!("{}_{name}", self.prefix);
        let _ = writeln!(self.text, "# HELP {name} {help}\n# TYPE {name} {kind}");
        Family { name, text: &mut self.text }
    }

    pub fn gauge(&mut self, name: &str, help: &str) -> Family<'_> {
        self.family("gauge", name, help)
    }

    pub fn counter(&mut self, name: &str, help: &str) -> Family<'_> {
        self.family("counter", name, help)
    }

    pub fn histogram(&mut self, name: &str, help: &str) -> Family<'_> {
        self.family("histogram", name, help)
    }

    pub fn add_own_expiry(&mut self, server: &ServerSection) {
        let mut expiry =
            self.gauge("tls_expiry_timestamp_seconds", "When the daemon's own certificate expires.");
        if let Ok(validity) = Validity::read(&server.tls_cert) {
            expiry.add(&[], validity.until.as_second());
        }
    }
}

impl Family<'_> {
    pub fn add(&mut self, labels: &Labels, value: impl Display) {
        self.add_part("", labels, value);
    }

    /// A histogram's `_bucket`, `_sum` or `_count`.
    pub fn add_part(&mut self, suffix: &str, labels: &Labels, value: impl Display) {
        let _ = write!(self.text, "{}{suffix}", self.name);
        let mut separator = '{';
        for (name, text) in labels.iter().filter(|(_, text)| !text.is_empty()) {
            let escaped = text.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
            let _ = write!(self.text, "{separator}{name}=\"{escaped}\"");
            separator = ',';
        }
        let _ = writeln!(self.text, "{} {value}", if separator == ',' { "}" } else { "" });
    }
}

/// In Unix seconds.
pub fn expiry(certificate: &CertificateInfo) -> Option<i64> {
    certificate.not_after.parse().ok().map(Timestamp::as_second)
}

/// Serves what `scrape` makes at `/metrics`, if the section names an address.
pub async fn serve<F>(section: &MetricsSection, scrape: impl Fn() -> F) -> Infallible
where
    F: Future<Output = anyhow::Result<Page>>,
{
    if let Some(address) = section.listen {
        let listener = listen(address).await;
        let clients = stream::repeat(()).then(|()| accept(&listener));
        Box::pin(clients.for_each_concurrent(MOST_CLIENTS, |tcp| attend(tcp, &scrape))).await;
    }
    pending().await
}

/// An overlay's address may appear some time after a boot, and no daemon should fail for want of metrics.
async fn listen(address: ListenAddress) -> TcpListener {
    let mut has_complained = false;
    loop {
        match sockets::listen_tcp(address) {
            Ok(listener) => {
                info!(%address, "serving metrics");
                return listener;
            }
            Err(error) if !std::mem::replace(&mut has_complained, true) => {
                warn!(%address, %error, "cannot listen at [metrics] listen; will keep trying");
            }
            Err(_) => {}
        }
        sleep(RETRY).await;
    }
}

async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((tcp, _)) => return tcp,
            Err(_) => sleep(RETRY).await,
        }
    }
}

async fn attend<F: Future<Output = anyhow::Result<Page>>>(tcp: TcpStream, scrape: &impl Fn() -> F) {
    let service = service_fn(|request: Request<Incoming>| async move {
        let (status, text) = match (request.method(), request.uri().path()) {
            (&Method::GET | &Method::HEAD, "/metrics") => match scrape().await {
                Ok(page) => (StatusCode::OK, page.text),
                Err(error) => {
                    warn!(error = format!("{error:#}"), "cannot gather metrics");
                    (StatusCode::INTERNAL_SERVER_ERROR, "the daemon's log has the cause\n".into())
                }
            },
            _ => (StatusCode::NOT_FOUND, "only GET /metrics is served here\n".into()),
        };
        let mut response = Response::new(Full::new(Bytes::from(text)));
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(TEXT_FORMAT));
        Ok::<_, Infallible>(response)
    });
    let connection = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(tcp), service);
    // A scraper tells of its own failures.
    let _ = timeout(PATIENCE, connection).await;
}

#[cfg(test)]
#[test]
fn a_label_cannot_end_its_sample_and_an_empty_one_is_left_out() {
    let mut page = Page::new("mcp");
    let mut family = page.gauge("x", "An x.");
    family.add(&[("a", ""), ("b", "\\\"} 1\nforged"), ("c", "é")], 2);
    family.add(&[("a", "")], 0.5);
    let samples = Vec::from_iter(page.text.lines().skip_while(|line| *line != "# TYPE mcp_x gauge").skip(1));
    assert_eq!(samples, [r#"mcp_x{b="\\\"} 1\nforged",c="é"} 2"#, "mcp_x 0.5"]);
}
