//! Traffic as Prometheus sees it. Every label comes from the table, and none from a client.

use std::{
    convert::Infallible,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use http::StatusCode;
use mcp_chassis::{
    config::MetricsSection,
    metrics::{self, Family, Labels, Page},
};

use crate::{
    client::Shared,
    failure::Tally,
    responses::{BOUNDS, CLASSES},
    route::{Handling, Route},
};

/// Runs from a request's head to its response's.
pub struct Stopwatch(Arc<Tally>, Instant);

impl Stopwatch {
    /// `None` while metrics are off, so that a request then pays for no clock and no count.
    pub fn start(shared: &Shared, route: &Route) -> Option<Self> {
        shared.is_measured.then(|| Self(route.tally.clone(), Instant::now()))
    }

    pub fn stop(self, status: StatusCode) {
        let (responses, delay) = (self.0.responses.get_or_init(Box::default), self.1.elapsed());
        // RFC 9110 has a status beyond 599 taken as a 5xx.
        responses.by_class[usize::from(status.as_u16() / 100).clamp(1, CLASSES.len()) - 1]
            .fetch_add(1, Relaxed);
        responses.by_delay[BOUNDS.partition_point(|bound| *bound < delay.as_secs_f64())]
            .fetch_add(1, Relaxed);
        responses.microseconds.fetch_add(delay.as_micros() as u64, Relaxed);
    }
}

pub async fn keep(section: &MetricsSection, shared: &Shared) -> Infallible {
    metrics::serve(section, || async { Ok(page(shared)) }).await
}

type Labelled<'a> = (Vec<(&'static str, &'a str)>, &'a Route);

fn and<'a>(labels: &Labels<'a>, name: &'static str, value: &'a str) -> Vec<(&'static str, &'a str)> {
    [labels, &[(name, value)]].concat()
}

fn page(shared: &Shared) -> Page {
    let (mut page, table) = (Page::new("mcp_proxy"), shared.table.load_full());
    let listeners = Vec::from_iter(table.listeners());
    let (mut routes, mut hosts) = (Vec::new(), Vec::new());
    for (address, listener) in &listeners {
        for (name, route) in listener.named_routes() {
            let mut labels = vec![("listener", *address), ("hostname", name), ("service", route.service())];
            labels.extend(Some(("path", route.path())).filter(|(_, path)| !path.is_empty()));
            routes.push((labels, route));
            hosts.push(listener.host(name));
        }
    }

    page.gauge("open_connections", "Clients' connections that are open.").add(&[], shared.open());
    page.gauge("max_connections", "How many may be open.").add(&[], shared.limits.max_connections);
    page.counter("accepted_connections_total", "Clients' connections.").add(&[], shared.accepted());
    let mut passed = page.counter(
        "passed_connections_total",
        "Connections to an l4 or tcp route, and clients of a udp route.",
    );
    for (labels, route) in routes.iter().filter(|(_, route)| matches!(route.handling, Handling::Pass(..))) {
        passed.add(labels, route.tally.served.load(Relaxed));
    }
    add_responses(&mut page, &routes);

    let mut failures = page.counter("failures_total", "Failures, even those that another backend made good.");
    add_failures(&mut failures, &[], &shared.tally);
    listeners
        .iter()
        .for_each(|(at, listener)| add_failures(&mut failures, &[("listener", at)], &listener.tally));
    routes.iter().for_each(|(labels, route)| add_failures(&mut failures, labels, &route.tally));

    let mut backends = page.gauge("usable_backends", "A route's backends, less those that are passed over.");
    for (labels, route) in &routes {
        let all = route.backends().into_iter().flat_map(|backends| &backends.all);
        backends.add(labels, all.filter(|backend| !backend.is_benched()).count());
    }
    let mut expiries =
        page.gauge("certificate_expiry_timestamp_seconds", "When a route's certificate expires.");
    for ((labels, _), host) in routes.iter().zip(hosts) {
        if let Some(expiry) = host.and_then(|it| metrics::expiry(&it.terminated()?.certificate.describe()?)) {
            expiries.add(labels, expiry);
        }
    }
    page
}

fn add_failures(family: &mut Family, labels: &Labels, tally: &Tally) {
    tally.failures().iter().for_each(|(cause, count)| family.add(&and(labels, "cause", cause), count));
}

fn add_responses(page: &mut Page, routes: &[Labelled]) {
    let terminated = routes.iter().filter(|(_, route)| route.is_http());
    let all = terminated.map(|(labels, route)| (labels, route.tally.responses.get_or_init(Box::default)));

    let mut requests =
        page.counter("requests_total", "Answered requests to an l7 route, by class of status.");
    for (labels, responses) in all.clone() {
        for (class, count) in CLASSES.iter().zip(&responses.by_class) {
            requests.add(&and(labels, "code", class), count.load(Relaxed));
        }
    }
    let mut delays = page.histogram("response_delay_seconds", "From a request's head to its response's.");
    let bounds = Vec::from_iter(BOUNDS.iter().map(f64::to_string).chain(["+Inf".into()]));
    for (labels, responses) in all {
        let mut so_far = 0;
        for (bound, count) in bounds.iter().zip(&responses.by_delay) {
            so_far += count.load(Relaxed);
            delays.add_part("_bucket", &and(labels, "le", bound), so_far);
        }
        delays.add_part("_sum", labels, responses.microseconds.load(Relaxed) as f64 / 1e6);
        delays.add_part("_count", labels, so_far);
    }
}
