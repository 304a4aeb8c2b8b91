//! Two specs, field by field.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use mcp_proto::{
    names::or_empty,
    spec::ServiceSpec,
    v1::{self, FieldChange, FileContents},
};
use serde_json::Value;
use similar::{
    ChangeTag,
    algorithms::{Capture, myers},
};

/// Of each side of a file's difference.
const MOST_LINES: usize = 40;

/// A component, or nothing for the service, and a field of it.
type Field = (String, String);

fn text(value: &Value) -> Option<String> {
    let joined = match value {
        Value::Null | Value::Bool(false) => return None,
        Value::String(text) => return Some(text.clone()),
        Value::Array(items) if items.iter().all(Value::is_string) && !items.is_empty() => {
            value.to_string().replace("\",\"", "\", \"")
        }
        Value::Array(items) => Vec::from_iter(items.iter().filter_map(text)).join("; "),
        Value::Object(fields) => {
            Vec::from_iter(fields.iter().filter_map(|(key, it)| Some(format!("{key}={}", text(it)?))))
                .join(" ")
        }
        Value::Bool(true) | Value::Number(_) => value.to_string(),
    };
    Some(joined).filter(|joined| !joined.is_empty())
}

fn flatten(component: &str, table: &Value, into: &mut BTreeMap<Field, String>) {
    let fields = table.as_object().into_iter().flatten();
    for (key, value) in fields.filter(|(key, _)| !["name", "components", "files"].contains(&key.as_str())) {
        let inner = match value.as_object() {
            Some(inner) => inner.iter().map(|(name, value)| (format!("{key}.{name}"), value)).collect(),
            // For these two, false is not the same as leaving the key out.
            None if value == false && ["init", "image_health"].contains(&key.as_str()) => {
                into.insert((component.to_owned(), key.trim_start_matches("image_").into()), "false".into());
                continue;
            }
            None => vec![(key.clone(), value)],
        };
        into.extend(
            inner
                .into_iter()
                .filter_map(|(field, value)| Some(((component.to_owned(), field), text(value)?))),
        );
    }
}

fn fields(spec: Option<&ServiceSpec>) -> BTreeMap<Field, String> {
    let (whole, mut fields) = (serde_json::to_value(spec).unwrap_or_default(), BTreeMap::new());
    flatten("", &whole, &mut fields);
    for component in whole["components"].as_array().into_iter().flatten() {
        flatten(component["name"].as_str().unwrap_or_default(), component, &mut fields);
    }
    fields
}

fn files(spec: Option<&ServiceSpec>) -> BTreeMap<Field, &FileContents> {
    let mut files = BTreeMap::new();
    for component in spec.into_iter().flat_map(|spec| &spec.components) {
        for (path, mounted) in &component.files {
            for (name, file) in &mounted.entries {
                let slash = if name.is_empty() || path.ends_with('/') { "" } else { "/" };
                files.insert((component.name.to_string(), format!("files.{path}{slash}{name}")), file);
            }
        }
    }
    files
}

fn summary(file: &FileContents) -> String {
    let (bytes, digest) = (file.data.len(), mcp_proto::spec::digest(&file.data));
    format!("{bytes} bytes ({}){}", &digest[..8], if file.executable { ", executable" } else { "" })
}

/// The lines that go, and those that come, each with its number.
fn lines(before: &FileContents, after: &FileContents) -> Option<[String; 2]> {
    let (old, new) = (str::from_utf8(&before.data).ok()?, str::from_utf8(&after.data).ok()?);
    let [old, new] = [old, new].map(|text| Vec::from_iter(text.split_inclusive('\n')));
    // `TextDiff` would link every algorithm, which is a megabyte of code.
    let (mut diff, deadline) = (Capture::new(), Instant::now() + Duration::from_millis(200));
    let Ok(()) = myers::diff_deadline(&mut diff, &old, 0..old.len(), &new, 0..new.len(), Some(deadline));
    let side = |tag| {
        let changes = diff.ops().iter().flat_map(|op| op.iter_changes(&old, &new));
        let mut changed = changes.filter(|change| change.tag() == tag).map(|change| {
            let number = change.old_index().or(change.new_index()).unwrap_or_default() + 1;
            format!(
                "{number}: {}",
                change.value().trim_end_matches('\n').chars().take(200).collect::<String>()
            )
        });
        let shown = Vec::from_iter(changed.by_ref().take(MOST_LINES)).join("\n");
        match changed.count() {
            0 => shown,
            more => format!("{shown}\nand {more} more lines"),
        }
    };
    (old != new).then(|| [side(ChangeTag::Delete), side(ChangeTag::Insert)])
}

/// By field, what a definition has if it leaves the key out.
fn defaults() -> BTreeMap<String, String> {
    const REQUIRED: &str = "image";
    let component = v1::ComponentSpec { name: "any".into(), image: "any".into(), ..Default::default() };
    let least = v1::ServiceSpec { name: "any".into(), components: vec![component], ..Default::default() };
    let fields = fields(ServiceSpec::try_from(least).ok().as_ref()).into_iter();
    fields.map(|((_, field), value)| (field, value)).filter(|(field, _)| field != REQUIRED).collect()
}

/// A component that comes or goes is shown less what every component has by default.
pub fn between(before: Option<&ServiceSpec>, after: &ServiceSpec) -> Vec<FieldChange> {
    let defaults = defaults();
    let mut changes = BTreeMap::new();
    let (old, new) = (fields(before), fields(Some(after)));
    for place in BTreeSet::from_iter(old.keys().chain(new.keys())) {
        match (old.get(place), new.get(place)) {
            (Some(only), None) | (None, Some(only)) if defaults.get(&place.1) == Some(only) => {}
            (was, is) if was != is => drop(changes.insert(place.clone(), (was.cloned(), is.cloned()))),
            _ => {}
        }
    }
    let (old, new) = (files(before), files(Some(after)));
    for place in BTreeSet::from_iter(old.keys().chain(new.keys()))
        .into_iter()
        .filter(|it| old.get(*it) != new.get(*it))
    {
        let (was, is) = (old.get(place).copied(), new.get(place).copied());
        let sides =
            was.zip(is).and_then(|(was, is)| lines(was, is)).map(|[gone, come]| (Some(gone), Some(come)));
        changes.insert(place.clone(), sides.unwrap_or((was.map(summary), is.map(summary))));
    }
    changes
        .into_iter()
        .map(|((component, field), (before, after))| FieldChange { component, field, before, after })
        .collect()
}

/// For lists that viewers read, so it has the names of fields and no value but an image's tag or a count.
pub fn in_brief(before: Option<&ServiceSpec>, after: &ServiceSpec) -> String {
    const MOST_NAMED: usize = 3;
    let Some(before) = before else { return or_empty(after.components.first().map(|it| it.version())) };
    let (mut versions, mut others) = (Vec::new(), Vec::new());
    for new in &after.components {
        let name = if after.components.len() > 1 { format!("{} ", new.name) } else { String::new() };
        match before.component(&new.name) {
            Some(old) if old.version() != new.version() => {
                versions.push(format!("{name}{} → {}", old.version(), new.version()))
            }
            Some(_) => {}
            None => others.push(format!("+{}", new.name)),
        }
    }
    others.extend(
        before
            .components
            .iter()
            .filter(|old| after.component(&old.name).is_none())
            .map(|old| format!("-{}", old.name)),
    );
    let (old, new) = (fields(Some(before)), fields(Some(after)));
    let stays = |component: &str| {
        component.parse().map_or(true, |name| before.component(&name).and(after.component(&name)).is_some())
    };
    for (_, field) in
        old.keys().chain(new.keys()).filter(|place| old.get(place) != new.get(place) && stays(&place.0))
    {
        let word = match field.as_str() {
            "image" if !versions.is_empty() => continue,
            "replicas" => format!("replicas {} → {}", before.replicas, after.replicas),
            field => field.split('.').next().unwrap_or(field).to_owned(),
        };
        others.extend(Some(word).filter(|word| !others.contains(word)));
    }
    others.extend((files(Some(before)) != files(Some(after))).then(|| "files".into()));
    let more = others.split_off(others.len().min(MOST_NAMED)).len();
    others.extend((more > 0).then(|| format!("{more} more")));
    let rest = if others.is_empty() { String::new() } else { format!(" ({})", others.join(", ")) };
    (versions.join(", ") + &rest).trim_start().into()
}
