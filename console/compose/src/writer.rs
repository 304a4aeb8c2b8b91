//! TOML as a person would lay it out. Whatever a terminal would obey is escaped, so it can be printed as it is.

use std::fmt::{self, Display};

use mcp_proto::{
    spec::Container,
    text::{is_unprintable, printable},
};

use crate::variables::Values;

const WIDTH: usize = 100;

/// The lines of one table. An empty value writes nothing.
#[derive(Clone, Default, PartialEq)]
pub struct Table {
    keys: String,
    /// Maps too long for a line. They follow the keys, each under its own header.
    long_maps: Vec<(&'static str, String)>,
}

impl Table {
    pub fn bare(&mut self, key: &str, value: Option<impl Display>) {
        self.keys.extend(value.map(|value| format!("{key} = {value}\n")));
    }

    pub fn text(&mut self, key: &str, value: Option<impl Display>) {
        self.bare(key, value.map(|value| quoted(&value.to_string())));
    }

    pub fn list(&mut self, key: &str, values: &[impl Display]) {
        let items: Vec<_> = values.iter().map(|value| quoted(&value.to_string())).collect();
        let mut list = format!("[{}]", items.join(", "));
        if key.len() + list.len() + 3 > WIDTH {
            list = format!("[\n  {},\n]", items.join(",\n  "));
        }
        self.bare(key, (!items.is_empty()).then_some(list));
    }

    pub fn map(&mut self, key: &'static str, values: &Values) {
        let pairs = pairs(values);
        if pairs.len() > 1 && key.len() + pairs.join(", ").len() + 7 > WIDTH {
            self.long_maps.push((key, pairs.join("\n")));
        } else {
            self.inline_map(key, values);
        }
    }

    pub fn inline_map(&mut self, key: &str, values: &Values) {
        self.bare(key, (!values.is_empty()).then(|| format!("{{ {} }}", pairs(values).join(", "))));
    }

    pub fn container(&mut self, container: &Container) {
        self.keys += &mcp_definition::writer::container_keys(container);
    }

    /// `path` is the table's dotted name. Its own header is the caller's to write.
    pub fn under(&self, path: &str) -> impl Display {
        fmt::from_fn(move |f| {
            f.write_str(&self.keys)?;
            self.long_maps.iter().try_for_each(|(key, pairs)| write!(f, "\n[{path}.{key}]\n{pairs}\n"))
        })
    }
}

fn pairs(values: &Values) -> Vec<String> {
    values.iter().map(|(name, value)| format!("{} = {}", key(name), quoted(value))).collect()
}

pub fn key(name: &str) -> String {
    let is_bare = !name.is_empty() && name.chars().all(|it| it.is_ascii_alphanumeric() || "_-".contains(it));
    if is_bare { name.into() } else { quoted(name) }
}

fn quoted(text: &str) -> String {
    let mut quoted = String::from('"');
    for character in text.chars() {
        match character {
            '"' | '\\' | '\n' | '\r' | '\t' => quoted.extend(character.escape_default()),
            _ if is_unprintable(character) => quoted += &format!("\\u{:04X}", u32::from(character)),
            _ => quoted.push(character),
        }
    }
    quoted + "\""
}

/// The first line is wrapped. Later ones are commands, and stay whole.
pub fn comment(text: &str) -> String {
    let mut lines = text.lines().map(printable);
    let mut comment = vec![String::from("#")];
    for word in lines.next().unwrap_or_default().split(' ') {
        match comment.last_mut().filter(|line| line.len() + word.len() < WIDTH) {
            Some(line) => line.extend([" ", word]),
            None => comment.push(format!("#   {word}")),
        }
    }
    comment.extend(lines.map(|line| format!("#     {line}")));
    comment.join("\n") + "\n"
}
