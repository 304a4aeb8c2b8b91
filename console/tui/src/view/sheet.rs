//! Text to be read, wrapped to a width.

use ratatui::{layout::Rect, text::Span};
use unicode_segmentation::UnicodeSegmentation;
use unicode_width::UnicodeWidthStr;

use super::canvas::{Spans, head, width_of};
use crate::{
    model::Model,
    theme::{Role, Theme},
};

const LABEL_WIDTH: usize = 11;

pub struct Sheet<'a> {
    pub theme: &'a Theme,
    pub width: usize,
    pub lines: Vec<Spans>,
}

/// At a space if there is one, and never empty.
fn first_row(text: &str, width: usize) -> &str {
    let fitting = head(text, width);
    match fitting.rfind(' ') {
        _ if fitting.len() == text.len() || text[fitting.len()..].starts_with(' ') && !fitting.is_empty() => {
            fitting
        }
        Some(space @ 1..) => &fitting[..space],
        _ if fitting.is_empty() => text.graphemes(true).next().unwrap_or(text),
        _ => fitting,
    }
}

impl<'a> Sheet<'a> {
    /// For the inside of a frame with this area.
    pub fn within(model: &'a Model, area: Rect) -> Self {
        Self { theme: &model.theme, width: area.width.saturating_sub(4).into(), lines: Vec::new() }
    }

    /// One blank line, never two, and none at the top.
    pub fn gap(&mut self) {
        if self.lines.last().is_some_and(|line| !line.is_empty()) {
            self.lines.push(Vec::new());
        }
    }

    /// A heading does not stay behind without its section.
    pub fn cut_to(&mut self, height: usize) {
        self.lines.truncate(height);
        if self.lines.iter().rev().nth(1).is_some_and(Vec::is_empty) {
            self.lines.pop();
        }
    }

    pub fn heading(&mut self, text: &str) {
        self.gap();
        self.text(Role::Heading, text);
    }

    pub fn text(&mut self, role: Role, text: &str) {
        self.hanging(Vec::new(), role, text);
    }

    /// Nothing, if there is no value.
    pub fn field(&mut self, label: &str, role: Role, value: impl AsRef<str>) {
        if !value.as_ref().is_empty() {
            self.hanging(vec![self.label(label)], role, value.as_ref());
        }
    }

    pub fn label(&self, label: &str) -> Span<'static> {
        self.theme.span(Role::Muted, format!("{label:LABEL_WIDTH$}"))
    }

    /// Text that wraps beside `lead` or, where that leaves too little room, below it.
    pub fn hanging(&mut self, mut lead: Spans, role: Role, text: &str) {
        let mut indent = width_of(&lead);
        if text.is_empty() || indent > self.width / 2 && indent + text.width() > self.width {
            self.lines.push(std::mem::replace(&mut lead, vec![Span::raw("  ")]));
            indent = 2;
        }
        for paragraph in text.lines() {
            let Span { content, style } = self.theme.span(role, paragraph);
            let mut rest = &*content;
            loop {
                let row = first_row(rest, self.width.saturating_sub(indent).max(8));
                let mut line = std::mem::replace(&mut lead, vec![Span::raw(" ".repeat(indent))]);
                line.push(Span::styled(row.to_owned(), style));
                self.lines.push(line);
                rest = rest[row.len()..].trim_start();
                if rest.is_empty() {
                    break;
                }
            }
        }
    }

    /// A message whose first line is prose, and whose others point at a place and so must not wrap.
    pub fn located(&mut self, role: Role, message: &str) {
        let mut lines = message.lines();
        self.text(role, lines.next().unwrap_or_default());
        self.lines.extend(lines.map(|line| vec![self.theme.span(Role::Text, line)]));
    }

    /// A line of a component's output.
    pub fn output(&mut self, line: &str) {
        let plain = mcp_client::ansi::without_colours(line.as_bytes());
        self.hanging(vec![self.theme.span(Role::Border, "│ ")], Role::Text, &plain);
    }
}
