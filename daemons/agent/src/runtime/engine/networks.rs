//! The networks that containers are put on.

use std::net::IpAddr;

use anyhow::{Context, Result};
use http::Method;
use serde_json::{Value, json};

use super::{
    Engine,
    api::found,
    model::{FLEET, Identified},
};

/// Whether containers on it can be found by name.
pub fn is_user_defined(network: &str) -> bool {
    !["host", "bridge", "none"].contains(&network)
}

impl Engine {
    pub(super) async fn ensure_network(&self, name: &str) -> Result<()> {
        let exists =
            async || found(self.api.call(Method::GET, &format!("/networks/{name}"), &[]).done().await);
        if !is_user_defined(name) || exists().await?.is_some() {
            return Ok(());
        }
        let request = json!({ "Name": name, "Driver": "bridge", "Labels": self.owner.labels() });
        let created = self.api.call(Method::POST, "/networks/create", &[]).with_json(&request).done().await;
        // Another service may have made it in the meantime.
        if created.is_err() && exists().await?.is_some() {
            return Ok(());
        }
        created.with_context(|| format!("cannot create the network {name}"))
    }

    /// Only one that this fleet made, and only once no container of anyone's, even a stopped one, is on it.
    pub(super) async fn drop_network(&self, name: &str) -> Result<()> {
        let _not_while_creating = self.networking.write().await;
        let path = format!("/networks/{name}");
        let network: Value = self.api.call(Method::GET, &path, &[]).json().await?;
        let query = [("all", "1"), ("filters", &json!({ "network": [name] }).to_string())];
        let members: Vec<Identified> = self.api.call(Method::GET, "/containers/json", &query).json().await?;
        if members.is_empty()
            && network["Labels"][FLEET].as_str() == self.owner.labels().get(FLEET).map(String::as_str)
        {
            self.api.call(Method::DELETE, &path, &[]).done().await?;
        }
        Ok(())
    }

    /// Docker, and podman from 4.4, ask a container's name servers for what their own does not know. Older
    /// podman puts them in its own one's place, so that one must be named too.
    pub(super) async fn name_servers(&self, network: &str, wanted: &[IpAddr]) -> Result<Vec<IpAddr>> {
        let Some(first) = wanted.first().filter(|_| is_user_defined(network)) else {
            return Ok(wanted.to_vec());
        };
        if self.podman_version().await?.is_none_or(|version| version[..] >= [4, 4][..]) {
            return Ok(wanted.to_vec());
        }
        let network: Value = self.api.call(Method::GET, &format!("/networks/{network}"), &[]).json().await?;
        let gateway = network["IPAM"]["Config"][0]["Gateway"].as_str().and_then(|text| text.parse().ok());
        Ok(gateway.map_or_else(|| wanted.to_vec(), |gateway| vec![*first, gateway]))
    }
}
