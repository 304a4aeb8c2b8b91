//! The log pane: which streams it wants, what they bring, and its own keys.

use jiff::SignedDuration;
use mcp_client::actions::logs::LogQuery;
use mcp_proto::names::Target;

use super::{navigate, prompt};
use crate::{
    commands::{LogCommand, Motion},
    event::{Effect, LogNews, StreamId},
    model::{Excerpt, Fetch, Health, Link, LogLine, LogPane, Model, Pane, Prompt, Purpose, Row, StreamState},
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

/// For all that is kept.
pub fn query(model: &Model, target: Target) -> LogQuery {
    // Only the master merges copies.
    let service = model
        .fleet
        .services
        .get(&target.service)
        .filter(|it| !model.settings.config.has_master() && it.placements.len() > 1);
    let node = service.and_then(|it| it.placements.iter().find(|it| !it.stale)).map(|it| it.node.clone());
    LogQuery { node, redraws: true, longest_line: LONGEST_LINE, ..LogQuery::of(target) }
}

/// While only matching lines show, the nodes do the matching, and so reach all that they keep.
fn filter(model: &Model) -> [String; 2] {
    match &model.prompt {
        Some(Prompt { purpose: Purpose::Search, .. }) => model.logs.filter.clone(),
        _ if model.logs.only_matching => model.logs.pattern().expressions(),
        _ => Default::default(),
    }
}

/// Opens whatever should be open and is not, such as that of a service that has just been deployed.
pub fn keep_streams(model: &mut Model) -> Vec<Effect> {
    let (wanted, filter, mut effects) = (wanted(model), filter(model), Vec::new());
    let is_deployed =
        |model: &Model, target: &Target| model.service_row(target).components().next().is_some();
    let are_deployed = wanted.iter().all(|target| is_deployed(model, target));
    let logs = &mut model.logs;
    let are_same = logs.streams.keys().eq(&wanted);
    if !are_same || logs.filter != filter || are_deployed && !logs.was_deployed {
        let place = logs
            .pointed()
            .filter(|_| are_same && logs.new_while_paused().is_some())
            .map(|(_, line)| Fetch::Around(line.time));
        logs.switch_to(wanted.clone());
        (logs.filter, logs.to_fetch) = (filter, logs.to_fetch.or(place));
        effects.push(Effect::CloseLogs);
    }
    logs.was_deployed = are_deployed;
    if model.link != Link::Live {
        return effects;
    }
    for target in wanted {
        let (is_deployed, query) = (is_deployed(model, &target), query(model, target));
        let Some(stream) = model.logs.streams.get_mut(&query.target) else { continue };
        let is_due = match stream.state {
            StreamState::Waiting => true,
            StreamState::Ended { at, .. } => {
                is_deployed && model.now.duration_since(at).abs() >= REOPEN_AFTER
            }
            StreamState::Opening(_) | StreamState::Live(_) => false,
        };
        if is_due {
            model.logs.last_id.0 += 1;
            stream.state = StreamState::Opening(model.logs.last_id);
            let since =
                stream.last_time.and_then(|time| time.checked_add(SignedDuration::from_nanos(1)).ok());
            let (tail, [grep, exclude]) =
                (since.is_none().then_some(HISTORY_LINES), model.logs.filter.clone());
            effects.push(Effect::OpenLog(
                model.logs.last_id,
                LogQuery { follow: is_deployed, tail, since, grep, exclude, ..query },
            ));
        }
    }
    effects.extend(model.logs.to_fetch.take().map(|fetch| ask(model, fetch)));
    effects
}

fn ask(model: &mut Model, fetch: Fetch) -> Effect {
    let is_search = matches!(fetch, Fetch::MatchUpTo(_) | Fetch::MatchFrom(_));
    let [grep, exclude] =
        if is_search { model.logs.pattern().expressions() } else { model.logs.filter.clone() };
    let filtered = |target: &Target| LogQuery {
        grep: grep.clone(),
        exclude: exclude.clone(),
        ..query(model, target.clone())
    };
    let queries = model.logs.streams.keys().map(filtered).collect();
    model.last_reading.0 += 1;
    model.logs.fetching = Some((model.last_reading, fetch));
    Effect::FetchLog(model.last_reading, queries, fetch)
}

pub fn take_in(model: &mut Model, excerpt: Result<Excerpt, String>) {
    let Some((_, fetch)) = model.logs.fetching.take() else { return };
    match (excerpt, fetch) {
        (Err(why), _) => model.notify(Health::Warning, format!("cannot read the log: {why}")),
        (Ok(Excerpt { centre: None, .. }), Fetch::MatchUpTo(_)) => {
            model.notify(Health::Idle, "no match above, in all that is kept")
        }
        (Ok(Excerpt { centre: None, .. }), Fetch::MatchFrom(_)) => {
            model.notify(Health::Idle, "no match below")
        }
        (Ok(excerpt), _) => measured(model, |logs, page, height| logs.take_in(fetch, excerpt, page, height)),
    }
}

pub fn receive(model: &mut Model, id: StreamId, news: LogNews) {
    let (logs, open) = (&mut model.logs, [StreamState::Opening(id), StreamState::Live(id)]);
    let is_merged = logs.streams.len() > 1;
    let Some((target, stream)) = logs.streams.iter_mut().find(|(_, it)| open.contains(&it.state)) else {
        return;
    };
    let target = target.clone();
    let named = |line: LogLine| if is_merged { line.of_service(&target.service) } else { line };
    match news {
        LogNews::Lines(lines) => {
            stream.last_time =
                lines.iter().filter(|line| !line.is_marker).map(|line| line.time).max().max(stream.last_time);
            let lines = Vec::from_iter(lines.into_iter().map(named));
            stream.unfinished.retain(|begun| lines.iter().all(|line| line.origin != begun.origin));
            lines.into_iter().for_each(|line| logs.push(line));
        }
        LogNews::Unfinished(lines) => {
            let lines = lines.into_iter().map(|line| logs.admit(named(line))).collect();
            logs.streams.entry(target).and_modify(|stream| stream.unfinished = lines);
        }
        LogNews::CaughtUp => {
            stream.state = StreamState::Live(id);
            logs.interleave();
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

pub fn point_at_neighbour(model: &mut Model, is_upwards: bool) {
    measured(model, |logs, page, height| logs.point_at_neighbour(is_upwards, page, height));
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
    if !measured(model, |logs, page, height| {
        logs.find(is_upwards, page, height) || logs.ask_for_match(is_upwards)
    }) {
        model.notify(Health::Idle, if is_upwards { "no match above" } else { "no match below" });
    }
}

pub fn run(model: &mut Model, command: LogCommand) -> Option<Effect> {
    match command {
        LogCommand::Follow if model.logs.new_while_paused().is_some() => model.logs.follow(),
        LogCommand::Follow => model.logs.pause(),
        LogCommand::Raw => model.logs.is_raw ^= true,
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

/// The lines in view, whole, without the dividers.
pub fn copy(model: &mut Model) -> Option<Effect> {
    let shape = LogShape::of(model);
    let written = shape.in_view(&model.logs).filter(|(line, _)| !line.is_marker);
    let mut lines = Vec::from_iter(written.map(|(line, _)| line.plain().into_owned()));
    lines.reverse();
    model.notify(Health::Good, format!("copied {} lines", lines.len()));
    (!lines.is_empty()).then(|| Effect::Copy(lines.join("\n")))
}
