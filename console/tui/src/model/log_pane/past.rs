//! Going beyond the lines that the pane holds, to those that only the nodes keep.

use jiff::{SignedDuration, Timestamp};

use super::{Cursor, Height, LogPane};
use crate::model::{Excerpt, Fetch, LogLine, Scrollback};

const LINES_AT_A_TIME: u32 = 2000;

impl LogPane {
    pub fn is_detached(&self) -> bool {
        self.pause.as_ref().is_some_and(|pause| pause.is_detached)
    }

    fn held_at(&self, time: Timestamp) -> impl Iterator<Item = &LogLine> {
        self.scrollback.lines.iter().filter(move |line| line.time == time)
    }

    /// Enough to get past the lines at the edge, which come again.
    fn count_beyond(&self, edge: Timestamp) -> u32 {
        LINES_AT_A_TIME + self.held_at(edge).count() as u32
    }

    pub(super) fn ask_for_older(&mut self) {
        let edge = self.scrollback.lines.front().filter(|_| !self.has_oldest && self.fetching.is_none());
        self.to_fetch = edge.map(|edge| Fetch::UpTo(Some(edge.time), self.count_beyond(edge.time)));
    }

    pub(super) fn ask_for_newer(&mut self) {
        let edge = self.scrollback.lines.back().filter(|_| self.fetching.is_none());
        self.to_fetch = edge.map(|edge| Fetch::From(edge.time, self.count_beyond(edge.time)));
    }

    /// False if there are no more lines that way.
    pub fn ask_for_match(&mut self, is_upwards: bool) -> bool {
        let lines = &self.scrollback.lines;
        let edge = if is_upwards {
            lines.front().filter(|_| !self.has_oldest)
        } else {
            lines.back().filter(|_| self.is_detached())
        };
        let Some(edge) = edge.map(|line| line.time).filter(|_| !self.pattern.is_empty()) else {
            return false;
        };
        // A match that is held must not be found again.
        let past = SignedDuration::from_nanos(self.held_at(edge).any(|line| line.is_match).into());
        self.to_fetch = match is_upwards {
            true => edge.checked_sub(past).ok().map(Fetch::MatchUpTo),
            false => edge.checked_add(past).ok().map(Fetch::MatchFrom),
        };
        true
    }

    pub fn take_in(&mut self, fetch: Fetch, Excerpt { lines, centre }: Excerpt, page: usize, height: Height) {
        let lines = Vec::from_iter(lines.into_iter().map(|line| self.admit(line)));
        match fetch {
            Fetch::UpTo(Some(edge), _) => self.extend_upwards(lines, edge),
            Fetch::From(edge, _) => self.extend_downwards(lines, edge),
            _ => {
                (self.scrollback, self.has_oldest) = (Scrollback::from_iter(lines), false);
                self.pause_at(Cursor { line: 0, rows_below: 0 }).is_detached = true;
                let is_at_centre = |line: &LogLine| Some(line.time) == centre && line.is_match;
                let mut matches = self.shown(..).filter(|(_, line)| is_at_centre(line));
                let found = match fetch {
                    Fetch::MatchUpTo(_) => matches.next_back(),
                    _ => matches.next(),
                };
                drop(matches);
                let later = || self.shown(..).find(|(_, line)| Some(line.time) >= centre);
                let found =
                    found.or_else(later).or_else(|| self.shown(..).next_back()).map_or(0, |(line, _)| line);
                self.point_at(found, page, height);
            }
        }
    }

    fn extend_upwards(&mut self, older: Vec<LogLine>, edge: Timestamp) {
        let (Some(pause), held) = (&mut self.pause, &mut self.scrollback) else { return };
        let repeated = held.lines.iter().take_while(|line| line.time <= edge).count();
        let gained = older.len().saturating_sub(repeated);
        self.has_oldest = gained == 0;
        if gained == 0 {
            return;
        }
        let later = std::mem::replace(held, Scrollback::from_iter(older)).lines.into_iter().skip(repeated);
        for line in later {
            if !held.has_room_for(&line) {
                pause.is_detached = true;
                break;
            }
            held.push(line);
        }
        let moved = |line: usize| {
            (line + gained).saturating_sub(held.dropped).min(held.lines.len().saturating_sub(1))
        };
        (pause.place.line, pause.found) = (moved(pause.place.line), pause.found.map(moved));
    }

    fn extend_downwards(&mut self, newer: Vec<LogLine>, edge: Timestamp) {
        let (Some(pause), held) = (&mut self.pause, &mut self.scrollback) else { return };
        let repeated = held.lines.iter().rev().take_while(|line| line.time >= edge).count();
        if newer.len() <= repeated {
            return self.follow();
        }
        let earlier = held.lines.len() - repeated;
        *held = std::mem::take(&mut held.lines).into_iter().take(earlier).chain(newer).collect();
        (pause.place.line, pause.found) = (pause.place.line.saturating_sub(held.dropped), None);
        self.has_oldest &= held.dropped == 0;
    }
}
