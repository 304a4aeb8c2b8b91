//! Pushing files to a service's data folder, and pulling them from it.

pub mod upload;

use std::{
    fs::{self, Permissions},
    io::Write,
    os::unix::fs::PermissionsExt,
    path::Path,
};

use anyhow::{Context, anyhow};
use futures_util::future::try_join_all;
use mcp_proto::{
    files,
    names::{NodeName, ServiceName},
    text::suggest,
    v1::{
        self, FileFacts, Step, mcp_file_service_client::McpFileServiceClient as Files,
        pull_file_response::Part as Pulled, push_file_request::Part as Pushed,
    },
};
use tokio::fs::File;
use tonic::{Code, Streaming};
use upload::{Meter, Upload};

use crate::{Client, Error, Result};

const PERMISSIONS: u32 = 0o777;

/// A file in a service's data folder.
#[derive(Debug, Clone)]
pub struct RemoteFile {
    pub service: ServiceName,
    pub path: String,
    /// `None`: wherever the service is.
    pub node: Option<NodeName>,
}

impl RemoteFile {
    fn on(&self, node: &NodeName) -> Option<v1::FileLocation> {
        Some(v1::FileLocation {
            node: node.to_string(),
            service: self.service.to_string(),
            path: self.path.clone(),
        })
    }
}

/// A file that has been pushed to one node, or pulled from it.
#[derive(Debug, Clone, serde::Serialize)]
pub struct Copied {
    pub node: NodeName,
    /// Where it was written.
    pub path: String,
    pub bytes: u64,
}

fn meter(name: &str, size: u64) -> Meter {
    Meter::new(Step { name: name.into(), bytes_total: size, ..Step::default() })
}

/// A file on its way from a node.
pub struct Download {
    client: Client,
    node: NodeName,
    mode: u32,
    meter: Meter,
    pieces: Streaming<v1::PullFileResponse>,
}

impl Download {
    /// `None` once all of it has come.
    pub async fn next(&mut self, progress: &mut impl FnMut(&Step)) -> Result<Option<Vec<u8>>> {
        let message = self
            .pieces
            .message()
            .await
            .map_err(|status| self.client.backend().failed_on(&self.node, status))?;
        match message.and_then(|message| message.part) {
            Some(Pulled::Data(data)) => {
                self.meter.add(data.len()).map(progress);
                Ok(Some(data))
            }
            Some(Pulled::End(count)) if count == self.meter.step().bytes_done => Ok(None),
            _ => Err(Error::Local("the transfer was cut off".into())),
        }
    }

    async fn write_to(
        &mut self,
        mut file: &fs::File,
        path: &Path,
        progress: &mut impl FnMut(&Step),
    ) -> Result<()> {
        while let Some(data) = self.next(progress).await? {
            file.write_all(&data).with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }

    /// The file appears whole, with its mode, or not at all.
    pub async fn save(mut self, path: &Path, progress: &mut impl FnMut(&Step)) -> Result<Copied> {
        let failed = || format!("cannot write {}", path.display());
        if path.exists() && !path.is_file() {
            // A device or a pipe must not be replaced.
            let device = fs::OpenOptions::new().write(true).open(path).with_context(failed)?;
            self.write_to(&device, path, progress).await?;
        } else {
            let real = path.canonicalize().or_else(|_| std::path::absolute(path)).with_context(failed)?;
            let folder = real.parent().unwrap_or(&real);
            folder.metadata().with_context(|| format!("cannot use the folder {}", folder.display()))?;
            let draft =
                tempfile::Builder::new().prefix(".mcp-pull-").tempfile_in(folder).with_context(failed)?;
            self.write_to(draft.as_file(), path, progress).await?;
            draft
                .as_file()
                .set_permissions(Permissions::from_mode(self.mode & PERMISSIONS))
                .with_context(failed)?;
            draft.as_file().sync_all().with_context(failed)?;
            draft.persist(&real).map_err(|error| error.error).with_context(failed)?;
        }
        Ok(Copied { node: self.node, path: path.display().to_string(), bytes: self.meter.step().bytes_done })
    }
}

impl Client {
    /// Where the service runs, else where its data is, else where its definition pins it.
    async fn homes_of(&self, file: &RemoteFile) -> Result<Vec<NodeName>> {
        let (service, fleet) = (&file.service, self.fleet().await?);
        let placements = fleet.services.get(service).into_iter().flat_map(|it| &it.placements);
        let mut nodes = Vec::from_iter(placements.filter(|it| !it.removing).map(|it| it.node.clone()));
        let mut is_known = !nodes.is_empty() || self.folder().file(service).exists();
        if nodes.is_empty() {
            let stored = self.backend().stored_definitions().await.unwrap_or_default();
            let stored = stored.into_iter().find(|it| it.service == service.as_str());
            is_known |= stored.is_some();
            nodes.extend(stored.iter().flat_map(|it| &it.data_nodes).filter_map(|node| node.parse().ok()));
        }
        if nodes.is_empty() {
            nodes.extend(self.folder().load(service).ok().and_then(|definition| definition.spec.node));
        }
        let message = match &file.node {
            _ if !is_known => {
                let hint =
                    suggest(service.as_str(), fleet.services.keys().map(ServiceName::as_str), "see `mcp ps`");
                format!("there is no service named \"{service}\"; {hint}")
            }
            Some(node) => return Ok(vec![node.clone()]),
            None if nodes.is_empty() => {
                format!("{service} is not deployed; deploy it, or name its node with -n NODE")
            }
            None => return Ok(nodes),
        };
        Err(Error::refused(Code::NotFound, message))
    }

    /// Sends the file to each of the service's nodes. None replaces its old file before all have been sent
    /// the whole of the new one.
    pub async fn push(
        &self,
        source: &Path,
        to: &RemoteFile,
        mut progress: impl FnMut(&Step),
    ) -> Result<Vec<Copied>> {
        let unreadable = || format!("cannot read {}", source.display());
        let file = File::open(source).await.with_context(unreadable)?;
        let before = file.metadata().await.with_context(unreadable)?;
        if before.is_dir() {
            return Err(anyhow!("{} is a folder; push its files one by one", source.display()).into());
        }
        let facts = match before.is_file() {
            true => FileFacts { mode: before.permissions().mode() & PERMISSIONS, size: before.len() },
            false => FileFacts { mode: files::PUBLIC, size: 0 },
        };

        let (nodes, client) = (self.homes_of(to).await?, self.apart());
        let (mut upload, mut calls) = (Upload::new(), Vec::new());
        let message = |part| v1::PushFileRequest { part: Some(part) };
        for node in &nodes {
            let mut files = Files::new(client.backend().way_to(node).await?);
            let start = v1::PushFileStart { location: to.on(node), facts: Some(facts) };
            let requests = upload.add_call(message(Pushed::Start(start)));
            calls.push(async move {
                files.push_file(requests).await.map_err(|status| self.backend().failed_on(node, status))
            });
        }
        let send = async move {
            let mut meter = meter("push", facts.size);
            let wrap = |data| v1::PushFileRequest { part: Some(Pushed::Data(data)) };
            let poured =
                upload.pour(file, wrap, |bytes| meter.add(bytes).into_iter().for_each(&mut progress)).await;
            let Some(count) = poured.with_context(unreadable)? else { return Ok(0) };
            if facts.size > 0 && count != facts.size {
                return Err(anyhow!("{} changed while it was read; push it again", source.display()).into());
            }
            upload.send(message(Pushed::End(count))).await;
            Ok(count)
        };
        let (bytes, written) = tokio::try_join!(send, try_join_all(calls))?;
        let paths = written.into_iter().map(|reply| reply.into_inner().path);
        Ok(nodes.iter().zip(paths).map(|(node, path)| Copied { node: node.clone(), path, bytes }).collect())
    }

    pub async fn pull(&self, from: &RemoteFile) -> Result<Download> {
        let [node] = <[NodeName; 1]>::try_from(self.homes_of(from).await?).map_err(|nodes| {
            let nodes = Vec::from_iter(nodes.iter().map(NodeName::as_str)).join(", ");
            anyhow!("{} is on several nodes ({nodes}); name one with -n NODE", from.service)
        })?;
        let (client, failed) = (self.apart(), |status| self.backend().failed_on(&node, status));
        let request = v1::PullFileRequest { location: from.on(&node) };
        let mut pieces = Files::new(client.backend().way_to(&node).await?)
            .pull_file(request)
            .await
            .map_err(failed)?
            .into_inner();
        let Some(Pulled::Start(facts)) = pieces.message().await.map_err(failed)?.and_then(|first| first.part)
        else {
            return Err(Error::Local("the transfer was cut off".into()));
        };
        Ok(Download { client, node, mode: facts.mode, meter: meter("pull", facts.size), pieces })
    }
}
