//! The services that a user has rights on.

use std::collections::BTreeSet;

use mcp_proto::{
    Refusal,
    names::ServiceName,
    v1::{FleetUpdate, MasterList, NodeCheck, NodeInfo, NodeProblem},
};
use serde::{Deserialize, Serialize};

/// Empty: the whole fleet.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scope(pub BTreeSet<ServiceName>);

impl Scope {
    pub fn is_whole(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, service: &str) -> bool {
        self.is_whole() || self.0.contains(service)
    }

    pub fn names(&self) -> Vec<String> {
        self.0.iter().map(ToString::to_string).collect()
    }

    /// The refusal is the same whether or not there is such a service.
    pub fn check(&self, service: &str) -> Result<(), Refusal> {
        match self.has(service) {
            true => Ok(()),
            false => Err(Refusal::denied(format!("you have rights only on {}", self.names().join(", ")))),
        }
    }

    /// The services that a listing is to have, where `asked` is empty for all.
    pub fn narrow(&self, asked: &str) -> Result<Self, Refusal> {
        match ServiceName::optional(asked)? {
            Some(service) => self.check(service.as_str()).map(|()| Self([service].into())),
            None => Ok(self.clone()),
        }
    }

    pub fn limit_node(&self, node: &mut NodeInfo) {
        if !self.is_whole() {
            (node.services, node.containers) = (0, 0);
            if !node.problems.is_empty() {
                node.problems.retain(|problem| problem.check() != NodeCheck::Records);
                node.problem = NodeProblem::summary(&node.problems);
            }
        }
    }

    /// Leaves only what is about these services, or about nodes as a whole.
    pub fn limit(&self, update: &mut FleetUpdate) {
        let FleetUpdate {
            snapshot_start,
            snapshot_end: _,
            nodes,
            services,
            removed_services,
            routes,
            alerts,
            usages,
            traffic,
            masters,
        } = update;
        masters.iter_mut().for_each(|list| self.limit_masters(list));
        snapshot_start.iter_mut().for_each(|start| start.services = self.names());
        nodes.iter_mut().for_each(|node| self.limit_node(node));
        services.retain(|service| self.has(&service.name));
        removed_services.retain(|service| self.has(service));
        routes.iter_mut().for_each(|node| node.routes.retain(|route| self.has(&route.service)));
        alerts.iter_mut().for_each(|list| list.alerts.retain(|alert| self.has(&alert.service)));
        traffic.retain(|traffic| self.has(&traffic.service));
        usages.retain(|usage| self.has(&usage.service));
    }

    /// A master's problem may name any service.
    pub fn limit_masters(&self, list: &mut MasterList) {
        for master in list.masters.iter_mut().filter(|it| !self.is_whole() && !it.problem.is_empty()) {
            master.problem = "an admin can see what is wrong".into();
        }
    }
}

/// Names that a limited user must not learn from a message, such as that of the service which has a port.
#[derive(Default)]
pub struct HiddenNames(pub BTreeSet<String>);

impl HiddenNames {
    pub fn hide_in(&self, text: &mut String) {
        if self.0.is_empty() {
            return;
        }
        for dotted in self.0.iter().rev().filter(|name| name.contains('.')) {
            *text = text.replace(dotted, "(hidden)");
        }
        let is_in_name = |it: char| it.is_ascii_alphanumeric() || "-_".contains(it);
        let hide = |piece: &str| {
            let word = piece.trim_end_matches(|it| !is_in_name(it));
            if self.0.contains(word) { format!("(hidden){}", &piece[word.len()..]) } else { piece.to_owned() }
        };
        *text = text.split_inclusive(|it| !is_in_name(it)).map(hide).collect();
    }
}

#[cfg(test)]
#[test]
fn only_whole_names_are_hidden() {
    let mut text = "port 80 is in use by shop (not shop-2 or bishop); did you mean \"key.live\"?".to_owned();
    HiddenNames(["shop".into(), "key.live".into()].into()).hide_in(&mut text);
    assert_eq!(text, "port 80 is in use by (hidden) (not shop-2 or bishop); did you mean \"(hidden)\"?");
}
