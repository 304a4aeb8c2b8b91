//! The CPU that a proxy spends on a request: TLS in front, plain HTTP behind.

use std::{
    io::Read,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use mcp_proxy::requests::Pending;
use mcp_testkit::Fleet;
use serde_json::Value;

use crate::{
    http1::{self, Certificate},
    peers::proxies::{self, BACKEND, BODY_BYTES},
    process::cpu_time,
    report::{Report, Target},
    sampling::{Samples, Size, wait},
};

/// Ours, nginx's and Caddy's.
const PORTS: [u16; 3] = [8441, 8442, 8443];
/// Long enough that the handshakes at its start count for next to nothing.
const TURN: Duration = Duration::from_secs(3);

fn check_page(certificate: &Certificate, port: u16) -> Result<()> {
    let mut body = [0; BODY_BYTES];
    http1::open(certificate.connect(port)?, "GET /", "", &Value::Null)?.read_exact(&mut body)?;
    ensure!(body == [b'b'; BODY_BYTES], "it is not the backend's page");
    Ok(())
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

pub fn run(size: &Size, report: &mut Report) -> Result<()> {
    let (certificate, _backend, fleet) = (Certificate::make()?, proxies::backend()?, Fleet::of_processes());
    let listener = format!("127.0.0.1:{}", PORTS[0]);
    let pair = ["--tls-cert", Certificate::CHAIN, "--tls-key", Certificate::KEY];
    fleet
        .mcp(
            &[&["route", "add", &listener, "localhost", BACKEND, "--mode=l7", "--node=worker"][..], &pair]
                .concat(),
        )
        .ok();
    let (nginx, caddy) = (proxies::nginx(PORTS[1])?, proxies::caddy(PORTS[2])?);
    for port in PORTS {
        wait(&format!("the proxy on port {port}"), || check_page(&certificate, port))?;
        proxies::load(port, TURN)?;
    }

    let processes = [vec![fleet.pid("worker/proxy")], nginx.with_children()?, caddy.with_children()?];
    let [mut costs, mut rates] = <[[Samples; 3]; 2]>::default();
    for _ in 0..size.of(5) {
        for (index, pids) in processes.iter().enumerate() {
            let used = || pids.iter().copied().map(cpu_time).sum::<Result<Duration>>();
            let before = used()?;
            let requests = proxies::load(PORTS[index], TURN)?;
            costs[index].push((used()? - before).as_secs_f64() * 1e6 / requests);
            rates[index].push(requests / TURN.as_secs_f64());
        }
    }
    let (work, [ours, nginx, caddy]) = ("Proxy, l7: CPU for each request", costs.map(|it| it.median()));
    report.against(work, "µs", ours, ("nginx", nginx), Target::AtMostTimes(1.0));
    report.against(work, "µs", ours, ("Caddy", caddy), Target::Part(3));
    report.alone(
        "Proxy, l7: the share of that which counts and lists it",
        "%",
        100.0 * cost_of_counting() / ours,
        Target::Under(3.0),
    );
    let [ours, nginx, caddy] = rates.map(|it| it.median());
    report.note(format!(
        "`proxy`: requests a second, sharing the cores with the load and the backend: MCP {ours:.0}, nginx \
         {nginx:.0}, Caddy {caddy:.0}."
    ));
    Ok(())
}
