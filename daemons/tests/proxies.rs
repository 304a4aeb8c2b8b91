//! The real proxies under real client libraries, replaced under load, and beset by clients that read nothing.

use std::{fs, sync::Arc};

use futures_util::{SinkExt, StreamExt, stream};
use hyper_util::rt::TokioIo;
use mcp_proto::tls;
use mcp_testkit::{Background, Fleet, is_alive, until, until_eq};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpSocket, TcpStream},
};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_tungstenite::tungstenite::Message;
use tonic_health::{ServingStatus, pb};

use crate::{
    IDLE,
    load::{Load, SITE},
    visitor::{edge, public, visit, web},
};

/// A process is on the host's network, so the test can answer on its port.
async fn serve_from_the_test(fleet: &Fleet) -> TcpListener {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let route = format!("{}container_port = {}", public(SITE), listener.local_addr().unwrap().port());
    fleet.deploy(
        "own",
        &format!("node = 'hub'\n{}health.exec = ['true']\n{route}", fleet.component("main", IDLE)),
    );
    listener
}

fn connector(fleet: &Fleet, protocol: &str) -> TlsConnector {
    let mut config = tls::web_client(tls::roots(Some(&fleet.dir().join("ca.pem"))).unwrap()).unwrap();
    config.alpn_protocols = vec![protocol.into()];
    Arc::new(config).into()
}

async fn connect(connector: TlsConnector, edge: String) -> std::io::Result<TlsStream<TcpStream>> {
    let socket = TcpSocket::new_v4()?;
    socket.set_recv_buffer_size(16 << 10)?;
    connector.connect(SITE.try_into().unwrap(), socket.connect(edge.parse().unwrap()).await?).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_websocket_library_talks_through_both_hops() {
    let fleet = Fleet::of_processes();
    let listener = serve_from_the_test(&fleet).await;
    tokio::spawn(async move {
        while let Ok((tcp, _)) = listener.accept().await {
            let Ok(socket) = tokio_tungstenite::accept_async(tcp).await else { continue };
            let (to, from) = socket.split();
            let _ = from
                .filter(|it| std::future::ready(it.as_ref().is_ok_and(|it| it.is_text() || it.is_binary())))
                .forward(to)
                .await;
        }
    });
    let tls = connect(connector(&fleet, "http/1.1"), edge(&fleet).into()).await.unwrap();
    let (mut socket, _) = tokio_tungstenite::client_async(format!("wss://{SITE}/chat"), tls).await.unwrap();
    for message in [Message::text("é"), Message::binary(vec![7; 1 << 20])] {
        socket.send(message.clone()).await.unwrap();
        assert!(socket.next().await.unwrap().unwrap() == message);
    }
    socket.send(Message::Ping("there?".into())).await.unwrap();
    assert_eq!(socket.next().await.unwrap().unwrap(), Message::Pong("there?".into()));
    socket.close(None).await.unwrap();
    assert!(socket.next().await.unwrap().unwrap().is_close());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_grpc_library_streams_through_both_hops() {
    let fleet = Fleet::of_processes();
    let (reporter, service) = tonic_health::server::health_reporter();
    let incoming = tonic::transport::server::TcpIncoming::from(serve_from_the_test(&fleet).await);
    tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(service, incoming));
    let (connector, address) = (connector(&fleet, "h2"), edge(&fleet).to_owned());
    let dial = tower::service_fn(move |_| {
        futures_util::TryFutureExt::map_ok(connect(connector.clone(), address.clone()), TokioIo::new)
    });
    let endpoint = tonic::transport::Endpoint::from_shared(format!("http://{SITE}")).unwrap();
    let mut client =
        pb::health_client::HealthClient::new(endpoint.connect_with_connector(dial).await.unwrap());

    let mut changes = client.watch(pb::HealthCheckRequest::default()).await.unwrap().into_inner();
    for (seen, next) in
        [(1, ServingStatus::NotServing), (2, ServingStatus::Serving), (1, ServingStatus::Serving)]
    {
        assert_eq!(changes.message().await.unwrap().unwrap().status, seen);
        reporter.set_service_status("", next).await;
    }
    let unknown = client.check(pb::HealthCheckRequest { service: "other".into() }).await.unwrap_err();
    assert_eq!(unknown.code(), tonic::Code::NotFound);
}

/// Posts on kept connections until it is ended. curl would hide a failure by trying again, so each new connection
/// follows an answer that announced the end of the last.
async fn keep_posting(connector: TlsConnector, edge: String) {
    loop {
        let tls = TokioIo::new(connect(connector.clone(), edge.clone()).await.unwrap());
        let (mut sender, connection) = hyper::client::conn::http1::handshake(tls).await.unwrap();
        tokio::spawn(connection);
        loop {
            let request = hyper::Request::post("/").header("host", SITE).body("body".to_owned()).unwrap();
            sender.ready().await.unwrap();
            let (head, body) = sender.send_request(request).await.unwrap().into_parts();
            http_body_util::BodyExt::collect(body).await.unwrap();
            assert_eq!(head.status, 200, "{head:?}");
            if head.headers.contains_key("connection") {
                break;
            }
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
    }
}

/// All of a machine's sockets share one allowance of memory. Stalled downloads take so much that the kernel drops others' packets.
static SOCKET_MEMORY: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

#[tokio::test(flavor = "multi_thread")]
async fn twenty_replacements_of_each_proxy_under_load_fail_no_request() {
    let _turn = SOCKET_MEMORY.lock().await;
    let fleet = Fleet::of_processes();
    fleet.deploy("site", &format!("node = 'hub'\n{}{}", web("v1"), public(SITE)));
    let load = Load::start(&fleet.dir().join("ca.pem"), edge(&fleet));
    let posting = tokio::spawn(keep_posting(connector(&fleet, "http/1.1"), edge(&fleet).into()));
    let mut successors = Vec::new();
    for node in ["edge", "hub"].repeat(20) {
        let config = fleet.dir().join(format!("{node}/mcp-proxy.toml"));
        let successor = Background::start(fleet.command("mcp-proxy").args(["server", "-c"]).arg(config));
        until(|| successor.stderr(), |log| log.contains("proxy started"));
        successors.push(successor);
        load.next(3);
    }
    until_eq(|| ["edge/proxy", "hub/proxy"].map(|old| is_alive(fleet.pid(old))), [false; 2]);
    let serving = successors.split_off(38);
    successors.into_iter().for_each(|replaced| drop(replaced.finish().ok()));
    fleet.deploy("site", &format!("node = 'hub'\n{}{}", web("v2"), public(SITE)));
    let failures = load.failures();
    assert!(failures.is_empty() && !posting.is_finished(), "{failures:?}");
    posting.abort();
    assert!(!fleet.mcp(&["events"]).ok().contains("proxy"));
    drop(serving);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs curl, and 25,000 open files"]
async fn ten_thousand_stalled_downloads_keep_each_proxy_under_512_mib() {
    let _turn = SOCKET_MEMORY.lock().await;
    mcp_chassis::daemon::raise_file_limit();
    let fleet = Fleet::of_processes();
    let listener = serve_from_the_test(&fleet).await;
    fleet.deploy("shop", &format!("node = 'hub'\n{}{}", web("shop"), public("shop.example.test")));
    tokio::spawn(async move {
        while let Ok((mut tcp, _)) = listener.accept().await {
            tokio::spawn(async move {
                static PIECE: [u8; 1 << 16] = [0; 1 << 16];
                let _ = (
                    tcp.read(&mut [0; 1024]).await,
                    tcp.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 9999999999\r\n\r\n").await,
                );
                while tcp.write_all(&PIECE).await.is_ok() {}
            });
        }
    });
    let connector = connector(&fleet, "http/1.1");
    let stall = async |_| {
        let mut tls = connect(connector.clone(), edge(&fleet).into()).await.unwrap();
        tls.write_all(format!("GET /large HTTP/1.1\r\nHost: {SITE}\r\n\r\n").as_bytes()).await.unwrap();
        tls.flush().await.unwrap();
        // On a busy machine it may be cut before this has its turn.
        let _ = tls.read_u8().await;
        tls.into_inner().0
    };
    let stalled: Vec<_> = stream::iter(0..10_000).map(stall).buffer_unordered(32).collect().await;
    assert_eq!(visit(&fleet, "shop.example.test"), "shop");
    let routes = fleet.mcp(&["route", "list", "-n", "edge", "--json"]).json();
    let large = routes.as_array().unwrap().iter().find(|route| route["hostname"] == SITE).unwrap();
    assert!(
        large["served"] == 10_000 && large["failures"].as_object().unwrap().keys().eq(["download_stalled"]),
        "{large}"
    );
    for proxy in ["edge/proxy", "hub/proxy"] {
        let status = fs::read_to_string(format!("/proc/{}/status", fleet.pid(proxy))).unwrap();
        let peak = status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse::<u64>().ok());
        println!("{proxy} at its peak: {peak:?} KiB");
        assert!(peak.unwrap() < 512 << 10);
    }
    drop(stalled);
}
