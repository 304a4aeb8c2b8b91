//! Which rows each pane shows, and in what order.

use mcp_client::{actions::routes::Route, model::fleet::Node};
use mcp_proto::names::{Target, or_empty};

use super::{
    Health, Link, List, Model, Pane, Row, ServiceRow, Sort, State, Tally, expiry_health, node_health,
    severity_health,
};

/// The least comes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Rank<'a> {
    Number(i64),
    Word(&'a str),
}

impl Rank<'_> {
    const EQUAL: Self = Self::Number(0);

    fn greatest_first(figure: Option<f64>) -> Self {
        Self::Number(figure.map_or(1, |figure| -(figure * 1000.0) as i64))
    }

    /// All that is well ranks alike, so that a row does not move because it is being changed.
    fn problems_first(health: Health) -> Self {
        if health.is_problem() {
            Self::Number(i64::MIN + (Health::Bad as i64 - health as i64))
        } else {
            Self::EQUAL
        }
    }

    fn worst_first(health: Health) -> Self {
        Self::Number(-(health as i64))
    }
}

/// Ties go by name, so that rows with equal figures hold still.
fn arrange<'a, T>(list: &List, items: &mut [T], rank: impl Fn(&T) -> (Rank<'a>, &'a str)) {
    items.sort_by_cached_key(rank);
    if list.is_reversed {
        items.reverse();
    }
}

impl Model {
    pub fn refresh_rows(&mut self) {
        // Definitions are read sooner than the fleet, and would pass for "not deployed".
        if self.link == Link::Connecting || !self.has_fleet() {
            return;
        }
        self.is_outdated = false;
        let rows = [self.node_rows(), self.service_rows(), self.route_rows(), self.event_rows()];
        for (pane, rows) in Pane::LISTS.into_iter().zip(rows) {
            self.list_mut(pane).replace(rows);
        }
        if self.focus != Pane::Events {
            self.list_mut(Pane::Events).cursor = 0;
        }
        let marks = std::mem::take(&mut self.marks);
        self.marks = marks.into_iter().filter(|target| self.service_row(target).exists()).collect();
        self.tally = self.count();
    }

    fn count(&self) -> Tally {
        let mut tally = Tally { listed: self.service_names().count(), ..Tally::default() };
        tally.troubled = self
            .service_names()
            .filter(|name| self.whole_service(name).health().is_problem())
            .cloned()
            .collect();
        tally.are_hosts_well = !self.fleet.nodes.values().any(|node| node_health(node).is_problem())
            && !self.fleet.public_routes().into_iter().any(|route| self.route_health(route).is_problem());
        for name in self.fleet.services.keys() {
            match self.whole_service(name).observed_state() {
                State::Running
                | State::Partial
                | State::Degraded
                | State::NotRunning(mcp_proto::v1::ComponentState::Waiting) => {
                    tally.running += 1;
                    tally.meant_to_run += 1;
                }
                state => tally.meant_to_run += usize::from(state.health() != Health::Idle),
            }
        }
        let routes = self.fleet.public_routes();
        let soonest = routes.iter().find_map(|route| route.certificate.as_ref());
        tally.next_expiry = soonest.map(|it| (it.not_after, expiry_health(it, self.master_now()).1));
        tally.routes = routes.len();
        tally
    }

    /// Every word of the pane's filter must be somewhere in the row's text.
    fn admits(&self, pane: Pane, is_problem: impl FnOnce() -> bool, text: impl FnOnce() -> String) -> bool {
        let filter = &self.list(pane).filter;
        let is_match = || {
            let text = text().to_lowercase();
            filter.to_lowercase().split_whitespace().all(|word| text.contains(word))
        };
        (!self.problems_only || is_problem()) && (filter.is_empty() || is_match())
    }

    fn node_rows(&self) -> Vec<Row> {
        let list = self.list(Pane::Nodes);
        let admits = |node: &&Node| {
            let text = || format!("{} {} {} {}", node.name, node.role, node.status, node.address);
            self.admits(Pane::Nodes, || node_health(node).is_problem(), text)
        };
        let mut nodes: Vec<_> = self.fleet.nodes.values().filter(admits).collect();
        arrange(list, &mut nodes, |node| {
            let rank = match list.sort() {
                Sort::Problems => Rank::problems_first(node_health(node)),
                Sort::State => Rank::worst_first(node_health(node)),
                Sort::Cpu => Rank::greatest_first(node.cpu_used()),
                Sort::Memory => Rank::greatest_first(node.memory_used()),
                Sort::Disk => Rank::greatest_first(node.disk_used()),
                _ => Rank::EQUAL,
            };
            (rank, node.name.as_str())
        });
        nodes.into_iter().map(|node| Row::Node(node.name.clone())).collect()
    }

    fn service_rows(&self) -> Vec<Row> {
        let list = self.list(Pane::Services);
        let admits = |row: &ServiceRow| {
            let text = || format!("{} {} {} {}", row.name, row.nodes(), row.state().word(), row.comment());
            self.admits(Pane::Services, || row.health().is_problem(), text)
        };
        let mut services: Vec<_> =
            self.service_names().map(|name| self.whole_service(name)).filter(admits).collect();
        arrange(list, &mut services, |row| {
            let rank = match list.sort() {
                Sort::Problems => Rank::problems_first(row.health()),
                Sort::Requests => Rank::greatest_first(row.traffic.map(|it| it.requests_per_second)),
                Sort::Errors => Rank::greatest_first(row.traffic.and_then(|it| it.error_share)),
                Sort::Delay => Rank::greatest_first(row.traffic.and_then(|it| it.p95_ms)),
                Sort::State => Rank::worst_first(row.health()),
                Sort::Node => Rank::Word(row.placements().first().map_or("~", |it| it.node.as_str())),
                Sort::Cpu => Rank::greatest_first(row.cpu_used()),
                Sort::Memory => Rank::greatest_first(row.memory_bytes().map(|bytes| bytes as f64)),
                Sort::Restarts => Rank::greatest_first(row.restarts().map(f64::from)),
                Sort::Uptime => Rank::greatest_first(row.started_at().map(|time| time.as_second() as f64)),
                _ => Rank::EQUAL,
            };
            (rank, row.name.as_str())
        });
        let mut rows = Vec::with_capacity(services.len());
        for service in services {
            rows.push(Row::Service(service.name.clone().into()));
            if self.expanded.contains(service.name) {
                let target = |name| Target { service: service.name.clone(), component: Some(name) };
                rows.extend(service.component_names().into_iter().cloned().map(target).map(Row::Service));
            }
        }
        rows
    }

    fn route_rows(&self) -> Vec<Row> {
        let list = self.list(Pane::Routes);
        let admits = |route: &&Route| {
            let text = || format!("{} {} {}", route.label(), route.node, or_empty(route.service.as_ref()));
            self.admits(Pane::Routes, || self.route_health(route).is_problem(), text)
        };
        let mut routes: Vec<_> = self.fleet.public_routes().into_iter().filter(admits).collect();
        arrange(list, &mut routes, |route| {
            let rank =
                match list.sort() {
                    Sort::Problems if self.route_health(route).is_problem() => {
                        Rank::problems_first(self.route_health(route))
                    }
                    Sort::Problems | Sort::Expiry => Rank::Number(route.expires().map_or(
                        if route.mode.whole_port().is_some() { i64::MAX } else { i64::MIN },
                        |time| time.as_second(),
                    )),
                    Sort::Node => Rank::Word(route.node.as_str()),
                    _ => Rank::EQUAL,
                };
            (rank, route.hostname.as_str())
        });
        routes
            .into_iter()
            .map(|route| Row::Route(route.hostname.clone(), route.node.clone(), route.label()))
            .collect()
    }

    /// The alerts, then the events from the newest back.
    fn event_rows(&self) -> Vec<Row> {
        let alerts = self.fleet.alerts.iter().filter(|alert| {
            self.admits(Pane::Events, || true, || format!("alert {} {}", alert.kind, alert.text))
        });
        let events = self.events.iter().rev().filter(|event| {
            let text = || format!("{} {} {}", event.kind, event.caller, event.text);
            self.admits(Pane::Events, || severity_health(event.severity).is_problem(), text)
        });
        let mut events: Vec<_> = events.map(|event| Row::Event(event.id)).collect();
        if self.list(Pane::Events).is_reversed {
            events.reverse();
        }
        let alerts =
            alerts.map(|alert| Row::Alert { kind: alert.kind.clone(), subject: alert.subject.clone() });
        alerts.chain(events).collect()
    }
}
