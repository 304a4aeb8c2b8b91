//! Laying one file's values over another's, as compose does for override files and `extends`.

use std::collections::HashMap;

use crate::yaml::{Entry, Node, Rule, Value};

/// Below these, a mapping's keys are names that the file chose.
const SECTIONS: [&str; 5] = ["services", "volumes", "networks", "secrets", "configs"];

/// `path` is the keys that lead to both. Lists are joined, so of two items for one thing the reader takes the later.
pub fn merge(base: Node, over: Node, path: &[&str]) -> Node {
    if over.rule != Rule::Merge || base.rule == Rule::Reset {
        return over;
    }
    let within = match path {
        [section, _, within @ ..] if SECTIONS.contains(section) => within,
        _ => &[],
    };
    let is_of_names = matches!(within, ["depends_on" | "networks"]);
    let (base, over) = if is_of_names { (as_mapping(base), as_mapping(over)) } else { (base, over) };
    let are_maps = matches!((&base.value, &over.value), (Value::Map(_), Value::Map(_)));
    let value = match (within, &base.value, &over.value) {
        (["command" | "entrypoint"] | ["healthcheck", "test"], ..) => return over,
        (_, _, Value::Null) => return base,
        (_, Value::Null, _) | (["ulimits", _], ..) => {
            return over;
        }
        (["logging"], ..) if driver(&base).zip(driver(&over)).is_some_and(|(a, b)| a != b) => return over,
        (["environment" | "labels" | "sysctls" | "extra_hosts"] | ["build", "args"], ..) => {
            layers(base, over.clone())
        }
        _ if is_of_names && !are_maps => layers(base, over.clone()),
        (["env_file" | "tmpfs" | "dns" | "dns_search"], ..) => {
            Value::List([items(base), items(over.clone())].concat())
        }
        (["build"], ..) => join(long_build(base), long_build(over.clone()), path),
        _ => join(base.value, over.value.clone(), path),
    };
    Node { value, ..over }
}

fn join(base: Value, over: Value, path: &[&str]) -> Value {
    match (base, over) {
        (Value::List(base), Value::List(over)) => Value::List([base, over].concat()),
        (Value::Map(mut base), Value::Map(over)) => {
            let places: HashMap<_, _> =
                base.iter().zip(0..).map(|(it, index)| (it.name.clone(), index)).collect();
            for entry in over {
                match places.get(&entry.name).and_then(|index: &usize| base.get_mut(*index)) {
                    Some(earlier) => {
                        let path = [path, &[&*entry.name]].concat();
                        earlier.node = merge(earlier.node.clone(), entry.node, &path);
                    }
                    None => base.push(entry),
                }
            }
            Value::Map(base)
        }
        (_, over) => over,
    }
}

fn layers(base: Node, over: Node) -> Value {
    let spread = |node: Node| if let Value::Layers(layers) = node.value { layers } else { vec![node] };
    let (mut layers, over) = (spread(base), spread(over));
    for layer in &over {
        let Value::Map(entries) = &layer.value else { continue };
        for reset in entries.iter().filter(|entry| entry.node.rule == Rule::Reset) {
            layers.iter_mut().for_each(|earlier| drop(earlier.remove(&reset.name)));
        }
    }
    Value::Layers([layers, over].concat())
}

/// So that `!reset` finds a name in it. One with a variable in its names stays a list, as keys are never filled in.
fn as_mapping(node: Node) -> Node {
    let Value::List(items) = &node.value else { return node };
    let entry = |item: &Node| match &item.value {
        Value::Text { text, .. } if !text.contains('$') => Some(Entry {
            name: text.clone(),
            node: Node { value: Value::Null, ..*item },
            asked_for: false.into(),
        }),
        _ => None,
    };
    match items.iter().map(entry).collect() {
        Some(entries) => Node { value: Value::Map(entries), ..node },
        None => node,
    }
}

fn items(node: Node) -> Vec<Node> {
    if let Value::List(items) = node.value { items } else { vec![node] }
}

fn long_build(node: Node) -> Value {
    match node.value {
        Value::Text { .. } => {
            Value::Map(vec![Entry { name: "context".into(), node, asked_for: false.into() }])
        }
        other => other,
    }
}

fn driver(logging: &Node) -> Option<&str> {
    match &logging.get("driver")?.value {
        Value::Text { text, .. } => Some(text),
        _ => None,
    }
}

/// For a tree whose tags have done their work, and must not act on the next that it meets.
pub fn drop_tags(node: &mut Node) {
    node.rule = Rule::Merge;
    match &mut node.value {
        Value::Null | Value::Text { .. } => {}
        Value::List(items) | Value::Layers(items) => {
            items.retain(|item| item.rule != Rule::Reset);
            items.iter_mut().for_each(drop_tags);
        }
        Value::Map(entries) => {
            entries.retain(|entry| entry.node.rule != Rule::Reset);
            entries.iter_mut().for_each(|entry| drop_tags(&mut entry.node));
        }
    }
}
