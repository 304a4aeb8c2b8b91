//! Keeping requests away from a component that is being replaced, or is not fit for them.

use std::collections::BTreeMap;

use mcp_proto::names::ComponentName;

use super::Reconciler;
use crate::{routing::Gate, service::health::Readiness};

impl Reconciler {
    /// A hold lasts for as long as the component is on its way up.
    fn own_gate(&self, name: &ComponentName) -> Option<Gate> {
        let is_held = self.gates.get(name) == Some(&Gate::Held);
        if self.is_interrupted(name) {
            return Some(Gate::Held);
        }
        let component = self.components.get(name)?;
        let Some(watch) = &component.watch else {
            let is_coming = component.restarts.is_waiting() || component.restarts.is_due();
            return (is_held && is_coming && self.wanted.assignment.wants_running(name))
                .then_some(Gate::Held);
        };
        match watch.readiness {
            Readiness::Starting if is_held => Some(Gate::Held),
            Readiness::Starting => watch.check.is_declared().then_some(Gate::Closed),
            Readiness::Failing(_) => Some(Gate::Closed),
            Readiness::Presumed | Readiness::Ready => None,
        }
    }

    /// Requests to whatever depends on a held component are held with its own.
    pub(super) fn set_gates(&mut self) {
        let mut gates = BTreeMap::new();
        for spec in self.wanted.assignment.spec.iter().flat_map(|spec| spec.start_order()) {
            let inherited = spec.depends_on.iter().any(|name| gates.get(name) == Some(&Gate::Held));
            let gate = self.own_gate(&spec.name).or(inherited.then_some(Gate::Held));
            gates.extend(gate.map(|gate| (spec.name.clone(), gate)));
        }
        self.gates = gates;
    }
}
