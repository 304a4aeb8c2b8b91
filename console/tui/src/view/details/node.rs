//! The details of a node.

use mcp_client::{
    format::{bytes, percent},
    model::fleet::Node,
};
use mcp_proto::{names::or_empty, node::NodeStatus, v1::PeerPath};

use super::{moment, write_history};
use crate::{
    model::{Health, Model, node_health},
    theme::{Coloured, Role},
    view::{
        figures::{bar, counted, graph},
        masters,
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
    sheet.field(
        "behind",
        Role::Warning,
        if node.behind { "the master runs newer programs; :upgrade" } else { "" },
    );
    for master in model
        .fleet
        .masters
        .masters
        .iter()
        .filter(|it| it.node == node.name.as_str() && model.fleet.masters.masters.len() > 1)
    {
        sheet.field("master", masters::health(master).text_role(), masters::standing(master));
    }
    sheet.field("draining", Role::Warning, if node.draining { "nothing new is placed on it" } else { "" });
    sheet.field("labels", Role::Text, mcp_proto::labels::in_one_line(&node.labels));
    sheet.field("heartbeat", Role::Text, or_empty(node.last_heartbeat.map(|beat| moment(model, beat))));
    for link in &node.peers {
        let role = if link.path() == PeerPath::None { Role::Warning } else { Role::Text };
        sheet.field("peer", role, format!("{}: {}", link.peer, link.describe(model.master_now())));
    }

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

    write_services(sheet, model, node);
    write_history(sheet, model, |event| event.node.as_ref() == Some(&node.name) && event.service.is_none());
}

/// Each with what its copy on this node uses. Those with a problem come first.
fn write_services(sheet: &mut Sheet, model: &Model, node: &Node) {
    let copies = model.fleet.services.keys().flat_map(|name| model.whole_service(name).copies());
    let mut rows = Vec::from_iter(copies.filter(|it| it.copy.is_some_and(|it| it.node == node.name)));
    rows.sort_by_key(|row| !model.whole_service(row.name).health().is_problem());
    rows.truncate(MOST_SERVICES);
    let Some(widest) = rows.iter().map(|row| row.name.as_str().len().max("SERVICE".len())).max() else {
        return;
    };
    let (theme, widest) = (sheet.theme, widest.min(sheet.width / 3));
    sheet.gap();
    sheet.lines.push(vec![theme.span(Role::Heading, format!("  {:widest$}   CPU   MEM  STATE", "SERVICE"))]);
    for row in rows {
        let whole = if row.placements().len() < model.whole_service(row.name).placements().len() {
            row
        } else {
            model.whole_service(row.name)
        };
        let [cpu, memory] =
            [row.cpu_used().map(percent), row.memory_bytes().map(bytes)].map(|it| it.unwrap_or("-".into()));
        sheet.lines.push(vec![
            theme.span(whole.health().role(), format!("{} ", whole.health().glyph())),
            theme.span(Role::Text, format!("{:widest$.widest$} {cpu:>5} {memory:>5}  ", row.name.as_str())),
            theme.span(whole.health().text_role(), whole.state().word()),
        ]);
    }
}
