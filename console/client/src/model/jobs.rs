//! A service's scheduled components, each as the node that runs it tells it.

use jiff::Timestamp;
use mcp_proto::v1::{Job, Outcome, Run};

use super::{
    fleet::{Component, Placement, Service},
    health::Health,
};

#[derive(Clone, Copy)]
pub struct Scheduled<'a> {
    pub placement: &'a Placement,
    pub component: &'a Component,
    pub job: &'a Job,
}

impl Service {
    pub fn jobs(&self) -> Vec<Scheduled<'_>> {
        let copies = self.placements.iter().filter(|it| !it.removing).flat_map(|placement| {
            let scheduled =
                move |component| Some(Scheduled { placement, component, job: Component::job(component)? });
            placement.components.iter().filter_map(scheduled)
        });
        let mut jobs = Vec::from_iter(copies);
        // Every copy has the component, and one has its runs.
        jobs.sort_by_key(|it| {
            (&it.component.name, it.job.next_run.is_empty(), it.job.runs.is_empty(), it.placement.stale)
        });
        jobs.dedup_by_key(|it| &it.component.name);
        jobs
    }
}

impl Component {
    fn job(&self) -> Option<&Job> {
        self.job.as_deref()
    }
}

impl Scheduled<'_> {
    pub fn next_run(&self) -> Option<Timestamp> {
        self.job.next_run.parse().ok()
    }

    /// With its time zone.
    pub fn schedule(&self) -> String {
        format!(
            "{} {}",
            self.job.schedule,
            if self.job.timezone.is_empty() { "UTC" } else { &self.job.timezone }
        )
    }

    /// The times between which a run wrote its log. The end is open if no run has followed it.
    pub fn period_of(&self, number: u64) -> Option<(Timestamp, Option<Timestamp>)> {
        let start = |number| self.job.runs.iter().find(|run| run.number == number)?.started_at.parse().ok();
        Some((start(number)?, start(number + 1)))
    }
}

pub fn run_health(run: &Run) -> Health {
    if run.outcome() == Outcome::Warning { Health::Idle } else { run.outcome().into() }
}

/// How long it took, or has taken so far.
pub fn run_length(run: &Run, now: Timestamp) -> String {
    let ended = run.finished_at.parse().ok().or(run.is_under_way().then_some(now));
    run.started_at.parse().ok().zip(ended).map_or("-".into(), |(from, to)| crate::format::span(from, to))
}
