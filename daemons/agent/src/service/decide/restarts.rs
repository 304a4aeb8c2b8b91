//! When to start a component again, and what to say of it meanwhile. No I/O, and no clock of its own.

use std::time::Duration;

use mcp_proto::{spec::RestartPolicy, v1::ComponentState};
use tokio::time::Instant;

use crate::runtime::{Exit, Phase};
use crate::service::health::Readiness;

/// Long enough for a `podman rm -f` to finish, and for an operator to see that something died.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A component that stays up this long is forgiven its failures.
const STABLE_AFTER: Duration = Duration::from_secs(30);
const CRASH_LOOP_FAILURES: u32 = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Leave,
    Start,
    Stop,
    /// It ended with this status, and its policy leaves it so.
    Finish(i32),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    /// Not seen running since the agent started.
    #[default]
    Unseen,
    /// To be started, whatever ended it before.
    Due,
    Up {
        since: Instant,
    },
    Pausing {
        until: Instant,
    },
}

#[derive(Debug, Clone, Default)]
pub struct Restarts {
    stage: Stage,
    /// In a row.
    failures: u32,
    cause: String,
    /// What must come up before it starts.
    obstacle: Option<String>,
    /// Why it failed its health check, until it passes one.
    unhealthy: Option<String>,
}

pub fn restarts_after(policy: RestartPolicy, exit: Exit) -> bool {
    match policy {
        RestartPolicy::Always | RestartPolicy::UnlessStopped => true,
        RestartPolicy::OnFailure => exit != Exit::Status(0),
        RestartPolicy::No => false,
    }
}

impl Restarts {
    pub fn due() -> Self {
        Self { stage: Stage::Due, ..Self::default() }
    }

    /// `phase` is `None` if the component has no instance.
    pub fn judge(
        &mut self,
        wanted: bool,
        policy: RestartPolicy,
        phase: Option<Phase>,
        now: Instant,
    ) -> Verdict {
        let alive = phase.is_some_and(Phase::is_alive);
        self.obstacle = None;
        if !wanted {
            *self = Self::due();
            return if alive { Verdict::Stop } else { Verdict::Leave };
        }
        if matches!(self.stage, Stage::Up { since } if now >= since + STABLE_AFTER) {
            self.failures = 0;
        }
        let exit = match phase {
            Some(Phase::Exited(exit)) => exit,
            _ => Exit::Unseen,
        };
        let has_ended = matches!(phase, Some(Phase::Exited(_))) || matches!(self.stage, Stage::Up { .. });
        match self.stage {
            Stage::Up { .. } if alive => Verdict::Leave,
            _ if alive => {
                self.started(now);
                Verdict::Leave
            }
            Stage::Pausing { until } if now < until => Verdict::Leave,
            Stage::Due | Stage::Pausing { .. } => Verdict::Start,
            _ if has_ended && !restarts_after(policy, exit) => {
                *self = Self::default();
                Verdict::Finish(exit.status())
            }
            Stage::Unseen => Verdict::Start,
            Stage::Up { .. } => {
                self.failed(phase.map_or("removed from outside".into(), |_| exit.to_string()), now);
                Verdict::Leave
            }
        }
    }

    /// It waits for its turn, and then starts without a further pause.
    pub fn wait_for(&mut self, obstacle: String) {
        self.obstacle = Some(obstacle);
        self.stage = if self.stage == Stage::Due { Stage::Due } else { Stage::Unseen };
    }

    /// It was stopped only for a moment, by an agent that did not live to start it.
    pub fn resume(&mut self) {
        if self.stage == Stage::Unseen {
            self.stage = Stage::Due;
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.obstacle.is_some()
    }

    pub fn is_due(&self) -> bool {
        self.stage == Stage::Due
    }

    /// Empty once it has stayed up.
    pub fn last_failure(&self) -> &str {
        if self.is_recovering() { &self.cause } else { "" }
    }

    /// Takes in what its health check says. Time that it is not healthy in does not count as staying up.
    pub fn examine(&mut self, readiness: Option<&Readiness>, now: Instant) {
        match readiness {
            Some(Readiness::Ready) => self.unhealthy = None,
            Some(Readiness::Failing(why)) => self.unhealthy = Some(why.clone()),
            Some(Readiness::Starting) if matches!(self.stage, Stage::Up { .. }) => self.started(now),
            Some(Readiness::Starting | Readiness::Presumed) | None => {}
        }
    }

    pub fn unhealthy(&self) -> Option<&String> {
        self.unhealthy.as_ref()
    }

    pub fn started(&mut self, now: Instant) {
        self.stage = Stage::Up { since: now };
    }

    pub fn failed(&mut self, cause: String, now: Instant) {
        self.failures += 1;
        self.cause = cause;
        self.stage = Stage::Pausing { until: now + self.pause() };
    }

    fn pause(&self) -> Duration {
        FIRST_PAUSE.saturating_mul(2u32.saturating_pow(self.failures.saturating_sub(1))).min(LONGEST_PAUSE)
    }

    pub fn is_recovering(&self) -> bool {
        self.failures > 0
    }

    pub fn is_unstable(&self) -> bool {
        self.failures >= CRASH_LOOP_FAILURES
    }

    /// When a verdict could change with nothing else changing.
    pub fn next_look(&self) -> Option<Instant> {
        match self.stage {
            Stage::Pausing { until } => Some(until),
            Stage::Up { since } if self.is_recovering() => Some(since + STABLE_AFTER),
            Stage::Unseen | Stage::Due | Stage::Up { .. } => None,
        }
    }

    /// What was observed comes first: wishes only explain a component that is not running.
    pub fn describe(
        &self,
        wanted: bool,
        finished: Option<i32>,
        phase: Option<Phase>,
    ) -> (ComponentState, String) {
        let cause = &self.cause;
        match (phase, finished) {
            (_, None) if wanted && let Some(why) = &self.unhealthy => {
                let is_pausing = matches!(self.stage, Stage::Pausing { .. });
                let pause =
                    if is_pausing { format!("; pausing {}s", self.pause().as_secs()) } else { String::new() };
                (ComponentState::Unhealthy, format!("{why}{pause}"))
            }
            (Some(Phase::Running { .. }), _) if !wanted => (ComponentState::Running, "stopping".into()),
            (Some(Phase::Running { .. }), _) if self.is_recovering() => {
                (ComponentState::Running, format!("restarted: {cause}"))
            }
            (Some(Phase::Running { .. }), _) => (ComponentState::Running, String::new()),
            (Some(Phase::Paused), _) => (ComponentState::Paused, "through the engine".into()),
            _ if !wanted => (ComponentState::Stopped, String::new()),
            (_, Some(0)) => (ComponentState::Exited, Exit::Status(0).to_string()),
            (Some(Phase::Exited(exit)), Some(_)) => (ComponentState::Failed, exit.to_string()),
            (_, Some(status)) => (ComponentState::Failed, Exit::of_status(status).to_string()),
            _ if let Some(obstacle) = &self.obstacle => {
                (ComponentState::Starting, format!("waiting for {obstacle}"))
            }
            _ if !self.is_recovering() => (ComponentState::Starting, String::new()),
            _ => (
                if self.is_unstable() { ComponentState::CrashLoop } else { ComponentState::Restarting },
                format!("{cause}; pausing {}s", self.pause().as_secs()),
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POLICY: RestartPolicy = RestartPolicy::UnlessStopped;
    const RUNNING: Option<Phase> = Some(Phase::Running { since: jiff::Timestamp::UNIX_EPOCH });

    fn exited(code: i32) -> Option<Phase> {
        Some(Phase::Exited(Exit::Status(code)))
    }

    /// Crashes it now, waits until it may start, and returns the pause.
    fn crash(restarts: &mut Restarts, now: &mut Instant) -> u64 {
        assert_eq!(restarts.judge(true, POLICY, exited(1), *now), Verdict::Leave);
        let retry = restarts.next_look().unwrap();
        assert_eq!(restarts.judge(true, POLICY, exited(1), retry - Duration::from_millis(1)), Verdict::Leave);
        assert_eq!(restarts.judge(true, POLICY, exited(1), retry), Verdict::Start);
        restarts.started(retry);
        (retry - std::mem::replace(now, retry)).as_secs()
    }

    #[test]
    fn pauses_double_to_a_minute_and_a_stable_run_resets_them() {
        let (mut restarts, mut now) = (Restarts::default(), Instant::now());
        restarts.started(now);
        let pauses: Vec<_> = (0..8).map(|_| crash(&mut restarts, &mut now)).collect();
        assert_eq!(pauses, [1, 2, 4, 8, 16, 32, 60, 60]);
        assert_eq!(restarts.describe(true, None, exited(1)).0, ComponentState::CrashLoop);

        now += STABLE_AFTER;
        assert_eq!(restarts.judge(true, POLICY, RUNNING, now), Verdict::Leave);
        assert!(!restarts.is_unstable());
        assert_eq!(crash(&mut restarts, &mut now), 1);
    }

    #[test]
    fn one_that_ends_well_after_a_failure_needs_no_further_look() {
        let (mut restarts, mut now) = (Restarts::default(), Instant::now());
        restarts.started(now);
        crash(&mut restarts, &mut now);
        assert_eq!(restarts.judge(true, RestartPolicy::OnFailure, exited(0), now), Verdict::Finish(0));
        assert_eq!(restarts.next_look(), None);
    }

    #[test]
    fn no_policy_overrides_a_stop() {
        for policy in RestartPolicy::ALL {
            let judge = |phase| Restarts::default().judge(false, *policy, phase, Instant::now());
            assert_eq!(
                [judge(RUNNING), judge(exited(1)), judge(None)],
                [Verdict::Stop, Verdict::Leave, Verdict::Leave]
            );
        }
    }

    #[test]
    fn the_policy_decides_what_follows_an_exit_that_the_agent_missed() {
        let judge = |policy, phase| Restarts::default().judge(true, policy, phase, Instant::now());
        assert_eq!(judge(RestartPolicy::Always, exited(0)), Verdict::Start);
        assert_eq!(judge(RestartPolicy::OnFailure, exited(0)), Verdict::Finish(0));
        assert_eq!(judge(RestartPolicy::OnFailure, exited(3)), Verdict::Start);
        assert_eq!(judge(RestartPolicy::No, exited(3)), Verdict::Finish(3));
        assert_eq!(judge(RestartPolicy::No, None), Verdict::Start);
    }

    #[test]
    fn wanting_it_to_run_does_not_make_it_running() {
        for phase in [None, Some(Phase::Created), exited(0)] {
            assert_ne!(Restarts::default().describe(true, None, phase).0, ComponentState::Running);
        }
    }
}
