//! When a scheduled component runs.

use std::{fmt, str::FromStr};

use croner::{
    Cron,
    parser::{CronParser, FixedTimeRule},
};
use jiff::{
    Timestamp,
    tz::{TimeZone, TimeZoneDatabase},
};
use serde::Serialize;

use crate::{BadValue, duration::Period};

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Schedule {
    #[serde(rename = "schedule")]
    pub times: Times,
    /// `None`: UTC.
    pub timezone: Option<Zone>,
    /// How long a run may take.
    pub timeout: Option<Period>,
}

impl Schedule {
    /// A fixed time that daylight saving skips comes when the gap ends, and one that it repeats comes once.
    pub fn next_after(&self, time: Timestamp) -> Option<Timestamp> {
        let zone = self.timezone.as_ref().map_or(TimeZone::UTC, |it| it.0.clone());
        let next = self.times.cron.find_next_occurrence(&time.to_zoned_datetime(zone), false);
        next.ok().map(|it| it.timestamp())
    }

    /// The last of its times that is not after `time`.
    pub fn last_by(&self, time: Timestamp) -> Option<Timestamp> {
        let zone = self.timezone.as_ref().map_or(TimeZone::UTC, |it| it.0.clone());
        let whole = Timestamp::from_second(time.as_second()).ok()?.to_zoned_datetime(zone);
        self.times.cron.find_previous_occurrence(&whole, true).ok().map(|it| it.timestamp())
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.times, self.timezone.as_ref().map_or("UTC".into(), Zone::to_string))
    }
}

/// A line of cron's.
#[derive(Debug, Clone, PartialEq)]
pub struct Times {
    text: String,
    cron: Cron,
}

/// Each field, and the least step that would match only its first value although it looks as if it meant more.
const FIELDS: [(&str, u32); 5] = [("minute", 61), ("hour", 25), ("day", 32), ("month", 13), ("weekday", 8)];

impl FromStr for Times {
    type Err = BadValue;

    fn from_str(typed: &str) -> Result<Self, BadValue> {
        let bad = |why: &str| BadValue(format!("{typed:?} is not a schedule: {}", why.trim_end_matches('.')));
        let fields = Vec::from_iter(typed.split_whitespace());
        if fields.len() != FIELDS.len() && !matches!(fields[..], [word] if word.starts_with('@')) {
            return Err(bad(
                "write minute, hour, day, month and weekday, as in \"0 3 * * *\", or a word such as \"@daily\"",
            ));
        }
        for (field, (name, too_long)) in fields.iter().zip(FIELDS) {
            let mut steps = field.split(',').filter_map(|part| part.split_once('/')?.1.parse::<u32>().ok());
            if let Some(step) = steps.find(|step| *step >= too_long) {
                return Err(bad(&format!("a step of {step} is longer than the field for the {name}")));
            }
        }
        let text = fields.join(" ");
        // As in cron, a list or a range of hours is a fixed time when the clocks change.
        let parser = CronParser::builder().fixed_time_rule(FixedTimeRule::NoWildcard).build();
        let cron = parser.parse(&text).map_err(|error| bad(&error.to_string()))?;
        let start = Timestamp::UNIX_EPOCH.to_zoned_datetime(TimeZone::UTC);
        cron.find_next_occurrence(&start, false).map_err(|_| bad("that day never comes"))?;
        Ok(Self { text, cron })
    }
}

impl fmt::Display for Times {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

crate::serde_as_text!(Times);

#[derive(Debug, Clone, PartialEq)]
pub struct Zone(TimeZone);

impl FromStr for Zone {
    type Err = BadValue;

    /// The machine's rules are the newer, but a small server may have none.
    fn from_str(text: &str) -> Result<Self, BadValue> {
        let name = text.trim();
        // The built-in list decides what is a name, so that every machine takes the same ones.
        let built_in = TimeZoneDatabase::bundled().get(name).ok().filter(|it| it.iana_name().is_some());
        let built_in = built_in.ok_or_else(|| {
            BadValue(format!("{text:?} is not a time zone; write one like \"Europe/Berlin\" or \"UTC\""))
        })?;
        Ok(Self(TimeZone::get(name).unwrap_or(built_in)))
    }
}

impl fmt::Display for Zone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0.iana_name().unwrap_or("UTC"))
    }
}

crate::serde_as_text!(Zone);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_cron_would_misread_or_never_run_is_refused() {
        for (bad, why) in [
            ("0 3 * * * *", "write minute, hour"),
            ("0 3 * *", "write minute, hour"),
            ("0 3 * * * root cleanup", "write minute, hour"),
            ("*/90 * * * *", "a step of 90 is longer than the field for the minute"),
            ("0 */36 * * *", "the field for the hour"),
            ("0 0 30 2 *", "never comes"),
            ("0 24 * * *", "is not a schedule"),
            ("0 3 * * 1–5", "is not a schedule"),
            ("@reboot", "is not a schedule"),
            ("@fortnightly", "is not a schedule"),
        ] {
            let said = bad.parse::<Times>().unwrap_err().0;
            assert!(said.contains(why), "{said}");
        }
        assert_eq!(" 0\t3\u{a0}*  * mon-FRI ".parse::<Times>().unwrap().to_string(), "0 3 * * mon-FRI");
        assert_eq!("europe/berlin".parse::<Zone>().unwrap().to_string(), "Europe/Berlin");
        for bad in ["CEST", "+02:00", "Berlin", "localtime", "Etc/Unknown", "../../etc/passwd"] {
            assert!(bad.parse::<Zone>().is_err(), "{bad}");
        }
    }
}
