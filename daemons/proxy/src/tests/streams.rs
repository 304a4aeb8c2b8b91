use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use tokio::{io::AsyncWriteExt, time::timeout};

use super::rig::*;

#[tokio::test]
async fn a_websocket_and_a_stream_cross_two_hops_and_outlive_every_change() {
    let site = Site::plain("a").await;
    let (edge, worker) = two_hops(site.address).await;
    let mut http = edge.visitor().http(H2).await;
    let (upload, body) = piecemeal();
    // This leaves an HTTP/2 connection in the edge's pool, which the upgrade must not take.
    let mut stream = http.send(http.request("POST", "/echo"), body).await.into_body();
    let mut socket = open_socket(&edge.visitor()).await;
    assert_eq!(edge.status().await.listeners[0].active_connections, 2);

    for rig in [&edge, &worker] {
        for listeners in [vec![listener(rig.address, vec![rig.l7(NAME, &[free_address()])])], vec![]] {
            rig.set(table(listeners)).await;
            assert_echoes(&mut socket).await;
            upload.send(piece("still here")).await.unwrap();
            assert_eq!(next_piece(&mut stream).await, "still here");
        }
    }
    socket.shutdown().await.unwrap();
    assert_eq!(read_until_closed(socket).await, "");
}

#[tokio::test]
async fn a_passed_through_connection_outlives_its_route() {
    let rig = Rig::start();
    let site = Site::start("a", Some(rig.ca.issue(NAME).server(&[H1], None))).await;
    rig.serve(vec![l4(NAME, &[site.address])]).await;
    let mut socket = open_socket(&rig.visitor()).await;
    rig.set(table(vec![])).await;
    assert_echoes(&mut socket).await;
}

#[tokio::test]
async fn each_event_arrives_before_the_next_is_sent() {
    let (edge, _worker) = two_hops(Site::plain("a").await.address).await;
    for protocol in [H1, H2] {
        let mut http = edge.visitor().http(protocol).await;
        let (events, body) = piecemeal();
        let mut stream = http.send(http.request("POST", "/echo"), body).await.into_body();
        for event in ["data: 1\n\n", "data: 2\n\n"] {
            events.send(piece(event)).await.unwrap();
            assert_eq!(next_piece(&mut stream).await, event);
        }
    }
}

#[tokio::test]
async fn grpc_reaches_a_plain_backend_over_http2_and_keeps_its_trailers() {
    let (edge, _worker) = two_hops(Site::plain("a").await.address).await;
    let mut http = edge.visitor().http(H2).await;
    let call = |http: &Http, path, kind| {
        http.request("POST", path).header("content-type", kind).header("te", "trailers")
    };

    let response = http.send(call(&http, "/echo", "application/grpc+proto"), whole("message")).await;
    assert_eq!(response.headers()["version"], "HTTP/2.0");
    let reply = soon(response.collect()).await.unwrap();
    assert_eq!(reply.trailers().unwrap()["grpc-status"], "7");
    assert_eq!(reply.to_bytes(), "message");

    assert_eq!(http.fetch(call(&http, "/", "application/grpc")).await.saw("te"), ["trailers"]);
    assert_eq!(http.fetch(call(&http, "/", "application/grpc-web")).await.saw("version"), ["HTTP/1.1"]);
}

#[tokio::test]
async fn more_open_streams_than_one_connection_takes_hold_up_no_request() {
    let (edge, _worker) = two_hops(Site::plain("a").await.address).await;
    let mut open = Vec::new();
    for _ in 0..3 {
        let mut http = edge.visitor().http(H2).await;
        for _ in 0..70 {
            let (upload, body) = piecemeal();
            let request = http.request("POST", "/echo").header("content-type", "application/grpc");
            open.push((upload, http.send(request, body).await));
        }
    }
    assert_eq!(edge.visitor().http(H1).await.get("/").await.status, 200);
}

#[tokio::test]
async fn a_reader_who_stops_holds_back_its_own_writer_and_no_other_client() {
    const CHUNK: usize = 64 * 1024;
    let (edge, _worker) = two_hops(Site::plain("a").await.address).await;
    let mut http = edge.visitor().http(H2).await;
    let (upload, body) = piecemeal();
    let mut unread = http.send(http.request("POST", "/echo"), body).await.into_body();

    // A busy machine can only end this early, which fails nothing.
    let (chunk, mut sent) = (Bytes::from(vec![b'x'; CHUNK]), 0);
    while timeout(Duration::from_millis(300), upload.send(piece(chunk.clone()))).await.is_ok() {
        sent += CHUNK;
        assert!(sent < 64 << 20, "the proxies took more than sockets and windows can hold");
    }
    assert_eq!(edge.visitor().http(H1).await.post("/", whole(chunk)).await.saw("received"), ["65536"]);

    while sent > 0 {
        sent -= next_piece(&mut unread).await.len();
    }
}
