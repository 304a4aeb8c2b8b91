//! `healthcheck`, `depends_on` and `restart`, which together say when a component counts as started.

use std::time::Duration;

use anyhow::Result;
use mcp_proto::{
    duration::Period,
    spec::{Health, RestartPolicy},
    text::suggest,
};

use crate::{document::Key, names::Names, writer::Table};

/// Compose's interval and timeout.
const USUAL: Period = Period::seconds(30);

pub struct Dependency {
    pub component: String,
    pub condition: Condition,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Condition {
    Started,
    Healthy,
    Completed,
}

pub fn dependencies(service: &Key, names: &Names, left_out: &[&str]) -> Result<Vec<Dependency>> {
    let mut all: Vec<Dependency> = Vec::new();
    for (text, key) in [service.names("depends_on")?, service.names("links")?].concat() {
        let name = text.split(':').next().unwrap_or_default();
        let long = Some(&key).filter(|key| key.is_map());
        let is_required = long.map(|key| key.flag("required")).transpose()?.flatten() != Some(false);
        let condition = match long.map(|key| key.text_of("condition")).transpose()?.flatten().as_deref() {
            None | Some("service_started") => Condition::Started,
            Some("service_healthy") => Condition::Healthy,
            Some("service_completed_successfully") => Condition::Completed,
            Some(_) => {
                return Err(key.error(
                    "`condition` is service_started, service_healthy or service_completed_successfully",
                ));
            }
        };
        match names.component(name) {
            Some(component) if all.iter().any(|earlier| earlier.component == component) => {}
            Some(component) => {
                if !is_required {
                    key.note("`required: false` is not carried over; a dependency is always waited for");
                }
                all.push(Dependency { component: component.into(), condition });
            }
            None if !is_required || left_out.contains(&name) => key.leave(format!("{name} is not imported")),
            None => {
                let hint = suggest(name, names.services(), "add it, or remove this");
                return Err(key.error(format!("there is no service {name:?}; {hint}")));
            }
        }
    }
    Ok(all)
}

/// `awaited`: what others wait for. `is_probed`: it has a health check or a port, and so is never a job.
pub fn restart(service: &Key, awaited: &[Condition], is_probed: bool) -> Result<RestartPolicy> {
    let is_job = awaited.contains(&Condition::Completed);
    let Some(key) = service.get("restart")? else {
        return Ok(if is_job { RestartPolicy::No } else { RestartPolicy::default() });
    };
    let policy = match &*key.text()? {
        "false" => RestartPolicy::No,
        text if text.starts_with("on-failure:") => {
            key.note(
                "the number of tries is not carried over; it is tried again with longer and longer pauses",
            );
            RestartPolicy::OnFailure
        }
        text => key.parse(text)?,
    };
    if is_job && policy != RestartPolicy::No {
        key.note("this becomes \"no\", since others wait for it to complete");
        return Ok(RestartPolicy::No);
    }
    if !is_job && policy == RestartPolicy::No && !awaited.is_empty() && !is_probed {
        key.note(
            "this becomes \"on-failure\"; with \"no\", those that depend on it would wait for it to exit",
        );
        return Ok(RestartPolicy::OnFailure);
    }
    Ok(policy)
}

pub fn health(service: &Key) -> Result<Option<Table>> {
    let Some(check) = service.get("healthcheck")? else { return Ok(None) };
    let test = match check.get("test")? {
        _ if check.flag("disable")? == Some(true) => vec!["NONE".into()],
        Some(test) if test.is_list() => test.texts()?,
        Some(test) => vec!["CMD-SHELL".into(), test.text()?],
        None => {
            check.leave("it has no `test`, and the image's own check is not run");
            return Ok(None);
        }
    };
    let exec = match test.split_first().map(|(kind, words)| (&**kind, words)) {
        Some(("NONE", _)) => {
            check.pass_over();
            return Ok(None);
        }
        Some(("CMD", words @ [_, ..])) => words.to_vec(),
        Some(("CMD-SHELL", words @ [_, ..])) => [&["/bin/sh".into(), "-c".into()], words].concat(),
        _ => {
            return Err(check
                .require("test")?
                .error("start the list with CMD or CMD-SHELL and a command, or NONE"));
        }
    };
    // To an engine, zero means the default.
    let period = |name| Ok::<_, anyhow::Error>(check.parsed::<Period>(name)?.filter(|it| !it.0.is_zero()));
    let (interval, timeout) = (period("interval")?.unwrap_or(USUAL), period("timeout")?.unwrap_or(USUAL));
    let retries =
        check.parsed::<u16>("retries")?.filter(|count| *count > 0).map_or(Health::RETRIES, u32::from);
    // Compose gives up once the start period is over and the check has then failed that often.
    let patience = period("start_period")?.map_or(Duration::ZERO, |it| it.0) + interval.0 * retries;

    let mut table = Table::default();
    table.list("exec", &exec);
    table.text("interval", Some(interval).filter(|it| *it != Health::INTERVAL));
    table.text("timeout", Some(timeout).filter(|it| *it != Health::TIMEOUT));
    table.bare("retries", Some(retries).filter(|it| *it != Health::RETRIES));
    table.text("start_within", Some(Period(patience)).filter(|it| *it > Health::START_WITHIN));
    Ok(Some(table))
}
