//! A line of JSON or logfmt, as its level, its message and its other fields.

use indexmap::IndexMap;
use mcp_proto::text::printable;
use serde_json::value::RawValue;

const LEVEL_KEYS: [&str; 6] = ["level", "lvl", "severity", "log.level", "@level", "levelname"];
const MESSAGE_KEYS: [&str; 4] = ["msg", "message", "@message", "event"];
const TIME_KEYS: [&str; 5] = ["time", "ts", "timestamp", "@timestamp", "t"];

/// Its keys and values, in the order written. They may hold any character.
pub struct Record(pub Vec<(String, String)>);

fn unquoted(value: &str) -> String {
    serde_json::from_str(value).unwrap_or_else(|_| value.into())
}

fn json(text: &str) -> Option<Record> {
    let fields: IndexMap<String, &RawValue> = serde_json::from_str(text).ok()?;
    Some(Record(fields.into_iter().map(|(key, value)| (key, unquoted(value.get()))).collect()))
}

fn logfmt(mut text: &str) -> Option<Record> {
    let mut fields = Vec::new();
    while !text.is_empty() {
        let is_key = |key: &str| !key.is_empty() && !key.contains([' ', '"']);
        let (key, rest) = text.split_once('=').filter(|(key, _)| is_key(key))?;
        let mut is_escaped = false;
        let closes = |it: char| {
            !std::mem::replace(&mut is_escaped, false) && {
                is_escaped = it == '\\';
                it == '"'
            }
        };
        let end = match rest.strip_prefix('"') {
            Some(quoted) => quoted.find(closes)? + 2,
            None => rest.find(' ').unwrap_or(rest.len()),
        };
        fields.push((key.into(), unquoted(&rest[..end])));
        text = rest[end..].trim_start();
    }
    Some(Record(fields))
}

/// pino and bunyan number their levels.
fn level_name(level: &str) -> String {
    let numbered =
        ["10", "20", "30", "40", "50", "60"].iter().zip(["TRACE", "DEBUG", "INFO", "WARN", "ERROR", "FATAL"]);
    numbered
        .into_iter()
        .find(|(number, _)| **number == level)
        .map_or_else(|| level.to_uppercase(), |(_, name)| name.into())
}

impl Record {
    /// `None` unless it has a level or a message.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        let record = if text.starts_with('{') { json(text) } else { logfmt(text) }?;
        record.place_of(&LEVEL_KEYS).or(record.place_of(&MESSAGE_KEYS)).map(|_| record)
    }

    fn place_of(&self, keys: &[&str]) -> Option<usize> {
        keys.iter().find_map(|wanted| self.0.iter().position(|(key, _)| key.eq_ignore_ascii_case(wanted)))
    }

    fn take(&mut self, keys: &[&str]) -> Option<String> {
        self.place_of(keys).map(|place| self.0.remove(place).1)
    }

    /// Printable, with where its fields begin. Its time is left out, since the pane has a column for that.
    pub fn into_line(mut self) -> (String, usize) {
        self.take(&TIME_KEYS);
        let start = [self.take(&LEVEL_KEYS).map(|level| level_name(&level)), self.take(&MESSAGE_KEYS)];
        let mut text =
            printable(Vec::from_iter(start.into_iter().flatten()).join(" ").trim_end()).into_owned();
        let fields_start = text.len();
        for (index, (key, value)) in self.0.iter().enumerate() {
            let needs_quotes =
                value.is_empty() || value.contains(char::is_whitespace) && !value.starts_with(['{', '[']);
            let value = if needs_quotes { format!("{value:?}") } else { value.clone() };
            text += &printable(&format!("{}{key}={value}", if index == 0 { "  " } else { " " }));
        }
        (text, fields_start)
    }
}

#[cfg(test)]
#[test]
fn json_and_logfmt_read_alike_and_other_lines_are_left_alone() {
    let read = |text| Record::parse(text).map(|record| record.into_line().0);
    let same = [
        r#"{"time":"2026-03-01T03:12:07Z","level":"error","msg":"request failed","path":"/a b","id":12345678901234567890123}"#,
        r#"{"level":50,"time":1,"path":"/a b","id":12345678901234567890123,"message":"request failed"}"#,
        r#"ts=2026-03-01T03:12:07Z level=error msg="request failed" path="/a b" id=12345678901234567890123"#,
    ];
    for text in same {
        assert_eq!(read(text).unwrap(), r#"ERROR request failed  path="/a b" id=12345678901234567890123"#);
    }
    assert_eq!(read(r#"msg="a \"b\" \\" c= d=日"#).unwrap(), r#"a "b" \  c="" d=日"#);
    assert_eq!(read(r#"{"msg":"\u001b[2J","at":{"a": 1}}"#).unwrap(), r#"^[[2J  at={"a": 1}"#);
    for other in [
        "",
        "a=1 b=2",
        "GET /?level=2 200",
        r#"{"id":1}"#,
        r#"{"msg":"cut"#,
        r#"msg="cut"#,
        "level=info and words",
    ] {
        assert_eq!(read(other), None, "{other}");
    }
}
