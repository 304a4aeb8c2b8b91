//! Keeping alerts from paging for a while. No I/O.

use jiff::Timestamp;
use mcp_chassis::{scope::Scope, token::Caller};
use mcp_proto::{
    Refusal,
    duration::Period,
    text::suggest,
    v1::{Alert, Silence, SilenceRequest},
};

use super::conditions::KINDS;
use crate::model::{events, fleet::Fleet, records::Write};

/// One that is forgotten must not hide an outage for ever.
const LONGEST: Period = Period::seconds(30 * 86_400);

pub fn in_force(fleet: &Fleet, scope: &Scope, now: Timestamp) -> Vec<Silence> {
    let is_shown =
        |it: &&Silence| it.until_unix_seconds > now.as_second() && scope.has(service_of(&it.subject));
    fleet.silences.iter().filter(is_shown).cloned().collect()
}

/// A subject may be `service/component`.
fn service_of(subject: &str) -> &str {
    subject.split_once('/').map_or(subject, |(service, _)| service)
}

/// The end of the longest silence that covers the alert.
pub fn until(silences: &[Silence], alert: &Alert, now: Timestamp) -> Option<Timestamp> {
    let covers = |it: &&Silence| {
        (it.kind.is_empty() || it.kind == alert.kind)
            && (it.subject.is_empty() || [&alert.subject, &alert.service, &alert.node].contains(&&it.subject))
    };
    let last = silences.iter().filter(covers).map(|it| it.until_unix_seconds).max()?;
    Timestamp::from_second(last).ok().filter(|until| *until > now)
}

pub fn set(
    fleet: &Fleet,
    caller: &Caller,
    request: &SilenceRequest,
    now: Timestamp,
) -> Result<Vec<Write>, Refusal> {
    let (SilenceRequest { subject, kind, seconds }, service) =
        (request.clone(), service_of(&request.subject));
    let length = Period::seconds(seconds.into());
    caller.scope.check(service)?;
    if !caller.scope.is_whole() && fleet.nodes.contains_key(service) {
        return Err(Refusal::denied(format!("{service} is also a node, whose alerts are not yours")));
    }
    if !kind.is_empty() && !KINDS.contains(&kind.as_str()) {
        let hint = suggest(&kind, KINDS, &format!("the kinds are {}", KINDS.join(", ")));
        return Err(Refusal::invalid(format!("there is no kind of alert {kind:?}; {hint}")));
    }
    if length > LONGEST {
        return Err(Refusal::invalid(format!("a silence lasts {LONGEST} at most")));
    }
    let mut silences = in_force(fleet, &Scope::default(), now);
    let was_silenced = silences.extract_if(.., |it| it.subject == subject && it.kind == kind).count() > 0;
    let routes =
        fleet.nodes.values().flat_map(|node| &node.routing.routes).map(|route| route.hostname.as_str());
    let names = fleet.services.keys().map(|it| it.as_str()).chain(fleet.nodes.keys().map(|it| it.as_str()));
    let known = Vec::from_iter(
        names.chain(routes).chain(fleet.alerts.iter().map(|it| it.subject.as_str())).chain(["master"]),
    );
    if seconds == 0 && !was_silenced {
        return Err(Refusal::not_found("there is no such silence; see `mcp alerts`"));
    }
    let components = fleet.services.get(service).into_iter().flat_map(|it| &it.spec.components);
    let is_component = components.map(|it| format!("{service}/{}", it.name)).any(|it| it == subject);
    if !(was_silenced || subject.is_empty() || is_component || known.contains(&subject.as_str())) {
        let hint = suggest(&subject, known, "see `mcp alerts`");
        return Err(Refusal::not_found(format!(
            "{subject} is no deployed service or component, node or hostname; {hint}"
        )));
    }
    let which =
        format!("{kind} alerts{}", if subject.is_empty() { String::new() } else { format!(" of {subject}") });
    let which = which.trim_start();
    let done = if seconds == 0 {
        format!("ended the silence of {which}")
    } else {
        format!("silenced {which} for {length}")
    };
    let until_unix_seconds = now.as_second() + i64::from(seconds);
    silences.extend((seconds > 0).then(|| Silence {
        subject,
        kind,
        until_unix_seconds,
        by: caller.name.clone(),
    }));
    let service = if fleet.services.contains_key(service) { service } else { "" };
    Ok(vec![Write::Silences(silences), events::of_action(&caller.name, &done, service, "", now)])
}
