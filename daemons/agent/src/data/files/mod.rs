//! Files in a service's data folder.

mod beneath;
mod folder;
mod transfer;

use std::{pin::pin, sync::Arc};

use folder::Location;
use futures_util::TryStreamExt;
use mcp_chassis::helper::Helper;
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
use tonic::{Request, Response, Status, Streaming, service::Routes};
use transfer::Opening;
pub use transfer::Transfer;

use super::{
    chunks::{self, Piece},
    failed,
    helper::Job,
};
use crate::{
    machine::{self, mounts::MountRules},
    node::Node,
};

/// How much is written between two looks at the disk's free space.
const ROOM_CHECK: usize = 16 << 20;

struct Files(Arc<Node>);

pub fn serve(routes: Routes, node: &Arc<Node>) -> Routes {
    routes.add_service(McpFileServiceServer::new(Files(node.clone())))
}

impl Files {
    fn place(&self, location: Option<v1::FileLocation>) -> Result<Location, Status> {
        Location::find(&MountRules::of(&self.0.host.config), &location.unwrap_or_default())
    }

    async fn begin(&self, transfer: Transfer) -> Result<(Helper, Opening), Status> {
        let mut helper = Job::File(transfer).start(&self.0.host.config).await.map_err(failed)?;
        let opening = helper.receive::<Opening>().await.map_err(failed)?.accepted()?;
        Ok((helper, opening))
    }
}

#[tonic::async_trait]
impl McpFileService for Files {
    type PullFileStream = Stream<v1::PullFileResponse>;

    async fn push_file(
        &self,
        request: Request<Streaming<v1::PushFileRequest>>,
    ) -> Reply<v1::PushFileResponse> {
        let caller = access::caller(&request)?;
        let mut messages = request.into_inner();
        let Some(Pushed::Start(start)) = messages.message().await?.and_then(|first| first.part) else {
            return Err(Status::invalid_argument("the first message must be `start`"));
        };
        let v1::FileLocation { service, path, .. } = start.location.clone().unwrap_or_default();
        self.0.check_confined(&caller, &service)?;
        self.0.audit.record(&caller, &service, &format!("asked to push {path} to {service}")).await?;
        let place = self.place(start.location)?;
        let (path, mode) = (place.path().display().to_string(), start.facts.unwrap_or_default().mode);
        let (mut helper, _) = self.begin(Transfer::Push { place, mode }).await?;

        let write = async {
            let mut pieces = pin!(chunks::receive(messages, |message| match message.part? {
                Pushed::Data(data) => Some(Piece::Data(data)),
                Pushed::End(count) => Some(Piece::End(count)),
                Pushed::Start(_) => None,
            }));
            let mut unchecked = 0;
            while let Some(data) = pieces.try_next().await? {
                // A small file is let in even so: it may be what mends a full node.
                unchecked += data.len();
                if unchecked > ROOM_CHECK {
                    unchecked = 0;
                    machine::check_room(&self.0.host.config)?;
                }
                if !data.is_empty() {
                    helper.send(&data).await?;
                }
            }
            helper.send(&Vec::new()).await
        };
        let sent = write.await;
        // Also after a failure, so that the draft is gone before the caller hears of it.
        sent.and(helper.finish().await)
            .map_err(|error| Status::failed_precondition(format!("cannot write {path}: {error:#}")))?;
        Ok(Response::new(v1::PushFileResponse { path }))
    }

    async fn pull_file(&self, request: Request<v1::PullFileRequest>) -> Reply<Self::PullFileStream> {
        let caller = access::caller(&request)?;
        let v1::FileLocation { service, path, .. } = request.get_ref().location.clone().unwrap_or_default();
        caller.scope.check(&service)?;
        self.0.audit.record(&caller, &service, &format!("asked to pull {path} from {service}")).await?;
        let place = self.place(request.into_inner().location)?;
        let (mut helper, Opening { mode, size, .. }) = self.begin(Transfer::Pull(place)).await?;
        Ok(Response::new(stream(async move |feed| {
            let send = async |part| feed.send(v1::PullFileResponse { part: Some(part) }).await;
            send(Pulled::Start(v1::FileFacts { mode, size })).await?;
            let mut count = 0;
            loop {
                let data: Vec<u8> =
                    helper.receive().await.map_err(|error| failed(error.context("cannot read it all")))?;
                if data.is_empty() {
                    return send(Pulled::End(count)).await;
                }
                count += data.len() as u64;
                send(Pulled::Data(data)).await?;
            }
        })))
    }
}
