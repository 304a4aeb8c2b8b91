//! Passing streams between a client and a service's node. A log's follower stays with the service when
//! its agent restarts or it moves.

use std::time::Duration;

use mcp_chassis::stream::{Feed, Stream, exec_start, stream};
use mcp_proto::{
    dial,
    names::{NodeName, ServiceName, Target},
    v1::{
        Event, ExecInput, ExecOutput, LogBatch, LogsRequest, exec_input::Input,
        mcp_agent_service_client::McpAgentServiceClient,
    },
};
use tokio::{sync::mpsc, time::sleep};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use crate::{events, link, master::Master};

struct Relay<'a> {
    master: &'a Master,
    feed: &'a Feed<LogBatch>,
    /// Kept up to date with the cursors, so that it can be made again.
    request: LogsRequest,
    has_history: bool,
    is_interrupted: bool,
}

impl Relay<'_> {
    async fn copy(&mut self, node: &NodeName) -> Result<(), Status> {
        let mut agent = McpAgentServiceClient::new(link::connection(self.master, node)?);
        let mut batches = agent.logs(self.request.clone()).await?.into_inner();
        while let Some(batch) = batches.message().await? {
            if std::mem::take(&mut self.is_interrupted) {
                self.feed.send(LogBatch::marker("", format!("{node} answers again"))).await?;
            }
            if !batch.cursor.is_empty() {
                self.request.cursors.insert(batch.component.clone(), batch.cursor.clone());
            }
            if batch.component.is_empty() && std::mem::replace(&mut self.has_history, true) {
                continue;
            }
            self.feed.send(batch).await?;
        }
        Ok(())
    }
}

async fn node_of(master: &Master, service: &ServiceName) -> Result<NodeName, Status> {
    link::until_all_tried(master).await;
    master.read(|fleet| fleet.node_of(service).cloned().ok_or_else(|| fleet.unknown_service(service)))
}

pub async fn logs(master: &Master, request: LogsRequest, feed: &Feed<LogBatch>) -> Result<(), Status> {
    let service: ServiceName = request.service.parse()?;
    let mut node = node_of(master, &service).await?;
    let mut relay = Relay { master, feed, request, has_history: false, is_interrupted: false };
    loop {
        let here = node.clone();
        let moved = master.wait_for(|fleet| fleet.node_of(&service).filter(|now| **now != here).cloned());
        let stay = async {
            loop {
                let Err(status) = relay.copy(&here).await else { return Ok(()) };
                if !relay.has_history {
                    // Not `unavailable`, which would tell the client that its own link had failed.
                    let lost = || {
                        Status::failed_precondition(format!(
                            "cannot read the log: {}",
                            dial::describe(&status)
                        ))
                    };
                    return Err(if dial::is_link_failure(&status) { lost() } else { status });
                }
                relay.request.tail = None;
                if dial::is_link_failure(&status) && !std::mem::replace(&mut relay.is_interrupted, true) {
                    feed.send(LogBatch::marker("", format!("{here} does not answer; waiting"))).await?;
                }
                sleep(Duration::from_millis(500)).await;
                link::until_up(master, &here).await;
            }
        };
        node = tokio::select! {
            ended = stay => return ended,
            elsewhere = moved => elsewhere,
        };
        feed.send(LogBatch::marker("", format!("moved from {here} to {node}"))).await?;
        relay.request.cursors.clear();
        (relay.request.tail, relay.is_interrupted) = (None, false);
    }
}

/// Joins the client to the service's node, and records who ran what. Arguments may be secrets, so only the
/// program is named.
pub async fn exec(
    master: &Master,
    caller: &str,
    mut inputs: Streaming<ExecInput>,
) -> Result<Stream<ExecOutput>, Status> {
    let start = exec_start(&mut inputs).await?;
    let target = Target::from_wire(&start.service, &start.component)?;
    let node = node_of(master, &target.service).await?;
    let done = format!("ran {} in {target}", start.cmd.first().map_or("a shell", String::as_str));

    let (typed, to_node) = mpsc::channel(4);
    tokio::spawn(async move {
        let mut next = Some(ExecInput { input: Some(Input::Start(start)) });
        while let Some(input) = next {
            next = if typed.send(input).await.is_ok() { inputs.message().await.ok().flatten() } else { None };
        }
    });
    let started = link::agent(master, &node)?.exec(ReceiverStream::new(to_node)).await;
    let mut outputs = started.map_err(|status| link::relayed(&node, status))?.into_inner();
    let event = Event { service: target.service.to_string(), ..events::of_action(caller, &done, &node) };
    master.observe(|fleet| fleet.touched.events.push(event));
    Ok(stream(async move |feed| {
        while let Some(output) = outputs.message().await.map_err(|status| link::relayed(&node, status))? {
            feed.send(output).await?;
        }
        Ok(())
    }))
}
