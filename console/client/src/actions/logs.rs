//! A service's output, as whole lines.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use mcp_proto::{
    names::{NodeName, Target, or_empty},
    v1::{LogBatch, LogSource, LogsRequest},
};
use tonic::Streaming;

use crate::{Client, Error, Result};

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
    /// A longer line loses its end, and says how much.
    pub longest_line: usize,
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
    /// The history has been sent, and what follows is live.
    CaughtUp,
}

/// Joins the pieces of long lines.
struct Assembler {
    longest: usize,
    open: BTreeMap<(String, LogSource), Line>,
}

impl Assembler {
    fn take(&mut self, batch: LogBatch) -> Vec<Line> {
        let mut lines = Vec::with_capacity(batch.lines.len());
        for piece in batch.lines {
            let time = Timestamp::from_nanosecond(piece.unix_nanos.into()).unwrap_or_default();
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
        };
        let assembler = Assembler { longest: query.longest_line, open: BTreeMap::new() };
        let mut reader =
            LogReader { client: self.clone(), request, batches: None, assembler, is_live: false };
        reader.batches = Some(reader.open().await?);
        Ok(reader)
    }
}

impl LogReader {
    async fn open(&mut self) -> Result<Streaming<LogBatch>> {
        self.client.backend().logs(self.request.clone()).await
    }

    /// `None` at the end. Once live, it outlasts a lost link: it marks the break, waits, and goes on
    /// from the line where it stopped.
    pub async fn next(&mut self) -> Result<Option<LogItem>> {
        let peer = self.client.backend().name();
        loop {
            let was_lost = self.batches.is_none();
            let received = async {
                let batches = match self.batches.take() {
                    Some(batches) => batches,
                    None => self.open().await?,
                };
                self.batches.insert(batches).message().await.map_err(|status| self.client.failed(status))
            };
            let batch = match received.await {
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
        let mut assembler = Assembler { longest: 5, open: BTreeMap::new() };
        let mut lines = assembler.take(pieces(&["abc", "def"]));
        lines.extend(assembler.take(pieces(&["gh\n", "next\n", "last"])));
        lines.extend(assembler.take(LogBatch::marker("web", "died".into())));
        let read: Vec<_> =
            lines.iter().map(|line| (str::from_utf8(&line.text).unwrap(), line.bytes_cut)).collect();
        assert_eq!(read, [("abcde", 3), ("next", 0), ("last", 0), ("died", 0)]);
    }
}
