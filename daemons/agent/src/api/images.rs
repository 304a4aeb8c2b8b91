//! The images in this node's engine.

use std::sync::Arc;

use mcp_chassis::{
    access,
    stream::{Reply, Stream, stream},
};
use mcp_proto::{
    spec::ImageRef,
    v1::{
        self,
        load_image_request::Part as Loaded,
        mcp_image_service_server::{McpImageService, McpImageServiceServer},
        save_image_response::Part as Saved,
    },
};
use tokio::sync::watch;
use tonic::{Request, Response, Status, Streaming, service::Routes};
use tracing::info;

use crate::{
    data::chunks::{self, Piece},
    machine,
    node::Node,
    runtime::engine::Engine,
    service::pruning,
};

struct Images(Arc<Node>);

pub fn serve(routes: Routes, node: &Arc<Node>) -> Routes {
    routes.add_service(McpImageServiceServer::new(Images(node.clone())))
}

fn failed(error: anyhow::Error) -> Status {
    Status::new(Engine::code_of(&error), format!("{error:#}"))
}

/// An id is a valid reference too, with or without its algorithm.
fn reference(text: &str) -> Result<ImageRef, Status> {
    Ok(text.trim_start_matches("sha256:").parse()?)
}

impl Images {
    fn engine(&self) -> Result<Arc<Engine>, Status> {
        self.0.host.engine().cloned().map_err(failed)
    }

    async fn find(&self, name: &str) -> Result<Option<v1::ImageInfo>, Status> {
        self.engine()?.image(&reference(name)?.to_string()).await.map_err(failed)
    }
}

#[tonic::async_trait]
impl McpImageService for Images {
    type PullImageStream = Stream<v1::PullImageResponse>;
    type SaveImageStream = Stream<v1::SaveImageResponse>;

    async fn inspect_image(
        &self,
        request: Request<v1::InspectImageRequest>,
    ) -> Reply<v1::InspectImageResponse> {
        Ok(Response::new(v1::InspectImageResponse { image: self.find(&request.get_ref().image).await? }))
    }

    async fn pull_image(&self, request: Request<v1::PullImageRequest>) -> Reply<Self::PullImageStream> {
        let (engine, name) = (self.engine()?, reference(&request.get_ref().image)?);
        machine::check_room(&self.0.host.config).map_err(failed)?;
        let shared = self.0.shared.clone();
        Ok(Response::new(stream(async move |feed| {
            let (latest, mut changes) = watch::channel(String::new());
            let note = move |text| drop(latest.send_replace(text));
            let tell = async {
                while changes.changed().await.is_ok() {
                    let progress = changes.borrow_and_update().clone();
                    feed.send(v1::PullImageResponse { progress, image: None }).await?;
                }
                Ok(())
            };
            let image = tokio::select! {
                pulled = engine.pull(&name, &note) => pulled.map_err(failed)?,
                left = tell => return left,
            };
            pruning::note_arrival(&shared, &image.id).await;
            feed.send(v1::PullImageResponse { progress: String::new(), image: Some(image) }).await
        })))
    }

    async fn load_image(
        &self,
        request: Request<Streaming<v1::LoadImageRequest>>,
    ) -> Reply<v1::LoadImageResponse> {
        let caller = access::caller(&request)?;
        let mut messages = request.into_inner();
        let Some(Loaded::Start(v1::LoadImageStart { name, image: Some(mut expected), .. })) =
            messages.message().await?.and_then(|first| first.part)
        else {
            return Err(Status::invalid_argument("the first message must be `start`, with `image`"));
        };
        let name = Some(name).filter(|name| !name.is_empty()).map(|name| reference(&name)).transpose()?;
        expected.id = reference(&expected.id)?.to_string();
        machine::check_room(&self.0.host.config).map_err(failed)?;
        let archive = chunks::receive(messages, |message| match message.part? {
            Loaded::Data(data) => Some(Piece::Data(data)),
            Loaded::End(count) => Some(Piece::End(count)),
            Loaded::Start(_) => None,
        });
        let named = name.as_ref().map_or(expected.id.clone(), ToString::to_string);
        self.0.audit.record(&caller, "", &format!("sent the image {named}")).await?;
        let image = self.engine()?.load(name.as_ref(), &expected, archive).await.map_err(failed)?;
        pruning::note_arrival(&self.0.shared, &image.id).await;
        info!(caller = caller.name, name = name.map(|name| name.to_string()), id = image.id, "image loaded");
        Ok(Response::new(v1::LoadImageResponse { image: Some(image) }))
    }

    async fn save_image(&self, request: Request<v1::SaveImageRequest>) -> Reply<Self::SaveImageStream> {
        let (name, node) = (&request.get_ref().image, &self.0.host.owner.node);
        self.0.audit.record(&access::caller(&request)?, "", &format!("copied the image {name}")).await?;
        let image = self
            .find(name)
            .await?
            .ok_or_else(|| Status::not_found(format!("{node} does not have {name}")))?;
        let archive = self.engine()?.save(&image).await.map_err(failed)?;
        Ok(Response::new(stream(async move |feed| {
            feed.send(v1::SaveImageResponse { part: Some(Saved::Start(image)) }).await?;
            let write = |piece| v1::SaveImageResponse {
                part: Some(match piece {
                    Piece::Data(data) => Saved::Data(data),
                    Piece::End(count) => Saved::End(count),
                }),
            };
            chunks::send(archive, &feed, write).await
        })))
    }
}
