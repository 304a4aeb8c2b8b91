//! `environment` and `env_file`, and the other keys that take `NAME=value`.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::Result;

use crate::{
    document::Key,
    env_file::{self, Format},
    numbers,
    variables::Values,
};

/// Each value, and the key that set it.
pub type Assignments<'a> = BTreeMap<String, (String, Key<'a>)>;

pub fn read<'a>(service: &Key<'a>) -> Result<Assignments<'a>> {
    let mut from_files = Assignments::new();
    if let Some(key) = service.get("env_file")? {
        let own = self::values(&assign(service, "environment", Assignments::new())?);
        let (mut values, mut seen) = (Values::new(), Vec::new());
        for item in service.one_or_more("env_file")? {
            read_file(&item, &own, &mut values, &mut seen)?;
        }
        from_files.extend(values.into_iter().map(|(name, value)| (name, (value, key.clone()))));
    }
    assign(service, "environment", from_files)
}

/// The file's lines may use `own`, the service's other variables. A file counts where it is first named.
fn read_file(item: &Key, own: &Values, values: &mut Values, seen: &mut Vec<PathBuf>) -> Result<()> {
    let (path, required, format) = match item.is_map() {
        true => (item.require("path")?.text()?, item.flag("required")?, item.text_of("format")?),
        false => (item.text()?, None, None),
    };
    let format = match format.as_deref() {
        None => Format::Compose,
        Some("raw") => Format::Raw,
        Some(other) => return Err(item.error(format!("the only `format` is raw, not {other:?}"))),
    };
    let file = item.resolve(&path);
    if !seen.contains(&file) && (required != Some(false) || file.exists()) {
        seen.push(file.clone());
        let mut variables = item.variables().clone();
        variables.add(own.clone());
        let warnings = env_file::read(&file, format, &variables, values);
        for it in warnings.map_err(|error| item.error(format!("{error:#}")))? {
            item.document.add_note(it.weight, &file, it.line, it.subject, it.message);
        }
    }
    Ok(())
}

/// Lays a mapping, or a list of `NAME=value`, over `all`. A lone name takes its value from the shell or `.env`.
pub fn assign<'a>(parent: &Key<'a>, name: &str, mut all: Assignments<'a>) -> Result<Assignments<'a>> {
    parent.layers(name)?.iter().try_for_each(|layer| assign_layer(layer, &mut all))?;
    Ok(all)
}

fn assign_layer<'a>(layer: &Key<'a>, all: &mut Assignments<'a>) -> Result<()> {
    let is_map = layer.is_map();
    for (text, key) in layer.members()?.into_iter().filter(|(text, _)| !text.is_empty()) {
        let (name, value) = match text.split_once('=') {
            Some((name, value)) if !is_map => (name, Some(value.to_owned())),
            _ => (&*text, (is_map && !key.is_null()).then(|| scalar(&key)).transpose()?),
        };
        if name.is_empty() || name.contains(|it: char| it == '=' || it.is_whitespace() || it.is_control()) {
            return Err(key.error("write `NAME: value` or `- NAME=value`, with no space in the name"));
        }
        let variables = key.variables();
        let outside = variables.get(name).filter(|_| value.is_none()).map(|it| variables.spend(it));
        match value.or(outside.transpose().map_err(|error| key.error(error))?.map(Into::into)) {
            Some(value) => drop(all.insert(name.into(), (value, key))),
            None => {
                key.named(name)
                    .remark("no value here, in the environment or in .env, so left out as in compose");
                all.remove(name);
            }
        }
    }
    Ok(())
}

/// What the container got from compose, which respells numbers that have no quotes.
fn scalar(key: &Key) -> Result<String> {
    let Some(typed) = key.bare() else { return key.text() };
    if ["True", "TRUE", "False", "FALSE"].contains(&typed) {
        return Ok(typed.to_ascii_lowercase());
    }
    if let Some(number) = numbers::respelled(typed).filter(|number| number != typed) {
        key.remark("compose reads this as a number and spells it another way, as is done here; quotes keep it as typed");
        return Ok(number);
    }
    let is_date = |start: &[u8]| {
        start
            .iter()
            .zip(b"0000-00-00")
            .all(|(it, shape)| it == shape || (it.is_ascii_digit() && *shape == b'0'))
    };
    if typed.as_bytes().get(..10).is_some_and(is_date)
        && matches!(typed.as_bytes().get(10), None | Some(b'T' | b' '))
    {
        key.note("this date is kept as typed; compose spells one like \"2030-01-31 00:00:00 +0000 UTC\"");
    }
    key.text()
}

pub fn values(assignments: &Assignments) -> Values {
    assignments.iter().map(|(name, (value, _))| (name.clone(), value.clone())).collect()
}
