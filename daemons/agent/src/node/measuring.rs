//! Every few seconds: what each service has used and served, into its status and its history.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    sync::atomic::Ordering,
    time::Duration,
};

use jiff::Timestamp;
use mcp_chassis::database::lock;
use mcp_proto::{
    names::ServiceName,
    v1::{ComponentInfo, NodeResources},
};
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep, timeout},
};
use tracing::debug;

use super::Node;
use crate::{
    figures::{PERIOD, Slot},
    machine::Machine,
    service::Reported,
};

const SWEEP_EVERY: i64 = 3600;
/// An engine that hangs must not stop the counting of requests.
const ENGINE_PATIENCE: Duration = Duration::from_secs(3);

impl Node {
    pub async fn count_requests(&self) -> anyhow::Result<()> {
        if !self.router.report.borrow().routes.is_empty() {
            let taken = self.router.proxy.take_counts().await?;
            lock(&self.meter).take(taken);
        }
        Ok(())
    }

    async fn measure_usage(&self) {
        let services = self.services();
        for (kind, runtime) in &self.host.runtimes {
            let ids = Vec::from_iter(services.iter().flat_map(|service| service.status().running(*kind)));
            if !ids.is_empty() {
                let usages = runtime.usage(&ids).await;
                // In one message: a master spends more on a message than on a report.
                let changed = services.iter().filter(|service| service.take_usage(&usages, Instant::now()));
                let names = BTreeSet::from_iter(changed.map(|service| service.name.clone()));
                if !names.is_empty() {
                    let _ = self.shared.reported.send(Reported { measured: names, ..Reported::default() });
                }
            }
        }
    }
}

fn of_machine(resources: NodeResources) -> Slot {
    let used = |total: i64, free: i64| (total - free).max(0).unsigned_abs();
    Slot {
        readings: 1,
        cpu_millicores: used(resources.cpu_total_millicores, resources.cpu_free_millicores),
        memory_bytes: used(resources.memory_total_bytes, resources.memory_free_bytes),
        memory_limit_bytes: resources.memory_total_bytes.unsigned_abs(),
        disk_bytes: used(resources.disk_total_bytes, resources.disk_free_bytes),
        ..Slot::default()
    }
}

fn of_components(components: &[ComponentInfo], restarts: u64) -> Slot {
    let cpu = components.iter().filter_map(|it| it.cpu_millicores).map(u64::from).reduce(u64::saturating_add);
    let limits = components.iter().map(|it| Some(it.memory_limit_bytes).filter(|limit| *limit > 0));
    Slot {
        readings: cpu.is_some().into(),
        cpu_millicores: cpu.unwrap_or_default(),
        memory_bytes: components.iter().filter_map(|it| it.memory_bytes).sum(),
        memory_limit_bytes: limits.sum::<Option<u64>>().unwrap_or_default(),
        restarts,
        ..Slot::default()
    }
}

pub async fn keep(node: &Node) -> Infallible {
    // One of its own, since each averages CPU since it was last asked.
    let machine = Machine::new(node.host.config.agent.data_root.clone()).ok();
    let mut restarts = BTreeMap::<ServiceName, u64>::new();
    loop {
        // On the clock's own multiples, so that each period fills one slot.
        sleep(Duration::from_millis(
            (PERIOD * 1000 - Timestamp::now().as_millisecond().rem_euclid(PERIOD * 1000)) as u64 + 1,
        ))
        .await;
        let time = Timestamp::now().as_second() - PERIOD;
        let _ = tokio::join!(node.count_requests(), timeout(ENGINE_PATIENCE, node.measure_usage()));
        let (served, report) = {
            let mut meter = lock(&node.meter);
            (meter.end_period(), meter.report())
        };
        node.traffic.send_if_modified(|shown| std::mem::replace(shown, report) != *shown);

        let mut slots = BTreeMap::from_iter(machine.iter().map(|it| (None, of_machine(it.resources()))));
        for service in node.services().iter().filter(|it| it.status().is_deployed()) {
            let components = service.status().info().components;
            let count = components.iter().map(|it| u64::from(it.restarts)).sum();
            let new = count - restarts.insert(service.name.clone(), count).unwrap_or(count).min(count);
            let mut slot = of_components(&components, new);
            // A leak that ends between two readings has still reached its limit.
            slot.memory_bytes = slot.memory_bytes.max(service.killed_at_bytes.swap(0, Ordering::Relaxed));
            slots.insert(Some(service.name.clone()), slot);
        }
        for (service, counts) in served {
            slots.entry(None).or_default().traffic.add(&counts);
            if let Ok(service) = service.parse() {
                slots.entry(Some(service)).or_default().traffic = counts;
            }
        }
        let figures = node.shared.figures.clone();
        let store = move || {
            for (service, slot) in slots.into_iter().filter(|(_, slot)| *slot != Slot::default()) {
                if let Err(error) = figures.add(service.as_ref(), &Slot { time, ..slot }) {
                    debug!(%error, "cannot store figures");
                }
            }
            if time % SWEEP_EVERY < PERIOD {
                figures.sweep();
            }
        };
        let _ = spawn_blocking(store).await;
    }
}
