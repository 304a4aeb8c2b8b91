//! The networks that containers are put on.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result};
use http::Method;
use ipnet::Ipv4Net;
use serde_json::{Value, json};

use super::{
    Engine,
    api::found,
    model::{FLEET, Identified},
};
use crate::runtime::Launch;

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

    /// Where on its network the container goes. Only podman needs telling.
    pub(super) async fn attachment(&self, network: &str, launch: &Launch) -> Result<Attachment> {
        let mut attachment = Attachment { name_servers: launch.name_servers.clone(), address: None };
        if !is_user_defined(network) || (launch.name_servers.is_empty() && launch.host_number.is_none()) {
            return Ok(attachment);
        }
        let Some(version) = self.podman_version().await? else { return Ok(attachment) };
        let network: Value = self.api.call(Method::GET, &format!("/networks/{network}"), &[]).json().await?;
        let range = |key: &str| network["IPAM"]["Config"][0][key].as_str().unwrap_or_default();

        // Docker, and podman from 4.4, ask a container's name servers for what their own does not know. Older
        // podman puts them in its own one's place, so that one must be named too.
        if let (Some(first), Ok(gateway), true) =
            (launch.name_servers.first(), range("Gateway").parse(), version[..] < [4, 4][..])
        {
            attachment.name_servers = vec![*first, gateway];
        }
        // Podman gives a container another address at each start, and nginx, for one, looks a name up only once.
        let subnet = range("Subnet").parse::<Ipv4Net>().ok().filter(|subnet| subnet.prefix_len() <= 24);
        attachment.address = subnet
            .zip(launch.host_number)
            .map(|(subnet, number)| subnet.network() | Ipv4Addr::new(0, 0, 0, number));
        Ok(attachment)
    }
}

pub struct Attachment {
    pub name_servers: Vec<IpAddr>,
    pub address: Option<Ipv4Addr>,
}
