//! Joining a client's stream to a one-off instance, or to a run of a scheduled component.

use futures_util::{StreamExt, stream};
use mcp_chassis::stream::{Feed, Stream, stream};
use mcp_proto::{
    assignment::select_one,
    names::{ComponentName, Target},
    v1::{ExecInput, ExecOutput, ExecStart, LogBatch, LogSource, Outcome, Run, exec_output::Output},
};
use tonic::{Status, Streaming};

use super::{
    Node,
    exec::{command_of, failed, pump},
};
use crate::{
    logs::{ServiceLog, serve::follow_until},
    service::Service,
};

pub async fn start(
    node: &Node,
    caller: &str,
    start: ExecStart,
    inputs: Streaming<ExecInput>,
) -> Result<Stream<ExecOutput>, Status> {
    let target = Target::from_wire(&start.service, &start.component)?;
    let service = node.deployed(&target.service)?;
    let spec = service.status().record.assignment.spec.clone();
    let spec = spec.ok_or_else(|| Status::not_found("it has just been undeployed"))?;
    let chosen = select_one(&spec, &target, |it| it.schedule.is_some() == start.cmd.is_empty())?;
    let component = chosen.name.clone();
    if chosen.schedule.is_some() && start.cmd.is_empty() {
        let (run, log) =
            (service.run_now(&component, caller).await.map_err(failed)?, node.shared.logs.of(&service.name));
        return Ok(stream(async move |feed| follow(&service, &log, &component, run, &feed).await));
    }

    let (one_off, mut session) =
        service.start_one_off(&component, command_of(start)).await.map_err(failed)?;
    // Its status is the last thing said, so that a caller who has it finds nothing left.
    let outputs = stream::unfold((session.output, Some(one_off)), async |(mut outputs, mut one_off)| {
        let output = outputs.next().await?;
        if let Some(ended) = one_off.take_if(|_| matches!(output, Ok(Output::ExitCode(_)))) {
            ended.clear().await;
        }
        Some((output, (outputs, one_off)))
    });
    session.output = outputs.boxed();
    let mut status = service.subscribe();
    Ok(stream(async move |feed| {
        tokio::select! {
            outcome = pump(session, inputs, feed) => outcome,
            () = async { drop(status.wait_for(|it| !it.is_deployed()).await) } => Err(Status::aborted("the service was undeployed")),
        }
    }))
}

async fn follow(
    service: &Service,
    log: &ServiceLog,
    component: &ComponentName,
    run: Run,
    feed: &Feed<ExecOutput>,
) -> Result<(), Status> {
    let send = |output| feed.send(ExecOutput { output: Some(output) });
    let print = async |batch: LogBatch| {
        for line in batch.lines {
            let text = [&line.text[..], if line.continues { b"" } else { b"\n" }].concat();
            match line.source() {
                LogSource::Stdout => send(Output::Stdout(text)).await?,
                LogSource::Stderr => send(Output::Stderr(text)).await?,
                LogSource::Marker => {}
            }
        }
        Ok(())
    };
    let mut ended = None;
    let end = async { ended = service.end_of_run(component, run.number).await };
    follow_until(log, component, &run.started_at, end, print).await?;
    let run = ended.ok_or_else(|| Status::aborted("the component was removed"))?;
    match run.exit_code {
        // A run that is stopped may well end with 0.
        Some(status) if status != 0 || run.outcome() == Outcome::Ok => {
            if status != 0 {
                send(Output::Stderr(format!("run {} {}\n", run.number, run.error).into())).await?;
            }
            send(Output::ExitCode(status)).await
        }
        _ => Err(Status::aborted(format!("run {} {}", run.number, run.error))),
    }
}
