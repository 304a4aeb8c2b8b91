use std::{net::SocketAddr, time::Duration};

use mcp_proto::store::{ProxyProtocol, ProxyRoute};
use tokio::{io::AsyncWriteExt, net::UdpSocket, time::timeout};

use super::rig::*;

fn carrying(mode: &str, backends: &[SocketAddr]) -> ProxyRoute {
    ProxyRoute { mode: mode.into(), ..l4(NAME, backends) }
}

/// Speaks first, and repeats all that it was sent once that has ended.
async fn greeter() -> SocketAddr {
    tcp_backend(|mut tcp, _| async move {
        tcp.write_all(b"hello ").await.unwrap();
        let said = read_until_closed(&mut tcp).await;
        let _ = tcp.write_all(said.as_bytes()).await;
    })
    .await
}

async fn say(visitor: &Visitor, text: &str) -> String {
    let mut tcp = visitor.tcp().await.unwrap();
    tcp.write_all(text.as_bytes()).await.unwrap();
    tcp.shutdown().await.unwrap();
    read_until_closed(tcp).await
}

#[tokio::test]
async fn a_tcp_route_passes_over_a_dead_backend_and_waits_out_a_replacement() {
    let (rig, backend) = (Rig::start(), greeter().await);
    let (route, visitor) = (carrying("tcp", &[free_address(), backend]), rig.visitor());
    rig.serve(vec![route.clone()]).await;
    assert_eq!([say(&visitor, "a").await, say(&visitor, "b").await], ["hello a", "hello b"]);
    rig.serve(vec![held(&route, 60)]).await;
    let replacing = async {
        rig.has_served(3).await;
        rig.serve(vec![route]).await;
    };
    assert_eq!(tokio::join!(say(&visitor, "c"), replacing).0, "hello c");
}

#[tokio::test]
async fn bulk_on_a_tcp_route_arrives_whole_both_ways_and_so_does_its_end() {
    let (rig, mut random) = (Rig::start(), fastrand::Rng::with_seed(1));
    rig.serve(vec![carrying("tcp", &[greeter().await])]).await;
    // Around the length at which copying gives way to a pipe, and more than the sockets hold.
    for length in [17 * 1024 - 1, 17 * 1024, 17 * 1024 + 1, 12 << 20] {
        let text = String::from_iter((0..length).map(|_| random.alphanumeric()));
        assert!(say(&rig.visitor(), &text).await == format!("hello {text}"), "{length} bytes");
    }
}

#[tokio::test]
async fn the_proxy_protocol_names_the_client_once_whichever_way_it_comes() {
    let (edge, worker, source) = (Rig::start(), Rig::start(), own_ip().to_string());
    let announcing = |edges, source, backend| ProxyRoute {
        proxy_protocol: Some(ProxyProtocol { edges, source }),
        ..carrying("tcp", &[backend])
    };
    worker.serve(vec![announcing(vec![source.clone()], String::new(), greeter().await)]).await;
    edge.serve(vec![announcing(Vec::new(), source, worker.address)]).await;
    for visitor in [edge.visitor(), worker.visitor()] {
        let (said, Visitor { from, to, .. }) = (say(&visitor, "a").await, visitor);
        assert!(said.starts_with(&format!("hello PROXY TCP4 {from} {} ", to.ip())), "{said}");
        assert!(said.ends_with(" 8443\r\na") && said.matches("PROXY").count() == 1, "{said}");
    }
}

async fn echo(label: u8) -> SocketAddr {
    let socket = UdpSocket::bind((own_ip(), 0)).await.unwrap();
    let address = socket.local_addr().unwrap();
    tokio::spawn(async move {
        let mut datagram = vec![label; 1 << 16];
        while let Ok((length, peer)) = socket.recv_from(&mut datagram[1..]).await {
            socket.send_to(&datagram[..=length], peer).await.unwrap();
        }
    });
    address
}

#[tokio::test]
async fn a_udp_client_keeps_its_backend_until_that_goes() {
    let (rig, [one, two]) = (Rig::start(), [echo(1).await, echo(2).await]);
    let serve = async |backends: &[SocketAddr]| {
        rig.set(table(vec![listener(format!("{}/udp", rig.address), vec![carrying("udp", backends)])])).await;
    };
    let client = async || {
        let socket = UdpSocket::bind((own_ip(), 0)).await.unwrap();
        socket.connect(rig.address).await.map(|()| socket).unwrap()
    };
    let ask = async |socket: &UdpSocket, length: usize| {
        let mut answer = vec![0; 1 << 16];
        socket.send(&answer[..length]).await.unwrap();
        let got = timeout(Duration::from_millis(500), socket.recv(&mut answer)).await.ok()?.unwrap();
        assert_eq!(got, length + 1);
        Some(answer[0])
    };
    serve(&[one, two]).await;
    let (first, second) = (client().await, client().await);
    for length in [0, 1, 60_000] {
        assert_eq!([ask(&first, length).await, ask(&second, length).await], [Some(1), Some(2)]);
    }
    serve(&[free_address(), two]).await;
    until(async || ask(&first, 1).await == Some(2)).await;
    assert!(rig.route().await.failures.contains_key("connection_refused"));
}
