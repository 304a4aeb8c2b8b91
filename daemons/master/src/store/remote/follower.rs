//! Another master, as a place that repositories are copied to.

use anyhow::{Result, anyhow};
use bytes::Bytes;
use mcp_proto::{
    dial::{self, Connection},
    internal::{
        RepositoryFile, RepositoryListing, RepositoryName, RepositoryNames,
        repositories_client::RepositoriesClient,
    },
};
use tonic::{Response, Status};

/// Each file is one message, and a pack may be far larger than gRPC's usual limit.
pub const LARGEST_FILE: usize = 1 << 30;

#[derive(Clone)]
pub struct Follower(RepositoriesClient<Connection>);

fn answer<T>(reply: Result<Response<T>, Status>) -> Result<T> {
    reply.map(Response::into_inner).map_err(|status| anyhow!(dial::describe(&status)))
}

impl Follower {
    pub fn new(connection: Connection) -> Self {
        Self(RepositoriesClient::new(connection).max_decoding_message_size(LARGEST_FILE))
    }

    pub async fn names(&self) -> Result<Vec<String>> {
        Ok(answer(self.0.clone().list_names(RepositoryNames::default()).await)?.names)
    }

    pub async fn list(&self, repository: &str) -> Result<RepositoryListing> {
        answer(self.0.clone().list(RepositoryName { name: repository.into() }).await)
    }

    pub async fn get(&self, path: &str) -> Result<Bytes> {
        Ok(answer(self.0.clone().get(RepositoryFile { path: path.into(), contents: Bytes::new() }).await)?
            .contents)
    }

    pub async fn put(&self, path: &str, contents: Bytes) -> Result<()> {
        answer(self.0.clone().put(RepositoryFile { path: path.into(), contents }).await).map(drop)
    }

    pub async fn delete(&self, path: &str) -> Result<()> {
        answer(self.0.clone().delete(RepositoryFile { path: path.into(), contents: Bytes::new() }).await)
            .map(drop)
    }

    pub async fn settle(&self, listing: RepositoryListing) -> Result<()> {
        answer(self.0.clone().settle(listing).await).map(drop)
    }
}
