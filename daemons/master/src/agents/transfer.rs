//! Archives on their way from a node or to one. Only a few pieces are in memory at a time.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use mcp_proto::{
    dial::{self, Connection},
    internal::{
        ArchiveEnd, ArchivePiece, ArchiveRequest, DataRequest, DataSurvey, StagedFolder, SwapResponse,
        UnpackInput, UnpackStart, archive_piece::Piece, data_client::DataClient, unpack_input::Input,
    },
    names::{NodeName, ServiceName},
    spec::RuntimeKind,
    v1::{Outcome, SnapshotConfig, SnapshotInfo, Step},
};
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use super::{
    Progress,
    pool::{self, failure},
};
use crate::{state::Master, store::snapshots::SnapshotStore};

const REPORT_EVERY: Duration = Duration::from_millis(300);

fn data(master: &Master, node: &NodeName) -> Result<DataClient<Connection>> {
    pool::connection(master, node).map(DataClient::new).map_err(|status| failure(node, status))
}

async fn bulk_data(master: &Master, node: &NodeName) -> Result<DataClient<Connection>> {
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

/// A node that is not told deletes what it staged by itself, later.
pub async fn discard(master: &Master, service: &ServiceName, node: &NodeName) {
    if let Ok(mut agent) = data(master, node) {
        let _ =
            timeout(pool::FIRST_ANSWER, agent.discard(DataRequest { service: service.to_string() })).await;
    }
}

/// Makes a staged folder the data folder. An error means that the node did not say whether it has.
pub async fn swap(master: &Master, service: &ServiceName, node: &NodeName, id: u64) -> Result<SwapResponse> {
    loop {
        let folder = StagedFolder { service: service.to_string(), id };
        match async { DataClient::new(pool::connection(master, node)?).swap(folder).await }.await {
            Ok(swapped) => return Ok(swapped.into_inner()),
            Err(status) if dial::is_link_failure(&status) && pool::comes_back(master, node).await => {}
            Err(status) => return Err(failure(node, status)),
        }
    }
}

/// One step that moves bytes.
struct Meter<'a> {
    name: &'static str,
    progress: Progress<'a>,
    /// When it was first reported, and last.
    reported: Option<(Instant, Instant)>,
}

impl Meter<'_> {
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

    fn advance(&mut self, done: u64, total: u64) {
        if self.reported.is_none_or(|(_, last)| last.elapsed() >= REPORT_EVERY) {
            self.report(Outcome::Running, String::new(), done, total);
        }
    }
}

pub enum Next {
    Data(Vec<u8>),
    End(ArchiveEnd),
}

/// A data folder as a node sends it.
pub struct Archive<'a> {
    /// Of a hook that has failed.
    pub last_words: String,
    node: &'a NodeName,
    pieces: Streaming<ArchivePiece>,
    meter: Meter<'a>,
}

impl<'a> Archive<'a> {
    pub async fn open(
        master: &Master,
        service: &ServiceName,
        node: &'a NodeName,
        snapshot: Option<SnapshotConfig>,
        step: &'static str,
        progress: Progress<'a>,
    ) -> Result<Self> {
        let opened = bulk_data(master, node)
            .await?
            .archive(ArchiveRequest {
                service: service.to_string(),
                snapshot,
                has_processes: has_processes(master, service.as_str()),
            })
            .await;
        let pieces = opened.map_err(|status| failure(node, status))?.into_inner();
        Ok(Self {
            last_words: String::new(),
            node,
            pieces,
            meter: Meter { name: step, progress, reported: None },
        })
    }

    pub async fn next(&mut self) -> Result<Next> {
        loop {
            let message = self.pieces.message().await.map_err(|status| failure(self.node, status))?;
            match message.with_context(|| format!("{} cut the archive short", self.node))?.piece {
                Some(Piece::Data(data)) => return Ok(Next::Data(data)),
                Some(Piece::End(end)) => return Ok(Next::End(end)),
                Some(Piece::Progress(so_far)) => self.meter.advance(so_far.done, so_far.total),
                Some(Piece::LastWords(said)) => self.last_words = said,
                Some(Piece::Step(step)) => (self.meter.progress)(step),
                None => {}
            }
        }
    }

    /// Reports the step as done.
    pub fn conclude(mut self, end: &ArchiveEnd) {
        let outcome = if end.warnings.is_empty() { Outcome::Ok } else { Outcome::Warning };
        self.meter.report(outcome, end.warnings.join("\n"), end.data_bytes, end.data_bytes);
    }
}

/// A node's side of an unpacking.
struct Intake(mpsc::Sender<UnpackInput>);

impl Intake {
    /// If the node has refused, this waits to be dropped, so that the refusal is the error.
    async fn send(&self, input: Input) {
        if self.0.send(UnpackInput { input: Some(input) }).await.is_err() {
            std::future::pending().await
        }
    }
}

/// Returns what `feed` did, and the id of the folder that the node has unpacked beside its data.
async fn stage<T, F: Future<Output = Result<T>>>(
    master: &Master,
    node: &NodeName,
    service: &str,
    feed: impl FnOnce(Intake) -> F,
) -> Result<(T, u64)> {
    let start = UnpackStart {
        service: service.to_owned(),
        has_processes: has_processes(master, service),
        keep_seconds: master.config.timeouts.snapshot.0.as_secs().try_into().unwrap_or(u32::MAX),
    };
    let (sender, inputs) = mpsc::channel(4);
    let intake = Intake(sender);
    intake.send(Input::Start(start)).await;
    let unpacking = async {
        let unpacked = bulk_data(master, node).await?.stage(ReceiverStream::new(inputs)).await;
        Ok(unpacked.map_err(|status| failure(node, status))?.into_inner().id)
    };
    tokio::try_join!(feed(intake), unpacking)
}

/// Stages the whole data folder of a service that has been stopped, as the step "copy".
pub async fn stage_copy(
    master: &Master,
    service: &ServiceName,
    from: &NodeName,
    to: &NodeName,
    progress: Progress<'_>,
) -> Result<u64> {
    ensure!(from != to, "the data of {service} is on {to} already");
    let mut archive = Archive::open(master, service, from, None, "copy", progress).await?;
    let feed = async move |intake: Intake| loop {
        match archive.next().await? {
            Next::Data(data) => intake.send(Input::Data(data)).await,
            Next::End(end) => {
                intake.send(Input::Sha256(end.sha256.clone())).await;
                return Ok((archive, end));
            }
        }
    };
    let ((archive, end), folder) = stage(master, to, service.as_str(), feed).await?;
    archive.conclude(&end);
    Ok(folder)
}

/// Stages a snapshot on `node`, as the step "unpack". The node verifies it.
pub async fn stage_snapshot(
    master: &Master,
    snapshot: &SnapshotInfo,
    node: &NodeName,
    progress: Progress<'_>,
) -> Result<u64> {
    let mut reader = SnapshotStore::of(&master.config).open(snapshot).await?;
    let (mut meter, total) = (Meter { name: "unpack", progress, reported: None }, snapshot.archive_bytes);
    let feed = async move |intake: Intake| {
        let mut done = 0;
        while let Some(data) = reader.next().await? {
            meter.advance(done, total);
            done += data.len() as u64;
            intake.send(Input::Data(data)).await;
        }
        intake.send(Input::Sha256(snapshot.sha256.clone())).await;
        Ok(meter)
    };
    let (mut meter, folder) = stage(master, node, &snapshot.service, feed).await?;
    meter.report(Outcome::Ok, String::new(), total, total);
    Ok(folder)
}

fn has_processes(master: &Master, service: &str) -> bool {
    master.read(|fleet| {
        fleet.services.get(service).is_some_and(|it| it.spec.runtimes().contains(&RuntimeKind::Process))
    })
}
