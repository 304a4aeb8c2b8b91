//! A service's output, as whole lines.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use mcp_proto::{
    names::{NodeName, Target, or_empty},
    v1::{LogBatch, LogSource, LogsRequest},
};
use tokio::time::{Instant, timeout_at};
use tonic::Streaming;

use crate::{Client, Error, Result};

/// A line that has not ended by then is shown as it is.
const UNFINISHED_AFTER: Duration = Duration::from_millis(100);
const RECONNECT: Duration = Duration::from_millis(500);

#[derive(Debug, Clone)]
pub struct LogQuery {
    pub target: Target,
    /// `None`: every copy.
    pub node: Option<NodeName>,
    pub follow: bool,
    /// `None`: all that there is.
    pub tail: Option<u32>,
    pub since: Option<Timestamp>,
    /// Only lines from before it.
    pub until: Option<Timestamp>,
    /// These two are regular expressions, or empty.
    pub grep: String,
    pub exclude: String,
    pub revision: Option<u64>,
    /// A carriage return starts its line afresh, as on a terminal.
    pub redraws: bool,
    /// A longer line loses its end, and says how much.
    pub longest_line: usize,
}

impl LogQuery {
    /// All that is kept, as it was written.
    pub fn of(target: Target) -> Self {
        let (grep, exclude) = Default::default();
        Self {
            target,
            node: None,
            follow: false,
            tail: None,
            since: None,
            until: None,
            grep,
            exclude,
            revision: None,
            redraws: false,
            longest_line: usize::MAX,
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Line {
    pub time: Timestamp,
    /// `component@node` if there are several copies. Empty for a marker about the whole service.
    pub component: String,
    pub source: LogSource,
    /// As written: pass it through [`crate::ansi`] on its way to a terminal.
    pub text: Vec<u8>,
    pub bytes_cut: usize,
}

#[derive(Debug, PartialEq)]
pub enum LogItem {
    Lines(Vec<Line>),
    /// All the lines that have begun and not yet ended. Each comes again, whole, when it does.
    Unfinished(Vec<Line>),
    /// The history has been sent, and what follows is live.
    CaughtUp,
}

/// Drops what a carriage return has written over, and returns whether there was one. One at the end has yet to.
fn redraw(text: &mut Vec<u8>) -> bool {
    let end = text.iter().rposition(|byte| *byte != b'\r').map_or(0, |last| last + 1);
    text.truncate(end + 1);
    text[..end].iter().rposition(|byte| *byte == b'\r').map(|last| text.drain(..=last)).is_some()
}

/// Joins the pieces of long lines.
struct Assembler {
    longest: usize,
    redraws: bool,
    open: BTreeMap<(String, LogSource), Line>,
}

impl Assembler {
    fn take(&mut self, batch: LogBatch) -> Vec<Line> {
        let mut lines = Vec::with_capacity(batch.lines.len());
        for mut piece in batch.lines {
            let time = Timestamp::from_nanosecond(piece.unix_nanos.into()).unwrap_or_default();
            let is_redrawn = self.redraws && redraw(&mut piece.text);
            if self.open.is_empty() && !piece.continues && piece.text.len() <= self.longest {
                let (component, source) = (batch.component.clone(), piece.source());
                lines.push(Line { time, component, source, text: piece.text, bytes_cut: 0 });
                continue;
            }
            let key = (batch.component.clone(), piece.source());
            if key.1 == LogSource::Marker {
                // The run has ended, so a line that it left unfinished is all there will be.
                lines.extend(
                    self.open.extract_if(.., |(component, _), _| *component == key.0).map(|(_, line)| line),
                );
            }
            let mut line = self.open.remove(&key).unwrap_or_else(|| Line {
                time,
                component: key.0.clone(),
                source: key.1,
                text: Vec::new(),
                bytes_cut: 0,
            });
            if is_redrawn || self.redraws && line.text.ends_with(b"\r") && !piece.text.is_empty() {
                (line.text, line.bytes_cut) = (Vec::new(), 0);
            }
            let kept = piece.text.len().min(self.longest - line.text.len());
            line.text.extend(&piece.text[..kept]);
            line.bytes_cut += piece.text.len() - kept;
            if piece.continues {
                self.open.insert(key, line);
            } else {
                lines.push(line);
            }
        }
        lines
    }
}

pub struct LogReader {
    client: Client,
    /// Kept up to date with the cursors, so that it can be made again.
    request: LogsRequest,
    batches: Option<Streaming<LogBatch>>,
    assembler: Assembler,
    is_live: bool,
    /// When the unfinished lines are to be told, if they have changed.
    unfinished_due: Option<Instant>,
}

impl Client {
    pub async fn logs(&self, query: &LogQuery) -> Result<LogReader> {
        let request = LogsRequest {
            node: or_empty(query.node.as_ref()),
            service: query.target.service.to_string(),
            component: or_empty(query.target.component.as_ref()),
            follow: query.follow,
            tail: query.tail,
            since: or_empty(query.since),
            cursors: BTreeMap::new(),
            until: or_empty(query.until),
            grep: query.grep.clone(),
            exclude: query.exclude.clone(),
            revision: query.revision.unwrap_or_default(),
        };
        let assembler =
            Assembler { longest: query.longest_line, redraws: query.redraws, open: BTreeMap::new() };
        let mut reader = LogReader {
            client: self.clone(),
            request,
            batches: None,
            assembler,
            is_live: false,
            unfinished_due: None,
        };
        reader.batches = Some(reader.open().await?);
        Ok(reader)
    }
}

impl LogReader {
    /// For one that does not follow.
    pub async fn read_all(mut self) -> Result<Vec<Line>> {
        let mut all = Vec::new();
        while let Some(item) = self.next().await? {
            if let LogItem::Lines(lines) = item {
                all.extend(lines);
            }
        }
        Ok(all)
    }

    async fn open(&mut self) -> Result<Streaming<LogBatch>> {
        self.client.backend().logs(self.request.clone()).await
    }

    /// `None` at the end. Once live, it outlasts a lost link: it marks the break, waits, and goes on
    /// from the line where it stopped.
    pub async fn next(&mut self) -> Result<Option<LogItem>> {
        let peer = self.client.backend().name();
        loop {
            let (was_lost, due) = (
                self.batches.is_none(),
                self.unfinished_due.filter(|_| self.is_live && self.batches.is_some()),
            );
            if due.is_some_and(|due| due <= Instant::now()) {
                self.unfinished_due = None;
                return Ok(Some(LogItem::Unfinished(self.assembler.open.values().cloned().collect())));
            }
            let received = async {
                let batches = match self.batches.take() {
                    Some(batches) => batches,
                    None => self.open().await?,
                };
                self.batches.insert(batches).message().await.map_err(|status| self.client.failed(status))
            };
            let received = match due {
                Some(due) => timeout_at(due, received).await,
                None => Ok(received.await),
            };
            let Ok(received) = received else { continue };
            let batch = match received {
                Ok(Some(batch)) => batch,
                Ok(None) => {
                    let rest: Vec<_> = std::mem::take(&mut self.assembler.open).into_values().collect();
                    return Ok((!rest.is_empty()).then_some(LogItem::Lines(rest)));
                }
                Err(error @ Error::Refused { code: tonic::Code::Unauthenticated, .. }) => return Err(error),
                Err(_) if was_lost => {
                    self.batches = None;
                    tokio::time::sleep(RECONNECT).await;
                    continue;
                }
                Err(Error::Unreachable { .. }) if self.is_live => {
                    self.batches = None;
                    LogBatch::marker("", format!("{peer} does not answer; waiting"))
                }
                Err(error) => return Err(error),
            };
            self.request.resume_after(&batch);
            if batch.ends_history() && !std::mem::replace(&mut self.is_live, true) {
                return Ok(Some(LogItem::CaughtUp));
            }
            let mut lines = Vec::new();
            if was_lost {
                lines = self.assembler.take(LogBatch::marker("", format!("{peer} answers again")));
            }
            lines.extend(self.assembler.take(batch));
            let due = self.unfinished_due.unwrap_or_else(|| Instant::now() + UNFINISHED_AFTER);
            self.unfinished_due = (!self.assembler.open.is_empty()).then_some(due);
            if !lines.is_empty() {
                return Ok(Some(LogItem::Lines(lines)));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use mcp_proto::v1::LogLine;

    use super::*;

    fn pieces(texts: &[&str]) -> LogBatch {
        let piece = |text: &&str| LogLine {
            text: text.trim_end_matches('\n').into(),
            continues: !text.ends_with('\n'),
            ..LogLine::default()
        };
        LogBatch { component: "web".into(), lines: texts.iter().map(piece).collect(), cursor: String::new() }
    }

    #[test]
    fn a_huge_line_is_cut_and_hides_no_later_line() {
        let mut assembler = Assembler { longest: 5, redraws: false, open: BTreeMap::new() };
        let mut lines = assembler.take(pieces(&["abc", "def"]));
        lines.extend(assembler.take(pieces(&["gh\n", "next\n", "last"])));
        lines.extend(assembler.take(LogBatch::marker("web", "died".into())));
        let read: Vec<_> =
            lines.iter().map(|line| (str::from_utf8(&line.text).unwrap(), line.bytes_cut)).collect();
        assert_eq!(read, [("abcde", 3), ("next", 0), ("last", 0), ("died", 0)]);
    }
}

#[cfg(test)]
#[test]
fn a_carriage_return_redraws_its_line_wherever_the_pieces_are_cut() {
    for (written, shown) in [("0%\r1%\r100%", "100%"), ("\r0%\rdone\r", "done\r"), ("plain\r\r", "plain\r")] {
        for cut in 0..written.len().min(written.trim_end().len() + 1) {
            let piece = |text: &str, continues| mcp_proto::v1::LogLine {
                text: text.into(),
                continues,
                ..Default::default()
            };
            let lines = vec![piece(&written[..cut], true), piece(&written[cut..], false)];
            let mut assembler = Assembler { longest: 8, redraws: true, open: BTreeMap::new() };
            assert_eq!(
                assembler.take(LogBatch { lines, ..LogBatch::default() })[0].text,
                shown.as_bytes(),
                "{written:?} at {cut}"
            );
        }
    }
}
