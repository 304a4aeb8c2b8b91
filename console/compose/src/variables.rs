//! `$NAME`, `${NAME}` and `${NAME:-default}` with its kin.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use anyhow::{Context, Result, bail, ensure};

const DEEPEST: usize = 16;
/// Of all text that one import handles. Variables that are made of variables can double with each line.
const MOST_BYTES: usize = 16 << 20;
const MALFORMED: &str = "write a variable as ${NAME} or ${NAME:-default}, and a dollar sign as $$";

pub const UNSET: &str = "not set, so it stands for nothing; a dollar sign is $$";

pub type Values = BTreeMap<String, String>;

#[derive(Clone)]
pub struct Variables {
    values: Rc<Values>,
    /// Shared by all copies.
    room: Rc<Cell<usize>>,
}

impl Variables {
    pub fn new(values: Values) -> Self {
        Self { values: values.into(), room: Cell::new(MOST_BYTES).into() }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    /// Those that are set already win.
    pub fn add(&mut self, mut values: Values) {
        values.extend(Values::clone(&self.values));
        self.values = values.into();
    }

    pub fn spend<'t>(&self, text: &'t str) -> Result<&'t str> {
        let room = self.room.get().checked_sub(text.len()).with_context(|| {
            format!("with variables filled in, the text is larger than the limit of {} MiB", MOST_BYTES >> 20)
        })?;
        self.room.set(room);
        Ok(text)
    }

    /// The text, and the variables in it that are not set. `others` are looked in last.
    pub fn fill(&self, text: &str, others: &Values) -> Result<(String, BTreeSet<String>)> {
        let mut filler = Filler { variables: self, others, unset: BTreeSet::new() };
        Ok((filler.fill(text, 0)?, filler.unset))
    }
}

struct Filler<'a> {
    variables: &'a Variables,
    others: &'a Values,
    unset: BTreeSet<String>,
}

impl Filler<'_> {
    fn fill(&mut self, mut rest: &str, depth: usize) -> Result<String> {
        ensure!(depth <= DEEPEST, "variables are nested deeper than the limit of {DEEPEST} levels");
        let mut filled = String::new();
        while let Some((before, after)) = rest.split_once('$') {
            let (value, length) = match (after.strip_prefix('{'), name_length(after)) {
                (Some(inside), _) => {
                    let end = closing_brace(inside).context(MALFORMED)?;
                    (self.value(&inside[..end], depth)?, end + 2)
                }
                (None, 0) => ("$".into(), usize::from(after.starts_with('$'))),
                (None, length) => (self.value(&after[..length], depth)?, length),
            };
            filled.extend([self.variables.spend(before)?, self.variables.spend(&value)?]);
            rest = &after[length..];
        }
        Ok(filled + self.variables.spend(rest)?)
    }

    fn value(&mut self, expression: &str, depth: usize) -> Result<String> {
        let (name, rule) = expression.split_at(name_length(expression));
        ensure!(!name.is_empty(), MALFORMED);
        let value = self.variables.get(name).or(self.others.get(name).map(String::as_str));
        if rule.is_empty() {
            if value.is_none() {
                self.unset.insert(name.into());
            }
            return Ok(value.unwrap_or_default().into());
        }
        let (rule, value) = match rule.strip_prefix(':') {
            Some(rule) => (rule, value.filter(|value| !value.is_empty())),
            None => (rule, value),
        };
        match (rule.split_at_checked(1), value) {
            (Some(("-" | "?", _)), Some(value)) => Ok(value.into()),
            (Some(("-", text)), None) | (Some(("+", text)), Some(_)) => self.fill(text, depth + 1),
            (Some(("+", _)), None) => Ok(String::new()),
            (Some(("?", text)), None) => {
                let why =
                    if text.is_empty() { text.into() } else { format!(" ({})", self.fill(text, depth + 1)?) };
                bail!("${name} needs a value{why}; set it in the environment or in .env")
            }
            _ => bail!(MALFORMED),
        }
    }
}

fn name_length(text: &str) -> usize {
    if text.starts_with(|it: char| it.is_ascii_digit()) {
        return 0;
    }
    text.bytes().take_while(|byte| byte.is_ascii_alphanumeric() || *byte == b'_').count()
}

fn closing_brace(text: &str) -> Option<usize> {
    let mut open = 1;
    text.bytes().position(|byte| {
        open += i32::from(byte == b'{') - i32::from(byte == b'}');
        open == 0
    })
}
