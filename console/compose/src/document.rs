//! Typed access to a compose file. It fills in variables, gathers notes, and remembers which keys were
//! asked for, so that the rest can be named.

use std::{
    cell::RefCell,
    collections::BTreeSet,
    fmt::Display,
    path::{Path, PathBuf},
    str::FromStr,
};

use anyhow::{Error, Result, anyhow};
use mcp_proto::files;

use crate::{
    lookalikes,
    variables::Variables,
    yaml::{self, Entry, Node, Value},
};

/// Items are compared with each other, so this bounds the time that takes.
const LONGEST_LIST: usize = 2000;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Note {
    pub line: usize,
    /// Such as `services.web.ports`.
    pub path: String,
    /// Lines after the first are commands.
    pub message: String,
}

pub struct Document {
    pub file: PathBuf,
    pub variables: Variables,
    root: Node,
    notes: RefCell<BTreeSet<Note>>,
}

impl Document {
    pub fn read(file: &Path, variables: Variables) -> Result<Self> {
        let root = yaml::parse(&files::read_text(file)?)
            .map_err(|mistake| anyhow!("{}:{}: {}", file.display(), mistake.line, mistake.message))?;
        Ok(Self { file: file.into(), variables, root, notes: RefCell::default() })
    }

    pub fn root(&self) -> Key<'_> {
        Key { document: self, node: &self.root, path: String::new() }
    }

    /// Those since the last call, by line.
    pub fn take_notes(&self) -> Vec<Note> {
        self.notes.take().into_iter().collect()
    }
}

/// A place in the file, and the value there.
#[derive(Clone)]
pub struct Key<'a> {
    pub document: &'a Document,
    node: &'a Node,
    path: String,
}

impl<'a> Key<'a> {
    pub fn note(&self, message: impl Into<String>) {
        let message: String = message.into();
        // A message that starts with the key's own name need not have it twice.
        let subject = format!(".{}", message.split(' ').next().unwrap_or_default());
        let path =
            self.path.strip_suffix(&subject).filter(|path| path.contains('.')).unwrap_or(&self.path).into();
        let note = Note { line: self.node.line, path, message };
        self.document.notes.borrow_mut().insert(note);
    }

    /// Says so, once, for all that is below it.
    pub fn leave(&self, why: impl Display) {
        self.note(format!("not carried over; {why}"));
        self.pass_over();
    }

    /// Nothing below it will be named as left over.
    pub fn pass_over(&self) {
        self.node.mark_all();
    }

    pub fn error(&self, message: impl Display) -> Error {
        let separator = if self.path.is_empty() { "" } else { ": " };
        anyhow!("{}:{}: {}{separator}{message}", self.document.file.display(), self.node.line, self.path)
    }

    fn wrong_type<T>(&self, wanted: &str) -> Result<T> {
        Err(self.error(match self.node.value {
            Value::Null => format!("this takes {wanted}, but is empty"),
            Value::Text { .. } => format!("this takes {wanted}, but is text"),
            Value::List(_) => format!("this takes {wanted}, but is a list"),
            Value::Map(_) => {
                format!("this takes {wanted}, but is a mapping; quote text that has \": \" in it")
            }
        }))
    }

    pub fn is_map(&self) -> bool {
        matches!(self.node.value, Value::Map(_))
    }

    pub fn is_list(&self) -> bool {
        matches!(self.node.value, Value::List(_))
    }

    pub fn is_null(&self) -> bool {
        matches!(self.node.value, Value::Null)
    }

    /// What was typed, if it has no quotes round it.
    pub fn bare(&self) -> Option<&'a str> {
        match &self.node.value {
            Value::Text { text, bare: true } => Some(text),
            _ => None,
        }
    }

    fn child(&self, entry: &'a Entry) -> Self {
        let separator = if self.path.is_empty() { "" } else { "." };
        Self { node: &entry.node, path: format!("{}{separator}{}", self.path, entry.name), ..*self }
    }

    fn map(&self) -> Result<&'a [Entry]> {
        match &self.node.value {
            Value::Map(entries) => Ok(entries),
            Value::Null => Ok(&[]),
            _ => self.wrong_type("a mapping, as in `key: value`"),
        }
    }

    /// `None` if it is absent or empty.
    pub fn get(&self, name: &str) -> Result<Option<Self>> {
        Ok(self.declared(name)?.filter(|key| !key.is_null()))
    }

    /// `None` only if it is absent.
    pub fn declared(&self, name: &str) -> Result<Option<Self>> {
        let entry = self.map()?.iter().find(|entry| entry.name == name);
        Ok(entry.inspect(|entry| entry.asked_for.set(true)).map(|entry| self.child(entry)))
    }

    pub fn require(&self, name: &str) -> Result<Self> {
        self.get(name)?.ok_or_else(|| self.error(format!("`{name}` is missing")))
    }

    pub fn entries(&self) -> Result<Vec<(&'a str, Self)>> {
        let entries = self.map()?.iter().inspect(|entry| entry.asked_for.set(true));
        Ok(entries.map(|entry| (&*entry.name, self.child(entry))).collect())
    }

    pub fn items(&self) -> Result<Vec<Self>> {
        match &self.node.value {
            Value::List(items) if items.len() > LONGEST_LIST => {
                Err(self.error(format!("this list is longer than the limit of {LONGEST_LIST} items")))
            }
            Value::List(items) => Ok(items.iter().map(|node| Self { node, ..self.clone() }).collect()),
            _ => self.wrong_type("a list, with \"- \" before each item"),
        }
    }

    /// Empty if absent.
    pub fn list(&self, name: &str) -> Result<Vec<Self>> {
        self.get(name)?.map_or(Ok(Vec::new()), |list| list.items())
    }

    /// With its variables filled in.
    pub fn text(&self) -> Result<String> {
        let Value::Text { text, .. } = &self.node.value else { return self.wrong_type("text") };
        if lookalikes::are_in(text) {
            self.note(format!("this {}; retype it if that is a slip", lookalikes::REMARK));
        }
        let filled = self.document.variables.fill(text, &Default::default());
        let (text, warnings) = filled.map_err(|error| self.error(error))?;
        warnings.into_iter().for_each(|warning| self.note(warning));
        Ok(text)
    }

    pub fn texts(&self) -> Result<Vec<String>> {
        self.items()?.iter().map(Self::text).collect()
    }

    /// `None` if it is absent or comes to nothing.
    pub fn text_of(&self, name: &str) -> Result<Option<String>> {
        Ok(self.get(name)?.map(|key| key.text()).transpose()?.filter(|text| !text.is_empty()))
    }

    /// `text` is this key's value, or made from it.
    pub fn parse<T: FromStr<Err: Display>>(&self, text: &str) -> Result<T> {
        text.parse().map_err(|error| self.error(error))
    }

    pub fn parsed<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>> {
        self.text_of(name)?.map(|text| self.require(name)?.parse(&text)).transpose()
    }

    pub fn flag(&self, name: &str) -> Result<Option<bool>> {
        let read = |text: String| match &*text.to_ascii_lowercase() {
            "true" | "yes" | "y" | "on" => Ok(true),
            "false" | "no" | "n" | "off" => Ok(false),
            _ => Err(self.require(name)?.error("this takes true or false")),
        };
        self.text_of(name)?.map(read).transpose()
    }

    /// The names in a list, or the keys of a mapping with what is below each.
    pub fn names(&self, name: &str) -> Result<Vec<(String, Self)>> {
        match self.get(name)? {
            Some(map) if map.is_map() => {
                Ok(map.entries()?.into_iter().map(|(n, key)| (n.into(), key)).collect())
            }
            _ => self.list(name)?.into_iter().map(|item| Ok((item.text()?, item))).collect(),
        }
    }

    /// The outermost keys below this one that nobody asked for. Each is returned once.
    pub fn left_over(&self) -> Vec<(&'a str, Self)> {
        match &self.node.value {
            Value::Null | Value::Text { .. } => Vec::new(),
            Value::List(items) => {
                items.iter().flat_map(|node| Self { node, ..self.clone() }.left_over()).collect()
            }
            Value::Map(entries) => {
                let below = |entry: &'a Entry| {
                    let key = self.child(entry);
                    if entry.asked_for.replace(true) {
                        return key.left_over();
                    }
                    key.pass_over();
                    vec![(&*entry.name, key)]
                };
                entries.iter().flat_map(below).collect()
            }
        }
    }
}

impl Node {
    fn mark_all(&self) {
        match &self.value {
            Value::Null | Value::Text { .. } => {}
            Value::List(items) => items.iter().for_each(Self::mark_all),
            Value::Map(entries) => entries.iter().for_each(|entry| {
                entry.asked_for.set(true);
                entry.node.mark_all();
            }),
        }
    }
}
