//! Passing a query to an upstream server as it came, over the transport it came by. Nothing is cached.

use std::{
    fs, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use arc_swap::ArcSwap;
use hickory_proto::{
    op::{Header, MessageType, ResponseCode},
    serialize::binary::BinDecodable,
};
use ipnet::IpNet;
use mcp_proto::{dial::ListenAddress, store};
use tokio::{
    net::{TcpStream, UdpSocket},
    time::timeout,
};

use super::transport::{Transport, read_framed, write_framed};
use crate::failure::{Cause, Tally};

/// A client's resolver waits 5 s, which leaves time to try a second and a third server.
const UPSTREAM_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Forwarder {
    own: ListenAddress,
    clients: Vec<IpNet>,
    /// Empty: the machine's.
    named: Vec<SocketAddr>,
    upstreams: ArcSwap<Vec<SocketAddr>>,
}

impl Forwarder {
    pub fn parse(wire: &store::Zone, own: ListenAddress) -> anyhow::Result<Self> {
        let network = |text: &String| {
            let parsed = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
            parsed.with_context(|| format!("{text:?} is not a network"))
        };
        let upstream = |text: &String| text.parse().with_context(|| format!("{text:?} is not ip:port"));
        Ok(Self {
            own,
            clients: wire.forward_for.iter().map(network).collect::<Result<_, _>>()?,
            named: wire.upstreams.iter().map(upstream).collect::<Result<_, _>>()?,
            upstreams: ArcSwap::default(),
        })
    }

    /// Follows `/etc/resolv.conf`, which DHCP or a VPN may rewrite at any time. It blocks.
    pub fn refresh(&self) {
        let mut upstreams = self.named.clone();
        if upstreams.is_empty() && !self.clients.is_empty() {
            upstreams = nameservers(&fs::read_to_string("/etc/resolv.conf").unwrap_or_default());
        }
        upstreams.retain(|upstream| !is_own(self.own, *upstream));
        self.upstreams.store(Arc::new(upstreams));
    }

    pub fn serves(&self, client: IpAddr) -> bool {
        self.clients.iter().any(|network| network.contains(&client))
    }

    pub fn question(&self, query: &[u8], transport: Transport, server_failure: Vec<u8>) -> Question {
        Question { query: query.to_vec(), transport, upstreams: self.upstreams.load_full(), server_failure }
    }
}

fn nameservers(resolv_conf: &str) -> Vec<SocketAddr> {
    let server = |line: &str| {
        let mut words = line.split_whitespace();
        words.next().filter(|word| *word == "nameserver")?;
        Some(SocketAddr::new(words.next()?.parse().ok()?, 53))
    };
    resolv_conf.lines().filter_map(server).collect()
}

fn is_own(own: ListenAddress, upstream: SocketAddr) -> bool {
    let ip = upstream.ip().to_canonical();
    upstream.port() == own.port
        && match own.ip {
            Some(own) => own == ip || ip.is_unspecified(),
            // Only this machine's addresses can be bound.
            None => std::net::UdpSocket::bind((ip, 0)).is_ok(),
        }
}

pub struct Question {
    query: Vec<u8>,
    transport: Transport,
    upstreams: Arc<Vec<SocketAddr>>,
    /// The answer if no upstream has one.
    pub server_failure: Vec<u8>,
}

impl Question {
    pub async fn ask(self, tally: &Tally) -> Vec<u8> {
        let complain = |detail: String| tally.record(&Cause::Unresolved.because(detail), None);
        if self.upstreams.is_empty() {
            complain("no DNS server to forward to, other than the proxy itself".into());
        }
        for upstream in self.upstreams.iter() {
            let asked = timeout(UPSTREAM_TIMEOUT, self.ask_one(*upstream)).await;
            match asked.unwrap_or_else(|silent| Err(silent.into())) {
                Ok(answer) if self.code_of(&answer).is_some_and(is_final) => return answer,
                Ok(_) => complain(format!("the DNS server {upstream} failed or refused")),
                Err(error) => complain(format!("cannot ask the DNS server {upstream}: {error}")),
            }
        }
        self.server_failure
    }

    async fn ask_one(&self, upstream: SocketAddr) -> io::Result<Vec<u8>> {
        match self.transport {
            Transport::Tcp => {
                let mut tcp = TcpStream::connect(upstream).await?;
                write_framed(&mut tcp, &self.query).await?;
                read_framed(&mut tcp).await
            }
            Transport::Udp => {
                // A new socket each time: its random port is half of the defence against forged answers.
                let any: IpAddr = if upstream.is_ipv4() {
                    Ipv4Addr::UNSPECIFIED.into()
                } else {
                    Ipv6Addr::UNSPECIFIED.into()
                };
                let socket = UdpSocket::bind((any, 0)).await?;
                socket.connect(upstream).await?;
                socket.send(&self.query).await?;
                let mut answer = Vec::with_capacity(u16::MAX.into());
                while self.code_of(&answer).is_none() {
                    answer.clear();
                    socket.recv_buf(&mut answer).await?;
                }
                Ok(answer)
            }
        }
    }

    /// `None`: it is not an answer to this question.
    fn code_of(&self, answer: &[u8]) -> Option<ResponseCode> {
        let header = Header::from_bytes(answer).ok()?.metadata;
        let matches = header.message_type == MessageType::Response && answer.get(..2) == self.query.get(..2);
        matches.then_some(header.response_code)
    }
}

fn is_final(code: ResponseCode) -> bool {
    !matches!(code, ResponseCode::ServFail | ResponseCode::Refused)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_nameserver_lines_name_upstreams() {
        let text =
            "# nameserver 192.0.2.9\nsearch lan\nnameserver\t192.0.2.1 # one\nnameserver ::1\nnameserver x";
        assert_eq!(nameservers(text), ["192.0.2.1:53".parse().unwrap(), "[::1]:53".parse().unwrap()]);
    }

    #[test]
    fn a_zone_on_every_interface_owns_every_local_address() {
        let own = ":5353".parse().unwrap();
        assert!(is_own(own, "127.0.0.53:5353".parse().unwrap()));
        assert!(!is_own(own, "127.0.0.53:53".parse().unwrap()));
    }
}
