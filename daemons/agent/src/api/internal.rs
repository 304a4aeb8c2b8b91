//! What the master calls.

use std::time::Duration;

use mcp_chassis::{
    access,
    stream::{Feed, Reply, Stream, detached, internal, stream},
};
use mcp_proto::{
    assignment::{Order, Trial},
    internal::{
        ApplyEvent, ApplyRequest, ApplyResult, CancelRequest, CancelResponse, GetAssignmentRequest,
        NodeUpdate, ProbeRequest, ProbeResult, PromoteRequest, PromoteResponse, PublishRequest,
        RoutingReport, ServiceReport, SetSchedulesRequest, WatchRequest, apply_event::Event, node_server,
    },
    masters::Masters,
    names::or_empty,
    publication::Publication,
    spec::RuntimeKind,
    store,
};
use tokio::sync::mpsc;
use tonic::{Request, Response, Status};
use tracing::warn;

use super::Api;
use crate::{
    node::Node,
    routing::Running,
    service::Reported,
    service::{self, FailureKind, News, Terms},
};

/// Holds every step of the largest service. Only a pull's progress can overflow it, and may be dropped.
const STEP_QUEUE: usize = 1024;

#[tonic::async_trait]
impl node_server::Node for Api {
    type ApplyStream = Stream<ApplyEvent>;
    type WatchStream = Stream<NodeUpdate>;

    async fn apply(&self, request: Request<ApplyRequest>) -> Reply<Self::ApplyStream> {
        let request = request.into_inner();
        let order =
            Order::try_from(request.order.ok_or_else(|| Status::invalid_argument("there is no order"))?)?;
        if order.assignment().spec_digest() != request.spec_digest {
            return Err(Status::failed_precondition(format!(
                "the definition has a key that this agent ({}) does not know; upgrade the agent",
                mcp_proto::VERSION
            )));
        }
        let service = self.node.service(&order.assignment().service);
        let terms = Terms {
            patience: Duration::from_secs(request.timeout_seconds.into()),
            secrets: request.secrets,
            operation: Some(request.operation).filter(|id| *id != 0),
            is_covered: request.covered,
            awaits_promotion: request.awaits_promotion,
            runtimes: self.node.runtimes_in_use(),
            purged_through: self.node.host.store.purged_through().await.map_err(internal)?,
        };
        let (sender, mut events) = mpsc::channel(STEP_QUEUE);
        let node = self.node.clone();
        let work = tokio::spawn(async move {
            let progress = |step| drop(sender.try_send(Event::Step(step)));
            let show = |news| match news {
                News::Step(step) => progress(step),
                News::Ready => drop(sender.try_send(Event::Ready(true))),
                News::Paused | News::Ended(..) => {}
            };
            let deploying = match &order {
                Order::Trial(Trial { assignment, mode, .. }) if mode.deploys() => assignment.spec.clone(),
                Order::Trial(_) | Order::Settled(_) => None,
            };
            let work = service.carry_out(service::Request::Order(Box::new(order), terms), show);
            let failure = node.with_routes(deploying.as_deref(), &progress, work).await.err();
            let (kind, now) = (failure.as_ref().map(|it| it.kind), service.status());
            let (error, last_lines) = failure.map(|it| (it.message, it.last_lines)).unwrap_or_default();
            ApplyResult {
                error,
                last_lines,
                held: kind == Some(FailureKind::Held),
                outdated: kind == Some(FailureKind::Outdated),
                report: Some(now.report()),
                images: (*now.record.assignment.images).clone().into_iter().collect(),
            }
        });
        Ok(Response::new(stream(async move |feed| {
            while let Some(event) = events.recv().await {
                feed.send(ApplyEvent { event: Some(event) }).await?;
            }
            let result = work.await.map_err(|error| Status::internal(error.to_string()))?;
            feed.send(ApplyEvent { event: Some(Event::Result(result)) }).await
        })))
    }

    async fn cancel(&self, request: Request<CancelRequest>) -> Reply<CancelResponse> {
        self.node.service(&request.get_ref().service.parse()?).cancel(request.get_ref().operation);
        Ok(Response::new(CancelResponse {}))
    }

    async fn publish(&self, request: Request<PublishRequest>) -> Reply<RoutingReport> {
        let PublishRequest {
            publications,
            await_certificates,
            revocations,
            node_addresses,
            challenge,
            peers,
        } = request.into_inner();
        challenge.into_iter().for_each(|challenge| self.node.router.answer_for_another_edge(challenge));
        let is_peer = self.node.host.owner.fleet.is_none() && crate::network::files::is_set_up();
        if let Some(table) = peers.filter(|_| is_peer).map(TryInto::try_into).transpose()? {
            let stored = tokio::task::spawn_blocking(|| crate::network::files::take(table)).await;
            stored.map_err(|error| internal(error.into()))?.map_err(internal)?;
        }
        self.node.revoke(revocations.unwrap_or_default()).await.map_err(internal)?;
        let publications: Vec<_> =
            publications.into_iter().map(Publication::try_from).collect::<Result<_, _>>()?;
        let node = self.node.clone();
        detached(async move {
            for purged in publications.iter().filter(|it| it.is_purged) {
                super::purge::follow_master(&node, &purged.service).await?;
            }
            if let Some(addresses) = node_addresses {
                node.router.adopt_node_addresses(addresses).await.map_err(internal)?;
            }
            node.router.publish(publications, await_certificates).await.map_err(internal)
        })
        .await?;
        Ok(Response::new(self.node.router.report.borrow().clone()))
    }

    async fn promote(&self, request: Request<PromoteRequest>) -> Reply<PromoteResponse> {
        self.node.service(&request.get_ref().service.parse()?).promote(request.get_ref().generation);
        Ok(Response::new(PromoteResponse {}))
    }

    async fn set_schedules(&self, request: Request<SetSchedulesRequest>) -> Reply<ServiceReport> {
        let SetSchedulesRequest { service, schedules } = request.into_inner();
        let service = self.node.service(&service.parse()?);
        service.set_schedules(schedules).await.map_err(|error| Status::internal(error.to_string()))?;
        Ok(Response::new(service.status().report()))
    }

    async fn get_assignment(&self, request: Request<GetAssignmentRequest>) -> Reply<store::Assignment> {
        let service = self.node.service(&request.get_ref().service.parse()?);
        Ok(Response::new((&service.status().record.assignment).into()))
    }

    type ForwardStream = Stream<mcp_proto::v1::ForwardOutput>;

    async fn forward(
        &self,
        request: Request<tonic::Streaming<mcp_proto::v1::ForwardInput>>,
    ) -> Reply<Self::ForwardStream> {
        crate::node::forward::join(&self.node, request.into_inner()).await.map(Response::new)
    }

    async fn probe(&self, request: Request<ProbeRequest>) -> Reply<ProbeResult> {
        let service = self
            .node
            .deployed(&request.get_ref().service.parse()?)
            .ok()
            .filter(|_| !request.get_ref().as_edge);
        if let Some(service) = &service {
            service.refresh().await;
        }
        let status = service.map(|service| service.status().clone());
        let running = status.as_ref().map(|status| Running {
            record: status.record.clone(),
            components: status
                .components
                .iter()
                .filter(|(_, it)| it.is_running())
                .map(|(name, _)| name.clone())
                .collect(),
        });
        let result = self.node.router.probe(request.into_inner(), running).await?;
        Ok(Response::new(ProbeResult { report: status.map(|it| it.report()), ..result }))
    }

    async fn watch(&self, request: Request<WatchRequest>) -> Reply<Self::WatchStream> {
        // A full disk must not cut the node off. The epoch then holds until the agent restarts.
        if let Some(epoch) = access::caller(&request)?.epoch
            && let Err(error) = self.node.host.store.raise_epoch(epoch).await
        {
            warn!(error = format!("{error:#}"), "cannot store which master leads");
        }
        if let Some(masters) = request.get_ref().masters.parse().ok().filter(|it| *it != Masters::default()) {
            // The next heartbeat does it again, and tells of a failure.
            let _ = crate::master::remember(&self.node.host.config, &masters);
        }
        let (node, settings) = (self.node.clone(), request.into_inner().settings.unwrap_or_default());
        detached(async move { node.router.adopt_settings(settings).await.map_err(internal) }).await?;
        let node = self.node.clone();
        node.master_called.notify_one();
        Ok(Response::new(stream(async move |feed| watch(&node, feed).await)))
    }
}

async fn watch(node: &Node, feed: Feed<NodeUpdate>) -> Result<(), Status> {
    let mut reported = node.shared.reported.subscribe();
    let mut problems = node.runtime_problems.subscribe();
    let mut routing = node.router.report.subscribe();
    let mut findings = node.findings.subscribe();
    let mut traffic = node.traffic.subscribe();
    let mut network = node.network.subscribe();
    let (mut has_rerouted, mut has_counted, mut has_relinked) = (true, true, true);
    // The master places by what the runtimes can do, so they get a moment to say.
    let tried = problems.wait_for(|problems| problems.len() == RuntimeKind::ALL.len());
    let _ = tokio::time::timeout(Duration::from_secs(2), tried).await;

    // `None`: every service.
    let mut changed = None;
    loop {
        let services = node.services();
        let is_changed = |name| changed.as_ref().is_none_or(|it: &Reported| it.changed.contains(name));
        let is_measured = |name| changed.as_ref().is_some_and(|it| it.measured.contains(name));
        let runtimes = problems.borrow_and_update().clone();
        let update = NodeUpdate {
            snapshot: changed.is_none(),
            services: services
                .iter()
                .filter(|it| is_changed(&it.name))
                .map(|it| it.status().report())
                .collect(),
            usages: services
                .iter()
                .filter(|it| is_measured(&it.name))
                .map(|it| it.status().report().usage())
                .collect(),
            runtimes: runtimes.into_iter().map(|(kind, problem)| (kind.to_string(), problem)).collect(),
            problems: node.problems(),
            traffic: (std::mem::take(&mut has_counted) || changed.is_none())
                .then(|| traffic.borrow_and_update().clone()),
            network: (std::mem::take(&mut has_relinked) || changed.is_none())
                .then(|| network.borrow_and_update().clone()),
            build: or_empty(changed.is_none().then(mcp_proto::release::own_build)),
            data_root: or_empty(changed.is_none().then(|| node.host.config.agent.data_root.display())),
            privileges: changed.is_none().then(|| node.host.config.privileges()),
            resources: changed.is_none().then(|| node.machine.resources()),
            routing: (std::mem::take(&mut has_rerouted) || changed.is_none())
                .then(|| routing.borrow_and_update().clone()),
        };
        feed.send(update).await?;
        changed = tokio::select! {
            // One that has fallen behind sends everything.
            names = reported.recv() => names.ok(),
            _ = problems.changed() => Some(Reported::default()),
            _ = findings.changed() => Some(Reported::default()),
            _ = traffic.changed() => {
                has_counted = true;
                Some(Reported::default())
            }
            _ = network.changed() => {
                has_relinked = true;
                Some(Reported::default())
            }
            _ = routing.changed() => {
                has_rerouted = true;
                Some(Reported::default())
            }
        };
    }
}
