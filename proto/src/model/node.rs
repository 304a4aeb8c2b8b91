//! The words that describe a node.

use serde::{Deserialize, Serialize};

use crate::{
    dial::{Address, in_order},
    names::NodeName,
};

/// A `[[nodes]]` entry, in the master's or an operator's configuration.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeEntry {
    pub name: NodeName,
    pub address: Address,
    #[serde(default)]
    pub addresses: Vec<Address>,
    #[serde(default)]
    pub role: NodeRole,
}

impl NodeEntry {
    pub fn all_addresses(&self) -> Vec<Address> {
        in_order([&self.address].into_iter().chain(&self.addresses))
    }
}

crate::keywords! {
    pub enum NodeRole as "node role" {
        Worker = "worker",
        /// Runs the master too, hosts `core` services, and counts as a worker.
        Master = "master",
        /// Terminates public TLS, and gets only the services that are pinned to it.
        Edge = "edge",
    }
}

crate::keywords! {
    pub enum NodeStatus as "node status" {
        /// Not tried yet since the master started.
        Unknown = "unknown",
        Healthy = "healthy",
        Unhealthy = "unhealthy",
    }
}

crate::keywords! {
    pub enum CertificateSource as "certificate source" {
        /// The fleet's own authority, which browsers don't trust.
        BuiltIn = "built-in",
        Acme = "acme",
        /// Put on the node by the operator, who also renews it.
        File = "file",
    }
}
