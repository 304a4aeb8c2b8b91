//! The timeline's graphs, each with its value at the cursor.

use mcp_client::{
    actions::history::Subject,
    format::{bytes, error_percent, millis, percent, rate},
};
use mcp_proto::v1::Sample;
use ratatui::{layout::Rect, style::Modifier};

use super::{TimelineShape, VALUE_WIDTH};
use crate::{
    model::{Health, Model, Timeline, Window},
    theme::{Coloured, Role},
    view::{
        canvas::{Canvas, cells},
        figures::{level, or_dash},
    },
};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Requests,
    Errors,
    Delay,
    Cpu,
    Memory,
    Disk,
}

/// A service with no route and no request has no graphs of them.
pub fn kinds(model: &Model, timeline: &Timeline) -> &'static [Kind] {
    use Kind::*;
    let has_requests = || {
        timeline.figures.value().is_some_and(|it| it.samples.iter().any(|it| it.requests_per_second() > 0.0))
    };
    match &timeline.subject {
        Subject::Node(_) => &[Cpu, Memory, Disk],
        Subject::Service(name) if model.routes_of(name).next().is_some() || has_requests() => {
            &[Requests, Errors, Delay, Cpu, Memory]
        }
        Subject::Service(_) => &[Cpu, Memory],
    }
}

struct Graph {
    kind: Kind,
    /// Of a node, all that it has.
    capacity: Option<f64>,
}

impl Graph {
    fn new(model: &Model, subject: &Subject, kind: Kind) -> Self {
        let node = match subject {
            Subject::Node(name) => model.fleet.nodes.get(name).map(|node| node.resources),
            Subject::Service(_) => None,
        };
        let capacity = node.map(|node| match kind {
            Kind::Cpu => node.cpu_total_millicores,
            Kind::Disk => node.disk_total_bytes,
            _ => node.memory_total_bytes,
        });
        Self { kind, capacity: capacity.filter(|it| *it > 0).map(|it| it as f64) }
    }

    /// In full, and in brief.
    fn names(&self) -> [&'static str; 2] {
        match self.kind {
            Kind::Requests => ["requests", "req"],
            Kind::Errors => ["errors", "5xx"],
            Kind::Delay => ["p95", "p95"],
            Kind::Cpu => ["CPU", "CPU"],
            Kind::Memory => ["memory", "mem"],
            Kind::Disk => ["disk", "dsk"],
        }
    }

    fn value(&self, sample: &Sample) -> Option<f64> {
        match self.kind {
            Kind::Requests => Some(sample.requests_per_second()),
            Kind::Errors => sample.traffic.as_ref()?.error_share(),
            Kind::Delay => sample.traffic.as_ref()?.p95_ms(),
            Kind::Cpu => sample.cpu_millicores.map(f64::from),
            Kind::Memory => sample.memory_bytes.map(|it| it as f64),
            Kind::Disk => sample.disk_bytes.map(|it| it as f64),
        }
    }

    fn limit(&self, sample: &Sample) -> Option<f64> {
        sample
            .memory_limit_bytes
            .filter(|it| self.kind == Kind::Memory && *it > 0)
            .map(|it| it as f64)
            .or(self.capacity)
    }

    /// The top of the graph is at least this, so that noise does not look like a peak.
    fn least_top(&self) -> f64 {
        match self.kind {
            Kind::Requests | Kind::Errors => 1.0,
            Kind::Delay => 20.0,
            Kind::Cpu => 100.0,
            Kind::Memory | Kind::Disk => f64::from(1 << 20),
        }
    }

    fn role(&self, sample: &Sample, value: f64) -> Option<Role> {
        match self.kind {
            Kind::Errors => (value > 0.0).then_some(Role::Bad),
            _ => self
                .limit(sample)
                .map(|limit| Health::of_share(value / limit))
                .filter(|it| it.is_problem())
                .map(Health::role),
        }
    }

    fn words(&self, value: f64, limit: Option<f64>) -> String {
        match (self.kind, limit) {
            (Kind::Requests, _) => format!("{}/s", rate(value)),
            (Kind::Errors, _) => error_percent(value),
            (Kind::Delay, _) => millis(value),
            (Kind::Cpu, limit) => percent(value / limit.unwrap_or(1000.0)),
            (Kind::Memory | Kind::Disk, Some(limit)) => {
                format!("{}/{}", bytes(value as u64), bytes(limit as u64))
            }
            (Kind::Memory | Kind::Disk, None) => bytes(value as u64),
        }
    }
}

pub fn draw(
    canvas: &mut Canvas,
    model: &Model,
    timeline: &Timeline,
    shape: &TimelineShape,
    window: Window,
    cursor: Option<usize>,
) {
    let (theme, height) = (&model.theme, usize::from(shape.graph_height));
    let samples = Vec::from_iter(window.columns().map(|second| timeline.sample_at(second)));
    let mut rows = shape.graphs.rows();
    for graph in kinds(model, timeline).iter().map(|kind| Graph::new(model, &timeline.subject, *kind)) {
        let reading = |sample: Option<&Sample>| {
            sample.and_then(|it| graph.value(it).map(|value| (value, graph.limit(it), graph.role(it, value))))
        };
        let readings = Vec::from_iter(samples.iter().copied().map(reading));
        let peak = readings.iter().flatten().map(|(value, ..)| *value).reduce(f64::max);
        let top = readings
            .iter()
            .flatten()
            .filter_map(|(_, limit, _)| *limit)
            .chain(peak)
            .fold(graph.least_top(), f64::max);
        for (index, row) in rows.by_ref().take(height).enumerate() {
            let cell = |(column, reading): (usize, &Option<(f64, _, Option<Role>)>)| {
                let (glyph, role) = match *reading {
                    Some((value, _, role)) => (
                        level(value / top, height, height - 1 - index),
                        role.unwrap_or(if value > 0.0 { Role::Accent } else { Role::Border }),
                    ),
                    None => (' ', Role::Border),
                };
                match glyph {
                    _ if cursor != Some(column) => theme.span(role, glyph.to_string()),
                    ' ' | '▁' => theme.span(Role::Heading, "│"),
                    _ => {
                        theme.span(Role::Text, "│").style(theme.style(role).add_modifier(Modifier::REVERSED))
                    }
                }
            };
            canvas.line(row, readings.iter().enumerate().map(cell).collect());
            let label = Rect { x: row.x - shape.label_width, width: shape.label_width, ..row };
            let value = Rect { x: row.right(), width: VALUE_WIDTH, ..row };
            // A tall graph is named at its foot, where it is never empty.
            if index + 1 == height {
                let pointed = reading(timeline.pointed_sample(model.master_now()));
                canvas.line(
                    label,
                    vec![theme.span(
                        Role::Muted,
                        graph.names()[usize::from(shape.label_width < cells("requests".len()))],
                    )],
                );
                canvas.line_at_right(
                    value,
                    or_dash(
                        theme,
                        pointed.and_then(|it| it.2).unwrap_or(Role::Text),
                        pointed.map(|(value, limit, _)| graph.words(value, limit)),
                    ),
                );
            } else if index + 2 == height
                && let Some(peak) = peak
            {
                let peak = graph.words(peak, graph.capacity.filter(|_| graph.kind == Kind::Cpu));
                canvas.line_at_right(value, vec![theme.span(Role::Muted, format!("max {peak}"))]);
            }
        }
    }
}
