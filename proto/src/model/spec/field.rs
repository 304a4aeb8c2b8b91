//! Where a value stands in a spec, so that a refusal can point at it.

use std::{fmt, str::FromStr};

use crate::BadValue;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PathStep {
    Key(&'static str),
    Index(usize),
}

/// Where a value is in a spec, such as `components[0].image`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct FieldPath(pub Vec<PathStep>);

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{path}: {message}")]
pub struct InvalidField {
    pub path: FieldPath,
    pub message: String,
}

impl From<InvalidField> for tonic::Status {
    fn from(invalid: InvalidField) -> Self {
        Self::invalid_argument(invalid.to_string())
    }
}

impl fmt::Display for FieldPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(position, step)| match step {
            PathStep::Key(key) if position == 0 => f.write_str(key),
            PathStep::Key(key) => write!(f, ".{key}"),
            PathStep::Index(index) => write!(f, "[{index}]"),
        })
    }
}

pub(super) type Checked<T> = Result<T, InvalidField>;

impl FieldPath {
    pub fn key(&self, key: &'static str) -> Self {
        Self([&self.0[..], &[PathStep::Key(key)]].concat())
    }

    pub fn item(&self, key: &'static str, index: usize) -> Self {
        Self([&self.0[..], &[PathStep::Key(key), PathStep::Index(index)]].concat())
    }

    pub fn invalid(self, message: impl Into<String>) -> InvalidField {
        InvalidField { path: self, message: message.into() }
    }

    pub(super) fn parse<T: FromStr<Err = BadValue>>(self, text: &str) -> Checked<T> {
        text.parse().map_err(|BadValue(message)| self.invalid(message))
    }

    pub(super) fn optional<T: FromStr<Err = BadValue>>(self, text: &str) -> Checked<Option<T>> {
        (!text.is_empty()).then(|| self.parse(text)).transpose()
    }

    pub(super) fn each<T: FromStr<Err = BadValue>>(
        &self,
        key: &'static str,
        texts: &[String],
    ) -> Checked<Vec<T>> {
        texts.iter().enumerate().map(|(index, text)| self.item(key, index).parse(text)).collect()
    }

    /// Letters, digits and the given punctuation, or nothing.
    pub(super) fn word(self, text: &str, punctuation: &str) -> Checked<Option<String>> {
        let allowed = |character: char| character.is_ascii_alphanumeric() || punctuation.contains(character);
        if text.chars().all(allowed) && !text.starts_with(['-', '.']) {
            return Ok((!text.is_empty()).then(|| text.to_owned()));
        }
        Err(self
            .invalid(format!("{text:?} must start with a letter or digit, and may also hold {punctuation}")))
    }

    pub(super) fn port(self, number: i32) -> Checked<u16> {
        u16::try_from(number).ok().filter(|port| *port != 0).ok_or_else(|| {
            self.invalid(match number {
                0 => "a route needs `port`, the proxy's listener, such as 8443".into(),
                _ => format!("{number} is not a port; use 1 to 65535"),
            })
        })
    }
}
