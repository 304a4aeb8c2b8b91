//! The Nodes pane.

use mcp_client::{format::percent, model::fleet::Node};
use mcp_proto::node::NodeStatus;
use ratatui::layout::Rect;

use super::{
    canvas::Canvas,
    figures::{or_dash, sparkline},
    pane,
    table::{Column, Entry, Table},
};
use crate::{
    model::{Health, Model, Pane, Row, Sample, Sort, node_health},
    theme::{Coloured, Role},
};

const COLUMNS: [Column; 7] = [
    Column::words("NAME", 9, 4).sorted(Sort::Name),
    Column::words("ROLE", 5, 6),
    Column::figures("BEAT", 8, 3),
    Column::figures("CPU", 7, 4).sorted(Sort::Cpu),
    Column::figures("MEM", 6, 3).sorted(Sort::Memory),
    Column::figures("DISK", 4, 4).sorted(Sort::Disk),
    Column::figures("SVC", 3, 3),
];
const FIRST_FIGURE: usize = 3;

pub fn draw(canvas: &mut Canvas, model: &Model, area: Rect) {
    pane::draw_frame(canvas, model, Pane::Nodes, area, Vec::new());
    if model.list(Pane::Nodes).rows.is_empty() {
        return pane::draw_empty(
            canvas,
            model,
            Pane::Nodes,
            area,
            "No node has joined. Start mcp-agent on one.",
        );
    }
    let spark_width = match area.width {
        ..60 => 4,
        wide => usize::from(wide - 48).min(60) / 2,
    };
    let table = Table { pane: Pane::Nodes, columns: &COLUMNS, note: Column::words("", 0, 0) };
    let cut_note = table.draw(canvas, model, area, |row| {
        let Row::Node(name) = row else { return None };
        Some(entry(model, model.fleet.nodes.get(name)?, spark_width))
    });
    if model.focus == Pane::Nodes {
        canvas.caption(area, cut_note);
    }
}

pub fn history(model: &Model, node: &Node, figure: impl Fn(&Sample) -> f64) -> Vec<f64> {
    model.samples.get(&node.name).into_iter().flatten().map(figure).collect()
}

fn entry(model: &Model, node: &Node, spark_width: usize) -> Entry {
    let (theme, health) = (&model.theme, node_health(node));
    let is_heard = node.status == NodeStatus::Healthy;
    let share = |used: Option<f64>| {
        let used = used.filter(|_| is_heard);
        or_dash(theme, used.map_or(Role::Text, |used| Health::of_share(used).text_role()), used.map(percent))
    };
    let cpu = node.cpu_used().filter(|_| is_heard).map(|used| {
        let mut cell = sparkline(theme, &history(model, node, |sample| sample.cpu), spark_width);
        cell.push(theme.span(Health::of_share(used).text_role(), format!(" {:>4}", percent(used))));
        cell
    });
    let emptying = model.emptying.get(&node.name).filter(|_| !health.is_problem());
    let health = emptying.map_or(health, |_| Health::Busy);
    let note = match node.status {
        NodeStatus::Healthy if emptying.is_some() => emptying.cloned().unwrap_or_default(),
        NodeStatus::Healthy if node.draining && node.problem.is_empty() => match node.services {
            0 => "drained".into(),
            left => format!("draining, {left} left"),
        },
        NodeStatus::Healthy if node.behind && node.problem.is_empty() => "behind; :upgrade".into(),
        NodeStatus::Healthy => node.problem.clone(),
        NodeStatus::Unknown => "not heard from yet".into(),
        NodeStatus::Unhealthy => format!("unreachable: {}", node.problem),
    };
    let beat = node.last_heartbeat.map(|beat| model.age(beat));
    Entry {
        health,
        is_marked: false,
        cells: vec![
            vec![theme.span(Role::Text, node.name.as_str())],
            vec![theme.span(Role::Muted, node.role.as_str())],
            or_dash(theme, if is_heard { Role::Text } else { health.role() }, beat),
            cpu.unwrap_or_else(|| share(None)),
            share(node.memory_used()),
            share(node.disk_used()),
            vec![theme.span(Role::Text, node.services.to_string())],
        ],
        spare_from: (!note.is_empty()).then_some(FIRST_FIGURE),
        note: vec![theme.span(health.role(), note)],
    }
}
