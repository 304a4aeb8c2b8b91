//! HTTP to the Engine API on a unix socket.
//!
//! A typed client such as bollard fails a whole call on a value that it doesn't know, and podman has
//! several (the state `stopped`, the health `reset`). So replies are decoded into small types of our
//! own that tolerate anything.

use std::{
    env, io,
    path::{Path, PathBuf},
    sync::OnceLock,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt};
use http::{Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    body::{Frame, Incoming},
    upgrade::Upgraded,
};
use hyper_util::rt::TokioIo;
use serde::{Deserialize, de::DeserializeOwned};
use tokio::{io::AsyncRead, net::UnixStream, sync::watch, time::timeout};
use tokio_util::{
    codec::{FramedRead, LinesCodec},
    io::StreamReader,
};

/// A busy engine can be this slow and still be working.
const PATIENCE: Duration = Duration::from_secs(60);
/// A ping waits for no lock in the engine.
const PING_PATIENCE: Duration = Duration::from_secs(10);
const SILENT: &str = "the container engine does not answer";
const LARGEST_REPLY: usize = 16 << 20;

type Body = UnsyncBoxBody<Bytes, io::Error>;

fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(io::Error::other).boxed_unsync()
}

fn out_of_reach(socket: &Path) -> String {
    format!("cannot reach the container engine at {}", socket.display())
}

pub struct Api {
    socket: OnceLock<PathBuf>,
    /// It left the last ping unanswered.
    is_hung: watch::Sender<bool>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Product {
    Podman { version: (u32, u32) },
    Docker,
}

/// The engine answered, and said no.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    status: StatusCode,
    message: String,
}

/// `None` if the engine has no such thing.
pub fn found<T>(outcome: Result<T>) -> Result<Option<T>> {
    // While podman removes a container it answers 500, not 404.
    let is_missing = |refusal: &Refusal| {
        refusal.status == StatusCode::NOT_FOUND
            || ["no such container", "already been removed"].iter().any(|text| refusal.message.contains(text))
    };
    match outcome {
        Err(error) if error.downcast_ref().is_some_and(is_missing) => Ok(None),
        other => other.map(Some),
    }
}

/// Where an engine usually listens, in order of preference.
pub fn usual_sockets() -> Vec<PathBuf> {
    let named = ["CONTAINER_HOST", "DOCKER_HOST"]
        .into_iter()
        .find_map(|variable| Some(env::var(variable).ok()?.strip_prefix("unix://")?.into()));
    if let Some(socket) = named {
        return vec![socket];
    }
    // The variable is not set after su or sudo.
    let own = || PathBuf::from(format!("/run/user/{}", rustix::process::getuid().as_raw()));
    let rootless =
        [env::var_os("XDG_RUNTIME_DIR").map_or_else(own, PathBuf::from).join("podman/podman.sock")];
    rootless.into_iter().chain(["/run/podman/podman.sock", "/var/run/docker.sock"].map(Into::into)).collect()
}

pub struct Call<'a> {
    api: &'a Api,
    method: Method,
    uri: String,
    body: Option<(&'static str, Body)>,
    /// For a registry, encoded.
    credentials: Option<String>,
    patience: Duration,
}

impl Api {
    pub fn new(socket: Option<PathBuf>) -> Self {
        Self { socket: socket.map_or_else(OnceLock::new, OnceLock::from), is_hung: watch::Sender::new(false) }
    }

    /// Once found it never changes, so that a second engine is never taken for an emptied first.
    fn socket(&self) -> Result<&Path> {
        if let Some(socket) = self.socket.get() {
            return Ok(socket);
        }
        let socket = usual_sockets().into_iter().find(|socket| socket.exists()).context(
            "no container engine was found; enable podman.socket or Docker, or set [agent] engine_socket",
        )?;
        Ok(self.socket.get_or_init(|| socket))
    }

    async fn connect(&self) -> Result<UnixStream> {
        let socket = self.socket()?;
        mcp_chassis::sockets::connect_unix(socket).await.with_context(|| out_of_reach(socket))
    }

    pub async fn ping(&self) -> Result<Product> {
        let answer = timeout(PING_PATIENCE, self.call(Method::GET, "/_ping", &[]).ask(&[])).await;
        self.is_hung.send_replace(answer.is_err());
        let response = answer.context(SILENT)??;
        let Some(version) = response.headers().get("libpod-api-version") else { return Ok(Product::Docker) };
        let mut numbers = version.to_str()?.split('.').map(|number| number.parse().unwrap_or(0));
        Ok(Product::Podman { version: (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) })
    }

    pub async fn is_rootless(&self) -> Result<bool> {
        Ok(self.connect().await?.peer_cred()?.uid() != 0)
    }

    /// Paths carry no API version: podman and Docker have none in common that will last.
    pub fn call(&self, method: Method, path: &str, query: &[(&str, &str)]) -> Call<'_> {
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
        let uri = format!("{path}?{query}");
        Call { api: self, method, uri, body: None, credentials: None, patience: PATIENCE }
    }
}

impl Call<'_> {
    pub fn with_json(self, body: &serde_json::Value) -> Self {
        Self { body: Some(("application/json", whole(body.to_string()))), ..self }
    }

    pub fn with_tar(self, archive: Vec<u8>) -> Self {
        Self { body: Some(("application/x-tar", whole(archive))), ..self }
    }

    pub fn with_tar_stream(self, archive: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Self {
        let body = StreamBody::new(archive.map_ok(Frame::data)).boxed_unsync();
        Self { body: Some(("application/x-tar", body)), ..self }
    }

    pub fn with_credentials(self, credentials: Option<String>) -> Self {
        Self { credentials, ..self }
    }

    pub fn allowing(self, longer: Duration) -> Self {
        Self { patience: self.patience + longer, ..self }
    }

    async fn send(self) -> Result<Incoming> {
        self.exchange(&[]).await.map(Response::into_body)
    }

    /// Takes over the connection, for a command's input and output.
    pub async fn hijack(self) -> Result<TokioIo<Upgraded>> {
        let response = self.exchange(&[(header::CONNECTION, "Upgrade"), (header::UPGRADE, "tcp")]).await?;
        Ok(TokioIo::new(hyper::upgrade::on(response).await?))
    }

    /// A question is given up as soon as the engine is known to hang. An order is not, since it may yet be obeyed.
    async fn exchange(self, headers: &[(header::HeaderName, &str)]) -> Result<Response<Incoming>> {
        let (mut is_hung, is_question) = (self.api.is_hung.subscribe(), self.method == Method::GET);
        tokio::select! {
            biased;
            () = async { drop(is_hung.wait_for(|is_hung| *is_hung).await) }, if is_question => bail!(SILENT),
            answer = self.ask(headers) => answer,
        }
    }

    async fn ask(self, headers: &[(header::HeaderName, &str)]) -> Result<Response<Incoming>> {
        let (stream, socket) = (self.api.connect().await?, self.api.socket()?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection.with_upgrades());

        let request = Request::builder().method(self.method).uri(self.uri).header(header::HOST, "engine");
        let request = headers.iter().fold(request, |request, (name, value)| request.header(name, *value));
        let request =
            self.credentials.iter().fold(request, |request, it| request.header("x-registry-auth", it));
        let request = match self.body {
            Some((kind, body)) => request.header(header::CONTENT_TYPE, kind).body(body),
            None => request.body(whole(Bytes::new())),
        };
        let answer = timeout(self.patience, sender.send_request(request?)).await;
        let response = answer.context(SILENT)?.with_context(|| out_of_reach(socket))?;
        let status = response.status();
        if status.is_success() || matches!(status, StatusCode::NOT_MODIFIED | StatusCode::SWITCHING_PROTOCOLS)
        {
            return Ok(response);
        }

        #[derive(Deserialize)]
        struct Explanation {
            message: String,
        }
        let body = collect(response.into_body()).await?;
        let message = serde_json::from_slice(&body)
            .map_or_else(|_| String::from_utf8_lossy(&body).into_owned(), |said: Explanation| said.message);
        bail!(Refusal { status, message: message.trim().to_owned() })
    }

    pub async fn done(self) -> Result<()> {
        collect(self.send().await?).await.map(drop)
    }

    pub async fn json<T: DeserializeOwned>(self) -> Result<T> {
        let body = collect(self.send().await?).await?;
        serde_json::from_slice(&body).context("cannot understand the container engine's reply")
    }

    pub async fn reader(self) -> Result<impl AsyncRead + Send + Unpin + use<>> {
        Ok(StreamReader::new(self.send().await?.into_data_stream().map_err(io::Error::other)))
    }

    /// For a GET whose reply has no end, and may be a flood.
    pub async fn reader_in_gulps(self) -> Result<impl AsyncRead + Send + Unpin + use<>> {
        let opened =
            timeout(self.patience, super::batched_reads::get(self.api.connect().await?, &self.uri)).await;
        opened.context(SILENT)?
    }

    /// A reply of one JSON value a line. Lines of another shape are passed over.
    pub async fn json_lines<T: DeserializeOwned>(
        self,
    ) -> Result<impl Stream<Item = Result<T>> + Unpin + use<T>> {
        let lines = FramedRead::new(self.reader().await?, LinesCodec::new_with_max_length(LARGEST_REPLY));
        Ok(lines.filter_map(|line| {
            std::future::ready(match line {
                Ok(line) => serde_json::from_str(&line).ok().map(Ok),
                Err(error) => Some(Err(anyhow!("the container engine hung up: {error}"))),
            })
        }))
    }
}

async fn collect(body: Incoming) -> Result<Bytes> {
    let whole = timeout(PATIENCE, Limited::new(body, LARGEST_REPLY).collect()).await;
    let whole = whole.context("the container engine stopped answering")?;
    Ok(whole.map_err(|error| anyhow!("the container engine hung up: {error}"))?.to_bytes())
}
