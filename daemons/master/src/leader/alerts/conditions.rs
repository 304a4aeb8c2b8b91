//! What is wrong with the fleet at this moment. No I/O.

use std::{collections::BTreeMap, time::Duration};

use jiff::{SignedDuration, Timestamp};
use mcp_proto::{
    names::or_empty,
    node::NodeStatus,
    v1::{Alert, CertificateInfo, ComponentState, NodeProblem, Traffic},
};

use crate::{
    model::{
        backup::Backup,
        fleet::Fleet,
        node::{Link, NodeState},
    },
    plan::{
        schedules,
        upkeep::{describe_loss, may_have_lost_data},
    },
};

const ERROR_RATE: &str = "error-rate";
const JOB_FAILED: &str = "job-failed";
const MASTER_DEGRADED: &str = "master-degraded";
const MASTER_DOWN: &str = "master-down";
const NODE_DOWN: &str = "node-down";
const NODE_DEGRADED: &str = "node-degraded";
const EXPIRY_NOTICE: SignedDuration = SignedDuration::from_hours(14 * 24);

pub const KINDS: [&str; 21] = [
    "certificate-expiry",
    "certificate-renewal",
    "crash-loop",
    "data-missing",
    "data-shrank",
    "disk",
    "drift",
    "drill-failed",
    ERROR_RATE,
    "failed",
    "invalid-definition",
    JOB_FAILED,
    MASTER_DEGRADED,
    MASTER_DOWN,
    "master-store",
    NODE_DEGRADED,
    NODE_DOWN,
    "remote-behind",
    "snapshot-failed",
    "snapshot-overdue",
    "unhealthy",
];

/// An alert's kind and subject.
pub type Key = (String, String);

/// How long a condition must last to be an alert. A daemon's restart must page nobody.
pub fn grace(alert: &Alert) -> Duration {
    let is_of_a_lost_node = alert.kind == JOB_FAILED && alert.node.is_empty();
    if is_of_a_lost_node || [NODE_DOWN, NODE_DEGRADED].contains(&&*alert.kind) {
        Duration::from_secs(5)
    } else if [MASTER_DOWN, MASTER_DEGRADED].contains(&&*alert.kind) {
        Duration::from_secs(15)
    } else {
        Duration::ZERO
    }
}

/// Renewal is due with a third of the life left, so with a quarter left it is overdue.
fn expiry(certificate: &CertificateInfo, now: Timestamp) -> Option<String> {
    let (from, until): (Timestamp, Timestamp) =
        (certificate.not_before.parse().ok()?, certificate.not_after.parse().ok()?);
    let verb = if until < now { "expired" } else { "expires" };
    (until.duration_since(now) < EXPIRY_NOTICE.min(until.duration_since(from) / 4))
        .then(|| format!("{verb} at {until:.0}"))
}

fn of_node(fleet: &Fleet, node: &NodeState, full_percent: u8, now: Timestamp, found: &mut Vec<Alert>) {
    let name = &node.record.name;
    let mut raise = |kind: &str, subject: &str, service: &str, text: String| {
        let (kind, subject, service) = (kind.into(), subject.into(), service.into());
        found.push(Alert { kind, subject, text, service, node: name.to_string(), ..Alert::default() });
    };
    if let Link::Down { why, .. } = &node.link {
        raise(NODE_DOWN, name.as_str(), "", format!("{name} is down: {why}"));
    }
    if !node.ailments().is_empty() {
        let why = NodeProblem::summary(node.ailments());
        raise(NODE_DEGRADED, name.as_str(), "", format!("{name} is degraded: {why}"));
    }
    if let Some(disk) = node.resources.filter(|it| it.disk_total_bytes > 0 && it.disk_free_bytes > 0) {
        let used = 100.0 - disk.disk_free_bytes as f64 * 100.0 / disk.disk_total_bytes as f64;
        if used >= f64::from(full_percent) {
            raise("disk", name.as_str(), "", format!("the disk of {name} is {used:.0}% full"));
        }
    }
    for (service, info) in
        node.reports.iter().filter_map(|(service, report)| Some((service, report.info.as_ref()?)))
    {
        for component in info.components.iter().filter(|component| !component.unhealthy.is_empty()) {
            let subject = format!("{service}/{}", component.name);
            raise(
                "unhealthy",
                &subject,
                service.as_str(),
                format!("{subject} on {name} is unhealthy: {}", component.unhealthy),
            );
        }
        for component in info.components.iter().filter(|it| it.unstable && it.unhealthy.is_empty()) {
            let subject = format!("{service}/{}", component.name);
            let cause = &component.last_failure;
            raise(
                "crash-loop",
                &subject,
                service.as_str(),
                format!("{subject} on {name} keeps failing: {cause}"),
            );
        }
        for component in info.components.iter().filter(|it| it.state() == ComponentState::Failed) {
            let subject = format!("{service}/{}", component.name);
            raise(
                "failed",
                &subject,
                service.as_str(),
                format!("{subject} on {name} has failed: {}", component.detail),
            );
        }
        if fleet.has_drifted(service, node) {
            let how =
                if info.drift.is_empty() { "it is newer than the master's record" } else { &info.drift };
            let text = format!(
                "{service} on {name} was changed behind the master's back ({how}); deploy it to settle that"
            );
            raise("drift", service.as_str(), service.as_str(), text);
        }
    }
    for route in &node.routing.routes {
        let hostname = &route.hostname;
        if let Some(when) = route.certificate.as_ref().and_then(|certificate| expiry(certificate, now)) {
            raise(
                "certificate-expiry",
                hostname,
                &route.service,
                format!("the certificate of {hostname} on {name} {when}"),
            );
        }
        if !route.renewal_error.is_empty() {
            raise("certificate-renewal", hostname, &route.service, format!("{name} {}", route.renewal_error));
        }
    }
}

fn of_traffic(traffic: &Traffic) -> Vec<Alert> {
    let alert = |subject: &str, share: Option<f64>, more: String| Alert {
        kind: ERROR_RATE.into(),
        subject: subject.into(),
        service: traffic.service.clone(),
        text: format!("{subject} fails {:.0}% of its requests{more}", share.unwrap_or_default() * 100.0),
        ..Alert::default()
    };
    let failing = traffic.routes.iter().filter(|route| route.failing);
    if traffic.service.is_empty() {
        return failing.map(|route| alert(&route.hostname, route.error_share, String::new())).collect();
    }
    let worst = failing.max_by(|a, b| a.errors_per_second.total_cmp(&b.errors_per_second)).unwrap_or(traffic);
    let place = if traffic.routes.len() > 1 && !worst.hostname.is_empty() {
        format!(" to {}", worst.hostname)
    } else {
        String::new()
    };
    vec![alert(
        &traffic.service,
        worst.error_share,
        format!("{place}, since revision {}", traffic.failing_since_revision),
    )]
}

fn of_backup(service: &str, Backup { shrank, failure, drill, .. }: &Backup) -> impl Iterator<Item = Alert> {
    let shrank = shrank.as_ref().map(|(id, before, after)| {
        format!(
            "the data of {service} shrank from {before} to {after} bytes. The snapshot from before is kept: \
             `mcp snapshot restore {service} {id}` goes back to it, and `mcp snapshot remove {service} {id}` ends this"
        )
    });
    let texts = [
        ("data-shrank", shrank),
        (
            "snapshot-failed",
            failure.as_ref().map(|why| format!("the last snapshot of {service} failed: {why}")),
        ),
        (
            "drill-failed",
            drill
                .as_ref()
                .and_then(|it| it.failure.as_ref())
                .map(|why| format!("the last drill of {service} failed: {why}")),
        ),
    ];
    texts.into_iter().filter_map(move |(kind, text)| {
        Some(Alert {
            kind: kind.into(),
            subject: service.into(),
            service: service.into(),
            text: text?,
            ..Alert::default()
        })
    })
}

/// Whether the master can't tell yet if a stored alert still holds, as when it has just started.
pub fn is_unknown(fleet: &Fleet, alert: &Alert) -> bool {
    let is_untried = |node: &NodeState| node.link == Link::Untried;
    fleet.nodes.get(alert.node.as_str()).is_some_and(|node| node.address_in_use.is_none())
        || ["data-shrank", "snapshot-failed", "drill-failed"].contains(&&*alert.kind)
            && fleet.services.contains_key(alert.service.as_str())
            && !fleet.backups.contains_key(alert.service.as_str())
        || alert.kind == JOB_FAILED
            && alert.service.parse().is_ok_and(|service| schedules::is_unheld(fleet, &service))
        || alert.kind == ERROR_RATE && fleet.nodes.values().any(is_untried)
}

pub fn current(fleet: &Fleet, full_percent: u8, now: Timestamp) -> BTreeMap<Key, Alert> {
    let mut found = Vec::new();
    fleet.nodes.values().for_each(|node| of_node(fleet, node, full_percent, now, &mut found));
    let of_master = |kind: &str, subject: &str, text| Alert {
        kind: kind.into(),
        subject: subject.into(),
        text,
        ..Alert::default()
    };
    found.extend(fleet.store_error.iter().map(|why| {
        of_master("master-store", "master", format!("{why}; no change can be made until that is mended"))
    }));
    for it in fleet.master_list().masters.into_iter().filter(|it| !it.problem.is_empty()) {
        let (kind, state) = if it.status == NodeStatus::Healthy.as_str() {
            (MASTER_DEGRADED, "degraded")
        } else {
            (MASTER_DOWN, "down")
        };
        found.push(of_master(kind, &it.name, format!("the master {} is {state}: {}", it.name, it.problem)));
    }
    for record in fleet.services.values().filter(|record| record.unreadable.is_some()) {
        let alert = of_master(
            "invalid-definition",
            record.name.as_str(),
            fleet.unknown_service(&record.name).message,
        );
        found.push(Alert { service: record.name.to_string(), ..alert });
    }
    for record in fleet.services.values() {
        for (component, node, what) in schedules::troubles(fleet, record, now) {
            let subject = format!("{}/{component}", record.name);
            let alert = of_master(JOB_FAILED, &subject, format!("{subject}: {what}"));
            found.push(Alert { service: record.name.to_string(), node: or_empty(node), ..alert });
        }
    }
    found.extend(fleet.remote_error.iter().map(|why| of_master("remote-behind", "master", why.clone())));
    for (service, node) in fleet.missing_data.iter().filter(|it| may_have_lost_data(fleet, &it.0, &it.1)) {
        let alert = of_master("data-missing", service.as_str(), describe_loss(service, node));
        found.push(Alert { service: service.to_string(), node: node.to_string(), ..alert });
    }
    let recorded = fleet.backups.iter().filter(|(service, _)| fleet.services.contains_key(*service));
    found.extend(recorded.flat_map(|(service, backup)| of_backup(service.as_str(), backup)));
    found.extend(fleet.traffic.values().filter(|it| it.failing).flat_map(of_traffic));
    found.into_iter().map(|alert| ((alert.kind.clone(), alert.subject.clone()), alert)).collect()
}

#[cfg(test)]
mod tests {
    use mcp_proto::v1::{NodeResources, RouteView};

    use super::*;
    use crate::testing::{NOW, fleet};

    #[test]
    fn a_disk_and_a_certificate_raise_alerts_only_past_their_thresholds() {
        let kinds = |disk_free_bytes, life_days: i64, days_left: i64| {
            let mut fleet = fleet(&["oak"]);
            let day = |number: i64| Timestamp::from_second(number * 86_400).unwrap().to_string();
            let certificate = CertificateInfo {
                not_before: day(days_left - life_days),
                not_after: day(days_left),
                ..Default::default()
            };
            let oak = fleet.nodes.get_mut("oak").unwrap();
            oak.resources =
                Some(NodeResources { disk_total_bytes: 100, disk_free_bytes, ..Default::default() });
            oak.routing.routes.push(RouteView { certificate: Some(certificate), ..Default::default() });
            current(&fleet, 90, NOW).into_keys().map(|(kind, _)| kind).collect::<Vec<_>>()
        };
        assert_eq!(kinds(11, 90, 15), [""; 0]);
        assert_eq!(kinds(10, 90, 13), ["certificate-expiry", "disk"]);
        // An unknown figure is not a full disk, and a six-day certificate is not near its end on its second day.
        assert_eq!(kinds(0, 6, 4), [""; 0]);
        assert_eq!(kinds(50, 6, -1), ["certificate-expiry"]);
    }
}
