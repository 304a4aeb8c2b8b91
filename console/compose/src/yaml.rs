//! YAML as a tree that keeps each value's text and line, with aliases and merge keys resolved.
//!
//! It is built from the parser's events because serde would decide what `010` and `no` are, and forget
//! what was typed.

use std::{
    cell::Cell,
    collections::{HashMap, HashSet},
};

use serde_saphyr::granit_parser::{Event, Options, ParseResult, Parser, ScalarStyle, Span, Tag};

use crate::lookalikes;

const DEEPEST: usize = 32;
/// These two count what an alias stands for each time that it is used.
const MOST_VALUES: usize = 50_000;
const MOST_BYTES: usize = 4 << 20;

#[derive(Clone)]
pub struct Node {
    /// Which of the document's files it is from.
    pub source: usize,
    pub line: usize,
    pub value: Value,
    pub rule: Rule,
}

/// What a value does to the one that an earlier file has in its place.
#[derive(Clone, Copy, PartialEq)]
pub enum Rule {
    Merge,
    Override,
    Reset,
}

#[derive(Clone)]
pub enum Value {
    Null,
    /// `bare`: with no quotes, so compose may take it for a number.
    Text {
        text: String,
        bare: bool,
    },
    List(Vec<Node>),
    Map(Vec<Entry>),
    /// From several files, earliest first, for a key that each may write as a list or as a mapping.
    Layers(Vec<Node>),
}

#[derive(Clone)]
pub struct Entry {
    pub name: String,
    pub node: Node,
    pub asked_for: Cell<bool>,
}

impl Node {
    /// With all that is below it.
    pub fn count(&self) -> usize {
        1 + match &self.value {
            Value::Null => 0,
            Value::Text { text, .. } => text.len() / 64,
            Value::List(items) | Value::Layers(items) => items.iter().map(Self::count).sum(),
            Value::Map(entries) => {
                entries.iter().map(|entry| entry.name.len() / 64 + entry.node.count()).sum()
            }
        }
    }

    pub fn get(&self, name: &str) -> Option<&Self> {
        let Value::Map(entries) = &self.value else { return None };
        entries.iter().find(|entry| entry.name == name).map(|entry| &entry.node)
    }

    pub fn get_mut(&mut self, name: &str) -> Option<&mut Self> {
        let Value::Map(entries) = &mut self.value else { return None };
        entries.iter_mut().find(|entry| entry.name == name).map(|entry| &mut entry.node)
    }

    pub fn remove(&mut self, name: &str) -> Option<Self> {
        let Value::Map(entries) = &mut self.value else { return None };
        Some(entries.remove(entries.iter().position(|entry| entry.name == name)?).node)
    }
}

pub struct Mistake {
    pub line: usize,
    pub message: String,
}

fn mistake<T>(line: usize, message: impl Into<String>) -> Result<T, Mistake> {
    Err(Mistake { line, message: message.into() })
}

pub fn parse(text: &str, source: usize) -> Result<Node, Mistake> {
    let mut options = Options::default();
    options.set_emit_comments(false);
    // As compose's parser has it.
    options.block_scalar_eof_without_line_feed = true;
    let events = Parser::new_from_str_with_options(text, options);
    let mut builder = Builder { text, source, events, anchors: HashMap::new(), values: 0, bytes: 0 };

    let mut root = Node { source, line: 1, value: Value::Null, rule: Rule::Merge };
    loop {
        let (event, span) = builder.next()?;
        if matches!(event, Event::StreamEnd { .. }) {
            return Ok(root);
        }
        if event.is_node() {
            let document = builder.node(event, span, 0)?;
            match (&root.value, &document.value) {
                (Value::Null, _) => root = document,
                (_, Value::Null) => {}
                _ => {
                    return mistake(
                        document.line,
                        "a second document starts here; give it a file of its own, and name both",
                    );
                }
            }
        }
    }
}

struct Builder<'a, Events> {
    text: &'a str,
    source: usize,
    events: Events,
    anchors: HashMap<usize, Node>,
    values: usize,
    bytes: usize,
}

impl<'a, Events: Iterator<Item = ParseResult<'a>>> Builder<'a, Events> {
    fn next(&mut self) -> Result<(Event<'a>, Span), Mistake> {
        match self.events.next() {
            Some(Ok(event)) => Ok(event),
            Some(Err(error)) => {
                let (mut line, mut hint) = (error.marker().line(), String::new());
                let mut onward = self.text.lines().skip(line.saturating_sub(1));
                // A line that is misread often breaks only the next.
                let mut nearby = (1..).zip(self.text.lines()).take(line).skip(line.saturating_sub(2));
                if let Some((number, _)) = nearby.find(|(_, text)| lookalikes::are_in(text)) {
                    hint = format!("; line {number} {}", lookalikes::REMARK);
                } else if error.info().contains("tab") {
                    // The parser may point at the value before the tab.
                    line += onward.position(|text| text.contains('\t')).unwrap_or_default();
                    hint = "; indent with spaces".into();
                }
                mistake(line, format!("this is not valid YAML: {}{hint}", error.info()))
            }
            None => mistake(self.text.lines().count(), "the file ends too soon"),
        }
    }

    fn node(&mut self, event: Event<'a>, span: Span, depth: usize) -> Result<Node, Mistake> {
        let (line, anchor) = (span.start.line(), event.anchor_id());
        let mut rule = match event
            .tag()
            .filter(|tag| !is_plain_tag(tag))
            .map(|tag| tag.original().to_string())
            .as_deref()
        {
            None => Rule::Merge,
            Some("!override") => Rule::Override,
            Some("!reset") => Rule::Reset,
            Some(tag) => {
                return mistake(line, format!("there is no tag {tag}; compose has !reset and !override"));
            }
        };
        self.count(line, depth, event.scalar().map_or(0, |(text, _)| text.len()))?;
        let value = match event {
            Event::Scalar { value, style, tag, .. } => {
                let bare = matches!(style, ScalarStyle::Plain { .. })
                    && tag.is_none_or(|tag| tag.core_suffix() != Some("str"));
                match &*value {
                    "" | "~" | "null" | "Null" | "NULL" if bare => Value::Null,
                    _ => Value::Text { text: value.into_owned(), bare },
                }
            }
            Event::SequenceStart { .. } => Value::List(self.children(depth)?),
            Event::MappingStart { .. } => Value::Map(entries(self.children(depth)?)?),
            Event::Alias { anchor_id, .. } => {
                let Some(node) = self.anchors.get(&anchor_id).cloned() else {
                    return mistake(line, "this alias is inside the value that it stands for");
                };
                self.count_copy(&node, line, depth)?;
                rule = node.rule;
                node.value
            }
            _ => return mistake(line, "this is not valid YAML: a value is missing"),
        };
        let node = Node { source: self.source, line, value, rule };
        self.anchors.extend(anchor.map(|anchor| (anchor, node.clone())));
        Ok(node)
    }

    fn children(&mut self, depth: usize) -> Result<Vec<Node>, Mistake> {
        let mut children = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd { .. } | Event::MappingEnd { .. }, _) => return Ok(children),
                (event, span) => children.push(self.node(event, span, depth + 1)?),
            }
        }
    }

    fn count(&mut self, line: usize, depth: usize, bytes: usize) -> Result<(), Mistake> {
        self.values += 1;
        self.bytes += bytes;
        if depth > DEEPEST {
            return mistake(line, format!("this is nested deeper than the limit of {DEEPEST} levels"));
        }
        if self.values > MOST_VALUES || self.bytes > MOST_BYTES {
            let limit = format!("{MOST_VALUES} values and {} MiB", MOST_BYTES >> 20);
            return mistake(line, format!("with its aliases, the file is larger than the limit of {limit}"));
        }
        Ok(())
    }

    fn count_copy(&mut self, node: &Node, line: usize, depth: usize) -> Result<(), Mistake> {
        match &node.value {
            Value::Null => self.count(line, depth, 0),
            Value::Text { text, .. } => self.count(line, depth, text.len()),
            Value::List(items) | Value::Layers(items) => {
                self.count(line, depth, 0)?;
                items.iter().try_for_each(|item| self.count_copy(item, line, depth + 1))
            }
            Value::Map(entries) => {
                self.count(line, depth, entries.iter().map(|entry| entry.name.len()).sum())?;
                entries.iter().try_for_each(|entry| self.count_copy(&entry.node, line, depth + 1))
            }
        }
    }
}

fn is_plain_tag(tag: &Tag) -> bool {
    matches!(tag.core_suffix(), Some("str" | "int" | "float" | "bool" | "null" | "map" | "seq"))
}

/// Pairs up keys and values. A mapping's own keys win over merged ones, and an earlier merge over a later.
fn entries(children: Vec<Node>) -> Result<Vec<Entry>, Mistake> {
    let (mut own, mut merged, mut names) = (Vec::new(), Vec::new(), HashSet::new());
    let mut children = children.into_iter();
    while let (Some(Node { line, value: key, .. }), Some(node)) = (children.next(), children.next()) {
        let Value::Text { text: name, bare } = key else {
            return mistake(line, "a key must be text; if this is one value, put it in quotes");
        };
        if bare && lookalikes::are_in(&name) {
            return mistake(line, format!("this key {}; retype it", lookalikes::REMARK));
        }
        if !names.insert(name.clone()) {
            return mistake(line, format!("{name:?} is set twice; remove one"));
        }
        if name != "<<" || !bare {
            own.push(Entry { name, node: Node { line, ..node }, asked_for: Cell::new(false) });
            continue;
        }
        let sources = match node.value {
            Value::List(items) => items.into_iter().map(|item| item.value).collect(),
            one => vec![one],
        };
        for source in sources {
            let Value::Map(entries) = source else {
                return mistake(line, "<< takes a mapping or a list of them, as in `<<: *defaults`");
            };
            merged.extend(entries);
        }
    }
    merged.retain(|entry: &Entry| names.insert(entry.name.clone()));
    merged.append(&mut own);
    Ok(merged)
}
