//! Assignments and orders as they are stored and sent.

use std::sync::Arc;

use super::{Assignment, Order, Trial};
use crate::{
    BadValue, Refusal,
    internal::apply_request,
    names::{ComponentName, NodeName, or_empty},
    spec::ServiceSpec,
    store,
};

pub fn names<Set: FromIterator<ComponentName>>(texts: &[String]) -> Result<Set, BadValue> {
    texts.iter().map(|text| text.parse()).collect()
}

pub fn texts<'a>(names: impl IntoIterator<Item = &'a ComponentName>) -> Vec<String> {
    names.into_iter().map(ToString::to_string).collect()
}

impl TryFrom<store::Assignment> for Assignment {
    type Error = Refusal;

    fn try_from(wire: store::Assignment) -> Result<Self, Refusal> {
        Ok(Self {
            service: wire.service.parse()?,
            generation: wire.generation,
            revision: wire.revision,
            spec: wire.spec.map(ServiceSpec::try_from).transpose()?.map(Arc::new),
            stopped: names(&wire.stopped)?,
            images: super::pins(wire.images),
            sets_aside: wire.sets_aside,
            secrets_version: wire.secrets_version,
            replaces: wire.replaces.into_iter().collect(),
            replica: wire.replica,
            placed_at: wire.placed_at,
            moved_to: NodeName::optional(&wire.moved_to)?,
            direct: wire.direct,
            is_taken_over: wire.taken_over,
            private_ports: names(&wire.private_ports)?,
        })
    }
}

impl From<&Assignment> for store::Assignment {
    fn from(assignment: &Assignment) -> Self {
        Self {
            service: assignment.service.to_string(),
            generation: assignment.generation,
            revision: assignment.revision,
            spec: assignment.spec.as_deref().map(Into::into),
            stopped: texts(&assignment.stopped),
            images: (*assignment.images).clone().into_iter().collect(),
            sets_aside: assignment.sets_aside,
            secrets_version: assignment.secrets_version,
            replaces: assignment.replaces.iter().copied().collect(),
            replica: assignment.replica,
            placed_at: assignment.placed_at,
            moved_to: or_empty(assignment.moved_to.as_ref()),
            direct: assignment.direct.clone(),
            taken_over: assignment.is_taken_over,
            private_ports: texts(&assignment.private_ports),
            spec_digest: String::new(),
        }
    }
}

impl TryFrom<store::Trial> for Trial {
    type Error = Refusal;

    fn try_from(wire: store::Trial) -> Result<Self, Refusal> {
        Ok(Self {
            assignment: wire.assignment.unwrap_or_default().try_into()?,
            targets: names(&wire.targets)?,
            mode: wire.mode.parse()?,
            containers: wire.containers,
            finished: wire.finished,
        })
    }
}

impl From<&Trial> for store::Trial {
    fn from(trial: &Trial) -> Self {
        Self {
            assignment: Some((&trial.assignment).into()),
            targets: texts(&trial.targets),
            mode: trial.mode.to_string(),
            containers: trial.containers.clone(),
            finished: trial.finished.clone(),
        }
    }
}

impl TryFrom<apply_request::Order> for Order {
    type Error = Refusal;

    fn try_from(wire: apply_request::Order) -> Result<Self, Refusal> {
        match wire {
            apply_request::Order::Settled(assignment) => assignment.try_into().map(Self::Settled),
            apply_request::Order::Trial(trial) => trial.try_into().map(Self::Trial),
        }
    }
}

impl From<&Order> for apply_request::Order {
    fn from(order: &Order) -> Self {
        match order {
            Order::Settled(assignment) => Self::Settled(assignment.into()),
            Order::Trial(trial) => Self::Trial(trial.into()),
        }
    }
}
