//! `environment` and `env_file`, and the other keys that take `NAME=value`.

use std::{collections::BTreeMap, path::Path};

use anyhow::Result;

use crate::{
    document::Key,
    env_file::{self, Format},
    variables::Values,
};

/// Each value, and the key that set it.
pub type Assignments<'a> = BTreeMap<String, (String, Key<'a>)>;

pub fn read<'a>(service: &Key<'a>, folder: &Path) -> Result<Assignments<'a>> {
    let mut from_files = Assignments::new();
    if let Some(key) = service.get("env_file")? {
        let mut values = Values::new();
        for item in if key.is_list() { key.items()? } else { vec![key.clone()] } {
            read_file(&item, folder, &mut values)?;
        }
        from_files.extend(values.into_iter().map(|(name, value)| (name, (value, key.clone()))));
    }
    assign(service, "environment", from_files)
}

fn read_file(item: &Key, folder: &Path, values: &mut Values) -> Result<()> {
    let (path, required, format) = match item.is_map() {
        true => (item.require("path")?.text()?, item.flag("required")?, item.text_of("format")?),
        false => (item.text()?, None, None),
    };
    let format = match format.as_deref() {
        None => Format::Compose,
        Some("raw") => Format::Raw,
        Some(other) => return Err(item.error(format!("the only `format` is raw, not {other:?}"))),
    };
    let variables = &item.document.variables;
    let file = crate::paths::resolve(&path, folder, variables);
    if required != Some(false) || file.exists() {
        let warnings = env_file::read(&file, format, variables, values);
        warnings.map_err(|error| item.error(format!("{error:#}")))?.into_iter().for_each(|it| item.note(it));
    }
    Ok(())
}

/// Lays a mapping, or a list of `NAME=value`, over `all`. A lone name takes its value from the shell or `.env`.
pub fn assign<'a>(parent: &Key<'a>, name: &str, mut all: Assignments<'a>) -> Result<Assignments<'a>> {
    let is_map = parent.get(name)?.is_some_and(|key| key.is_map());
    for (text, key) in parent.names(name)? {
        let (name, value) = match text.split_once('=') {
            Some((name, value)) if !is_map => (name, Some(value.to_owned())),
            _ => (&*text, (is_map && !key.is_null()).then(|| scalar(&key)).transpose()?),
        };
        if name.is_empty() || name.contains(|it: char| it == '=' || it.is_whitespace() || it.is_control()) {
            return Err(key.error("write `NAME: value` or `- NAME=value`, with no space in the name"));
        }
        let variables = &key.document.variables;
        let outside = variables.get(name).filter(|_| value.is_none()).map(|it| variables.spend(it));
        match value.or(outside.transpose().map_err(|error| key.error(error))?.map(Into::into)) {
            Some(value) => drop(all.insert(name.into(), (value, key))),
            None => {
                key.note(format!(
                    "{name} has no value here, in the environment or in .env, so it is left out"
                ));
                all.remove(name);
            }
        }
    }
    Ok(all)
}

/// What the container got from compose, which respells numbers that have no quotes.
fn scalar(key: &Key) -> Result<String> {
    let Some(typed) = key.bare() else { return key.text() };
    if ["True", "TRUE", "False", "FALSE"].contains(&typed) {
        return Ok(typed.to_ascii_lowercase());
    }
    if let Some(number) = number(typed).filter(|number| number != typed) {
        key.note("compose reads this as a number and spells it another way, as is done here; quotes keep it as typed");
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

/// As Go reads and prints it.
fn number(typed: &str) -> Option<String> {
    let digits = typed.replace('_', "").to_ascii_lowercase();
    let unsigned = digits.strip_prefix(['+', '-']).unwrap_or(&digits);
    if typed.starts_with('_') || !unsigned.starts_with(|it: char| it.is_ascii_digit() || it == '.') {
        return None;
    }
    let (radix, rest) = [(16, "0x"), (8, "0o"), (2, "0b"), (8, "0")]
        .into_iter()
        .find_map(|(radix, prefix)| Some((radix, unsigned.strip_prefix(prefix)?)))
        .unwrap_or((10, unsigned));
    if let Some(whole) = u64::from_str_radix(rest, radix).ok().filter(|_| !rest.starts_with('+')) {
        return Some(format!("{}{whole}", if digits.starts_with('-') { "-" } else { "" }));
    }
    let real = digits.parse::<f64>().ok().filter(|real| real.is_finite())?;
    let scientific = format!("{real:e}");
    let (mantissa, exponent) = scientific.split_once('e')?;
    let exponent: i32 = exponent.parse().ok()?;
    Some(if (-4..6).contains(&exponent) { real.to_string() } else { format!("{mantissa}e{exponent:+03}") })
}

pub fn values(assignments: &Assignments) -> Values {
    assignments.iter().map(|(name, (value, _))| (name.clone(), value.clone())).collect()
}
