//! Asking a running service to make its data fit for a snapshot.

use std::{io, net::SocketAddr};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::TryStreamExt;
use http::uri::PathAndQuery;
use hyper_util::rt::TokioIo;
use mcp_proto::{
    dial,
    names::{ComponentName, ServiceName},
    spec::{ComponentSpec, Protocol, RouteMode, SnapshotMethod},
    v1::{ComponentState, ExecStart, exec_output::Output},
};
use tokio::{io::AsyncWriteExt, net::TcpStream};
use tokio_util::either::Either;
use tonic::transport::Endpoint;

use crate::{
    machine::ports::BACKEND_IP,
    node::{Node, exec},
    runtime::Session,
    service::{ServiceStatus, health::tls, redaction::without_secrets},
};

/// How much of a failed command's output is shown.
const LAST_WORDS: usize = 500;

/// Runs `$0` so that the failure of any command in a pipeline is the hook's. Debian's `sh` can't.
const WITH_PIPEFAIL: &str = r#"for shell in sh bash; do
  if "$shell" -c 'set -o pipefail' 2>/dev/null; then exec "$shell" -o pipefail -ec "$0"; fi
done
echo 'no shell here can tell that a pipeline has failed; write the hook with no |, as in: dump > file && gzip -f file' >&2
exit 1"#;

/// A hook's failure. What it said may hold the definition's values, so that is apart from the message.
#[derive(Debug, thiserror::Error)]
#[error("{what}")]
pub struct HookFailure {
    what: String,
    pub said: String,
}

#[derive(Debug, PartialEq)]
pub enum Hook {
    Command(Vec<String>),
    /// `package.Service/Method`.
    Call(String),
}

impl Hook {
    pub fn of(service: &ServiceName, method: SnapshotMethod, grpc_method: &str) -> Option<Self> {
        let is_plain = |it: char| it.is_alphanumeric() || " _-./:,@+".contains(it);
        Some(match method {
            SnapshotMethod::Full | SnapshotMethod::Live | SnapshotMethod::Stop => return None,
            SnapshotMethod::Cli => Self::Command(vec![service.to_string(), "snapshot".into()]),
            // An image need have no shell unless the command does.
            SnapshotMethod::Exec(line) if line.chars().all(is_plain) => {
                Self::Command(line.split_whitespace().map(Into::into).collect())
            }
            SnapshotMethod::Exec(line) if line.replace("||", "").contains('|') => {
                Self::Command(["sh", "-c", WITH_PIPEFAIL, &line].map(Into::into).into())
            }
            SnapshotMethod::Exec(line) => Self::Command(vec!["sh".into(), "-ec".into(), line]),
            SnapshotMethod::Grpc if grpc_method.is_empty() => {
                Self::Call(format!("{}.v1.Admin/Snapshot", service.as_str().replace('-', "_")))
            }
            SnapshotMethod::Grpc => Self::Call(grpc_method.into()),
        })
    }

    /// In `component`, or else the first. Returns what was done.
    pub async fn run(self, node: &Node, service: &ServiceName, component: &str) -> Result<String> {
        let Ok(seen) = node.deployed(service).map(|it| it.status().clone()) else {
            return Ok(format!("skipped, since {service} is not deployed"));
        };
        let named = ComponentName::optional(component)?;
        let mut components = seen.record.assignment.spec.iter().flat_map(|spec| &spec.components);
        let spec = components.find(|spec| named.as_ref().is_none_or(|name| *name == spec.name));
        let spec = spec.with_context(|| format!("{service} has no component {component} here"))?;
        let target = format!("{service}/{}", spec.name);
        match seen.components.get(&spec.name) {
            Some(it) if it.is_running() => {}
            Some(it) if it.info.state() == ComponentState::Unknown => {
                bail!("cannot tell whether {target} is running: {}", it.info.detail)
            }
            _ => return Ok(format!("skipped, since {target} is not running")),
        }
        let done = match self {
            Self::Command(cmd) => {
                let (service, component) = (service.to_string(), spec.name.to_string());
                let session = exec::start(node, ExecStart { service, component, cmd, ..Default::default() });
                async { see_out(session.await.map_err(|status| anyhow!(dial::describe(&status)))?).await }
                    .await
            }
            Self::Call(method) => call(&seen, spec, &method).await,
        };
        let apart = |error: anyhow::Error| {
            let HookFailure { what, said } = error.downcast().unwrap_or_else(|error| HookFailure {
                what: "it could not be run".into(),
                said: format!("{error:#}"),
            });
            let what = format!("the snapshot hook failed in {target}: {what}");
            HookFailure { what, said: without_secrets(said, &seen.record) }
        };
        done.map_err(apart)?;
        Ok(format!("ran in {target}"))
    }
}

async fn see_out(mut session: Session) -> Result<()> {
    let _ = session.input.shutdown().await;
    drop(session.input);
    // Its standard output may be the data itself.
    let mut complaints = Vec::new();
    while let Some(output) = session.output.try_next().await? {
        match output {
            Output::Stdout(_) => {}
            Output::Stderr(bytes) => {
                complaints.extend(bytes);
                complaints.drain(..complaints.len().saturating_sub(LAST_WORDS));
            }
            Output::ExitCode(0) => return Ok(()),
            Output::ExitCode(code) => {
                bail!(HookFailure {
                    what: format!("it exited with {code}"),
                    said: String::from_utf8_lossy(&complaints).trim().into()
                })
            }
        }
    }
    bail!("it ended with no status")
}

#[derive(Clone, PartialEq, prost::Message)]
struct SnapshotReply {
    #[prost(bool, tag = "1")]
    success: bool,
    #[prost(string, tag = "2")]
    error: String,
}

/// That of its first route, else its first published port; and whether it speaks TLS there.
fn address_of(seen: &ServiceStatus, spec: &ComponentSpec) -> Option<(SocketAddr, bool)> {
    let Some(route) = spec.first_tcp_route() else {
        let port = spec.ports.iter().find(|port| port.protocol == Protocol::Tcp)?;
        let ip = port.address.filter(|ip| !ip.is_unspecified()).unwrap_or(BACKEND_IP.into());
        return Some(((ip, port.host).into(), false));
    };
    let port = *seen.record.components.get(&spec.name)?.ports.get(&route.backend_key())?;
    Some(((BACKEND_IP, port.try_into().ok()?).into(), route.mode == RouteMode::L4 || route.backend_tls))
}

async fn call(seen: &ServiceStatus, spec: &ComponentSpec, method: &str) -> Result<()> {
    let (address, has_tls) = address_of(seen, spec).context("it has no route or port to be called at")?;
    let tls = tls::connector(&["h2"])?;
    let connector = tower::service_fn(move |_| {
        let tls = tls.clone();
        async move {
            let tcp = TcpStream::connect(address).await?;
            io::Result::Ok(TokioIo::new(match has_tls {
                true => Either::Left(tls.connect(address.ip().into(), tcp).await?),
                false => Either::Right(tcp),
            }))
        }
    });
    let channel = Endpoint::from_shared(format!("http://{address}"))?.connect_with_connector_lazy(connector);
    let mut client = tonic::client::Grpc::new(channel);
    client.ready().await?;
    let (path, codec) = (PathAndQuery::try_from(format!("/{method}"))?, tonic_prost::ProstCodec::default());
    let reply: SnapshotReply = match client.unary(tonic::Request::new(()), path, codec).await {
        Ok(reply) => reply.into_inner(),
        Err(status) if status.code() == tonic::Code::Unimplemented => {
            bail!("it has no method {method}; set [snapshot] grpc_method")
        }
        Err(status) => bail!(dial::describe(&status)),
    };
    ensure!(reply.success, HookFailure { what: "it answered with a failure".into(), said: reply.error });
    Ok(())
}
