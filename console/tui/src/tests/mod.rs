//! The model, its updates and its view together, with no terminal and no fleet.

mod actions;
mod answers;
mod changes;
mod everyday;
mod fleet;
mod history;
mod jobs;
mod logs;
mod random;
mod screens;

use jiff::{SignedDuration, Timestamp, tz::TimeZone};
use mcp_client::{
    Error,
    actions::logs::Line,
    model::fleet::{Change, Rows, Service},
    workspace::config::OperatorConfig,
};
use mcp_proto::v1::{LogSource, Operation};
use ratatui::layout::Size;
use unicode_width::UnicodeWidthStr;

use crate::{
    event::{Effect, Event, Input, LogNews},
    keymap::Keymap,
    model::{Confirmation, LogLine, Model, Question, Request, Settings},
    theme::{Depth, Themes, fleet_style},
    update::update,
    view::view,
};

const NOW: Timestamp = Timestamp::constant(1_772_334_730, 0);

fn ago(seconds: i64) -> Timestamp {
    NOW - SignedDuration::from_secs(seconds)
}

/// Does what the runtime does, and keeps the effects instead of carrying them out.
struct Console {
    model: Model,
    effects: Vec<Effect>,
}

impl Console {
    fn connecting(width: u16, height: u16) -> Self {
        let mut config =
            OperatorConfig { file: "/home/ada/mcp/mcp.toml".into(), ..OperatorConfig::default() };
        config.console.title = Some("prod".into());
        let (keymap, themes) = (Keymap::new(&config.console.keys).0, Themes::built_in(Depth::Full).unwrap());
        let theme = themes.get("dark").unwrap();
        let settings = Settings {
            title: config.title(),
            title_style: fleet_style("prod", None).unwrap(),
            fleets: Vec::new(),
            config,
            keymap,
            themes,
            time_zone: TimeZone::UTC,
            readonly: false,
        };
        let mut console = Self { model: Model::new(settings, theme, NOW), effects: Vec::new() };
        console.send(Event::Resize(Size::new(width, height)));
        console
    }

    /// On a fleet with something of everything, with `wiki` selected.
    fn busy(width: u16, height: u16) -> Self {
        let mut console = Self::connecting(width, height);
        console.send(Event::Fleet(Change::Snapshot(Box::new(fleet::busy()))));
        console.send(Event::Definitions(fleet::definitions()));
        console.send(Event::History(Ok(fleet::history())));
        console.press("G");
        console
    }

    fn send(&mut self, event: Event) -> &mut Self {
        self.effects.extend(update(&mut self.model, event));
        let tick = Event::Tick(self.model.now);
        self.effects.extend(update(&mut self.model, tick));
        self
    }

    fn wait(&mut self, seconds: i64) -> &mut Self {
        self.send(Event::Tick(self.model.now + SignedDuration::from_secs(seconds)))
    }

    /// Keys by name, separated by spaces. A word that names no key is typed.
    fn press(&mut self, keys: &str) -> &mut Self {
        for word in keys.split(' ') {
            let typed = || word.chars().map(|character| character.to_string().parse().unwrap()).collect();
            for key in word.parse().map_or_else(|_| typed(), |key| vec![key]) {
                self.send(Event::Input(Input::Key(key)));
            }
        }
        self
    }

    fn change(&mut self, service: Service) -> &mut Self {
        self.send(Event::Fleet(Change::Rows(Rows { services: vec![service], ..Rows::default() })))
    }

    /// On the stream that was opened last.
    fn tell(&mut self, news: LogNews) -> &mut Self {
        self.send(Event::Log(self.model.logs.last_id, news))
    }

    fn log(&mut self, texts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> &mut Self {
        self.tell(LogNews::Lines(
            texts.into_iter().map(|text| line(LogSource::Stdout, text.as_ref())).collect(),
        ))
    }

    /// To the last question.
    fn answer(&mut self, confirmation: Confirmation) -> &mut Self {
        self.send(Event::Answered(self.model.last_ticket, Ok(confirmation)))
    }

    fn end(&mut self, request: Request, result: Result<Operation, Error>) -> &mut Self {
        self.send(Event::Performed(request, Box::new(result)))
    }

    fn question(&self) -> Question {
        let question = |effect: &Effect| match effect {
            Effect::Ask(_, question) => Some(question.clone()),
            _ => None,
        };
        self.effects.iter().rev().find_map(question).unwrap()
    }

    fn requests(&self) -> Vec<Request> {
        let request = |effect: &Effect| match effect {
            Effect::Perform(request) => Some(request.clone()),
            _ => None,
        };
        self.effects.iter().filter_map(request).collect()
    }

    /// What it has asked the master to do, as "stop wiki".
    fn performed(&self) -> Vec<String> {
        self.requests().iter().map(Request::to_string).collect()
    }

    fn screen(&self) -> String {
        let cells = view(&self.model).cells;
        let row = |row: ratatui::layout::Rect| {
            let mut text = String::new();
            for position in row.positions() {
                if text.width() <= position.x.into() {
                    text += cells[position].symbol();
                }
            }
            text.trim_end().to_owned()
        };
        Vec::from_iter(cells.area.rows().map(row)).join("\n")
    }

    #[track_caller]
    fn shows(&mut self, text: &str) -> &mut Self {
        assert!(self.screen().contains(text), "no {text:?} in\n{}", self.screen());
        self
    }

    #[track_caller]
    fn hides(&mut self, text: &str) -> &mut Self {
        assert!(!self.screen().contains(text), "{text:?} in\n{}", self.screen());
        self
    }
}

fn line(source: LogSource, text: &[u8]) -> LogLine {
    let line = Line { time: ago(3), component: "web".into(), source, text: text.into(), bytes_cut: 0 };
    LogLine::new(&line, "web".into())
}
