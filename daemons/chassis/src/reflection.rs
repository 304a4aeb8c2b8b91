//! gRPC reflection, built for each call. Its decoded descriptors would be the largest thing in an idle daemon.

use std::{
    convert::Infallible,
    task::{Context, Poll},
};

use tonic::{Status, body::Body, codegen::BoxFuture, server::NamedService};
use tonic_reflection::server::{Builder, Error};
use tower::{Service, ServiceExt};

#[derive(Clone)]
pub struct Reflection<S> {
    public_service: &'static str,
    build: fn(Builder<'static>) -> Result<S, Error>,
}

impl<S> Reflection<S> {
    /// `build` chooses the version of the protocol.
    pub fn new(public_service: &'static str, build: fn(Builder<'static>) -> Result<S, Error>) -> Self {
        Self { public_service, build }
    }
}

impl<S: NamedService> NamedService for Reflection<S> {
    const NAME: &str = S::NAME;
}

impl<S> Service<http::Request<Body>> for Reflection<S>
where
    S: Service<http::Request<Body>, Response = http::Response<Body>, Error = Infallible> + Send + 'static,
    S::Future: Send,
{
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<Self::Response, Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let builder = Builder::configure()
            .register_encoded_file_descriptor_set(mcp_proto::PUBLIC_DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .with_service_name(self.public_service)
            .with_service_name("grpc.health.v1.Health");
        match (self.build)(builder) {
            Ok(service) => Box::pin(service.oneshot(request)),
            Err(error) => Box::pin(std::future::ready(Ok(Status::internal(error.to_string()).into_http()))),
        }
    }
}
