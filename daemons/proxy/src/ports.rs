//! The open sockets, kept in step with the table. A socket knows only its purpose: each connection looks
//! up the rest in the table of the moment, and outlives the socket that accepted it.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::IpAddr,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use mcp_chassis::sockets::{listen_tcp, listen_udp};
use mcp_proto::dial::ListenAddress;
use socket2::Type;
use tokio::{
    net::{TcpListener, TcpStream, UdpSocket},
    sync::oneshot,
    task::JoinHandle,
};
use tracing::{info, warn};

use crate::{
    client::Shared,
    connection, datagrams, dns,
    failure::{Cause, Complaint},
    table::{Purpose, Socket},
};

/// After a failed accept, which mostly means that no file descriptor is free.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The most connections that can be waiting on a socket.
const BACKLOG: usize = 1024;

pub struct Ports {
    shared: Arc<Shared>,
    open: BTreeMap<Socket, Open>,
    failed: BTreeMap<Socket, Complaint>,
    /// From the proxy before this one. They are used in place of binding.
    pub inherited: Vec<socket2::Socket>,
}

struct Open {
    /// Dropping it ends the task.
    keep: oneshot::Sender<()>,
    task: JoinHandle<()>,
    /// For the next proxy.
    copy: OwnedFd,
}

fn every_interface((purpose, address): Socket) -> Socket {
    (purpose, ListenAddress { ip: None, ..address })
}

impl Ports {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, open: BTreeMap::new(), failed: BTreeMap::new(), inherited: Vec::new() }
    }

    pub fn copies(&self) -> io::Result<Vec<OwnedFd>> {
        self.open.values().map(|open| open.copy.try_clone()).collect()
    }

    /// They can be answered to the last moment, where a connection might be cut.
    pub fn keep_only_datagrams(&mut self) {
        self.open.retain(|(purpose, _), _| purpose.is_udp());
    }

    fn inherit(&mut self, address: ListenAddress, kind: Type) -> Option<socket2::Socket> {
        let given = |ip: Option<IpAddr>| ip.filter(|ip| !ip.is_unspecified());
        let fits = |socket: &socket2::Socket| {
            let local = socket.local_addr().ok().and_then(|local| local.as_socket());
            local.is_some_and(|local| {
                local.port() == address.port && given(Some(local.ip())) == given(address.ip)
            }) && socket.r#type().is_ok_and(|own| own == kind)
        };
        let socket = self.inherited.swap_remove(self.inherited.iter().position(fits)?);
        socket.set_nonblocking(true).ok().map(|()| socket)
    }

    pub fn error(&self, purpose: Purpose, address: ListenAddress) -> Option<String> {
        self.failed.get(&(purpose, address))?.current().map(str::to_owned)
    }

    pub async fn open_only(&mut self, wanted: BTreeSet<Socket>) {
        self.failed.retain(|socket, _| wanted.contains(socket));
        // The kernel won't listen on every interface and on one address at once, so the narrow socket
        // makes way. If the wide one then fails, the narrow one opens again below.
        let makes_way = |socket: Socket| socket.1.ip.is_some() && wanted.contains(&every_interface(socket));
        let closing = self.open.extract_if(.., |socket, _| !wanted.contains(socket) || makes_way(*socket));
        for (_, Open { keep, task, .. }) in closing.collect::<Vec<_>>() {
            drop(keep);
            let _ = task.await;
        }
        // Wide sockets sort first.
        for socket in wanted {
            if self.open.contains_key(&socket) || self.open.contains_key(&every_interface(socket)) {
                self.failed.remove(&socket);
            } else {
                self.try_open(socket);
            }
        }
    }

    fn try_open(&mut self, socket: Socket) {
        let (purpose, address) = socket;
        match self.listen(socket) {
            Ok(open) => {
                // One that stands in for a wide socket reopens at every try.
                if !self.failed.contains_key(&every_interface(socket)) || address.ip.is_none() {
                    info!(%address, ?purpose, "listening");
                }
                self.failed.remove(&socket);
                self.open.insert(socket, open);
            }
            Err(error) => {
                let error = format!("cannot listen on {address}: {error}");
                if let Some(error) = self.failed.entry(socket).or_default().renew(Some(error)) {
                    warn!(error, ?purpose, "not listening; will keep trying");
                }
            }
        }
    }

    fn listen(&mut self, (purpose, address): Socket) -> io::Result<Open> {
        let (keep, closed) = oneshot::channel();
        let shared = self.shared.clone();
        let take: Take = match purpose {
            Purpose::Routes => connection::take,
            Purpose::Plain => connection::take_plain,
            Purpose::DnsTcp => dns::take_tcp,
            Purpose::DnsUdp | Purpose::UdpRoute => {
                let inherited = self.inherit(address, Type::DGRAM);
                let socket =
                    inherited.map_or_else(|| listen_udp(address), |it| UdpSocket::from_std(it.into()))?;
                let copy = socket.as_fd().try_clone_to_owned()?;
                let task = match purpose {
                    Purpose::DnsUdp => tokio::spawn(dns::serve_udp(socket, shared, closed)),
                    _ => tokio::spawn(datagrams::serve(socket, shared, closed)),
                };
                return Ok(Open { keep, copy, task });
            }
        };
        let inherited = self.inherit(address, Type::STREAM);
        let socket = inherited.map_or_else(|| listen_tcp(address), |it| TcpListener::from_std(it.into()))?;
        let copy = socket.as_fd().try_clone_to_owned()?;
        Ok(Open { keep, copy, task: tokio::spawn(accept(socket, shared, take, closed)) })
    }
}

type Take = fn(&Arc<Shared>, TcpStream);

async fn accept(socket: TcpListener, shared: Arc<Shared>, take: Take, mut closed: oneshot::Receiver<()>) {
    loop {
        tokio::select! {
            _ = &mut closed => break,
            accepted = socket.accept() => match accepted {
                Ok((tcp, _)) => take(&shared, tcp),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    shared.tally.record(&Cause::Internal.because(error).at("cannot accept"), None);
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            },
        }
    }
    // Closing would reset the clients that the kernel has already let in.
    let Ok(socket) = socket.into_std() else { return };
    for tcp in socket.incoming().take(BACKLOG).map_while(Result::ok) {
        if let Ok(tcp) = tcp.set_nonblocking(true).and_then(|()| TcpStream::from_std(tcp)) {
            take(&shared, tcp);
        }
    }
}
