//! Keeping requests away from an instance that is about to stop, or is not fit for them.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use mcp_chassis::database::lock;
use mcp_proto::{
    names::ComponentName,
    spec::ComponentSpec,
    v1::{Outcome, Step},
};

use super::{Progress, Service, State, health::Readiness, step, supervision::restarts_after};
use crate::{
    host::Host,
    routing::{Gate, Routed},
    runtime::{Exit, Instance},
    store::ServiceRecord,
};

/// Lets the router, and the engine, know what the service now holds.
pub fn share(host: &Host, state: &State) {
    let (service, holding) = (&state.holding.assignment.service, state.holding.clone());
    host.engine().iter().for_each(|engine| engine.set_adopted(service, &holding.adopted));
    lock(&host.holdings).insert(
        service.clone(),
        Arc::new(Routed { holding, gates: state.gates.clone(), is_covered: state.is_covered }),
    );
}

fn is_behind_a_hold(spec: &ComponentSpec, gates: &BTreeMap<ComponentName, Gate>) -> bool {
    spec.depends_on.iter().any(|name| gates.get(name) == Some(&Gate::Held))
}

/// What others depend on comes last.
pub fn sort_for_stopping(holding: &ServiceRecord, instances: &mut [Instance]) {
    let order = holding.assignment.spec.as_ref().map(|spec| spec.start_order()).unwrap_or_default();
    instances.sort_by_key(|instance| order.iter().rev().position(|spec| spec.name == instance.component));
}

impl Service {
    /// Brings the proxy up to date, and lets requests finish on those of `before`'s ports that it has left.
    pub(super) async fn drain(&self, before: &ServiceRecord, progress: Progress<'_>) {
        let routed = before
            .assignment
            .spec
            .iter()
            .flat_map(|spec| &spec.components)
            .filter(|it| !it.routes.is_empty());
        let Some(slowest) = routed.max_by_key(|spec| spec.stop_timeout) else { return };
        let unfinished = self.router.drain(before.ports(), slowest.stop_timeout.0).await;
        if unfinished > 0 {
            let detail =
                format!("{unfinished} still open after its stop_timeout of {}", slowest.stop_timeout);
            progress(Step::new("drain", Some(&slowest.name), Outcome::Warning, detail));
        }
    }

    /// Stops instances that are about to be started again, or replaced. Their requests wait meanwhile, as do
    /// those of whatever depends on them.
    pub(super) async fn interrupt(
        &self,
        state: &mut State,
        mut instances: Vec<Instance>,
        progress: Progress<'_>,
    ) -> Result<()> {
        if instances.is_empty() {
            return Ok(());
        }
        let mut holding = state.holding.clone();
        for name in instances.iter().map(|instance| &instance.component) {
            if state.holding.spec_of(name).is_some_and(|spec| !restarts_after(spec.restart, Exit::Status(0)))
            {
                holding.components.entry(name.clone()).or_default().interrupted = true;
            }
        }
        self.store(state, holding).await?;
        state.gates.extend(instances.iter().map(|instance| (instance.component.clone(), Gate::Held)));
        for spec in state.holding.assignment.spec.iter().flat_map(|spec| spec.start_order()) {
            if is_behind_a_hold(spec, &state.gates) {
                state.gates.insert(spec.name.clone(), Gate::Held);
            }
        }
        share(&self.host, state);
        self.drain(&state.holding, progress).await;
        sort_for_stopping(&state.holding, &mut instances);
        for instance in &instances {
            state.monitors.remove(&instance.component);
            step(progress, "stop", &instance.component, self.stop_instance(state, instance)).await?;
            self.publish_interrupted(&instance.component);
        }
        Ok(())
    }

    /// Opens and closes each component's gate by its health. A hold lasts while it is on its way up.
    pub(super) fn set_gates(&self, state: &mut State) {
        let gate = |name| {
            let is_held = state.gates.get(name) == Some(&Gate::Held);
            let Some(monitor) = state.monitors.get(name) else {
                return (is_held && state.supervision.get(name)?.is_waiting()).then_some(Gate::Held);
            };
            match monitor.readiness() {
                Readiness::Starting if is_held => Some(Gate::Held),
                Readiness::Starting => monitor.check.is_declared().then_some(Gate::Closed),
                Readiness::Failing(_) => Some(Gate::Closed),
                Readiness::Presumed | Readiness::Ready => None,
            }
        };
        let mut gates = BTreeMap::new();
        for spec in state.holding.assignment.spec.iter().flat_map(|spec| spec.start_order()) {
            let inherited = is_behind_a_hold(spec, &gates).then_some(Gate::Held);
            gates.extend(gate(&spec.name).or(inherited).map(|gate| (spec.name.clone(), gate)));
        }
        if state.gates != gates {
            state.gates = gates;
            share(&self.host, state);
            self.host.reassigned.notify_one();
        }
    }
}
