//! Figures and requests, which the nodes keep.

use std::time::Duration;

use jiff::Timestamp;
use mcp_proto::{
    names::{NodeName, ServiceName},
    v1::{Figures, FiguresRequest, ListRequestsRequest, RequestList},
};

use crate::{Client, Result};

/// Between two askings for new requests.
pub const REQUESTS_EVERY: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, PartialEq)]
pub enum Subject {
    Service(ServiceName),
    Node(NodeName),
}

impl std::fmt::Display for Subject {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Service(name) => name.fmt(f),
            Self::Node(name) => name.fmt(f),
        }
    }
}

/// Each call gives the requests that have ended since the last.
pub struct RequestReader {
    client: Client,
    request: ListRequestsRequest,
}

impl RequestReader {
    pub async fn next(&mut self) -> Result<RequestList> {
        let list = self.client.backend().requests(self.request.clone()).await?;
        self.request.cursors.extend(list.cursors.clone());
        Ok(list)
    }
}

impl Client {
    /// The step is rounded up to what the nodes keep so far back.
    pub async fn figures(
        &self,
        subject: &Subject,
        since: Timestamp,
        until: Option<Timestamp>,
        step_seconds: u32,
    ) -> Result<Figures> {
        let (service, node) = match subject {
            Subject::Service(service) => (service.to_string(), String::new()),
            Subject::Node(node) => (String::new(), node.to_string()),
        };
        let (since, until) = (since.as_second(), until.map_or(0, Timestamp::as_second));
        self.backend().figures(FiguresRequest { service, node, since, until, step_seconds, now: 0 }).await
    }

    pub fn requests(&self, service: &ServiceName, errors: bool) -> RequestReader {
        RequestReader {
            client: self.clone(),
            request: ListRequestsRequest { service: service.to_string(), errors, ..Default::default() },
        }
    }
}
