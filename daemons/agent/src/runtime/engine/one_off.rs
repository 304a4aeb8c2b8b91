//! Running a container whose input and output are its caller's.

use std::sync::Arc;

use anyhow::{Context, Result};
use futures_util::{FutureExt, StreamExt, stream};
use http::Method;
use mcp_proto::v1::{TerminalSize, exec_output::Output};
use serde::Deserialize;
use serde_json::json;

use super::{Engine, PULL_PATIENCE, api::Api, exec};
use crate::runtime::{Launch, Runtime, Session};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Ended {
    status_code: i32,
}

async fn exit_code(api: Arc<Api>, path: String) -> Result<Output> {
    let call = api.call(Method::POST, &format!("{path}/wait"), &[]).allowing(PULL_PATIENCE);
    Ok(Output::ExitCode(call.json::<Ended>().await.context("its status is lost")?.status_code))
}

impl Engine {
    pub(super) async fn run_attached(
        &self,
        launch: &Launch,
        terminal: Option<TerminalSize>,
    ) -> Result<Session> {
        let has_terminal = terminal.is_some();
        let streams = json!({
            "AttachStdin": true, "AttachStdout": true, "AttachStderr": true, "OpenStdin": true, "StdinOnce": true,
            "Tty": has_terminal,
        });
        let id = self.create_with(launch, &launch.passing_name(), streams).await?;
        let query = ["stream", "stdin", "stdout", "stderr"].map(|key| (key, "true"));
        let attached =
            self.on(Method::POST, &id, "/attach", &query).hijack().await.context("cannot attach to it")?;
        self.prepare_start(&id, launch).await?;
        self.start(&id).await?;
        let (api, path) = (self.api.clone(), format!("/containers/{id}"));
        if let Some(size) = terminal {
            exec::resize(&api, &path, size).await;
        }

        let (reader, writer) = tokio::io::split(attached);
        let output = stream::unfold(reader, move |mut reader| async move {
            Some((Ok(exec::next_output(&mut reader, has_terminal).await?), reader))
        });
        let output = output.chain(stream::once(exit_code(api.clone(), path.clone())));
        let resize = move |size| {
            let (api, path) = (api.clone(), path.clone());
            async move { exec::resize(&api, &path, size).await }.boxed()
        };
        Ok(Session { input: Box::new(writer), output: output.boxed(), resize: Box::new(resize) })
    }
}
