//! Changing one value of a definition, and leaving its comments and layout as they are.

use std::str::FromStr;

use anyhow::{Context, Result, bail};
use mcp_proto::{files::BOM, names::ComponentName, spec::Replicas};
use toml_edit::{DocumentMut, InlineTable, Item, TableLike, Value};

#[derive(Debug, Clone, PartialEq)]
pub enum Setting {
    Replicas(Replicas),
    /// `image`, `memory` or `cpus`.
    Key(&'static str, String),
    /// `None` removes it.
    Variable(String, Option<String>),
}

impl FromStr for Setting {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (key, value) = text.split_once('=').map_or((text, None), |(key, value)| (key, Some(value)));
        let (key, plain) = (key.trim(), ["image", "memory", "cpus"].into_iter().find(|it| *it == key.trim()));
        Ok(match (key.strip_prefix("env.").filter(|name| !name.is_empty()), plain, value) {
            (Some(name), _, Some(value)) => Self::Variable(name.into(), Some(value.into())),
            (Some(name), _, None) if name.len() > 1 && name.ends_with('-') => {
                Self::Variable(name[..name.len() - 1].into(), None)
            }
            (None, Some(key), Some(value)) if !value.trim().is_empty() => Self::Key(key, value.trim().into()),
            (None, None, Some(value)) if key == "replicas" => Self::replicas(value)?,
            _ => {
                return Err(
                    "write image=IMAGE, env.NAME=VALUE, memory=SIZE or cpus=N, or env.NAME- to remove one"
                        .into(),
                );
            }
        })
    }
}

impl Setting {
    /// As a plan names it.
    pub fn field(&self) -> String {
        match self {
            Self::Replicas(_) => "replicas".into(),
            Self::Key(key, _) => (*key).into(),
            Self::Variable(name, _) => format!("env.{name}"),
        }
    }

    pub fn replicas(text: &str) -> Result<Self, String> {
        match text.trim().parse() {
            Ok(0) => Err("a service has one copy or more; for none, stop it".into()),
            Ok(count) => Ok(Self::Replicas(Replicas::Count(count))),
            Err(_) if text.trim().eq_ignore_ascii_case("all") => Ok(Self::Replicas(Replicas::All)),
            Err(_) => Err(format!("{text:?} is not a number of copies, nor \"all\"")),
        }
    }
}

/// A comment after the old value stays.
fn put(table: &mut dyn TableLike, key: &str, mut value: Value) {
    match table.get_mut(key).and_then(Item::as_value_mut) {
        Some(old) => {
            *value.decor_mut() = old.decor().clone();
            *old = value;
        }
        None => drop(table.insert(key, value.into())),
    }
}

fn set_variable(component: &mut dyn TableLike, name: &str, value: Option<&str>) -> Result<()> {
    let env = component.entry("env").or_insert(InlineTable::new().into());
    if let Some(list) = env.as_array_mut() {
        let place = list
            .iter()
            .position(|it| it.as_str().and_then(|it| it.split_once('=')).is_some_and(|(it, _)| it == name));
        match (place, value) {
            (Some(place), Some(value)) => drop(list.replace(place, format!("{name}={value}"))),
            (None, Some(value)) => list.push(format!("{name}={value}")),
            (Some(place), None) => drop(list.remove(place)),
            (None, None) => bail!("it has no variable {name}"),
        }
        return Ok(());
    }
    let table = env.as_table_like_mut().context("its `env` is neither a table nor a list")?;
    let count = table.len();
    match value {
        Some(value) => put(table, name, value.into()),
        None => drop(table.remove(name).with_context(|| format!("it has no variable {name}"))?),
    }
    let has_grown_or_shrunk = table.len() != count;
    env.as_inline_table_mut().filter(|_| has_grown_or_shrunk).into_iter().for_each(InlineTable::fmt);
    Ok(())
}

fn component<'a>(
    document: &'a mut DocumentMut,
    named: Option<&ComponentName>,
) -> Result<&'a mut dyn TableLike> {
    let mut all: Vec<&mut dyn TableLike> = match document.get_mut("components") {
        Some(Item::ArrayOfTables(tables)) => tables.iter_mut().map(|it| it as _).collect(),
        Some(Item::Value(Value::Array(items))) => {
            items.iter_mut().filter_map(Value::as_inline_table_mut).map(|it| it as _).collect()
        }
        _ => Vec::new(),
    };
    let names = Vec::from_iter(
        all.iter().map(|it| it.get("name").and_then(Item::as_str).unwrap_or_default().to_owned()),
    );
    let place = match named {
        Some(named) => names.iter().position(|name| name == named.as_str()),
        None => (all.len() == 1).then_some(0),
    };
    Ok(all.swap_remove(place.with_context(|| {
        format!("name one of its components, as SERVICE/COMPONENT: {}", names.join(", "))
    })?))
}

pub fn apply(text: &str, named: Option<&ComponentName>, settings: &[Setting]) -> Result<String> {
    if settings.is_empty() {
        return Ok(text.into());
    }
    let body = text.trim_start_matches(BOM);
    let mut document: DocumentMut = body.parse()?;
    for setting in settings {
        match setting {
            Setting::Replicas(Replicas::All) => put(document.as_table_mut(), "replicas", "all".into()),
            Setting::Replicas(Replicas::Count(count)) => {
                put(document.as_table_mut(), "replicas", i64::from(*count).into())
            }
            Setting::Key(key, value) => put(component(&mut document, named)?, key, value.into()),
            Setting::Variable(name, value) => {
                set_variable(component(&mut document, named)?, name, value.as_deref())?
            }
        }
    }
    let mut edited = document.to_string();
    if body.contains("\r\n") {
        edited = edited.replace("\r\n", "\n").replace('\n', "\r\n");
    }
    Ok(format!("{}{edited}", &text[..text.len() - body.len()]))
}

#[cfg(test)]
#[test]
fn only_the_value_changes() {
    let set = |text: &str, component: Option<&str>, settings: &[&str]| {
        let settings = Vec::from_iter(settings.iter().map(|it| it.parse().unwrap()));
        apply(text, component.map(|it| it.parse().unwrap()).as_ref(), &settings)
            .map_err(|error| error.to_string())
    };
    let text = "\u{feff}name = 'a'\r\n\r\n[[components]] # front\r\nname = 'web'\r\nimage   = 'a:1' # pinned\r\nenv = ['A=1', 'B=2']\r\n\r\n[[components]]\r\nname = 'db'\r\n";
    assert_eq!(
        set(text, Some("web"), &["image=a:2", "env.A=x=\u{e9}"]).unwrap(),
        text.replace("'a:1'", "\"a:2\"").replace("'A=1'", "\"A=x=\u{e9}\"")
    );
    assert_eq!(set(text, None, &["replicas=2"]).unwrap(), text.replace("'a'\r\n", "'a'\r\nreplicas = 2\r\n"));
    assert_eq!(
        set(text, Some("db"), &["env.a.b=", "env.C=1", "env.C-"]).unwrap(),
        format!("{text}env = {{ \"a.b\" = \"\" }}\r\n")
    );
    assert!(set(text, None, &["image=a:2"]).unwrap_err().ends_with("web, db"));
    assert_eq!(set(text, Some("web"), &["env.Z-"]).unwrap_err(), "it has no variable Z");
}
