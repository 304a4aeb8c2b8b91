//! The page that shows one log line whole: each field of a record, and the trace that is folded under it.

use mcp_client::ansi::without_colours;
use unicode_width::UnicodeWidthStr;

use super::sheet::Sheet;
use crate::{
    model::{Model, Record},
    theme::Role,
};

/// A longer key would leave no room for the values.
const WIDEST_KEY: usize = 24;

pub fn write(sheet: &mut Sheet, model: &Model) -> String {
    let lines = model.logs.pointed_whole();
    let Some((first, frames)) = lines.split_first() else { return "Log line".into() };
    match Record::parse(&first.plain()).filter(|_| !model.logs.is_raw) {
        None => sheet.text(Role::Text, &first.plain()),
        Some(Record(fields)) => {
            let widest = fields.iter().map(|(key, _)| key.width()).max().unwrap_or(0).min(WIDEST_KEY);
            for (key, value) in fields {
                let value =
                    Vec::from_iter(value.lines().map(|line| without_colours(line.as_bytes()))).join("\n");
                sheet.hanging(
                    vec![model.theme.span(Role::Muted, format!("{key:widest$}  "))],
                    Role::Text,
                    &value,
                );
            }
        }
    }
    frames.iter().for_each(|frame| sheet.text(Role::Text, &frame.plain()));
    format!(
        "{} at {}",
        if first.origin.is_empty() { "MCP" } else { &first.origin },
        model.local_time(first.time, "%F %T%.3f")
    )
}
