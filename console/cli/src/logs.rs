//! `logs`.

use std::io::{self, BufWriter, IsTerminal, Write};

use anyhow::Result;
use jiff::Timestamp;
use mcp_client::{
    Client,
    actions::logs::{Line, LogItem, LogQuery},
    ansi,
};
use mcp_proto::{
    names::{NodeName, Target},
    v1::LogSource,
};
use serde_json::json;

use crate::{arguments::parse_time, output};

/// More than a node keeps of a whole log, so no line is cut, and yet a bound.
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

struct Printer {
    json: bool,
    timestamps: bool,
    /// Of the column of component names. Zero: there is none.
    name_width: usize,
    is_terminal: bool,
}

impl Printer {
    fn print(&self, out: &mut impl Write, line: &Line) -> io::Result<()> {
        if line.source == LogSource::Marker {
            out.flush()?;
            let text = format!("{} {}", line.component, String::from_utf8_lossy(&line.text));
            output::note(format_args!("--- {}", text.trim_start()));
            return Ok(());
        }
        if self.json {
            let stream = if line.source == LogSource::Stderr { "stderr" } else { "stdout" };
            let text = String::from_utf8_lossy(&line.text);
            let object =
                json!({ "time": line.time, "component": line.component, "stream": stream, "text": text });
            return out.write_all(output::inert_json(&object.to_string()).as_bytes());
        }
        if self.timestamps {
            write!(out, "{:.3} ", line.time)?;
        }
        // A copy may be added while it follows.
        if self.name_width > 0 || line.component.contains('@') {
            write!(out, "{:1$} | ", line.component, self.name_width)?;
        }
        if self.is_terminal {
            let safe = ansi::with_colours(&line.text);
            return writeln!(out, "{safe}{}", if safe.contains('\x1b') { "\x1b[0m" } else { "" });
        }
        out.write_all(&line.text)?;
        out.write_all(b"\n")
    }
}

pub async fn run(client: &Client, arguments: LogsArguments) -> Result<()> {
    let LogsArguments { target, follow, tail, since, timestamps, node, json } = arguments;
    let fleet = client.fleet().await?;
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
    let printer = Printer { json, timestamps, name_width, is_terminal: io::stdout().is_terminal() };

    let mut reader =
        client.logs(&LogQuery { target, node, follow, tail, since, longest_line: LONGEST_LINE }).await?;
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    while let Some(item) = reader.next().await? {
        let LogItem::Lines(lines) = item else { continue };
        lines.iter().try_for_each(|line| printer.print(&mut out, line))?;
        out.flush()?;
    }
    Ok(())
}
