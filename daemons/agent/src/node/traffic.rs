//! What the node's proxy has counted lately. No I/O.

use std::collections::{BTreeMap, VecDeque};

use mcp_proto::{
    internal::{RouteCounts, RouteTraffic, TakenCounts, TrafficReport},
    v1::RequestCounts,
};

use crate::figures::PERIOD;

/// These two are in periods.
const RECENT: usize = 3;
const LONGEST: usize = 60;
/// A quiet route is judged by this many of its last requests.
const ENOUGH: u64 = 20;
const TREND: usize = 8;

#[derive(Default)]
struct Window {
    /// Of the period under way.
    open: RequestCounts,
    /// Newest first.
    periods: VecDeque<RequestCounts>,
}

#[derive(Default)]
pub struct Meter {
    /// By service and hostname.
    windows: BTreeMap<(String, String), Window>,
    /// By service, since the agent started.
    pub totals: BTreeMap<String, RequestCounts>,
}

impl Meter {
    pub fn take(&mut self, TakenCounts { routes, millis }: TakenCounts) {
        // What piled up while the agent was away must not pass for one period's.
        let periods = (millis / (2000 * PERIOD as u64)).saturating_mul(2).max(1);
        for RouteCounts { service, hostname, counts } in routes {
            let mut counts = counts.unwrap_or_default();
            for count in counts.by_delay.iter_mut().chain([&mut counts.requests, &mut counts.errors]) {
                *count = count.div_ceil(periods);
            }
            self.totals.entry(service.clone()).or_default().add(&counts);
            self.windows.entry((service, hostname)).or_default().open.add(&counts);
        }
    }

    /// Returns each service's counts in the period that this ends.
    pub fn end_period(&mut self) -> BTreeMap<String, RequestCounts> {
        let mut ended = BTreeMap::<_, RequestCounts>::new();
        self.windows.retain(|(service, _), Window { open, periods }| {
            if open.requests > 0 {
                ended.entry(service.clone()).or_default().add(open);
            }
            periods.truncate(LONGEST - 1);
            periods.push_front(std::mem::take(open));
            periods.iter().any(|period| period.requests > 0)
        });
        ended
    }

    pub fn report(&self) -> TrafficReport {
        let route = |((service, hostname), Window { periods, .. }): (&(String, String), &Window)| {
            let mut latest = RequestCounts::sum(periods.iter().take(RECENT));
            let seconds = (periods.len().clamp(1, RECENT) as i64 * PERIOD) as f64;
            let (requests_per_second, errors_per_second) =
                (latest.requests as f64 / seconds, latest.errors as f64 / seconds);
            for older in periods.iter().skip(RECENT) {
                if latest.requests < ENOUGH {
                    latest.add(older);
                }
            }
            let requests_in = |step: usize| {
                periods.iter().skip(step * RECENT).take(RECENT).map(|it| it.requests).sum::<u64>()
            };
            let trend =
                (0..TREND).rev().map(|step| requests_in(step).try_into().unwrap_or(u32::MAX)).collect();
            RouteTraffic {
                service: service.clone(),
                hostname: hostname.clone(),
                requests_per_second,
                errors_per_second,
                latest: Some(latest),
                trend,
            }
        };
        TrafficReport { routes: self.windows.iter().map(route).collect() }
    }
}

#[cfg(test)]
#[test]
fn a_busy_route_is_judged_by_its_last_seconds_and_a_quiet_one_by_its_last_requests() {
    let mut meter = Meter::default();
    let mut after = |periods: usize, requests, errors, millis| {
        for _ in 0..periods {
            let counts = Some(RequestCounts { requests, errors, by_delay: Vec::new() });
            meter
                .take(TakenCounts { routes: vec![RouteCounts { counts, ..RouteCounts::default() }], millis });
            meter.end_period();
        }
        meter
            .report()
            .routes
            .pop()
            .map(|it| (it.requests_per_second, it.latest.map(|it| (it.requests, it.errors))))
    };
    assert_eq!(after(9, 100, 100, 5000), Some((20.0, Some((300, 300)))));
    assert_eq!(after(3, 100, 0, 5000), Some((20.0, Some((300, 0)))));
    assert_eq!(after(1, 72_000, 0, 3_600_000), Some((20.0, Some((300, 0)))));
    assert_eq!(after(30, 1, 1, 5000), Some((0.2, Some((20, 20)))));
    assert_eq!(after(LONGEST, 0, 0, 5000), None);
}
