//! The log of a service's copy on one node, which outlasts the link to that node.

use std::time::Duration;

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use mcp_proto::{
    dial,
    names::NodeName,
    v1::{LogBatch, LogsRequest, mcp_agent_service_client::McpAgentServiceClient},
};
use tokio::time::sleep;
use tonic::{Code, Status, Streaming};

use crate::{agents::pool, model::node::Link, state::Master};

const RECONNECT: Duration = Duration::from_millis(500);

pub struct CopyLog<'a> {
    master: &'a Master,
    pub node: NodeName,
    /// Kept up to date with the cursors, so that it can be made again.
    request: LogsRequest,
    batches: Option<Streaming<LogBatch>>,
    pub is_former: bool,
    has_failed: bool,
    /// The reader has been told that the node does not answer.
    is_interrupted: bool,
}

/// Not `unavailable`, which would tell the client that its own link had failed.
pub fn unreadable(status: Status) -> Status {
    match dial::is_link_failure(&status) {
        true => Status::failed_precondition(format!("cannot read the log: {}", dial::describe(&status))),
        false => status,
    }
}

impl<'a> CopyLog<'a> {
    pub fn new(master: &'a Master, node: NodeName, request: LogsRequest) -> Self {
        Self {
            master,
            node,
            request,
            batches: None,
            is_former: false,
            has_failed: false,
            is_interrupted: false,
        }
    }

    /// Only what a node has kept from when it had a copy.
    pub fn former(master: &'a Master, node: NodeName, request: &LogsRequest) -> Self {
        Self { is_former: true, ..Self::new(master, node, LogsRequest { follow: false, ..request.clone() }) }
    }

    async fn read(&mut self) -> Result<Option<LogBatch>, Status> {
        let mut batches = match self.batches.take() {
            Some(batches) => batches,
            None => {
                let mut agent = McpAgentServiceClient::new(pool::connection(self.master, &self.node)?);
                agent.logs(self.request.clone()).await?.into_inner()
            }
        };
        let Some(batch) = batches.message().await? else { return Ok(None) };
        self.batches = Some(batches);
        self.request.resume_after(&batch);
        Ok(Some(batch))
    }

    /// `None` at the end of what was there already.
    pub async fn next_of_history(&mut self) -> Result<Option<LogBatch>, Status> {
        match self.read().await {
            Err(status) if self.is_former && status.code() == Code::NotFound => Ok(None),
            read => Ok(read?.filter(|batch| !batch.ends_history())),
        }
    }

    /// Goes on without its history, and returns the marker that says so. Lines of a history have no
    /// cursors, so once some have been read, asking for it again would repeat them.
    pub fn give_up_history(&mut self, status: &Status, was_begun: bool) -> LogBatch {
        (self.has_failed, self.is_interrupted) = (true, true);
        if was_begun {
            self.request.cursors.clear();
            self.request.tail = Some(0);
        }
        LogBatch::marker("", format!("lines from {} are missing: {}", self.node, dial::describe(status)))
    }

    async fn next_live(&mut self) -> Option<[Option<LogBatch>; 2]> {
        if std::mem::take(&mut self.has_failed) {
            sleep(RECONNECT).await;
            self.master.wait_for(|fleet| (fleet.nodes.get(&self.node)?.link == Link::Up).then_some(())).await;
        }
        let read = self.read().await;
        let marker = |news: &str| LogBatch::marker("", format!("{} {news}", self.node));
        Some(match read {
            Ok(batch) => {
                let batch = Some(batch?).filter(|batch| !batch.ends_history());
                [std::mem::take(&mut self.is_interrupted).then(|| marker("answers again")), batch]
            }
            Err(status) => {
                self.has_failed = true;
                let is_news =
                    dial::is_link_failure(&status) && !std::mem::replace(&mut self.is_interrupted, true);
                [is_news.then(|| marker("does not answer; waiting")), None]
            }
        })
    }

    /// All that has not been read yet. It ends only if the node no longer has the service.
    pub fn follow(self) -> BoxStream<'a, LogBatch> {
        let news = stream::unfold(self, async |mut log| Some((log.next_live().await?, log)));
        news.flat_map(|batches| stream::iter(batches.into_iter().flatten())).boxed()
    }
}
