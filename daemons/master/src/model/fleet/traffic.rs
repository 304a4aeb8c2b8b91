//! Each service's traffic, as the nodes that count it have last reported.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use mcp_proto::{
    internal::TrafficReport,
    names::NodeName,
    v1::{ServiceInfo, Traffic},
};

use super::Fleet;

/// The rate is of the last 15 s, and is reported every 5 s.
const REFUSALS_LINGER: Duration = Duration::from_secs(25);

impl Fleet {
    pub(super) fn take_traffic(&mut self, name: &NodeName, report: TrafficReport) {
        let Some(node) = self.nodes.get_mut(name) else { return };
        let before = std::mem::replace(&mut node.traffic, report.routes);
        node.traffic.sort_by(|a, b| a.service.cmp(&b.service));
        let services = BTreeSet::from_iter(before.iter().chain(&node.traffic).map(|it| it.service.clone()));
        for service in services {
            self.sum_traffic(&service);
            self.counted.insert(service);
        }
    }

    fn reports_of<'a>(&'a self, service: &'a str) -> impl Iterator<Item = &'a ServiceInfo> {
        self.nodes.values().filter_map(move |node| node.reports.get(service)?.info.as_ref())
    }

    fn sum_traffic(&mut self, service: &str) {
        let shares = self.nodes.values().flat_map(|node| {
            let first = node.traffic.partition_point(|it| it.service.as_str() < service);
            node.traffic[first..].iter().take_while(|it| it.service == service)
        });
        let mut traffic = Traffic::of(service, shares, self.policy.error_rate);
        if !traffic.failing {
            self.refused_at.remove(service);
        } else if !service.is_empty() {
            let running = self.reports_of(service).filter(|info| info.active).map(|info| info.revision).max();
            let since = self
                .traffic
                .get(service)
                .map(|it| it.failing_since_revision)
                .filter(|it| *it > 0)
                .or(running);
            traffic.failing_since_revision = since.unwrap_or_default();
            if running.is_none() {
                self.refused_at.insert(service.into(), Instant::now());
            }
            // One that is stopped is meant to refuse. Old errors say nothing of what has been started since.
            let fails_now = traffic.errors_per_second > 0.0;
            traffic.failing = match self.refused_at.get(service) {
                Some(then) => then.elapsed() > REFUSALS_LINGER && fails_now,
                None => running == since || fails_now,
            };
            let is_failing = traffic.failing;
            traffic.routes.iter_mut().for_each(|route| route.failing &= is_failing);
        }
        match traffic.routes.is_empty() {
            true => self.traffic.remove(service),
            false => self.traffic.insert(service.into(), traffic),
        };
    }
}
