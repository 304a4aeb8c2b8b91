//! What a search of the log looks for, and what it leaves out.

use std::ops::Range;

use regex::{Regex, RegexBuilder};

use super::LogLine;

/// The nodes refuse a larger one.
const LARGEST: usize = 1 << 20;

/// Typed as `WANTED`, `WANTED !UNWANTED` or `!UNWANTED`.
#[derive(Debug, Default)]
pub struct Pattern {
    pub text: String,
    wanted: Option<Regex>,
    unwanted: Option<Regex>,
}

/// Case counts only if it has a capital. What is no regular expression is plain text.
fn compile(text: &str) -> Option<Regex> {
    let has_capital = text.char_indices().any(|(at, it)| it.is_uppercase() && !text[..at].ends_with('\\'));
    let build = |pattern: &str| {
        RegexBuilder::new(&format!("{}{pattern}", if has_capital { "" } else { "(?i)" }))
            .size_limit(LARGEST)
            .build()
    };
    build(text).or_else(|_| build(&regex::escape(text))).ok().filter(|_| !text.is_empty())
}

impl Pattern {
    pub fn new(text: &str) -> Self {
        let spaced = format!(" {text}");
        let parts = spaced.split_once(" !").filter(|(_, unwanted)| !unwanted.starts_with(['=', ' ']));
        let (wanted, unwanted) = parts.unwrap_or((&spaced, ""));
        Self {
            text: text.into(),
            wanted: compile(wanted.get(1..).unwrap_or_default()),
            unwanted: compile(unwanted),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.wanted.is_none() && self.unwanted.is_none()
    }

    pub fn is_in(&self, line: &LogLine) -> bool {
        !self.is_empty() && {
            let text = line.plain();
            self.wanted.iter().all(|it| it.is_match(&text))
                && !self.unwanted.iter().any(|it| it.is_match(&text))
        }
    }

    pub fn places(&self, text: &str) -> Vec<Range<usize>> {
        self.wanted
            .iter()
            .flat_map(|it| it.find_iter(text))
            .map(|found| found.range())
            .filter(|it| !it.is_empty())
            .collect()
    }

    /// The wanted and the unwanted, as a node takes them.
    pub fn expressions(&self) -> [String; 2] {
        [&self.wanted, &self.unwanted].map(|it| it.as_ref().map_or("", Regex::as_str).to_owned())
    }
}
