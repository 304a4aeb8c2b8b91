//! Labels, which nodes have and services require.

use std::collections::BTreeMap;

use crate::BadValue;

/// Every node has this one, and it can't be set.
pub const ARCH: &str = "arch";
const MOST: usize = 64;

pub type Labels = BTreeMap<String, String>;

fn is_word(text: &str) -> bool {
    text.len() <= 63
        && text.starts_with(|it: char| it.is_ascii_alphanumeric())
        && text.chars().all(|it| it.is_ascii_alphanumeric() || "._-/".contains(it))
}

pub fn check_label(key: &str, value: &str) -> Result<(), BadValue> {
    match [key, value].into_iter().find(|it| !is_word(it)) {
        Some(bad) => Err(BadValue(format!(
            "{bad:?} is not a label's name or value; use 1 to 63 letters, digits and . _ - /, as in disk = \"ssd\""
        ))),
        None => Ok(()),
    }
}

/// Of the labels that a node is given.
pub fn check(labels: &Labels) -> Result<(), BadValue> {
    if labels.contains_key(ARCH) {
        return Err(BadValue(format!("the label {ARCH} is the machine's own, and can't be set")));
    }
    if labels.len() > MOST {
        return Err(BadValue(format!("a node has at most {MOST} labels")));
    }
    labels.iter().try_for_each(|(key, value)| check_label(key, value))
}

/// As images name it, given that or the name that `uname` prints.
pub fn architecture(name: &str) -> String {
    match &*name.to_ascii_lowercase() {
        "x86_64" | "x86-64" | "x64" => "amd64".into(),
        "aarch64" => "arm64".into(),
        other => other.into(),
    }
}

/// Whether a machine runs an image. An architecture that is not known is taken to fit.
pub fn runs_on(image: &str, machine: &str) -> bool {
    image == machine || image.is_empty() || machine.is_empty() || (image, machine) == ("386", "amd64")
}

/// `KEY=VALUE`, or `KEY-` to remove one, which gives an empty value.
pub fn parse_change(text: &str) -> Result<(String, String), BadValue> {
    match (text.split_once('='), text.strip_suffix('-')) {
        (Some((key, value)), _) => check_label(key, value).map(|()| (key.into(), value.into())),
        (None, Some(key)) if is_word(key) => Ok((key.into(), String::new())),
        _ => Err(BadValue(format!("{text:?} is not a label; write KEY=VALUE, or KEY- to remove one"))),
    }
}

pub fn in_one_line(labels: &Labels) -> String {
    Vec::from_iter(labels.iter().map(|(key, value)| format!("{key}={value}"))).join(" ")
}
