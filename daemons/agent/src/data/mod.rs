//! A service's data folder: measuring, snapshotting, archiving, replacing and removing it, and its single files.
//!
//! The agent decides, and stops and starts the service. The files are touched only by a helper, which is
//! another process, since under a rootless engine it has to be in the engine's user namespace.

pub mod chunks;
mod drill;
mod entries;
mod exclude;
mod files;
mod helper;
mod layout;
mod owners;
mod pack;
mod snapshot;
mod stamps;
mod swap;
mod unpack;
mod walk;

use std::{
    collections::BTreeMap,
    fs,
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
pub use helper::HelperCommand;
use helper::{Job, Work};
use layout::Layout;
use mcp_chassis::{
    database::lock,
    helper::Helper,
    stream::{Reply, Stream, detached},
};
use mcp_proto::{
    internal::{
        ArchiveEnd, ArchivePart, ArchivePiece, ArchiveRequest, AsideRequest, DataRequest, DataSurvey,
        DiscardResponse, DrillResult, EraseResponse, HoldRequest, Holding, SetAsideResponse, SnapshotInput,
        StagedFolder, SwapResponse, UnpackInput,
        archive_piece::Piece,
        data_server::{Data, DataServer},
        snapshot_input,
        unpack_input::Input,
    },
    names::ServiceName,
    v1::{Outcome, Step},
};
use swap::StagedFolders;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming, service::Routes};
use tracing::warn;

use crate::{node::Node, service::Service};

/// A master that takes nothing for this long must not keep a service stopped.
const LONGEST_STALL: Duration = Duration::from_secs(120);

pub fn serve(routes: Routes, node: &Arc<Node>) -> Routes {
    tokio::spawn(clear_leftovers(node.clone()));
    files::serve(routes, node).add_service(DataServer::new(Api::new(node)))
}

/// What an agent that was killed had begun.
async fn clear_leftovers(node: Arc<Node>) {
    for marker in
        fs::read_dir(node.host.config.database.beside(drill::MARKERS)).into_iter().flatten().flatten()
    {
        if let Err(error) =
            async { Folder::of(&node, &marker.file_name().to_string_lossy())?.clear_drill().await }.await
        {
            warn!(error = format!("{error:#}"), "cannot clear a drill");
        }
    }
    let leftovers = fs::read_dir(node.host.config.agent.data_root.join(layout::STAGING));
    for staging in leftovers.into_iter().flatten().flatten() {
        let clear = async {
            Folder::of(&node, &staging.file_name().to_string_lossy())?.begin(Work::Tidy).await?.finish().await
        };
        if let Err(error) = clear.await {
            warn!(path = %staging.path().display(), error = format!("{error:#}"), "cannot clear leftovers");
        }
    }
}

fn failed(error: anyhow::Error) -> Status {
    Status::failed_precondition(format!("{error:#}"))
}

/// One service's data folder on this node.
struct Folder {
    node: Arc<Node>,
    name: ServiceName,
    layout: Layout,
}

struct Outlet(mpsc::Sender<Result<ArchivePiece, Status>>);

impl Outlet {
    async fn send(&self, piece: Piece) -> Result<()> {
        let sent = self.0.send_timeout(Ok(ArchivePiece { piece: Some(piece) }), LONGEST_STALL).await;
        sent.ok().context("the master stopped reading")
    }

    async fn step(&self, name: &str, outcome: Outcome, detail: &str) -> Result<()> {
        self.send(Piece::Step(Step::new(name, None, outcome, detail))).await
    }

    async fn while_read<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            outcome = work => outcome,
            () = self.0.closed() => bail!("the master stopped reading"),
        }
    }
}

impl Folder {
    fn of(node: &Arc<Node>, service: &str) -> Result<Self> {
        let name = service.parse()?;
        Ok(Self { layout: Layout::of(&node.host.config, &name)?, node: node.clone(), name })
    }

    /// If this node has ever had it.
    fn service(&self) -> Option<Arc<Service>> {
        self.node.services().into_iter().find(|service| service.name == self.name)
    }

    fn is_running(&self) -> bool {
        self.service().is_some_and(|it| it.status().components.values().any(|seen| seen.is_running()))
    }

    async fn begin(&self, work: Work) -> Result<Helper> {
        Job::Folder { layout: self.layout.clone(), work }.start(&self.node.host.config).await
    }

    /// Returns what came of `work`, and why the service did not start again, if it didn't.
    async fn while_stopped<T>(&self, work: impl Future<Output = Result<T>>) -> Result<(T, Option<String>)> {
        match self.service() {
            Some(service) => service.while_stopped(work).await,
            None => Ok((work.await?, None)),
        }
    }

    /// No deploy can cross it.
    async fn while_undeployed<T: prost::Message + Default>(self, work: Work) -> Result<T> {
        let check = || {
            let (name, node) = (&self.name, &self.node.host.owner.node);
            ensure!(self.node.deployed(name).is_err(), "{name} is deployed on {node}; undeploy it first");
            Ok(())
        };
        check()?;
        let work = async {
            check()?;
            self.begin(work).await?.answer().await
        };
        Ok(self.while_stopped(work).await?.0)
    }

    /// Of each instance that runs, if it can be seen.
    async fn pids(&self) -> Result<Vec<Option<u32>>> {
        let (Some(service), mut pids) = (self.service(), Vec::new()) else { return Ok(Vec::new()) };
        for (runtime, instance) in service.live_instances().await? {
            pids.push(runtime.pid(&instance.id).await?);
        }
        Ok(pids)
    }

    async fn archive(
        &self,
        request: ArchiveRequest,
        staged: &StagedFolders,
        outlet: &Outlet,
    ) -> Result<ArchiveEnd> {
        let in_two_parts = request.part() == ArchivePart::First;
        ensure!(
            in_two_parts || !self.is_running(),
            "{} is running, so a verbatim copy would be torn",
            self.name
        );
        let mut helper = if request.part() == ArchivePart::Rest {
            let mut helper = staged.take(&self.name).await?.helper;
            helper.send(&()).await.map(|()| helper)?
        } else {
            staged.discard(&self.name).await;
            let pids = if in_two_parts { self.pids().await? } else { Vec::new() };
            self.begin(Work::Pack { in_two_parts, pids }).await?
        };
        loop {
            match helper.receive::<ArchivePiece>().await?.piece.context("an empty piece")? {
                Piece::End(end) if in_two_parts => {
                    staged.keep(&self.name, StagedFolder::default(), helper, request.keep_seconds).await;
                    return Ok(end);
                }
                Piece::End(end) => return helper.finish().await.map(|()| end),
                piece => outlet.send(piece).await?,
            }
        }
    }
}

/// The work outlives its reader, so that a service that it stopped is started again.
fn pieces<F>(work: impl FnOnce(Outlet) -> F) -> Reply<Stream<ArchivePiece>>
where
    F: Future<Output = Result<ArchiveEnd>> + Send + 'static,
{
    let (sender, receiver) = mpsc::channel(4);
    let working = work(Outlet(sender.clone()));
    tokio::spawn(async move {
        let last = working.await.map(|end| ArchivePiece { piece: Some(Piece::End(end)) });
        let _ = sender.send(last.map_err(failed)).await;
    });
    Ok(Response::new(receiver.into()))
}

fn shown(path: &Path) -> String {
    path.display().to_string()
}

struct Api {
    node: Arc<Node>,
    staged: Arc<StagedFolders>,
    /// Each lasts until it is dropped, or its time is up.
    holds: Mutex<BTreeMap<ServiceName, Streaming<Holding>>>,
}

impl Api {
    fn new(node: &Arc<Node>) -> Self {
        Self { node: node.clone(), staged: Arc::default(), holds: Mutex::default() }
    }

    fn folder(&self, service: &str) -> Result<Folder, Status> {
        Folder::of(&self.node, service).map_err(failed)
    }

    async fn dispose<T>(&self, request: Request<DataRequest>, work: Work) -> Reply<T>
    where
        T: prost::Message + Default + 'static,
    {
        let folder = self.folder(&request.get_ref().service)?;
        self.staged.discard(&folder.name).await;
        detached(async { folder.while_undeployed(work).await.map(Response::new).map_err(failed) }).await
    }
}

#[tonic::async_trait]
impl Data for Api {
    type ArchiveStream = Stream<ArchivePiece>;
    type SnapshotStream = Stream<ArchivePiece>;

    async fn survey(&self, request: Request<DataRequest>) -> Reply<DataSurvey> {
        let helper = self.folder(&request.get_ref().service)?.begin(Work::Survey).await.map_err(failed)?;
        helper.answer().await.map(Response::new).map_err(failed)
    }

    async fn archive(&self, request: Request<ArchiveRequest>) -> Reply<Self::ArchiveStream> {
        let (mut folder, staged) = (self.folder(&request.get_ref().service)?, self.staged.clone());
        folder.layout.has_processes = request.get_ref().has_processes;
        pieces(async move |outlet| {
            outlet.while_read(folder.archive(request.into_inner(), &staged, &outlet)).await
        })
    }

    async fn snapshot(&self, request: Request<Streaming<SnapshotInput>>) -> Reply<Self::SnapshotStream> {
        let mut inputs = request.into_inner();
        let Some(snapshot_input::Input::Order(order)) = inputs.message().await?.and_then(|first| first.input)
        else {
            return Err(Status::invalid_argument("the first message must be `order`"));
        };
        let mut folder = self.folder(&order.service)?;
        folder.layout.has_processes = order.has_processes;
        self.staged.discard(&folder.name).await;
        pieces(async move |outlet| folder.snapshot(order, inputs, &outlet).await)
    }

    async fn drill(&self, request: Request<StagedFolder>) -> Reply<DrillResult> {
        let (folder, given_up) = (self.folder(&request.get_ref().service)?, CancellationToken::new());
        let (staged, _while_awaited) =
            (self.staged.take(&folder.name).await.map_err(failed)?, given_up.clone().drop_guard());
        detached(async move {
            let result = folder.drill(staged.folder.path.as_ref(), given_up).await;
            // It deletes the folder, and ends with an error, having been told nothing.
            let _ = staged.helper.finish().await;
            result.map(Response::new).map_err(failed)
        })
        .await
    }

    async fn hold_requests(&self, request: Request<HoldRequest>) -> Reply<Holding> {
        let request = request.into_inner();
        let service = request.service.parse()?;
        if request.seconds == 0 {
            lock(&self.holds).remove(&service);
        } else {
            let holding = self.node.router.proxy.hold_requests(request).await.map_err(failed)?;
            lock(&self.holds).insert(service, holding);
        }
        Ok(Response::new(Holding {}))
    }

    async fn remove_aside(&self, request: Request<AsideRequest>) -> Reply<EraseResponse> {
        let AsideRequest { service, name } = request.into_inner();
        let helper = self.folder(&service)?.begin(Work::RemoveAside(name)).await.map_err(failed)?;
        helper.answer().await.map(Response::new).map_err(failed)
    }

    async fn stage(&self, request: Request<Streaming<UnpackInput>>) -> Reply<StagedFolder> {
        let mut inputs = request.into_inner();
        let Some(Input::Start(start)) = inputs.message().await?.and_then(|first| first.input) else {
            return Err(Status::invalid_argument("the first message must be `start`"));
        };
        let mut folder = self.folder(&start.service)?;
        folder.layout.has_processes = start.has_processes;
        self.staged.stage(&folder, start, inputs).await.map(Response::new).map_err(failed)
    }

    async fn swap(&self, request: Request<StagedFolder>) -> Reply<SwapResponse> {
        let (folder, staged) = (self.folder(&request.get_ref().service)?, self.staged.clone());
        let given_up = CancellationToken::new();
        let _while_awaited = given_up.clone().drop_guard();
        detached(async move {
            staged.swap(&folder, request.into_inner(), given_up).await.map(Response::new).map_err(failed)
        })
        .await
    }

    async fn discard(&self, request: Request<DataRequest>) -> Reply<DiscardResponse> {
        self.staged.discard(&request.get_ref().service.parse()?).await;
        Ok(Response::new(DiscardResponse {}))
    }

    async fn set_aside(&self, request: Request<DataRequest>) -> Reply<SetAsideResponse> {
        self.dispose(request, Work::SetAside).await
    }

    async fn erase(&self, request: Request<DataRequest>) -> Reply<EraseResponse> {
        self.dispose(request, Work::Erase).await
    }
}

/// Whether the node has anything of the service's, in its data folder or set aside.
pub async fn has_any(node: &Arc<Node>, service: &ServiceName) -> Result<bool, Status> {
    let request = Request::new(DataRequest { service: service.to_string() });
    let found = Api::new(node).survey(request).await?.into_inner();
    Ok(found.has_data || !found.aside.is_empty())
}

pub async fn erase(node: &Arc<Node>, service: &ServiceName) -> Result<(), Status> {
    Api::new(node).erase(Request::new(DataRequest { service: service.to_string() })).await.map(drop)
}
