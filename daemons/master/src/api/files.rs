//! Passing files between a client and a service's data folder.

use std::sync::Arc;

use mcp_chassis::{
    access,
    stream::{Reply, Stream},
};
use mcp_proto::v1::{
    self,
    mcp_file_service_client::McpFileServiceClient as Agent,
    mcp_file_service_server::{McpFileService, McpFileServiceServer},
    push_file_request::Part,
};
use tonic::{Request, Response, Streaming, service::Routes};

use crate::{
    agents::forward::{Forwarder, forward, no_start},
    plan,
    state::Master,
};

struct Files(Arc<Master>);

pub fn serve(routes: Routes, master: &Arc<Master>) -> Routes {
    routes.add_service(McpFileServiceServer::new(Files(master.clone())))
}

#[tonic::async_trait]
impl McpFileService for Files {
    type PullFileStream = Stream<v1::PullFileResponse>;

    async fn push_file(
        &self,
        request: Request<Streaming<v1::PushFileRequest>>,
    ) -> Reply<v1::PushFileResponse> {
        let caller = access::caller(&request)?;
        let mut rest = request.into_inner();
        let first = rest.message().await?.unwrap_or_default();
        let Some(Part::Start(start)) = &first.part else { return Err(no_start()) };
        let v1::FileLocation { node, service, path } = start.location.clone().unwrap_or_default();
        caller.scope.check(&service)?;
        let name = service.parse()?;
        self.0.read(|fleet| plan::data::check_settled(fleet, &name))?;
        self.0.read(|fleet| plan::confinement::check_exec(fleet, &caller.scope, &name))?;
        let forwarder = Forwarder::for_bulk(&self.0, &node).await?;
        forwarder.record(&caller.name, &format!("asked to push {path} to {service}"), &service).await?;
        let pushed = forwarder
            .answer(Agent::new(forwarder.connection.clone()).push_file(forward(first, rest)).await)?;
        Ok(Response::new(pushed))
    }

    async fn pull_file(&self, request: Request<v1::PullFileRequest>) -> Reply<Self::PullFileStream> {
        let caller = access::caller(&request)?;
        let request = request.into_inner();
        let v1::FileLocation { node, service, path } = request.location.clone().unwrap_or_default();
        caller.scope.check(&service)?;
        let forwarder = Forwarder::for_bulk(&self.0, &node).await?;
        forwarder.record(&caller.name, &format!("asked to pull {path} from {service}"), &service).await?;
        let pieces = forwarder.answers(Agent::new(forwarder.connection.clone()).pull_file(request).await)?;
        Ok(pieces)
    }
}
