//! `logs`.

use std::{
    collections::BTreeMap,
    io::{self, BufWriter, IsTerminal, Write},
};

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use mcp_client::{
    Client,
    actions::logs::{Line, LogItem, LogQuery},
    ansi,
    model::fleet::{Fleet, Service},
};
use mcp_proto::{
    names::{NodeName, Target},
    v1::LogSource,
};
use serde_json::json;

use crate::{arguments::parse_time, output};

/// A bound on memory, far above any line that a program means to write.
const LONGEST_LINE: usize = 256 << 20;

#[derive(clap::Args)]
pub struct LogsArguments {
    #[arg(value_name = "SERVICE[/COMPONENT]")]
    pub target: Target,
    /// Go on printing, across restarts and redeploys
    #[arg(short, long)]
    follow: bool,
    /// Begin with only the last N lines
    #[arg(short = 'n', long, value_name = "N")]
    tail: Option<u32>,
    /// Begin at a time (2026-03-01T12:00:00Z) or so long ago (10m)
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Timestamp>,
    /// End before a time, or so long ago
    #[arg(long, value_name = "TIME", value_parser = parse_time, conflicts_with = "follow")]
    until: Option<Timestamp>,
    /// Only lines that match this regular expression
    #[arg(long, value_name = "REGEX", allow_hyphen_values = true, value_parser = parse_regex)]
    grep: Option<String>,
    /// No line that matches this one
    #[arg(long, value_name = "REGEX", allow_hyphen_values = true, value_parser = parse_regex)]
    exclude: Option<String>,
    /// Only what this revision wrote; see `mcp history`
    #[arg(long, value_name = "N", value_parser = crate::releases::revision)]
    revision: Option<u64>,
    /// Only what this run of a scheduled component wrote; see `mcp jobs`
    #[arg(long, value_name = "N", conflicts_with_all = ["since", "until", "follow"])]
    run: Option<u64>,
    /// Put the time before each line
    #[arg(short, long)]
    timestamps: bool,
    /// Only the copy on this node [default: every copy]
    #[arg(long)]
    pub node: Option<NodeName>,
    /// Print each line as a JSON object
    #[arg(long)]
    json: bool,
}

impl LogsArguments {
    /// A run's log is its component's, from its start to the next run's.
    fn narrowed_to_run(self, fleet: &Fleet) -> Result<Self> {
        let (Some(number), service) = (self.run, &self.target.service) else { return Ok(self) };
        let mut jobs = fleet.services.get(service).map(Service::jobs).unwrap_or_default();
        jobs.retain(|it| self.target.covers(&it.component.name));
        let [scheduled] = jobs[..] else {
            bail!(
                "--run takes one scheduled component, as SERVICE/COMPONENT; `mcp jobs {service}` lists them"
            )
        };
        let (since, until) = scheduled.period_of(number).with_context(|| {
            format!("there is no log of a run {number}; `mcp jobs {service}` lists the runs")
        })?;
        let node =
            scheduled.job.runs.iter().find(|run| run.number == number).and_then(|run| run.node.parse().ok());
        let target = Target { service: service.clone(), component: Some(scheduled.component.name.clone()) };
        Ok(Self { target, since: Some(since), until, node, ..self })
    }
}

fn parse_regex(text: &str) -> Result<String, regex::Error> {
    regex::bytes::Regex::new(text).map(|_| text.to_owned())
}

struct Printer {
    json: bool,
    timestamps: bool,
    /// Of the column of component names. Zero: there is none.
    name_width: usize,
    is_terminal: bool,
    /// The unfinished line that the output is in the middle of.
    open: Option<Stream>,
    /// Of each unfinished line, what has been printed.
    printed: BTreeMap<Stream, Vec<u8>>,
}

/// A component, and which of its two.
type Stream = (String, LogSource);

impl Printer {
    fn print(&mut self, out: &mut impl Write, line: &Line, is_ended: bool) -> io::Result<()> {
        if self.json && line.source != LogSource::Marker {
            let stream = if line.source == LogSource::Stderr { "stderr" } else { "stdout" };
            let text = String::from_utf8_lossy(&line.text);
            let object =
                json!({ "time": line.time, "component": line.component, "stream": stream, "text": text });
            return out.write_all(output::inert_json(&object.to_string()).as_bytes());
        }
        let mut text = &line.text[..];
        if !is_ended || !self.printed.is_empty() {
            let stream = (line.component.clone(), line.source);
            let known = if is_ended {
                self.printed.remove(&stream)
            } else {
                self.printed.insert(stream.clone(), text.into())
            };
            let rest = known.as_ref().and_then(|known| text.strip_prefix(&known[..]));
            let goes_on = self.open.as_ref() == Some(&stream);
            if rest.is_some_and(<[u8]>::is_empty) && !(goes_on && is_ended) {
                return Ok(());
            }
            match (std::mem::replace(&mut self.open, (!is_ended).then_some(stream)), rest) {
                // A terminal's line is drawn again whole, so that no colour or character is cut in two.
                (Some(_), _) if goes_on && self.is_terminal => out.write_all(b"\r\x1b[K")?,
                (Some(_), Some(rest)) if goes_on => return self.print_text(out, rest, is_ended),
                (open, _) => {
                    out.write_all(if open.is_some() { b"\n" } else { b"" })?;
                    text = rest.unwrap_or(text);
                }
            }
        }
        if line.source == LogSource::Marker {
            out.flush()?;
            let time = if self.timestamps { format!("{:.3} ", line.time) } else { String::new() };
            let text = format!("{} {}", line.component, String::from_utf8_lossy(text));
            output::note(format_args!("{time}--- {}", text.trim_start()));
            return Ok(());
        }
        if self.timestamps {
            write!(out, "{:.3} ", line.time)?;
        }
        // A copy may be added while it follows.
        if self.name_width > 0 || line.component.contains('@') {
            write!(out, "{:1$} | ", line.component, self.name_width)?;
        }
        self.print_text(out, text, is_ended)
    }

    fn print_text(&self, out: &mut impl Write, text: &[u8], is_ended: bool) -> io::Result<()> {
        if self.is_terminal {
            let safe = ansi::with_colours(text);
            write!(out, "{safe}{}", if safe.contains('\x1b') { "\x1b[0m" } else { "" })?;
        } else {
            out.write_all(text)?;
        }
        out.write_all(if is_ended { b"\n" } else { b"" })
    }
}

pub async fn run(client: &Client, arguments: LogsArguments) -> Result<()> {
    let fleet = client.fleet().await?;
    let LogsArguments {
        target,
        follow,
        tail,
        since,
        until,
        grep,
        exclude,
        revision,
        timestamps,
        node,
        json,
        ..
    } = arguments.narrowed_to_run(&fleet)?;
    let placements = fleet.services.get(&target.service).into_iter().flat_map(|service| &service.placements);
    let copies = Vec::from_iter(
        placements.filter(|it| !it.removing && node.as_ref().is_none_or(|only| *only == it.node)),
    );
    let mut widths = Vec::new();
    for copy in &copies {
        let suffix = if copies.len() > 1 { "@".len() + copy.node.as_str().len() } else { 0 };
        let components = copy.components.iter().filter(|it| target.covers(&it.name));
        widths.extend(components.map(|it| it.name.as_str().len() + suffix));
    }
    let name_width = widths.iter().copied().max().filter(|_| widths.len() > 1).unwrap_or(0);
    let is_terminal = io::stdout().is_terminal();
    let mut printer =
        Printer { json, timestamps, name_width, is_terminal, open: None, printed: BTreeMap::new() };

    let (grep, exclude, redraws) =
        (grep.unwrap_or_default(), exclude.unwrap_or_default(), is_terminal && !json);
    let query = LogQuery {
        target,
        node,
        follow,
        tail,
        since,
        until,
        grep,
        exclude,
        revision,
        redraws,
        longest_line: LONGEST_LINE,
    };
    let (mut reader, mut out) =
        (client.logs(&query).await?, BufWriter::with_capacity(64 << 10, io::stdout().lock()));
    while let Some(item) = reader.next().await? {
        match item {
            LogItem::Lines(lines) => lines.iter().try_for_each(|line| printer.print(&mut out, line, true))?,
            LogItem::Unfinished(lines) if !json => {
                lines.iter().try_for_each(|line| printer.print(&mut out, line, false))?
            }
            LogItem::Unfinished(_) | LogItem::CaughtUp => {}
        }
        out.flush()?;
    }
    Ok(())
}
