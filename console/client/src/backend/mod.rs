//! Who answers a client: the master or, with `--direct`, the agents. Nothing outside this folder tells them apart,
//! other than by [`Client::has_master`].

mod agents;
mod known_nodes;
mod master;
mod merged;

use std::sync::Arc;

use anyhow::Context;
use futures_util::future::BoxFuture;
use mcp_proto::{
    Refusal,
    dial::{self, Address, Connection},
    names::{NodeName, ServiceName},
    tls,
    v1::{self, Operation, Remedy, change_route_request},
};
use rustls::RootCertStore;
use tokio::sync::Mutex;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, Streaming};

use crate::{
    model::fleet::Change,
    workspace::{config::OperatorConfig, folder::Folder},
};

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// Trying again later makes sense.
    #[error("cannot reach the master at {address}: {why}")]
    Unreachable { address: String, why: String },
    /// The daemon answered, and said no.
    #[error("{message}")]
    Refused { code: Code, message: String, remedy: Remedy },
    /// The fleet has changed since the plan was made, and nothing was done.
    #[error("{0}")]
    PlanChanged(String),
    /// Something on this machine, such as a file.
    #[error("{0}")]
    Local(String),
}

impl Error {
    pub fn refused(code: Code, message: impl Into<String>) -> Self {
        Self::Refused { code, message: message.into(), remedy: Remedy::None }
    }

    fn of_status(status: &Status) -> Self {
        let message = dial::describe(status);
        match Refusal::is_plan_changed(status) {
            true => Self::PlanChanged(message),
            false => Self::Refused { code: status.code(), message, remedy: Refusal::remedy_in(status) },
        }
    }

    /// Whether trying again soon makes sense.
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::Unreachable { .. } | Self::Refused { code: Code::Aborted, .. })
    }

    pub fn remedy(&self) -> Remedy {
        if let Self::Refused { remedy, .. } = self { *remedy } else { Remedy::None }
    }
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        Self::Local(format!("{error:#}"))
    }
}

pub type Result<T> = std::result::Result<T, Error>;

/// Where a command runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Place {
    RunningInstance,
    NewInstance,
}

/// An operation that has been accepted.
pub(crate) enum Begun<'a> {
    /// The master runs it, and it can be followed by its id.
    Stored(Operation),
    /// An agent says nothing until it has finished, and this gives its end.
    Awaited(Operation, BoxFuture<'a, Result<Operation>>),
}

#[tonic::async_trait]
pub trait FleetWatch: Send {
    /// The first is a snapshot. A snapshot is returned only when whole, so nobody sees half a fleet.
    async fn next(&mut self) -> Result<Change>;
}

/// The calls that both the master and the agents can answer.
#[tonic::async_trait]
pub(crate) trait Backend<'a>: Send + Sync {
    /// Whom the client waits for when a link is lost.
    fn name(&self) -> &'static str;

    /// For a call that names its node.
    async fn way_to(&self, node: &NodeName) -> Result<Connection>;

    /// How such a call failed.
    fn failed_on(&self, node: &NodeName, status: Status) -> Error;

    async fn watch_fleet(&self) -> Result<Box<dyn FleetWatch>>;

    /// The node that a deploy goes to, where the client is the one that chooses. `pinned` is the definition's `node`.
    async fn choose_node(&self, service: &ServiceName, pinned: Option<&NodeName>)
    -> Result<Option<NodeName>>;

    async fn begin(&self, request: v1::SubmitOperationRequest) -> Result<Begun<'a>>;

    /// Only the master has any.
    async fn stored_definitions(&self) -> Result<Vec<v1::StoredDefinition>>;

    async fn definition(&self, request: v1::GetDefinitionRequest) -> Result<v1::Definition>;

    async fn purge(&self, request: v1::PurgeRequest) -> Result<v1::PurgeResponse>;

    async fn logs(&self, request: v1::LogsRequest) -> Result<Streaming<v1::LogBatch>>;

    async fn exec(
        &self,
        place: Place,
        start: &v1::ExecStart,
        inputs: ReceiverStream<v1::ExecInput>,
    ) -> Result<Streaming<v1::ExecOutput>>;

    async fn figures(&self, request: v1::FiguresRequest) -> Result<v1::Figures>;

    async fn requests(&self, request: v1::ListRequestsRequest) -> Result<v1::RequestList>;

    /// A node that can't be asked is among the `problems`, and holds up no other.
    async fn orphans(&self) -> Result<v1::ListOrphansResponse>;

    /// Returns the node that made the change.
    async fn change_route(
        &self,
        node: Option<&NodeName>,
        change: change_route_request::Change,
    ) -> Result<String>;

    async fn proxy_routes(&self, node: &NodeName) -> Result<v1::ListProxyRoutesResponse>;

    async fn dns_records(&self) -> Result<v1::ListDnsRecordsResponse>;
}

/// Clones share one connection, which is made on the first call and again after it fails.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    config: OperatorConfig,
    /// With the address that it is to.
    connection: Mutex<Option<(Connection, Address)>>,
}

impl Client {
    pub fn new(config: OperatorConfig) -> Self {
        Self(Arc::new(Shared { config, connection: Mutex::default() }))
    }

    pub fn config(&self) -> &OperatorConfig {
        &self.0.config
    }

    pub fn folder(&self) -> Folder {
        Folder::new(self.config().services_dir())
    }

    /// The roots and the token. They are read anew each time, so that replacing the files needs no restart.
    pub(crate) fn credentials(&self) -> Result<(Arc<RootCertStore>, String)> {
        let token = dial::read_token(&self.config().token_path()).context("no token; run `mcp login`")?;
        Ok((tls::roots(self.config().ca_cert())?.into(), token))
    }

    /// Plans, history, events and the like need one.
    pub fn has_master(&self) -> bool {
        self.config().has_master()
    }

    pub(crate) fn backend(&self) -> Box<dyn Backend<'_> + '_> {
        if self.has_master() { Box::new(master::Master(self)) } else { Box::new(agents::Agents(self)) }
    }

    /// With a connection of its own, on which a stalled transfer holds up nothing else.
    pub(crate) fn apart(&self) -> Self {
        Self::new(self.config().clone())
    }
}
