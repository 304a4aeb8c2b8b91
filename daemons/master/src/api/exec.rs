//! Passing streams between a client and a service's nodes.

use mcp_chassis::{
    stream::{Reply, Stream, exec_start, forward_start, stream},
    token::Caller,
};
use mcp_proto::{
    internal::node_client::NodeClient,
    names::{NodeName, ServiceName, Target},
    v1::{ExecInput, ExecOutput, ExecStart, ForwardInput, ForwardOutput, exec_input::Input, forward_input},
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

pub use super::logs::logs;
use crate::{
    agents::{
        forward::{self, Forwarder},
        pool,
    },
    plan::{confinement, schedules},
    state::Master,
};

async fn node_of(master: &Master, service: &ServiceName) -> Result<NodeName, Status> {
    pool::until_all_tried(master).await;
    master.read(|fleet| fleet.node_of(service).cloned().ok_or_else(|| fleet.unknown_service(service).into()))
}

/// `named` is empty to leave the choice to the master.
async fn copy_of(master: &Master, service: &ServiceName, named: &str) -> Result<NodeName, Status> {
    let usual = node_of(master, service).await?;
    Ok(if named.is_empty() { usual } else { named.parse()? })
}

/// Joins the client to the service's node, and records who ran what.
pub async fn exec(
    master: &Master,
    caller: &Caller,
    mut inputs: Streaming<ExecInput>,
) -> Result<Stream<ExecOutput>, Status> {
    let start = exec_start(&mut inputs).await?;
    let target = Target::from_wire(&start.service, &start.component)?;
    caller.scope.check(target.service.as_str())?;
    master.read(|fleet| confinement::check_exec(fleet, &caller.scope, &target.service))?;
    let node = copy_of(master, &target.service, &start.node).await?;
    let done = format!("ran {} in {target}", start.program());
    master.audit(&caller.name, &done, target.service.as_str(), &node).await?;
    let started = pool::agent(master, &node)?.exec(pass_on(start, inputs)).await;
    pass_back(node, started)
}

/// As [`exec`], for a one-off instance or a scheduled component's run.
pub async fn run(
    master: &Master,
    caller: &Caller,
    mut inputs: Streaming<ExecInput>,
) -> Result<Stream<ExecOutput>, Status> {
    let start = ExecStart { caller: caller.name.clone(), ..exec_start(&mut inputs).await? };
    let service = start.service.parse()?;
    caller.scope.check(&start.service)?;
    master.read(|fleet| confinement::check_exec(fleet, &caller.scope, &service))?;
    let usual = copy_of(master, &service, &start.node).await?;
    master.read(|fleet| schedules::check_may_run(fleet, &service))?;
    let holder = master.read(|fleet| schedules::holder(fleet, &service).cloned());
    let node = holder.filter(|_| start.node.is_empty()).unwrap_or(usual);
    master.audit(&caller.name, &start.describe_run()?, service.as_str(), &node).await?;
    let started = pool::agent(master, &node)?.run(pass_on(start, inputs)).await;
    pass_back(node, started)
}

fn pass_on(start: ExecStart, mut inputs: Streaming<ExecInput>) -> ReceiverStream<ExecInput> {
    let (typed, to_node) = mpsc::channel(4);
    tokio::spawn(async move {
        let mut next = Some(ExecInput { input: Some(Input::Start(start)) });
        while let Some(input) = next {
            next = if typed.send(input).await.is_ok() { inputs.message().await.ok().flatten() } else { None };
        }
    });
    ReceiverStream::new(to_node)
}

fn pass_back(node: NodeName, started: Reply<Streaming<ExecOutput>>) -> Result<Stream<ExecOutput>, Status> {
    let mut outputs = started.map_err(|status| pool::relayed(&node, status))?.into_inner();
    Ok(stream(async move |feed| {
        while let Some(output) = outputs.message().await.map_err(|status| pool::relayed(&node, status))? {
            feed.send(output).await?;
        }
        Ok(())
    }))
}

/// Joins the client to a port on one of the service's nodes, and records that.
pub async fn forward(
    master: &Master,
    caller: &Caller,
    mut inputs: Streaming<ForwardInput>,
) -> Reply<Stream<ForwardOutput>> {
    let start = forward_start(&mut inputs).await?;
    let target = Target::from_wire(&start.service, &start.component)?;
    caller.scope.check(target.service.as_str())?;
    master.read(|fleet| confinement::check_exec(fleet, &caller.scope, &target.service))?;
    let forwarder = Forwarder::for_bulk(master, node_of(master, &target.service).await?.as_str()).await?;
    forwarder
        .record(
            &caller.name,
            &format!("connected to port {} of {target}", start.port),
            target.service.as_str(),
        )
        .await?;
    let inputs = forward::forward(ForwardInput { input: Some(forward_input::Input::Start(start)) }, inputs);
    forwarder.answers(NodeClient::new(forwarder.connection.clone()).forward(inputs).await)
}
