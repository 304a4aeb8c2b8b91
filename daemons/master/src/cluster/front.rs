//! What takes every call to a master among several: the leader answers it, and a follower passes it on.

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use mcp_chassis::{
    guard::{Guard, cut_short},
    token::Epoch,
    trust::Trust,
};
use mcp_proto::{
    dial::{Address, Peer},
    internal::repositories_server,
    masters::electing,
};
use rustls::RootCertStore;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout_at},
};
use tokio_util::sync::CancellationToken;
use tonic::{
    Status,
    body::Body,
    service::Routes,
    transport::server::{TcpConnectInfo, TlsConnectInfo},
};
use tower::ServiceExt;
use tracing::info;

use super::repositories;
use crate::{
    api::{self, FORWARDED_FOR},
    seat::Seat,
    state::Master,
};

type Request = http::Request<Body>;
type Response = http::Response<Body>;

/// A call waits this long for a leader, which is less than a client gives one address.
const HOLD: Duration = Duration::from_millis(2500);
/// After so long with no leader, callers are told that waiting is no use.
const STRANDED_AFTER: Duration = Duration::from_secs(6);
const REDIAL: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub enum Role {
    Leading(Arc<Master>, api::Service),
    Following(Address, Epoch),
    /// With why it knows of no leader.
    Waiting(&'static str),
}

#[derive(Clone)]
struct State {
    role: Role,
    since: Instant,
    /// Cuts off the calls that were taken in this role.
    ended: CancellationToken,
}

#[derive(Clone)]
pub struct Front {
    state: watch::Sender<State>,
    roots: Arc<RootCertStore>,
    repositories: Guard<Routes>,
    trust: Arc<Trust>,
}

fn leader_lost() -> Status {
    electing("the leader was lost")
}

/// The answer, cut short once `ended` is.
async fn within(ended: CancellationToken, reply: impl Future<Output = Option<Response>>) -> Response {
    let Some(reply) = ended.run_until_cancelled(reply).await.flatten() else {
        return leader_lost().into_http();
    };
    reply.map(|body| cut_short(body, ended.cancelled_owned().map(|()| leader_lost())))
}

impl Front {
    pub fn new(seat: &Seat) -> anyhow::Result<Self> {
        let (role, repositories) = (Role::Waiting("it has just started"), repositories::service(seat)?);
        let state =
            watch::Sender::new(State { role, since: Instant::now(), ended: CancellationToken::new() });
        Ok(Self { state, roots: seat.roots.clone(), trust: repositories.trust.clone(), repositories })
    }

    pub fn take_up(&self, role: Role) {
        self.state.send_if_modified(|state| {
            match (&state.role, &role) {
                (Role::Following(_, old), Role::Following(_, new)) if old == new => return false,
                (Role::Waiting(_), Role::Waiting(_)) => {
                    state.role = role;
                    return false;
                }
                (_, Role::Following(leader, epoch)) => {
                    info!(%leader, "following");
                    self.trust.follow(*epoch);
                }
                (_, Role::Leading(master, _)) => {
                    master.epoch.into_iter().for_each(|it| self.trust.follow(it))
                }
                (_, Role::Waiting(_)) => {}
            }
            state.ended.cancel();
            *state = State { role, since: Instant::now(), ended: CancellationToken::new() };
            true
        });
    }

    async fn answer(self, mut request: Request) -> Response {
        if request.uri().path().split('/').nth(1) == Some(repositories_server::SERVICE_NAME) {
            let Ok(reply) = self.repositories.oneshot(request).await;
            return reply;
        }
        // Two masters that each take the other for the leader must not pass a call back and forth.
        let (deadline, is_forwarded) = (Instant::now() + HOLD, request.headers().contains_key(FORWARDED_FOR));
        loop {
            let State { role, since, ended } = self.state.borrow().clone();
            let why = match role {
                Role::Leading(master, api) if master.leads() => {
                    return within(ended, api.oneshot(request).map(Result::ok)).await;
                }
                Role::Following(leader, _) if !is_forwarded => {
                    // A connection of its own, so that a stream that stalls holds up no other.
                    let peer = Peer::master(vec![leader.clone()], self.roots.clone()).among_several();
                    let dialled =
                        timeout_at(deadline, ended.run_until_cancelled(peer.channel(&leader))).await;
                    if let Ok(Some(Ok(channel))) = dialled {
                        mark_forwarded(&mut request);
                        return within(ended, channel.oneshot(request).map(Result::ok)).await;
                    }
                    "it can't reach the one that leads"
                }
                Role::Waiting(why) if since.elapsed() > STRANDED_AFTER => {
                    return Status::unavailable(no_leader(why)).into_http();
                }
                Role::Waiting(why) => why,
                Role::Leading(..) | Role::Following(..) => "the lead is changing hands",
            };
            if Instant::now() >= deadline {
                return electing(no_leader(why)).into_http();
            }
            ended.run_until_cancelled(sleep(REDIAL)).await;
        }
    }
}

fn no_leader(why: &str) -> String {
    format!("this master has no leader: {why}. Nothing can be changed until it has, and services go on")
}

fn mark_forwarded(request: &mut Request) {
    let connection = request.extensions().get::<TlsConnectInfo<TcpConnectInfo>>();
    let caller = connection.and_then(|it| it.get_ref().remote_addr()?.to_string().parse().ok());
    request.headers_mut().insert(FORWARDED_FOR, caller.unwrap_or(http::HeaderValue::from_static("")));
}

impl tower::Service<Request> for Front {
    type Response = Response;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request) -> Self::Future {
        self.clone().answer(request).map(Ok).boxed()
    }
}
