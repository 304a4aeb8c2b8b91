//! Passing a client's call on to a node. The master holds only the few pieces that are in transit.

use std::time::Duration;

use mcp_chassis::{
    stream::{Reply, Stream, stream},
    token::{Audience, Caller, Role},
};
use mcp_proto::{
    dial::{Bearer, Connection, Peer},
    names::NodeName,
    v1::Event,
};
use tokio_stream::StreamExt;
use tonic::{Response, Status, Streaming};

use crate::{events, link, master::Master};

/// This only has to outlast the difference between two clocks.
const TOKEN_LIFE: Duration = Duration::from_secs(24 * 3600);

pub struct Passage<'a> {
    master: &'a Master,
    pub node: NodeName,
    pub connection: Connection,
}

impl<'a> Passage<'a> {
    /// Over the node's link, for a short call.
    pub async fn to(master: &'a Master, node: &str) -> Result<Self, Status> {
        let node: NodeName = node.parse()?;
        if link::agent(master, &node).is_err() {
            link::until_all_tried(master).await;
            link::agent(master, &node)?;
        }
        let connection = link::connection(master, &node).map_err(|status| link::relayed(&node, status))?;
        Ok(Self { master, node, connection })
    }

    /// Over a connection of its own. Streams on one connection share a window, so a transfer that stalled
    /// on the link would hold up the node's orders and reports.
    pub async fn for_bulk(master: &'a Master, node: &str) -> Result<Self, Status> {
        let Self { node, .. } = Self::to(master, node).await?;
        let state = master.read(|fleet| fleet.nodes.get(&node).map(|it| it.record.clone()));
        let record = state.ok_or_else(|| Status::not_found(format!("{node} has been removed")))?;
        let dial = async {
            let bearer = match (&master.config.master.service_token_path, record.last_heartbeat) {
                (Some(file), None) => Bearer::from_file(file)?,
                _ => {
                    let (caller, audience) =
                        (Caller::new("master", Role::Master), Audience::Agent(node.clone()));
                    let token = master.authority.tokens.issue(&caller, &audience, TOKEN_LIFE)?;
                    Bearer::minted_by(move || Ok(token.clone()))
                }
            };
            Peer::node(&node, record.addresses, master.roots.clone()).dial(bearer).await
        };
        let unreachable = |error| Status::failed_precondition(format!("cannot reach {node}: {error:#}"));
        let (connection, _) = dial.await.map_err(unreachable)?;
        Ok(Self { master, node, connection })
    }

    pub fn answer<T>(&self, reply: Reply<T>) -> Result<T, Status> {
        reply.map(Response::into_inner).map_err(|status| link::relayed(&self.node, status))
    }

    pub fn answers<T: Send + 'static>(&self, reply: Reply<Streaming<T>>) -> Reply<Stream<T>> {
        let (node, mut messages) = (self.node.clone(), self.answer(reply)?);
        Ok(Response::new(stream(async move |feed| {
            while let Some(message) =
                messages.message().await.map_err(|status| link::relayed(&node, status))?
            {
                feed.send(message).await?;
            }
            Ok(())
        })))
    }

    pub fn record(&self, caller: &str, done: &str, service: &str) {
        let event = Event { service: service.into(), ..events::of_action(caller, done, &self.node) };
        self.master.observe(|fleet| fleet.touched.events.push(event));
    }
}

/// If the client is lost this simply ends, and the node misses the last piece.
pub fn forward<T>(first: T, rest: Streaming<T>) -> impl tokio_stream::Stream<Item = T> {
    tokio_stream::once(first).chain(rest.map_while(Result::ok))
}

pub fn no_start() -> Status {
    Status::invalid_argument("the first message must be `start`")
}
