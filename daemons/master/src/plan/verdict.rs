//! Judging a new version by its traffic. No I/O.

use mcp_proto::v1::RequestCounts;

/// Fewer say too little.
const LEAST_ERRORS: u64 = 5;
const LEAST_TIMED: u64 = 20;

fn describe(counts: &RequestCounts) -> String {
    let (share, p95) =
        (counts.error_share().unwrap_or_default() * 100.0, counts.p95_ms().unwrap_or_default());
    format!("{share:.0}% of {} requests failed, p95 {p95:.0} ms", counts.requests)
}

pub fn comparison(before: &RequestCounts, now: &RequestCounts) -> String {
    match (now.requests, before.requests) {
        (0, _) => "it had no request to be judged by".into(),
        (_, 0) => describe(now),
        _ => format!("{}; before, {}", describe(now), describe(before)),
    }
}

/// Its share of errors is five points more than twice what it was or, where that was high, halfway to all.
pub fn fails_more(before: &RequestCounts, now: &RequestCounts) -> bool {
    let was = before.error_share().unwrap_or_default();
    now.errors >= LEAST_ERRORS && now.error_share() > Some((2.0 * was).min((was + 1.0) / 2.0) + 0.05)
}

/// Asked only at the end, since a new version's first requests are often slow.
pub fn is_slower(before: &RequestCounts, now: &RequestCounts) -> bool {
    let p95 = |counts: &RequestCounts| counts.p95_ms().filter(|_| counts.requests >= LEAST_TIMED);
    p95(before).zip(p95(now)).is_some_and(|(was, is)| is > 4.0 * was && is > was + 500.0)
}

#[cfg(test)]
#[test]
fn only_what_is_clearly_worse_fails() {
    let counts = |requests, errors| RequestCounts { requests, errors, by_delay: Vec::new() };
    for (before, now, is_worse) in [
        ((0, 0), (0, 0), false),
        ((1000, 0), (4, 4), false),
        ((1000, 0), (1000, 40), false),
        ((1000, 100), (100, 20), false),
        ((100, 100), (100, 100), false),
        ((0, 0), (5, 5), true),
        ((1000, 10), (100, 10), true),
        ((100, 60), (100, 100), true),
    ] {
        assert_eq!(
            fails_more(&counts(before.0, before.1), &counts(now.0, now.1)),
            is_worse,
            "{before:?} {now:?}"
        );
    }
    let taking =
        |bucket: usize| RequestCounts { by_delay: [vec![0; bucket], vec![50]].concat(), ..counts(50, 0) };
    assert!(
        is_slower(&taking(10), &taking(26))
            && !is_slower(&taking(2), &taking(18))
            && !is_slower(&taking(24), &taking(26))
    );
}
