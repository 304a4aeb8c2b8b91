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
    access::{is_scoped, may_call},
    scope::{HiddenNames, Scope},
    token::Bearing,
    trust::Trust,
};

/// The names that a user with this scope must not be told.
pub type HiddenFrom = Arc<dyn Fn(&Scope) -> HiddenNames + Send + Sync>;

#[derive(Clone)]
pub struct Guard<S> {
    pub inner: S,
    pub trust: Arc<Trust>,
    pub hidden_from: HiddenFrom,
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
        let standing = match () {
            () if !may_call(caller.role, path) => format!("has the role {}, which", caller.role),
            () if !caller.scope.is_whole() && !is_scoped(path) => {
                format!("has rights only on {}, and so", caller.scope.names().join(", "))
            }
            () => return Ok(bearing),
        };
        let method = path.rsplit('/').next().unwrap_or(path);
        Err(Status::permission_denied(format!("{} {standing} may not call {method}", caller.name)))
    }
}

/// Takes the hidden names out of the call's error, which is in its head or in its trailers.
fn with_names_hidden(mut reply: http::Response<Body>, hidden: HiddenNames) -> http::Response<Body> {
    let hide = move |headers: &mut HeaderMap| {
        if let Some(status) = Status::from_header_map(headers) {
            let mut message = status.message().to_owned();
            hidden.hide_in(&mut message);
            let _ = Status::new(status.code(), message).add_header(headers);
        }
    };
    hide(reply.headers_mut());
    reply.map(|body| {
        Body::new(body.map_frame(move |mut frame| {
            frame.trailers_mut().map(&hide);
            frame
        }))
    })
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
        let [inbound, outbound] =
            [(); 2].map(|()| self.trust.until_refused(bearing.clone()).map(Status::unauthenticated));
        let reply = self.inner.call(request.map(|body| cut_short(body, inbound)));
        let scope = Some(&bearing.caller.scope).filter(|scope| !scope.is_whole());
        let hidden = scope.map(|scope| (self.hidden_from)(scope));
        Box::pin(reply.map(|reply| {
            let reply = hidden.into_iter().fold(reply?, with_names_hidden);
            Ok(reply.map(|body| cut_short(body, outbound)))
        }))
    }
}

/// The stream ends with `cause`, if that comes before its own end.
pub fn cut_short(body: Body, cause: impl Future<Output = Status> + Send + 'static) -> Body {
    Body::new(Cuttable(Some((body, cause.boxed()))))
}

struct Cuttable(Option<(Body, BoxFuture<'static, Status>)>);

impl hyper::body::Body for Cuttable {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Some((body, cause)) = &mut self.0 else { return Poll::Ready(None) };
        let Poll::Ready(status) = cause.poll_unpin(context) else {
            return Pin::new(body).poll_frame(context);
        };
        self.0 = None;
        let mut trailers = HeaderMap::new();
        Poll::Ready(Some(status.add_header(&mut trailers).map(|()| Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|(body, _)| body.is_end_stream())
    }
}
