//! A rollout as it is kept on disk.

use mcp_proto::{assignment, names::or_empty, store};

use super::{Move, NodeTask, Rollout};

impl TryFrom<store::Rollout> for Rollout {
    type Error = anyhow::Error;

    fn try_from(stored: store::Rollout) -> anyhow::Result<Self> {
        let task = |task: store::Leg| {
            anyhow::Ok(NodeTask {
                node: task.node.parse()?,
                trial: task.trial.map(TryInto::try_into).transpose()?,
                state: task.state.parse()?,
                error: task.error,
                undoes: task.undoes,
                takes_over: task.takes_over,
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
            tasks: stored.legs.into_iter().map(task).collect::<Result<_, _>>()?,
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
        let task = |task: &NodeTask| store::Leg {
            node: task.node.to_string(),
            trial: task.trial.as_ref().map(Into::into),
            state: task.state.to_string(),
            error: task.error.clone(),
            undoes: task.undoes,
            takes_over: task.takes_over,
        };
        let movement = |movement: &Move| store::Move {
            source: movement.source.to_string(),
            force: movement.force,
            from_snapshot: movement.from_snapshot,
            stage: movement.stage.to_string(),
            stopped: assignment::texts(&movement.stopped),
        };
        Self {
            legs: rollout.tasks.iter().map(task).collect(),
            dropped: rollout.dropped.iter().map(ToString::to_string).collect(),
            restores: rollout.restores.unwrap_or_default(),
            cancelled: rollout.is_cancelled,
            r#move: rollout.movement.as_ref().map(movement),
            error: or_empty(rollout.error.as_ref()),
        }
    }
}
