use std::time::Duration;

use http_body_util::BodyExt;
use mcp_proto::store::ProxyRoute;
use tokio::io::AsyncWriteExt;

use super::rig::*;

const OK: &[u8] = b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n";

#[tokio::test]
async fn backends_take_turns_over_connections_that_outlast_a_table() {
    let (rig, a, b) = (Rig::start(), Site::plain("a").await, Site::plain("b").await);
    let mut http = rig.visit(&[a.address, b.address], H1).await;
    for site in ["a", "b", "a", "b"] {
        let page = http.get("/").await;
        assert_eq!([page.saw("site"), page.saw("link")], [[site], ["0"]]);
    }
    rig.serve(vec![rig.l7(NAME, &[b.address])]).await;
    assert_eq!(http.get("/").await.saw("link"), ["0"]);
}

#[tokio::test]
async fn dead_backends_are_passed_over_even_with_a_body() {
    let (rig, site) = (Rig::start(), Site::plain("a").await);
    let mut http = rig.visit(&[free_address(), free_address(), site.address], H1).await;
    for _ in 0..3 {
        assert_eq!(http.post("/", whole("body")).await.saw("received"), ["4"]);
    }
    assert_eq!(rig.route().await.failures["connection_refused"], 2);
}

/// No test can count on a name with several addresses, so this starts where the resolver ends.
#[tokio::test]
async fn every_address_of_a_name_is_tried() {
    let site = Site::plain("a").await;
    let addresses = vec![free_address(), free_address(), site.address];
    let reached = crate::backend::dial_any(addresses, None, DEADLINE, DEADLINE, async |tcp| {
        Ok(tcp.peer_addr().unwrap())
    });
    assert_eq!(reached.await.unwrap(), site.address);
}

#[tokio::test]
async fn a_backend_may_be_a_name() {
    let (rig, socket) = (Rig::start(), tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap());
    let backends = vec![format!("localhost:{}", socket.local_addr().unwrap().port())];
    tokio::spawn(async move {
        let (mut tcp, _) = socket.accept().await.unwrap();
        read_head(&mut tcp).await;
        tcp.write_all(OK).await.unwrap();
    });
    rig.serve(vec![ProxyRoute { backends, ..rig.l7(NAME, &[]) }]).await;
    assert_eq!(rig.visitor().http(H1).await.get("/").await.status, 200);
}

#[tokio::test]
async fn the_proxys_own_answers_name_the_cause_and_no_address() {
    let rig = Rig::start();
    let switches = "HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: x\r\n\r\n";
    for (backends, expected) in [
        (vec![], (503, "destination_unavailable")),
        (vec![free_address()], (502, "connection_refused")),
        (vec![canned_backend("").await], (502, "connection_terminated")),
        (vec![canned_backend("SSH-2.0-x\r\n\r\n").await], (502, "http_protocol_error")),
        (vec![canned_backend(switches).await], (502, "http_protocol_error")),
    ] {
        assert_eq!(rig.visit(&backends, H1).await.get("/").await.error(), expected);
        assert!(rig.route().await.last_failure.starts_with(expected.1));
        assert!(rig.log().contains(expected.1), "{}", rig.log());
    }
}

#[tokio::test]
async fn a_response_that_is_cut_short_does_not_pass_for_whole() {
    let rig = Rig::start();
    let backend = tcp_backend(|mut tcp, _| async move {
        read_head(&mut tcp).await;
        tcp.write_all(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n").await.unwrap();
        // The request's last chunk.
        read_head(&mut tcp).await;
    });
    let mut http = rig.visit(&[backend.await], H2).await;
    let (upload, body) = piecemeal();
    let response = http.send(http.request("POST", "/"), body).await;
    drop(upload);
    soon(response.collect()).await.unwrap_err();
    rig.counts("http_response_incomplete", 1).await;
}

#[tokio::test]
async fn a_stale_connection_costs_only_a_request_that_is_unsafe_to_repeat() {
    let rig = Rig::start();
    // Answers once, then hangs up on the next request, as one whose idle timer has just fired.
    let backend = tcp_backend(|mut tcp, _| async move {
        read_head(&mut tcp).await;
        tcp.write_all(OK).await.unwrap();
        read_head(&mut tcp).await;
    });
    let mut http = rig.visit(&[backend.await], H1).await;
    for _ in 0..3 {
        assert_eq!(http.get("/").await.status, 200);
    }
    assert!(rig.route().await.failures.is_empty());
    assert_eq!(http.post("/", whole("")).await.error(), (502, "connection_terminated"));
}

#[tokio::test]
async fn a_connection_that_the_backend_closed_is_not_used() {
    let (edge, mut worker) = two_hops(Site::plain("a").await.address).await;
    let mut http = edge.visitor().http(H1).await;
    assert_eq!(http.post("/", whole("a")).await.status, 200);
    worker.restart();
    worker.status().await;
    assert_eq!(http.post("/", whole("b")).await.status, 200);
}

#[tokio::test]
async fn a_tls_backend_chooses_its_version_of_http() {
    let (rig, ca) = (Rig::start(), Authority::root("Fleet"));
    for (offered, version) in [(&[H2, H1][..], "HTTP/2.0"), (&[H1], "HTTP/1.1"), (&[], "HTTP/1.1")] {
        let site = Site::start("a", Some(ca.issue(NAME).server(offered, None))).await;
        rig.serve(vec![rig.reencrypting(site.address, &ca)]).await;
        for protocol in [H1, H2] {
            let page = rig.visitor().http(protocol).await.get("/").await;
            assert_eq!([page.saw("version"), page.saw("link")], [[version], ["0"]]);
        }
    }
}

#[tokio::test]
async fn a_tls_backend_must_prove_the_routes_name_to_its_roots() {
    let (rig, ca) = (Rig::start(), Authority::root("Fleet"));
    let stranger = Authority::root("Stranger");
    for (tls, cause) in [
        (Some(stranger.issue(NAME).server(&[H1], None)), "tls_certificate_error"),
        (Some(ca.issue(OTHER).server(&[H1], None)), "tls_certificate_error"),
        (Some(ca.issue(NAME).server(&[H1], Some(&ca))), "tls_alert_received"),
        (Some(ca.issue(NAME).server(&[H2], Some(&ca))), "tls_alert_received"),
        (None, "tls_protocol_error"),
    ] {
        rig.serve(vec![rig.reencrypting(Site::start("a", tls).await.address, &ca)]).await;
        let page = rig.visitor().http(H1).await.get("/").await;
        assert_eq!(page.error(), (502, cause), "{}", rig.route().await.last_failure);
    }
}

#[tokio::test]
async fn new_roots_apply_to_pooled_connections_too() {
    let (rig, ca) = (Rig::start(), Authority::root("Fleet"));
    let site = Site::start("a", Some(ca.issue(NAME).server(&[H2], None))).await;
    for (roots, status) in [(&ca, 200), (&Authority::root("Next"), 502)] {
        rig.serve(vec![rig.reencrypting(site.address, roots)]).await;
        assert_eq!(rig.visitor().http(H1).await.get("/").await.status, status);
    }
}

#[tokio::test]
async fn a_silent_backend_times_out() {
    let rig = Rig::limited(|limits| {
        (limits.connect_timeout, limits.hold_allowance) = (Duration::from_millis(200), Duration::ZERO)
    });
    let silent = tcp_backend(|tcp, _| async { drop(read_until_closed(tcp).await) }).await;
    rig.serve(vec![rig.reencrypting(silent, &rig.ca)]).await;
    let mut http = rig.visitor().http(H1).await;
    assert_eq!(http.get("/").await.error(), (504, "connection_timeout"));
}
