use std::time::{Duration, Instant};

use http::HeaderMap;
use http_body_util::BodyExt;
use hyper::body::Frame;
use nix::sched::{CloneFlags, unshare};
use tokio::time::sleep;

use super::rig::*;
use crate::config::Limits;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    L4,
    L7,
}

/// An edge in front of two workers. The first has the first turn.
struct Fleet {
    edge: Rig,
    workers: [Rig; 2],
    edges: Authority,
    mode: Mode,
}

impl Fleet {
    async fn start(mode: Mode) -> (Self, [Site; 2]) {
        Self::behind(Rig::start(), mode).await
    }

    async fn behind(edge: Rig, mode: Mode) -> (Self, [Site; 2]) {
        let (workers, edges) = ([Rig::start(), Rig::start()], Authority::root("Edges"));
        let fleet = Self { edge, workers, edges, mode };
        let sites = [fleet.run(0).await, fleet.run(1).await];
        fleet.forget().await;
        (fleet, sites)
    }

    async fn run(&self, replica: usize) -> Site {
        let worker = &self.workers[replica];
        let tls = (self.mode == Mode::L4).then(|| worker.ca.issue(NAME).server(&[H2, H1], None));
        let site = Site::start(["a", "b"][replica], tls).await;
        let route = match self.mode {
            Mode::L4 => l4(NAME, &[site.address]),
            Mode::L7 => worker.l7(NAME, &[site.address]),
        };
        worker.work(&self.edges, route).await;
        site
    }

    /// Makes the edge meet the workers anew.
    async fn forget(&self) {
        self.edge.serve(vec![self.edge.l7(NAME, &[])]).await;
        self.edge.front(&self.edges, &self.workers.each_ref()).await;
    }
}

#[tokio::test]
async fn a_dead_replica_costs_no_request_and_gets_its_turn_back() {
    for mode in [Mode::L7, Mode::L4] {
        let (fleet, [a, b]) = Fleet::start(mode).await;
        let mut http = fleet.edge.visitor().http(H1).await;
        for site in ["a", "b"] {
            assert_eq!(http.get("/").await.saw("site"), [site]);
        }
        a.kill().await;
        // The proxies hear of it a moment later, and a request until then is in flight.
        assert_eq!(http.get("/").await.saw("site"), ["b"]);
        let before = b.requests();
        let mut load = Load::start(&fleet.edge.visitor()).await;
        load.goes_on().await;
        assert_eq!(load.end().await, b.requests() - before);
        let failures = fleet.edge.route().await.failures;
        assert_eq!(failures.values().sum::<u64>(), 1, "only the first client tried it: {failures:?}");

        let a = fleet.run(0).await;
        until(async || http.post("/", whole("body")).await.saw("site") == ["a"]).await;
        assert_eq!(a.requests(), 1, "probes are not requests");
    }
}

#[tokio::test]
async fn what_a_worker_cannot_deliver_goes_whole_to_the_next() {
    let (fleet, [a, b]) = Fleet::start(Mode::L7).await;
    a.kill().await;
    let (visitor, first) = (fleet.edge.visitor(), &fleet.workers[0]);
    for protocol in [H1, H2] {
        for length in [0, 10, 3_000_000] {
            fleet.forget().await;
            let (served, delivered) = (first.route().await.served, b.requests());
            let text: String = std::iter::repeat_with(fastrand::alphanumeric).take(length).collect();
            let page = visitor.http(protocol).await.post("/echo", whole(text.clone())).await;
            assert!(page.text == text, "{} of {length} bytes, status {}", page.text.len(), page.status);
            assert_eq!((first.route().await.served, b.requests()), (served + 1, delivered + 1));
        }
    }
    fleet.forget().await;
    assert_echoes(&mut open_socket(&visitor).await).await;

    // A hold that comes to nothing, by when the whole body has left the edge.
    let route = first.l7(NAME, &[]);
    first.work(&fleet.edges, held(&route, 1)).await;
    fleet.forget().await;
    let (mut http, (upload, body)) = (visitor.http(H2).await, piecemeal());
    tokio::spawn(async move {
        upload.send(piece("message")).await.unwrap();
        let trailers = HeaderMap::from_iter([("sum".parse().unwrap(), 5.into())]);
        upload.send(Frame::trailers(trailers)).await.unwrap();
    });
    let call = http.request("POST", "/echo").header("content-type", "application/grpc");
    let echo = soon(http.send(call, body).await.collect()).await.unwrap();
    assert_eq!(echo.trailers().unwrap()["sum"], "5");
    assert_eq!(echo.to_bytes(), "message");

    b.kill().await;
    let page = http.get("/").await;
    assert!(page.error().0 >= 502 && !page.headers.contains_key("mcp-undelivered"), "{page:?}");
}

#[tokio::test]
async fn a_request_that_an_application_saw_is_not_sent_again_whatever_it_says() {
    for mode in [Mode::L7, Mode::L4] {
        let (fleet, [a, b]) = Fleet::start(mode).await;
        let mut http = fleet.edge.visitor().http(H2).await;
        let page = http.post("/forge", whole("body")).await;
        assert_eq!((page.status, page.headers.get("mcp-undelivered")), (502, None));
        assert_eq!((a.requests(), b.requests()), (1, 0));

        let page = http.fetch(http.request("GET", "/").header("mcp-probe", "1")).await;
        assert_eq!((page.saw("site"), page.saw("mcp-probe")), (vec!["b"], vec![]));

        let kill = async {
            until(async || a.requests() == 2).await;
            a.kill().await;
        };
        assert_eq!(tokio::join!(http.post("/never", whole("body")), kill).0.status, 502);
        assert_eq!(b.requests(), 1);
    }
}

#[test]
#[ignore = "needs root and nftables"]
fn a_node_that_is_cut_off_silently_fails_only_what_was_in_flight() {
    // The namespace is the thread's, and that of the threads it starts.
    let apart = |mode| {
        std::thread::spawn(move || {
            unshare(CloneFlags::CLONE_NEWNET).expect("this test needs root; run deploy/test");
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.unwrap().block_on(cut_off_and_heal(mode));
        })
    };
    for thread in [Mode::L7, Mode::L4].map(apart) {
        thread.join().unwrap();
    }
}

async fn cut_off_and_heal(mode: Mode) {
    shell("ip link set lo up").await;
    shell("nft 'add table ip faults; add chain ip faults cut { type filter hook input priority 0; }'").await;
    let edge = Rig::limited(|limits| limits.head_start = Limits::default().head_start);
    let (fleet, [a, b]) = Fleet::behind(edge, mode).await;
    let (visitor, ip) = (fleet.edge.visitor(), fleet.workers[0].address.ip());
    let cut = async || {
        let rules = ["daddr", "saddr"].map(|end| format!("add rule ip faults cut ip {end} {ip} drop"));
        shell(&format!("nft '{}'", rules.join("; "))).await;
        // What starts in the instant of the cut counts as in flight.
        sleep(Duration::from_millis(10)).await;
    };
    let heal = async || {
        shell("nft flush chain ip faults cut").await;
        let mut http = visitor.http(H1).await;
        until(async || http.post("/", whole("body")).await.saw("site") == ["a"]).await;
    };
    let timed = async |method| {
        let (mut http, began) = (visitor.http(H2).await, Instant::now());
        let body = whole(if method == "POST" { "body" } else { "" });
        assert_eq!(Page::read(http.send(http.request(method, "/"), body).await).await.saw("site"), ["b"]);
        let took = began.elapsed();
        assert!(took < fleet.edge.config.limits.connect_timeout, "{method} took {took:?}");
    };
    // First with no connection to it, and then with kept ones.
    for method in ["POST", "POST", "GET"] {
        cut().await;
        let before = b.requests();
        tokio::join!(timed(method), timed(method), timed(method), timed(method));
        assert_eq!(b.requests(), before + 4);
        heal().await;
    }

    let (mut http, before) = (visitor.http(H1).await, a.requests());
    assert_eq!(http.get("/").await.saw("site"), ["b"]);
    let meanwhile = async {
        until(async || a.requests() > before).await;
        cut().await;
        let before = b.requests();
        let mut load = Load::start(&visitor).await;
        load.goes_on().await;
        before + load.end().await
    };
    let (in_flight, delivered) = tokio::join!(http.post("/never", whole("body")), meanwhile);
    assert_eq!((in_flight.error(), b.requests()), ((504, "connection_timeout"), delivered));
}
