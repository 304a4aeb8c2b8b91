//! Adding up and judging counts of requests, and figures from several nodes.

use std::{collections::BTreeMap, time::Duration};

use crate::{
    internal::RouteTraffic,
    names::NodeName,
    v1::{Figures, RequestCounts, RequestList, Sample, Traffic},
};

/// The last is for all beyond 32 s.
pub const DELAY_BUCKETS: usize = 36;
pub const DEFAULT_ERROR_RATE: f64 = 0.05;
/// A handful of errors is no outage.
const LEAST_ERRORS: u64 = 10;
const FIRST_BOUND_MICROS: u128 = 250;

pub fn delay_bucket(delay: Duration) -> usize {
    // The bounds' squares double, so no logarithm of a float is needed for each request.
    let squared = delay.as_micros().min(u64::MAX.into()).pow(2).div_ceil(FIRST_BOUND_MICROS.pow(2));
    (squared.saturating_sub(1).checked_ilog2().map_or(0, |log| log as usize + 1)).min(DELAY_BUCKETS - 1)
}

fn add_each<T: Copy + Default>(sums: &mut Vec<T>, more: &[T], add: fn(T, T) -> T) {
    sums.resize(sums.len().max(more.len()), T::default());
    sums.iter_mut().zip(more).for_each(|(sum, more)| *sum = add(*sum, *more));
}

impl RequestCounts {
    pub fn add(&mut self, other: &Self) {
        self.combine(other, u64::saturating_add);
    }

    pub fn subtract(&mut self, other: &Self) {
        self.combine(other, u64::saturating_sub);
    }

    fn combine(&mut self, other: &Self, by: fn(u64, u64) -> u64) {
        (self.requests, self.errors) = (by(self.requests, other.requests), by(self.errors, other.errors));
        add_each(&mut self.by_delay, &other.by_delay, by);
    }

    pub fn sum<'a>(all: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut sum = Self::default();
        all.into_iter().for_each(|counts| sum.add(counts));
        sum
    }

    pub fn error_share(&self) -> Option<f64> {
        (self.requests > 0).then(|| self.errors as f64 / self.requests as f64)
    }

    /// Right to within a bucket, which is 41% wide.
    pub fn p95_ms(&self) -> Option<f64> {
        let mut below = 0.95 * self.by_delay.iter().map(|count| *count as f64).sum::<f64>();
        for (bucket, count) in self.by_delay.iter().map(|count| *count as f64).enumerate() {
            if count > 0.0 && count >= below {
                let steps = bucket as f64 - 1.0 + below / count;
                return Some(FIRST_BOUND_MICROS as f64 / 1000.0 * (steps / 2.0).exp2());
            }
            below -= count;
        }
        None
    }
}

impl Traffic {
    /// From each node's share of each of the service's routes. With an `error_rate` of zero nothing fails.
    pub fn of<'a>(
        service: &str,
        shares: impl IntoIterator<Item = &'a RouteTraffic>,
        error_rate: f64,
    ) -> Self {
        let (all, mut by_hostname) = (Vec::from_iter(shares), BTreeMap::<_, Vec<_>>::new());
        all.iter().for_each(|share| by_hostname.entry(&share.hostname).or_default().push(*share));
        let route = |(hostname, shares): (&String, Vec<_>)| Self {
            hostname: hostname.clone(),
            ..Self::together(&shares, error_rate)
        };
        let (routes, whole) =
            (Vec::from_iter(by_hostname.into_iter().map(route)), Self::together(&all, error_rate));
        Self {
            service: service.into(),
            failing: whole.failing || routes.iter().any(|it| it.failing),
            routes,
            ..whole
        }
    }

    fn together(shares: &[&RouteTraffic], error_rate: f64) -> Self {
        let (latest, mut trend) = (RequestCounts::sum(shares.iter().flat_map(|it| &it.latest)), Vec::new());
        shares.iter().for_each(|share| add_each(&mut trend, &share.trend, u32::saturating_add));
        Self {
            requests_per_second: shares.iter().fold(0.0, |sum, it| sum + it.requests_per_second),
            errors_per_second: shares.iter().fold(0.0, |sum, it| sum + it.errors_per_second),
            error_share: latest.error_share(),
            p95_ms: latest.p95_ms(),
            failing: error_rate > 0.0
                && latest.errors >= LEAST_ERRORS
                && latest.error_share() >= Some(error_rate),
            trend,
            ..Self::default()
        }
    }

    /// Adds another node's. With no counts to go by, the worse share and delay stand for both.
    pub fn absorb(&mut self, other: Self) {
        let worse = |ours: Option<f64>, theirs| if ours > theirs { ours } else { theirs };
        self.requests_per_second += other.requests_per_second;
        self.errors_per_second += other.errors_per_second;
        (self.error_share, self.p95_ms) =
            (worse(self.error_share, other.error_share), worse(self.p95_ms, other.p95_ms));
        self.failing |= other.failing;
        add_each(&mut self.trend, &other.trend, u32::saturating_add);
        self.routes.extend(other.routes);
    }
}

impl Sample {
    pub fn requests_per_second(&self) -> f64 {
        self.traffic.as_ref().map_or(0.0, |it| it.requests as f64 / f64::from(self.seconds.max(1)))
    }

    pub fn errors_per_second(&self) -> f64 {
        self.traffic.as_ref().map_or(0.0, |it| it.errors as f64 / f64::from(self.seconds.max(1)))
    }

    fn absorb(&mut self, other: Self) {
        let sum = |ours: Option<u64>, theirs| ours.into_iter().chain(theirs).reduce(u64::saturating_add);
        self.cpu_millicores =
            self.cpu_millicores.into_iter().chain(other.cpu_millicores).reduce(u32::saturating_add);
        self.memory_bytes = sum(self.memory_bytes, other.memory_bytes);
        self.memory_limit_bytes = sum(self.memory_limit_bytes, other.memory_limit_bytes);
        self.restarts = self.restarts.saturating_add(other.restarts);
        other.traffic.iter().for_each(|more| self.traffic.get_or_insert_default().add(more));
    }
}

/// What a node answered, or why it didn't.
pub type Answer<T> = (NodeName, Result<T, String>);

impl Figures {
    pub fn merge(answers: impl IntoIterator<Item = Answer<Self>>) -> Self {
        let (mut all, mut samples) = (Self::default(), BTreeMap::<i64, Sample>::new());
        for (node, answer) in answers {
            let Ok(answer) = answer.map_err(|why| all.problems.insert(node.to_string(), why)) else {
                continue;
            };
            all.step_seconds = answer.step_seconds;
            all.totals.extend(answer.totals);
            all.problems.extend(answer.problems);
            for sample in answer.samples {
                match samples.get_mut(&sample.unix_seconds) {
                    Some(sum) => sum.absorb(sample),
                    None => drop(samples.insert(sample.unix_seconds, sample)),
                }
            }
        }
        Self { samples: samples.into_values().collect(), ..all }
    }
}

impl RequestList {
    /// More might not fit in a message.
    const MOST: usize = 5000;

    pub fn merge(answers: impl IntoIterator<Item = Answer<Self>>) -> Self {
        let mut all = Self::default();
        for (node, answer) in answers {
            let Ok(answer) = answer.map_err(|why| all.problems.insert(node.to_string(), why)) else {
                continue;
            };
            all.requests.extend(answer.requests);
            all.cursors.extend(answer.cursors);
            all.skipped |= answer.skipped;
        }
        all.tidied()
    }

    pub fn tidied(mut self) -> Self {
        self.requests.sort_by_key(|request| request.unix_micros);
        self.skipped |= self.requests.drain(..self.requests.len().saturating_sub(Self::MOST)).count() > 0;
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_95th_percentile_is_within_a_bucket_of_the_truth() {
        for slow in [300, 1000, 12_000, 480_000, 9_000_000] {
            let mut counts = RequestCounts { by_delay: vec![0; DELAY_BUCKETS], ..RequestCounts::default() };
            counts.by_delay[delay_bucket(Duration::ZERO)] += 90;
            counts.by_delay[delay_bucket(Duration::from_micros(slow))] += 10;
            let ratio = counts.p95_ms().unwrap() * 1000.0 / slow as f64;
            assert!((0.8..1.25).contains(&ratio), "{slow}: {ratio}");
        }
        assert_eq!(
            (delay_bucket(Duration::MAX), RequestCounts::default().p95_ms()),
            (DELAY_BUCKETS - 1, None)
        );
    }

    #[test]
    fn a_service_fails_by_any_one_route_and_not_by_a_handful_of_errors() {
        let fails = |shares: &[(&str, u64, u64)]| {
            let share = |&(hostname, requests, errors): &(&str, u64, u64)| RouteTraffic {
                hostname: hostname.into(),
                latest: Some(RequestCounts { requests, errors, by_delay: Vec::new() }),
                ..RouteTraffic::default()
            };
            Traffic::of("app", &Vec::from_iter(shares.iter().map(share)), DEFAULT_ERROR_RATE).failing
        };
        assert!(!fails(&[]) && !fails(&[("a", 9, 9)]) && !fails(&[("a", 1000, 49)]));
        assert!(fails(&[("a", 5, 5), ("a", 5, 5)]) && fails(&[("a", 9000, 0), ("b", 20, 20)]));
    }
}
