//! What a service was deployed with: its limits, ports, volumes and the names of its variables.

use mcp_definition::writer::container_keys;
use mcp_proto::{labels::in_one_line, spec::ComponentSpec};

use crate::{
    model::{Model, ServiceRow},
    theme::Role,
    view::sheet::Sheet,
};

fn joined(items: impl IntoIterator<Item = impl ToString>, separator: &str) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(separator)
}

/// No variable's value is shown, since anyone may be looking at the screen.
fn fields(component: &ComponentSpec) -> [(&'static str, String); 7] {
    let cores = component.millicores.map(|millicores| format!("{} CPUs", f64::from(millicores) / 1000.0));
    let secrets = component
        .secrets
        .iter()
        .chain(&component.secret_files)
        .map(|(place, name)| format!("{place} from {name}"));
    [
        (
            "limits",
            joined(component.memory.map(|size| format!("{size} of memory")).into_iter().chain(cores), ", "),
        ),
        ("ports", joined(&component.ports, "\n")),
        ("volumes", joined(&component.volumes, "\n")),
        ("files", joined(component.files.keys(), "\n")),
        ("variables", joined(component.env.keys(), ", ")),
        ("secrets", joined(secrets, "\n")),
        ("container", container_keys(&component.container).trim_end().replace('"', "")),
    ]
}

pub fn write(sheet: &mut Sheet, model: &Model, row: &ServiceRow) {
    let spec =
        match model.stored.as_ref().filter(|it| it.service == *row.name).and_then(|it| it.spec.as_ref()) {
            None => return,
            Some(Ok(spec)) => spec,
            Some(Err(why)) => {
                sheet.heading("Settings");
                return sheet.text(Role::Muted, why);
            }
        };
    if !spec.require.is_empty() {
        sheet.heading("Placement");
        sheet.field("requires", Role::Text, in_one_line(&spec.require));
    }
    for component in spec.components.iter().filter(|it| row.component.is_none_or(|only| *only == it.name)) {
        let fields = fields(component);
        if fields.iter().any(|(_, value)| !value.is_empty()) {
            sheet.heading(&format!("Settings of {}", component.name));
        }
        fields.into_iter().for_each(|(label, value)| sheet.field(label, Role::Text, value));
    }
}
