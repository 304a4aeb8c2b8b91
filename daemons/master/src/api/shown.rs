//! What a caller is shown of an operation, a plan or a diagnosis.

use mcp_chassis::{
    scope::{HiddenNames, Scope},
    token::{Caller, Role},
};
use mcp_proto::v1::{Diagnosis, Operation, Plan};

use crate::{plan::confinement, state::Master};

pub fn hidden_from(master: &Master, scope: &Scope) -> HiddenNames {
    if scope.is_whole() {
        HiddenNames::default()
    } else {
        master.read(|fleet| confinement::hidden_from(fleet, scope))
    }
}

/// A hook's last lines may hold a definition's values, which a viewer may not read.
pub fn limit_operation(operation: &mut Operation, caller: &Caller, hidden: &HiddenNames) {
    if caller.role == Role::Viewer {
        operation.last_lines.clear();
    }
    let details = operation.steps.iter_mut().map(|step| &mut step.detail);
    details.chain([&mut operation.error]).for_each(|text| hidden.hide_in(text));
}

pub fn operation(master: &Master, caller: &Caller, mut operation: Operation) -> Operation {
    limit_operation(&mut operation, caller, &hidden_from(master, &caller.scope));
    operation
}

pub fn plan(master: &Master, scope: &Scope, mut plan: Plan) -> Plan {
    let hidden = hidden_from(master, scope);
    plan.nodes
        .iter_mut()
        .map(|node| &mut node.reason)
        .chain(&mut plan.warnings)
        .chain(plan.route_changes.iter_mut().flat_map(|it| it.before.iter_mut().chain(&mut it.after)))
        .for_each(|text| hidden.hide_in(text));
    plan
}

pub fn diagnosis(master: &Master, scope: &Scope, mut diagnosis: Diagnosis) -> Diagnosis {
    let hidden = hidden_from(master, scope);
    let hops = diagnosis.paths.iter_mut().flat_map(|path| &mut path.hops);
    hops.flat_map(|hop| [&mut hop.detail, &mut hop.advice]).for_each(|text| hidden.hide_in(text));
    diagnosis
}
