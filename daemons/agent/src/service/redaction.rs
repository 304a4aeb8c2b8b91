//! Keeping a definition's values out of text that viewers read: errors, steps and statuses.

use mcp_proto::{
    names::ComponentName,
    spec::{ComponentSpec, Probe},
    text::program,
};

use crate::store::ServiceRecord;

/// A shorter value is more likely to be a word of the message than a secret.
const SHORTEST: usize = 6;

fn replace<'a>(mut text: String, values: impl Iterator<Item = &'a str>, with: &str) -> String {
    let mut values = Vec::from_iter(values);
    values.sort_by_key(|value| std::cmp::Reverse(value.len()));
    values.into_iter().for_each(|value| text = text.replace(value, with));
    text
}

pub fn without_secrets(text: String, record: &ServiceRecord) -> String {
    let secrets = record.components.values().flat_map(|it| it.secrets.values());
    let values = Vec::from_iter(secrets.map(|secret| String::from_utf8_lossy(&secret.value)));
    replace(
        text,
        values.iter().flat_map(|value| value.lines()).map(str::trim).filter(|part| part.len() > 2),
        "[secret]",
    )
}

/// For an error of an engine's or the system's, which may repeat whatever it was given. The program's name stays.
pub fn without_values(text: String, spec: &ComponentSpec) -> String {
    let check = spec
        .health
        .iter()
        .flat_map(|health| if let Probe::Exec(words) = &health.probe { &words[..] } else { &[] });
    let mut arguments = spec.entrypoint.iter().chain(&spec.cmd);
    let text = arguments.next().into_iter().fold(text, |text, first| text.replace(first, program(first)));
    let is_name = |value: &str| {
        value == spec.name.as_str() || spec.image.as_ref().is_some_and(|it| it.to_string().contains(value))
    };
    let values =
        spec.env.values().chain(spec.sysctls.values()).chain(arguments).chain(check).map(String::as_str);
    replace(text, values.filter(|value| value.len() >= SHORTEST && !is_name(value)), "[hidden]")
}

/// For why a component did not start.
pub fn of_start(error: anyhow::Error, record: &ServiceRecord, component: &ComponentName) -> anyhow::Error {
    let text = without_secrets(format!("{error:#}"), record);
    anyhow::anyhow!(record.spec_of(component).into_iter().fold(text, without_values))
}
