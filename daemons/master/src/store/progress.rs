//! An operation's work as it is kept on disk.

use anyhow::Result;
use mcp_proto::{
    assignment,
    names::{NodeName, or_empty},
    store::{self, progress},
};

use crate::model::{
    operation::{Drain, OperationRecord, Purge, Restore, Work},
    rollout::{Move, NodeTask, Rollout},
};

fn nodes(texts: &[String]) -> Result<Vec<NodeName>> {
    Ok(texts.iter().map(|node| node.parse()).collect::<Result<_, _>>()?)
}

fn texts(nodes: &[NodeName]) -> Vec<String> {
    nodes.iter().map(ToString::to_string).collect()
}

pub fn work_from(stored: Option<progress::Work>) -> Result<Work> {
    Ok(match stored {
        None => Work::Ended,
        Some(progress::Work::Rollout(rollout)) => Work::Rollout(Box::new(rollout_from(rollout)?)),
        Some(progress::Work::Snapshot(snapshot)) => Work::Snapshot(snapshot.node.parse()?),
        Some(progress::Work::Drill(drill)) => Work::Drill(drill.node.parse()?),
        Some(progress::Work::Restore(restore)) => Work::Restore(Restore {
            path: restore.path,
            snapshot: restore.snapshot,
            stage: restore.stage.parse()?,
            unstaged: nodes(&restore.unstaged)?,
            staged: restore
                .staged
                .into_iter()
                .map(|(node, id)| Ok((node.parse()?, id)))
                .collect::<Result<_>>()?,
            swapped: nodes(&restore.swapped)?,
        }),
        Some(progress::Work::Purge(purge)) => Work::Purge(Purge {
            deletes_data: purge.data,
            unerased: nodes(&purge.unerased)?,
            is_forgotten: purge.forgotten,
        }),
        Some(progress::Work::Drain(drain)) => Work::Drain(Drain {
            node: drain.node.parse()?,
            to: NodeName::optional(&drain.to)?,
            force: drain.force,
        }),
    })
}

pub fn of(record: &OperationRecord) -> store::Progress {
    let work = match &record.work {
        Work::Ended => None,
        Work::Rollout(rollout) => Some(progress::Work::Rollout(of_rollout(rollout))),
        Work::Snapshot(node) => Some(progress::Work::Snapshot(store::Snapshot { node: node.to_string() })),
        Work::Drill(node) => Some(progress::Work::Drill(store::Snapshot { node: node.to_string() })),
        Work::Restore(Restore { snapshot, path, stage, unstaged, staged, swapped }) => {
            Some(progress::Work::Restore(store::Restore {
                snapshot: snapshot.clone(),
                path: path.clone(),
                stage: stage.to_string(),
                unstaged: texts(unstaged),
                staged: staged.iter().map(|(node, id)| (node.to_string(), *id)).collect(),
                swapped: texts(swapped),
            }))
        }
        Work::Purge(Purge { deletes_data, unerased, is_forgotten }) => {
            Some(progress::Work::Purge(store::Purge {
                unerased: texts(unerased),
                data: *deletes_data,
                forgotten: *is_forgotten,
            }))
        }
        Work::Drain(Drain { node, to, force }) => Some(progress::Work::Drain(store::Drain {
            node: node.to_string(),
            to: or_empty(to.as_ref()),
            force: *force,
        })),
    };
    store::Progress { abort: or_empty(record.abort.as_ref()), work }
}

fn rollout_from(stored: store::Rollout) -> Result<Rollout> {
    let task = |task: store::Leg| {
        Ok(NodeTask {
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
            stopped: assignment::names(&stored.stopped)?,
            was_interrupted: false,
            release: stored.release.unwrap_or_default().try_into()?,
        })
    };
    Ok(Rollout {
        stage: stored.stage.parse()?,
        tasks: stored.legs.into_iter().map(task).collect::<Result<_>>()?,
        dropped: nodes(&stored.dropped)?,
        restores: Some(stored.restores).filter(|number| *number != 0),
        origin: stored.origin,
        movement: stored.r#move.map(movement).transpose()?,
        error: Some(stored.error).filter(|error| !error.is_empty()),
    })
}

fn of_rollout(
    Rollout { stage, tasks, dropped, restores, origin, movement, error }: &Rollout,
) -> store::Rollout {
    let task = |NodeTask { node, trial, state, error, undoes, takes_over }: &NodeTask| store::Leg {
        node: node.to_string(),
        trial: trial.as_ref().map(Into::into),
        state: state.to_string(),
        error: error.clone(),
        undoes: *undoes,
        takes_over: *takes_over,
    };
    let of_move = |Move { source, force, from_snapshot, stopped, release, .. }: &Move| store::Move {
        source: source.to_string(),
        force: *force,
        from_snapshot: *from_snapshot,
        stopped: assignment::texts(stopped),
        release: Some(release.into()),
        ..store::Move::default()
    };
    store::Rollout {
        stage: stage.to_string(),
        legs: tasks.iter().map(task).collect(),
        dropped: texts(dropped),
        restores: restores.unwrap_or_default(),
        origin: origin.clone(),
        r#move: movement.as_ref().map(of_move),
        error: or_empty(error.as_ref()),
        ..store::Rollout::default()
    }
}
