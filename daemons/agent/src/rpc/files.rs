//! Files in a service's data folder.

mod beneath;
mod folder;
pub(super) mod pieces;

use std::{pin::pin, sync::Arc};

use folder::Place;
use futures_util::TryStreamExt;
use mcp_chassis::{
    access,
    stream::{Reply, Stream, stream},
};
use mcp_proto::v1::{
    self,
    mcp_file_service_server::{McpFileService, McpFileServiceServer},
    pull_file_response::Part as Pulled,
    push_file_request::Part as Pushed,
};
use pieces::Piece;
use tokio::{fs::File, io::AsyncWriteExt, task::spawn_blocking};
use tonic::{Request, Response, Status, Streaming, service::Routes};
use tracing::info;

use crate::{machine, mounts::MountRules, node::Node};

/// How much is written between two looks at the disk's free space.
const ROOM_CHECK: usize = 16 << 20;

struct Files(Arc<Node>);

pub fn serve(routes: Routes, node: &Arc<Node>) -> Routes {
    routes.add_service(McpFileServiceServer::new(Files(node.clone())))
}

impl Files {
    fn place(&self, location: Option<v1::FileLocation>) -> Result<Place, Status> {
        Place::find(&MountRules::of(&self.0.host.config), &location.unwrap_or_default())
    }
}

#[tonic::async_trait]
impl McpFileService for Files {
    type PullFileStream = Stream<v1::PullFileResponse>;

    async fn push_file(
        &self,
        request: Request<Streaming<v1::PushFileRequest>>,
    ) -> Reply<v1::PushFileResponse> {
        let caller = access::caller(&request)?.name;
        let mut messages = request.into_inner();
        let Some(Pushed::Start(start)) = messages.message().await?.and_then(|first| first.part) else {
            return Err(Status::invalid_argument("the first message must be `start`"));
        };
        let place = self.place(start.location)?;
        let (path, mode) = (place.path().display().to_string(), start.facts.unwrap_or_default().mode);
        let (draft, file) = place.draft()?;

        let write = async {
            let mut pieces = pin!(pieces::receive(messages, |message| match message.part? {
                Pushed::Data(data) => Some(Piece::Data(data)),
                Pushed::End(count) => Some(Piece::End(count)),
                Pushed::Start(_) => None,
            }));
            let (mut file, mut unchecked) = (File::from_std(file), 0);
            while let Some(data) = pieces.try_next().await? {
                // A small file is let in even so: it may be what mends a full node.
                unchecked += data.len();
                if unchecked > ROOM_CHECK {
                    unchecked = 0;
                    machine::check_room(&self.0.host.config)?;
                }
                file.write_all(&data).await?;
            }
            file.flush().await?;
            let file = file.into_std().await;
            anyhow::Ok(spawn_blocking(move || draft.commit(&file, mode)).await??)
        };
        write
            .await
            .map_err(|error| Status::failed_precondition(format!("cannot write {path}: {error:#}")))?;
        info!(caller, ?path, "file pushed");
        Ok(Response::new(v1::PushFileResponse { path }))
    }

    async fn pull_file(&self, request: Request<v1::PullFileRequest>) -> Reply<Self::PullFileStream> {
        let caller = access::caller(&request)?.name;
        let place = self.place(request.into_inner().location)?;
        let (file, mode, size) = place.open()?;
        info!(caller, path = ?place.path(), "file pulled");
        Ok(Response::new(stream(async move |feed| {
            feed.send(v1::PullFileResponse { part: Some(Pulled::Start(v1::FileFacts { mode, size })) })
                .await?;
            let write = |piece| v1::PullFileResponse {
                part: Some(match piece {
                    Piece::Data(data) => Pulled::Data(data),
                    Piece::End(count) => Pulled::End(count),
                }),
            };
            pieces::send(File::from_std(file), &feed, write).await
        })))
    }
}
