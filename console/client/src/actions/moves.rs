//! Moving services with their data, emptying nodes, and forgetting what is dead.

use std::collections::BTreeSet;

use futures_util::{StreamExt, stream};
use mcp_proto::{
    names::{NodeName, ServiceName, or_empty},
    v1::{
        DrainRequest, Operation, OperationKind, Outcome, Plan, PurgeRequest, PurgedService, Remedy,
        ServiceMove, SetDrainingRequest, SubmitOperationRequest,
    },
};

use crate::{Client, Error, Result};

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

    /// The same with `force` or `from_snapshot`, if that is the remedy for its refusal or failure.
    pub fn with(&self, remedy: Remedy) -> Option<Self> {
        let force = self.force || remedy == Remedy::Force;
        let from_snapshot = self.from_snapshot || remedy == Remedy::FromSnapshot;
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
        service: &'a str,
        number: usize,
        of: usize,
    },
    Progress(&'a Operation),
}

/// Moving every service off a node.
#[derive(Debug, Clone, PartialEq)]
pub struct Drain {
    pub node: NodeName,
    /// `None`: wherever placement puts each.
    pub to: Option<NodeName>,
    /// Set aside data that a target has already.
    pub force: bool,
    /// The node goes on taking new services.
    pub keep_open: bool,
}

impl Drain {
    pub fn of(node: NodeName) -> Self {
        Self { node, to: None, force: false, keep_open: false }
    }

    fn request(&self) -> DrainRequest {
        DrainRequest {
            node: self.node.to_string(),
            to: or_empty(self.to.as_ref()),
            force: self.force,
            keep_open: self.keep_open,
        }
    }
}

impl Client {
    async fn destination(&self, migration: Migration) -> Result<Destination> {
        let plan = async |migration: &Migration| match self.plan_migration(migration).await {
            Err(Error::Refused { message, remedy, .. }) => Ok(Err((message, remedy))),
            other => other.map(Ok),
        };
        let plain = plan(&migration).await?;
        let retry = plain.as_ref().err().and_then(|(_, remedy)| migration.with(*remedy));
        let plain = plain.map_err(|(message, _)| message);
        Ok(match retry {
            Some(retry) => Destination {
                plan: plan(&retry).await?.map_err(|(message, _)| message),
                migration: retry,
                obstacle: plain.err(),
            },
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

    /// A draining node is given nothing new. Resuming one also ends its drain, after the move under way.
    pub async fn set_draining(&self, node: &NodeName, draining: bool) -> Result<()> {
        let request = SetDrainingRequest { node: node.to_string(), draining };
        self.call(async move |mut master| master.set_draining(request).await).await.map(drop)
    }

    /// Each service's target, or why it can't move.
    pub async fn plan_drain(&self, drain: &Drain) -> Result<Vec<ServiceMove>> {
        let request = drain.request();
        Ok(self.call(async move |mut master| master.plan_drain(request).await).await?.moves)
    }

    /// Has the master move the services, one at a time, and returns what came of each. It goes on without this
    /// client, and asked again it is joined where it is.
    pub async fn drain(&self, drain: &Drain, mut tell: impl FnMut(Emptying)) -> Result<Vec<ServiceMove>> {
        let (request, mut told) = (drain.request(), BTreeSet::new());
        let id = self.call(async move |mut master| master.drain_node(request).await).await?.id;
        loop {
            let is_new = |it: &ServiceMove, told: &BTreeSet<String>| {
                it.outcome() != Outcome::Unknown && !told.contains(&it.service)
            };
            let operation =
                self.follow_while(id, &mut |now| !now.moves.iter().any(|it| is_new(it, &told))).await?;
            let mut begun = Vec::from_iter(operation.moves.iter().filter(|it| is_new(it, &told)));
            begun.sort_by_key(|it| it.operation);
            for ServiceMove { service, operation: migration, .. } in begun {
                told.insert(service.clone());
                tell(Emptying::Turn { service, number: told.len(), of: operation.moves.len() });
                if *migration != 0 {
                    self.follow(*migration, &mut |it| tell(Emptying::Progress(it))).await?;
                }
            }
            if !operation.is_running() {
                return Ok(operation.moves);
            }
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
        Ok(self.backend().purge(request).await?.services)
    }
}
