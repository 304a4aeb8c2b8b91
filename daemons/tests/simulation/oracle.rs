//! What the operator may expect, given only what they asked for and were told.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use mcp_agent::runtime::Instance;
use mcp_master::{model::records::Write, plan::upkeep};
use mcp_proto::{
    assignment::{Assignment, Precedence},
    names::NodeName,
    v1::{Effect, Operation, OperationKind, Outcome},
};

use super::world::{Shape, World};

type Promise = Result<(), String>;

macro_rules! promise {
    ($holds:expr, $($otherwise:tt)+) => {
        if !$holds {
            return Err(format!($($otherwise)+));
        }
    };
}

/// Of one copy. Its version is its image.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Absent,
    Stopped(String),
    Running(String),
}

impl State {
    pub fn of(assignment: &Assignment) -> Self {
        match assignment.spec.as_ref().and_then(|spec| spec.components[0].image.as_ref()) {
            None => Self::Absent,
            Some(image) if assignment.stopped.is_empty() => Self::Running(image.to_string()),
            Some(image) => Self::Stopped(image.to_string()),
        }
    }

    fn after(&self, kind: OperationKind, image: &str) -> Self {
        match (kind, self) {
            (OperationKind::Deploy | OperationKind::Rollback, _) => Self::Running(image.into()),
            (OperationKind::Undeploy, _) => Self::Absent,
            (OperationKind::Stop, Self::Running(image)) => Self::Stopped(image.clone()),
            (OperationKind::Start | OperationKind::Restart, Self::Stopped(image)) => {
                Self::Running(image.clone())
            }
            _ => self.clone(),
        }
    }
}

/// It never passes its health check.
pub fn is_broken(image: &str) -> bool {
    image.ends_with("-broken")
}

/// A restored master uses an operation's id again.
pub fn serial(operation: &Operation) -> u64 {
    operation.started_at.parse::<Timestamp>().unwrap().as_millisecond().unsigned_abs() * 1000 + operation.id
}

#[derive(Default)]
pub struct Oracle {
    /// What a copy may be. `None`: an outcome was lost or is unknown, so anything that was ever asked for.
    states: Option<BTreeSet<State>>,
    /// Where the copies are, if that is certain.
    places: Option<BTreeSet<NodeName>>,
    /// The image that each operation brings.
    pub images: BTreeMap<u64, String>,
    /// A direct change has crossed the operation under way, so either may prevail.
    is_crossed: bool,
    /// The master has lost an operation that was under way.
    has_forgotten: bool,
    /// As a generation. An order from before this may still be on its way.
    restored_at: u64,
    /// Every write that a user was told is safe, since the last restore.
    data: Vec<u64>,
    /// The copies that users have been sent to, each by its node and when it came there.
    published: BTreeSet<(NodeName, u64)>,
    effects: BTreeMap<u64, Effect>,
    restores_done: BTreeSet<u64>,
    /// The source of the last move, if it could not be asked to give the service up.
    unreleased: Option<NodeName>,
    /// The operator has changed by hand a copy that was being replaced, when the master could not stop that.
    /// Both copies are then left running, and shown.
    is_forked: bool,
}

/// Whether each node has its placement, or will take it.
fn is_in_step(world: &World, wanted: &[Precedence]) -> bool {
    let fleet = world.master.fleet.borrow();
    world.nodes.iter().all(|node| {
        let has = &node.machine.borrow().record.assignment;
        let placement = fleet.placement(&world.service, &node.name);
        placement.map_or(has.spec.is_none(), |it| wanted.contains(&it.precedence(has.generation)))
    })
}

fn is_quiet(world: &World) -> bool {
    world.master.fleet.borrow().running_operations().next().is_none()
        && world.master.unsaved.borrow().is_empty()
        && is_in_step(world, &[Precedence::Same])
}

fn placements(world: &World) -> BTreeSet<NodeName> {
    let fleet = world.master.fleet.borrow();
    fleet
        .services
        .get(&world.service)
        .iter()
        .flat_map(|it| it.deployed())
        .map(|(node, _)| node.clone())
        .collect()
}

pub fn check_one_writer(world: &World, instances: &[Instance]) -> Promise {
    let alive = instances.iter().filter(|it| it.phase.is_alive()).count();
    promise!(world.shape != Shape::Database || alive <= 1, "two instances have one data folder open");
    Ok(())
}

impl Oracle {
    pub fn committed(&mut self, world: &World, write: &Write) -> Promise {
        match write {
            Write::Service(record) => {
                self.published.extend(record.deployed().map(|(node, it)| (node.clone(), it.placed_at)));
                let placed =
                    record.placements.iter().map(|(node, it)| (node.as_str(), State::of(it), it.generation));
                world.log(format!("the master stores {:?}", Vec::from_iter(placed)));
                Ok(())
            }
            Write::Operation(record) if !record.operation.is_running() => {
                self.ended(world, &record.operation)
            }
            _ => Ok(()),
        }
    }

    fn ended(&mut self, world: &World, operation: &Operation) -> Promise {
        let (kind, effect, serial) = (operation.kind(), operation.effect(), serial(operation));
        let is_ok = operation.outcome() == Outcome::Ok;
        world.log(format!(
            "{kind} {} on {} ends {effect}: {:?}",
            operation.id, operation.node, operation.error
        ));
        promise!(!is_ok || effect == Effect::Applied, "a {kind} succeeded, and its effect is {effect}");
        self.effects.insert(serial, effect);
        match (kind, effect) {
            (OperationKind::Restore, Effect::Applied | Effect::Unchanged) => {
                let is_true = self.restores_done.contains(&serial) == (effect == Effect::Applied);
                promise!(is_true, "a restore ended {effect}, which is not so");
                return Ok(());
            }
            (OperationKind::Restore | OperationKind::Snapshot | OperationKind::Drain, _) => return Ok(()),
            _ => {}
        }
        let is_crossed = std::mem::take(&mut self.is_crossed);
        self.unreleased = None;
        if effect == Effect::Unchanged {
            return Ok(());
        }
        let is_unheard = !is_in_step(world, &[Precedence::Same, Precedence::Newer]);
        if kind == OperationKind::Migrate && world.shape != Shape::Database && is_unheard {
            // With no data to carry, a move needs no answer from its source.
            (self.states, self.is_forked) = (None, true);
        }
        let is_partial = matches!(kind, OperationKind::Start | OperationKind::Restart);
        let is_promised = effect == Effect::Applied && !is_partial && !is_unheard;
        let has_hidden_copy = world.nodes.iter().any(|node| {
            node.machine.borrow().record.assignment.spec.is_some()
                && !world.master.fleet.borrow().nodes[&node.name].runs(&world.service)
        });
        if self.has_forgotten && has_hidden_copy {
            self.master_forgot();
            return Ok(());
        }
        let is_certain = !is_crossed && (is_ok || is_promised);
        let image = self.images.get(&serial).map_or("", String::as_str);
        let overrides =
            matches!(kind, OperationKind::Deploy | OperationKind::Rollback | OperationKind::Undeploy);
        let before = self.states.take().or((is_certain && overrides).then(|| [State::Absent].into()));
        self.states = before.map(|before| {
            let after = before.iter().map(|state| state.after(kind, image));
            after.chain(before.iter().filter(|_| !is_certain).cloned()).collect()
        });
        self.places = is_certain.then(|| placements(world));
        Ok(())
    }

    /// A node is about to store an assignment of the master's.
    pub fn ordered(&mut self, generation: u64) {
        if self.has_forgotten && generation <= self.restored_at {
            self.master_forgot();
        }
    }

    /// The node is about to store this, by `--direct`.
    pub fn changed_directly(&mut self, world: &World, node: &NodeName, state: State) {
        if is_quiet(world) && placements(world) == [node.clone()].into() {
            self.states = Some(BTreeSet::new());
        }
        if state == State::Absent || !is_quiet(world) || !placements(world).contains(node) {
            self.places = None;
        }
        self.states.iter_mut().for_each(|states| _ = states.insert(state.clone()));
        self.is_crossed |= world.master.fleet.borrow().running_operation(&world.service).is_some();
        self.is_forked |= match world.shape {
            Shape::Database => !placements(world).contains(node) || self.unreleased.as_ref() == Some(node),
            Shape::Web { .. } => !is_quiet(world) || !placements(world).contains(node),
        };
    }

    pub fn release_unconfirmed(&mut self, world: &World, source: &NodeName, release: &Assignment) {
        let has = world.node(source).machine.borrow().record.assignment.generation;
        self.is_forked |= release.precedence(has) == Precedence::Outdated;
        self.unreleased = Some(source.clone());
    }

    /// A backup is about to be restored. It loses only what no node knows yet.
    pub fn master_restored(&mut self, world: &World) {
        self.restored_at = world.now().as_microsecond().unsigned_abs();
        if !is_quiet(world) {
            self.master_forgot();
        }
    }

    /// An operation that the master has lost may have made a copy that it can't place among the others.
    fn note_forgotten_fork(&mut self, world: &World) {
        let fleet = world.master.fleet.borrow();
        let is_left_alone = |node: &NodeName| upkeep::owed(&fleet, &world.service, node).is_none();
        self.is_forked |= self.has_forgotten && fleet.unrecorded_copies(&world.service).any(is_left_alone);
    }

    pub fn master_forgot(&mut self) {
        self.has_forgotten = true;
        (self.states, self.places, self.is_crossed) = (None, None, true);
    }

    pub fn restored_data(&mut self, operation: u64, writes: &[u64]) -> Promise {
        self.restores_done.insert(operation);
        self.data = writes.to_vec();
        promise!(
            self.effects.get(&operation) != Some(&Effect::Unchanged),
            "a restore that had failed replaced the data"
        );
        Ok(())
    }

    /// A user writes to the service, if one copy runs and has been published.
    pub fn write(&mut self, world: &World) -> Promise {
        self.note_forgotten_fork(world);
        let running = Vec::from_iter(world.nodes.iter().filter(|node| !node.running().is_empty()));
        let ([node], Shape::Database, false) = (&running[..], world.shape, self.is_forked) else {
            return Ok(());
        };
        let machine = &mut *node.machine.borrow_mut();
        let has = &machine.record.assignment;
        if matches!(State::of(has), State::Running(_))
            && self.published.contains(&(node.name.clone(), has.placed_at))
        {
            let (found, wanted) = (&mut machine.folder.writes, &mut self.data);
            promise!(
                found == wanted,
                "{} serves the data {found:?}, and the newest is {wanted:?}",
                node.name
            );
            wanted.push(world.next_id());
            found.clone_from(wanted);
            world.log(format!("{} has the data {found:?}", node.name));
        }
        Ok(())
    }

    /// Once every fault has ended, and time has passed.
    pub fn check_healed(&mut self, world: &World) -> Promise {
        self.note_forgotten_fork(world);
        let (fleet, mut places) = (world.master.fleet.borrow(), BTreeSet::new());
        promise!(fleet.running_operations().next().is_none(), "an operation hangs");
        for node in &world.nodes {
            let (name, state) = (&node.name, State::of(&node.machine.borrow().record.assignment));
            promise!(node.agent().callers.is_empty(), "a request hangs on {name}");
            promise!(upkeep::due(&fleet, name).is_empty(), "{name} is still owed something");
            let running = Vec::from_iter(node.running().into_iter().map(|it| State::Running(it.image_id)));
            let wanted = Vec::from_iter(matches!(state, State::Running(_)).then(|| state.clone()));
            promise!(running == wanted, "{name} has stored {state:?}, and has {running:?}");
            let is_shown_as_extra = fleet.unrecorded_copies(&world.service).any(|other| other == name);
            if state != State::Absent && !(self.is_forked && is_shown_as_extra) {
                let is_expected = self.states.as_ref().is_none_or(|states| states.contains(&state));
                promise!(is_expected, "{name} has {state:?}, and the operator expects {:?}", self.states);
                places.insert(name.clone());
            }
        }
        let may_be_absent = self.states.as_ref().is_none_or(|states| states.contains(&State::Absent));
        promise!(
            may_be_absent || self.is_forked || !places.is_empty(),
            "it is nowhere, and the operator expects {:?}",
            self.states
        );
        promise!(
            self.is_forked || self.places.as_ref().is_none_or(|it| *it == places),
            "it is on {places:?}, not {:?}",
            self.places
        );
        promise!(
            places == placements(world),
            "it is on {places:?}, and the master says {:?}",
            placements(world)
        );
        promise!(world.shape != Shape::Database || places.len() <= 1, "its data is in use on {places:?}");
        self.write(world)
    }
}
