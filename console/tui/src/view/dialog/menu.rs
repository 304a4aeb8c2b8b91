//! Lists to choose from.

use std::path::PathBuf;

use jiff::Timestamp;
use mcp_client::{
    actions::{moves::Destination, snapshots::set_aside_at},
    format::{bytes, span},
    model::jobs::{run_health, run_length},
};
use mcp_proto::{
    names::{FleetName, NodeName, Target, or_empty},
    v1::{Revision, SecretInfo, SetAside, SnapshotInfo},
};
use unicode_width::UnicodeWidthStr;

use super::Face;
use crate::{
    commands::Command,
    model::{Health, Menu, Model, Purge, Row, RunChoice, SilenceChoice},
    theme::{Coloured, Role},
    view::{figures::counted, jobs, sheet::Sheet},
};

/// Its cells line up with those of the others, and its note wraps.
struct Entry {
    cells: Vec<String>,
    role: Role,
    note: String,
}

pub fn write(sheet: &mut Sheet, model: &Model, menu: &Menu, position: usize) -> Face {
    let (title, verb, headings, entries): (_, _, &[&str], Vec<_>) = match menu {
        Menu::Revisions(service, revisions) => (
            format!("History of {service}"),
            "see its plan",
            &["REV", "AGE", "BY", "NOTE", "CHANGE"],
            revisions.iter().map(|it| revision(model, it)).collect(),
        ),
        Menu::Destinations(service, destinations) => {
            if let Some(why) = common_refusal(destinations) {
                sheet.text(Role::Text, why);
                return Face::telling(Role::Bad, format!("Cannot move {service}"));
            }
            let entries = destinations.iter().map(|it| destination(model, it)).collect();
            (format!("Move {service} to which node?"), "choose", &[" ", "FROM", "TO", ""], entries)
        }
        Menu::Snapshots(service, snapshots) if snapshots.is_empty() => {
            let key = model.settings.keymap.label(Command::Snapshot);
            sheet.text(Role::Text, &format!("{service} has no snapshot. {key} takes one."));
            return Face::telling(Role::Bad, format!("Cannot restore {service}"));
        }
        Menu::Snapshots(service, snapshots) => (
            format!("Snapshots of {service}"),
            "restore",
            &["SNAPSHOT", "AGE", "DATA", "REV", "FROM"],
            snapshots.iter().map(|it| snapshot(model, it)).collect(),
        ),
        Menu::Shells(places) => (
            "A shell in which?".into(),
            "open it",
            &["COMPONENT", "NODE", "STATE"],
            places.iter().map(|(target, node)| shell(model, target, node.as_ref())).collect(),
        ),
        Menu::Actions(row, commands) => {
            let whose = match row {
                Row::Node(node) => node.to_string(),
                _ => model.current_target().map_or("this row".into(), |target| target.to_string()),
            };
            (
                format!("Actions on {whose}"),
                "choose",
                &["ACTION", "KEY", ""],
                commands.iter().map(|it| action(model, *it)).collect(),
            )
        }
        Menu::Purges(purges) if purges.is_empty() => {
            sheet.text(Role::Text, "Only a service that is undeployed can be purged, and there is none.");
            return Face::telling(Role::Focus, "Nothing to purge".into());
        }
        Menu::Purges(purges) => {
            ("Purge which?".into(), "choose", &["SERVICE", "ITS DATA"], purges.iter().map(purge).collect())
        }
        Menu::SetAside(list) => {
            list.problems
                .iter()
                .for_each(|why| sheet.text(Role::Warning, &format!("Some may be missing: {why}")));
            if list.folders.is_empty() {
                sheet.text(Role::Text, "What a restore or a move replaces is listed here.");
                return Face::telling(Role::Focus, "Nothing is set aside".into());
            }
            let entries = list.folders.iter().map(|it| set_aside(model, it)).collect();
            (
                "Data that was set aside".into(),
                "delete it",
                &["SERVICE", "NODE", "AGE", "SIZE", "NAME"],
                entries,
            )
        }
        Menu::Fleets(_) => {
            let fleet = |(name, file): &(FleetName, PathBuf)| {
                let note = if *file == model.settings.config.file { "this one" } else { "" };
                Entry { cells: vec![name.to_string()], role: Role::Muted, note: note.into() }
            };
            (
                "Switch to which fleet?".into(),
                "switch",
                &["FLEET", ""],
                model.settings.fleets.iter().map(fleet).collect(),
            )
        }
        Menu::Silences(choices) => (
            "Silences: the alerts still show, and page nobody".into(),
            "do it",
            &[" ", "ALERTS", ""],
            choices.iter().map(|it| silence(model, it)).collect(),
        ),
        Menu::Runs(target, choices) => (
            format!("Runs of {target}"),
            match choices.get(position) {
                Some(RunChoice::Next(_)) if model.is_readonly() => "",
                Some(RunChoice::Next(_)) => "run it now",
                _ => "read its log",
            },
            &[" ", "JOB", "STARTED", "TOOK", ""],
            choices.iter().map(|it| run(model, it)).collect(),
        ),
        Menu::Secrets(secrets) => {
            let new = Entry { cells: vec!["a new one…".into()], role: Role::Text, note: String::new() };
            let entries = secrets.iter().map(|it| secret(model, it)).chain([new]).collect();
            (
                "Secrets".into(),
                if model.is_readonly() { "" } else { "set it" },
                &["NAME", "AGE", "SET BY", "USED BY"],
                entries,
            )
        }
    };
    let (last, first) = headings.split_last().unwrap_or((&"", &[]));
    let heading = Entry {
        cells: first.iter().map(ToString::to_string).collect(),
        role: Role::Muted,
        note: last.to_string(),
    };
    let widest = |column| {
        entries
            .iter()
            .chain([&heading])
            .filter_map(|it| it.cells.get(column))
            .map(|it: &String| it.width())
            .max()
    };
    let widths = Vec::from_iter((0..first.len()).map(|column| widest(column).unwrap_or(0)));
    let mut write = |entry: &Entry, is_chosen: bool, role| {
        let cells = entry
            .cells
            .iter()
            .zip(&widths)
            .map(|(cell, width)| format!("{cell}{}", " ".repeat(width + 2 - cell.width())));
        let pointer = sheet.theme.span(Role::Accent, if is_chosen { "▶" } else { " " });
        let start = sheet.lines.len();
        let lead = vec![pointer, sheet.theme.span(role, String::from_iter(cells))];
        sheet.hanging(lead, entry.role, &entry.note);
        start..sheet.lines.len()
    };
    let mut chosen = write(&heading, false, Role::Muted);
    for (index, entry) in entries.iter().enumerate() {
        let lines = write(entry, index == position, Role::Text);
        if index == position {
            chosen = lines;
        }
    }
    Face { verb: verb.into(), chosen: Some(chosen), ..Face::telling(Role::Focus, title) }
}

/// If there is nothing to choose, and it is for one reason.
fn common_refusal(destinations: &[Destination]) -> Option<&str> {
    let Some(first) = destinations.first() else { return Some("There is no other node.") };
    let why = first.plan.as_ref().err()?;
    destinations.iter().all(|it| it.plan.as_ref().err() == Some(why)).then_some(why)
}

fn revision(model: &Model, revision: &Revision) -> Entry {
    let notes = [
        revision.current.then(|| "current".into()),
        revision.abandoned.then(|| "rolled back".into()),
        (revision.restores != 0).then(|| format!("back to {}", revision.restores)),
    ];
    // Without its registry, and with enough of its id to tell two images of one tag apart.
    let images = revision.images.iter().map(|it| {
        let id = it.id.trim_start_matches("sha256:");
        format!("{} {}", it.image.rsplit('/').next().unwrap_or_default(), id.get(..7).unwrap_or(id))
    });
    Entry {
        cells: vec![
            revision.number.to_string(),
            model.age_of(&revision.created_at),
            revision.author.clone(),
            Vec::from_iter(notes.into_iter().flatten()).join(", "),
        ],
        role: Role::Text,
        note: if revision.change.is_empty() {
            Vec::from_iter(images).join("\n")
        } else {
            revision.change.clone()
        },
    }
}

fn destination(model: &Model, Destination { migration, plan, obstacle }: &Destination) -> Entry {
    let (from, to) = (or_empty(migration.from.as_ref()), or_empty(migration.to.as_ref()));
    let (health, note) = match (plan, obstacle) {
        (Err(refusal), _) => {
            (Health::Bad, refusal.trim_start_matches(&format!("cannot move {}: ", migration.service)).into())
        }
        (Ok(_), Some(_)) => (Health::Warning, format!("only from a snapshot, as {from} is lost")),
        (Ok(_), None) => {
            let node = migration.to.as_ref().and_then(|to| model.fleet.nodes.get(to));
            let load = node
                .map(|it| format!(", and runs {}", counted(it.services.try_into().unwrap_or(0), "service")));
            (Health::Good, format!("can take it{}", load.unwrap_or_default()))
        }
    };
    Entry { cells: vec![health.tick().into(), from, to], role: health.role(), note }
}

fn snapshot(model: &Model, snapshot: &SnapshotInfo) -> Entry {
    let SnapshotInfo { id, node, revision, data_bytes, warnings, .. } = snapshot;
    let notes = [
        snapshot.off_machine.then_some(", off the machine"),
        snapshot.kept.then_some(", kept: the data shrank after it"),
        (!warnings.is_empty()).then_some(", with a warning"),
    ];
    Entry {
        cells: vec![id.clone(), model.age_of(&snapshot.created_at), bytes(*data_bytes), revision.to_string()],
        role: if warnings.is_empty() { Role::Text } else { Role::Warning },
        note: String::from_iter([node].into_iter().map(String::as_str).chain(notes.into_iter().flatten())),
    }
}

fn shell(model: &Model, target: &Target, node: Option<&NodeName>) -> Entry {
    let row =
        model.service_row(target).copies().find(|it| node.is_none() || it.copy.map(|it| &it.node) == node);
    let (role, note) =
        row.map_or((Role::Muted, "gone".into()), |it| (it.state().health().role(), it.state().word()));
    Entry { cells: vec![target.to_string(), or_empty(row.map(|it| it.nodes()))], role, note }
}

fn run(model: &Model, choice: &RunChoice) -> Entry {
    match choice {
        RunChoice::Next(target) => {
            let job = model.service_row(target).jobs().pop();
            let cells = vec![
                String::new(),
                or_empty(target.component.as_ref()),
                or_empty(job.map(|it| jobs::next(model, &it))),
                String::new(),
            ];
            Entry { cells, role: Role::Muted, note: or_empty(job.map(|it| it.schedule())) }
        }
        RunChoice::Begun(target, run) => {
            let (health, name) =
                (run_health(run), format!("{} {}", or_empty(target.component.as_ref()), run.number));
            let by =
                if run.caller.is_empty() { String::new() } else { format!("; {} asked for it", run.caller) };
            let cells = vec![
                health.tick().into(),
                name,
                jobs::began(model, run),
                run_length(run, model.master_now()),
            ];
            Entry { cells, role: health.text_role(), note: format!("{}{by}", run.result()) }
        }
    }
}

fn action(model: &Model, command: Command) -> Entry {
    let (name, help) = model.describe(command);
    let key = or_empty(model.settings.keymap.keys(command).next());
    Entry {
        cells: vec![name.into(), key],
        role: Role::Muted,
        note: if model.size.width < 72 { "" } else { help }.into(),
    }
}

fn set_aside(model: &Model, folder: &SetAside) -> Entry {
    let age = set_aside_at(folder).map_or("-".into(), |time| model.age(time));
    let cells = vec![folder.service.clone(), folder.node.clone(), age, bytes(folder.bytes)];
    Entry { cells, role: Role::Muted, note: folder.name.clone() }
}

fn purge(Purge { service, data_nodes, deletes_data }: &Purge) -> Entry {
    let (role, note) = match (deletes_data, data_nodes.join(", ")) {
        (_, nodes) if nodes.is_empty() => (Role::Muted, "it has none".into()),
        (true, nodes) => (Role::Bad, format!("delete it from {nodes}")),
        (false, nodes) => (Role::Text, format!("keep it on {nodes}")),
    };
    Entry { cells: vec![service.to_string()], role, note }
}

fn secret(model: &Model, secret: &SecretInfo) -> Entry {
    let user = |name: &String| match secret.outdated_services.contains(name) {
        true => format!("{name} (needs a deploy)"),
        false => name.clone(),
    };
    Entry {
        cells: vec![secret.name.clone(), model.age_of(&secret.updated_at), secret.updated_by.clone()],
        role: if secret.outdated_services.is_empty() { Role::Text } else { Role::Warning },
        note: if secret.services.is_empty() {
            "-".into()
        } else {
            Vec::from_iter(secret.services.iter().map(user)).join(", ")
        },
    }
}

fn silence(model: &Model, choice: &SilenceChoice) -> Entry {
    let (verb, matcher, note) = match choice {
        SilenceChoice::Begin(matcher, length) => ("silence", matcher.clone(), format!("for {length}")),
        SilenceChoice::End(silence) => {
            let left = span(
                model.master_now(),
                Timestamp::from_second(silence.until_unix_seconds).unwrap_or_default(),
            );
            ("end the silence of", silence.into(), format!("set by {}, with {left} left", silence.by))
        }
    };
    Entry { cells: vec![verb.into(), matcher.to_string()], role: Role::Text, note }
}
