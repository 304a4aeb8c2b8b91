//! What the rest of the agent, and the master, may know of a service.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering},
};

use mcp_proto::{
    internal::ServiceReport,
    names::{ComponentName, or_empty},
    spec::RuntimeKind,
    store::ComponentRecord,
    v1::{ComponentInfo, ComponentState, ServiceInfo},
};
use tokio::{sync::watch, time::Instant};

use super::{Reported, Service, decide::Reconciler, health::Readiness};
use crate::{
    runtime::{Exit, Instance, InstanceId, Phase, Usage},
    store::ServiceRecord,
};

static SEQUENCE: AtomicU64 = AtomicU64::new(1);

#[derive(Debug, Clone, PartialEq)]
pub struct ServiceStatus {
    pub record: ServiceRecord,
    pub components: BTreeMap<ComponentName, ComponentStatus>,
    has_runs: bool,
    sequence: u64,
}

#[derive(Debug, Clone, PartialEq)]
pub struct ComponentStatus {
    pub info: ComponentInfo,
    pub instance: Option<Instance>,
    sample: Option<(Instant, Usage)>,
}

impl ComponentStatus {
    /// Healthy or not.
    pub fn is_running(&self) -> bool {
        !self.info.started_at.is_empty()
    }
}

impl ServiceStatus {
    pub fn of(reconciler: &Reconciler) -> Self {
        let assignment = &reconciler.record().assignment;
        let specs = assignment.spec.iter().flat_map(|spec| &spec.components);
        let components = specs.map(|spec| {
            let name = &spec.name;
            let (job, delay) = reconciler.describe_job(spec).unzip();
            let instance =
                reconciler.instance(name).ok().flatten().or(reconciler.run_instance(name)).cloned();
            let phase = instance.as_ref().map(|instance| instance.phase);
            let record = reconciler.record().component(name);
            let restarts = reconciler.restarts(name).cloned().unwrap_or_default();
            let active = assignment.wants_running(name);
            let declared =
                reconciler.watch(name).filter(|it| it.check.is_declared()).map(|it| it.readiness.clone());
            let (observed, detail) = match reconciler.instance(name) {
                Ok(_) if let Some(job) = &job => {
                    let state = match job.under_way() {
                        Some(_) if phase.is_some_and(Phase::is_alive) => ComponentState::Running,
                        Some(_) => ComponentState::Starting,
                        None if active => ComponentState::Waiting,
                        None => ComponentState::Stopped,
                    };
                    (state, or_empty(delay.flatten().or(job.trouble())))
                }
                Ok(_) if reconciler.is_interrupted(name) => (ComponentState::Starting, String::new()),
                Ok(_) if declared == Some(Readiness::Starting) && restarts.unhealthy().is_none() => {
                    (ComponentState::Starting, "waiting for its health check".into())
                }
                Ok(_) => restarts.describe(active, record.finished, phase),
                Err(why) => (ComponentState::Unknown, why.clone()),
            };
            let info = ComponentInfo {
                last_failure: restarts.last_failure().into(),
                name: spec.name.to_string(),
                image: or_empty(spec.image.as_ref()),
                version: spec.version(),
                state: observed.into(),
                started_at: match phase {
                    Some(Phase::Running { since }) => format!("{since:.3}"),
                    _ => String::new(),
                },
                active,
                restarts: record.restarts,
                detail,
                instance: or_empty(instance.as_ref().map(|instance| &instance.id)),
                unstable: restarts.is_unstable(),
                cpu_millicores: None,
                memory_bytes: None,
                memory_limit_bytes: spec.memory.map_or(0, |size| size.0),
                unhealthy: or_empty(restarts.unhealthy()),
                healthy: declared == Some(Readiness::Ready),
                job: job.map(Box::new),
                secret_versions: record.secrets.iter().map(|(name, it)| (name.clone(), it.version)).collect(),
            };
            (spec.name.clone(), ComponentStatus { info, instance, sample: None })
        });
        Self {
            record: reconciler.record().clone(),
            components: components.collect(),
            has_runs: reconciler.has_runs(),
            sequence: 0,
        }
    }

    pub fn running(&self, runtime: RuntimeKind) -> Vec<InstanceId> {
        let instances = self.components.values().filter(|it| it.is_running()).flat_map(|it| &it.instance);
        instances.filter(|it| it.runtime == runtime).map(|it| it.id.clone()).collect()
    }

    /// Why its runtime can't be asked, if it can't.
    pub fn unknown(&self) -> Option<&str> {
        self.components
            .values()
            .find(|it| it.info.state() == ComponentState::Unknown)
            .map(|it| it.info.detail.as_str())
    }

    pub fn is_deployed(&self) -> bool {
        self.record.assignment.spec.is_some()
    }

    /// It has run here, is gone, and has not been purged.
    pub fn is_dead(&self) -> bool {
        self.report().removed
            && (self.record.assignment.revision > 0 || self.record.assignment.direct.is_some())
    }

    pub fn info(&self) -> ServiceInfo {
        let assignment = &self.record.assignment;
        let specs = assignment.spec.iter().flat_map(|spec| &spec.components);
        let components: Vec<_> =
            specs.filter_map(|spec| Some(self.components.get(&spec.name)?.info.clone())).collect();
        ServiceInfo {
            name: assignment.service.to_string(),
            active: components.iter().any(|component| component.active),
            components,
            comment: or_empty(assignment.spec.as_ref().map(|spec| &spec.comment)),
            revision: assignment.revision,
            drift: or_empty(assignment.direct.as_ref()),
        }
    }

    pub fn report(&self) -> ServiceReport {
        let assignment = &self.record.assignment;
        let finished =
            |(name, it): (&ComponentName, &ComponentRecord)| Some((name.to_string(), it.finished?));
        ServiceReport {
            info: Some(self.info()),
            generation: assignment.generation,
            replica: assignment.replica,
            placed_at: assignment.placed_at,
            moved_to: or_empty(assignment.moved_to.as_ref()),
            direct: assignment.direct.clone(),
            finished: self.record.components.iter().filter_map(finished).collect(),
            removed: !self.is_deployed() && self.record.runtimes.is_empty(),
            sequence: self.sequence,
            schedules: (self.record.schedules.term > 0).then(|| Box::new(self.record.schedules.clone())),
            has_runs: self.has_runs,
        }
    }
}

impl Service {
    pub fn status(&self) -> watch::Ref<'_, ServiceStatus> {
        self.status.borrow()
    }

    pub fn subscribe(&self) -> watch::Receiver<ServiceStatus> {
        self.status.subscribe()
    }

    /// `change` returns whether anyone should be told, and so does this.
    fn show(&self, change: impl FnOnce(&mut ServiceStatus) -> bool) -> bool {
        self.status.send_if_modified(|status| {
            let changed = change(status);
            if changed {
                status.sequence = SEQUENCE.fetch_add(1, Ordering::Relaxed);
            }
            changed
        })
    }

    fn announce(&self, change: impl FnOnce(&mut ServiceStatus) -> bool) {
        if self.show(change) {
            let _ = self
                .shared
                .reported
                .send(Reported { changed: [self.name.clone()].into(), ..Reported::default() });
        }
    }

    pub(super) fn publish(&self, mut next: ServiceStatus) {
        let assignment = &next.record.assignment;
        assignment.spec.iter().for_each(|spec| self.log.set_retention(spec.logs));
        for serving in next.components.values().flat_map(|it| &it.instance) {
            self.log.set_revision(&serving.id, assignment.revision);
        }
        self.announce(|shown| {
            next.sequence = shown.sequence;
            for (name, seen) in &mut next.components {
                if let Some(Phase::Exited(Exit::OutOfMemory { limit: Some(limit) })) =
                    seen.instance.as_ref().map(|it| it.phase)
                    && shown.components.get(name).is_some_and(ComponentStatus::is_running)
                {
                    self.killed_at_bytes.fetch_max(limit.0, Ordering::Relaxed);
                }
                let same_run = |old: &&ComponentStatus| old.info.started_at == seen.info.started_at;
                if let Some(old) = shown.components.get(name).filter(same_run) {
                    seen.sample = old.sample;
                    seen.info.cpu_millicores = old.info.cpu_millicores;
                    seen.info.memory_bytes = old.info.memory_bytes;
                }
            }
            std::mem::replace(shown, next) != *shown
        });
    }

    /// Takes its share of figures that were measured at `now`. CPU is the time used since the last call, over the
    /// time that passed. Returns whether there is anything to report.
    pub fn take_usage(&self, usages: &BTreeMap<InstanceId, Usage>, now: Instant) -> bool {
        let (components, mut has_changed) = (self.status().components.clone(), false);
        for (name, before) in components.iter().filter(|(_, seen)| seen.is_running()) {
            let Some(&usage) = before.instance.as_ref().and_then(|it| usages.get(&it.id)) else { continue };
            let cpu = before.sample.map(|(then, used)| {
                (usage.cpu.saturating_sub(used.cpu).div_duration_f64(now - then) * 1000.0).round() as u32
            });
            // Finer than the console shows, and coarse enough that an idle service sends nothing.
            let memory = Some(usage.memory_bytes.next_multiple_of(128 << 10));
            has_changed |= self.show(|shown| {
                let same_run = |seen: &&mut ComponentStatus| seen.info.started_at == before.info.started_at;
                let Some(seen) = shown.components.get_mut(name).filter(same_run) else { return false };
                seen.sample = Some((now, usage));
                let changed = (seen.info.cpu_millicores, seen.info.memory_bytes) != (cpu, memory);
                (seen.info.cpu_millicores, seen.info.memory_bytes) = (cpu, memory);
                changed
            });
        }
        has_changed
    }
}
