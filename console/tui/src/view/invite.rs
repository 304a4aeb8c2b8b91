//! The page that shows an invite, once.

use mcp_proto::node::NodeRole;

use super::sheet::Sheet;
use crate::{
    commands::Command,
    model::{Hidden, Invitation, Model},
    theme::Role,
};

pub fn write(sheet: &mut Sheet, model: &Model, invitation: &Invitation, Hidden(command): &Hidden) -> String {
    let key = model.settings.keymap.label(Command::Copy);
    sheet.text(
        Role::Warning,
        &format!(
            "It works once, within {}. Treat it as a password. {key} copies its line.",
            Invitation::GOOD_FOR
        ),
    );
    match invitation {
        Invitation::User { name, .. } => {
            sheet.heading(&format!("For {name} to run"));
            sheet.text(Role::Accent, command);
        }
        Invitation::Node(name, role) => {
            sheet.heading(&format!("As root on {name}"));
            let engine = if *role == NodeRole::Edge { " --engine none" } else { "" };
            sheet.text(Role::Text, &format!("/usr/share/metacircular/install-agent{engine}"));
            sheet.text(Role::Accent, command);
            sheet.text(Role::Text, "systemctl enable --now mcp-proxy mcp-agent");
        }
    }
    format!("Invite for {}", invitation.name())
}
