//! What a stand-in answers the master. It runs nothing, and reports what a real agent would if all went well.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use jiff::{SignedDuration, Timestamp};
use mcp_chassis::{
    database::lock,
    stream::{Reply, Stream, stream},
};
use mcp_proto::{
    assignment::Order,
    internal::{
        ApplyEvent, ApplyRequest, ApplyResult, CancelRequest, CancelResponse, GetAssignmentRequest,
        NodeUpdate, ProbeRequest, ProbeResult, PromoteRequest, PromoteResponse, PublishRequest,
        RoutingReport, ServiceReport, SetSchedulesRequest, WatchRequest, apply_event::Event,
        node_server::Node,
    },
    names::or_empty,
    spec::{ComponentSpec, RuntimeKind, digest},
    store::{self, ImagePin},
    v1::{
        CertificateInfo, ComponentInfo, ComponentState, NodeResources, Outcome, RouteView, ServiceInfo, Step,
    },
};
use tokio::sync::broadcast;
use tonic::{Request, Response, Status};

const GIB: i64 = 1 << 30;

pub struct Agent {
    address: SocketAddr,
    reports: Mutex<BTreeMap<String, ServiceReport>>,
    routing: Mutex<RoutingReport>,
    sequence: AtomicU64,
    updates: broadcast::Sender<NodeUpdate>,
}

pub fn resources() -> NodeResources {
    NodeResources {
        cpu_total_millicores: 16_000,
        cpu_free_millicores: fastrand::i64(13_000..15_000),
        memory_total_bytes: 64 * GIB,
        memory_free_bytes: fastrand::i64(50 * GIB..51 * GIB),
        disk_total_bytes: 1000 * GIB,
        disk_free_bytes: 700 * GIB,
    }
}

fn update(services: Vec<ServiceReport>, routing: Option<RoutingReport>) -> NodeUpdate {
    let runtimes = RuntimeKind::ALL.iter().map(|kind| (kind.to_string(), String::new())).collect();
    NodeUpdate { services, routing, runtimes, ..NodeUpdate::default() }
}

fn running(spec: &ComponentSpec) -> ComponentInfo {
    ComponentInfo {
        name: spec.name.to_string(),
        image: or_empty(spec.image.as_ref()),
        version: spec.version(),
        state: ComponentState::Running.into(),
        started_at: format!("{:.3}", Timestamp::now()),
        active: true,
        instance: format!("{:032x}{:032x}", fastrand::u128(..), fastrand::u128(..)),
        ..ComponentInfo::default()
    }
}

impl Agent {
    pub fn new(address: SocketAddr) -> Self {
        let (reports, routing, sequence) = Default::default();
        Self { address, reports, routing, sequence, updates: broadcast::channel(1024).0 }
    }

    pub fn services(&self) -> Vec<String> {
        lock(&self.reports).keys().cloned().collect()
    }

    fn next_sequence(&self) -> u64 {
        self.sequence.fetch_add(1, Ordering::Relaxed) + 1
    }

    fn alter(&self, service: &str, change: impl FnMut(&mut ComponentInfo)) -> Option<ServiceReport> {
        let mut reports = lock(&self.reports);
        let report = reports.get_mut(service)?;
        report.info.iter_mut().flat_map(|info| &mut info.components).for_each(change);
        report.sequence = self.next_sequence();
        Some(report.clone())
    }

    /// Changes the service's components, and tells the master.
    pub fn change(&self, service: &str, change: impl FnMut(&mut ComponentInfo)) {
        let _ = self.updates.send(update(Vec::from_iter(self.alter(service, change)), None));
    }

    /// Changes these services' figures, and tells the master in one message, as a real agent does.
    pub fn measure(&self, services: &[String], change: impl Fn(&mut ComponentInfo)) {
        let usages =
            services.iter().filter_map(|service| Some(self.alter(service, &change)?.usage())).collect();
        let _ = self.updates.send(NodeUpdate { usages, ..update(Vec::new(), None) });
    }

    fn add_route(&self, service: &str) {
        let (hostname, now) = (format!("{service}.svc.mcp.internal"), Timestamp::now());
        let certificate = CertificateInfo {
            serial: fastrand::u128(..).to_string(),
            not_before: format!("{now:.0}"),
            not_after: format!("{:.0}", now + SignedDuration::from_hours(90 * 24)),
            chain: vec![format!("CN={hostname}")],
            issuer: "CN=MCP root".into(),
        };
        let mut routing = lock(&self.routing);
        routing.routes.push(RouteView {
            hostname,
            service: service.into(),
            address: format!("{}:8443", self.address.ip()),
            mode: "l7".into(),
            backends: vec![format!("127.0.0.1:{}", fastrand::u16(10_000..32_768))],
            certificate: Some(certificate),
            certificate_source: "built-in".into(),
            ..RouteView::default()
        });
        routing.sequence = self.next_sequence();
        let _ = self.updates.send(update(Vec::new(), Some(routing.clone())));
    }
}

#[tonic::async_trait]
impl Node for Agent {
    type ApplyStream = Stream<ApplyEvent>;
    type WatchStream = Stream<NodeUpdate>;

    async fn promote(&self, _: Request<PromoteRequest>) -> Reply<PromoteResponse> {
        Ok(Response::new(PromoteResponse {}))
    }

    async fn set_schedules(&self, _: Request<SetSchedulesRequest>) -> Reply<ServiceReport> {
        Err(Status::unimplemented("a stand-in runs nothing on a schedule"))
    }

    async fn get_assignment(&self, _: Request<GetAssignmentRequest>) -> Reply<store::Assignment> {
        Err(Status::unimplemented("a stand-in is never ahead of its master"))
    }

    async fn apply(&self, request: Request<ApplyRequest>) -> Reply<Self::ApplyStream> {
        let order =
            request.into_inner().order.ok_or_else(|| Status::invalid_argument("there is no order"))?;
        let order = Order::try_from(order)?;
        let assignment = order.assignment();
        let spec =
            assignment.spec.as_ref().ok_or_else(|| Status::unimplemented("a stand-in only deploys"))?;
        let name = assignment.service.to_string();
        let info = ServiceInfo {
            name: name.clone(),
            active: true,
            components: spec.components.iter().map(running).collect(),
            revision: assignment.revision,
            ..ServiceInfo::default()
        };
        let (generation, sequence) = (assignment.generation, self.next_sequence());
        let report = ServiceReport { info: Some(info), generation, sequence, ..ServiceReport::default() };
        lock(&self.reports).insert(name.clone(), report.clone());
        self.change(&name, |_| {});

        let (mut events, mut images) = (Vec::new(), BTreeMap::new());
        for component in &spec.components {
            component.routes.iter().for_each(|_| self.add_route(&name));
            let id = digest(or_empty(component.image.as_ref()).as_bytes());
            let pin =
                ImagePin { digest: format!("registry.example.net/shop/app@sha256:{id}"), id, pulled: true };
            images.insert(component.name.to_string(), pin);
            for step in ["pull", "start"] {
                let step = |outcome| Event::Step(Step::new(step, Some(&component.name), outcome, ""));
                events.extend([Outcome::Running, Outcome::Ok].map(step));
            }
        }
        events.push(Event::Result(ApplyResult { report: Some(report), images, ..ApplyResult::default() }));
        Ok(Response::new(stream(async move |feed| {
            for event in events {
                feed.send(ApplyEvent { event: Some(event) }).await?;
            }
            Ok(())
        })))
    }

    async fn watch(&self, _: Request<WatchRequest>) -> Reply<Self::WatchStream> {
        let mut updates = self.updates.subscribe();
        let services = lock(&self.reports).values().cloned().collect();
        let snapshot = NodeUpdate {
            snapshot: true,
            resources: Some(resources()),
            data_root: "/srv".into(),
            ..update(services, Some(lock(&self.routing).clone()))
        };
        Ok(Response::new(stream(async move |feed| {
            feed.send(snapshot).await?;
            // If it falls behind the stream ends, and the master asks for another snapshot.
            while let Ok(update) = updates.recv().await {
                feed.send(update).await?;
            }
            Ok(())
        })))
    }

    async fn publish(&self, _: Request<PublishRequest>) -> Reply<RoutingReport> {
        Ok(Response::new(lock(&self.routing).clone()))
    }

    async fn cancel(&self, _: Request<CancelRequest>) -> Reply<CancelResponse> {
        Ok(Response::new(CancelResponse {}))
    }

    type ForwardStream = Stream<mcp_proto::v1::ForwardOutput>;

    async fn forward(
        &self,
        _: Request<tonic::Streaming<mcp_proto::v1::ForwardInput>>,
    ) -> Reply<Self::ForwardStream> {
        Err(Status::unimplemented("a stand-in has no ports"))
    }

    async fn probe(&self, _: Request<ProbeRequest>) -> Reply<ProbeResult> {
        Err(Status::unimplemented("a stand-in has no proxy"))
    }
}
