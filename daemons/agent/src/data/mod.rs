//! A service's data folder: measuring, archiving, replacing and removing it, and its single files.
//!
//! The agent decides, and stops and starts the service. The files are touched only by a helper, which is
//! another process, since under a rootless engine it has to be in the engine's user namespace.

pub mod chunks;
mod databases;
mod exclude;
mod files;
mod helper;
mod hook;
mod layout;
mod owners;
mod pack;
mod swap;
mod unpack;
mod walk;

use std::{fs, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
pub use helper::HelperCommand;
use helper::{Helper, Job, Work};
use layout::Layout;
use mcp_chassis::stream::{Reply, Stream, detached};
use mcp_proto::{
    internal::{
        ArchiveEnd, ArchivePiece, ArchiveRequest, DataRequest, DataSurvey, DiscardResponse, EraseResponse,
        SetAsideResponse, StagedFolder, SwapResponse, UnpackInput,
        archive_piece::Piece,
        data_server::{Data, DataServer},
        unpack_input::Input,
    },
    names::ServiceName,
    spec::SnapshotMethod,
    v1::{Outcome, SnapshotConfig, Step},
};
use pack::Manner;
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
        Helper::start(&Job::Folder { layout: self.layout.clone(), work }, &self.node.host.config).await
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

    async fn pack(&self, manner: Manner, outlet: &Outlet) -> Result<ArchiveEnd> {
        let relay = async {
            let mut helper = self.begin(Work::Pack(manner)).await?;
            loop {
                match helper.receive::<ArchivePiece>().await?.piece.context("an empty piece")? {
                    Piece::End(end) => return helper.finish().await.map(|()| end),
                    piece => outlet.send(piece).await?,
                }
            }
        };
        outlet.while_read(relay).await
    }

    async fn archive(&self, snapshot: Option<SnapshotConfig>, outlet: &Outlet) -> Result<ArchiveEnd> {
        let Some(config) = snapshot else {
            ensure!(!self.is_running(), "{} is running, so a verbatim copy would be torn", self.name);
            return self.pack(Manner::Verbatim, outlet).await;
        };
        let method: SnapshotMethod = config.method.parse()?;
        exclude::Excludes::new(&config.excludes)?;
        let manner = Manner::Snapshot {
            exclude: config.excludes.clone(),
            may_tear: method == SnapshotMethod::Full && self.is_running(),
        };
        if method == SnapshotMethod::Stop {
            let work = async {
                outlet.step("stop", Outcome::Ok, "").await?;
                self.pack(manner, outlet).await
            };
            outlet.step("stop", Outcome::Running, "").await?;
            let (mut end, trouble) = self.while_stopped(work).await?;
            end.warnings.extend(trouble.map(|why| format!("{} did not start again: {why}", self.name)));
            return Ok(end);
        }
        if let Some(hook) = hook::Hook::of(&self.name, method, &config.grpc_method) {
            outlet.step("hook", Outcome::Running, "").await?;
            let done = outlet.while_read(hook.run(&self.node, &self.name, &config.component)).await;
            if let Some(hook::HookFailure { said, .. }) =
                done.as_ref().err().and_then(|error| error.downcast_ref())
            {
                outlet.send(Piece::LastWords(said.clone())).await?;
            }
            outlet.step("hook", Outcome::Ok, &done?).await?;
        }
        self.pack(manner, outlet).await
    }
}

fn shown(path: &Path) -> String {
    path.display().to_string()
}

struct Api {
    node: Arc<Node>,
    staged: Arc<StagedFolders>,
}

impl Api {
    fn new(node: &Arc<Node>) -> Self {
        Self { node: node.clone(), staged: Arc::default() }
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

    async fn survey(&self, request: Request<DataRequest>) -> Reply<DataSurvey> {
        let helper = self.folder(&request.get_ref().service)?.begin(Work::Survey).await.map_err(failed)?;
        helper.answer().await.map(Response::new).map_err(failed)
    }

    async fn archive(&self, request: Request<ArchiveRequest>) -> Reply<Self::ArchiveStream> {
        let ArchiveRequest { service, snapshot, has_processes } = request.into_inner();
        let mut folder = self.folder(&service)?;
        folder.layout.has_processes = has_processes;
        self.staged.discard(&folder.name).await;
        let (sender, receiver) = mpsc::channel(4);
        // It outlives its reader, so that a service that it stopped is started again.
        tokio::spawn(async move {
            let outlet = Outlet(sender);
            let last = folder.archive(snapshot, &outlet).await;
            let last = last.map(|end| ArchivePiece { piece: Some(Piece::End(end)) });
            let _ = outlet.0.send(last.map_err(failed)).await;
        });
        Ok(Response::new(receiver.into()))
    }

    async fn stage(&self, request: Request<Streaming<UnpackInput>>) -> Reply<StagedFolder> {
        let mut inputs = request.into_inner();
        let Some(Input::Start(start)) = inputs.message().await?.and_then(|first| first.input) else {
            return Err(Status::invalid_argument("the first message must be `start`"));
        };
        let mut folder = self.folder(&start.service)?;
        folder.layout.has_processes = start.has_processes;
        let keep_for = Duration::from_secs(start.keep_seconds.into());
        let id = self.staged.stage(&folder, keep_for, inputs).await.map_err(failed)?;
        Ok(Response::new(StagedFolder { service: start.service, id }))
    }

    async fn swap(&self, request: Request<StagedFolder>) -> Reply<SwapResponse> {
        let (folder, id, staged) =
            (self.folder(&request.get_ref().service)?, request.get_ref().id, self.staged.clone());
        let given_up = CancellationToken::new();
        let _while_awaited = given_up.clone().drop_guard();
        detached(async move { staged.swap(&folder, id, given_up).await.map(Response::new).map_err(failed) })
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
