//! The calls of a rollout: an order to one node, and what follows the conclusion.

use std::{convert::Infallible, sync::atomic::Ordering::Relaxed, time::Duration};

use mcp_proto::{
    assignment::{Order, Trial, TrialMode},
    names::NodeName,
    v1::{Outcome, Step},
};
use tokio::time::sleep;

use super::{
    Running, publish,
    upkeep::{self, Occasion},
};
use crate::{
    agents::{apply, images, pool},
    model::rollout::TaskState,
    plan::{
        machine::{Ending, Purpose},
        schedules,
    },
};

/// An agent that restarts forgets a cancel.
const CANCEL_AGAIN: Duration = Duration::from_secs(1);

impl Running<'_> {
    pub(super) async fn apply(&self, node: &NodeName, order: &Order, purpose: Purpose) -> Ending {
        let Self { master, service, .. } = *self;
        let is_spread = self.record.rollout().is_some_and(|it| it.tasks.len() > 1);
        let progress = |step: Step| {
            // The failure of a step that is no component's share fails the operation, so it stays the operation's own.
            self.report(match (is_spread, step.is_overall() && step.outcome() == Outcome::Failed) {
                (false, _) => step,
                (true, true) => Step { detail: format!("{node}: {}", step.detail), ..step },
                (true, false) => Step { node: node.to_string(), ..step },
            });
        };
        let supply = async {
            // A failure is left to the node, which tries too, and says what is wrong.
            if let Order::Trial(trial @ Trial { mode: TrialMode::Exact, .. }) = order {
                let _ = images::supply(master, node, trial, &progress).await;
            }
            Ok(())
        };
        match purpose {
            Purpose::ReleaseSource => {
                // A source that is only restarting gets its say.
                match apply::give(master, node, order, None, &|_| {}).await {
                    Ending { state: TaskState::Unconfirmed, .. } if pool::comes_back(master, node).await => {
                        apply::give(master, node, order, None, &|_| {}).await
                    }
                    ending => ending,
                }
            }
            Purpose::StopSource => {
                self.hold_requests().await;
                self.report(Step::new("stop", None, Outcome::Running, ""));
                let ending = apply::give(master, node, order, None, &|_| {}).await;
                self.report(match ending.state {
                    TaskState::Done => Step::new("stop", None, Outcome::Ok, format!("on {node}")),
                    _ => Step::new("stop", None, Outcome::Failed, ""),
                });
                ending
            }
            Purpose::Undo => {
                let _ = supply.await;
                apply::give(master, node, order, None, &progress).await
            }
            Purpose::Forward => {
                if let Err(why) = self.withdraw(order).await {
                    let why = format!("a route that becomes private can't be taken off its edge: {why}");
                    return Ending::new(TaskState::Failed, why);
                }
                let id = self.record.operation.id;
                if self.unless_aborted(supply).await.is_err() {
                    apply::cancel(master, service, node, id).await;
                }
                tokio::select! {
                    ending = apply::give(master, node, order, Some(id), &progress) => ending,
                    never = self.relay_abort(node) => match never {},
                }
            }
        }
    }

    async fn withdraw(&self, order: &Order) -> Result<(), String> {
        let Some(spec) = &order.assignment().spec else { return Ok(()) };
        let edges = publish::withdraw(self.master, spec).await.map_err(|refusal| refusal.message)?;
        self.headway.has_withdrawn.fetch_or(!edges.is_empty(), Relaxed);
        publish::confirm(self.master, self.service, &edges).await
    }

    async fn relay_abort(&self, node: &NodeName) -> Infallible {
        self.aborted().await;
        loop {
            apply::cancel(self.master, self.service, node, self.record.operation.id).await;
            sleep(CANCEL_AGAIN).await;
        }
    }

    /// A node that does not answer is caught up when it does.
    pub(super) async fn finish(&self, publishes: bool, nodes: &[NodeName]) {
        let Self { master, service, .. } = *self;
        if publishes || self.headway.has_withdrawn.load(Relaxed) {
            publish::run_steps(master, service).await;
        }
        if publishes {
            self.let_requests_go().await;
        }
        for node in nodes {
            let stays = master.read(|fleet| fleet.is_deployed_on(service, node));
            let (name, done) = match stays {
                true => ("restore", format!("{node} is to run it again")),
                false => ("clear", format!("it is gone from {node}")),
            };
            let step = match upkeep::settle(master, service, node, Occasion::OwnOperation).await {
                Ok(false) => continue,
                Ok(true) => Step::new(name, None, Outcome::Ok, done),
                Err(error) => {
                    Step::new(name, None, Outcome::Warning, format!("{error:#}; it is told when it answers"))
                }
            };
            if self
                .record
                .rollout()
                .is_some_and(|it| it.dropped.contains(node) && !(stays && it.movement.is_none()))
            {
                self.report(step);
            }
        }
        let is_unscheduled = master.read(|fleet| schedules::is_unheld(fleet, service));
        if is_unscheduled && publishes {
            let why = "no node starts its runs yet; one does once every copy's node answers and no run is under way";
            self.report(Step::new("schedule", None, Outcome::Warning, why));
        }
        if !publishes {
            self.let_requests_go().await;
        }
        self.discard_precopy().await;
    }
}
