//! Opening the timeline, moving through it, and asking for what it shows.

use jiff::Timestamp;
use mcp_client::actions::history::Subject;
use mcp_proto::names::ServiceName;
use ratatui::layout::Position;

use super::logs;
use crate::{
    commands::{Motion, TimelineCommand},
    event::Effect,
    model::{Fetch, Health, Link, Model, Page, Row, Timeline, Topic},
    view::TimelineShape,
};

const HOUR: i64 = 3600;

pub fn of(page: &mut Option<Page>) -> Option<&mut Timeline> {
    match page {
        Some(Page { topic: Topic::Timeline(timeline), .. }) => Some(timeline),
        _ => None,
    }
}

/// Gives `act` the open timeline, with its number of columns and the time.
fn with(model: &mut Model, act: impl FnOnce(&mut Timeline, usize, Timestamp)) {
    let (columns, now) = (TimelineShape::of(model).columns(), model.master_now());
    if let Some(timeline) = of(&mut model.page) {
        act(timeline, columns, now);
    }
}

/// From an event or an alert, the cursor is at its time.
pub fn open(model: &mut Model) -> Option<Effect> {
    let row = model.current_row();
    let (event, alert) =
        (row.as_ref().and_then(|row| model.event(row)), row.as_ref().and_then(|row| model.alert(row)));
    let node = match &row {
        Some(Row::Node(node)) => Some(node.clone()),
        _ => event.and_then(|it| it.node.clone()).or(alert.and_then(|it| it.node.clone())),
    };
    let service = model.current_target().map(|target| target.service);
    let Some(subject) = service.clone().map(Subject::Service).or(node.map(Subject::Node)) else {
        model.notify(Health::Warning, "select a service or a node first");
        return None;
    };
    let (moment, now) = (event.map(|it| it.time).or(alert.and_then(|it| it.since)), model.master_now());
    let columns = TimelineShape::of(model).columns();
    // Something new fills the graphs, rather than their last corner.
    let first = Timeline::new(subject.clone(), 0, columns).events(model).next().map(|event| event.time);
    let age = |time| now.duration_since(time).as_secs();
    let mut timeline = Timeline::new(subject, moment.map_or(first.map_or(HOUR, age).min(HOUR), age), columns);
    timeline.go_to(moment.unwrap_or(now), columns, now);
    model.page = Some(Topic::Timeline(Box::new(timeline)).into());
    service.filter(|_| model.settings.config.has_master()).map(Effect::Recall)
}

/// Asks for what is shown and has yet to be asked for.
pub fn keep(model: &mut Model) -> Vec<Effect> {
    if of(&mut model.page).is_none() || model.link != Link::Live {
        return Vec::new();
    }
    let (columns, now) = (TimelineShape::of(model).columns(), model.master_now());
    let query = model.current_target().map(|target| logs::query(model, target));
    let Some(timeline) = of(&mut model.page) else { return Vec::new() };
    timeline.keep_in_view(columns, now);
    let question = timeline.figures_question(columns, now);
    let figures = timeline.figures.ask(question, &mut model.last_reading);
    let figures = figures.map(|ticket| Effect::Measure(ticket, timeline.subject.clone(), question.0));
    let end = timeline.log_end();
    let log = query.and_then(|query| {
        let edition = timeline.log.edition(end.is_none_or(|end| end > now) && timeline.scroll == 0, now, 1);
        let ticket = timeline.log.ask((end, edition), &mut model.last_reading)?;
        Some(Effect::FetchLog(ticket, vec![query], Fetch::UpTo(end, Timeline::LOG_LINES)))
    });
    figures.into_iter().chain(log).collect()
}

pub fn recall(model: &mut Model, service: ServiceName, events: Vec<mcp_client::model::fleet::Event>) {
    if let Some(timeline) = of(&mut model.page).filter(|it| it.subject == Subject::Service(service)) {
        timeline.recalled = events;
    }
}

pub fn go_to(model: &mut Model, time: Timestamp) {
    with(model, |timeline, columns, now| timeline.go_to(time, columns, now));
}

pub fn sideways(model: &mut Model, direction: isize) {
    with(model, |timeline, columns, now| timeline.step(direction, columns, now));
}

/// Up and down scroll the log. The longer motions move the cursor.
pub fn go(model: &mut Model, motion: Motion) {
    let hidden = TimelineShape::of(model).lines_hidden(model);
    with(model, |timeline, columns, now| match motion {
        Motion::Up | Motion::Down => {
            timeline.scroll = timeline.scroll.saturating_add_signed(-motion.rows(1)).min(hidden)
        }
        Motion::PageUp | Motion::PageDown => timeline.step(motion.rows(columns / 4), columns, now),
        Motion::Top => timeline.go_to(
            Timestamp::from_second(timeline.window(columns, now).since).unwrap_or(now),
            columns,
            now,
        ),
        Motion::Bottom => timeline.go_to(now, columns, now),
    });
}

pub fn click(model: &mut Model, position: Position) {
    let graphs = TimelineShape::of(model).graphs;
    with(model, |timeline, columns, now| {
        let window = timeline.window(columns, now);
        if let Some(start) = window
            .columns()
            .nth(position.x.saturating_sub(graphs.x).into())
            .filter(|_| graphs.contains(position))
        {
            timeline.go_to(Timestamp::from_second(start + window.step - 1).unwrap_or(now), columns, now);
        }
    });
}

pub fn run(model: &mut Model, command: TimelineCommand) {
    let Some(Topic::Timeline(timeline)) = model.topic() else {
        return model.notify(Health::Warning, "open a timeline first");
    };
    match command {
        TimelineCommand::ZoomIn => with(model, |timeline, columns, now| timeline.zoom(-1, columns, now)),
        TimelineCommand::ZoomOut => with(model, |timeline, columns, now| timeline.zoom(1, columns, now)),
        TimelineCommand::NextError => {
            let is_earlier =
                |time: &Timestamp| timeline.cursor.is_none_or(|cursor| time.as_second() < cursor.as_second());
            let oldest = model.master_now().as_second() - 7 * 24 * HOUR;
            match timeline
                .errors(model)
                .into_iter()
                .filter(is_earlier)
                .max()
                .filter(|time| time.as_second() > oldest)
            {
                Some(time) => go_to(model, time),
                None => model
                    .notify(Health::Idle, "no earlier error among the events, or in the graphs as zoomed"),
            }
        }
    }
}
