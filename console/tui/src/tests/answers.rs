//! What the master might answer about `wiki`.

use mcp_client::actions::{
    changes::Action,
    moves::{Destination, Migration},
};
use mcp_proto::v1::{
    FieldChange, NodeAction, Operation, OperationKind, Outcome, Plan, PlannedComponent, PlannedNode,
    Revision, RevisionImage, SecretInfo, SnapshotInfo, Step,
};

use super::{ago, fleet};
use crate::model::{Confirmation, Menu, Proposal};

pub fn change(component: &str, field: &str, before: Option<&str>, after: Option<&str>) -> FieldChange {
    let [before, after] = [before, after].map(|side| side.map(Into::into));
    FieldChange { component: component.into(), field: field.into(), before, after }
}

pub fn plan(token: &str) -> Plan {
    let nodes = [
        ("oak", NodeAction::Run, "has it already"),
        ("elm", NodeAction::None, "is unreachable (connection timed out)"),
        ("gate", NodeAction::None, "is an edge"),
    ];
    let node = |(name, action, reason): (&str, NodeAction, &str)| PlannedNode {
        is_obvious: false,
        name: name.into(),
        action: action.into(),
        reason: reason.into(),
    };
    let component =
        |(name, action): (&str, &str)| PlannedComponent { name: name.into(), action: action.into() };
    Plan {
        token: token.into(),
        nodes: nodes.map(node).into(),
        components: [("db", "keep"), ("web", "replace")].map(component).into(),
        changes: vec![
            change("web", "env.LOG", Some("info"), Some("debug")),
            change("web", "env.OLD", Some("1"), None),
            change(
                "web",
                "files./etc/wiki.yml",
                Some("3: theme: light"),
                Some("3: theme: dark\n4: math: on"),
            ),
            change(
                "web",
                "image",
                Some("registry.example.net/wiki:v1.3.9"),
                Some("registry.example.net/wiki:v1.4.0"),
            ),
        ],
        route_changes: vec![change("", "public route", None, Some("https://docs.example.net/"))],
        strategy: "recreate".into(),
        downtime: "web must stop before the new starts, as it has volumes".into(),
        warnings: vec!["web publishes port 8080 on every interface".into()],
        ..Plan::default()
    }
}

pub fn deploy(service: &str) -> Action {
    Action::new(OperationKind::Deploy, service.parse().unwrap())
}

pub fn planned(action: Action, plan: Result<Plan, String>) -> Confirmation {
    Confirmation::Planned { proposals: vec![Proposal { action, plan }], again: false }
}

pub fn history() -> Confirmation {
    let revision = |number: u64| Revision {
        change: format!("v1.3.{} → v1.3.{}", number + 4, number + 5),
        number,
        author: ["ada", "grace"][number as usize % 2].into(),
        created_at: ago(90_000 * (5 - number as i64)).to_string(),
        images: vec![RevisionImage {
            component: "web".into(),
            image: format!("registry.example.net/wiki:v1.3.{number}"),
            id: format!("sha256:{number}f1c9a7be203"),
            digest: String::new(),
        }],
        restores: if number == 3 { 1 } else { 0 },
        current: number == 4,
        abandoned: number == 2,
    };
    Confirmation::Choose(Menu::Revisions("wiki".parse().unwrap(), (1..=4).rev().map(revision).collect()))
}

pub fn migration(to: &str) -> Migration {
    Migration { from: "oak".parse().ok(), to: to.parse().ok(), ..Migration::of("wiki".parse().unwrap()) }
}

pub fn destinations() -> Confirmation {
    let moving = Plan { downtime: "it is down while its data is copied from oak".into(), ..Plan::default() };
    let plans = [("elm", Ok(moving)), ("gate", Err("gate is an edge, which takes no moved service".into()))];
    let destination = |(to, plan)| Destination { migration: migration(to), plan, obstacle: None };
    Confirmation::Choose(Menu::Destinations("wiki".parse().unwrap(), plans.map(destination).into()))
}

pub fn copying() -> Operation {
    let copy = Step {
        bytes_done: 512 << 20,
        bytes_total: 2 << 30,
        bytes_per_second: 48 << 20,
        ..Step::new("copy", None, Outcome::Running, "")
    };
    let steps = vec![
        Step::new("check", None, Outcome::Ok, "elm has room"),
        Step::new("stop", None, Outcome::Ok, ""),
        copy,
    ];
    Operation { kind: OperationKind::Migrate.into(), steps, ..fleet::deploy(Outcome::Running) }
}

pub fn snapshots() -> Vec<SnapshotInfo> {
    let snapshot = |(id, age): (&str, i64)| SnapshotInfo {
        id: id.into(),
        created_at: ago(age).to_string(),
        node: "oak".into(),
        revision: 4,
        data_bytes: 88 << 20,
        ..SnapshotInfo::default()
    };
    [("20260301T021210Z", 3600), ("20260226T031210Z", 3 * 86_400)].map(snapshot).into()
}

pub fn secrets() -> Confirmation {
    Confirmation::Choose(Menu::Secrets(vec![SecretInfo {
        name: "db-password".into(),
        updated_at: ago(60).to_string(),
        updated_by: "ada".into(),
        services: vec!["mail".into(), "wiki".into()],
        outdated_services: vec!["wiki".into()],
        version: 2,
    }]))
}

pub fn snapshot() -> Confirmation {
    let text = "name = 'wiki'\n[[components]]\nname = 'web'\nimage = 'wiki:v1'\n";
    Confirmation::Snapshot(Box::new(
        mcp_definition::Definition::parse("wiki.toml".as_ref(), text).unwrap().spec,
    ))
}
