//! Lengths of time as people write them: `30s`, `5m`, `1h30m`, `90d`.

use std::{fmt, str::FromStr, time::Duration};

use jiff::{SignedDuration, Span, SpanRelativeTo};

use crate::BadValue;

/// Keeps every sum of a clock and a period far from overflow.
const LONGEST: Duration = Duration::from_secs(100 * 365 * 86_400);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Period(pub Duration);

impl Period {
    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }

    /// For people. `Display` stops at hours, because stored specs hold its text.
    pub fn with_days(self) -> String {
        match self.0.as_secs() {
            seconds @ 1.. if seconds % 86_400 == 0 => format!("{}d", seconds / 86_400),
            _ => self.to_string(),
        }
    }
}

impl FromStr for Period {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        text.trim()
            .to_ascii_lowercase()
            .parse::<Span>()
            .and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()))
            .and_then(Duration::try_from)
            .ok()
            .filter(|duration| *duration <= LONGEST)
            .map(Self)
            .ok_or_else(|| {
                BadValue(format!("{text:?} is not a duration; write it like \"30s\", \"5m\" or \"1h30m\""))
            })
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let signed = SignedDuration::try_from(self.0).unwrap_or(SignedDuration::MAX);
        f.pad(&format!("{signed:#}").replace(' ', ""))
    }
}

crate::serde_as_text!(Period);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn periods_read_back_what_they_print() {
        for (text, seconds) in [("30s", 30), ("5m", 300), ("1h30m", 5400), ("2d", 172_800), ("0s", 0)] {
            let period: Period = text.parse().unwrap();
            assert_eq!(period, Period::seconds(seconds));
            assert_eq!(period.to_string().parse(), Ok(period));
        }
    }

    #[test]
    fn a_bare_or_negative_number_is_no_period() {
        for bad in ["30", "-5s", "", "soon", "1 month"] {
            assert!(bad.parse::<Period>().is_err(), "{bad}");
        }
    }
}
