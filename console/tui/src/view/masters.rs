//! The pages about the masters, and about the loss of a node.

use mcp_client::actions::masters::consequences;
use mcp_proto::{
    names::NodeName,
    node::NodeStatus,
    v1::{LossPlan, MasterInfo, StoreKind},
};

use super::sheet::Sheet;
use crate::{
    model::{Health, Model},
    theme::{Coloured, Role},
};

pub fn health(master: &MasterInfo) -> Health {
    match () {
        () if master.status != NodeStatus::Healthy.as_str() => Health::Bad,
        () if !master.problem.is_empty() => Health::Warning,
        () => Health::Good,
    }
}

/// Its role, and what is wrong with it.
pub fn standing(master: &MasterInfo) -> String {
    let role = match health(master) {
        Health::Bad => "down",
        _ if master.is_leader => "leads",
        _ => "follows",
    };
    if master.problem.is_empty() { role.into() } else { format!("{role}: {}", master.problem) }
}

fn write_row(sheet: &mut Sheet, health: Health, name: String, text: &str) {
    let lead = vec![
        sheet.theme.span(health.role(), format!("{} ", health.tick())),
        sheet.theme.span(health.text_role(), name),
    ];
    sheet.hanging(lead, Role::Text, text);
}

pub fn write_list(sheet: &mut Sheet, model: &Model) -> String {
    let list = &model.fleet.masters;
    let width = list.masters.iter().map(|it| it.name.len()).max().unwrap_or(0).min(sheet.width / 3);
    for master in &list.masters {
        let text = format!("{}  {}", master.address, standing(master));
        write_row(sheet, health(master), format!("{:width$.width$}  ", master.name), &text);
    }
    sheet.gap();
    let store = match list.store() {
        StoreKind::Sqlite => {
            "The state is in SQLite. With :add-master for two more machines, the fleet can lose any one."
        }
        StoreKind::OwnEtcd => {
            "The state is in the masters' own etcd. :add-master and :remove-master change who they are."
        }
        StoreKind::OutsideEtcd => "The state is in the cluster that [store] etcd names.",
    };
    sheet.text(Role::Muted, store);
    "Masters".into()
}

pub fn write_loss(
    sheet: &mut Sheet,
    model: &Model,
    node: &NodeName,
    answer: Option<&Result<LossPlan, String>>,
) -> String {
    match answer {
        None => sheet.text(Role::Busy, "◐ Asking the master…"),
        Some(Err(why)) => sheet.text(Role::Warning, &format!("The master could not say: {why}")),
        Some(Ok(plan)) => {
            let all = consequences(plan, model.master_now());
            let width = all.iter().map(|it| it.subject.len()).max().unwrap_or(0).min(sheet.width / 2);
            for it in all {
                write_row(sheet, it.outcome.into(), format!("{:width$}  ", it.subject), &it.text);
            }
        }
    }
    format!("If {node} were lost")
}
