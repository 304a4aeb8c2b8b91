//! Traffic, requests, the timeline, and the lines that only the nodes keep.

use mcp_client::{
    actions::logs::Line,
    model::fleet::{self, Change, Rows},
};
use mcp_proto::v1::{
    Figures, LogSource, RequestCounts, RequestList, Sample, ServedRequest, Severity, Traffic,
};

use super::{Console, ago};
use crate::{
    event::{Effect, Event, LogNews},
    model::{Excerpt, Fetch, LogLine, Served, Ticket, Window},
};

/// Seconds ago.
const DEPLOYED: i64 = 1500;
const KILLED: i64 = 900;

pub fn failing_traffic() -> Event {
    let route = Traffic {
        service: "wiki".into(),
        hostname: "wiki.example.net".into(),
        requests_per_second: 31.0,
        errors_per_second: 30.0,
        error_share: Some(0.97),
        p95_ms: Some(12.0),
        failing: true,
        failing_since_revision: 4,
        trend: vec![300, 420, 440, 460, 450, 470, 465, 465],
        routes: Vec::new(),
    };
    let traffic = Traffic { hostname: String::new(), routes: vec![route.clone()], ..route };
    Event::Fleet(Change::Rows(Rows { traffic: vec![traffic], ..Rows::default() }))
}

pub fn served(failing_path: &str) -> Event {
    let request = |(age, path, status): (i64, &str, u32)| ServedRequest {
        unix_micros: ago(age).as_microsecond(),
        client: "203.0.113.7".into(),
        method: "GET".into(),
        host: "wiki.example.net".into(),
        path: path.into(),
        status,
        duration_micros: 12_000,
        bytes: 2048,
    };
    let all =
        [(9, "/login", 502), (8, failing_path, 500), (5, "/", 200), (2, failing_path, 500)].map(request);
    let list = |requests| RequestList { requests, ..RequestList::default() };
    let failed = list(all.iter().filter(|it| it.status >= 500).cloned().collect());
    Event::Served("wiki".parse().unwrap(), Ok(Served { all: list(all.into()), failed }))
}

fn written(age: i64, text: &str) -> LogLine {
    let line = Line {
        time: ago(age),
        component: "web".into(),
        source: LogSource::Stdout,
        text: text.as_bytes().into(),
        bytes_cut: 0,
    };
    LogLine::new(&line, "web".into())
}

/// From its deploy until it is killed, a version fails every request and grows.
fn figures(window: Window) -> Figures {
    let sample = |unix_seconds: i64| {
        let age = ago(0).as_second() - unix_seconds;
        let (is_bad, requests) = ((KILLED..DEPLOYED).contains(&age), 31 * window.step as u64);
        Sample {
            unix_seconds,
            seconds: window.step as u32,
            cpu_millicores: Some(40),
            memory_bytes: Some(if is_bad { 20 + 44 * (DEPLOYED - age) as u64 / 600 } else { 20 } << 20),
            memory_limit_bytes: Some(64 << 20),
            traffic: Some(RequestCounts {
                requests,
                errors: if is_bad { requests } else { 0 },
                by_delay: [vec![0; 10], vec![requests]].concat(),
            }),
            ..Sample::default()
        }
    };
    Figures {
        step_seconds: window.step as u32,
        samples: window.columns().map(sample).collect(),
        ..Figures::default()
    }
}

impl Console {
    fn last_fetch(&self) -> (Ticket, Fetch) {
        let fetch = |effect: &Effect| match effect {
            Effect::FetchLog(ticket, _, fetch) => Some((*ticket, *fetch)),
            _ => None,
        };
        self.effects.iter().rev().find_map(fetch).unwrap()
    }

    fn last_window(&self) -> (Ticket, Window) {
        let window = |effect: &Effect| match effect {
            Effect::Measure(ticket, _, window) => Some((*ticket, *window)),
            _ => None,
        };
        self.effects.iter().rev().find_map(window).unwrap()
    }

    /// Answers the timeline's last questions.
    pub fn recall(&mut self, last_words: &str) -> &mut Self {
        let ((for_figures, window), (for_log, _)) = (self.last_window(), self.last_fetch());
        let lines = vec![
            written(KILLED + 2, r#"{"level":"error","msg":"request failed","path":"/api/items/147"}"#),
            written(KILLED + 1, last_words),
            written(60, "serving again"),
        ];
        self.send(Event::Measured(for_figures, Ok(figures(window))))
            .send(Event::Fetched(for_log, Ok(Excerpt { lines, centre: None })))
    }
}

pub fn open_incident(console: &mut Console) -> &mut Console {
    let event = |(id, age, severity, text): (u64, i64, Severity, &str)| fleet::Event {
        id,
        time: ago(age),
        kind: "state".into(),
        severity,
        service: "wiki".parse().ok(),
        node: None,
        caller: String::new(),
        text: text.into(),
    };
    let events = [
        (11, DEPLOYED, Severity::Info, "wiki v1.3.8 → v1.3.9 on oak, by cara"),
        (12, KILLED, Severity::Error, "wiki/web was killed: out of memory"),
    ];
    console
        .send(Event::Happened(events.map(event).into()))
        .press("5 j j enter")
        .recall("cache has 9000 entries")
}

#[test]
fn an_event_opens_the_timeline_at_its_time_and_later_lines_stay_out() {
    let mut console = Console::busy(120, 40);
    open_incident(&mut console).shows("· 02:57:10").shows("cache has 9000 entries").hides("serving again");
    let (_, Fetch::UpTo(Some(end), _)) = console.last_fetch() else { panic!() };
    assert_eq!(end.as_second(), ago(KILLED).as_second());
    console.press("left").shows("100%").hides("cache has 9000 entries");
    console.press("G").recall("").shows("· now").shows("serving again").shows("20M/64M");
    console.press("e").shows("· 02:57:10");
}

#[test]
fn the_timeline_zooms_out_to_a_week_and_no_further() {
    let mut console = Console::busy(120, 40);
    open_incident(&mut console);
    for _ in 0..20 {
        console.press("-").recall("");
    }
    let (_, window) = console.last_window();
    assert!((7..14).contains(&((window.until - window.since) / 86_400)), "{window:?}");
}

#[test]
fn figures_that_cannot_be_had_are_said_to_be_missing() {
    let mut console = Console::busy(120, 40);
    let (ticket, _) = console.press("enter").last_window();
    console.send(Event::Measured(ticket, Err("oak does not answer".into())));
    console.shows("figures are missing: oak does not answer");
}

#[test]
fn requests_are_watched_only_while_their_page_is_open() {
    let mut console = Console::busy(80, 24);
    console.effects.clear();
    console.press("H").send(served("/api")).shows("2 500 GET /api").press("esc");
    assert!(matches!(console.effects[..], [Effect::WatchRequests(Some(_)), Effect::WatchRequests(None)]));
}

#[test]
fn scrolling_past_the_first_line_loads_older_ones_and_repeats_none() {
    let mut console = Console::busy(80, 24);
    let held = || (0..30).map(|number| written(100 - number, &format!("new {number}.")));
    console.press("l").tell(LogNews::Lines(held().collect())).tell(LogNews::CaughtUp).press("g k");
    let (ticket, fetch) = console.last_fetch();
    assert!(matches!(fetch, Fetch::UpTo(Some(edge), _) if edge == ago(100)));
    let lines = [written(200, "old")].into_iter().chain(held().take(1)).collect();
    console.send(Event::Fetched(ticket, Ok(Excerpt { lines, centre: None }))).press("g").shows("web old");
    assert_eq!(console.model.logs.all_shown().count(), 31);
}

#[test]
fn a_time_on_the_command_line_is_the_last_such_time() {
    let mut console = Console::busy(80, 24);
    console.press("l").tell(LogNews::CaughtUp).press(": 03:02 enter");
    let (ticket, fetch) = console.last_fetch();
    assert_eq!(fetch, Fetch::Around(ago(610)));
    let lines = vec![written(700, "before"), written(600, "after")];
    console
        .send(Event::Fetched(ticket, Ok(Excerpt { lines, centre: Some(ago(610)) })))
        .shows("▶03:02:10 web after");
    assert_eq!(console.press(": 04:12:10 enter").last_fetch().1, Fetch::Around(ago(23 * 3600)));
}

#[test]
fn a_search_goes_on_in_what_the_nodes_keep() {
    let mut console = Console::busy(80, 24);
    console.press("l").log(["hello"]).tell(LogNews::CaughtUp).press("/ time.?out space !retry enter");
    let Some(Effect::FetchLog(ticket, queries, Fetch::MatchUpTo(_))) = console.effects.last().cloned() else {
        panic!("{:?}", console.effects)
    };
    assert!(queries[0].grep.ends_with("time.?out") && queries[0].exclude.ends_with("retry"));
    console.send(Event::Fetched(ticket, Ok(Excerpt::default()))).shows("no match above, in all that is kept");
}
