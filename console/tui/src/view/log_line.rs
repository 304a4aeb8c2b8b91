//! One log line as rows of styled text: its own colours, its level, and what a search found.

use std::{borrow::Cow, ops::Range};

use ansi_to_tui::IntoText;
use ratatui::{
    style::{Color, Modifier, Style},
    text::Span,
};
use unicode_segmentation::UnicodeSegmentation;
use unicode_width::UnicodeWidthStr;

use super::canvas::{Spans, fit, head, width_of};
use crate::{
    model::{LogLine, Pattern, Record},
    theme::{Role, Theme},
};

/// A level comes before the message, after a timestamp at most.
const LEVEL_WITHIN: usize = 72;

fn level_role(word: &str) -> Option<Role> {
    match word.to_ascii_lowercase().as_str() {
        "error" | "err" | "fatal" | "panic" | "crit" | "critical" | "emerg" => Some(Role::Bad),
        "warn" | "warning" | "wrn" => Some(Role::Warning),
        "info" | "inf" | "notice" => Some(Role::Good),
        "debug" | "dbg" | "trace" => Some(Role::Muted),
        _ => None,
    }
}

/// A level is in capitals, or first, or the value of a field such as `level=warn` or `[warn]`.
fn find_level(text: &str) -> Option<(Range<usize>, Role)> {
    let start = &text[..text.floor_char_boundary(LEVEL_WITHIN)];
    let mut at = 0;
    start.split_inclusive(|it: char| !it.is_ascii_alphabetic()).find_map(|piece| {
        let word = piece.trim_end_matches(|it: char| !it.is_ascii_alphabetic());
        let (before, place) = (&start[..at], at..at + word.len());
        at += piece.len();
        let is_labelled = before.is_empty()
            || before.ends_with('[')
            || before.trim_end_matches(['=', ':', '"', ' ']).ends_with("level");
        let stands_out = is_labelled || word.bytes().all(|byte| byte.is_ascii_uppercase());
        Some((place, level_role(word).filter(|_| stands_out)?))
    })
}

/// The line's own colours, with "reset" meaning the theme's and not the terminal's.
fn own_styles(line: &LogLine) -> Vec<(Range<usize>, Style)> {
    let parsed = line.text.contains('\x1b').then(|| line.text.as_bytes().into_text().ok()).flatten();
    let mut end = 0;
    let styled = |span: Span| {
        let start = end;
        end += span.content.len();
        let [fg, bg] = [span.style.fg, span.style.bg].map(|colour| colour.filter(|it| *it != Color::Reset));
        (start..end, Style { fg, bg, sub_modifier: Modifier::empty(), ..span.style })
    };
    parsed.into_iter().flat_map(|text| text.lines).flat_map(|line| line.spans).map(styled).collect()
}

/// Where a line breaks at this width. It has at least one row.
pub fn breaks(text: &str, width: usize) -> impl Iterator<Item = Range<usize>> {
    let row_from = move |start: usize| {
        let rest = &text[start..];
        let length = if rest.len() <= width { rest.len() } else { head(rest, width).len() };
        start..start + length.max(rest.graphemes(true).next().map_or(0, str::len))
    };
    std::iter::successors(Some(row_from(0)), move |row| (row.end < text.len()).then(|| row_from(row.end)))
}

/// The part of an unwrapped line that shows. It is a little over `width`, so that a cut gets its ellipsis.
pub fn window(text: &str, shift: usize, width: usize) -> Range<usize> {
    let start = head(text, shift).len();
    start..start + head(&text[start..], width + 2).len()
}

pub struct Styled {
    pub text: String,
    /// Later ones lie over earlier ones.
    layers: [Vec<(Range<usize>, Style)>; 2],
    /// Lines that are folded under it.
    folds: u32,
}

/// As it is shown, with where its fields begin if it is a record.
pub fn reading(line: &LogLine, is_raw: bool) -> (Cow<'_, str>, Option<usize>) {
    let plain = line.plain();
    match (!is_raw && !line.is_marker).then(|| Record::parse(&plain)).flatten().map(Record::into_line) {
        Some((text, fields)) => (text.into(), Some(fields)),
        None => (plain, None),
    }
}

impl Styled {
    pub fn new(theme: &Theme, line: &LogLine, pattern: &Pattern, is_raw: bool) -> Self {
        let (text, fields) = reading(line, is_raw);
        let mut base = if fields.is_some() { Vec::new() } else { own_styles(line) };
        if line.is_marker {
            base = vec![(0..text.len(), theme.style(Role::Busy))];
        } else if base.is_empty() {
            base.extend(
                find_level(&text[..fields.unwrap_or(text.len())])
                    .map(|(place, role)| (place, theme.style(role))),
            );
            base.extend(fields.map(|start| (start..text.len(), theme.style(Role::Muted))));
        }
        let found = if line.is_match { pattern.places(&text) } else { Vec::new() };
        let found = found.into_iter().map(|place| (place, theme.style(Role::Found))).collect();
        Self { text: text.into_owned(), layers: [base, found], folds: if is_raw { 0 } else { line.folds } }
    }

    /// Within `width`, with the count of what is folded under it.
    pub fn last_row(&self, theme: &Theme, part: Range<usize>, width: usize) -> Spans {
        let words = if width < 50 {
            ""
        } else if self.folds == 1 {
            " more line"
        } else {
            " more lines"
        };
        let note = Vec::from_iter(
            (self.folds > 0).then(|| theme.span(Role::Accent, format!("  ▸ {}{words}", self.folds))),
        );
        [fit(self.row(part), width.saturating_sub(width_of(&note))), note].concat()
    }

    pub fn row(&self, part: Range<usize>) -> Spans {
        let mut spans: Spans = Vec::new();
        let graphemes = self.text[part.clone()].grapheme_indices(true).filter(|(_, it)| it.width() > 0);
        for (offset, grapheme) in graphemes {
            let at = part.start + offset;
            let style = self.layers.iter().fold(Style::new(), |style, layer| {
                let first_open = layer.get(layer.partition_point(|(place, _)| place.end <= at));
                first_open
                    .filter(|(place, _)| place.contains(&at))
                    .map_or(style, |(_, over)| style.patch(*over))
            });
            match spans.last_mut().filter(|last| last.style == style) {
                Some(last) => last.content.to_mut().push_str(grapheme),
                None => spans.push(Span::styled(grapheme.to_owned(), style)),
            }
        }
        spans
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_level_is_found_in_common_formats_and_not_in_prose() {
        let level = |text| find_level(text).map(|(place, _)| &text[place]);
        assert_eq!(level("2026-03-01T12:00:00Z WARN disk"), Some("WARN"));
        assert_eq!(level(r#"{"time":1,"level":"error","msg":"x"}"#), Some("error"));
        assert_eq!(level("t=1 level=info msg=x"), Some("info"));
        assert_eq!(level("12:00 [crit] 1#1: x"), Some("crit"));
        assert_eq!(level("found no error in 日本"), None);
    }
}
