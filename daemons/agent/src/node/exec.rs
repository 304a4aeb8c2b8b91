//! Joining a client's stream to a command that runs in one of this node's components.

use std::{convert::Infallible, future::pending};

use futures_util::TryStreamExt;
use mcp_chassis::stream::Feed;
use mcp_proto::{
    assignment::select_one,
    names::Target,
    v1::{ExecInput, ExecOutput, ExecStart, exec_input::Input},
};
use tokio::io::AsyncWriteExt;
use tonic::{Status, Streaming};

use super::Node;
use crate::runtime::{Command, Session};

const BEST_SHELL: &str = "if command -v bash >/dev/null; then exec bash; else exec sh; fi";

pub(super) fn failed(error: anyhow::Error) -> Status {
    Status::failed_precondition(format!("{error:#}"))
}

pub(super) fn command_of(ExecStart { cmd, terminal, term, .. }: ExecStart) -> Command {
    Command { cmd, terminal, term: terminal.map(|_| if term.is_empty() { "xterm".into() } else { term }) }
}

pub async fn start(node: &Node, start: ExecStart) -> Result<Session, Status> {
    let target = Target::from_wire(&start.service, &start.component)?;
    let snapshot = node.deployed(&target.service)?.status().clone();
    let spec = snapshot
        .record
        .assignment
        .spec
        .as_ref()
        .ok_or_else(|| Status::not_found("it has just been undeployed"))?;
    let component = &select_one(spec, &target, |it| it.schedule.is_none())?.name;
    let name = format!("{}/{component}", target.service);
    let instance = snapshot
        .components
        .get(component)
        .filter(|seen| seen.is_running())
        .and_then(|seen| seen.instance.as_ref());
    let instance = instance.ok_or_else(|| {
        Status::failed_precondition(format!(
            "{name} is not running; `mcp run` starts an instance for one command"
        ))
    })?;
    let mut command = command_of(start);
    if command.cmd.is_empty() {
        command.cmd = ["sh", "-c", BEST_SHELL].map(Into::into).into();
    }
    node.host.runtime(instance.runtime).map_err(failed)?.exec(&instance.id, command).await.map_err(failed)
}

pub async fn pump(
    session: Session,
    mut inputs: Streaming<ExecInput>,
    feed: Feed<ExecOutput>,
) -> Result<(), Status> {
    let Session { input, mut output, resize } = session;
    let typing = async {
        let mut stdin = Some(input);
        while let Ok(Some(ExecInput { input })) = inputs.message().await {
            match (input, &mut stdin) {
                (Some(Input::Resize(size)), _) => resize(size).await,
                // A command that has closed its input may still have more to say.
                (Some(Input::Stdin(bytes)), Some(open)) if !bytes.is_empty() => {
                    drop(open.write_all(&bytes).await)
                }
                (Some(Input::Stdin(_)), Some(open)) => {
                    let _ = open.shutdown().await;
                    stdin = None;
                }
                _ => {}
            }
        }
        if let Some(mut open) = stdin {
            let _ = open.shutdown().await;
        }
        pending::<Infallible>().await
    };
    let printing = async {
        while let Some(piece) = output.try_next().await.map_err(failed)? {
            feed.send(ExecOutput { output: Some(piece) }).await?;
        }
        Ok(())
    };
    tokio::select! {
        never = typing => match never {},
        outcome = printing => outcome,
    }
}
