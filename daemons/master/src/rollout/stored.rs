//! A rollout as it is kept on disk.

use mcp_proto::{assignment, names::or_empty, store};

use super::{Leg, Move, Rollout};

impl TryFrom<store::Rollout> for Rollout {
    type Error = anyhow::Error;

    fn try_from(stored: store::Rollout) -> anyhow::Result<Self> {
        let leg = |leg: store::Leg| {
            anyhow::Ok(Leg {
                node: leg.node.parse()?,
                trial: leg.trial.map(TryInto::try_into).transpose()?,
                state: leg.state.parse()?,
                error: leg.error,
                undoes: leg.undoes,
                takes_over: leg.takes_over,
            })
        };
        let movement = |stored: store::Move| {
            anyhow::Ok(Move {
                source: stored.source.parse()?,
                force: stored.force,
                from_snapshot: stored.from_snapshot,
                stage: stored.stage.parse()?,
                stopped: assignment::names(&stored.stopped)?,
            })
        };
        Ok(Self {
            legs: stored.legs.into_iter().map(leg).collect::<Result<_, _>>()?,
            dropped: stored.dropped.iter().map(|node| node.parse()).collect::<Result<_, _>>()?,
            restores: Some(stored.restores).filter(|number| *number != 0),
            is_cancelled: stored.cancelled,
            movement: stored.r#move.map(movement).transpose()?,
            error: Some(stored.error).filter(|error| !error.is_empty()),
        })
    }
}

impl From<&Rollout> for store::Rollout {
    fn from(rollout: &Rollout) -> Self {
        let leg = |leg: &Leg| store::Leg {
            node: leg.node.to_string(),
            trial: leg.trial.as_ref().map(Into::into),
            state: leg.state.to_string(),
            error: leg.error.clone(),
            undoes: leg.undoes,
            takes_over: leg.takes_over,
        };
        let movement = |movement: &Move| store::Move {
            source: movement.source.to_string(),
            force: movement.force,
            from_snapshot: movement.from_snapshot,
            stage: movement.stage.to_string(),
            stopped: assignment::texts(&movement.stopped),
        };
        Self {
            legs: rollout.legs.iter().map(leg).collect(),
            dropped: rollout.dropped.iter().map(ToString::to_string).collect(),
            restores: rollout.restores.unwrap_or_default(),
            cancelled: rollout.is_cancelled,
            r#move: rollout.movement.as_ref().map(movement),
            error: or_empty(rollout.error.as_ref()),
        }
    }
}
