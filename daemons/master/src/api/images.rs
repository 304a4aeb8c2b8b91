//! Passing images between a client and a node, and from one node to another.

use std::sync::Arc;

use mcp_chassis::{
    access,
    stream::{Reply, Stream},
};
use mcp_proto::{
    names::NodeName,
    v1::{
        self,
        load_image_request::Part as Loaded,
        mcp_image_service_client::McpImageServiceClient as Agent,
        mcp_image_service_server::{McpImageService, McpImageServiceServer},
        save_image_response::Part as Saved,
    },
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming, service::Routes};

use crate::{
    agents::{
        forward::{Forwarder, forward, no_start},
        pool,
    },
    state::Master,
};

struct Images(Arc<Master>);

pub fn serve(routes: Routes, master: &Arc<Master>) -> Routes {
    routes.add_service(McpImageServiceServer::new(Images(master.clone())))
}

/// What the node has under this reference or id.
pub async fn inspect(master: &Master, node: &str, image: &str) -> Result<Option<v1::ImageInfo>, Status> {
    let forwarder = Forwarder::to(master, node).await?;
    let request = v1::InspectImageRequest { node: node.into(), image: image.into() };
    Ok(forwarder.answer(Agent::new(forwarder.connection.clone()).inspect_image(request).await)?.image)
}

/// Gives `to` the image that `from` has under this reference or id. A reference names it there too.
/// `progress` gets the bytes that have been sent, and about how many there are.
pub async fn copy(
    master: &Master,
    image: &str,
    from: &NodeName,
    to: &NodeName,
    progress: impl Fn(u64, u64),
) -> Result<v1::ImageInfo, Status> {
    let original = inspect(master, from.as_str(), image).await?;
    let original = original.ok_or_else(|| Status::not_found(format!("{from} does not have {image}")))?;
    if let Some(same) = inspect(master, to.as_str(), image).await?.filter(|it| it.is_known_as(&original.id)) {
        return Ok(same);
    }
    let source = Forwarder::for_bulk(master, from.as_str()).await?;
    let target = Forwarder::for_bulk(master, to.as_str()).await?;
    let request = v1::SaveImageRequest { node: from.to_string(), image: original.id.clone() };
    let mut archive = source.answer(Agent::new(source.connection.clone()).save_image(request).await)?;

    let name = if original.id.starts_with(image.trim_start_matches("sha256:")) { "" } else { image };
    let (pieces, to_target) = mpsc::channel(2);
    let pass = async {
        let (pieces, mut sent) = (pieces, 0);
        while let Some(message) = archive.message().await.map_err(|status| pool::relayed(from, status))? {
            let part = message.part.map(|part| match part {
                Saved::Start(image) => Loaded::Start(v1::LoadImageStart {
                    node: to.to_string(),
                    name: name.into(),
                    image: Some(image),
                }),
                Saved::Data(data) => {
                    sent += data.len() as u64;
                    progress(sent, original.size.max(sent));
                    Loaded::Data(data)
                }
                Saved::End(count) => Loaded::End(count),
            });
            if pieces.send(v1::LoadImageRequest { part }).await.is_err() {
                break;
            }
        }
        Ok(())
    };
    let load = async {
        target.answer(Agent::new(target.connection.clone()).load_image(ReceiverStream::new(to_target)).await)
    };
    let ((), loaded) = tokio::try_join!(pass, load)?;
    Ok(loaded.image.unwrap_or_default())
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
        Ok(Response::new(v1::InspectImageResponse { image: inspect(&self.0, node, image).await? }))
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
        let loaded = forwarder
            .answer(Agent::new(forwarder.connection.clone()).load_image(forward(first, rest)).await)?;
        let name = if start.name.is_empty() { start.image.unwrap_or_default().id } else { start.name };
        forwarder.record(&caller, &format!("sent the image {name} to {}", forwarder.node), "");
        Ok(Response::new(loaded))
    }

    async fn save_image(&self, request: Request<v1::SaveImageRequest>) -> Reply<Self::SaveImageStream> {
        let caller = access::caller(&request)?.name;
        let request = request.into_inner();
        let forwarder = Forwarder::for_bulk(&self.0, &request.node).await?;
        let done = format!("copied the image {} from {}", request.image, forwarder.node);
        let archive =
            forwarder.answers(Agent::new(forwarder.connection.clone()).save_image(request).await)?;
        forwarder.record(&caller, &done, "");
        Ok(archive)
    }
}
