//! Secrets.

use mcp_proto::{
    names::SecretName,
    v1::{ListSecretsRequest, RemoveSecretRequest, SecretInfo, SetSecretRequest},
};

use crate::{Client, Result};

impl Client {
    pub async fn set_secret(&self, name: &SecretName, value: Vec<u8>) -> Result<SecretInfo> {
        let request = SetSecretRequest { name: name.to_string(), value };
        self.call(async move |mut master| master.set_secret(request).await).await
    }

    pub async fn secrets(&self) -> Result<Vec<SecretInfo>> {
        Ok(self.call(async |mut master| master.list_secrets(ListSecretsRequest {}).await).await?.secrets)
    }

    pub async fn remove_secret(&self, name: &SecretName) -> Result<()> {
        let request = RemoveSecretRequest { name: name.to_string() };
        self.call(async move |mut master| master.remove_secret(request).await).await.map(drop)
    }
}
