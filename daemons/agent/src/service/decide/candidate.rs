//! What an instance must do before its deploy counts as done.

use std::time::Duration;

use mcp_proto::spec::ComponentSpec;
use tokio::time::Instant;

use super::{HealthWatch, restarts::restarts_after};
use crate::{
    runtime::{self, Exit},
    service::health::Readiness,
};

/// A command that is not restarted is watched for this long, since it may be meant to end, or to run on.
const COMMAND_PATIENCE: Duration = Duration::from_secs(10);

/// An instance that must prove itself.
pub struct Candidate {
    pub(super) spec: ComponentSpec,
    pub(super) proof: Proof,
    pub watch: HealthWatch,
    /// False if it was running already.
    pub(super) was_started: bool,
    pub(super) since: Instant,
    pub(super) told_at: Instant,
    pub(super) is_proven: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Proof {
    /// It passes its health check.
    Health,
    /// It has no check, and stays up for a moment.
    StaysUp,
    /// Others depend on it, and it ends with status 0.
    Job,
    /// It is not restarted, and ends with status 0 or runs on.
    Command,
}

impl Proof {
    /// The step that it ends.
    pub(super) fn step(self) -> &'static str {
        match self {
            Self::Health => "health",
            Self::StaysUp | Self::Command => "start",
            Self::Job => "job",
        }
    }
}

pub(super) enum Standing {
    Waiting,
    Proven,
    Failed(String),
}

impl Candidate {
    /// `phase` is `None` if its instance is gone.
    pub(super) fn standing(
        &self,
        phase: Option<runtime::Phase>,
        patience: Duration,
        now: Instant,
    ) -> Standing {
        use runtime::Phase::{Created, Exited, Paused, Running};
        let (age, may_end) = (
            now - self.since,
            !restarts_after(self.spec.restart, Exit::Status(0)) && self.spec.routes.is_empty(),
        );
        Standing::Failed(match (phase, self.proof, &self.watch.readiness) {
            (Some(Exited(Exit::Status(0))), ..) if may_end => return Standing::Proven,
            (Some(Exited(Exit::Status(0))), Proof::StaysUp, _) => {
                "ended as soon as it started; for a job that runs once, set restart = \"on-failure\"".into()
            }
            (Some(Exited(exit)), Proof::Job | Proof::Command, _) => exit.to_string(),
            (Some(Exited(exit)), Proof::StaysUp, _) => format!("{exit} as soon as it started"),
            (Some(Exited(exit)), Proof::Health, _) => format!("{exit} while starting"),
            (Some(Created) | None, ..) => "was removed as soon as it started".into(),
            (Some(Running { .. } | Paused), Proof::Job, _) if age > patience => {
                "is a job that did not end in time; raise [timeouts] deploy".into()
            }
            (Some(Running { .. } | Paused), Proof::Health | Proof::StaysUp, Readiness::Failing(why)) => {
                format!("is not healthy: {why}")
            }
            (Some(Running { .. } | Paused), Proof::Health | Proof::StaysUp, Readiness::Ready) => {
                return Standing::Proven;
            }
            (Some(Running { .. } | Paused), Proof::Command, _) if age >= COMMAND_PATIENCE => {
                return Standing::Proven;
            }
            (Some(Running { .. } | Paused), ..) => return Standing::Waiting,
        })
    }
}
