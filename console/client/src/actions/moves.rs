//! Moving services with their data, emptying nodes, and forgetting what is dead.

use futures_util::{StreamExt, stream};
use mcp_proto::{
    ADVISES_FORCE, ADVISES_SNAPSHOT,
    names::{NodeName, ServiceName, or_empty},
    v1::{
        Operation, OperationKind, Plan, PurgeRequest, PurgedService, SetDrainingRequest,
        SubmitOperationRequest,
    },
};

use crate::{Client, Error, Result, backend::direct::from_agent};

/// Each plan that is not refused asks its node about images.
const PLANS_AT_ONCE: usize = 16;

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

    /// The same with `force` or `from_snapshot`, if this refusal or failure names one as the way on.
    pub fn retry_after(&self, cause: &str) -> Option<Self> {
        let force = self.force || cause.contains(ADVISES_FORCE);
        let from_snapshot = self.from_snapshot || cause.contains(ADVISES_SNAPSHOT);
        Some(Self { force, from_snapshot, ..self.clone() }).filter(|retry| retry != self)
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

/// One way that a service could move.
#[derive(Debug, Clone)]
pub struct Destination {
    pub migration: Migration,
    /// Or why it would be refused.
    pub plan: std::result::Result<Plan, String>,
    /// Why the plain move is refused, if `migration` is the retry that this names.
    pub obstacle: Option<String>,
}

/// How the emptying of a node goes.
pub enum Emptying<'a> {
    /// Counted from one.
    Turn {
        service: &'a ServiceName,
        number: usize,
        of: usize,
    },
    Progress(&'a Operation),
}

/// `None`: it had left by its turn. As with [`Client::perform`], a move that failed is not an error.
pub type Moved = Result<Option<Operation>>;

impl Client {
    async fn destination(&self, migration: Migration) -> Result<Destination> {
        let plan = async |migration: &Migration| match self.plan_migration(migration).await {
            Err(Error::Refused { message, .. }) => Ok(Err(message)),
            other => other.map(Ok),
        };
        let plain = plan(&migration).await?;
        Ok(match plain.as_ref().err().and_then(|refusal| migration.retry_after(refusal)) {
            Some(retry) => Destination { plan: plan(&retry).await?, migration: retry, obstacle: plain.err() },
            None => Destination { migration, plan: plain, obstacle: None },
        })
    }

    /// From each of its copies to each node that has none, those that are possible first.
    pub async fn destinations(&self, service: &ServiceName) -> Result<Vec<Destination>> {
        let fleet = self.fleet().await?;
        let placements = fleet.services.get(service).into_iter().flat_map(|it| &it.placements);
        let homes = Vec::from_iter(placements.filter(|it| !it.removing).map(|it| &it.node));
        let mut asking = Vec::new();
        for from in &homes {
            for to in fleet.nodes.keys().filter(|node| !homes.contains(node)) {
                let (from, to) = (Some(NodeName::clone(from)), Some(to.clone()));
                asking.push(self.destination(Migration { from, to, ..Migration::of(service.clone()) }));
            }
        }
        let answers: Vec<_> = stream::iter(asking).buffered(PLANS_AT_ONCE).collect().await;
        let mut destinations = answers.into_iter().collect::<Result<Vec<_>>>()?;
        destinations.sort_by_key(|it| it.plan.is_err());
        Ok(destinations)
    }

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
        fleet.require_node(node)?;
        let here = fleet
            .services
            .iter()
            .filter(|(_, it)| it.placements.iter().any(|it| it.node == *node && !it.removing));
        Ok(here.map(|(name, _)| name.clone()).collect())
    }

    /// Moves every service off the node. One at a time, so that at most one is down, and one that can't move
    /// holds up no other.
    pub async fn empty(
        &self,
        from: &NodeName,
        to: Option<&NodeName>,
        force: bool,
        mut tell: impl FnMut(Emptying),
    ) -> Result<Vec<(ServiceName, Moved)>> {
        let (services, mut results) = (self.services_on(from).await?, Vec::new());
        for (index, service) in services.iter().enumerate() {
            tell(Emptying::Turn { service, number: index + 1, of: services.len() });
            let moving = async {
                self.until_idle(service, |it| tell(Emptying::Progress(it))).await?;
                if !self.services_on(from).await?.contains(service) {
                    return Ok(None);
                }
                let (from, to) = (Some(from.clone()), to.cloned());
                let migration = Migration { from, to, force, ..Migration::of(service.clone()) };
                self.migrate(&migration, |it| tell(Emptying::Progress(it))).await.map(Some)
            };
            results.push((service.clone(), moving.await));
        }
        Ok(results)
    }

    /// Waits for whatever is being done to the service, such as a move that an earlier drain began.
    async fn until_idle(&self, service: &ServiceName, mut progress: impl FnMut(&Operation)) -> Result<()> {
        let fleet = self.fleet().await?;
        match fleet.services.get(service).and_then(|it| it.operation.as_deref()).filter(|it| it.is_running())
        {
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
