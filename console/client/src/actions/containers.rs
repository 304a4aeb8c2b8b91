//! Containers that no service accounts for: listing them, and adopting them.

use std::{collections::BTreeSet, time::Duration};

use futures_util::future::join_all;
pub use mcp_proto::v1::{ListOrphansResponse as Orphans, Orphan};
use mcp_proto::{
    names::{NodeName, ServiceName},
    v1::{
        DescribeContainersRequest, ListOrphansRequest, Operation, OperationKind, Outcome, Step,
        SubmitOperationRequest, mcp_container_service_client::McpContainerServiceClient as Containers,
    },
};
use tokio::time::timeout;

use super::images::Journal;
use crate::{Client, Error, Result, backend::direct::from_agent};

const PATIENCE: Duration = Duration::from_secs(2);

impl Client {
    /// By node and name. A node that can't be asked is among the `problems`, and holds up no other.
    pub async fn orphans(&self) -> Result<Orphans> {
        let mut all = Orphans::default();
        if self.config().direct {
            let nodes = self.known_nodes(self.config().only_node.as_ref())?;
            let answers = join_all(nodes.iter().map(|node| self.orphans_on(&node.name))).await;
            for (node, answer) in nodes.iter().zip(answers) {
                let answer = answer.unwrap_or_else(|why| Orphans {
                    problems: [(node.name.to_string(), why.to_string())].into(),
                    ..Orphans::default()
                });
                all.orphans.extend(answer.orphans);
                all.problems.extend(answer.problems);
            }
        } else {
            let answer = Containers::new(self.link().await?.0).list_orphans(ListOrphansRequest {}).await;
            all = answer.map_err(|status| self.failed(status))?.into_inner();
        }
        all.orphans.sort_by(|a, b| (&a.node, &a.name).cmp(&(&b.node, &b.name)));
        // Nodes that share an engine, as the local fleet's do, all see the same strangers.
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
        let described = Containers::new(self.way_to(node).await?).describe_containers(request).await;
        let described = described.map_err(|status| self.failed_on(node, status))?.into_inner();

        let found = Vec::from_iter(described.containers.keys().map(String::as_str)).join(", ");
        let step = if described.warnings.is_empty() {
            Step::new("describe", None, Outcome::Ok, found)
        } else {
            let detail = format!("{found}{}{}", Step::BUT, described.warnings.join("\n"));
            Step::new("describe", None, Outcome::Warning, detail)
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

    async fn orphans_on(&self, node: &NodeName) -> Result<Orphans> {
        let ask = async {
            let answer =
                Containers::new(self.node_link(node).await?).list_orphans(ListOrphansRequest {}).await;
            Ok(answer.map_err(|status| from_agent(node, status))?.into_inner())
        };
        timeout(PATIENCE, ask).await.unwrap_or_else(|_| Err(Error::Local("no answer within 2 s".into())))
    }
}
