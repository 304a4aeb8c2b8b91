//! A fleet to look at.

use std::path::Path;

use mcp_client::{
    actions::routes::{Certificate, Route},
    model::fleet::{Alert, Change, Component, Event, Fleet, Node, Placement, Rows, Service},
};
use mcp_definition::Definition;
use mcp_proto::{
    names::ServiceName,
    node::{CertificateSource, NodeRole, NodeStatus},
    spec::RouteMode,
    v1::{
        ComponentState, Diagnosis, Hop, NodeResources, Operation, OperationKind, Outcome, RequestPath,
        Severity, Step,
    },
};

use super::ago;
use crate::model::DefinitionFile;

const DAY: i64 = 86_400;

pub fn node(name: &str, role: NodeRole, percent_used: i64) -> Node {
    let free = |total: i64, percent: i64| total / 100 * (100 - percent);
    Node {
        name: name.parse().unwrap(),
        role,
        status: NodeStatus::Healthy,
        address: "100.64.0.7:9444".into(),
        arch: "amd64".into(),
        version: "0.1.0".into(),
        containers: 3,
        services: 2,
        last_heartbeat: Some(ago(2)),
        resources: NodeResources {
            cpu_total_millicores: 4000,
            cpu_free_millicores: free(4000, percent_used),
            memory_total_bytes: 8 << 30,
            memory_free_bytes: free(8 << 30, 41),
            disk_total_bytes: 200 << 30,
            disk_free_bytes: free(200 << 30, 62),
        },
        problem: String::new(),
        problems: Vec::new(),
        draining: false,
        labels: Default::default(),
        peers: Vec::new(),
        build: String::new(),
        behind: false,
    }
}

pub fn service(name: &str, node: &str, components: &[&str]) -> Service {
    let component = |part: &&str| Component {
        name: part.parse().unwrap(),
        image: format!("registry.example.net/{name}:v1.3.9"),
        version: "v1.3.9".into(),
        state: ComponentState::Running,
        detail: String::new(),
        started_at: Some(ago(7300)),
        active: true,
        restarts: 0,
        unstable: false,
        healthy: false,
        unhealthy: String::new(),
        instance: "4f1c9a7be203".into(),
        cpu_millicores: Some(30),
        memory_bytes: Some(41 << 20),
        memory_limit_bytes: None,
        job: None,
    };
    let components = components.iter().map(component).collect();
    let placement = Placement {
        node: node.parse().unwrap(),
        components,
        stale: false,
        seen_at: None,
        removing: false,
        drifted: false,
    };
    Service {
        name: name.parse().unwrap(),
        comment: String::new(),
        tier: "worker".into(),
        revision: 4,
        spec_digest: "as deployed".into(),
        placements: vec![placement],
        operation: None,
        replicas: 1,
        outdated_secrets: Vec::new(),
        rolled_back: false,
        in_maintenance: false,
        snapshot_at: None,
        backup: None,
    }
}

fn route(service: &str, days_left: i64) -> Route {
    let hostname = format!("{service}.example.net");
    Route {
        hostname: hostname.parse().unwrap(),
        node: "gate".parse().unwrap(),
        service: service.parse().ok(),
        public: true,
        address: "100.64.0.9:443".parse().ok(),
        mode: RouteMode::L7,
        path: String::new(),
        redirect_to: None,
        backends: vec!["100.64.0.7:8443".into()],
        certificate: Some(Certificate {
            serial: "48151623".into(),
            not_before: ago((90 - days_left) * DAY),
            not_after: ago(-days_left * DAY - 3600),
            chain: vec![format!("CN={hostname}"), "CN=MCP intermediate".into()],
            issuer: "CN=MCP root".into(),
        }),
        source: CertificateSource::BuiltIn,
        error: String::new(),
        renewal_error: String::new(),
        stale: false,
    }
}

pub fn empty() -> Fleet {
    Fleet { caller: "ada".into(), role: "operator".into(), ..Fleet::default() }
}

pub fn busy() -> Fleet {
    let elm = Node {
        status: NodeStatus::Unhealthy,
        last_heartbeat: Some(ago(48)),
        problem: "connection timed out".into(),
        ..node("elm", NodeRole::Worker, 9)
    };
    let mail = Service {
        comment: "日本語のメール 📬 for the whole team".into(),
        ..service("mail", "oak", &["imap", "smtp"])
    };
    let mut queue = service("queue", "elm", &["broker"]);
    (queue.placements[0].stale, queue.placements[0].seen_at) = (true, Some(ago(48)));
    let mut shop = service("shop", "oak", &["web"]);
    let web = &mut shop.placements[0].components[0];
    (web.state, web.detail) = (ComponentState::CrashLoop, "exited with status 1; next try in 16s".into());
    (web.restarts, web.started_at, web.cpu_millicores, web.memory_bytes) = (5, None, None, None);
    let expiring = Route {
        source: CertificateSource::Acme,
        renewal_error: "the CA answers 503".into(),
        ..route("shop", 6)
    };
    let alert = |kind: &str, subject: &str, text: &str| Alert {
        silenced_until: None,
        kind: kind.into(),
        subject: subject.into(),
        text: text.into(),
        since: Some(ago(40)),
        service: None,
        node: None,
    };
    let mut fleet = empty();
    fleet.apply(Change::Rows(Rows {
        nodes: vec![node("oak", NodeRole::Master, 14), elm, node("gate", NodeRole::Edge, 2)],
        services: vec![mail, queue, shop, service("wiki", "oak", &["web"])],
        routes: vec![("gate".parse().unwrap(), vec![route("wiki", 71), expiring])],
        alerts: Some(vec![
            alert("node-down", "elm", "elm is down"),
            alert("crash-loop", "shop", "shop/web keeps crashing"),
        ]),
        ..Rows::default()
    }));
    fleet
}

pub fn definition(name: &str, rest: &str) -> DefinitionFile {
    let text = format!("name = '{name}'\n[[components]]\nname = 'web'\n{rest}\n");
    Definition::parse(Path::new(&format!("{name}.toml")), &text).into()
}

pub fn definitions() -> Vec<(ServiceName, Option<DefinitionFile>)> {
    let files = [("blog", "image = 'blog:v0.1.0'"), ("wiki", "image = 'registry.example.net/wiki:v1.4.0'")];
    files.map(|(name, rest)| (name.parse().unwrap(), Some(definition(name, rest)))).into()
}

pub fn history() -> Vec<Event> {
    let events = [
        (3 * DAY, "operation", Severity::Info, "wiki", "ada deployed wiki on oak"),
        (300, "state", Severity::Warning, "shop", "shop/web exited with status 1"),
        (40, "node", Severity::Error, "", "elm does not answer"),
    ];
    let event =
        |(id, (age, kind, severity, service, text)): (u64, (i64, &str, Severity, &str, &str))| Event {
            id,
            time: ago(age),
            kind: kind.into(),
            severity,
            service: service.parse().ok(),
            node: None,
            caller: String::new(),
            text: text.into(),
        };
    (1..).zip(events).map(event).collect()
}

/// Of `wiki`, whose image is pulled.
pub fn deploy(outcome: Outcome) -> Operation {
    let web = "web".parse().ok();
    let has_failed = outcome == Outcome::Failed;
    let last_lines = ["reading /data/wiki.db", "\x1b[31mpanic:\x1b[0m schema 7 is newer than this program"];
    Operation {
        id: 9,
        kind: OperationKind::Deploy.into(),
        service: "wiki".into(),
        node: "oak".into(),
        caller: "ada".into(),
        started_at: ago(4).to_string(),
        outcome: outcome.into(),
        effect: if outcome == Outcome::Ok {
            mcp_proto::v1::Effect::Applied
        } else {
            mcp_proto::v1::Effect::Unchanged
        }
        .into(),
        steps: vec![
            Step::new("pull", web.as_ref(), Outcome::Ok, ""),
            Step::new("start", web.as_ref(), outcome, ""),
        ],
        error: if has_failed { "web exited with status 2 as soon as it started" } else { "" }.into(),
        last_lines: last_lines.into_iter().filter(|_| has_failed).map(Into::into).collect(),
        ..Operation::default()
    }
}

pub fn diagnosis() -> Diagnosis {
    let hops = [
        ("public DNS", Outcome::Ok, "wiki.example.net is 203.0.113.9", ""),
        ("edge certificate", Outcome::Warning, "it is from the built-in CA", "set up [acme] on gate"),
        ("edge proxy", Outcome::Ok, "gate answers on :443", ""),
        (
            "overlay",
            Outcome::Failed,
            "gate cannot reach 100.64.0.7:8443",
            "check the overlay between gate and oak",
        ),
        ("worker proxy", Outcome::Unknown, "", ""),
        ("container state", Outcome::Ok, "web is running", ""),
    ];
    let hop = |(name, outcome, detail, advice): (&str, Outcome, &str, &str)| Hop {
        name: name.into(),
        outcome: outcome.into(),
        detail: detail.into(),
        advice: advice.into(),
        ..Hop::default()
    };
    Diagnosis {
        paths: vec![RequestPath { title: "https://wiki.example.net/".into(), hops: hops.map(hop).into() }],
    }
}
