//! How much work is done, when samples are taken, and what is made of them.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

/// The longest wait for anything that should happen.
pub const PATIENCE: Duration = Duration::from_secs(120);
pub const FULL_FLOOD_SECONDS: u64 = 600;

#[derive(clap::Args)]
pub struct Size {
    /// Shrink fleets, samples and waits to this share, to try the benchmarks out
    #[arg(long = "size", value_name = "PERCENT", default_value_t = 100, value_parser = clap::value_parser!(u32).range(10..=100))]
    pub percent: u32,
    /// How long the log flood lasts
    #[arg(long, value_name = "N", default_value_t = FULL_FLOOD_SECONDS, value_parser = clap::value_parser!(u64).range(5..=86_400))]
    pub flood_seconds: u64,
}

impl Size {
    pub fn of(&self, full: usize) -> usize {
        (full * self.percent as usize).div_ceil(100)
    }

    pub fn seconds(&self, full: u64) -> Duration {
        Duration::from_secs((full * u64::from(self.percent)).div_ceil(100))
    }

    pub fn arguments(&self) -> [String; 2] {
        [format!("--size={}", self.percent), format!("--flood-seconds={}", self.flood_seconds)]
    }
}

#[derive(Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn push(&mut self, value: f64) {
        self.0.insert(self.0.partition_point(|known| *known < value), value);
    }

    /// In milliseconds.
    pub fn time(&mut self, from: Instant, to: Instant) {
        self.push(to.saturating_duration_since(from).as_secs_f64() * 1000.0);
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn median(&self) -> f64 {
        let middle = |index| self.0.get(index).copied().unwrap_or(f64::NAN);
        middle(self.0.len() / 2).midpoint(middle(self.0.len().saturating_sub(1) / 2))
    }

    /// The least sample that this many in a hundred do not exceed.
    pub fn percentile(&self, percent: usize) -> f64 {
        self.0.get((self.0.len() * percent).div_ceil(100).saturating_sub(1)).copied().unwrap_or(f64::NAN)
    }
}

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let mut samples = Self::default();
        values.into_iter().for_each(|value| samples.push(value));
        samples
    }
}

/// Waits for `least` and a part of `period`. Steps of the golden ratio spread the rounds evenly over a timer
/// with that period, which random pauses would do only with many more rounds.
pub fn pause(round: usize, least: Duration, period: Duration) {
    sleep(least + period.mul_f64((round as f64 * 0.618_033_988_75).fract()));
}

/// Tries until it works.
pub fn retry<T>(what: &str, every: Duration, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt() {
            Err(_) if Instant::now() < deadline => sleep(every),
            outcome => return outcome.with_context(|| format!("gave up waiting for {what}")),
        }
    }
}

/// For a wait that is not being timed.
pub fn wait<T>(what: &str, attempt: impl FnMut() -> Result<T>) -> Result<T> {
    retry(what, Duration::from_millis(100), attempt)
}

pub fn joined<T>(thread: std::thread::ScopedJoinHandle<Result<T>>) -> Result<T> {
    thread.join().ok().context("a thread panicked")?
}

#[cfg(test)]
#[test]
fn medians_and_percentiles_ignore_the_order_of_arrival() {
    assert_eq!(Samples::from_iter([9.0, 1.0, 4.0]).median(), 4.0);
    assert_eq!(Samples::from_iter([9.0, 1.0, 4.0, 2.0]).median(), 3.0);
    let many = Samples::from_iter((1..=200).rev().map(f64::from));
    assert_eq!([many.percentile(99), many.percentile(100)], [198.0, 200.0]);
    assert!(Samples::default().median().is_nan());
}
