//! Typed access to a compose file. It fills in variables, gathers notes, and remembers which keys were
//! asked for, so that the rest can be named.

use std::{
    cell::RefCell,
    collections::BTreeSet,
    fmt::Display,
    path::{Path, PathBuf},
    str::FromStr,
};

use anyhow::{Error, Result, anyhow, ensure};
use mcp_proto::files;

use crate::{
    lookalikes,
    notes::{Note, Weight},
    paths,
    variables::{UNSET, Values, Variables},
    yaml::{self, Entry, Node, Value},
};

/// Items are compared with each other, so this bounds the time that takes.
const LONGEST_LIST: usize = 2000;
/// These two count a file each time that it is included or extended.
const MOST_FILES: usize = 256;
const MOST_VALUES: usize = 500_000;

/// One reading of a file.
pub struct Source {
    pub file: PathBuf,
    /// What its paths are relative to.
    pub folder: PathBuf,
    pub variables: Variables,
}

/// A project's files, and the notes on them.
pub struct Document {
    folder: PathBuf,
    sources: Vec<Source>,
    values: usize,
    notes: RefCell<BTreeSet<Note>>,
}

impl Document {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), sources: Vec::new(), values: 0, notes: RefCell::default() }
    }

    pub fn read(&mut self, source: Source) -> Result<Node> {
        ensure!(
            self.sources.len() < MOST_FILES,
            "the project reads more than the limit of {MOST_FILES} files"
        );
        let text = files::read_text(&source.file)?;
        let root = yaml::parse(source.variables.spend(&text)?, self.sources.len())
            .map_err(|mistake| anyhow!("{}:{}: {}", source.file.display(), mistake.line, mistake.message))?;
        self.spend(&root)?;
        self.sources.push(source);
        Ok(root)
    }

    pub fn spend(&mut self, copy: &Node) -> Result<()> {
        self.values += copy.count();
        ensure!(
            self.values <= MOST_VALUES,
            "with all that it includes and extends, the project is larger than the limit of {MOST_VALUES} values"
        );
        Ok(())
    }

    /// For each file that has no such variable.
    pub fn define(&mut self, name: &str, value: &str) {
        self.sources.iter_mut().for_each(|it| it.variables.add(Values::from([(name.into(), value.into())])));
    }

    pub fn first_file(&self) -> &Path {
        self.sources.first().map_or(&self.folder, |source| &source.file)
    }

    /// `node` is from one of the files that this has read.
    pub fn key<'a>(&'a self, node: &'a Node, path: &str) -> Key<'a> {
        Key { document: self, node, path: path.into() }
    }

    pub fn add_note(&self, weight: Weight, file: &Path, line: usize, subject: String, message: String) {
        let whole = file.canonicalize().unwrap_or_default();
        let file = whole.strip_prefix(&self.folder).unwrap_or(file).display().to_string();
        self.notes.borrow_mut().insert(Note { weight, file, line, subject, message });
    }

    /// Those since the last call.
    pub fn take_notes(&self) -> BTreeSet<Note> {
        self.notes.take()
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
    fn source(&self) -> &'a Source {
        &self.document.sources[self.node.source]
    }

    pub fn variables(&self) -> &'a Variables {
        &self.source().variables
    }

    /// `path` is written in this key's file.
    pub fn resolve(&self, path: &str) -> PathBuf {
        paths::resolve(path, &self.source().folder, self.variables())
    }

    /// For an item of a list, which has no name of its own in a note.
    pub fn named(&self, name: impl Display) -> Self {
        let end = format!(".{name}");
        Self { path: format!("{}{end}", self.path.strip_suffix(&end).unwrap_or(&self.path)), ..*self }
    }

    /// The same place, with a subject that is better known than its key.
    pub fn about(&self, subject: impl Display) -> Self {
        Self { path: subject.to_string(), ..*self }
    }

    pub fn tell(&self, weight: Weight, message: impl Into<String>) {
        let subject = self.path.strip_prefix("services.").unwrap_or(&self.path).into();
        self.document.add_note(weight, &self.source().file, self.node.line, subject, message.into());
    }

    pub fn warn(&self, message: impl Into<String>) {
        self.tell(Weight::Blocking, message);
    }

    pub fn note(&self, message: impl Into<String>) {
        self.tell(Weight::Change, message);
    }

    pub fn remark(&self, message: impl Into<String>) {
        self.tell(Weight::Remark, message);
    }

    /// Says so, once, for all that is below it.
    pub fn leave(&self, why: impl Display) {
        self.note(format!("not carried over; {why}"));
        self.pass_over();
    }

    /// As [`Self::leave`], for what the stack is likely to need.
    pub fn lose(&self, why: impl Display) {
        self.warn(format!("not carried over; {why}"));
        self.pass_over();
    }

    /// Nothing below it will be named as left over.
    pub fn pass_over(&self) {
        self.node.mark_all();
    }

    pub fn error(&self, message: impl Display) -> Error {
        let separator = if self.path.is_empty() { "" } else { ": " };
        anyhow!("{}:{}: {}{separator}{message}", self.source().file.display(), self.node.line, self.path)
    }

    fn wrong_type<T>(&self, wanted: &str) -> Result<T> {
        Err(self.error(match self.node.value {
            Value::Null => format!("this takes {wanted}, but is empty"),
            Value::Text { .. } => format!("this takes {wanted}, but is text"),
            Value::List(_) | Value::Layers(_) => format!("this takes {wanted}, but is a list"),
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

    /// [`Self::get`], down several keys.
    pub fn below(&self, names: &[&str]) -> Result<Option<Self>> {
        names.iter().try_fold(Some(self.clone()), |key, name| key.map_or(Ok(None), |key| key.get(name)))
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
            self.remark(lookalikes::NOTE);
        }
        let filled = self.variables().fill(text, &Default::default());
        let (text, unset) = filled.map_err(|error| self.error(error))?;
        unset.into_iter().for_each(|name| self.about(format!("${name}")).note(UNSET));
        Ok(text)
    }

    /// As compose reads it: with no quotes, `0755` is octal.
    pub fn number(&self) -> Result<i64> {
        let text = self.bare().and_then(crate::numbers::respelled).map_or_else(|| self.text(), Ok)?;
        text.trim().parse().map_err(|_| self.error("this takes a whole number"))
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

    /// For a key that takes one item or a list of them.
    pub fn one_or_more(&self, name: &str) -> Result<Vec<Self>> {
        self.get(name)?.map_or(Ok(Vec::new()), |key| if key.is_list() { key.items() } else { Ok(vec![key]) })
    }

    /// What each file says for a key that takes a list or a mapping, earliest first.
    pub fn layers(&self, name: &str) -> Result<Vec<Self>> {
        let Some(key) = self.get(name)? else { return Ok(Vec::new()) };
        let Value::Layers(layers) = &key.node.value else { return Ok(vec![key]) };
        Ok(layers.iter().map(|node| Self { node, ..key.clone() }).collect())
    }

    /// The names in this list, or the keys of this mapping with what is below each.
    pub fn members(&self) -> Result<Vec<(String, Self)>> {
        match self.is_map() {
            true if self.map()?.len() > LONGEST_LIST => {
                Err(self.error(format!("this has more than the limit of {LONGEST_LIST} keys")))
            }
            true => Ok(self.entries()?.into_iter().map(|(name, key)| (name.into(), key)).collect()),
            false => self.items()?.into_iter().map(|item| Ok((item.text()?, item))).collect(),
        }
    }

    /// The members of all its layers.
    pub fn names(&self, name: &str) -> Result<Vec<(String, Self)>> {
        Ok(self.layers(name)?.iter().map(Self::members).collect::<Result<Vec<_>>>()?.concat())
    }

    /// The keys of this mapping that nobody has asked for.
    pub fn unasked(&self) -> Result<Vec<Self>> {
        Ok(self
            .map()?
            .iter()
            .filter(|entry| !entry.asked_for.replace(true))
            .map(|entry| self.child(entry))
            .collect())
    }

    /// The outermost keys below this one that nobody asked for. Each is returned once.
    pub fn left_over(&self) -> Vec<(&'a str, Self)> {
        match &self.node.value {
            Value::Null | Value::Text { .. } => Vec::new(),
            Value::List(items) | Value::Layers(items) => {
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
            Value::List(items) | Value::Layers(items) => items.iter().for_each(Self::mark_all),
            Value::Map(entries) => entries.iter().for_each(|entry| {
                entry.asked_for.set(true);
                entry.node.mark_all();
            }),
        }
    }
}
