//! Taking in what nodes say, and noting which rows that changes.

use std::{
    collections::BTreeSet,
    mem::take,
    net::IpAddr,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use mcp_proto::{
    dial::Address,
    internal::{NodeUpdate, RoutingReport, ServiceReport, ServiceUsage},
    names::{NodeName, ServiceName},
    text::printable,
    v1::NodeResources,
};

use super::Fleet;
use crate::model::{
    events,
    node::{Absence, Link, NodeState},
};

/// An agent that is back within this was only restarted, which is no event.
const RESTART_TAKES: Duration = Duration::from_secs(5);

fn is_newly_lost(node: &NodeState) -> bool {
    node.absence == Absence::Untold && node.down_since.is_some_and(|since| since.elapsed() >= RESTART_TAKES)
}

impl Fleet {
    pub fn has_untold_losses(&self) -> bool {
        self.nodes.values().any(is_newly_lost)
    }

    pub fn tell_losses(&mut self) {
        for (name, node) in self.nodes.iter_mut().filter(|(_, node)| is_newly_lost(node)) {
            node.absence = Absence::Told;
            self.touched.events.push(events::of_link(name, &node.link));
        }
    }

    /// False if there is no such node.
    pub fn heartbeat(&mut self, name: &NodeName, resources: NodeResources, now: Timestamp) -> bool {
        let Some(node) = self.nodes.get_mut(name) else { return false };
        let is_routine = node.is_vouched_for && node.link == Link::Up;
        (node.resources, node.record.last_heartbeat) = (Some(resources), Some(now));
        (node.is_vouched_for, node.heartbeats_lapse) =
            (true, Some(Instant::now() + node.heartbeat_interval * 3));
        if is_routine { &mut self.beating } else { &mut self.touched.nodes }.insert(name.clone());
        true
    }

    pub fn has_untold_figures(&self) -> bool {
        !self.measured.is_empty() || !self.counted.is_empty() || !self.beating.is_empty()
    }

    pub fn tell_figures(&mut self) {
        self.touched.figures.append(&mut take(&mut self.measured));
        self.touched.traffic.append(&mut take(&mut self.counted));
        self.touched.nodes.append(&mut take(&mut self.beating));
    }

    /// The node has answered at `address` with this first update.
    pub fn mark_up(&mut self, name: &NodeName, address: Address, ip: Option<IpAddr>, snapshot: NodeUpdate) {
        if let Some(node) = self.nodes.get_mut(name) {
            (node.ip, node.address_in_use, node.published_through) = (ip.or(node.ip), Some(address), 0);
            (node.told_addresses, node.told_peers) = (0, 0);
        }
        self.absorb(name, snapshot);
        self.set_link(name, Link::Up);
    }

    /// Returns how long the node's heartbeats still vouch for it.
    pub fn mark_down(&mut self, name: &NodeName, why: String, answers_probes: bool) -> Option<Duration> {
        let node = self.nodes.get_mut(name)?;
        let was_up = node.link == Link::Up;
        node.heartbeats_lapse.take_if(|_| was_up);
        let lapse = node.heartbeats_lapse.and_then(|lapse| lapse.checked_duration_since(Instant::now()));
        node.is_vouched_for = answers_probes || lapse.is_some();
        let last_heard = match node.link {
            Link::Down { last_heard, .. } => last_heard,
            Link::Untried | Link::Up => node.record.last_heartbeat.or(was_up.then(Timestamp::now)),
        };
        self.touched.nodes.insert(name.clone());
        self.set_link(name, Link::Down { why, last_heard });
        self.take_traffic(name, Default::default());
        lapse
    }

    /// False if that is no news.
    pub fn set_link(&mut self, name: &NodeName, link: Link) -> bool {
        let Some(node) = self.nodes.get_mut(name).filter(|node| node.link != link) else { return false };
        // A node that is slower to start than the master was never lost. One that stays away is an alert.
        match (&link, node.absence) {
            (Link::Up, Absence::Told) => self.touched.events.push(events::of_link(name, &link)),
            (Link::Down { .. }, _) if node.link == Link::Up => node.absence = Absence::Untold,
            _ => {}
        }
        if link == Link::Up {
            node.absence = Absence::None;
        }
        node.down_since = (link != Link::Up).then(|| node.down_since.unwrap_or_else(Instant::now));
        node.link = link;
        self.touched.routes.insert(name.clone());
        self.touched.nodes.insert(name.clone());
        self.touched.services.extend(node.placed.iter().chain(node.reports.keys()).cloned());
        true
    }

    pub fn absorb(&mut self, name: &NodeName, update: NodeUpdate) {
        let Some(node) = self.nodes.get_mut(name) else { return };
        if update.snapshot {
            // The agent may have restarted, and with it its numbering. What it still has is compared with before.
            let names: BTreeSet<_> = update
                .services
                .iter()
                .filter_map(|report| Some(report.info.as_ref()?.name.as_str()))
                .collect();
            self.touched.services.extend(
                node.reports.extract_if(.., |service, _| !names.contains(service.as_str())).map(|(it, _)| it),
            );
            node.reports.values_mut().for_each(|report| report.sequence = 0);
            self.touched.nodes.insert(name.clone());
            (node.routing.sequence, node.privileges) = (0, update.privileges);
            node.build = printable(&update.build).chars().take(32).collect();
            (node.resources, node.data_root) = (update.resources.or(node.resources), update.data_root.into());
        }
        let runtimes =
            update.runtimes.into_iter().filter_map(|(kind, problem)| Some((kind.parse().ok()?, problem)));
        node.runtimes = runtimes.collect();
        if node.problems != update.problems {
            node.problems = update.problems;
            self.touched.nodes.insert(name.clone());
        }
        if let Some(report) = update.network {
            node.links = report.links;
            self.touched.nodes.insert(name.clone());
        }
        update.services.into_iter().for_each(|report| self.report(name, report));
        update.usages.into_iter().for_each(|usage| self.measure(name, usage));
        update.traffic.into_iter().for_each(|report| self.take_traffic(name, report));
        update.routing.into_iter().for_each(|report| self.reroute(name, report));
    }

    pub fn reroute(&mut self, name: &NodeName, report: RoutingReport) {
        if let Some(node) = self
            .nodes
            .get_mut(name)
            .filter(|node| node.routing.sequence <= report.sequence && node.routing != report)
        {
            node.routing = report;
            self.touched.routes.insert(name.clone());
        }
    }

    fn measure(&mut self, name: &NodeName, usage: ServiceUsage) {
        let Ok(service) = usage.service.parse::<ServiceName>() else { return };
        let known = self.nodes.get_mut(name).and_then(|node| node.reports.get_mut(&service));
        let Some(info) = known.filter(|it| it.sequence <= usage.sequence).and_then(|it| it.info.as_mut())
        else {
            return;
        };
        for new in usage.components {
            if let Some(old) = info.components.iter_mut().find(|it| it.name == new.name) {
                (old.cpu_millicores, old.memory_bytes) = (new.cpu_millicores, new.memory_bytes);
            }
        }
        self.measured.insert((service, name.clone()));
    }

    /// A report comes both by the watch and with an order's result, in either order.
    pub fn report(&mut self, name: &NodeName, mut report: ServiceReport) {
        let service = report.info.as_ref().and_then(|info| info.name.parse::<ServiceName>().ok());
        let Some((node, service)) = self.nodes.get_mut(name).zip(service) else { return };

        if let Some(known) = node.reports.get_mut(&service) {
            // The same one again has older figures.
            if known.sequence >= report.sequence.max(1) {
                return;
            }
            known.sequence = report.sequence;
            if *known == report {
                return;
            }
        }
        // A decoded list has room for four, and most have one.
        report.info.iter_mut().for_each(|info| info.components.shrink_to_fit());
        let known = node.reports.get(&service);
        if known.map_or(0, running_components) != running_components(&report) {
            self.touched.nodes.insert(name.clone());
        }
        // What an operation does is told once, as that operation.
        let is_expected = self.operations.contains_key(&service);
        if let Some(known) = known.filter(|_| !is_expected) {
            self.touched.events.extend(events::of_report(&service, name, known, &report));
        }
        if node.reports.insert(service.clone(), report).is_none() {
            self.reporters.entry(service.clone()).or_default().insert(name.clone());
        }
        self.touched.services.insert(service);
    }
}

pub fn running_components(report: &ServiceReport) -> usize {
    let components = report.info.iter().flat_map(|info| &info.components);
    components.filter(|component| component.state() == mcp_proto::v1::ComponentState::Running).count()
}
