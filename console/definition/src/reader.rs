//! Typed access to a TOML table that remembers where each value stands and which keys were asked for.

use std::{collections::BTreeMap, ops::Range};

use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use mcp_proto::{
    spec::{FieldPath, PathStep},
    text::suggest,
};

type Value<'a> = Spanned<DeValue<'a>>;

pub struct Mistake {
    pub span: Range<usize>,
    pub message: String,
}

fn wrong_type<T>(key: &str, value: &Value, wanted: &str) -> Result<T, Mistake> {
    let found = match value.get_ref() {
        DeValue::String(_) => "text",
        DeValue::Integer(_) | DeValue::Float(_) => "a number",
        DeValue::Boolean(_) => "true or false",
        DeValue::Datetime(_) => "a date",
        DeValue::Array(_) => "a list",
        DeValue::Table(_) => "a table",
    };
    Err(Mistake { span: value.span(), message: format!("`{key}` takes {wanted}, but this is {found}") })
}

pub struct Table<'a> {
    entries: &'a DeTable<'a>,
    source: &'a str,
    known: Vec<&'static str>,
}

pub enum Entry<'a> {
    Text(String),
    Table(Table<'a>),
}

impl<'a> Table<'a> {
    pub fn new(entries: &'a DeTable<'a>, source: &'a str) -> Self {
        Self { entries, source, known: Vec::new() }
    }

    fn get(&mut self, key: &'static str) -> Option<&'a Value<'a>> {
        if !self.known.contains(&key) {
            self.known.push(key);
        }
        self.entries.get(key)
    }

    /// For a key that takes a number or this word.
    pub fn is_word(&mut self, key: &'static str, word: &str) -> Result<bool, Mistake> {
        match self.get(key).map(|value| (value, value.get_ref())) {
            Some((_, DeValue::String(text))) if text.trim().eq_ignore_ascii_case(word) => Ok(true),
            Some((value, DeValue::String(_))) => {
                wrong_type(key, value, &format!("\"{word}\" or a whole number, without quotes"))
            }
            _ => Ok(false),
        }
    }

    pub fn is_false(&mut self, key: &'static str) -> bool {
        matches!(self.get(key).map(Spanned::get_ref), Some(DeValue::Boolean(false)))
    }

    /// As [`Self::text`], for a key whose absence means something else altogether.
    pub fn filled(&mut self, key: &'static str) -> Result<String, Mistake> {
        match (self.text(key)?, self.get(key)) {
            (text, Some(value)) if text.is_empty() => Err(Mistake {
                span: value.span(),
                message: format!("`{key}` is empty; fill it in, or remove it"),
            }),
            (text, _) => Ok(text),
        }
    }

    /// A list, or a table whose entries are read as `name=value`.
    pub fn settings(&mut self, key: &'static str) -> Result<Vec<String>, Mistake> {
        if !matches!(self.get(key).map(Spanned::get_ref), Some(DeValue::Table(_))) {
            return self.texts(key);
        }
        Ok(self.map(key)?.into_iter().map(|(name, value)| format!("{name}={value}")).collect())
    }

    /// A number or date counts as the text that was typed, so that `1.10` stays `1.10`.
    fn scalar(&self, key: &str, value: &Value) -> Result<String, Mistake> {
        match value.get_ref() {
            DeValue::String(text) => Ok(text.to_string()),
            DeValue::Array(_) | DeValue::Table(_) => wrong_type(key, value, "text in quotes"),
            _ => Ok(self.source.get(value.span()).unwrap_or_default().to_owned()),
        }
    }

    /// Empty if absent.
    pub fn text(&mut self, key: &'static str) -> Result<String, Mistake> {
        self.get(key).map_or(Ok(String::new()), |value| self.scalar(key, value))
    }

    pub fn texts(&mut self, key: &'static str) -> Result<Vec<String>, Mistake> {
        let Some(value) = self.get(key) else { return Ok(Vec::new()) };
        match value.get_ref() {
            DeValue::Array(items) => items.iter().map(|item| self.scalar(key, item)).collect(),
            _ => wrong_type(key, value, "a list, such as [\"one\", \"two\"]"),
        }
    }

    /// A list of `NAME=value`, or a table that means the same.
    pub fn assignments(&mut self, key: &'static str) -> Result<Vec<String>, Mistake> {
        let Some(DeValue::Table(entries)) = self.entries.get(key).map(Spanned::get_ref) else {
            return self.texts(key);
        };
        self.known.push(key);
        if let Some(name) = entries.keys().find(|name| name.get_ref().contains('=')) {
            return Err(Mistake { span: name.span(), message: "a variable's name cannot hold =".into() });
        }
        let pairs = Table::new(entries, self.source).pairs()?;
        Ok(pairs.into_iter().map(|(name, value)| format!("{name}={value}")).collect())
    }

    pub fn flag(&mut self, key: &'static str) -> Result<Option<bool>, Mistake> {
        let read = |value: &Value| match value.get_ref() {
            DeValue::Boolean(flag) => Ok(*flag),
            _ => wrong_type(key, value, "true or false, without quotes"),
        };
        self.get(key).map(read).transpose()
    }

    /// Zero if absent.
    pub fn port(&mut self, key: &'static str) -> Result<i32, Mistake> {
        let Some(value) = self.get(key) else { return Ok(0) };
        let DeValue::Integer(number) = value.get_ref() else {
            return wrong_type(key, value, "a whole number, without quotes");
        };
        i32::from_str_radix(number.as_str(), number.radix()).ok().filter(|port| *port != 0).ok_or_else(|| {
            Mistake { span: value.span(), message: format!("{number} is not a port; use 1 to 65535") }
        })
    }

    /// One or more. Zero if absent.
    pub fn count(&mut self, key: &'static str) -> Result<u32, Mistake> {
        let Some(value) = self.get(key) else { return Ok(0) };
        let DeValue::Integer(number) = value.get_ref() else {
            return wrong_type(key, value, "a whole number, without quotes");
        };
        u32::from_str_radix(number.as_str(), number.radix()).ok().filter(|count| *count != 0).ok_or_else(
            || Mistake { span: value.span(), message: format!("`{key}` takes 1 or more, not {number}") },
        )
    }

    /// In quotes or not. Zero if absent.
    pub fn number(&mut self, key: &'static str) -> Result<f64, Mistake> {
        let Some(value) = self.get(key) else { return Ok(0.0) };
        let text = self.scalar(key, value)?;
        text.trim().parse().map_err(|_| Mistake {
            span: value.span(),
            message: format!("`{key}` takes a number, such as 0.5"),
        })
    }

    /// A table of texts whose keys are the user's. A dotted key without quotes, which TOML takes for nested
    /// tables, is read as it was typed.
    pub fn map(&mut self, key: &'static str) -> Result<BTreeMap<String, String>, Mistake> {
        let Some(value) = self.get(key) else { return Ok(BTreeMap::new()) };
        let mut open =
            vec![(String::new(), self.nested(key, value, "a table, such as { name = \"value\" }")?)];
        let mut map = BTreeMap::new();
        while let Some((prefix, table)) = open.pop() {
            for (name, entry) in table.texts_or_tables()? {
                match entry {
                    Entry::Text(text) => drop(map.insert(format!("{prefix}{name}"), text)),
                    Entry::Table(inner) => open.push((format!("{prefix}{name}."), inner)),
                }
            }
        }
        Ok(map)
    }

    pub fn texts_or_tables(self) -> Result<Vec<(String, Entry<'a>)>, Mistake> {
        let entry = |(key, value): (&Spanned<_>, &'a Value<'a>)| {
            let key = format!("{}", key.get_ref());
            match value.get_ref() {
                DeValue::Table(entries) => Ok((key, Entry::Table(Self::new(entries, self.source)))),
                _ => self.scalar(&key, value).map(|text| (key, Entry::Text(text))),
            }
        };
        self.entries.iter().map(entry).collect()
    }

    pub fn table(&mut self, key: &'static str) -> Result<Option<Self>, Mistake> {
        self.get(key).map(|value| self.nested(key, value, "one table, in single brackets")).transpose()
    }

    pub fn tables(&mut self, key: &'static str) -> Result<Vec<Self>, Mistake> {
        const WANTED: &str = "a list of tables, each headed in [[double brackets]]";
        let Some(value) = self.get(key) else { return Ok(Vec::new()) };
        match value.get_ref() {
            DeValue::Array(items) => items.iter().map(|item| self.nested(key, item, WANTED)).collect(),
            _ => wrong_type(key, value, WANTED),
        }
    }

    fn nested(&self, key: &str, value: &'a Value<'a>, wanted: &str) -> Result<Self, Mistake> {
        match value.get_ref() {
            DeValue::Table(entries) => Ok(Self::new(entries, self.source)),
            _ => wrong_type(key, value, wanted),
        }
    }

    /// Every key with its text, for a table whose keys are the user's.
    fn pairs(self) -> Result<Vec<(String, String)>, Mistake> {
        let pair = |(key, value): (&Spanned<_>, _)| {
            let key = format!("{}", key.get_ref());
            self.scalar(&key, value).map(|text| (key, text))
        };
        self.entries.iter().map(pair).collect()
    }

    /// Returns `read`, unless the table has a key that nobody asked for.
    pub fn finish<T>(self, read: T) -> Result<T, Mistake> {
        let unknown = self.entries.keys().filter(|key| !self.known.contains(&key.get_ref().as_ref()));
        let Some(key) = unknown.min_by_key(|key| key.span().start) else { return Ok(read) };
        let all = format!("the keys here are: {}", self.known.join(", "));
        let hint = suggest(key.get_ref(), self.known.iter().copied(), &all);
        Err(Mistake { span: key.span(), message: format!("unknown key {:?}; {hint}", key.get_ref()) })
    }
}

/// Where the field stands or, if it is missing, the nearest thing around it.
pub fn span_of(document: &DeTable, path: &FieldPath) -> Option<Range<usize>> {
    let mut found: Option<&Value> = None;
    for step in &path.0 {
        let next = match (step, found.map(Spanned::get_ref)) {
            (PathStep::Key(key), None) => document.get(*key),
            (PathStep::Key(key), Some(DeValue::Table(entries))) => entries.get(*key),
            (PathStep::Index(index), Some(DeValue::Array(items))) => items.get(*index),
            (PathStep::Index(index), Some(DeValue::Table(entries))) => entries.values().nth(*index),
            _ => None,
        };
        match next {
            Some(value) => found = Some(value),
            None => break,
        }
    }
    Some(found.map_or(0..0, Spanned::span))
}
