//! Keeping a deploy open while real traffic judges it.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, bail};
use jiff::Timestamp;
use mcp_chassis::scope::Scope;
use mcp_proto::{
    duration::Period,
    v1::{ComponentInfo, ComponentState, Figures, FiguresRequest, Outcome, RequestCounts, Step},
};
use tokio::time::{Instant, sleep};

use super::Running;
use crate::{agents::history, plan::verdict};

const STEP: &str = "verify";
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// How much of the old version's traffic it is compared with, in seconds.
const BASELINE: i64 = 600;
/// The seconds that a recent sample covers.
const SAMPLE: i64 = 5;
const EVENTS_SEARCHED: u32 = 200;

impl Running<'_> {
    async fn figures(&self, since: i64, until: i64) -> Figures {
        let nodes = self.master.read(|fleet| history::serving(fleet, self.service));
        let request =
            FiguresRequest { service: self.service.to_string(), since, until, ..FiguresRequest::default() };
        history::figures(self.master, nodes, request).await
    }

    /// In Unix seconds. Before it, the errors may be those of a version that was put back or rolled back.
    async fn last_operation_ended(&self) -> Result<Option<i64>> {
        let (store, service) = (self.master.database(), Scope::default().narrow(self.service.as_str())?);
        let after = store.before_last_events(&service, EVENTS_SEARCHED).await?;
        let events = store.events(&service, after, EVENTS_SEARCHED).await?;
        let last = events.iter().rfind(|event| event.kind == "operation");
        Ok(last.and_then(|event| event.time.parse().ok()).map(Timestamp::as_second))
    }

    fn components(&self) -> Vec<ComponentInfo> {
        let tasks = self.record.rollout().into_iter().flat_map(|rollout| &rollout.tasks);
        self.master.read(|fleet| {
            let reports = tasks
                .filter_map(|task| fleet.nodes.get(&task.node)?.reports.get(self.service)?.info.as_ref());
            reports.flat_map(|info| info.components.clone()).collect()
        })
    }

    /// Why it has gone down since it was `started`, if it has.
    fn crash(&self, started: &[ComponentInfo]) -> Option<String> {
        self.components().into_iter().find_map(|now| {
            let before = started
                .iter()
                .find(|it| it.instance == now.instance && it.state() == ComponentState::Running)?;
            let is_down = matches!(
                now.state(),
                ComponentState::Restarting
                    | ComponentState::CrashLoop
                    | ComponentState::Failed
                    | ComponentState::Unhealthy
            );
            let why = [&now.last_failure, &now.detail]
                .into_iter()
                .find(|why| !why.is_empty())
                .map_or("was restarted", |why| why);
            (is_down || now.restarts > before.restarts).then(|| format!("{}: {why}", now.name))
        })
    }

    /// A master that is restarted meanwhile begins again.
    pub(super) async fn verify(&self, length: Period) -> Result<()> {
        let judged = self.unless_aborted(self.judge(length)).await;
        self.report(judged.as_ref().map_or_else(|_| Step::new(STEP, None, Outcome::Failed, ""), Step::clone));
        judged.map(drop)
    }

    async fn judge(&self, length: Period) -> Result<Step> {
        let began = self.record.operation.started_at.parse().unwrap_or_else(|_| Timestamp::now()).as_second();
        // A sample in which an operation began or ended may have another version's requests too.
        let since = self.last_operation_ended().await?.map_or(0, |ended| ended - ended % SAMPLE + SAMPLE);
        let (since, until) = (since.max(began - BASELINE), began - began % SAMPLE);
        let Figures { samples, mut totals, .. } = self.figures(since.min(until), until).await;
        let before = RequestCounts::sum(samples.iter().flat_map(|sample| &sample.traffic));
        let (started, end, mut now, mut problems) =
            (self.components(), Instant::now() + length.0, RequestCounts::default(), BTreeMap::new());
        loop {
            let left = end.saturating_duration_since(Instant::now());
            let standing = verdict::comparison(&before, &now);
            if let Some(why) = self.crash(&started) {
                bail!("it went down while it was being verified ({why}), so it is put back");
            } else if verdict::fails_more(&before, &now)
                || left.is_zero() && verdict::is_slower(&before, &now)
            {
                bail!("it is clearly worse than the version before, so it is put back: {standing}");
            } else if left.is_zero() {
                return Ok(match Vec::from_iter(problems.into_values()).join("; ") {
                    missed if missed.is_empty() => Step::new(STEP, None, Outcome::Ok, standing),
                    missed => Step::new(
                        STEP,
                        None,
                        Outcome::Warning,
                        format!("{standing}; some requests were not seen: {missed}"),
                    ),
                });
            }
            let seconds = Period::seconds(left.as_secs() + 1);
            self.report(Step::new(
                STEP,
                None,
                Outcome::Running,
                format!("{seconds} left; {} requests, {} failed", now.requests, now.errors),
            ));
            sleep(LOOK_EVERY.min(left)).await;
            let latest = self.figures(i64::MAX, 0).await;
            for (node, mut total) in latest.totals {
                let last = totals.insert(node, total.clone()).unwrap_or_else(|| total.clone());
                total.subtract(&last);
                now.add(&total);
            }
            problems.extend(latest.problems);
        }
    }
}
