//! Printing. Other people's text passes through here, and reaches the terminal only as text.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
    sync::atomic::{AtomicBool, Ordering},
};

use anstream::{AutoStream, ColorChoice, stream::RawStream};
use clap::builder::styling::{AnsiColor, Style};
use mcp_proto::text::{is_unprintable, printable, printable_lines};
use serde::Serialize;
use unicode_width::UnicodeWidthStr;

use crate::progress;

const GOOD: Style = AnsiColor::Green.on_default();
const DOUBTFUL: Style = AnsiColor::Yellow.on_default();
const BAD: Style = AnsiColor::Red.on_default();
const HEADING: Style = Style::new().bold();

/// The columns that hold our own words, and not a user's.
const VERDICT_COLUMNS: [&str; 4] = ["STATE", "STATUS", "OBSERVED", "RESULT"];

fn style_of(verdict: &str) -> Style {
    match verdict.split(',').next().unwrap_or(verdict) {
        "ok" | "running" | "waiting" | "healthy" => GOOD,
        "warning" | "starting" | "restarting" | "paused" | "unknown" | "skipped" | "removing" => DOUBTFUL,
        "error" | "failed" | "firing" | "crash-loop" | "unhealthy" | "unreachable" | "broken" | "invalid" => {
            BAD
        }
        _ => Style::new(),
    }
}

fn has_colour(stream: &(impl RawStream + IsTerminal)) -> bool {
    IsTerminal::is_terminal(stream) && AutoStream::choice(stream) != ColorChoice::Never
}

fn paint(text: &str, style: Style, has_colour: bool) -> String {
    if has_colour { format!("{style}{text}{style:#}") } else { text.to_owned() }
}

static READER_HAS_LEFT: AtomicBool = AtomicBool::new(false);

/// A command goes on when its reader has left, so that its exit status still says how it went.
fn print(text: &str) -> io::Result<()> {
    match progress::above(|| io::stdout().write_all(text.as_bytes())) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
            READER_HAS_LEFT.store(true, Ordering::Relaxed);
            Ok(())
        }
        written => written,
    }
}

/// For a command that has no end of its own.
pub fn reader_has_left() -> bool {
    READER_HAS_LEFT.load(Ordering::Relaxed)
}

/// A result, on stdout.
pub fn line(text: impl Display) -> io::Result<()> {
    print(&(printable_lines(&text.to_string()) + "\n"))
}

/// A line in which one word, such as `ok` or `failed`, has the colour of its meaning.
pub fn verdict(before: impl Display, word: &str, after: impl Display) -> io::Result<()> {
    let word = paint(&printable(word), style_of(word.trim()), has_colour(&io::stdout()));
    print(&format!("{}{word}{}\n", printable(&before.to_string()), printable_lines(&after.to_string())))
}

/// After a blank line.
pub fn heading(title: &str) -> io::Result<()> {
    print(&format!("\n{}\n", paint(title, HEADING, has_colour(&io::stdout()))))
}

/// Progress, a warning or an error, on stderr. There is nowhere to report a failure to write it.
pub fn note(text: impl Display) {
    let mut text = printable_lines(&text.to_string()) + "\n";
    if let Some((label @ ("error" | "warning"), rest)) = text.split_once(':') {
        text = format!("{}:{rest}", paint(label, style_of(label).bold(), has_colour(&io::stderr())));
    }
    let _ = progress::above(|| io::stderr().write_all(text.as_bytes()));
}

pub fn json(value: &impl Serialize) -> io::Result<()> {
    print(&inert_json(&serde_json::to_string_pretty(value)?))
}

/// One of a stream of values.
pub fn json_line(value: &impl Serialize) -> io::Result<()> {
    print(&inert_json(&serde_json::to_string(value)?))
}

/// JSON lets some characters stand that a terminal would obey. This escapes them, and ends the line.
pub fn inert_json(json: &str) -> String {
    let mut text = String::with_capacity(json.len() + 1);
    for character in json.chars().chain(['\n']) {
        if character != '\n' && is_unprintable(character) {
            text += &format!("\\u{:04x}", u32::from(character));
        } else {
            text.push(character);
        }
    }
    text
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map(|value| value.to_string()).filter(|text| !text.is_empty()).unwrap_or_else(|| "-".into())
}

/// For JSON, where what is not there is null.
pub fn or_null(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let rows = rows.into_iter().map(|row| row.map(|cell| printable(&cell).into_owned()));
    let rows: Vec<_> = [header.map(str::to_owned)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].width()).max().unwrap_or(0));
    let (mut text, has_colour) = (String::new(), has_colour(&io::stdout()));
    for (index, row) in rows.iter().enumerate() {
        let mut padded = String::new();
        for ((cell, title), width) in row.iter().zip(header).zip(widths) {
            let style = match index {
                0 => HEADING,
                _ if VERDICT_COLUMNS.contains(&title) => style_of(cell),
                _ => Style::new(),
            };
            padded += &paint(cell, style, has_colour);
            padded += &" ".repeat(width + 2 - cell.width());
        }
        text += padded.trim_end();
        text.push('\n');
    }
    print(&text)
}
