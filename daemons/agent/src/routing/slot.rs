//! What is known of one certificate, and so when it is next due. No I/O.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use mcp_chassis::validity::Validity;

use super::certificates::Wanted;

const DAY: u64 = 24 * 3600;

#[derive(Default)]
pub struct Slot {
    pub held: Option<Validity>,
    /// It is from another ACME authority than the configured one, and is served only until that has issued.
    pub is_foreign: bool,
    /// Of the last attempt to obtain it.
    pub failure: Option<String>,
    pub failures: u32,
    pub not_before: Option<Timestamp>,
    /// Until then the authority will take no order for it, not even a deploy's.
    pub embargo: Option<Timestamp>,
    /// When the authority wants it renewed, and when to ask that again.
    pub advised: Option<Timestamp>,
    pub next_advice: Option<Timestamp>,
    pub is_wanted: bool,
    pub reservations: u32,
    pub obtaining: Arc<tokio::sync::Mutex<()>>,
}

impl Slot {
    pub fn due(&self) -> Timestamp {
        let renewal = self.held.filter(|_| !self.is_foreign).map(Validity::renewal);
        let renewal = renewal.map(|renewal| self.advised.map_or(renewal, |advised| advised.min(renewal)));
        renewal.max(self.not_before).max(self.embargo).unwrap_or(Timestamp::MIN)
    }

    /// Public authorities allow about five failures an hour, and pause an account that goes on failing.
    /// A short-lived certificate can't wait that long.
    pub fn pause(&self, wanted: &Wanted) -> Duration {
        let (first, factor, longest) =
            if matches!(wanted, Wanted::Acme(_)) { (5, 4u32, DAY) } else { (1, 2, 60) };
        let pause =
            Duration::from_secs(first).saturating_mul(factor.saturating_pow(self.failures.saturating_sub(1)));
        pause.min(Duration::from_secs(longest)).min(self.share_of_life()).max(Duration::from_secs(1))
    }

    fn share_of_life(&self) -> Duration {
        self.held.map_or(Duration::MAX, |held| held.life() / 20)
    }

    /// `asked` is the authority's `Retry-After`. The usual one is RFC 9773's.
    pub fn postpone_advice(&mut self, now: Timestamp, asked: Option<Duration>) {
        let pause = asked.map_or(Duration::from_secs(DAY / 4), |it| {
            it.clamp(Duration::from_secs(60), Duration::from_secs(DAY))
        });
        self.next_advice = now.checked_add(pause.min(self.share_of_life()).max(Duration::from_secs(1))).ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn day(number: i64) -> Timestamp {
        Timestamp::from_second(number * 86_400).unwrap()
    }

    fn held() -> Slot {
        Slot { held: Some(Validity { from: day(0), until: day(90) }), ..Slot::default() }
    }

    #[test]
    fn renewal_is_due_with_a_third_of_the_life_left_or_when_the_authority_says() {
        assert_eq!(held().due(), day(60));
        assert_eq!([10, 80].map(|it| Slot { advised: Some(day(it)), ..held() }.due()), [day(10), day(60)]);
        assert_eq!(Slot { is_foreign: true, ..held() }.due(), Timestamp::MIN);
        assert_eq!(Slot { embargo: Some(day(63)), ..held() }.due(), day(63));
    }

    #[test]
    fn failures_back_off_to_a_day() {
        let acme = Wanted::Acme("a.example".parse().unwrap());
        let pauses = [1, 2, 3, 5, 6, 99].map(|failures| Slot { failures, ..held() }.pause(&acme).as_secs());
        assert_eq!(pauses, [5, 20, 80, 1280, 5120, DAY]);
    }
}
