//! What a new proxy and the running one say to each other, on a socket beside the control socket.
//!
//! The running one sends each of its sockets with a byte, and then its table. It serves on until the new one
//! answers that it does, so a new one that fails changes nothing.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use mcp_chassis::sockets::connect_unix;
use mcp_proto::store::ProxyTable;
use prost::Message;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::UnixStream,
    time::{Instant, timeout},
};

const SOCKET: u8 = b's';
const TABLE: u8 = b't';
const SERVING: u8 = b'!';

/// Requests that wait for a backend would never learn of one in a proxy that has handed over.
const LONGEST_DELAY: Duration = Duration::from_secs(30);
const PATIENCE: Duration = Duration::from_secs(20);

pub fn path_beside(control_socket: &Path) -> PathBuf {
    control_socket.with_added_extension("handover")
}

pub struct Successor {
    stream: UnixStream,
    /// Until then it may be kept waiting.
    pub due: Instant,
}

impl Successor {
    pub fn new(stream: UnixStream) -> Self {
        Self { stream, due: Instant::now() + LONGEST_DELAY }
    }

    /// Succeeds once the successor serves.
    pub async fn hand_over(mut self, sockets: &[OwnedFd], table: &[u8]) -> Result<()> {
        let exchange = async {
            for socket in sockets {
                self.stream.async_io(Interest::WRITABLE, || send_socket(&self.stream, socket)).await?;
            }
            self.stream.write_all(&[&[TABLE], table].concat()).await?;
            self.stream.shutdown().await?;
            ensure!(self.stream.read_u8().await? == SERVING, "it gave an unknown answer");
            Ok(())
        };
        timeout(PATIENCE, exchange).await.context("it did not answer")?
    }
}

fn send_socket(stream: &UnixStream, socket: &OwnedFd) -> io::Result<usize> {
    let (mut space, sockets) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [socket.as_fd()]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&sockets));
    Ok(sendmsg(stream, &[IoSlice::new(&[SOCKET])], &mut control, SendFlags::NOSIGNAL)?)
}

fn receive_byte(stream: &UnixStream, sockets: &mut Vec<OwnedFd>) -> io::Result<u8> {
    let (mut space, mut byte) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [0]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(stream, &mut [IoSliceMut::new(&mut byte)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = message {
            sockets.extend(received);
        }
    }
    Ok(byte[0])
}

pub struct Predecessor(UnixStream);

impl Predecessor {
    /// `None`: no proxy offers to hand over.
    pub async fn find(control_socket: &Path) -> Result<Option<Self>> {
        let Ok(stream) = connect_unix(&path_beside(control_socket)).await else { return Ok(None) };
        let user = stream.peer_cred()?.uid();
        // Its agent could not open the sockets that this one would make.
        ensure!(
            user == rustix::process::geteuid().as_raw(),
            "a proxy runs as user {user}; replace it as that user, or with `systemctl reload mcp-proxy`"
        );
        Ok(Some(Self(stream)))
    }

    pub async fn receive(&mut self, sockets: &mut Vec<OwnedFd>) -> Result<ProxyTable> {
        let exchange = async {
            loop {
                match self.0.async_io(Interest::READABLE, || receive_byte(&self.0, sockets)).await? {
                    SOCKET => {}
                    TABLE => break,
                    _ => bail!("it hung up"),
                }
            }
            let mut table = Vec::new();
            self.0.read_to_end(&mut table).await?;
            Ok(ProxyTable::decode(&*table)?)
        };
        let received = timeout(LONGEST_DELAY + PATIENCE, exchange).await.context("it does not answer");
        received.flatten().context("cannot take over from the running proxy")
    }

    /// If it has died meanwhile, this one is needed all the more.
    pub async fn release(mut self) {
        let _ = self.0.write_u8(SERVING).await;
    }
}
