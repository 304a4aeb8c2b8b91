//! Passing images between a client and a node, and from one node to another.

use std::sync::Arc;

use mcp_chassis::{
    access,
    stream::{Reply, Stream},
};
use mcp_proto::v1::{
    self,
    load_image_request::Part as Loaded,
    mcp_image_service_client::McpImageServiceClient as Agent,
    mcp_image_service_server::{McpImageService, McpImageServiceServer},
};
use tonic::{Request, Response, Streaming, service::Routes};

use crate::{
    agents::forward::{Forwarder, forward, no_start},
    state::Master,
};

struct Images(Arc<Master>);

pub fn serve(routes: Routes, master: &Arc<Master>) -> Routes {
    routes.add_service(McpImageServiceServer::new(Images(master.clone())))
}

#[tonic::async_trait]
impl McpImageService for Images {
    type PullImageStream = Stream<v1::PullImageResponse>;
    type SaveImageStream = Stream<v1::SaveImageResponse>;

    async fn inspect_image(
        &self,
        request: Request<v1::InspectImageRequest>,
    ) -> Reply<v1::InspectImageResponse> {
        let v1::InspectImageRequest { node, image } = request.get_ref();
        Ok(Response::new(v1::InspectImageResponse {
            image: crate::agents::images::inspect(&self.0, node, image).await?,
        }))
    }

    async fn pull_image(&self, request: Request<v1::PullImageRequest>) -> Reply<Self::PullImageStream> {
        let forwarder = Forwarder::to(&self.0, &request.get_ref().node).await?;
        forwarder.answers(Agent::new(forwarder.connection.clone()).pull_image(request.into_inner()).await)
    }

    async fn load_image(
        &self,
        request: Request<Streaming<v1::LoadImageRequest>>,
    ) -> Reply<v1::LoadImageResponse> {
        let caller = access::caller(&request)?.name;
        let mut rest = request.into_inner();
        let first = rest.message().await?.unwrap_or_default();
        let Some(Loaded::Start(start)) = first.part.clone() else { return Err(no_start()) };
        let forwarder = Forwarder::for_bulk(&self.0, &start.node).await?;
        let name = if start.name.is_empty() { start.image.unwrap_or_default().id } else { start.name };
        forwarder.record(&caller, &format!("sent the image {name} to {}", forwarder.node), "").await?;
        let loaded = forwarder
            .answer(Agent::new(forwarder.connection.clone()).load_image(forward(first, rest)).await)?;
        Ok(Response::new(loaded))
    }

    async fn save_image(&self, request: Request<v1::SaveImageRequest>) -> Reply<Self::SaveImageStream> {
        let caller = access::caller(&request)?.name;
        let request = request.into_inner();
        let forwarder = Forwarder::for_bulk(&self.0, &request.node).await?;
        let done = format!("copied the image {} from {}", request.image, forwarder.node);
        forwarder.record(&caller, &done, "").await?;
        let archive =
            forwarder.answers(Agent::new(forwarder.connection.clone()).save_image(request).await)?;
        Ok(archive)
    }
}
