//! The connection to the master, and how its calls fail.

pub mod direct;

use std::sync::Arc;

use anyhow::Context;
use mcp_proto::{
    dial::{self, Address, Bearer, Connection, Peer},
    names::ServiceName,
    tls,
    v1::{DiagnoseRequest, Diagnosis, mcp_master_service_client::McpMasterServiceClient},
};
use rustls::RootCertStore;
use tokio::sync::Mutex;
use tonic::{Code, Status};

use crate::workspace::{config::OperatorConfig, folder::Folder};

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// Trying again later makes sense.
    #[error("cannot reach the master at {address}: {why}")]
    Unreachable { address: String, why: String },
    /// The master answered, and said no.
    #[error("{message}")]
    Refused { code: Code, message: String },
    /// The fleet has changed since the plan was made, and nothing was done.
    #[error("{0}")]
    PlanChanged(String),
    /// Something on this machine, such as a file.
    #[error("{0}")]
    Local(String),
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        Self::Local(format!("{error:#}"))
    }
}

pub type Result<T> = std::result::Result<T, Error>;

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

    fn unreachable(&self, why: String) -> Error {
        Error::Unreachable { address: mcp_proto::names::or_empty(self.config().master.address.as_ref()), why }
    }

    /// Read anew each time, so that replacing the files needs no restart.
    pub(crate) fn credentials(&self) -> Result<(Arc<RootCertStore>, Bearer)> {
        let bearer = Bearer::from_file(&self.config().token_path()).context("no token; run `mcp login`")?;
        Ok((tls::roots(self.config().ca_cert())?.into(), bearer))
    }

    /// The connection to the master, and the address that it is to.
    pub(crate) async fn link(&self) -> Result<(Connection, Address)> {
        let master = &self.config().master;
        if self.config().direct {
            return Err(Error::Refused {
                code: Code::Unimplemented,
                message: "only the master can do this, and it is bypassed".into(),
            });
        }
        let mut shared = self.0.connection.lock().await;
        if let Some(link) = shared.clone() {
            return Ok(link);
        }
        let (roots, bearer) = self.credentials()?;
        let dialled = Peer::master(dial::in_order(master.address.iter().chain(&master.addresses)), roots)
            .dial(bearer)
            .await;
        Ok(shared.insert(dialled.map_err(|error| self.unreachable(format!("{error:#}")))?).clone())
    }

    /// After a failure of the link or the token, the next call reads the files and dials anew.
    pub(crate) fn failed(&self, status: Status) -> Error {
        let is_link = dial::is_link_failure(&status);
        if (is_link || status.code() == Code::Unauthenticated)
            && let Ok(mut connection) = self.0.connection.try_lock()
        {
            *connection = None;
        }
        let message = dial::describe(&status);
        if is_link {
            self.unreachable(message)
        } else if status.metadata().contains_key(mcp_proto::PLAN_CHANGED) {
            Error::PlanChanged(message)
        } else {
            Error::Refused { code: status.code(), message }
        }
    }

    pub(crate) fn hung_up(&self) -> Error {
        self.unreachable("it hung up".into())
    }

    /// Makes one call on the master.
    pub(crate) async fn call<T, F>(
        &self,
        call: impl FnOnce(McpMasterServiceClient<Connection>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = std::result::Result<tonic::Response<T>, Status>>,
    {
        call(McpMasterServiceClient::new(self.link().await?.0))
            .await
            .map(tonic::Response::into_inner)
            .map_err(|status| self.failed(status))
    }

    /// Tests each hop of a request to the service, now. It takes a few seconds at most.
    pub async fn diagnose(&self, service: &ServiceName) -> Result<Diagnosis> {
        let request = DiagnoseRequest { service: service.to_string() };
        self.call(async move |mut master| master.diagnose(request).await).await
    }
}
