//! Keeping what runs as the stored record says. It goes on through every deploy.

use std::sync::Arc;
use std::time::Duration;

use mcp_proto::{
    names::ComponentName,
    spec::{ComponentSpec, DEFAULT_STOP_TIMEOUT, RestartPolicy},
    v1::Outcome,
};
use tokio::time::Instant;
use tracing::{info, warn};

use super::{
    Action, Job, JobId, Output, RETRY, Reconciler,
    jobs::{Reason, Subject},
    restarts::Verdict,
    wanted::sort_for_stopping,
};
use crate::{
    runtime::{Instance, InstanceId, Phase, Purpose},
    service::health::{Check, Readiness},
};

impl Reconciler {
    pub(super) fn supervise(&mut self, now: Instant) {
        if self.instances.is_err() {
            return;
        }
        let surplus = self.surplus();
        self.clear_away(&surplus);
        let spec = self.wanted.assignment.spec.clone();
        for component in spec.iter().flat_map(|spec| spec.start_order()) {
            if component.schedule.is_none() && self.is_supervised(&component.name) {
                self.supervise_component(component, &surplus, now);
            }
        }
        if surplus.is_empty() && self.is_at_rest() && self.task.as_ref().is_none_or(|task| task.has_decided())
        {
            self.tidy();
        }
    }

    /// Whether no job is changing an instance, and the last listing shows what the others did.
    pub(super) fn is_at_rest(&self) -> bool {
        self.jobs.are_settled(|subject| !matches!(subject, Subject::Task | Subject::Image(_)))
    }

    fn is_claimed(&self, name: &ComponentName) -> bool {
        self.task.as_ref().is_some_and(|task| task.claimed.contains(name))
    }

    /// Whether supervision's own work on the component is over, and has been seen.
    pub(super) fn is_settled(&self, name: &ComponentName) -> bool {
        self.jobs.is_settled(&Subject::Start(name.clone()))
            && self.serving(name).is_none_or(|it| self.jobs.is_settled(&Subject::Instance(it.id.clone())))
    }

    fn is_supervised(&self, name: &ComponentName) -> bool {
        !self.is_claimed(name) && self.is_settled(name)
    }

    /// The instances that neither the record nor a deploy wants, and those that run though they are told to stop.
    pub(super) fn surplus(&self) -> Vec<Instance> {
        let is_surplus = |instance: &&Instance| match self.serving(&instance.component) == Some(instance) {
            true => {
                instance.phase.is_alive()
                    && !self.wanted.assignment.wants_running(&instance.component)
                    && !self.is_claimed(&instance.component)
            }
            false => {
                // A start may make a helper, such as the container that fills a new volume.
                let is_starting = |subject: &Subject| matches!(subject, Subject::Start(name) | Subject::Candidate(name) | Subject::Run(name) if *name == instance.component);
                (instance.phase.is_alive() || self.jobs.are_settled(is_starting))
                    && !self.wants_run(instance)
                    && self.task.as_ref().is_none_or(|task| !task.may_want(instance))
            }
        };
        let mut surplus = Vec::from_iter(self.listed().iter().filter(is_surplus).cloned());
        sort_for_stopping(self.task.as_ref().map_or(self.wanted.record(), |task| &task.before), &mut surplus);
        surplus
    }

    /// From the newest spec that has the component.
    pub(super) fn stop_timeout(&self, name: &ComponentName) -> Duration {
        let spec = self.wanted.spec_of(name).or_else(|| self.task.as_ref()?.before.spec_of(name));
        spec.map_or(DEFAULT_STOP_TIMEOUT, |spec| spec.stop_timeout).0
    }

    /// One at a time, so that each stops before those that it depends on.
    fn clear_away(&mut self, surplus: &[Instance]) {
        let is_draining = self.task.as_ref().is_some_and(|task| task.is_draining());
        let is_settled = |it: &Instance| self.jobs.is_settled(&Subject::Instance(it.id.clone()));
        let is_ready = !is_draining && self.trouble.is_none() && surplus.iter().all(is_settled);
        let Some(instance) = surplus.first().filter(|it| is_ready && self.is_settled(&it.component)) else {
            return;
        };
        let (name, patience) = (&instance.component, self.stop_timeout(&instance.component));
        let (step, job) = if self.serving(name) == Some(instance) {
            self.component(name).watch = None;
            ("stop", Job::Stop { instance: instance.clone(), patience })
        } else {
            ("remove", Job::Remove { instance: instance.clone(), patience: Some(patience) })
        };
        let is_shown = self.task.as_ref().is_some_and(|task| task.shows_supervision());
        if is_shown {
            self.report(step, name, Outcome::Running, "");
        }
        self.jobs.run_on(instance, if is_shown { Reason::Step(step) } else { Reason::Quiet }, job);
    }

    fn supervise_component(&mut self, spec: &ComponentSpec, surplus: &[Instance], now: Instant) {
        let name = &spec.name;
        let instance = self.serving(name).cloned();
        let phase = instance.as_ref().map(|instance| instance.phase);
        let (is_alive, is_wanted) =
            (phase.is_some_and(Phase::is_alive), self.wanted.assignment.wants_running(name));
        self.watch_health(spec, instance.as_ref());
        if self.wanted.component(name).finished.is_some() && !is_alive {
            return;
        }
        if self.wanted.component(name).interrupted {
            match is_alive {
                true => self.note(|record| record.component_mut(name).interrupted = false),
                false => self.component(name).restarts.resume(),
            }
        }
        if let Some(obstacle) = self.obstacle(spec).filter(|_| is_wanted && !is_alive) {
            return self.component(name).restarts.wait_for(obstacle);
        }
        let component = self.component(name);
        let readiness = component.watch.as_ref().map(|watch| watch.readiness.clone());
        component.restarts.examine(readiness.as_ref(), now);
        if let (Some(Readiness::Failing(why)), Some(instance)) = (readiness, &instance)
            && is_wanted
            && spec.restart != RestartPolicy::No
        {
            if self.trouble.is_none() {
                warn!(service = %self.wanted.assignment.service, component = %name, why, "unhealthy");
                let job = Job::Stop { instance: instance.clone(), patience: spec.stop_timeout.0 };
                self.jobs.run_on(instance, Reason::Unhealthy(why), job);
            }
            return;
        }
        match (component.restarts.judge(is_wanted, spec.restart, phase, now), instance) {
            (Verdict::Finish(status), _) => {
                self.note(|record| record.component_mut(name).finished = Some(status))
            }
            (Verdict::Start, instance) => self.start(spec, instance, surplus),
            (Verdict::Leave, Some(instance)) => self.give_name(instance),
            // What has to stop is part of the surplus.
            (Verdict::Leave, None) | (Verdict::Stop, _) => {}
        }
    }

    /// A replacement starts under a passing name, and takes the real one when that is free.
    fn give_name(&mut self, instance: Instance) {
        let name = self.owner.instance_name(&self.wanted.assignment.service, &instance.component);
        let is_free = self.listed().iter().all(|other| other.name != name);
        if is_free
            && !self.wanted.adopted.contains_key(&instance.id.to_string())
            && self.component(&instance.component).renamed.replace(instance.id.clone()).as_ref()
                != Some(&instance.id)
        {
            self.jobs.run_on(&instance, Reason::Quiet, Job::Rename { instance: instance.clone(), name });
        }
    }

    /// What must come up before the component may start.
    pub(super) fn obstacle(&self, spec: &ComponentSpec) -> Option<String> {
        if !self.may_start {
            return Some("an earlier stage of the boot".into());
        }
        let service = self.wanted.assignment.spec.as_ref()?;
        let is_ready = |name: &ComponentName| {
            let is_job = service.component(name).is_some_and(|it| service.is_job(it));
            !self.wanted.assignment.wants_running(name)
                || self.wanted.component(name).finished == Some(0)
                || (!is_job && self.watch(name).is_some_and(|it| it.readiness == Readiness::Ready))
        };
        spec.depends_on.iter().find(|name| !is_ready(name)).map(ToString::to_string)
    }

    /// Sees to it that the component has a health check exactly while it runs.
    fn watch_health(&mut self, spec: &ComponentSpec, instance: Option<&Instance>) {
        match instance.filter(|it| matches!(it.phase, Phase::Running { .. })) {
            None => self.component(&spec.name).watch = None,
            Some(instance) => {
                let check = Check::of(spec, self.wanted.component(&spec.name));
                if self.watch(&spec.name).is_none_or(|it| it.instance != instance.id || it.check != check) {
                    self.begin_watch(spec, instance.id.clone(), Readiness::Presumed);
                }
            }
        }
    }

    pub(super) fn begin_watch(&mut self, spec: &ComponentSpec, instance: InstanceId, first: Readiness) {
        let watch =
            self.new_watch(spec.runtime, instance, Check::of(spec, self.wanted.component(&spec.name)), first);
        self.component(&spec.name).watch = Some(watch);
    }

    /// Whether an instance on its way out may still hold the ports or the data that `spec` needs.
    pub(super) fn is_in_the_way(&self, spec: &ComponentSpec, surplus: &[Instance]) -> bool {
        let service = self.wanted.assignment.spec.as_ref();
        let is_rival = |it: &Instance| {
            !matches!(it.purpose, Purpose::OneOff(_))
                && (it.component == spec.name || self.wanted.spec_of(&it.component).is_none())
        };
        service.is_none_or(|service| !service.overlaps(spec, spec))
            && surplus.iter().any(|it| it.phase.is_alive() && is_rival(it))
    }

    /// One at a time, in their order.
    fn start(&mut self, spec: &ComponentSpec, instance: Option<Instance>, surplus: &[Instance]) {
        let name = &spec.name;
        if self.is_in_the_way(spec, surplus) || self.jobs.is_running(|it| matches!(it, Subject::Start(_))) {
            return;
        }
        if instance.is_none() && spec.image.is_some() && !std::mem::take(&mut self.component(name).has_image)
        {
            if self.jobs.is_settled(&Subject::Image(name.clone())) {
                let job = Job::Fetch { spec: Box::new(spec.clone()), pin: self.wanted.pin(name).cloned() };
                self.jobs.run(Subject::Image(name.clone()), job);
            }
            return;
        }
        let job = Job::Start {
            record: Box::new(self.wanted.record().clone()),
            component: name.clone(),
            existing: instance.map(|it| it.id),
            is_name_taken: self.listed().iter().any(|it| it.component == *name),
            is_candidate: false,
        };
        self.jobs.run(Subject::Start(name.clone()), job);
    }

    fn could_not_start(&mut self, name: &ComponentName, why: String, now: Instant) {
        warn!(service = %self.wanted.assignment.service, component = %name, error = why, "cannot start");
        self.component(name).restarts.failed(why, now);
    }

    pub(super) fn fetched(&mut self, name: &ComponentName, outcome: Result<Output, String>, now: Instant) {
        match outcome {
            Ok(Output::Fetched(pin)) => {
                // One digest is another image on another architecture.
                self.note(|record| {
                    Arc::make_mut(&mut record.assignment.images)
                        .extend(pin.map(|pin| (name.to_string(), pin)))
                });
                self.component(name).has_image = true;
            }
            failure => self.could_not_start(name, failure.err().unwrap_or_default(), now),
        }
    }

    pub(super) fn started(&mut self, name: &ComponentName, outcome: Result<Output, String>, now: Instant) {
        let Some(spec) = self.wanted.spec_of(name).cloned() else { return };
        let Ok(Output::Started(instance)) = outcome else {
            return self.could_not_start(name, outcome.err().unwrap_or_default(), now);
        };
        let restarts = &mut self.component(name).restarts;
        let is_retry = restarts.is_recovering();
        restarts.started(now);
        info!(service = %self.wanted.assignment.service, component = %name, is_retry, "started");
        self.begin_watch(&spec, instance, Readiness::Starting);
        self.note(|record| {
            let kept = record.component_mut(name);
            (kept.restarts, kept.interrupted) = (kept.restarts + u32::from(is_retry), false);
        });
    }

    /// After a stop, a removal or a rename.
    pub(super) fn stopped(&mut self, job: JobId, outcome: Result<Output, String>, now: Instant) {
        let Some((name, reason)) = self.jobs.reasons.remove(&job) else { return };
        match reason {
            Reason::Step(step) => {
                self.report(step, &name, if outcome.is_ok() { Outcome::Ok } else { Outcome::Failed }, "")
            }
            Reason::Unhealthy(why) if outcome.is_ok() => {
                let component = self.component(&name);
                component.watch = None;
                component.restarts.failed(why, now);
            }
            Reason::Unhealthy(_) | Reason::Quiet => {}
        }
        if let Err(why) = outcome {
            warn!(service = %self.wanted.assignment.service, error = why, "cannot reconcile");
            self.trouble = Some((why, now + RETRY));
        }
    }

    /// Lets go of the runtimes, adoptions and files that no instance has any more.
    fn tidy(&mut self) {
        let mut runtimes =
            self.wanted.assignment.spec.as_ref().map(|spec| spec.runtimes()).unwrap_or_default();
        runtimes.extend(self.listed().iter().map(|it| it.runtime));
        let is_gone = |id: &&String| self.listed().iter().all(|it| it.id.to_string() != **id);
        let gone = Vec::from_iter(self.wanted.adopted.keys().filter(is_gone).cloned());
        if runtimes != self.wanted.runtimes || !gone.is_empty() {
            self.note(|record| {
                record.runtimes = runtimes;
                record.adopted.retain(|id, _| !gone.contains(id));
            });
        }
        if std::mem::take(&mut self.has_stale_files) {
            let in_use =
                self.wanted.fingerprints.values().chain(self.listed().iter().map(|it| &it.fingerprint));
            self.jobs.push(Action::KeepFilesOf(in_use.cloned().collect()));
        }
    }
}
