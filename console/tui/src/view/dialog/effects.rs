//! What a change that has no plan will do.

use mcp_client::{
    actions::sync::{Item, Verdict},
    format::bytes,
};
use mcp_proto::{
    names::{NodeName, ServiceName, Target},
    spec::{ServiceSpec, SnapshotMethod},
    v1::{OperationKind, ServiceMove, SetAside, SnapshotInfo},
};

use super::Face;
use crate::{
    commands::Command,
    model::{Invitation, Model, Purge},
    theme::Role,
    view::{figures::counted, sheet::Sheet},
};

const MOST_NAMED: usize = 24;

fn some_of(names: impl IntoIterator<Item = impl ToString>) -> String {
    let mut names = names.into_iter();
    let mut shown = Vec::from_iter(names.by_ref().take(MOST_NAMED).map(|name| name.to_string()));
    shown.extend(Some(names.count()).filter(|more| *more > 0).map(|more| format!("and {more} more")));
    shown.join(", ")
}

pub fn operate(sheet: &mut Sheet, model: &Model, kind: OperationKind, targets: &[Target]) -> Face {
    let (verb, whom) = (kind.to_string(), describe(sheet, model, kind, targets));
    let is_harsh = matches!(kind, OperationKind::Stop | OperationKind::Undeploy);
    Face::asking(&verb, &whom).harsh_if(is_harsh)
}

pub fn snapshot(sheet: &mut Sheet, model: &Model, ServiceSpec { name, snapshot, .. }: &ServiceSpec) -> Face {
    sheet.text(Role::Heading, &format!("{name} on {}", model.whole_service(name).nodes()));
    sheet.text(Role::Text, "A copy of its data folder is kept on the master.");
    match &snapshot.method {
        SnapshotMethod::Cli | SnapshotMethod::Grpc => {
            sheet.text(Role::Text, "It is first asked to write a copy of its own.")
        }
        SnapshotMethod::Exec(command) => sheet.text(Role::Text, &format!("It first runs: {command}")),
        SnapshotMethod::Full | SnapshotMethod::Live | SnapshotMethod::Stop => {}
    }
    match snapshot.method {
        SnapshotMethod::Live => {
            sheet.text(Role::Warning, "It keeps running, so its files may be of different moments.")
        }
        SnapshotMethod::Stop => sheet.text(Role::Warning, "It is stopped meanwhile, and then started again."),
        _ => sheet.text(Role::Text, "It is frozen for a moment, and its requests wait."),
    }
    Face::asking("snapshot", name.as_str())
}

pub fn drill(sheet: &mut Sheet, model: &Model, service: &ServiceName, snapshot: &SnapshotInfo) -> Face {
    let age = model.age_of(&snapshot.created_at);
    sheet.text(
        Role::Text,
        &format!("A copy of {service} starts on its snapshot of {age} ago, with no network."),
    );
    sheet.text(Role::Text, &format!("The copy is checked and removed. {service} itself runs on."));
    Face::asking("drill", service.as_str())
}

pub fn data_rollback(
    sheet: &mut Sheet,
    model: &Model,
    service: &ServiceName,
    snapshot: &SnapshotInfo,
) -> Face {
    let (age, revision) = (model.age_of(&snapshot.created_at), snapshot.revision);
    sheet.text(Role::Bad, &format!("All that {service} has written in the last {age} is set aside."));
    sheet.text(
        Role::Text,
        &format!("It stops, gets the data of {}, and starts as revision {revision}.", snapshot.id),
    );
    Face::asking("rewind", service.as_str()).harsh_if(true)
}

pub fn remove_aside(sheet: &mut Sheet, folder: &SetAside) -> Face {
    let SetAside { service, node, path, .. } = folder;
    sheet.text(Role::Bad, &format!("This earlier data of {service} is deleted for good."));
    sheet.gap();
    sheet.field("path", Role::Text, path);
    sheet.field("holds", Role::Text, format!("{}, on {node}", bytes(folder.bytes)));
    Face::asking("delete", &folder.name).harsh_if(true)
}

pub fn purge(sheet: &mut Sheet, Purge { service, data_nodes, deletes_data }: &Purge) -> Face {
    sheet.text(
        Role::Text,
        &format!("{service} is forgotten, and its revisions, logs and figures are deleted."),
    );
    match (deletes_data, data_nodes.join(", ")) {
        (_, nodes) if nodes.is_empty() => {}
        (true, nodes) => sheet.text(Role::Bad, &format!("Its data on {nodes} is deleted for good.")),
        (false, nodes) => sheet.text(Role::Text, &format!("Its data stays on {nodes}.")),
    }
    Face::asking("purge", service.as_str()).harsh_if(true)
}

pub fn invite(sheet: &mut Sheet, invitation: &Invitation) -> Face {
    let standing = match invitation {
        Invitation::Node(_, role) => format!("a node with the role {role}"),
        Invitation::User { role, services, .. } if services.is_empty() => {
            format!("{role} of the whole fleet")
        }
        Invitation::User { role, services, .. } => format!("{role} of {}", some_of(services)),
    };
    sheet.text(
        Role::Text,
        &format!("Whoever first uses the invite, within {}, becomes {standing}.", Invitation::GOOD_FOR),
    );
    Face::asking("invite", invitation.name())
}

pub fn remove_snapshot(sheet: &mut Sheet, model: &Model, snapshot: &SnapshotInfo) -> Face {
    let (service, age) = (&snapshot.service, model.age_of(&snapshot.created_at));
    sheet.text(
        Role::Bad,
        &format!("The data of {service} as it was {age} ago is deleted for good, on the remote too."),
    );
    if snapshot.kept {
        sheet.text(Role::Warning, "It was kept because the data shrank after it.");
    }
    Face::asking("delete", &snapshot.id).harsh_if(true)
}

pub fn restore(
    sheet: &mut Sheet,
    model: &Model,
    service: &ServiceName,
    snapshot: &SnapshotInfo,
    path: Option<&str>,
) -> Face {
    let SnapshotInfo { id, node, revision, data_bytes, .. } = snapshot;
    let age = model.age_of(&snapshot.created_at);
    let what = path.map_or("The data".into(), |path| format!("Only {path} in the data"));
    sheet.text(Role::Bad, &format!("{what} of {service} is replaced by what it was {age} ago."));
    let meanwhile = match model.whole_service(service).deployed {
        Some(_) => "It is down meanwhile.",
        None => "It is not started.",
    };
    sheet.text(Role::Text, &format!("{meanwhile} What is replaced is set aside on its node."));
    sheet.gap();
    sheet.field("snapshot", Role::Text, id);
    sheet.field("holds", Role::Text, format!("{}, from {node} at revision {revision}", bytes(*data_bytes)));
    snapshot.warnings.iter().for_each(|warning| sheet.field("warning", Role::Warning, warning));
    Face::asking("restore", service.as_str()).harsh_if(true)
}

pub fn drain(sheet: &mut Sheet, model: &Model, node: &NodeName, moves: &[ServiceMove]) -> Face {
    let key = model.settings.keymap.label(Command::Resume);
    sheet.text(Role::Text, &format!("{node} takes nothing new until {key} resumes it."));
    let (moving, staying): (Vec<_>, Vec<_>) = moves.iter().partition(|it| it.error.is_empty());
    if !staying.is_empty() {
        sheet.gap();
    }
    staying
        .iter()
        .for_each(|it| sheet.field("stays", Role::Warning, format!("{}: {}", it.service, it.error)));
    let (removed, moving): (Vec<_>, Vec<&ServiceMove>) =
        moving.into_iter().partition(|it| it.node.is_empty());
    if !removed.is_empty() {
        sheet.gap();
        sheet.text(Role::Heading, &some_of(removed.iter().map(|it| &it.service)));
        sheet.text(
            Role::Text,
            "These have a copy on every node. The one here is removed, and its data stays.",
        );
    }
    let names = some_of(moving.iter().map(|it| &it.service));
    if !names.is_empty() {
        sheet.gap();
        sheet.text(Role::Heading, &names);
        sheet.text(
            Role::Text,
            "Each in turn is moved to another node, and is down while its data is copied. The master goes on with that if you quit.",
        );
    }
    Face::asking("drain", node.as_str()).harsh_if(true)
}

pub fn sync(sheet: &mut Sheet, items: &[Item]) -> Face {
    let widest = items.iter().map(|item| item.service.as_str().len()).max().unwrap_or(0);
    let mut differing = Vec::from_iter(items.iter().filter(|item| item.verdict != Verdict::Unchanged));
    differing.sort_by_key(|item| !matches!(item.verdict, Verdict::Change(_)));
    for Item { service, verdict, reason } in &differing {
        let (role, word) = match verdict {
            Verdict::Change(kind) => (Role::Accent, kind.to_string()),
            Verdict::Invalid => (Role::Bad, "invalid".into()),
            Verdict::Skipped | Verdict::Unchanged => (Role::Warning, "skip".into()),
        };
        let name = sheet.theme.span(Role::Text, format!("{service:widest$}  "));
        sheet.hanging(vec![sheet.theme.span(role, format!("{word:9}")), name], Role::Muted, reason);
    }
    sheet.gap();
    sheet.text(Role::Muted, &format!("{} unchanged", counted(items.len() - differing.len(), "service")));
    match items.iter().filter(|item| matches!(item.verdict, Verdict::Change(_))).count() {
        0 => Face::telling(Role::Focus, "Nothing to sync".into()),
        changes => Face::asking("sync", &counted(changes, "service")),
    }
}

pub fn quit(sheet: &mut Sheet, model: &Model) -> Face {
    sheet.text(Role::Text, "This console is doing work that the master would not carry on.");
    sheet.gap();
    sheet.field("preparing", Role::Text, some_of(model.services_in_preparation()));
    Face::asking("quit", "now").harsh_if(true)
}

/// Writes the effect, and returns what the title calls the targets.
fn describe(sheet: &mut Sheet, model: &Model, kind: OperationKind, targets: &[Target]) -> String {
    let [target] = targets else {
        sheet.text(Role::Heading, &some_of(targets));
        sheet.text(Role::Text, &format!("For each: {}", effect(kind)));
        return counted(targets.len(), "service");
    };
    let row = model.service_row(target);
    let place =
        if row.placements().is_empty() { "is not deployed".into() } else { format!("on {}", row.nodes()) };
    sheet.text(Role::Heading, &format!("{target} {place}"));
    if kind != OperationKind::Deploy {
        sheet.text(Role::Text, effect(kind));
        return target.to_string();
    }
    let file = format!("{}.toml", target.service);
    let source = match row.deployed {
        None => format!("It is placed on a node and started, as {file} says."),
        Some(service) if row.file.is_none() => {
            format!("There is no {file} here, so the stored revision {} is deployed again.", service.revision)
        }
        Some(_) if row.is_edited() => format!("{file} has changed. Components that differ are replaced."),
        Some(_) if row.is_unmanaged() => format!("The master takes it over, as {file} says."),
        Some(_) => format!("{file} is unchanged. Whatever is not running is started."),
    };
    sheet.text(Role::Text, &source);
    for new in row.defined().filter(|new| !new.image.is_empty()) {
        let change = match row.components().find(|old| old.name == new.name) {
            Some(old) if old.image == new.image => continue,
            Some(old) if old.version != new.version => format!("{} → {}", old.version, new.version),
            _ => new.image.clone(),
        };
        sheet.hanging(vec![sheet.theme.span(Role::Accent, format!("{}  ", new.name))], Role::Text, &change);
    }
    row.outline()
        .into_iter()
        .flat_map(|it| &it.warnings)
        .for_each(|warning| sheet.text(Role::Warning, warning));
    target.to_string()
}

fn effect(kind: OperationKind) -> &'static str {
    match kind {
        OperationKind::Deploy => "Its definition is deployed, or else its stored revision.",
        OperationKind::Stop => "It stops serving, and stays stopped until it is started.",
        OperationKind::Start => "Whatever of it is stopped is started.",
        OperationKind::Restart => "It stops and starts again, and is down in between.",
        OperationKind::Undeploy => "Its components, routes and names are removed. Its data is kept.",
        _ => "",
    }
}
