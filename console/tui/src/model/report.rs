//! Bad news, which stays on screen until it is dismissed.

use std::collections::BTreeSet;

use mcp_client::Error;
use mcp_proto::{
    names::ServiceName,
    v1::{Operation, OperationKind, Outcome},
};

use super::{Health, Request};

#[derive(Debug, Clone, PartialEq)]
pub struct Report {
    pub health: Health,
    pub title: String,
    pub service: Option<ServiceName>,
    pub cause: String,
    /// The output of the component that failed.
    pub last_lines: Vec<String>,
}

impl Report {
    pub fn new(health: Health, title: impl Into<String>, cause: impl Into<String>) -> Self {
        Self { health, title: title.into(), service: None, cause: cause.into(), last_lines: Vec::new() }
    }

    /// `None` if all went well, or all its warnings are among those `told`, to which it adds them.
    pub fn of(
        request: &Request,
        result: Result<Operation, Error>,
        told: &mut BTreeSet<String>,
    ) -> Option<Self> {
        let report = |health, ending: &str, cause: String| Self {
            service: Some(request.service().clone()),
            ..Self::new(health, format!("{request} {ending}"), cause)
        };
        match result {
            Err(error @ Error::Unreachable { .. }) => Some(report(
                Health::Unknown,
                "is unconfirmed",
                format!("{error}\nIt will not be sent again."),
            )),
            Err(error) => Some(report(Health::Bad, "was refused", error.to_string())),
            Ok(operation) if operation.outcome() != Outcome::Ok => Some(Self {
                last_lines: operation.last_lines.clone(),
                ..report(Health::Bad, operation.verdict(), operation.error)
            }),
            Ok(operation) => {
                let is_release = matches!(operation.kind(), OperationKind::Deploy | OperationKind::Rollback);
                let mut is_news =
                    |warning: &str| !is_release || told.insert(format!("{} {warning}", operation.service));
                let warned = operation.steps.iter().filter(|step| step.outcome() == Outcome::Warning);
                let warnings: Vec<_> = warned
                    .map(|step| format!("{}: {}", step.name, step.detail))
                    .filter(|warning| is_news(warning))
                    .collect();
                (!warnings.is_empty())
                    .then(|| report(Health::Warning, "done, with a warning", warnings.join("\n")))
            }
        }
    }
}
