//! Passing a client's call on to a node. The master holds only the few pieces that are in transit.

use mcp_chassis::stream::{Reply, Stream, stream};
use mcp_proto::{dial::Connection, names::NodeName};
use tokio_stream::StreamExt;
use tonic::{Response, Status, Streaming};

use super::pool;
use crate::state::Master;

pub struct Forwarder<'a> {
    master: &'a Master,
    pub node: NodeName,
    pub connection: Connection,
}

impl<'a> Forwarder<'a> {
    /// Over the node's link, for a short call.
    pub async fn to(master: &'a Master, node: &str) -> Result<Self, Status> {
        let node: NodeName = node.parse()?;
        if pool::agent(master, &node).is_err() {
            pool::until_all_tried(master).await;
            pool::agent(master, &node)?;
        }
        let connection = pool::connection(master, &node).map_err(|status| pool::relayed(&node, status))?;
        Ok(Self { master, node, connection })
    }

    pub async fn for_bulk(master: &'a Master, node: &str) -> Result<Self, Status> {
        let Self { node, .. } = Self::to(master, node).await?;
        Ok(Self { master, connection: pool::for_bulk(master, &node).await?, node })
    }

    pub fn answer<T>(&self, reply: Reply<T>) -> Result<T, Status> {
        reply.map(Response::into_inner).map_err(|status| pool::relayed(&self.node, status))
    }

    pub fn answers<T: Send + 'static>(&self, reply: Reply<Streaming<T>>) -> Reply<Stream<T>> {
        let (node, mut messages) = (self.node.clone(), self.answer(reply)?);
        Ok(Response::new(stream(async move |feed| {
            while let Some(message) =
                messages.message().await.map_err(|status| pool::relayed(&node, status))?
            {
                feed.send(message).await?;
            }
            Ok(())
        })))
    }

    /// Before it is done, so that nothing is done unrecorded.
    pub async fn record(&self, caller: &str, doing: &str, service: &str) -> Result<(), Status> {
        Ok(self.master.audit(caller, doing, service, &self.node).await?)
    }
}

/// If the client is lost this simply ends, and the node misses the last piece.
pub fn forward<T>(first: T, rest: Streaming<T>) -> impl tokio_stream::Stream<Item = T> {
    tokio_stream::once(first).chain(rest.map_while(Result::ok))
}

pub fn no_start() -> Status {
    Status::invalid_argument("the first message must be `start`")
}
