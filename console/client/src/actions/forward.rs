//! A service's port on this machine's loopback, through the master.

use std::{
    convert::Infallible,
    net::{Ipv4Addr, SocketAddr},
    str::FromStr,
    time::Duration,
};

use mcp_proto::{
    names::{Target, or_empty},
    v1::{ForwardInput, ForwardOutput, ForwardStart, forward_input::Input},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::mpsc,
    task::JoinSet,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use crate::{Client, Error, Result};

const PIECE: usize = 64 << 10;
/// After a failed accept, which mostly means that no file descriptor is free.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// `[LOCAL:]PORT`. A local port of zero is any that is free.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Ports {
    pub local: u16,
    pub remote: u16,
}

impl FromStr for Ports {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let (local, remote) = text.trim().split_once(':').unwrap_or((text.trim(), text.trim()));
        let local = if local.is_empty() { Some(0) } else { local.parse().ok() };
        let ports = local
            .zip(remote.parse().ok().filter(|port| *port != 0))
            .map(|(local, remote)| Self { local, remote });
        ports.ok_or_else(|| {
            format!("{text:?} is not a port; write it like 5432, or 15432:5432 for another local one")
        })
    }
}

pub struct Forward {
    pub address: SocketAddr,
    listener: TcpListener,
    client: Client,
    start: ForwardStart,
}

impl Client {
    /// It tries one connection first, so that it listens only for a port that answers.
    pub async fn forward(&self, target: &Target, Ports { local, remote }: Ports) -> Result<Forward> {
        let cannot = |error| {
            Error::Local(format!(
                "cannot listen on port {local} here: {error}; write LOCAL:{remote} with another"
            ))
        };
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, local)).await.map_err(cannot)?;
        let (service, component) = (target.service.to_string(), or_empty(target.component.as_ref()));
        let start = ForwardStart { service, component, port: remote.into() };
        connect(self, start.clone()).await?;
        Ok(Forward { address: listener.local_addr().map_err(cannot)?, listener, client: self.clone(), start })
    }
}

async fn connect(
    client: &Client,
    start: ForwardStart,
) -> Result<(mpsc::Sender<ForwardInput>, Streaming<ForwardOutput>)> {
    let (sender, inputs) = mpsc::channel(4);
    let _ = sender.send(ForwardInput { input: Some(Input::Start(start)) }).await;
    Ok((
        sender,
        client.call(async move |mut master| master.forward(ReceiverStream::new(inputs)).await).await?,
    ))
}

async fn carry(client: Client, start: ForwardStart, mut tcp: TcpStream) -> Result<()> {
    let (sender, mut outputs) = connect(&client, start).await?;
    let (_, (mut from, mut to)) = (tcp.set_nodelay(true), tcp.split());
    let sending = async move {
        let mut data = Vec::with_capacity(PIECE);
        while let Ok(1..) = from.read_buf(&mut data).await {
            let data = std::mem::replace(&mut data, Vec::with_capacity(PIECE));
            let _ = sender.send(ForwardInput { input: Some(Input::Data(data)) }).await;
        }
        drop(sender);
        std::future::pending::<Infallible>().await
    };
    let receiving = async {
        while let Some(output) = outputs.message().await.map_err(|status| client.failed(status))?
            && to.write_all(&output.data).await.is_ok()
        {}
        Ok(())
    };
    let outcome = tokio::select! {
        never = sending => match never {},
        outcome = receiving => outcome,
    };
    // A reset, so that a transfer that was cut does not pass for a whole one.
    outcome.inspect_err(|_| drop(tcp.set_zero_linger()))
}

impl Forward {
    /// Each connection finds the service anew, so this outlasts deploys and moves. Dropping it ends them all.
    pub async fn serve(self, on_failure: impl Fn(Error)) -> Infallible {
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                accepted = self.listener.accept() => match accepted {
                    Ok((tcp, _)) => drop(connections.spawn(carry(self.client.clone(), self.start.clone(), tcp))),
                    Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
                },
                Some(ended) = connections.join_next() => if let Ok(Err(error)) = ended {
                    on_failure(error);
                },
            }
        }
    }
}
