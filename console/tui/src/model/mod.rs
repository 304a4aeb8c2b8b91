//! All that the console knows. Plain values: nothing here does I/O or reads a clock.

mod dialog;
mod excerpt;
mod list;
mod log_pane;
mod overlay;
mod pattern;
mod record;
mod report;
mod request;
mod rows;
mod scrollback;
mod served;
mod service;
mod timeline;
mod trace;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    path::PathBuf,
};

pub use dialog::{Confirmation, Dialog, Menu, Proposal, RunChoice, SilenceChoice};
pub use excerpt::{Excerpt, Fetch};
use jiff::{SignedDuration, Timestamp, tz::TimeZone};
pub use list::{List, Row, Sort};
pub use log_pane::{LogPane, StreamState};
pub use mcp_client::model::{
    health::{Health, expiry_health, node_health, severity_health},
    state::State,
};
use mcp_client::{
    actions::{history::Subject, routes::Route},
    format::span,
    model::{
        fleet::{self, Alert, Fleet},
        health::route_health,
    },
    workspace::config::OperatorConfig,
};
use mcp_proto::{
    names::{FleetName, NodeName, ServiceName, Target},
    v1::Operation,
};
pub use overlay::{Choice, Page, Prompt, Purpose, SnapshotList, StoredSpec, Suggestion, Topic};
pub use pattern::Pattern;
use ratatui::{layout::Size, style::Style};
pub use record::Record;
pub use report::Report;
pub use request::{Hidden, Invitation, Program, Purge, Question, Request, Ticket, noun};
pub use scrollback::{LogLine, Scrollback};
pub use served::{RequestLog, Served};
pub use service::{DefinitionFile, ServiceRow};
pub use timeline::{Timeline, Window};

use crate::{
    commands::{Command, Scope},
    keymap::Keymap,
    theme::{Theme, Themes},
};

/// Long enough to read a line twice.
const NOTICE_TIME: SignedDuration = SignedDuration::from_secs(6);
/// The audit page is laid out afresh for each frame.
pub const MOST_AUDIT_RECORDS: u32 = 500;
const MOST_REPORTS: usize = 100;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pane {
    Nodes,
    Services,
    Routes,
    Logs,
    Events,
}

impl Pane {
    pub const ALL: [Self; 5] = [Self::Nodes, Self::Services, Self::Routes, Self::Logs, Self::Events];
    /// Those that hold rows.
    pub const LISTS: [Self; 4] = [Self::Nodes, Self::Services, Self::Routes, Self::Events];

    pub fn title(self) -> &'static str {
        match self {
            Self::Nodes => "Nodes",
            Self::Services => "Services",
            Self::Routes => "Edge routes",
            Self::Logs => "Logs",
            Self::Events => "Events",
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Link {
    Connecting,
    Live,
    Lost { since: Timestamp, why: String },
}

#[derive(Debug, Clone)]
pub struct Settings {
    pub config: OperatorConfig,
    /// What the fleet is called, and the style that tells it from others.
    pub title: String,
    pub title_style: Style,
    /// All that the operator has, each with its configuration.
    pub fleets: Vec<(FleetName, PathBuf)>,
    pub keymap: Keymap,
    pub themes: Themes,
    pub time_zone: TimeZone,
    pub readonly: bool,
}

/// A line that shows for a moment.
#[derive(Debug)]
pub struct Notice {
    pub health: Health,
    pub text: String,
    pub until: Timestamp,
}

/// A node's figures at one heartbeat, as shares from 0 to 1.
#[derive(Debug, Clone, Copy)]
pub struct Sample {
    pub cpu: f64,
    pub memory: f64,
}

/// The figures that would otherwise take a pass over every service in each frame.
#[derive(Debug, Default)]
pub struct Tally {
    /// Deployed or defined.
    pub listed: usize,
    pub troubled: Vec<ServiceName>,
    /// No node and no edge route has a problem.
    pub are_hosts_well: bool,
    pub meant_to_run: usize,
    pub running: usize,
    pub routes: usize,
    pub next_expiry: Option<(Timestamp, Health)>,
}

#[derive(Debug)]
pub struct Model {
    pub settings: Settings,
    pub theme: Theme,
    pub size: Size,
    /// By this machine's clock.
    pub now: Timestamp,

    pub link: Link,
    pub fleet: Fleet,
    pub definitions: BTreeMap<ServiceName, DefinitionFile>,
    /// Oldest first, as are the events.
    pub samples: BTreeMap<NodeName, VecDeque<Sample>>,
    pub events: VecDeque<fleet::Event>,
    pub events_error: Option<String>,
    pub snapshot_list: Option<SnapshotList>,
    pub stored: Option<StoredSpec>,
    pub watched_requests: Option<ServiceName>,
    /// Of what is read for a view, as `last_ticket` is of what is asked for a dialog.
    pub last_reading: Ticket,
    /// The actions that this console has sent off, each with its steps until the master has it.
    pub preparing: BTreeMap<ServiceName, Option<Box<Operation>>>,
    /// The drains that this console has begun, each with what it is doing.
    pub emptying: BTreeMap<NodeName, String>,
    pub tally: Tally,
    /// The lists and the tally are behind the data above.
    pub is_outdated: bool,

    pub focus: Pane,
    /// The pane to go back to when the zoom ends.
    pub zoomed_from: Option<Pane>,
    pub problems_only: bool,
    lists: [List; 4],
    pub expanded: BTreeSet<ServiceName>,
    pub marks: BTreeSet<Target>,
    /// For each service, which local ports lead to it.
    pub forwards: BTreeMap<ServiceName, Vec<String>>,
    pub logs: LogPane,

    pub page: Option<Page>,
    pub dialog: Option<Dialog>,
    pub last_ticket: Ticket,
    pub prompt: Option<Prompt>,
    /// The last is on screen.
    pub reports: VecDeque<Report>,
    /// Each is reported once, however many deploys repeat it.
    pub told_warnings: BTreeSet<String>,
    pub notice: Option<Notice>,
}

/// The log pane has no rows of its own: it is about the selected service.
fn list_index(pane: Pane) -> usize {
    match pane {
        Pane::Nodes => 0,
        Pane::Services | Pane::Logs => 1,
        Pane::Routes => 2,
        Pane::Events => 3,
    }
}

impl Model {
    pub fn new(settings: Settings, theme: Theme, now: Timestamp) -> Self {
        Self {
            settings,
            theme,
            size: Size::ZERO,
            now,
            link: Link::Connecting,
            fleet: Fleet::default(),
            definitions: BTreeMap::new(),
            samples: BTreeMap::new(),
            events: VecDeque::new(),
            events_error: None,
            snapshot_list: None,
            stored: None,
            watched_requests: None,
            last_reading: Ticket::default(),
            told_warnings: BTreeSet::new(),
            preparing: BTreeMap::new(),
            emptying: BTreeMap::new(),
            tally: Tally::default(),
            is_outdated: false,
            focus: Pane::Services,
            zoomed_from: None,
            problems_only: false,
            lists: Pane::LISTS.map(List::new),
            expanded: BTreeSet::new(),
            marks: BTreeSet::new(),
            forwards: BTreeMap::new(),
            logs: LogPane::default(),
            page: None,
            dialog: None,
            last_ticket: Ticket::default(),
            prompt: None,
            reports: VecDeque::new(),
            notice: None,
        }
    }

    pub fn list(&self, pane: Pane) -> &List {
        &self.lists[list_index(pane)]
    }

    pub fn list_mut(&mut self, pane: Pane) -> &mut List {
        &mut self.lists[list_index(pane)]
    }

    pub fn is_readonly(&self) -> bool {
        self.settings.readonly || self.fleet.role == "viewer"
    }

    /// Whether the master has ever answered.
    pub fn has_fleet(&self) -> bool {
        !self.fleet.caller.is_empty()
    }

    pub fn master_now(&self) -> Timestamp {
        self.fleet.master_time(self.now)
    }

    /// Of something that the master or a node timed.
    pub fn age(&self, time: Timestamp) -> String {
        span(time, self.master_now())
    }

    /// Of a time in RFC 3339.
    pub fn age_of(&self, time: &str) -> String {
        time.parse().map_or_else(|_| "-".into(), |time| self.age(time))
    }

    /// Those whose images are being built or sent from this machine.
    pub fn services_in_preparation(&self) -> impl Iterator<Item = &ServiceName> {
        self.preparing.iter().filter(|(_, steps)| steps.is_some()).map(|(service, _)| service)
    }

    pub fn local_time(&self, time: Timestamp, format: &str) -> String {
        self.settings.time_zone.to_datetime(time).strftime(format).to_string()
    }

    pub fn service_row<'a>(&'a self, target: &'a Target) -> ServiceRow<'a> {
        ServiceRow { component: target.component.as_ref(), ..self.whole_service(&target.service) }
    }

    pub fn whole_service<'a>(&'a self, name: &'a ServiceName) -> ServiceRow<'a> {
        let (deployed, file) = (self.fleet.services.get(name), self.definitions.get(name));
        let preparation = self.preparing.get(name).and_then(Option::as_deref);
        let traffic = self.fleet.traffic.get(name.as_str());
        ServiceRow { name, component: None, copy: None, deployed, file, traffic, preparation }
    }

    /// Deployed or defined, each once.
    pub fn service_names(&self) -> impl Iterator<Item = &ServiceName> {
        let only_defined = self.definitions.keys().filter(|name| !self.fleet.services.contains_key(*name));
        self.fleet.services.keys().chain(only_defined)
    }

    pub fn routes_of(&self, service: &ServiceName) -> impl Iterator<Item = &Route> {
        self.fleet.routes.values().flatten().filter(move |route| route.service.as_ref() == Some(service))
    }

    pub fn route(&self, row: &Row) -> Option<&Route> {
        let Row::Route(hostname, node, label) = row else { return None };
        self.fleet
            .routes
            .get(node)?
            .iter()
            .filter(|route| route.public && route.hostname == *hostname && route.label() == *label)
            .min_by_key(|route| route.error.is_empty())
    }

    pub fn route_health(&self, route: &Route) -> Health {
        let is_failing = self.fleet.traffic_of(route).is_some_and(|traffic| traffic.failing);
        if is_failing { Health::Bad } else { route_health(route, self.master_now()) }
    }

    pub fn topic(&self) -> Option<&Topic> {
        self.page.as_ref().map(|page| &page.topic)
    }

    pub fn scope(&self) -> Scope {
        match (self.topic(), self.focus) {
            (Some(Topic::Timeline(_)), _) => Scope::Timeline,
            (None, Pane::Logs) => Scope::Logs,
            _ => Scope::Anywhere,
        }
    }

    /// Whether it would not be refused outright.
    pub fn allows(&self, command: Command) -> bool {
        !(command.changes_something() && self.is_readonly()
            || command.needs_master() && !self.settings.config.has_master())
    }

    /// The operator's own commands.
    pub fn user_commands(&self) -> impl Iterator<Item = Command> + use<> {
        (0..self.settings.config.console.commands.len()).map(Command::User)
    }

    /// Its name and its help.
    pub fn describe(&self, command: Command) -> (&str, &str) {
        match command {
            Command::User(index) => {
                self.settings.config.console.commands.get(index).map_or(("", ""), |it| (&it.name, &it.run))
            }
            _ => (command.name(), command.help()),
        }
    }

    pub fn alert(&self, row: &Row) -> Option<&Alert> {
        let Row::Alert { kind, subject } = row else { return None };
        self.fleet.alerts.iter().find(|alert| alert.kind == *kind && alert.subject == *subject)
    }

    pub fn event(&self, row: &Row) -> Option<&fleet::Event> {
        let Row::Event(id) = row else { return None };
        self.events.get(self.events.binary_search_by_key(id, |event| event.id).ok()?)
    }

    /// The row that a key would act on: the open page's, else the focused pane's.
    pub fn current_row(&self) -> Option<Row> {
        match self.topic() {
            Some(Topic::Details(row)) => Some(row.clone()),
            Some(Topic::Loss(node, _)) => Some(Row::Node(node.clone())),
            Some(Topic::Masters) => None,
            Some(Topic::Why(service, _)) => Some(Row::Service(service.clone().into())),
            Some(Topic::Audit(service, _)) => Some(Row::Service(service.clone()?.into())),
            Some(Topic::Requests(log)) => Some(Row::Service(log.service.clone().into())),
            Some(Topic::Timeline(timeline)) => Some(match &timeline.subject {
                Subject::Service(service) => Row::Service(service.clone().into()),
                Subject::Node(node) => Row::Node(node.clone()),
            }),
            Some(Topic::Help | Topic::Line | Topic::Invite(..)) | None => {
                self.list(self.focus).selected().cloned()
            }
        }
    }

    /// The service that the current row is, or is about.
    pub fn current_target(&self) -> Option<Target> {
        let row = self.current_row()?;
        let service = match &row {
            Row::Service(target) => return Some(target.clone()),
            Row::Node(_) => return None,
            Row::Route(..) => &self.route(&row)?.service,
            Row::Alert { .. } => &self.alert(&row)?.service,
            Row::Event(_) => &self.event(&row)?.service,
        };
        service.clone().map(Target::from)
    }

    pub fn notify(&mut self, health: Health, text: impl Into<String>) {
        let until = self.now.saturating_add(NOTICE_TIME).unwrap_or(self.now);
        self.notice = Some(Notice { health, text: text.into(), until });
    }

    pub fn report(&mut self, report: Report) {
        self.reports.retain(|held| *held != report);
        if self.reports.len() == MOST_REPORTS {
            self.reports.pop_front();
        }
        self.reports.push_back(report);
    }
}
