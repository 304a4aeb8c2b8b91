//! Calling other people's HTTP servers.

use std::{fmt, path::Path, str::FromStr, time::Duration};

use anyhow::{Context, Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::{HeaderValue, Request, Response, Uri, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Body;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use mcp_proto::{BadValue, text, tls};
use percent_encoding::percent_decode_str;
use rustls::RootCertStore;

const PATIENCE: Duration = Duration::from_secs(30);
const LARGEST_REPLY: usize = 1 << 20;

pub type WebClient<B = Full<Bytes>> = Client<HttpsConnector<HttpConnector>, B>;

/// An `http://` or `https://` address. Its path may be a secret, so errors name only its host.
#[derive(Debug, Clone)]
pub struct Url(pub Uri);

impl Url {
    pub fn is_https(&self) -> bool {
        self.0.scheme_str() == Some("https")
    }
}

impl FromStr for Url {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let is_web = |uri: &Uri| matches!(uri.scheme_str(), Some("http" | "https")) && uri.host().is_some();
        let uri = text.trim().parse().ok().filter(is_web);
        uri.map(Self).ok_or_else(|| BadValue("this is not a URL; write it like \"https://host/path\"".into()))
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

mcp_proto::serde_as_text!(Url);

/// It trusts the certificates in `ca_cert`, or else the system's.
pub fn client<B: Body<Data: Send> + Send>(ca_cert: Option<&Path>) -> Result<WebClient<B>> {
    client_trusting(tls::roots(ca_cert)?)
}

pub fn client_trusting<B: Body<Data: Send> + Send>(roots: RootCertStore) -> Result<WebClient<B>> {
    let tls = tls::web_client(roots)?;
    let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1().build();
    // Calls are rare, and an idle connection that the server has closed would fail the next.
    Ok(Client::builder(TokioExecutor::new()).pool_max_idle_per_host(0).build(connector))
}

/// Adds a user agent, and the `user:password@` of the URL as basic authentication, unless the request has its own.
fn introduce(request: &mut Request<Bytes>) -> Result<()> {
    let credentials = request.uri().authority().and_then(|authority| authority.as_str().rsplit_once('@'));
    if let Some((credentials, _)) = credentials {
        let mut pair = Vec::from_iter(percent_decode_str(credentials));
        pair.extend((!credentials.contains(':')).then_some(b':'));
        let mut basic = HeaderValue::try_from(format!("Basic {}", BASE64_STANDARD.encode(pair)))?;
        basic.set_sensitive(true);
        request.headers_mut().entry(header::AUTHORIZATION).or_insert(basic);
    }
    let agent = HeaderValue::try_from(format!("mcp/{}", mcp_proto::VERSION))?;
    request.headers_mut().entry(header::USER_AGENT).or_insert(agent);
    Ok(())
}

pub async fn send(client: &WebClient, mut request: Request<Bytes>) -> Result<Response<Bytes>> {
    introduce(&mut request)?;
    let host = request.uri().host().unwrap_or_default().to_owned();
    let exchange = async {
        let response =
            client.request(request.map(Full::new)).await.map_err(|error| anyhow!(text::chain(&error)))?;
        let (head, body) = response.into_parts();
        let body = Limited::new(body, LARGEST_REPLY).collect().await.map_err(|error| anyhow!(error))?;
        anyhow::Ok(Response::from_parts(head, body.to_bytes()))
    };
    let answered = tokio::time::timeout(PATIENCE, exchange)
        .await
        .unwrap_or_else(|_| Err(anyhow!("no answer within 30 s")));
    answered.with_context(|| format!("cannot call {host}"))
}
