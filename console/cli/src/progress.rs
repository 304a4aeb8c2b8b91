//! Work under way, on stderr. A terminal has a few lines that are redrawn in place, below all that has been
//! printed. A log gets a line now and then.

use std::{
    env,
    io::{self, IsTerminal, Write},
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use mcp_client::format::{bytes, percent};
use mcp_proto::text::printable;
use unicode_width::UnicodeWidthChar;

/// Often enough that a CI job is not taken for hung.
const LOG_EVERY: Duration = Duration::from_secs(10);

struct Area {
    lines: Vec<String>,
    /// For a log: when the work began, or was last written of.
    quiet_since: Option<Instant>,
}

static AREA: Mutex<Area> = Mutex::new(Area { lines: Vec::new(), quiet_since: None });

fn area() -> MutexGuard<'static, Area> {
    AREA.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether progress is redrawn in place.
pub fn is_live() -> bool {
    io::stderr().is_terminal() && env::var_os("TERM").is_none_or(|term| term != "dumb")
}

impl Area {
    fn erasure(&self) -> String {
        if self.lines.is_empty() { String::new() } else { format!("\r\x1b[{}A\x1b[J", self.lines.len()) }
    }

    fn drawing(&self) -> String {
        self.lines.iter().map(|line| format!("{line}\n")).collect()
    }
}

fn emit(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

/// A line that wrapped or scrolled away could not be erased.
fn fit(mut lines: Vec<String>, columns: usize, rows: usize) -> Vec<String> {
    let room = rows.saturating_sub(2).max(1);
    if lines.len() > room + 1 {
        let hidden = lines.split_off(room).len();
        lines.push(format!("  and {hidden} more"));
    }
    let cut = |line: &String| {
        let mut width = 0;
        let fits = |character: &char| {
            width += character.width().unwrap_or(0);
            width < columns
        };
        printable(line).chars().take_while(fits).collect()
    };
    lines.iter().map(cut).collect()
}

/// Replaces what was shown before. With no lines, the work is over.
pub fn show(lines: impl IntoIterator<Item = String>) {
    let (lines, mut area) = (Vec::from_iter(lines), area());
    if is_live() {
        let size = rustix::termios::tcgetwinsize(io::stderr()).ok().filter(|size| size.ws_col > 0);
        let (columns, rows) = size.map_or((80, 24), |size| (size.ws_col, size.ws_row));
        let (erasure, lines) = (area.erasure(), fit(lines, columns.into(), rows.into()));
        if lines != area.lines {
            area.lines = lines;
            emit(&(erasure + &area.drawing()));
        }
    } else if lines.is_empty() {
        area.quiet_since = None;
    } else if area.quiet_since.get_or_insert_with(Instant::now).elapsed() >= LOG_EVERY {
        area.quiet_since = Some(Instant::now());
        lines.iter().for_each(|line| emit(&format!("{}\n", printable(line))));
    }
}

pub fn clear() {
    show([]);
}

/// Lets `print` write whole lines above the progress.
pub fn above<T>(print: impl FnOnce() -> T) -> T {
    let area = area();
    emit(&area.erasure());
    let printed = print();
    emit(&area.drawing());
    printed
}

/// As in `12M of 48M (25%), 6.0M/s`. A figure of zero is not known, and is left out.
pub fn amount(done: u64, total: u64, per_second: u64) -> String {
    let mut text = bytes(done);
    if total > 0 {
        text += &format!(" of {} ({})", bytes(total), percent((done as f64 / total as f64).min(1.0)));
    }
    if per_second > 0 {
        text += &format!(", {}/s", bytes(per_second));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_never_wraps_or_scrolls() {
        let lines = ["日本語のログ", "a\x1b[2Jb", "c", "d", "e"].map(String::from).to_vec();
        assert_eq!(fit(lines, 8, 4), ["日本語", "a^[[2Jb", "  and 3"]);
    }

    #[test]
    fn an_amount_shows_only_what_is_known() {
        assert_eq!(amount(12 << 20, 48 << 20, 6 << 20), "12M of 48M (25%), 6.0M/s");
        assert_eq!(amount(12 << 20, 0, 0), "12M");
    }
}
