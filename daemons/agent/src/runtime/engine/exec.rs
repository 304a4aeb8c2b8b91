//! Running a command in a container.

use std::{fs, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use futures_util::{FutureExt, StreamExt, stream};
use http::Method;
use mcp_proto::v1::{TerminalSize, exec_output::Output};
use rustix::process::{Pid, Signal, kill_process};
use serde::Deserialize;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::{
    api::{Api, Product},
    explain_start,
    model::Identified,
};
use crate::runtime::{Command, InstanceId, Session};

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct Status {
    running: bool,
    exit_code: Option<i32>,
    pid: i32,
}

struct Exec {
    api: Arc<Api>,
    path: String,
    container: InstanceId,
}

impl Exec {
    async fn status(&self) -> Result<Status> {
        self.api.call(Method::GET, &format!("{}/json", self.path), &[]).json().await
    }

    /// The engine closes the stream a moment before it knows the status.
    async fn exit_code(&self) -> Result<i32> {
        for _ in 0..500 {
            if let Status { running: false, exit_code: Some(code), .. } = self.status().await? {
                return Ok(code);
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        bail!("the command closed its output, and is still running")
    }

    /// Engines leave the command running when its client goes, and have no call to end it.
    async fn hang_up(&self) -> Option<()> {
        let pid = self.status().await.ok().filter(|status| status.running)?.pid;
        // The engine's process ids mean something else here if it runs in another namespace.
        fs::read_to_string(format!("/proc/{pid}/cgroup"))
            .ok()
            .filter(|groups| groups.contains(&self.container.0))?;
        kill_process(Pid::from_raw(pid)?, Signal::HUP).ok()
    }
}

/// Hangs up on a command that is dropped before it has ended.
struct Line(Option<Arc<Exec>>);

impl Drop for Line {
    fn drop(&mut self) {
        if let (Some(exec), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(async move { exec.hang_up().await });
        }
    }
}

/// `path` is that of an exec or of a container.
pub async fn resize(api: &Api, path: &str, size: TerminalSize) {
    let query = [("w", &*size.columns.to_string()), ("h", &size.rows.to_string())];
    // The command may have ended already, or not quite have begun.
    for _ in 0..5 {
        if api.call(Method::POST, &format!("{path}/resize"), &query).done().await.is_ok() {
            return;
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

/// Without a terminal, output comes in frames that say which stream they are of.
pub async fn next_output(from: &mut (impl AsyncRead + Unpin), has_terminal: bool) -> Option<Output> {
    let mut bytes = Vec::with_capacity(32 << 10);
    if has_terminal {
        return from
            .read_buf(&mut bytes)
            .await
            .ok()
            .filter(|length| *length > 0)
            .map(|_| Output::Stdout(bytes));
    }
    let (stream, length) = (from.read_u32_le().await.ok()?, from.read_u32().await.ok()?);
    from.take(length.min(1 << 20).into()).read_to_end(&mut bytes).await.ok()?;
    Some(if stream == 1 { Output::Stdout(bytes) } else { Output::Stderr(bytes) })
}

pub async fn start(api: &Arc<Api>, container: &InstanceId, command: Command) -> Result<Session> {
    let has_terminal = command.terminal.is_some();
    let size = command.terminal.map(|size| [size.rows, size.columns]);
    let request = json!({
        "AttachStdin": true, "AttachStdout": true, "AttachStderr": true, "Tty": has_terminal, "ConsoleSize": size,
        "Cmd": command.cmd, "Env": Vec::from_iter(command.term.map(|term| format!("TERM={term}"))),
    });
    let created: Identified = api
        .call(Method::POST, &format!("/containers/{container}/exec"), &[])
        .with_json(&request)
        .json()
        .await?;
    let exec = Arc::new(Exec {
        api: api.clone(),
        path: format!("/exec/{}", created.id),
        container: container.clone(),
    });

    // Podman 4 takes the first size as `h` and `w`.
    let request = json!({ "Detach": false, "Tty": has_terminal, "ConsoleSize": size, "h": size.map(|it| it[0]), "w": size.map(|it| it[1]) });
    let attached =
        api.call(Method::POST, &format!("{}/start", exec.path), &[]).with_json(&request).hijack().await;
    let (reader, writer) = tokio::io::split(attached.map_err(explain_start).context("cannot run it")?);
    // Docker before 23 ignores `ConsoleSize`.
    if let Some(size) = command.terminal
        && api.ping().await? == Product::Docker
    {
        resize(api, &exec.path, size).await;
    }

    let output =
        stream::unfold((reader, Line(Some(exec.clone()))), move |(mut reader, mut line)| async move {
            let exec = line.0.clone()?;
            let output = match next_output(&mut reader, has_terminal).await {
                Some(output) => Ok(output),
                None => exec.exit_code().await.map(Output::ExitCode).inspect(|_| line.0 = None),
            };
            Some((output, (reader, line)))
        });
    let resize = move |size| {
        let exec = exec.clone();
        async move { resize(&exec.api, &exec.path, size).await }.boxed()
    };
    Ok(Session { input: Box::new(writer), output: output.boxed(), resize: Box::new(resize) })
}
