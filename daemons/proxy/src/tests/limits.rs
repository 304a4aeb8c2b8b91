use std::time::Duration;

use mcp_proto::duration::Period;
use tokio::{io::AsyncWriteExt, time::interval};

use super::rig::*;

const BRIEF: Duration = Duration::from_millis(200);

/// Long enough for a busy machine to do something within.
const AMPLE: Duration = Duration::from_secs(1);

#[tokio::test]
async fn a_handshake_that_stalls_is_ended() {
    let rig = Rig::limited(|limits| limits.handshake_timeout = BRIEF);
    rig.serve(vec![l4(NAME, &[])]).await;
    assert_eq!(converse(rig.visitor().tcp().await.unwrap(), "\x16\x03\x01").await, "");
    rig.counts("handshake_timeout", 1).await;
}

#[tokio::test]
async fn idle_connections_and_unfinished_heads_are_closed() {
    let (rig, site) = (Rig::limited(|limits| limits.idle_timeout = Period(AMPLE)), Site::plain("a").await);
    let mut idle = [rig.visit(&[site.address], H1).await, rig.visitor().http(H2).await];
    for http in &mut idle {
        assert_eq!(http.get("/").await.status, 200);
    }
    let _mute = rig.visitor().tls(H2).await.unwrap();
    assert_eq!(rig.visitor().raw("GET / HTTP/1.1\r\nhost: wi").await, "");
    until(async || idle.iter().all(Http::is_closed)).await;
    until(async || rig.status().await.listeners[0].active_connections == 0).await;
}

#[tokio::test]
async fn a_slow_upload_and_a_quiet_stream_outlast_every_timeout() {
    let rig = Rig::limited(|limits| {
        (limits.idle_timeout, limits.response_timeout) = (Period(AMPLE), Period(AMPLE))
    });
    rig.serve(vec![rig.l7(NAME, &[Site::plain("a").await.address])]).await;
    let check = async |protocol| {
        let mut watcher = rig.visitor().http(protocol).await;
        let (events, body) = piecemeal();
        let mut quiet = watcher.send(watcher.request("POST", "/echo"), body).await.into_body();

        let (upload, body) = piecemeal();
        tokio::spawn(async move {
            let mut pace = interval(AMPLE / 10);
            for _ in 0..27 {
                pace.tick().await;
                upload.send(piece("x")).await.unwrap();
            }
        });
        assert_eq!(rig.visitor().http(protocol).await.post("/", body).await.saw("received"), ["27"]);
        events.send(piece("at last")).await.unwrap();
        assert_eq!(next_piece(&mut quiet).await, "at last");
    };
    tokio::join!(check(H1), check(H2));
}

#[tokio::test]
async fn a_stall_is_blamed_on_the_side_that_stalled() {
    let (rig, site) =
        (Rig::limited(|limits| limits.response_timeout = Period(BRIEF)), Site::plain("a").await);
    let mut http = rig.visit(&[site.address], H2).await;
    assert_eq!(http.get("/never").await.error(), (504, "http_response_timeout"));
    let (_upload, body) = piecemeal();
    assert_eq!(http.post("/", body).await.error(), (400, "http_request_error"));
}

#[tokio::test]
async fn an_upload_that_is_broken_off_is_no_fault_of_the_backend() {
    let (rig, site) = (Rig::start(), Site::plain("a").await);
    rig.serve(vec![rig.l7(NAME, &[site.address])]).await;
    let mut tls = rig.visitor().tls(H1).await.unwrap();
    let head =
        format!("POST /never HTTP/1.1\r\nhost: {NAME}\r\ncontent-length: 9\r\nexpect: 100-continue\r\n\r\n");
    tls.write_all(head.as_bytes()).await.unwrap();
    assert!(soon(read_head(&mut tls)).await.starts_with("HTTP/1.1 100"));
    tls.shutdown().await.unwrap();
    until(async || rig.status().await.listeners[0].active_connections == 0).await;
    let failures = rig.route().await.failures;
    assert!(failures.keys().all(|cause| cause == "http_request_error"), "{failures:?}");
}

#[tokio::test]
async fn a_head_may_have_64_kib_across_both_hops_and_no_more() {
    let (edge, _worker) = two_hops(Site::plain("a").await.address).await;
    for protocol in [H1, H2] {
        let mut http = edge.visitor().http(protocol).await;
        for (length, status) in [(65_200, 200), (65_600, 431)] {
            let request = http.request("GET", "/").header("x-large", "a".repeat(length));
            assert_eq!(http.fetch(request).await.status, status, "{protocol}");
        }
    }
    edge.counts("http_request_error", 1).await;
}

#[tokio::test]
async fn connections_past_the_limit_are_refused_until_one_ends() {
    let rig = Rig::limited(|limits| limits.max_connections = 2.try_into().unwrap());
    let held = [rig.visit(&[], H1).await, rig.visitor().http(H2).await];
    rig.visitor().tls(H1).await.unwrap_err();
    rig.counts("connection_limit_reached", 1).await;
    drop(held);
    until(async || rig.visitor().tls(H1).await.is_ok()).await;
}
