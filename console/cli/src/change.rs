//! `deploy`, `undeploy`, `stop`, `start` and `restart`.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use mcp_client::{Client, actions::Action};
use mcp_proto::v1::{Operation, Outcome, Step};

use crate::output;

/// Prints what is new in each state of an operation.
#[derive(Default)]
struct Narrator {
    has_named_node: bool,
    told: BTreeMap<(String, String), Outcome>,
}

impl Narrator {
    /// A closed stdout must not stop the command before it has updated the definition.
    fn tell(&mut self, operation: &Operation) {
        if !std::mem::replace(&mut self.has_named_node, true) {
            let _ = output::line(format_args!("node: {}", operation.node));
        }
        for step @ Step { name, component, detail, .. } in &operation.steps {
            let outcome = step.outcome();
            if self.told.insert((name.clone(), component.clone()), outcome) == Some(outcome) {
                continue;
            }
            let detail = if detail.is_empty() { String::new() } else { format!(": {detail}") };
            match outcome {
                Outcome::Running if name == "pull" => {
                    output::note(format_args!("  pull {component}{detail}"))
                }
                Outcome::Running | Outcome::Unknown => {}
                _ if !component.is_empty() => {
                    output::note(format_args!("  {name} {component}: {outcome}{detail}"))
                }
                // The cause follows on stderr, once.
                Outcome::Failed => drop(output::line(format_args!("{name}: failed"))),
                Outcome::Ok => drop(output::line(format_args!("{name}: ok{detail}"))),
                Outcome::Warning => {
                    let (result, warning) = step.result_and_warning();
                    let _ = output::line(format_args!(
                        "{name}: ok{}{result}",
                        if result.is_empty() { "" } else { ": " }
                    ));
                    output::note(format_args!("warning: {warning}"));
                }
            }
        }
    }
}

pub async fn run(client: &Client, action: Action) -> Result<()> {
    let mut narrator = Narrator::default();
    let operation = client.perform(&action, |operation| narrator.tell(operation)).await?;
    if operation.outcome() == Outcome::Ok {
        return Ok(());
    }
    let last_lines: String = operation.last_lines.iter().map(|line| format!("\n  | {line}")).collect();
    bail!("cannot {} {}: {}{last_lines}", action.kind, action.target, operation.error)
}
