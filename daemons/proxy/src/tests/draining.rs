use std::{sync::Arc, time::Duration};

use http_body_util::BodyExt;
use mcp_proto::internal::DrainRequest;
use tokio::sync::Notify;

use super::rig::*;

const MOMENT: Duration = Duration::from_millis(30);

#[tokio::test]
async fn twenty_backends_swapped_under_load_fail_no_request() {
    let (rig, mut site) = (Rig::limited(|limits| limits.workers = 4), Site::plain("a").await);
    let route = rig.l7(NAME, &[site.address]);
    rig.serve(vec![route.clone()]).await;
    let (mut load, mut delivered) = (Load::start(&rig.visitor()).await, 0);
    for _ in 0..20 {
        load.goes_on().await;
        let old = std::mem::replace(&mut site, Site::plain("a").await);
        rig.serve(vec![leading_to(&route, site.address)]).await;
        assert_eq!(rig.drain(old.address, DEADLINE).await, 0);
        delivered += old.requests();
        old.kill().await;
    }
    assert_eq!(load.end().await, delivered + site.requests());
    assert!(rig.route().await.failures.is_empty(), "{}", rig.log());
}

#[tokio::test]
async fn a_drain_waits_for_a_body_and_closes_idle_connections_but_leaves_a_websocket() {
    let (rig, site) = (Rig::start(), Site::plain("a").await);
    let mut http = rig.visit(&[site.address], H2).await;
    let mut socket = open_socket(&rig.visitor()).await;
    let (upload, body) = piecemeal();
    let stream = http.send(http.request("POST", "/echo"), body).await.into_body();
    assert_eq!(http.get("/").await.status, 200);
    until(async || site.open_connections() == 2).await;

    rig.serve(vec![rig.l7(NAME, &[])]).await;
    until(async || site.open_connections() == 1).await;
    assert_eq!(rig.drain(site.address, MOMENT).await, 1);
    assert_eq!(rig.drain(free_address(), DEADLINE).await, 0);
    upload.send(piece("the end")).await.unwrap();
    drop(upload);
    assert_eq!(rig.drain(site.address, DEADLINE).await, 0);
    assert_eq!(soon(stream.collect()).await.unwrap().to_bytes(), "the end");
    until(async || site.open_connections() == 0).await;
    assert_echoes(&mut socket).await;

    let request = DrainRequest { backends: vec!["nowhere".into()], patience_millis: 0 };
    assert!(rig.control().await.drain(request).await.unwrap_err().message().contains("host:port"));
}

#[tokio::test]
async fn a_drain_waits_for_a_passed_through_connection_even_after_more_tables() {
    let rig = Rig::start();
    let site = Site::start("a", Some(rig.ca.issue(NAME).server(&[H1], None))).await;
    rig.serve(vec![l4(NAME, &[site.address])]).await;
    let tls = rig.visitor().tls(H1).await.unwrap();
    for routes in [vec![l4(NAME, &[free_address()])], vec![]] {
        rig.set(table(vec![listener(rig.address, routes)])).await;
        assert_eq!(rig.drain(site.address, MOMENT).await, 1);
    }
    drop(tls);
    assert_eq!(rig.drain(site.address, DEADLINE).await, 0);
}

#[tokio::test]
async fn a_request_that_is_still_connecting_follows_the_new_table() {
    let (rig, connected) = (Rig::start(), Arc::new(Notify::new()));
    let tell = connected.clone();
    let mute = tcp_backend(move |tcp, _| {
        tell.notify_one();
        async { drop(read_until_closed(tcp).await) }
    });
    let route = rig.reencrypting(mute.await, &rig.ca);
    rig.serve(vec![route.clone()]).await;
    let site = Site::start("new", Some(rig.ca.issue(NAME).server(&[H1], None))).await;
    let swap = async {
        connected.notified().await;
        rig.serve(vec![leading_to(&route, site.address)]).await
    };
    let mut http = rig.visitor().http(H1).await;
    assert_eq!(tokio::join!(http.post("/", whole("body")), swap).0.saw("site"), ["new"]);
    assert!(rig.route().await.failures.is_empty());
}

#[tokio::test]
async fn an_edges_kept_connections_do_not_keep_an_l4_route_from_draining() {
    let edge = Rig::limited(|limits| limits.secure_reuse = Duration::from_millis(200));
    let (worker, edges) = (Rig::start(), Authority::root("Edges"));
    let start =
        async |protocol| Site::start("a", Some(worker.ca.issue(NAME).server(&[protocol], None))).await;
    let mut site = start(H1).await;
    worker.work(&edges, l4(NAME, &[site.address])).await;
    edge.front(&edges, &[&worker]).await;
    let mut load = Load::start(&edge.visitor()).await;
    for protocol in [H2, H1] {
        load.goes_on().await;
        let old = std::mem::replace(&mut site, start(protocol).await);
        worker.work(&edges, l4(NAME, &[site.address])).await;
        assert_eq!(worker.drain(old.address, DEADLINE).await, 0);
        old.kill().await;
    }
    load.end().await;
}

#[tokio::test]
async fn each_thread_keeps_its_own_connection_and_all_close_when_the_backend_is_dropped() {
    let (rig, site) = (Rig::limited(|limits| limits.workers = 3), Site::plain("a").await);
    rig.serve(vec![rig.l7(NAME, &[site.address])]).await;
    let mut clients = Vec::new();
    for link in ["0", "1", "2"] {
        let mut http = rig.visitor().http(H1).await;
        assert_eq!(http.get("/").await.saw("link"), [link]);
        clients.push(http);
    }
    assert_eq!(site.open_connections(), 3);
    rig.serve(vec![rig.l7(NAME, &[])]).await;
    until(async || site.open_connections() == 0).await;
}
