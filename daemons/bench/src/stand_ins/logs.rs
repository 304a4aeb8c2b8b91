//! The one call of an agent's public service that a console causes: the log of the selected service.

use std::{
    convert::Infallible,
    future::pending,
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use mcp_chassis::stream::{Reply, Stream, stream};
use mcp_proto::v1::{LogBatch, LogLine, LogsRequest};
use tonic::{
    Request, Response, Status,
    body::Body,
    server::{Grpc, NamedService},
};
use tonic_prost::ProstCodec;

use crate::lines;

const HISTORY: u32 = 2000;

#[derive(Clone)]
pub struct Logs;

/// A long history, and then silence.
async fn logs(request: Request<LogsRequest>) -> Reply<Stream<LogBatch>> {
    let unix_nanos = Timestamp::now().as_second() * 1_000_000_000;
    let line = |number| LogLine { unix_nanos, text: lines::line(number).into(), ..LogLine::default() };
    let lines = (0..request.get_ref().tail.unwrap_or(HISTORY).min(HISTORY).into()).map(line).collect();
    Ok(Response::new(stream(async move |feed| {
        feed.send(LogBatch { component: "main".into(), lines, cursor: "end".into() }).await?;
        feed.send(LogBatch::default()).await?;
        pending().await
    })))
}

impl NamedService for Logs {
    const NAME: &str = "mcp.v1.McpAgentService";
}

impl tower::Service<http::Request<Body>> for Logs {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        Box::pin(async move {
            if !request.uri().path().ends_with("/Logs") {
                return Ok(Status::unimplemented("a stand-in only has logs").into_http());
            }
            Ok(Grpc::new(ProstCodec::default()).server_streaming(tower::service_fn(logs), request).await)
        })
    }
}
