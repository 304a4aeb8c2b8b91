//! Running an operation, such as `deploy` or `stop`, and telling how it goes.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use mcp_client::{Client, actions::changes::Action};
use mcp_proto::v1::{Effect, Operation, Outcome, Step};
use serde_json::{Value, json};

use crate::{
    arguments::Format,
    output::{self, or_null},
    progress,
};

/// Prints what is new in each state of an operation.
#[derive(Default)]
pub struct Narrator {
    /// Stdout is kept for JSON.
    is_aside: bool,
    has_named_node: bool,
    told: BTreeMap<String, Outcome>,
}

/// As in `pull web on oak`.
pub fn title(Step { name, component, node, .. }: &Step) -> String {
    let after = |joint: &str, text: &str| or_null(text).map(|text| format!("{joint}{text}"));
    [Some(name.clone()), after(" ", component), after(" on ", node)].into_iter().flatten().collect()
}

fn after_colon(text: &str) -> String {
    or_null(text).map(|text| format!(": {text}")).unwrap_or_default()
}

/// What a running step is doing.
pub fn activity(step: &Step) -> String {
    let mut text = title(step) + &after_colon(&step.detail);
    if step.bytes_done > 0 || step.bytes_total > 0 {
        text += &after_colon(&progress::amount(step.bytes_done, step.bytes_total, step.bytes_per_second));
    }
    text
}

impl Narrator {
    /// With --json it tells everything on stderr.
    pub fn new(format: Format) -> Self {
        Self { is_aside: format.json, ..Self::default() }
    }

    /// A failure to print must not stop the command before it has updated the definition.
    fn result(&self, subject: &str, word: &str, detail: &str) {
        if self.is_aside {
            output::note(format_args!("{subject}: {word}{}", after_colon(detail)));
        } else {
            let _ = output::verdict(format_args!("{subject}: "), word, after_colon(detail));
        }
    }

    pub fn tell(&mut self, operation: &Operation) {
        if !operation.node.is_empty() && !std::mem::replace(&mut self.has_named_node, true) {
            self.result("node", &operation.node, "");
        }
        for step @ Step { name, detail, .. } in &operation.steps {
            let (title, outcome) = (title(step), step.outcome());
            if self.told.insert(title.clone(), outcome) == Some(outcome) {
                continue;
            }
            match outcome {
                Outcome::Running if ["pull", "queue", "build", "verify"].contains(&name.as_str()) => {
                    output::note(format_args!("  {title}{}", after_colon(detail)))
                }
                Outcome::Running | Outcome::Unknown => {}
                _ if !step.is_overall() => {
                    output::note(format_args!("  {title}: {outcome}{}", after_colon(detail)))
                }
                // The cause follows on stderr, once.
                Outcome::Failed => self.result(name, "failed", ""),
                Outcome::Ok => self.result(name, "ok", detail),
                Outcome::Warning => {
                    let (result, warning) = step.result_and_warning();
                    self.result(name, "ok", result);
                    output::note(format_args!("warning: {warning}"));
                }
            }
        }
        show_running(operation);
    }
}

pub fn show_running(operation: &Operation) {
    let running =
        operation.steps.iter().filter(|step| operation.is_running() && step.outcome() == Outcome::Running);
    progress::show(running.map(|step| format!("  {} ...", activity(step))));
}

pub fn object(operation: &Operation) -> Value {
    let step = |step: &Step| {
        json!({
            "name": step.name,
            "component": or_null(&step.component),
            "node": or_null(&step.node),
            "outcome": step.outcome().to_string(),
            "detail": step.detail,
        })
    };
    json!({
        "kind": operation.kind().to_string(),
        "service": operation.service,
        "component": or_null(&operation.component),
        "nodes": operation.nodes,
        "outcome": operation.outcome().to_string(),
        "effect": operation.effect().to_string(),
        "error": or_null(&operation.error),
        "started_at": or_null(&operation.started_at),
        "finished_at": or_null(&operation.finished_at),
        "steps": operation.steps.iter().map(step).collect::<Value>(),
        "last_lines": operation.last_lines,
    })
}

/// An operation that failed becomes the error.
pub fn conclude(operation: &Operation) -> Result<()> {
    if operation.outcome() == Outcome::Ok {
        return Ok(());
    }
    let last_lines: String = operation.last_lines.iter().map(|line| format!("\n  | {line}")).collect();
    let (kind, target, error) = (operation.kind(), operation.target(), &operation.error);
    match operation.effect() {
        Effect::Unchanged => bail!("cannot {kind} {target}: {error}{last_lines}"),
        Effect::Applied | Effect::Unknown => {
            bail!("the {kind} of {target} {}: {error}{last_lines}", operation.verdict())
        }
    }
}

/// As [`conclude`], after printing the operation if JSON is wanted.
pub fn conclude_as(operation: &Operation, format: Format) -> Result<()> {
    let printed = if format.json { output::json(&object(operation)) } else { Ok(()) };
    conclude(operation).and(printed.map_err(Into::into))
}

pub async fn run(client: &Client, action: Action, format: Format) -> Result<()> {
    let mut narrator = Narrator::new(format);
    conclude_as(&client.perform(&action, |operation| narrator.tell(operation)).await?, format)
}
