//! What a scheduled component's runs amount to.

use crate::v1::{Job, MissedRuns, Outcome, Run};

impl Run {
    pub fn is_under_way(&self) -> bool {
        self.outcome() == Outcome::Running
    }

    /// To follow its number.
    pub fn result(&self) -> &str {
        match self.outcome() {
            Outcome::Running => "is under way",
            Outcome::Ok => "succeeded",
            Outcome::Unknown | Outcome::Warning | Outcome::Failed => &self.error,
        }
    }
}

impl std::fmt::Display for MissedRuns {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { count, last_due_at, why } = self;
        match count {
            1 => write!(f, "missed its run at {last_due_at}: {why}"),
            _ => write!(f, "missed {count} runs, the last at {last_due_at}: {why}"),
        }
    }
}

impl Job {
    pub fn last_ended(&self) -> Option<&Run> {
        self.runs.iter().rfind(|run| !run.is_under_way())
    }

    pub fn under_way(&self) -> Option<&Run> {
        self.runs.last().filter(|run| run.is_under_way())
    }

    /// What is wrong with it, until a run succeeds. One that an operator stopped says nothing either way.
    pub fn trouble(&self) -> Option<String> {
        let judged = self.runs.iter().rfind(|run| matches!(run.outcome(), Outcome::Ok | Outcome::Failed));
        let failure = judged.filter(|run| run.outcome() == Outcome::Failed);
        failure
            .map(|run| format!("run {} {}", run.number, run.error))
            .or(self.missed.as_ref().map(ToString::to_string))
    }
}
