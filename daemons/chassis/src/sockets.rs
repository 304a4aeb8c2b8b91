//! Opening sockets.

use std::{
    fs::{self, File, Permissions},
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use mcp_proto::{
    dial::{Address, ListenAddress},
    files,
};
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, UdpSocket, UnixListener, UnixStream};

const BACKLOG: i32 = 1024;

/// Every interface means IPv4 and IPv6, or IPv4 alone on a machine without the other.
fn bind(address: ListenAddress, kind: Type, may_be_absent: bool) -> io::Result<Socket> {
    let open = |ip: IpAddr| {
        let address = SocketAddr::new(ip, address.port);
        Socket::new(Domain::for_address(address), kind, None).map(|socket| (socket, address))
    };
    let (socket, address) = match address.ip {
        Some(ip) => open(ip)?,
        None => open(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| open(Ipv4Addr::UNSPECIFIED.into()))?,
    };
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    match address {
        SocketAddr::V4(_) => socket.set_freebind_v4(may_be_absent)?,
        SocketAddr::V6(_) => socket.set_freebind_v6(may_be_absent)?,
    }
    socket.set_reuse_address(kind == Type::STREAM)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

pub fn listen_tcp(address: ListenAddress) -> io::Result<TcpListener> {
    listen(bind(address, Type::STREAM, false)?)
}

/// On an address that the machine may not have yet, as before its overlay is up.
pub fn listen_tcp_ahead(address: SocketAddr) -> io::Result<TcpListener> {
    listen(bind(ListenAddress { ip: Some(address.ip()), port: address.port() }, Type::STREAM, true)?)
}

fn listen(socket: Socket) -> io::Result<TcpListener> {
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

pub fn listen_udp(address: ListenAddress) -> io::Result<UdpSocket> {
    UdpSocket::from_std(bind(address, Type::DGRAM, false)?.into())
}

/// A socket's path may have only 107 bytes. This names it through its open folder, however deep.
fn shortened(path: &Path) -> io::Result<(File, PathBuf)> {
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let folder = File::open(folder)?;
    let short = Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(name);
    Ok((folder, short))
}

pub async fn connect_unix(path: &Path) -> io::Result<UnixStream> {
    let (_folder, short) = shortened(path)?;
    UnixStream::connect(short).await
}

/// For its owner alone. Takes the place of a socket that nobody listens on.
pub async fn listen_unix(path: &Path) -> io::Result<UnixListener> {
    match connect_unix(path).await {
        Ok(_) => return Err(io::ErrorKind::AddrInUse.into()),
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused && !path.is_file() => {
            fs::remove_file(path)?;
        }
        Err(_) => {}
    }
    let (_folder, short) = shortened(path)?;
    let listener = UnixListener::bind(short)?;
    fs::set_permissions(path, Permissions::from_mode(files::PRIVATE))?;
    Ok(listener)
}

/// The same, in place of one that is listened on. At no moment is there none.
pub async fn replace_unix(path: &Path) -> io::Result<UnixListener> {
    let beside = path.with_added_extension("new");
    let listener = listen_unix(&beside).await?;
    fs::rename(beside, path).map(|()| listener)
}

/// The one address by which a node is known. IPv4 is preferred, so that every daemon picks the same.
pub async fn resolve(address: &Address) -> anyhow::Result<IpAddr> {
    let host = address.host();
    let found =
        tokio::time::timeout(Duration::from_secs(5), tokio::net::lookup_host((&*host, address.port))).await;
    let found = found.map_err(io::Error::from).flatten().with_context(|| format!("cannot resolve {host}"))?;
    found.map(|address| address.ip()).min().with_context(|| format!("{host} has no address"))
}
