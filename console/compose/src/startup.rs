//! `healthcheck`, `depends_on` and `restart`, which together say when a component counts as started.

use anyhow::Result;
use mcp_proto::{
    duration::Period,
    spec::{Health, RestartPolicy},
    text::suggest,
};

use crate::{document::Key, names::Names, writer::Table};

pub enum Check {
    OfImage,
    Own(Table),
    Off,
}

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
    for (text, key) in [service.names("links")?, service.names("depends_on")?].concat() {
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
            Some(component) => {
                if !is_required {
                    key.note("`required: false` is not carried over; a dependency is always waited for");
                }
                if long.map(|key| key.flag("restart")).transpose()?.flatten() == Some(true) {
                    key.require("restart")?.leave("it is not restarted when its dependency is");
                }
                all.retain(|earlier| earlier.component != component);
                all.push(Dependency { component: component.into(), condition });
            }
            None if !is_required || left_out.contains(&name) => {
                key.named(name).leave("that service is not imported")
            }
            None => {
                let hint = suggest(name, names.services(), "add it, or remove this");
                return Err(key.error(format!("there is no service {name:?}; {hint}")));
            }
        }
    }
    Ok(all)
}

/// `awaited`: what others wait for.
pub fn restart(
    service: &Key,
    awaited: &[Condition],
    has_check: bool,
    has_ports: bool,
) -> Result<RestartPolicy> {
    let (policy, written) = written_policy(service)?;
    let key = written.as_ref().unwrap_or(service);
    if awaited.contains(&Condition::Completed) {
        if policy != RestartPolicy::No {
            key.note("becomes \"no\", since others wait for it to complete");
        }
        return Ok(RestartPolicy::No);
    }
    if has_check && awaited.contains(&Condition::Started) {
        service
            .require("healthcheck")?
            .note("unlike compose, all that depend on it wait until it is healthy");
    }
    if policy != RestartPolicy::No {
        if has_check {
            service
                .require("healthcheck")?
                .note("unlike compose, MCP restarts a component that turns unhealthy");
        }
        return Ok(policy);
    }
    if !awaited.is_empty() && !has_check && !has_ports {
        key.note("restart is \"on-failure\"; with \"no\", those that depend on it would wait for it to exit");
        return Ok(RestartPolicy::OnFailure);
    }
    if written.is_none() {
        key.note("with no `restart` it stays down once it ends, as in compose; for a server, remove restart = \"no\"");
    }
    Ok(policy)
}

fn written_policy<'a>(service: &Key<'a>) -> Result<(RestartPolicy, Option<Key<'a>>)> {
    let of_deploy = service.below(&["deploy", "restart_policy", "condition"])?;
    let Some(key) = of_deploy.or(service.get("restart")?) else { return Ok((RestartPolicy::No, None)) };
    let policy = match &*key.text()? {
        "false" | "none" | "" => RestartPolicy::No,
        "any" => RestartPolicy::default(),
        text if text.starts_with("on-failure:") => {
            key.note(
                "the number of tries is not carried over; it is tried again with longer and longer pauses",
            );
            RestartPolicy::OnFailure
        }
        text => key.parse(text)?,
    };
    Ok((policy, Some(key)))
}

pub fn check(service: &Key) -> Result<Check> {
    let Some(check) = service.get("healthcheck")? else { return Ok(Check::OfImage) };
    let test = match check.get("test")?.filter(|test| !test.items().is_ok_and(|words| words.is_empty())) {
        _ if check.flag("disable")? == Some(true) => vec!["NONE".into()],
        Some(test) if test.is_list() => test.texts()?,
        Some(test) => vec!["CMD-SHELL".into(), test.text()?],
        None => {
            if !check.left_over().is_empty() {
                check.leave("it has no `test`, so the image's check is run, at the image's times");
            }
            return Ok(Check::OfImage);
        }
    };
    if test.first().is_some_and(|kind| kind == "NONE") {
        check.pass_over();
        return Ok(Check::Off);
    }
    let Some(exec) = Health::command_of(&test) else {
        return Err(check
            .require("test")?
            .error("start the list with CMD or CMD-SHELL and a command, or NONE"));
    };
    let period = |name| check.parsed::<Period>(name).map(|it| it.map(|it| it.0).unwrap_or_default());
    let periods = [period("interval")?, period("timeout")?, period("start_period")?];
    let health =
        Health::of_engine(exec.clone(), periods, check.parsed::<u32>("retries")?.unwrap_or_default());

    let mut table = Table::default();
    table.list("exec", &exec);
    table.text("interval", Some(health.interval).filter(|it| *it != Health::INTERVAL));
    table.text("timeout", Some(health.timeout).filter(|it| *it != Health::TIMEOUT));
    table.bare("retries", Some(health.retries).filter(|it| *it != Health::RETRIES));
    table.text("start_within", Some(health.start_within).filter(|it| *it != Health::START_WITHIN));
    Ok(Check::Own(table))
}
