//! Joining a client's stream to a port of one of this node's components.

use std::net::SocketAddr;

use anyhow::{Context, Result, anyhow};
use mcp_chassis::stream::{Stream, forward_start, stream};
use mcp_proto::{
    assignment::select,
    names::Target,
    publication,
    spec::{ComponentSpec, Protocol, Route, RuntimeKind},
    v1::{ForwardInput, ForwardOutput, forward_input::Input},
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
};
use tonic::{Status, Streaming};

use super::{Node, namespace};
use crate::{machine::ports::BACKEND_IP, runtime::Instance, store::ServiceRecord};

const PIECE: usize = 64 << 10;

trait Connection: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Connection for T {}

/// Where this node reaches the port, if the definition has it in a route or in `ports`.
fn declared(spec: &ComponentSpec, record: &ServiceRecord, port: u16) -> Option<SocketAddr> {
    let routes = || spec.routes.iter().filter(|route| route.mode.protocol() == Protocol::Tcp);
    let backend =
        |route: &Route| u16::try_from(*record.component(&spec.name).ports.get(&route.backend_key())?).ok();
    let route = routes().find(|it| it.container_port == Some(port)).or(routes().find(|it| it.port == port));
    route.and_then(backend).map(|port| (BACKEND_IP, port).into()).or_else(|| {
        let published = spec
            .ports
            .iter()
            .find(|it| it.protocol == Protocol::Tcp && [it.container, it.host].contains(&port))?;
        Some(
            (
                published.address.filter(|ip| !ip.is_unspecified()).unwrap_or(BACKEND_IP.into()),
                published.host,
            )
                .into(),
        )
    })
}

async fn connect_inside(
    node: &Node,
    spec: &ComponentSpec,
    instance: &Instance,
    port: u16,
) -> Result<Box<dyn Connection>> {
    if spec.runtime == RuntimeKind::Process || spec.on_host_network() {
        return Ok(Box::new(TcpStream::connect((BACKEND_IP, port)).await?));
    }
    let pid = node
        .host
        .runtime(instance.runtime)?
        .pid(&instance.id)
        .await?
        .context("this agent can't see into its containers")?;
    Ok(Box::new(namespace::connect(pid, port).await?))
}

async fn connect(node: &Node, target: &Target, port: u16) -> Result<Box<dyn Connection>, Status> {
    let status = node.deployed(&target.service)?.status().clone();
    let spec = status
        .record
        .assignment
        .spec
        .as_ref()
        .ok_or_else(|| Status::not_found(format!("{target} is not deployed")))?;
    let running = Vec::from_iter(select(spec, target)?.into_iter().filter_map(|name| {
        Some((
            spec.component(&name)?,
            status.components.get(&name).filter(|seen| seen.is_running())?.instance.as_ref()?,
        ))
    }));
    let failed = |error: anyhow::Error, fix| {
        Status::failed_precondition(format!("cannot reach port {port} of {target}: {error:#}{fix}"))
    };
    if let Some(address) = running.iter().find_map(|(spec, _)| declared(spec, &status.record, port)) {
        let tcp = TcpStream::connect(address).await.map_err(|error| failed(error.into(), ""))?;
        let _ = tcp.set_nodelay(true);
        return Ok(Box::new(tcp));
    }
    let mut failure = failed(anyhow!("it is not running"), "");
    for (spec, instance) in running {
        match connect_inside(node, spec, instance, port).await {
            Ok(connection) => return Ok(connection),
            Err(error) => failure = failed(error, "; check the port, or name it in a route or in `ports`"),
        }
    }
    Err(failure)
}

pub async fn join(node: &Node, mut inputs: Streaming<ForwardInput>) -> Result<Stream<ForwardOutput>, Status> {
    let start = forward_start(&mut inputs).await?;
    let target = Target::from_wire(&start.service, &start.component)?;
    let (mut from, mut to) = tokio::io::split(connect(node, &target, publication::port(start.port)?).await?);
    Ok(stream(async move |feed| {
        let sending = async {
            // One that has stopped reading may still have more to say.
            while let Some(ForwardInput { input: Some(Input::Data(data)) }) = inputs.message().await? {
                let _ = to.write_all(&data).await;
            }
            let _ = to.shutdown().await;
            std::future::pending().await
        };
        let receiving = async {
            loop {
                let mut data = Vec::with_capacity(PIECE);
                if from.read_buf(&mut data).await? == 0 {
                    return Ok(());
                }
                feed.send(ForwardOutput { data }).await?;
            }
        };
        tokio::select! {
            outcome = sending => outcome,
            outcome = receiving => outcome,
        }
    }))
}
