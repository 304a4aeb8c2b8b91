//! A service's or a node's past: a window on its figures, and one cursor through them, its events and its log.

use jiff::{SignedDuration, Timestamp};
use mcp_client::{actions::history::Subject, model::fleet::Event};
use mcp_proto::v1::{Figures, Sample};

use super::{Model, Scrollback, Ticket, severity_health};

/// Seconds to a column. Each divides, or is a multiple of, each step that the nodes keep.
const STEPS: [i64; 9] = [5, 15, 60, 300, 600, 1800, 3600, 7200, 21_600];
const KEPT: i64 = 7 * 86_400;
/// How often the nodes take a sample.
const SAMPLED_EVERY: i64 = 5;

/// The time that the graphs cover, in Unix seconds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Window {
    pub since: i64,
    pub until: i64,
    pub step: i64,
}

impl Window {
    pub fn column_of(self, second: i64) -> Option<usize> {
        (self.since..self.until).contains(&second).then(|| ((second - self.since) / self.step) as usize)
    }

    pub fn columns(self) -> impl Iterator<Item = i64> {
        (self.since..self.until).step_by(self.step as usize)
    }
}

/// The answer to a question that changes as the operator moves. One is in flight at a time.
#[derive(Debug)]
pub struct Reading<Q, A> {
    asked: Option<Q>,
    awaited: Option<Ticket>,
    /// It stays while the next is awaited.
    pub answer: Option<Result<A, String>>,
}

impl<Q: PartialEq, A> Reading<Q, A> {
    const NONE: Self = Self { asked: None, awaited: None, answer: None };

    /// The ticket to ask with, if it is time to.
    pub fn ask(&mut self, question: Q, last_ticket: &mut Ticket) -> Option<Ticket> {
        if self.awaited.is_some() || self.asked.as_ref() == Some(&question) {
            return None;
        }
        last_ticket.0 += 1;
        (self.asked, self.awaited) = (Some(question), Some(*last_ticket));
        self.awaited
    }

    pub fn receive(&mut self, ticket: Ticket, answer: Result<A, String>) {
        if self.awaited.take_if(|awaited| *awaited == ticket).is_some() {
            self.answer = Some(answer);
        }
    }

    pub fn value(&self) -> Option<&A> {
        self.answer.as_ref()?.as_ref().ok()
    }

    /// Changes every few seconds if the answer is to be had again: because it `is_growing`, or was an error.
    pub fn edition(&self, is_growing: bool, now: Timestamp, every: i64) -> i64 {
        if is_growing || matches!(self.answer, Some(Err(_))) { now.as_second() / every } else { 0 }
    }
}

#[derive(Debug)]
pub struct Timeline {
    pub subject: Subject,
    /// Into [`STEPS`].
    zoom: usize,
    /// `None`: now.
    pub cursor: Option<Timestamp>,
    /// A second in the last column. `None`: now.
    end: Option<i64>,
    pub figures: Reading<(Window, i64), Figures>,
    /// Up to the cursor.
    pub log: Reading<(Option<Timestamp>, i64), Scrollback>,
    /// The service's events, as the master had them when this was opened.
    pub recalled: Vec<Event>,
    /// Lines of the log that are scrolled out below.
    pub scroll: usize,
}

impl Timeline {
    /// Several screens of it, and room for a trace that folds into one line.
    pub const LOG_LINES: u32 = 400;

    /// It covers the last `seconds`, if a minute to a column is enough for that.
    pub fn new(subject: Subject, seconds: i64, columns: usize) -> Self {
        let zoom = STEPS
            .iter()
            .position(|step| step * columns as i64 * 9 / 10 >= seconds || *step == 60)
            .unwrap_or(0);
        Self {
            subject,
            zoom,
            cursor: None,
            end: None,
            figures: Reading::NONE,
            log: Reading::NONE,
            recalled: Vec::new(),
            scroll: 0,
        }
    }

    pub fn window(&self, columns: usize, now: Timestamp) -> Window {
        let step = STEPS[self.zoom];
        let until = (self.end.unwrap_or(now.as_second()).div_euclid(step) + 1) * step;
        Window { since: until - step * columns.max(1) as i64, until, step }
    }

    pub fn figures_question(&self, columns: usize, now: Timestamp) -> (Window, i64) {
        let window = self.window(columns, now);
        (window, self.figures.edition(window.until + SAMPLED_EVERY > now.as_second(), now, 2))
    }

    /// The end of the cursor's second or, at an event's own time, a moment later, since clocks differ.
    pub fn log_end(&self) -> Option<Timestamp> {
        let cursor = self.cursor?;
        let more = if cursor.subsec_nanosecond() == 0 { 999_999_999 } else { 200_000_000 };
        cursor.checked_add(SignedDuration::from_nanos(more)).ok()
    }

    /// The window follows, by half its width, when the cursor leaves it.
    pub fn go_to(&mut self, time: Timestamp, columns: usize, now: Timestamp) {
        let time = time.max(now.saturating_sub(SignedDuration::from_secs(KEPT)).unwrap_or(now));
        (self.cursor, self.scroll) = (Some(time).filter(|time| *time < now), 0);
        self.keep_in_view(columns, now);
    }

    pub fn keep_in_view(&mut self, columns: usize, now: Timestamp) {
        let window = self.window(columns, now);
        match self.cursor.map(Timestamp::as_second) {
            Some(second) if window.column_of(second).is_some() => {}
            Some(second) => {
                self.end =
                    Some(second + (window.until - window.since - 1) / 2).filter(|end| *end < now.as_second())
            }
            None => self.end = None,
        }
    }

    /// To the last second of another column.
    pub fn step(&mut self, by: isize, columns: usize, now: Timestamp) {
        let step = STEPS[self.zoom];
        let column = self.cursor.unwrap_or(now).as_second().div_euclid(step) + (by as i64).clamp(-KEPT, KEPT);
        self.go_to(Timestamp::from_second((column + 1) * step - 1).unwrap_or(now), columns, now);
    }

    /// Outwards, and no further than shows all that is kept.
    pub fn zoom(&mut self, by: isize, columns: usize, now: Timestamp) {
        let widest = STEPS.iter().position(|step| step * columns as i64 >= KEPT).unwrap_or(STEPS.len() - 1);
        (self.zoom, self.end) = (self.zoom.saturating_add_signed(by).min(widest), None);
        self.keep_in_view(columns, now);
    }

    /// The one that covers this second.
    pub fn sample_at(&self, second: i64) -> Option<&Sample> {
        let Figures { samples, step_seconds, .. } = self.figures.value()?;
        let sample = samples.get(samples.partition_point(|it| it.unix_seconds <= second).checked_sub(1)?)?;
        (second < sample.unix_seconds + i64::from(*step_seconds)).then_some(sample)
    }

    /// At the cursor or, while that is now, the latest if it is fresh.
    pub fn pointed_sample(&self, now: Timestamp) -> Option<&Sample> {
        let second = self.cursor.unwrap_or(now).as_second();
        let is_recent = now.as_second() - second < 2 * SAMPLED_EVERY;
        let earlier = (1..=2).filter(|_| is_recent).map(|back| second - back * SAMPLED_EVERY);
        [second].into_iter().chain(earlier).find_map(|second| self.sample_at(second))
    }

    /// Oldest first.
    pub fn events<'a>(&'a self, model: &'a Model) -> impl DoubleEndedIterator<Item = &'a Event> {
        let known = self.recalled.last().map(|event| event.id);
        let is_about_it = move |event: &&Event| {
            Some(event.id) > known
                && match &self.subject {
                    Subject::Service(name) => event.service.as_ref() == Some(name),
                    Subject::Node(name) => event.node.as_ref() == Some(name),
                }
        };
        self.recalled.iter().chain(model.events.iter().filter(is_about_it))
    }

    /// When something went wrong: each event that says so, and each step in which requests began to fail.
    pub fn errors(&self, model: &Model) -> Vec<Timestamp> {
        let events = self
            .events(model)
            .filter(|event| severity_health(event.severity).is_problem())
            .map(|event| event.time);
        let fails = |sample: Option<&Sample>| sample.is_some_and(|it| it.errors_per_second() > 0.0);
        let samples = self.figures.value().into_iter().flat_map(|it| &it.samples);
        let onsets = samples.filter(|it| fails(Some(it)) && !fails(self.sample_at(it.unix_seconds - 1)));
        events
            .chain(
                onsets.filter_map(|it| {
                    Timestamp::from_second(it.unix_seconds + i64::from(it.seconds) - 1).ok()
                }),
            )
            .collect()
    }
}
