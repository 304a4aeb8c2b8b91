//! The log pane's streams, lines and place. While it is paused its lines hold still, and new ones wait
//! in a scrollback of their own.

mod past;

use std::{collections::BTreeMap, ops::RangeBounds, sync::Arc};

use jiff::Timestamp;
use mcp_proto::names::Target;

use super::{Fetch, LogLine, Pattern, Scrollback, Ticket};
use crate::event::StreamId;

#[derive(Debug, Clone, PartialEq)]
pub enum StreamState {
    /// Its service is not deployed, or the master is out of reach.
    Waiting,
    Opening(StreamId),
    Live(StreamId),
    Ended {
        at: Timestamp,
        why: Option<String>,
    },
}

#[derive(Debug)]
pub struct Stream {
    pub state: StreamState,
    /// Of its last line, by its node's clock.
    pub last_time: Option<Timestamp>,
    /// The lines that have begun and not ended.
    pub unfinished: Vec<LogLine>,
}

/// The bottom of the view.
#[derive(Debug, Clone, Copy, PartialEq)]
struct Cursor {
    line: usize,
    /// Of a wrapped line.
    rows_below: usize,
}

#[derive(Debug)]
struct Pause {
    place: Cursor,
    arrived: Scrollback,
    /// The line that a search led to.
    found: Option<usize>,
    /// The lines held don't reach those that have arrived.
    is_detached: bool,
}

#[derive(Debug, Default)]
pub struct LogPane {
    pub streams: BTreeMap<Target, Stream>,
    pub last_id: StreamId,
    scrollback: Scrollback,
    pause: Option<Pause>,
    pattern: Pattern,
    pub only_matching: bool,
    /// What the streams were asked to want and to leave out.
    pub filter: [String; 2],
    /// Whether all their services were deployed then.
    pub was_deployed: bool,
    /// To be asked for, once the streams are the wanted ones.
    pub to_fetch: Option<Fetch>,
    pub fetching: Option<(Ticket, Fetch)>,
    /// The nodes keep nothing before the first line held.
    has_oldest: bool,
    pub is_raw: bool,
    pub wraps: bool,
    pub hides_times: bool,
    /// Columns scrolled off to the left.
    pub shift: usize,
    /// In the order of their first lines.
    pub origins: Vec<Arc<str>>,
}

/// How many rows a line takes.
pub type Height<'a> = &'a dyn Fn(&LogLine) -> usize;

impl LogPane {
    pub fn switch_to(&mut self, targets: Vec<Target>) {
        let waiting = |target| {
            (target, Stream { state: StreamState::Waiting, last_time: None, unfinished: Vec::new() })
        };
        self.streams = targets.into_iter().map(waiting).collect();
        (self.scrollback, self.pause, self.shift, self.origins, self.fetching, self.has_oldest) =
            Default::default();
    }

    /// Notes its origin, and whether it matches.
    pub fn admit(&mut self, mut line: LogLine) -> LogLine {
        line.is_match = self.pattern.is_in(&line);
        if !line.is_marker && !self.origins.contains(&line.origin) {
            self.origins.push(line.origin.clone());
        }
        line
    }

    pub fn push(&mut self, line: LogLine) {
        let line = self.admit(line);
        self.pause.as_mut().map_or(&mut self.scrollback, |pause| &mut pause.arrived).push(line);
    }

    /// Each service's history arrives by itself.
    pub fn interleave(&mut self) {
        if self.streams.len() > 1 && self.pause.is_none() {
            self.scrollback.lines.make_contiguous().sort_by_key(|line| line.time);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.scrollback.lines.is_empty()
    }

    /// `None` while it follows.
    pub fn new_while_paused(&self) -> Option<usize> {
        self.pause.as_ref().map(|pause| pause.arrived.lines.len() + pause.arrived.dropped)
    }

    fn is_admitted(&self, line: &LogLine) -> bool {
        !self.only_matching || line.is_match || self.pattern.is_empty()
    }

    fn is_shown(&self, line: &LogLine) -> bool {
        self.is_admitted(line) && (!line.is_folded || self.is_raw || line.is_match)
    }

    /// Oldest first, with their positions.
    fn shown(
        &self,
        positions: impl RangeBounds<usize>,
    ) -> impl DoubleEndedIterator<Item = (usize, &LogLine)> {
        let all = self.scrollback.lines.iter().enumerate();
        all.filter(move |(position, line)| positions.contains(position) && self.is_shown(line))
    }

    /// Folded ones too.
    pub fn all_shown(&self) -> impl Iterator<Item = &LogLine> {
        self.scrollback.lines.iter().filter(|line| self.is_admitted(line))
    }

    /// The one that a search led to, else the lowest in view, with its position.
    pub fn pointed(&self) -> Option<(usize, &LogLine)> {
        let found = self.pause.as_ref().and_then(|pause| pause.found);
        self.shown(..=found.unwrap_or(self.place().line)).next_back()
    }

    /// The pointed line, and those folded under it.
    pub fn pointed_whole(&self) -> Vec<LogLine> {
        let Some((position, first)) = self.pointed() else { return Vec::new() };
        let later = self
            .scrollback
            .lines
            .range(position + 1..)
            .filter(|line| line.is_folded && line.origin == first.origin);
        [first].into_iter().chain(later.take(first.folds as usize)).cloned().collect()
    }

    pub fn point_at_neighbour(&mut self, is_upwards: bool, page: usize, height: Height) {
        let Some((from, _)) = self.pointed() else { return };
        let next = if is_upwards { self.shown(..from).next_back() } else { self.shown(from + 1..).next() };
        self.point_at(next.map_or(from, |(line, _)| line), page, height);
    }

    fn place(&self) -> Cursor {
        let end = Cursor { line: self.scrollback.lines.len().saturating_sub(1), rows_below: 0 };
        self.pause.as_ref().map_or(end, |pause| pause.place)
    }

    /// The lines from the bottom of the view upwards, each with whether it is pointed at, and how many
    /// of their rows lie below the view.
    pub fn upwards(&self) -> (impl Iterator<Item = (&LogLine, bool)>, usize) {
        let Cursor { line, rows_below } = self.place();
        let pointed = self.pause.as_ref().and_then(|_| self.pointed()).map(|(position, _)| position);
        let unfinished = self
            .streams
            .values()
            .flat_map(|it| &it.unfinished)
            .filter(|line| self.pause.is_none() && self.is_shown(line));
        let finished =
            self.shown(..=line).rev().map(move |(position, line)| (line, pointed == Some(position)));
        (unfinished.map(|line| (line, false)).chain(finished), rows_below)
    }

    pub fn pause(&mut self) {
        self.pause_at(self.place());
    }

    fn pause_at(&mut self, place: Cursor) -> &mut Pause {
        let pause = self.pause.get_or_insert_with(|| Pause {
            place,
            arrived: Scrollback::default(),
            found: None,
            is_detached: false,
        });
        pause.place = place;
        pause
    }

    pub fn follow(&mut self) {
        let Some(Pause { arrived, is_detached, .. }) = self.pause.take() else { return };
        (self.fetching, self.has_oldest) = (None, false);
        if is_detached {
            // The streams are opened afresh, and bring the latest lines.
            self.switch_to(Vec::new());
        } else if arrived.dropped > 0 {
            // It is full by itself, and the older lines would only stand before a gap.
            self.scrollback = arrived;
        } else {
            arrived.lines.into_iter().for_each(|line| self.scrollback.push(line));
        }
    }

    /// Up pauses, and stops where the first line is at the top. Down past the end follows again.
    pub fn scroll(&mut self, rows: isize, page: usize, height: Height) {
        let Cursor { line, rows_below } = self.place();
        let place = match rows {
            ..0 => self.place_above(line, rows_below.saturating_add(rows.unsigned_abs()), page, height),
            0.. => self.place_below(line, rows_below, rows.unsigned_abs(), height),
        };
        match place {
            Some(place) => self.pause_at(place).found = None,
            None if self.is_detached() && rows < isize::MAX => self.ask_for_newer(),
            None => self.follow(),
        }
        if rows < 0 && place.is_some() && place == self.place_at_top(page, height) {
            self.ask_for_older();
        }
    }

    fn place_above(&self, start: usize, mut rows: usize, page: usize, height: Height) -> Option<Cursor> {
        let highest = self.place_at_top(page, height)?;
        if rows < isize::MAX.unsigned_abs() {
            for (line, text) in self.shown(highest.line..=start).rev() {
                match rows.checked_sub(height(text)) {
                    Some(rest) => rows = rest,
                    None if line == highest.line && rows > highest.rows_below => break,
                    None => return Some(Cursor { line, rows_below: rows }),
                }
            }
        }
        Some(highest)
    }

    fn place_at_top(&self, page: usize, height: Height) -> Option<Cursor> {
        let (mut filled, mut place) = (0, None);
        for (line, text) in self.shown(..) {
            filled += height(text);
            place = Some(Cursor { line, rows_below: filled.saturating_sub(page.max(1)) });
            if filled >= page {
                break;
            }
        }
        place
    }

    fn place_below(&self, line: usize, rows_below: usize, rows: usize, height: Height) -> Option<Cursor> {
        if rows == isize::MAX.unsigned_abs() {
            return None;
        }
        let (mut place, mut later) = (Cursor { line, rows_below }, self.shown(line + 1..));
        while place.rows_below < rows {
            let (line, text) = later.next()?;
            place = Cursor { line, rows_below: place.rows_below + height(text) };
        }
        Some(Cursor { rows_below: place.rows_below - rows, ..place })
    }

    pub fn pattern(&self) -> &Pattern {
        &self.pattern
    }

    pub fn set_pattern(&mut self, text: &str) {
        self.pattern = Pattern::new(text);
        let arrived = self.pause.iter_mut().flat_map(|pause| {
            pause.found = None;
            &mut pause.arrived.lines
        });
        for line in self.scrollback.lines.iter_mut().chain(arrived) {
            line.is_match = self.pattern.is_in(line);
        }
    }

    pub fn matches(&self) -> usize {
        self.scrollback.lines.iter().filter(|line| line.is_match).count()
    }

    /// Brings the next match to the middle of the view. False if there is none that way.
    pub fn find(&mut self, is_upwards: bool, page: usize, height: Height) -> bool {
        let from = self.pause.as_ref().and_then(|pause| pause.found).unwrap_or(self.place().line + 1);
        let is_match = |(_, line): &(usize, &LogLine)| line.is_match;
        let found = if is_upwards {
            self.shown(..from).rfind(is_match)
        } else {
            self.shown(from + 1..).find(is_match)
        };
        found.map(|(line, _)| line).map(|line| self.point_at(line, page, height)).is_some()
    }

    fn point_at(&mut self, line: usize, page: usize, height: Height) {
        let first_row = self.scrollback.lines.get(line).map_or(0, |text| height(text).saturating_sub(1));
        let centred = (0..=page / 2).rev().find_map(|rows| self.place_below(line, first_row, rows, height));
        let Cursor { line: bottom, rows_below } = centred.unwrap_or(Cursor { line, rows_below: 0 });
        let place = self.place_above(bottom, rows_below, page, height).unwrap_or(self.place());
        self.pause_at(place).found = Some(line);
    }

    /// After a change to which lines show or how tall they are.
    pub fn realign(&mut self, page: usize, height: Height) {
        if self.pause.is_some() {
            let line = self.place().line;
            self.pause_at(self.place_above(line, 0, page, height).unwrap_or(Cursor { line, rows_below: 0 }));
        }
    }
}
