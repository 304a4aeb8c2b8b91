//! What stands in front of every RPC, and stays beside it in case its caller is revoked.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::HeaderMap;
use http_body_util::BodyExt;
use hyper::body::Frame;
use tokio::time::timeout;
use tonic::{Status, body::Body};

use crate::{
    access::may_call,
    token::Bearing,
    trust::{REVOKED, Trust},
};

#[derive(Clone)]
pub struct Guard<S> {
    pub inner: S,
    pub trust: Arc<Trust>,
}

impl<S> Guard<S> {
    fn admit(&self, request: &http::Request<Body>) -> Result<Bearing, Status> {
        let (_, token) = request
            .headers()
            .get(http::header::AUTHORIZATION)
            .and_then(|header| header.to_str().ok()?.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .ok_or_else(|| {
                Status::unauthenticated("a token is required: send `authorization: Bearer <token>`")
            })?;
        let bearing = self.trust.identify(token.trim()).map_err(Status::unauthenticated)?;
        let (caller, path) = (&bearing.caller, request.uri().path());
        if may_call(caller.role, path) {
            return Ok(bearing);
        }
        let method = path.rsplit('/').next().unwrap_or(path);
        Err(Status::permission_denied(format!(
            "{} has the role {}, which may not call {method}",
            caller.name, caller.role
        )))
    }
}

impl<S> tower::Service<http::Request<Body>> for Guard<S>
where
    S: tower::Service<http::Request<Body>, Response = http::Response<Body>, Future: Send + 'static>,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, mut request: http::Request<Body>) -> Self::Future {
        let bearing = match self.admit(&request) {
            Ok(bearing) => bearing,
            Err(refusal) => {
                return Box::pin(async move {
                    // Some clients drop an answer that arrives while they are still sending.
                    let _ = timeout(Duration::from_secs(1), request.into_body().frame()).await;
                    Ok(refusal.into_http())
                });
            }
        };
        request.extensions_mut().insert(bearing.clone());
        // Joining revokes all that the name had before, the invite included, and must still be answered.
        if bearing.invite.is_some() {
            return Box::pin(self.inner.call(request));
        }
        let [inbound, outbound] = [(); 2].map(|()| self.trust.until_revoked(bearing.clone()).boxed());
        let reply = self.inner.call(request.map(|body| Revocable::wrap(body, inbound)));
        Box::pin(reply.map(|reply| Ok(reply?.map(|body| Revocable::wrap(body, outbound)))))
    }
}

/// A stream that ends, with the reason, once its caller is revoked.
struct Revocable(Option<(Body, BoxFuture<'static, ()>)>);

impl Revocable {
    fn wrap(body: Body, revoked: BoxFuture<'static, ()>) -> Body {
        Body::new(Self(Some((body, revoked))))
    }
}

impl hyper::body::Body for Revocable {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Some((body, revoked)) = &mut self.0 else { return Poll::Ready(None) };
        if revoked.poll_unpin(context).is_pending() {
            return Pin::new(body).poll_frame(context);
        }
        self.0 = None;
        let mut trailers = HeaderMap::new();
        Poll::Ready(Some(
            Status::unauthenticated(REVOKED).add_header(&mut trailers).map(|()| Frame::trailers(trailers)),
        ))
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|(body, _)| body.is_end_stream())
    }
}
