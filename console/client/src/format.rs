//! Figures in a few characters.

use jiff::Timestamp;

/// In its largest whole unit: `45s`, `12m`, `3h`, `71d`. Never negative.
pub fn span(from: Timestamp, to: Timestamp) -> String {
    match to.duration_since(from).as_secs().max(0) {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

/// In powers of 1024: `640K`, `1.5M`, `88M`.
pub fn bytes(count: u64) -> String {
    let (mut amount, mut units) = (count as f64, ["B", "K", "M", "G", "T", "P"].as_slice());
    while amount >= 999.5 && units.len() > 1 {
        (amount, units) = (amount / 1024.0, &units[1..]);
    }
    let decimals = usize::from(amount < 9.95 && count >= 1000);
    format!("{amount:.decimals$}{}", units[0])
}

/// Of a share from 0 to 1.
pub fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

/// With a decimal only below ten: `0.2`, `31`, `1.2k`.
pub fn rate(per_second: f64) -> String {
    match per_second {
        ..=0.0 => "0".into(),
        ..0.05 => "<0.1".into(),
        ..9.95 => format!("{per_second:.1}"),
        ..999.5 => format!("{per_second:.0}"),
        _ => format!("{}k", rate(per_second / 1000.0)),
    }
}

/// `0.4ms`, `48ms`, `2.5s`.
pub fn millis(milliseconds: f64) -> String {
    match milliseconds {
        ..0.95 => format!("{milliseconds:.1}ms"),
        ..999.5 => format!("{milliseconds:.0}ms"),
        _ => format!("{}s", rate(milliseconds / 1000.0)),
    }
}

/// As [`percent`], except that a few errors never pass for none.
pub fn error_percent(share: f64) -> String {
    if share > 0.0 && share < 0.01 { "<1%".into() } else { percent(share) }
}
#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_take_at_most_four_characters() {
        assert_eq!(
            [0, 999, 1000, 640 << 10, 3 << 19, 88 << 20].map(bytes),
            ["0B", "999B", "1.0K", "640K", "1.5M", "88M"]
        );
        let after = |seconds| span(Timestamp::UNIX_EPOCH, Timestamp::from_second(seconds).unwrap());
        assert_eq!([-5, 59, 60, 3600, 172_799, 172_800].map(after), ["0s", "59s", "1m", "1h", "47h", "2d"]);
    }
}
