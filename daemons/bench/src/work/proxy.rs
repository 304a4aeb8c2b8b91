//! The CPU that a proxy spends on a request.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mcp_proxy::requests::Pending;
use mcp_testkit::Fleet;

use crate::{
    http1::Certificate,
    load::{Client, Page},
    peers::proxies::{self, BACKEND, BODY_BYTES},
    process::cpu_time,
    report::{Report, Target},
    sampling::{Samples, Size, wait},
};

const OURS: u16 = 8441;
const NGINX: u16 = 8442;
const CADDY: u16 = 8444;
const NGINX_EDGE: u16 = 8445;
const OUR_STREAM: u16 = 8446;
const NGINX_STREAM: u16 = 8447;
const PUBLIC_NAME: &str = "site.example.test";
/// Long enough that the handshakes at its start count for next to nothing.
const TURN: Duration = Duration::from_secs(3);

/// A way to the backend, and the processes that are on it.
struct Way {
    address: String,
    origin: String,
    pids: Vec<u32>,
}

impl Way {
    fn local(scheme: &str, port: u16, pids: Vec<u32>) -> Self {
        Self { address: format!("127.0.0.1:{port}"), origin: format!("{scheme}://localhost:{port}"), pids }
    }

    fn page(&self, path: &str) -> Page {
        Page { address: self.address.clone(), url: format!("{}{path}", self.origin) }
    }

    fn cpu_time(&self) -> Result<Duration> {
        self.pids.iter().copied().map(cpu_time).sum()
    }
}

/// The microseconds of CPU for each request, on each way. They take turns.
fn costs<const N: usize>(size: &Size, client: Client, path: &str, ways: [&Way; N]) -> Result<[f64; N]> {
    for page in ways.map(|way| way.page(path)) {
        wait(&page.url, || client.load(&page, Duration::from_secs(1)))?;
    }
    let mut costs = ways.map(|_| Samples::default());
    for _ in 0..size.of(5) {
        for (way, samples) in ways.iter().zip(&mut costs) {
            let before = way.cpu_time()?;
            let requests = client.load(&way.page(path), TURN)?;
            samples.push((way.cpu_time()? - before).as_secs_f64() * 1e6 / requests);
        }
    }
    Ok(costs.map(|it| it.median()))
}

/// In microseconds. The proxy's own code in a loop, since 3% is less than two runs under load differ by.
fn cost_of_counting() -> f64 {
    const ROUNDS: u32 = 2_000_000;
    let (requests, request, began) = (Default::default(), http::Request::new(()), Instant::now());
    for _ in 0..ROUNDS {
        let mut pending = Pending::new(&requests, [127, 0, 0, 1].into(), &request);
        pending.answer(http::StatusCode::OK);
        pending.add_bytes(BODY_BYTES);
    }
    began.elapsed().as_secs_f64() * 1e6 / f64::from(ROUNDS)
}

/// With the backend as a service on the worker, and a route to it that has the peers' certificate.
fn fleet() -> Result<Fleet> {
    let fleet = Fleet::of_processes();
    let backend = fleet.component("web", &proxies::backend()?);
    let routes = format!(
        "routes = [{{ name = 'web', port = 8443, mode = 'l7', hostname = '{PUBLIC_NAME}', public = true }},
                   {{ name = 'stream', port = {OUR_STREAM}, mode = 'tcp' }}]"
    );
    fleet.deploy("site", &format!("node = 'worker'\n{backend}{routes}"));
    let add =
        ["route", "add", &format!("127.0.0.1:{OURS}"), "localhost", BACKEND, "--mode=l7", "--node=worker"];
    fleet.mcp(&[&add[..], &["--tls-cert", Certificate::CHAIN, "--tls-key", Certificate::KEY]].concat()).ok();
    Ok(fleet)
}

pub fn run(size: &Size, report: &mut Report) -> Result<()> {
    Certificate::make()?;
    let fleet = fleet()?;
    let daemons = [
        proxies::nginx(NGINX, "http", BACKEND)?,
        proxies::nginx(NGINX_EDGE, "https", &format!("127.0.0.1:{NGINX}"))?,
        proxies::nginx_stream(NGINX_STREAM)?,
    ];
    let caddy = proxies::caddy(CADDY)?;
    let [nginx, nginx_edge, nginx_stream] =
        daemons.each_ref().map(|it| wait("nginx's workers", || it.with_workers()));
    let (nginx, worker) = (Way::local("https", NGINX, nginx?), fleet.pid("worker/proxy"));
    let one_hop = [&Way::local("https", OURS, vec![worker]), &nginx];
    let edge = Way {
        address: fleet.summary["edge"].as_str().context("the fleet has no edge")?.into(),
        origin: format!("https://{PUBLIC_NAME}"),
        pids: vec![fleet.pid("edge/proxy"), worker],
    };
    let two_hops = [&edge, &Way::local("https", NGINX_EDGE, [nginx_edge?, nginx.pids.clone()].concat())];
    let address =
        format!("{}:{OUR_STREAM}", fleet.node("worker")["ip"].as_str().context("the worker has no address")?);
    let stream = Way { origin: format!("http://{address}"), address, pids: vec![worker] };
    let streams = [&stream, &Way::local("http", NGINX_STREAM, nginx_stream?)];

    let caddy = Way::local("https", CADDY, vec![caddy.pid()]);
    let [ours, nginx, caddy] = costs(size, Client::Wrk, "/", [one_hop[0], one_hop[1], &caddy])?;
    let work = "Proxy, CPU for each request: HTTP/1.1";
    report.against(work, "µs", ours, ("nginx", nginx), Target::AtMostTimes(0.9));
    report.against(work, "µs", ours, ("Caddy", caddy), Target::Part(3));
    let share = 100.0 * cost_of_counting() / ours;
    report.alone("Proxy: the share of that which counts and lists it", "%", share, Target::Under(3.0));

    for (work, client, path, ways, most) in [
        ("HTTP/2", Client::H2load, "/", one_hop, 0.9),
        ("HTTP/1.1 through edge and worker", Client::H2loadOnHttp1, "/", two_hops, 1.0),
        ("HTTP/2 through edge and worker", Client::H2load, "/", two_hops, 1.0),
        ("a new TLS connection", Client::NewConnections, "/", one_hop, 1.0),
        ("1 MB", Client::Wrk, "/large", one_hop, 1.0),
        ("a `tcp` route", Client::Wrk, "/", streams, 1.0),
        ("1 MB on a `tcp` route", Client::Wrk, "/large", streams, 1.0),
    ] {
        let [ours, nginx] = costs(size, client, path, ways)?;
        let work = format!("Proxy, CPU for each request: {work}");
        report.against(&work, "µs", ours, ("nginx", nginx), Target::AtMostTimes(most));
    }
    Ok(())
}
