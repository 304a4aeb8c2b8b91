//! The log pane: which streams it wants, what they bring, and its own keys.

use jiff::SignedDuration;
use mcp_client::actions::logs::LogQuery;
use mcp_proto::names::Target;

use super::{navigate, prompt};
use crate::{
    commands::{LogCommand, Motion},
    event::{Effect, LogNews, StreamId},
    model::{Health, Link, LogLine, LogPane, Model, Pane, Row, StreamState},
    view::LogShape,
};

const HISTORY_LINES: u32 = 2000;
const LONGEST_LINE: usize = 64 << 10;
const MOST_STREAMS: usize = 32;
const REOPEN_AFTER: SignedDuration = SignedDuration::from_secs(1);

/// The marked services, else the selected one.
fn wanted(model: &Model) -> Vec<Target> {
    let mut targets: Vec<_> = model.marks.iter().take(MOST_STREAMS).cloned().collect();
    targets.dedup_by(|later, earlier| later.service == earlier.service && earlier.component.is_none());
    if let (true, Some(Row::Service(target))) = (targets.is_empty(), model.list(Pane::Services).selected()) {
        targets.push(target.clone());
    }
    targets
}

/// Opens whatever should be open and is not, such as that of a service that has just been deployed.
pub fn keep_streams(model: &mut Model) -> Vec<Effect> {
    let (wanted, mut effects) = (wanted(model), Vec::new());
    if !model.logs.streams.keys().eq(&wanted) {
        model.logs.switch_to(wanted.clone());
        effects.push(Effect::CloseLogs);
    }
    for target in wanted {
        let can_open = model.link == Link::Live && model.service_row(&target).components().next().is_some();
        let Some(stream) = model.logs.streams.get_mut(&target).filter(|_| can_open) else { continue };
        let is_due = match stream.state {
            StreamState::Waiting => true,
            StreamState::Ended { at, .. } => model.now.duration_since(at).abs() >= REOPEN_AFTER,
            StreamState::Opening(_) | StreamState::Live(_) => false,
        };
        if is_due {
            model.logs.last_id.0 += 1;
            stream.state = StreamState::Opening(model.logs.last_id);
            let since =
                stream.last_time.and_then(|time| time.checked_add(SignedDuration::from_nanos(1)).ok());
            let tail = since.is_none().then_some(HISTORY_LINES);
            // Only the master merges copies.
            let copy =
                model.fleet.services.get(&target.service).filter(|_| !model.settings.config.has_master());
            let copy = copy
                .filter(|it| it.placements.len() > 1)
                .and_then(|it| it.placements.iter().find(|it| !it.stale));
            let node = copy.map(|it| it.node.clone());
            let query = LogQuery {
                node,
                follow: true,
                tail,
                since,
                redraws: true,
                longest_line: LONGEST_LINE,
                ..LogQuery::of(target)
            };
            effects.push(Effect::OpenLog(model.logs.last_id, query));
        }
    }
    effects
}

pub fn receive(model: &mut Model, id: StreamId, news: LogNews) {
    let is_merged = model.logs.streams.len() > 1;
    let open = [StreamState::Opening(id), StreamState::Live(id)];
    let Some((target, stream)) = model.logs.streams.iter_mut().find(|(_, it)| open.contains(&it.state))
    else {
        return;
    };
    match news {
        LogNews::Lines(lines) => {
            let output = lines.iter().filter(|line| !line.is_marker);
            stream.last_time = output.map(|line| line.time).max().max(stream.last_time);
            let service = target.service.clone();
            for mut line in lines {
                if is_merged {
                    line.origin = format!("{service}/{}", line.origin).trim_end_matches('/').into();
                }
                model.logs.push(line);
            }
        }
        LogNews::CaughtUp => {
            stream.state = StreamState::Live(id);
            model.logs.interleave();
        }
        LogNews::Ended { why } => stream.state = StreamState::Ended { at: model.now, why },
    }
}

/// Gives `act` the pane with its height and a measure of its lines.
fn measured<T>(
    model: &mut Model,
    act: impl FnOnce(&mut LogPane, usize, &dyn Fn(&LogLine) -> usize) -> T,
) -> T {
    let shape = LogShape::of(model);
    act(&mut model.logs, shape.rows, &|line| shape.height(line))
}

pub fn scroll(model: &mut Model, motion: Motion) {
    measured(model, |logs, page, height| logs.scroll(motion.rows(page), page, height));
}

pub fn realign(model: &mut Model) {
    measured(model, LogPane::realign);
}

pub fn search(model: &mut Model, text: &str) {
    model.logs.set_pattern(text);
    realign(model);
}

pub fn accept_search(model: &mut Model) {
    if model.logs.pattern().is_empty() {
        model.logs.only_matching = false;
    } else if !model.logs.only_matching {
        find(model, true);
    }
}

pub fn clear_search(model: &mut Model) {
    model.logs.only_matching = false;
    search(model, "");
}

fn find(model: &mut Model, is_upwards: bool) {
    if !measured(model, |logs, page, height| logs.find(is_upwards, page, height)) {
        model.notify(Health::Idle, if is_upwards { "no match above" } else { "no match below" });
    }
}

pub fn run(model: &mut Model, command: LogCommand) -> Option<Effect> {
    match command {
        LogCommand::Follow if model.logs.new_while_paused().is_some() => model.logs.follow(),
        LogCommand::Follow => model.logs.pause(),
        LogCommand::Wrap => model.logs.wraps ^= true,
        LogCommand::Timestamps => model.logs.hides_times ^= true,
        LogCommand::OlderMatch | LogCommand::NewerMatch => {
            find(model, command == LogCommand::OlderMatch);
            return None;
        }
        LogCommand::OnlyMatching if model.logs.pattern().is_empty() => {
            navigate::focus(model, Pane::Logs);
            prompt::open_filter(model);
            model.logs.only_matching = true;
        }
        LogCommand::OnlyMatching => model.logs.only_matching ^= true,
        LogCommand::Save => return save(model),
    }
    realign(model);
    None
}

fn save(model: &Model) -> Option<Effect> {
    let service = &model.logs.streams.keys().next()?.service;
    let name = format!("{service}-{}.log", model.local_time(model.now, "%Y%m%d-%H%M%S"));
    let written = |line: &LogLine| {
        format!(
            "{:.3} {} {} {}\n",
            line.time,
            line.origin,
            if line.is_marker { "---" } else { "|" },
            line.plain()
        )
    };
    Some(Effect::Save { name, text: model.logs.all_shown().map(written).collect() })
}

/// The lines in view, whole.
pub fn copy(model: &mut Model) -> Option<Effect> {
    let shape = LogShape::of(model);
    let mut lines: Vec<_> = shape.in_view(&model.logs).map(|(line, _)| line.plain().into_owned()).collect();
    lines.reverse();
    model.notify(Health::Good, format!("copied {} lines", lines.len()));
    (!lines.is_empty()).then(|| Effect::Copy(lines.join("\n")))
}
