//! The connection to the master, and how its calls fail.

use std::sync::Arc;

use anyhow::Context;
use mcp_proto::{
    dial::{self, Bearer, Connection},
    names::ServiceName,
    tls,
    v1::{DiagnoseRequest, Diagnosis, mcp_master_service_client::McpMasterServiceClient},
};
use tokio::sync::Mutex;
use tonic::{Code, Status};

use crate::{config::OperatorConfig, folder::Folder};

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// Trying again later makes sense.
    #[error("cannot reach the master at {address}: {why}")]
    Unreachable { address: String, why: String },
    /// The master answered, and said no.
    #[error("{message}")]
    Refused { code: Code, message: String },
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
    connection: Mutex<Option<Connection>>,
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

    pub(crate) async fn master(&self) -> Result<McpMasterServiceClient<Connection>> {
        let mut shared = self.0.connection.lock().await;
        let connection = match shared.clone() {
            Some(connection) => connection,
            None => {
                let config = self.config();
                let missing = || format!("{} needs [master] address, as host:port", config.file.display());
                let address = config.master.address.as_ref().with_context(missing)?;
                let bearer =
                    Bearer::from_file(&config.token_path()).context("no token ([auth] token_path)")?;
                let dialled = dial::dial(address, tls::control_client(config.ca_cert())?, bearer).await;
                shared.insert(dialled.map_err(|error| self.unreachable(format!("{error:#}")))?).clone()
            }
        };
        Ok(McpMasterServiceClient::new(connection))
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
        if is_link { self.unreachable(message) } else { Error::Refused { code: status.code(), message } }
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
        call(self.master().await?)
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
