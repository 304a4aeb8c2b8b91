//! `.env`, and the files that `env_file` names. A message never quotes a line, which may hold a password.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use mcp_proto::files;

use crate::{
    lookalikes,
    notes::Weight,
    variables::{UNSET, Values, Variables},
};

#[derive(Clone, Copy)]
pub enum Format {
    Compose,
    /// All that follows the = is the value.
    Raw,
}

pub struct Warning {
    pub weight: Weight,
    pub line: usize,
    pub subject: String,
    pub message: String,
}

/// Adds to `values`, which later lines may use, and returns warnings.
pub fn read(file: &Path, format: Format, variables: &Variables, values: &mut Values) -> Result<Vec<Warning>> {
    ensure!(file.is_file(), "there is no file {}", file.display());
    let text = files::read_text(file)?;
    let mut lines = (1..).zip(variables.spend(&text)?.split_inclusive('\n'));
    let mut warnings = Vec::new();
    while let Some((number, line)) = lines.next() {
        let place = || format!("{}:{number}", file.display());
        let mut line = Line { text: line, variables, values, warnings: Vec::new() };
        line.assign(format, &mut lines.by_ref().map(|(_, line)| line)).with_context(place)?;
        warnings.extend(line.warnings.into_iter().map(|(weight, subject, it)| Warning {
            weight,
            line: number,
            subject,
            message: it.into(),
        }));
    }
    Ok(warnings)
}

struct Line<'a> {
    text: &'a str,
    variables: &'a Variables,
    values: &'a mut Values,
    /// Each with its subject.
    warnings: Vec<(Weight, String, &'static str)>,
}

impl<'a> Line<'a> {
    fn assign(&mut self, format: Format, following: &mut dyn Iterator<Item = &'a str>) -> Result<()> {
        ensure!(!self.text.trim_end().contains('\r'), "lines end in CR alone; save the file with LF or CRLF");
        let text = self.text.trim_start();
        if text.is_empty() || text.starts_with('#') {
            return Ok(());
        }
        let text = text.strip_prefix("export").filter(|rest| rest.starts_with([' ', '\t'])).unwrap_or(text);
        let (name, value) = text.split_once(['=', ':']).map_or((text, None), |(name, it)| (name, Some(it)));
        let name = name.trim();
        let is_name = !name.is_empty() && name.chars().all(|it| it.is_alphanumeric() || "_.-[]".contains(it));
        ensure!(
            is_name,
            "write NAME=value, with letters, digits and _ . - in the name, or # before a comment"
        );
        let value = match (value, format) {
            (None, _) => {
                self.variables.get(name).map(|it| self.variables.spend(it)).transpose()?.map(Into::into)
            }
            (Some(value), Format::Raw) => Some(value.trim_end_matches(['\r', '\n']).into()),
            (Some(value), Format::Compose) => Some(self.value(name, value.trim_start(), following)?),
        };
        if value.as_deref().is_some_and(lookalikes::are_in) {
            self.warnings.push((Weight::Remark, name.into(), lookalikes::NOTE));
        }
        if value.as_ref().is_some_and(|value| value.contains("\r\n")) {
            self.warnings.push((Weight::Remark, name.into(), "keeps its Windows line breaks, as in compose"));
        }
        self.values.extend(value.map(|value| (name.to_owned(), value)));
        Ok(())
    }

    fn value(
        &mut self,
        name: &str,
        text: &'a str,
        following: &mut dyn Iterator<Item = &'a str>,
    ) -> Result<String> {
        let template = match text.split_at_checked(1) {
            Some(("'", rest)) => return quoted('\'', rest, following),
            Some(("\"", rest)) => unescape(&quoted('"', rest, following)?),
            _ => {
                if text.starts_with("# ") || text.contains("\t#") {
                    self.warnings.push((
                        Weight::Remark,
                        name.into(),
                        "what looks like a comment is part of the value, as in compose",
                    ));
                }
                text.split(" #").next().unwrap_or(text).trim_end().to_owned()
            }
        };
        let (value, unset) = self.variables.fill(&template, self.values)?;
        self.warnings.extend(unset.iter().map(|name| (Weight::Change, format!("${name}"), UNSET)));
        Ok(value)
    }
}

/// Up to the closing quote, on this line or a later one. Only the quote is unescaped.
fn quoted<'a>(quote: char, first: &'a str, following: &mut dyn Iterator<Item = &'a str>) -> Result<String> {
    let mut value = String::new();
    for line in [first].into_iter().chain(following) {
        let mut characters = line.chars();
        while let Some(character) = characters.next() {
            if character == quote {
                let rest = characters.as_str().trim();
                ensure!(
                    rest.is_empty() || rest.starts_with('#'),
                    "text follows the closing quote; write \\{quote} for a quote inside the value"
                );
                return Ok(value);
            }
            match (character == '\\').then(|| characters.next()).flatten() {
                Some(escaped) if escaped == quote => value.push(quote),
                escaped => value.extend([character].into_iter().chain(escaped)),
            }
        }
    }
    bail!("the quote that opens here is never closed")
}

/// `\$` becomes `$$`, for variables are filled in next.
fn unescape(mut rest: &str) -> String {
    let mut text = String::new();
    while let Some((before, after)) = rest.split_once('\\') {
        text += before;
        let octal = after.strip_prefix('0').and_then(|it| u8::from_str_radix(it.get(..3)?, 8).ok());
        let simple = after.chars().next().and_then(|letter| "abfnrtv\\".find(letter));
        let (character, length) = match (simple, octal) {
            (Some(index), _) => (char::from(b"\x07\x08\x0c\n\r\t\x0b\\"[index]), 1),
            (_, Some(code)) => (char::from(code), 4),
            _ if after.starts_with('$') => {
                text.push('$');
                ('$', 1)
            }
            _ => ('\\', 0),
        };
        text.push(character);
        rest = &after[length..];
    }
    text + rest
}
