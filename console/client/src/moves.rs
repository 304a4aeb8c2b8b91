//! Moving services with their data, emptying nodes, and forgetting what is dead.

use mcp_proto::{
    names::{NodeName, ServiceName, or_empty},
    v1::{
        Operation, OperationKind, Plan, PurgeRequest, PurgedService, SetDrainingRequest,
        SubmitOperationRequest,
    },
};

use crate::{Client, Result, direct::from_agent};

#[derive(Debug, Clone, PartialEq)]
pub struct Migration {
    pub service: ServiceName,
    /// `None`: where its only copy is.
    pub from: Option<NodeName>,
    /// `None`: wherever placement puts it.
    pub to: Option<NodeName>,
    /// Set aside data that the target has already.
    pub force: bool,
    /// Its node is lost: start from its newest snapshot.
    pub from_snapshot: bool,
}

impl Migration {
    pub fn of(service: ServiceName) -> Self {
        Self { service, from: None, to: None, force: false, from_snapshot: false }
    }

    fn request(&self) -> SubmitOperationRequest {
        SubmitOperationRequest {
            kind: OperationKind::Migrate.into(),
            service: self.service.to_string(),
            from_node: or_empty(self.from.as_ref()),
            node: or_empty(self.to.as_ref()),
            force: self.force,
            from_snapshot: self.from_snapshot,
            ..SubmitOperationRequest::default()
        }
    }
}

impl Client {
    /// Where it would go, or why it would be refused. Free space and the target's data are checked only later.
    pub async fn plan_migration(&self, migration: &Migration) -> Result<Plan> {
        let request = migration.request();
        self.call(async move |mut master| master.plan_operation(request).await).await
    }

    pub async fn migrate(
        &self,
        migration: &Migration,
        mut progress: impl FnMut(&Operation),
    ) -> Result<Operation> {
        self.link().await?;
        self.submit(migration.request(), &mut progress).await
    }

    /// A draining node is given nothing new.
    pub async fn set_draining(&self, node: &NodeName, draining: bool) -> Result<()> {
        let request = SetDrainingRequest { node: node.to_string(), draining };
        self.call(async move |mut master| master.set_draining(request).await).await.map(drop)
    }

    /// What is left to move off the node. It is asked anew each time, so an interrupted drain goes on where
    /// it was.
    pub async fn services_on(&self, node: &NodeName) -> Result<Vec<ServiceName>> {
        let fleet = self.fleet().await?;
        if !fleet.nodes.contains_key(node) {
            let hint = mcp_proto::text::suggest(
                node.as_str(),
                fleet.nodes.keys().map(NodeName::as_str),
                "see `mcp node list`",
            );
            return Err(anyhow::anyhow!("{node} is not a node; {hint}").into());
        }
        let here = fleet
            .services
            .iter()
            .filter(|(_, it)| it.placements.iter().any(|it| it.node == *node && !it.removing));
        Ok(here.map(|(name, _)| name.clone()).collect())
    }

    /// Waits for whatever is being done to the service, such as a move that an earlier drain began.
    pub async fn until_idle(
        &self,
        service: &ServiceName,
        mut progress: impl FnMut(&Operation),
    ) -> Result<()> {
        let fleet = self.fleet().await?;
        match fleet.services.get(service).and_then(|it| it.operation.as_ref()).filter(|it| it.is_running()) {
            Some(running) => self.follow(running.id, &mut progress).await.map(drop),
            None => Ok(()),
        }
    }

    /// `None`: every service that is deployed nowhere.
    pub async fn purge(
        &self,
        service: Option<&ServiceName>,
        data: bool,
        dry_run: bool,
    ) -> Result<Vec<PurgedService>> {
        let request = PurgeRequest { service: or_empty(service), data, dry_run };
        if !self.config().direct {
            return Ok(self.call(async move |mut master| master.purge(request).await).await?.services);
        }
        let node = self.node_for(&request.service, "").await?;
        let purged =
            self.agent(&node).await?.purge(request).await.map_err(|status| from_agent(&node, status))?;
        Ok(purged.into_inner().services)
    }
}
