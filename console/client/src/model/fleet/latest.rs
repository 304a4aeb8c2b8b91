//! A service's latest operation. Few are ever looked at, and the others are a sixth of the size while encoded.

use std::sync::OnceLock;

use mcp_proto::v1::{Operation, Outcome};
use prost::Message;

#[derive(Debug, Clone)]
pub struct LatestOperation {
    pub outcome: Outcome,
    encoded: Box<[u8]>,
    decoded: OnceLock<Box<Operation>>,
}

impl LatestOperation {
    pub fn get(&self) -> &Operation {
        self.decoded.get_or_init(|| Operation::decode(&*self.encoded).unwrap_or_default().into())
    }
}

impl From<Operation> for LatestOperation {
    fn from(operation: Operation) -> Self {
        Self {
            outcome: operation.outcome(),
            encoded: operation.encode_to_vec().into(),
            decoded: OnceLock::new(),
        }
    }
}

impl PartialEq for LatestOperation {
    fn eq(&self, other: &Self) -> bool {
        self.encoded == other.encoded
    }
}
