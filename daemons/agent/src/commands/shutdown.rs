//! Stopping the node's services when the machine goes down. Left to itself, systemd would stop every container at
//! once, and not always with its own signal and timeout.

use std::path::Path;

use anyhow::Result;
use futures_util::future::join_all;
use mcp_proto::{spec::ComponentSpec, store};
use tokio::process::Command;
use tracing::{info, warn};

use crate::{config::AgentConfig, host::Host, runtime::Instance, store::ServiceRecord};

/// Does nothing when it is only the agent that stops: services outlive that.
pub async fn run(config: &Path) -> Result<()> {
    let state = Command::new("systemctl").arg("is-system-running").output().await?;
    if state.stdout.trim_ascii() != b"stopping" {
        return Ok(());
    }
    stop_all(&Host::open(AgentConfig::load(config)?)?).await
}

/// For a machine that leaves its fleet.
pub async fn remove_all(config: &Path) -> Result<()> {
    let host = Host::open(AgentConfig::load(config)?)?;
    stop_all(&host).await?;
    for holding in host.store.services().await?.into_values().flatten() {
        for kind in &holding.runtimes {
            let runtime = host.runtime(*kind)?;
            for instance in runtime.list(&holding.assignment.service).await? {
                runtime.remove(&instance.id).await?;
            }
        }
    }
    Ok(())
}

async fn stop_all(host: &Host) -> Result<()> {
    let (holdings, boot) =
        (Vec::from_iter(host.store.services().await?.into_values().flatten()), &host.config.boot);
    for stage in (0..=boot.sequence.len()).rev() {
        let due = holdings.iter().filter(|holding| boot.stage_of(&holding.assignment.service) == stage);
        join_all(due.map(async |holding| {
            if let Err(error) = stop_service(host, holding.clone()).await {
                warn!(service = %holding.assignment.service, error = format!("{error:#}"), "cannot stop it in order");
            }
        }))
        .await;
    }
    Ok(())
}

async fn stop_service(host: &Host, mut holding: ServiceRecord) -> Result<()> {
    let (service, Some(spec)) = (holding.assignment.service.clone(), holding.assignment.spec.clone()) else {
        return Ok(());
    };
    host.engine().iter().for_each(|engine| engine.set_adopted(&service, &holding.adopted));
    let mut left: Vec<(&ComponentSpec, Instance)> = Vec::new();
    for kind in &holding.runtimes {
        let alive = host.runtime(*kind)?.list(&service).await?.into_iter().filter(|it| it.phase.is_alive());
        left.extend(alive.filter_map(|instance| Some((spec.component(&instance.component)?, instance))));
    }
    // So that each starts again at boot, whatever its restart policy makes of a clean exit.
    left.iter()
        .for_each(|(spec, _)| holding.components.entry(spec.name.clone()).or_default().interrupted = true);
    if let Err(error) = host.store.put(service.as_str(), &store::Holding::from(&holding)).await {
        warn!(%service, error = format!("{error:#}"), "cannot record what was running");
    }
    for wave in waves(&spec.start_order()).into_iter().rev() {
        let due = left.iter().filter(|(spec, _)| wave.iter().any(|it| it.name == spec.name));
        let stop = async |(spec, instance): &(&ComponentSpec, Instance)| {
            host.runtime(instance.runtime)?.stop(&instance.id, spec.stop_timeout.0).await
        };
        join_all(due.map(stop)).await.into_iter().collect::<Result<()>>()?;
    }
    info!(%service, "stopped for the shutdown");
    Ok(())
}

/// Each component is in a later wave than all that it depends on.
fn waves<'a>(start_order: &[&'a ComponentSpec]) -> Vec<Vec<&'a ComponentSpec>> {
    let mut waves: Vec<Vec<&ComponentSpec>> = Vec::new();
    for spec in start_order {
        let needed = waves.iter().rposition(|wave| wave.iter().any(|it| spec.depends_on.contains(&it.name)));
        match waves.get_mut(needed.map_or(0, |index| index + 1)) {
            Some(wave) => wave.push(spec),
            None => waves.push(vec![spec]),
        }
    }
    waves
}
