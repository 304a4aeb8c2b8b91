//! Archives on their way from a node or to one. Only a few pieces are in memory at a time.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use mcp_backup::Compression;
use mcp_proto::{
    dial::{self, Connection},
    internal::{
        ArchiveEnd, ArchivePart, ArchivePiece, ArchiveRequest, AsideRequest, DataRequest, DataSurvey,
        DrillResult, HoldRequest, StagedFolder, SwapResponse, UnpackInput, UnpackStart, archive_piece::Piece,
        data_client::DataClient, unpack_input::Input,
    },
    names::{NodeName, ServiceName},
    spec::RuntimeKind,
    v1::{Outcome, SnapshotInfo, Step},
};
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use super::{
    Progress,
    pool::{self, failure},
};
use crate::{state::Master, store::snapshots::Export};

const REPORT_EVERY: Duration = Duration::from_millis(300);
/// A node keeps what it has unpacked while the others of a restore unpack theirs.
const WAIT_FOR_REPLICAS_SECONDS: u32 = 24 * 3600;

fn data(master: &Master, node: &NodeName) -> Result<DataClient<Connection>> {
    pool::connection(master, node).map(DataClient::new).map_err(|status| failure(node, status))
}

pub(super) async fn bulk_data(master: &Master, node: &NodeName) -> Result<DataClient<Connection>> {
    pool::for_bulk(master, node)
        .await
        .map(DataClient::new)
        .map_err(|status| anyhow!(status.message().to_owned()))
}

pub async fn survey(master: &Master, service: &ServiceName, node: &NodeName) -> Result<DataSurvey> {
    let surveyed = data(master, node)?.survey(DataRequest { service: service.to_string() }).await;
    surveyed.map(tonic::Response::into_inner).map_err(|status| failure(node, status))
}

pub async fn set_aside(master: &Master, service: &ServiceName, node: &NodeName) -> Result<()> {
    let done = data(master, node)?.set_aside(DataRequest { service: service.to_string() }).await;
    done.map(drop).map_err(|status| failure(node, status))
}

pub async fn erase(master: &Master, service: &ServiceName, node: &NodeName) -> Result<()> {
    let done = data(master, node)?.erase(DataRequest { service: service.to_string() }).await;
    done.map(drop).map_err(|status| failure(node, status))
}

pub async fn remove_aside(master: &Master, service: &ServiceName, node: &NodeName, name: &str) -> Result<()> {
    let done = data(master, node)?
        .remove_aside(AsideRequest { service: service.to_string(), name: name.into() })
        .await;
    done.map(drop).map_err(|status| failure(node, status))
}

/// On what was staged last.
pub async fn drill(master: &Master, node: &NodeName, folder: StagedFolder) -> Result<DrillResult> {
    data(master, node)?
        .drill(folder)
        .await
        .map(tonic::Response::into_inner)
        .map_err(|status| failure(node, status))
}

/// Zero seconds lets them go.
pub async fn hold_requests(
    master: &Master,
    service: &ServiceName,
    node: &NodeName,
    seconds: u32,
) -> Result<()> {
    let request = HoldRequest { service: service.to_string(), seconds };
    timeout(pool::FIRST_ANSWER, data(master, node)?.hold_requests(request)).await??;
    Ok(())
}

/// A node that is not told deletes what it staged by itself, later.
pub async fn discard(master: &Master, service: &ServiceName, node: &NodeName) {
    if let Ok(mut agent) = data(master, node) {
        let _ =
            timeout(pool::FIRST_ANSWER, agent.discard(DataRequest { service: service.to_string() })).await;
    }
}

/// Makes a staged folder the data folder. An error means that the node did not say whether it has.
pub async fn swap(
    master: &Master,
    service: &ServiceName,
    node: &NodeName,
    id: u64,
    only: &str,
) -> Result<SwapResponse> {
    loop {
        let folder =
            StagedFolder { service: service.to_string(), id, only: only.into(), ..StagedFolder::default() };
        match async { DataClient::new(pool::connection(master, node)?).swap(folder).await }.await {
            Ok(swapped) => return Ok(swapped.into_inner()),
            Err(status) if dial::is_link_failure(&status) && pool::comes_back(master, node).await => {}
            Err(status) => return Err(failure(node, status)),
        }
    }
}

/// One step that moves bytes.
pub(super) struct Meter<'a> {
    name: &'static str,
    progress: Progress<'a>,
    /// When it was first reported, and last.
    reported: Option<(Instant, Instant)>,
}

impl<'a> Meter<'a> {
    pub fn new(name: &'static str, progress: Progress<'a>) -> Self {
        Self { name, progress, reported: None }
    }

    pub fn conclude(mut self, bytes: u64, warnings: &[String]) {
        let outcome = if warnings.is_empty() { Outcome::Ok } else { Outcome::Warning };
        self.report(outcome, warnings.join("\n"), bytes, bytes);
    }

    fn report(&mut self, outcome: Outcome, detail: String, done: u64, total: u64) {
        let now = Instant::now();
        let began = self.reported.map_or(now, |(began, _)| began);
        self.reported = Some((began, now));
        (self.progress)(Step {
            bytes_done: done,
            bytes_total: total.max(done),
            bytes_per_second: (done as f64 / (now - began).max(REPORT_EVERY).as_secs_f64()) as u64,
            ..Step::new(self.name, None, outcome, detail)
        });
    }

    pub fn advance(&mut self, done: u64, total: u64) {
        if self.reported.is_none_or(|(_, last)| last.elapsed() >= REPORT_EVERY) {
            self.report(Outcome::Running, String::new(), done, total);
        }
    }
}

pub(super) async fn next_piece(node: &NodeName, pieces: &mut Streaming<ArchivePiece>) -> Result<Piece> {
    let message = pieces.message().await.map_err(|status| failure(node, status))?;
    message.and_then(|it| it.piece).with_context(|| format!("{node} cut the archive short"))
}

/// Where an archive comes from.
enum Source<'a> {
    Node(&'a NodeName, Box<Streaming<ArchivePiece>>),
    Snapshot(&'a SnapshotInfo, Export),
}

impl Source<'_> {
    async fn next(&mut self, master: &Master) -> Result<Piece> {
        match self {
            Self::Node(node, pieces) => next_piece(node, pieces).await,
            Self::Snapshot(snapshot, export) => match export.next().await {
                Err(error) => Err(master.snapshots.explain(&snapshot.service, error).await),
                piece => piece,
            },
        }
    }
}

fn start(master: &Master, service: &str) -> UnpackStart {
    UnpackStart {
        service: service.to_owned(),
        has_processes: has_processes(master, service),
        keep_seconds: master.config.timeouts.snapshot.0.as_secs().try_into().unwrap_or(u32::MAX),
        ..UnpackStart::default()
    }
}

/// Returns the folder that the node has unpacked beside its data, and verified.
async fn stage(
    master: &Master,
    node: &NodeName,
    start: UnpackStart,
    mut source: Source<'_>,
    mut meter: Meter<'_>,
) -> Result<StagedFolder> {
    let (sender, inputs) = mpsc::channel(4);
    let feeding = async {
        let (sender, mut input, mut end) = (sender, Input::Start(start), None::<ArchiveEnd>);
        loop {
            // If the node has refused, its refusal is to be the error.
            if sender.send(UnpackInput { input: Some(input) }).await.is_err() {
                return std::future::pending().await;
            }
            if let Some(end) = end {
                return Ok(end);
            }
            input = loop {
                match source.next(master).await? {
                    Piece::Data(data) => break Input::Data(data),
                    Piece::End(last) => break Input::Crc32(end.insert(last).crc32),
                    Piece::Progress(so_far) => meter.advance(so_far.done, so_far.total),
                    _ => {}
                }
            };
        }
    };
    let unpacking = async {
        let unpacked = bulk_data(master, node).await?.stage(ReceiverStream::new(inputs)).await;
        anyhow::Ok(unpacked.map_err(|status| failure(node, status))?.into_inner())
    };
    let (end, staged) = tokio::try_join!(biased; feeding, unpacking)?;
    meter.conclude(end.data_bytes, &[end.warnings, staged.warnings.clone()].concat());
    Ok(staged)
}

/// As the step "copy" or, for a first part, "precopy".
pub async fn stage_copy(
    master: &Master,
    service: &ServiceName,
    [from, to]: [&NodeName; 2],
    part: ArchivePart,
    progress: Progress<'_>,
) -> Result<u64> {
    ensure!(from != to, "the data of {service} is on {to} already");
    let start = UnpackStart { part: part.into(), ..start(master, service.as_str()) };
    let UnpackStart { service, has_processes, keep_seconds, .. } = start.clone();
    let opened = bulk_data(master, from)
        .await?
        .archive(ArchiveRequest { service, part: part.into(), has_processes, keep_seconds })
        .await;
    let source = Source::Node(from, opened.map_err(|status| failure(from, status))?.into_inner().into());
    let meter = Meter::new(if part == ArchivePart::First { "precopy" } else { "copy" }, progress);
    Ok(stage(master, to, start, source, meter).await?.id)
}

/// As the step "unpack". With an empty `only`, all of it.
pub async fn stage_snapshot(
    master: &Master,
    snapshot: &SnapshotInfo,
    only: &str,
    node: &NodeName,
    progress: Progress<'_>,
) -> Result<StagedFolder> {
    let source = Source::Snapshot(
        snapshot,
        master.snapshots.export(snapshot, only.as_ref(), Compression::AsStored).await?,
    );
    let mut start = UnpackStart { only: only.into(), ..start(master, &snapshot.service) };
    if master.read(|fleet| fleet.services.get(&*snapshot.service).is_some_and(|it| it.deployed().count() > 1))
    {
        start.keep_seconds = start.keep_seconds.max(WAIT_FOR_REPLICAS_SECONDS);
    }
    stage(master, node, start, source, Meter::new("unpack", progress)).await
}

pub(super) fn has_processes(master: &Master, service: &str) -> bool {
    master.read(|fleet| {
        fleet.services.get(service).is_some_and(|it| it.spec.runtimes().contains(&RuntimeKind::Process))
    })
}
