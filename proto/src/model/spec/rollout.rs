//! How many copies a service has, in which order its components start, and which can run beside their replacements.

use std::fmt;

use super::{ComponentSpec, ServiceSpec};
use crate::{names::ComponentName, v1};
use serde::{Serialize, Serializer};

crate::keywords! {
    pub enum Strategy as "strategy" {
        /// The new starts beside the old, and takes over once it is healthy.
        Rolling = "rolling",
        /// The old stops first, and requests are held meanwhile.
        Recreate = "recreate",
    }
}

crate::keywords! {
    pub enum OnFailure as "failure policy" { Rollback = "rollback", Hold = "hold" }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Replicas {
    Count(u32),
    /// One on every node that qualifies.
    All,
}

impl Replicas {
    pub const ONE: Self = Self::Count(1);
}

impl fmt::Display for Replicas {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(count) => count.fmt(f),
            Self::All => f.write_str("all"),
        }
    }
}

impl Serialize for Replicas {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Count(count) => count.serialize(to),
            Self::All => to.collect_str(self),
        }
    }
}

impl ComponentSpec {
    /// Less all that can change under a running instance. Routes count only by their [`Self::backends`].
    pub fn shape(&self) -> v1::ComponentSpec {
        let mut shape = v1::ComponentSpec::from(self);
        shape.routes.clear();
        shape.restart.clear();
        shape.stop_timeout.clear();
        shape.depends_on.clear();
        (shape.health, shape.no_image_health) = (None, false);
        // Only whether it has a schedule counts.
        shape.schedule = if self.schedule.is_some() { "any" } else { "" }.into();
        shape.timezone.clear();
        shape.timeout.clear();
        shape.files.values_mut().for_each(|mounted| mounted.source.clear());
        shape
    }

    /// On the host's network, only a port that the agent picks is known not to be fixed.
    pub fn has_fixed_ports(&self) -> bool {
        let backends = self.backends();
        let are_picked = !backends.is_empty() && backends.values().all(|it| it.container_port.is_none());
        !self.ports.is_empty() || (self.on_host_network() && !are_picked)
    }
}

impl ServiceSpec {
    /// Why the old must stop before the new starts, if it must.
    pub fn reason_to_recreate(&self) -> Option<&'static str> {
        match self.strategy {
            Some(Strategy::Rolling) => None,
            Some(Strategy::Recreate) => Some("its strategy is recreate"),
            None if self.has_volumes() => Some("it has volumes"),
            None if self.components.iter().any(|it| !it.ports.is_empty()) => Some("it has fixed ports"),
            None if self.on_failure == OnFailure::Hold => Some("it holds on failure"),
            None if self.components.iter().all(ComponentSpec::has_fixed_ports) => {
                Some("it may have fixed ports")
            }
            None => None,
        }
    }

    pub fn effective_strategy(&self) -> Strategy {
        self.reason_to_recreate().map_or(Strategy::Rolling, |_| Strategy::Recreate)
    }

    /// Whether `new` is started while `old` still runs.
    pub fn overlaps(&self, old: &ComponentSpec, new: &ComponentSpec) -> bool {
        // One that others depend on keeps its address, and they never meet a replacement that is not healthy.
        let is_needed =
            self.strategy.is_none() && self.components.iter().any(|it| it.depends_on.contains(&new.name));
        self.effective_strategy() == Strategy::Rolling
            && !is_needed
            && !(old.has_fixed_ports() && new.has_fixed_ports())
    }

    /// Each after those that it depends on, and otherwise as written. Those in a cycle, or that depend on
    /// one, are left out.
    pub fn start_order(&self) -> Vec<&ComponentSpec> {
        let mut order: Vec<&ComponentSpec> = Vec::new();
        loop {
            let has = |name: &ComponentName| order.iter().any(|earlier| earlier.name == *name);
            match self.components.iter().find(|it| !has(&it.name) && it.depends_on.iter().all(has)) {
                Some(next) => order.push(next),
                None => return order,
            }
        }
    }
}
