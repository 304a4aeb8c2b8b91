//! Containers that no service accounts for: listing them, and adopting them.

use std::collections::BTreeSet;

pub use mcp_proto::v1::{ListOrphansResponse as Orphans, Orphan};
use mcp_proto::{
    names::{NodeName, ServiceName},
    v1::{
        DescribeContainersRequest, Operation, OperationKind, Outcome, Step, SubmitOperationRequest,
        mcp_container_service_client::McpContainerServiceClient as Containers,
    },
};

use super::images::Journal;
use crate::{Client, Result};

impl Client {
    /// By node and name. A node that can't be asked is among the `problems`, and holds up no other.
    pub async fn orphans(&self) -> Result<Orphans> {
        let mut all = self.backend().orphans().await?;
        all.orphans.sort_by(|a, b| (&a.node, &a.name).cmp(&(&b.node, &b.name)));
        // Nodes that share an engine, as the local fleet's do, all see the same containers.
        let mut seen = BTreeSet::new();
        all.orphans.retain(|orphan| seen.insert(orphan.id.clone()));
        Ok(all)
    }

    /// Takes over the running containers that are named after the service, and leaves them running. What
    /// their definition can't express is the warning of its first step.
    pub async fn adopt(
        &self,
        service: &ServiceName,
        node: &NodeName,
        progress: impl FnMut(&Operation),
    ) -> Result<Operation> {
        let request = DescribeContainersRequest { node: node.to_string(), service: service.to_string() };
        let described =
            Containers::new(self.backend().way_to(node).await?).describe_containers(request).await;
        let described = described.map_err(|status| self.backend().failed_on(node, status))?.into_inner();

        let found = Vec::from_iter(described.containers.keys().map(String::as_str)).join(", ");
        let step = if described.warnings.is_empty() {
            Step::new("describe", None, Outcome::Ok, found)
        } else {
            Step::with_warning("describe", found, described.warnings.join("\n"))
        };
        let mut journal = Journal::new(Operation { steps: vec![step], ..Operation::default() }, progress);
        let request = SubmitOperationRequest {
            kind: OperationKind::Adopt.into(),
            service: service.to_string(),
            node: node.to_string(),
            spec: described.spec,
            containers: described.containers,
            ..SubmitOperationRequest::default()
        };
        let operation = self.submit(request, &mut |state| journal.tell(state)).await?;
        Ok(journal.before(&operation))
    }
}
