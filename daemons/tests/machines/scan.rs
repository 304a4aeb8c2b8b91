//! What a stranger finds on a machine's public address.

use std::{
    io::ErrorKind,
    net::{SocketAddr, TcpStream, UdpSocket},
    time::Duration,
};

use mcp_testkit::Machine;

const PATIENCE: Duration = Duration::from_secs(1);

/// Every port that does not refuse. A silent one counts as open.
pub fn open_ports(machine: &Machine) -> Vec<String> {
    // Otherwise its kernel refuses about one datagram a second.
    machine.sh("echo 0 >/proc/sys/net/ipv4/icmp_ratemask").ok();
    let udp = UdpSocket::bind("0.0.0.0:0").unwrap();
    udp.set_read_timeout(Some(PATIENCE)).unwrap();
    let is_open = |protocol: &str, address: SocketAddr| {
        let outcome = match protocol {
            "tcp" => TcpStream::connect_timeout(&address, PATIENCE).map(drop),
            _ => {
                udp.connect(address).and_then(|()| udp.send(b"?")).and_then(|_| udp.recv(&mut [0])).map(drop)
            }
        };
        !outcome.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    };
    let all =
        ["tcp", "udp"].into_iter().flat_map(|protocol| (1..=u16::MAX).map(move |port| (protocol, port)));
    let open = all.filter(|(protocol, port)| {
        (0..2).all(|_| is_open(protocol, (machine.public_address(), *port).into()))
    });
    // Rootless containers' own lookups go out by such sockets, which only await their answers.
    let outbound = || machine.sh("ss -Huanp | awk '/slirp4netns/ { print $4 }'").ok();
    let is_outbound = |port| {
        outbound().contains(&format!("0.0.0.0:{port}\n"))
            || !is_open("udp", (machine.public_address(), port).into())
    };
    let open = open.filter(|(protocol, port)| *protocol == "tcp" || !is_outbound(*port));
    open.take(10).map(|(protocol, port)| format!("{port}/{protocol}")).collect()
}
