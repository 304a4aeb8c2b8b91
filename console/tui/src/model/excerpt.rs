//! Parts of a log that are asked for, beyond the lines that its stream brings.

use jiff::Timestamp;

use super::LogLine;

/// Lines that were written together share a time, so each bound includes its own.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fetch {
    /// The last so many. `None`: up to now.
    UpTo(Option<Timestamp>, u32),
    /// The first so many.
    From(Timestamp, u32),
    Around(Timestamp),
    /// Around the nearest match that way.
    MatchUpTo(Timestamp),
    MatchFrom(Timestamp),
}

#[derive(Debug, Clone, Default)]
pub struct Excerpt {
    /// Oldest first.
    pub lines: Vec<LogLine>,
    /// The time that they are around.
    pub centre: Option<Timestamp>,
}
