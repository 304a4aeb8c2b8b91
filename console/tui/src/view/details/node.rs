//! The details of a node.

use mcp_client::{
    format::{bytes, percent},
    model::fleet::Node,
};
use mcp_proto::{names::or_empty, node::NodeStatus};

use super::{moment, write_history};
use crate::{
    model::{Health, Model, node_health},
    theme::{Coloured, Role},
    view::{
        figures::{bar, counted, graph},
        nodes::history,
        sheet::Sheet,
    },
};

const GRAPH_HEIGHT: usize = 3;
const MOST_SERVICES: usize = 100;

pub fn write(sheet: &mut Sheet, model: &Model, node: &Node) {
    let (theme, health) = (sheet.theme, node_health(node));
    let lead = vec![
        theme.span(health.role(), format!("{} {}", health.glyph(), node.condition())),
        theme.span(Role::Text, " · "),
    ];
    let facts = [node.role.as_str(), &node.address, &node.arch, &node.version];
    sheet.hanging(
        lead,
        Role::Text,
        &Vec::from_iter(facts.into_iter().filter(|it| !it.is_empty())).join(" · "),
    );
    sheet.field("problem", health.role(), if node.problems.is_empty() { &node.problem } else { "" });
    for problem in &node.problems {
        sheet.field("problem", health.role(), &problem.what);
        sheet.field("to mend", Role::Text, &problem.fix);
    }
    sheet.field("draining", Role::Warning, if node.draining { "nothing new is placed on it" } else { "" });
    sheet.field("heartbeat", Role::Text, or_empty(node.last_heartbeat.map(|beat| moment(model, beat))));

    let size = |count: i64| bytes(count.try_into().unwrap_or(0));
    let resources = &node.resources;
    let cores = counted((resources.cpu_total_millicores / 1000).try_into().unwrap_or(0), "core");
    let figures = [
        ("CPU", node.cpu_used(), cores, Some(history(model, node, |sample| sample.cpu))),
        (
            "Memory",
            node.memory_used(),
            size(resources.memory_total_bytes),
            Some(history(model, node, |it| it.memory)),
        ),
        ("Disk", node.disk_used(), size(resources.disk_total_bytes), None),
    ];
    for (name, used, total, shares) in figures {
        let Some(used) = used else { continue };
        let when = if node.status == NodeStatus::Healthy { "" } else { ", when last heard" };
        sheet.gap();
        sheet.hanging(
            vec![theme.span(Role::Heading, format!("{name} "))],
            Role::Text,
            &format!("{} of {total}{when}", percent(used)),
        );
        sheet.lines.extend(match shares {
            Some(shares) => graph(theme, &shares, sheet.width, GRAPH_HEIGHT),
            None => vec![bar(theme, Health::of_share(used).role(), used, sheet.width)],
        });
    }

    let is_here = |name: &&_| model.whole_service(name).placements().iter().any(|it| it.node == node.name);
    for (index, name) in model.fleet.services.keys().filter(is_here).take(MOST_SERVICES).enumerate() {
        if index == 0 {
            sheet.heading("Services");
        }
        let row = model.whole_service(name);
        let glyph = theme.span(row.health().role(), format!("{} ", row.health().glyph()));
        sheet.hanging(
            vec![glyph, theme.span(Role::Text, format!("{name}  "))],
            Role::Muted,
            &row.state().word(),
        );
    }
    write_history(sheet, model, |event| event.node.as_ref() == Some(&node.name) && event.service.is_none());
}
