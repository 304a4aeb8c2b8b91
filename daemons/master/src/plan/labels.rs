//! Deciding to change a node's labels.

use jiff::Timestamp;
use mcp_proto::{
    Refusal,
    labels::{self, Labels},
    names::NodeName,
};

use crate::model::{events, fleet::Fleet, records::Write};

/// An empty value removes a label.
pub fn change(
    fleet: &Fleet,
    name: &NodeName,
    changes: &Labels,
    by: &str,
    now: Timestamp,
) -> Result<Vec<Write>, Refusal> {
    let mut record = fleet.node(name)?.record.clone();
    for (key, value) in changes {
        if !value.is_empty() {
            record.labels.given.insert(key.clone(), value.clone());
        } else if record.labels.given.remove(key).is_none() {
            return Err(match record.label(key) {
                Some(_) => Refusal::unmet(format!(
                    "{name} gives itself the label {key}; take it out of its [agent] labels"
                )),
                None => Refusal::not_found(format!("{name} has no label {key:?}")),
            });
        }
    }
    labels::check(&record.labels.given)?;
    let words = changes
        .iter()
        .map(|(key, value)| if value.is_empty() { format!("{key}-") } else { format!("{key}={value}") });
    let done = format!("labelled {name} {}", Vec::from_iter(words).join(" "));
    Ok(vec![Write::Node(record), events::recorded(by, done, now)])
}
