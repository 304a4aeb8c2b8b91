//! What the master last said of its nodes and its fellows, kept for the day that it is down.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::Context;
use mcp_proto::{
    files,
    holder::Revocations,
    masters::Masters,
    names::{NodeName, or_empty},
    node::NodeEntry,
    spec,
    text::nearest,
    v1,
};
use serde::{Serialize, de::DeserializeOwned};

use crate::{Client, Result, workspace::config};

const NODES: &str = "nodes";
const MASTERS: &str = "masters";
const REVOKED: &str = "revoked";

impl Client {
    fn state_file(&self, subject: &str) -> anyhow::Result<PathBuf> {
        let config::MasterSection { address, ssh, .. } = &self.config().master;
        let master = spec::digest((or_empty(address.as_ref()) + &or_empty(ssh.as_ref())).as_bytes());
        Ok(config::state_folder()?.join(format!("{subject}-{master}.json")))
    }

    fn remember(&self, subject: &str, value: &impl Serialize) -> anyhow::Result<()> {
        let (file, text) = (self.state_file(subject)?, serde_json::to_string(value)?);
        if files::read_text(&file).is_ok_and(|known| known == text) {
            return Ok(());
        }
        files::write_atomically(&file, text, files::PUBLIC)
    }

    fn recall<T: DeserializeOwned + Default>(&self, subject: &str) -> T {
        let read = || serde_json::from_str(&files::read_text(&self.state_file(subject).ok()?).ok()?).ok();
        read().unwrap_or_default()
    }

    /// A failure is not worth a word, since the next connection tries again.
    pub(super) fn remember_nodes(&self, nodes: &[v1::NodeInfo], revoked: Revocations) {
        let entry = |node: &v1::NodeInfo| {
            let mut addresses = node.addresses.iter().filter_map(|address| address.parse().ok());
            Some(NodeEntry {
                name: node.name.parse().ok()?,
                role: node.role.parse().ok()?,
                address: addresses.next()?,
                addresses: addresses.collect(),
            })
        };
        if !nodes.is_empty() {
            let _ = self.remember(NODES, &Vec::from_iter(nodes.iter().filter_map(entry)));
        }
        let _ = self.remember(REVOKED, &revoked);
    }

    pub(super) fn remember_masters(&self, masters: &Masters) {
        if self.known_masters() != *masters {
            let _ = self.remember(MASTERS, masters);
        }
    }

    pub(super) fn known_masters(&self) -> Masters {
        self.recall(MASTERS)
    }

    pub(super) fn revoked_nodes(&self) -> Revocations {
        self.recall(REVOKED)
    }

    /// `[[nodes]]`, and then the others that the master listed last. With `only`, that one.
    pub(crate) fn known_nodes(&self, only: Option<&NodeName>) -> Result<Vec<NodeEntry>> {
        let listed = self.recall::<Vec<NodeEntry>>(NODES).into_iter().chain(self.config().nodes.clone());
        let mut nodes = BTreeMap::from_iter(listed.map(|node| (node.name.clone(), node)));
        let near = only.and_then(|only| nearest(only.as_str(), nodes.keys().map(NodeName::as_str)));
        let hint = near.map(|near| format!("did you mean {near:?}? If not, ")).unwrap_or_default();
        nodes.retain(|name, _| only.is_none_or(|only| only == name));
        let (what, file) =
            (only.map_or("no node is".into(), |node| format!("{node} is not")), self.config().file.display());
        let nodes = Some(Vec::from_iter(nodes.into_values())).filter(|nodes| !nodes.is_empty());
        Ok(nodes.with_context(|| {
            format!("{what} known here; {hint}add [[nodes]] with name and address to {file}")
        })?)
    }
}
