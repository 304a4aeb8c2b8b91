use std::time::{Duration, Instant};

use mcp_proto::duration::Period;
use tokio::{io::AsyncWriteExt, time::sleep};

use super::rig::*;

#[tokio::test]
async fn twenty_backends_recreated_on_one_port_under_load_fail_no_request() {
    let (edge, worker, edges) = (Rig::start(), Rig::start(), Authority::root("Edges"));
    let address = free_address();
    let (mut site, route) = (Site::at(address, "a", None).await, worker.l7(NAME, &[address]));
    worker.work(&edges, route.clone()).await;
    edge.front(&edges, &[&worker]).await;
    let (mut load, mut delivered) = (Load::start(&edge.visitor()).await, 0);
    for _ in 0..20 {
        load.goes_on().await;
        worker.work(&edges, held(&route, 30)).await;
        assert_eq!(worker.drain(address, DEADLINE).await, 0);
        delivered += site.requests();
        site.kill().await;
        site = Site::at(address, "a", None).await;
        worker.work(&edges, route.clone()).await;
    }
    assert_eq!(load.end().await, delivered + site.requests());
    assert!(worker.route().await.failures.is_empty(), "{}", worker.log());
}

#[tokio::test]
async fn a_hold_fails_its_requests_when_the_time_is_up_or_it_ends_with_no_backend() {
    let rig = Rig::start();
    let route = rig.l7(NAME, &[]);
    rig.serve(vec![held(&route, 1)]).await;
    let (mut http, began) = (rig.visitor().http(H1).await, Instant::now());
    // Tables that keep coming don't start the time again.
    let renew = async {
        for service in 0.. {
            let route = mcp_proto::store::ProxyRoute { service: format!("s{service}"), ..held(&route, 1) };
            rig.serve(vec![route]).await;
            sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::select! {
        page = http.get("/") => assert_eq!(page.error(), (503, "destination_unavailable")),
        () = renew => {}
    }
    assert!(began.elapsed() >= Duration::from_secs(1));

    rig.serve(vec![held(&route, 600)]).await;
    let end = async {
        rig.has_served(2).await;
        rig.serve(vec![route.clone()]).await
    };
    assert_eq!(tokio::join!(http.get("/"), end).0.error(), (503, "destination_unavailable"));
}

#[tokio::test]
async fn only_so_many_wait_and_one_that_leaves_frees_its_place() {
    let rig = Rig::limited(|limits| limits.most_held = 1);
    let (site, route) = (Site::plain("a").await, rig.l7(NAME, &[]));
    rig.serve(vec![held(&route, 600), held(&l4(OTHER, &[]), 600)]).await;
    let open = async || rig.status().await.listeners[0].active_connections;
    let mut turned_away = rig.visitor().http(H1).await;
    let post =
        format!("POST / HTTP/1.1\r\nhost: {NAME}\r\ncontent-length: 90000\r\n\r\n{}", "x".repeat(40_000));
    for request in [format!("GET / HTTP/1.1\r\nhost: {NAME}\r\n\r\n"), post] {
        let (mut tls, served) = (rig.visitor().tls(H1).await.unwrap(), rig.route().await.served);
        tls.write_all(request.as_bytes()).await.unwrap();
        rig.has_served(served + 1).await;
        assert_eq!(turned_away.get("/").await.error(), (503, "connection_limit_reached"));
        drop(tls);
        until(async || open().await == 1).await;
    }
    let passed = rig.visitor().asking_for(OTHER);
    tokio::select! {
        _ = passed.tls(H1) => panic!("the connection was not held"),
        () = until(async || rig.status().await.listeners[0].routes[1].served == 1) => {}
    }
    until(async || open().await == 1).await;

    let served = rig.route().await.served;
    let resume = async {
        rig.has_served(served + 1).await;
        rig.serve(vec![leading_to(&route, site.address)]).await
    };
    let (page, _) = tokio::join!(turned_away.post("/", whole(vec![b'x'; 300_000])), resume);
    assert_eq!((page.saw("received"), site.requests()), (vec!["300000"], 1));
}

#[tokio::test]
async fn an_edge_waits_out_a_workers_hold_in_either_mode() {
    let brief = Duration::from_millis(250);
    let check = async |is_passed: bool| {
        let edge = Rig::limited(|limits| {
            (limits.connect_timeout, limits.response_timeout) = (brief, Period(4 * brief))
        });
        let (worker, edges) = (Rig::start(), Authority::root("Edges"));
        let site = Site::start("a", is_passed.then(|| worker.ca.issue(NAME).server(&[H2], None))).await;
        let route = if is_passed { l4(NAME, &[site.address]) } else { worker.l7(NAME, &[site.address]) };
        worker.work(&edges, held(&route, 30)).await;
        edge.front(&edges, &[&worker]).await;
        let resume = async {
            worker.has_served(1).await;
            // The edge's own limits must pass.
            sleep(5 * brief).await;
            worker.work(&edges, route).await;
        };
        let mut http = edge.visitor().http(H2).await;
        assert_eq!(tokio::join!(http.post("/", whole("body")), resume).0.saw("received"), ["4"]);
    };
    tokio::join!(check(false), check(true));
}
