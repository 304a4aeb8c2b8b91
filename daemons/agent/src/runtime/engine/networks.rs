//! The networks that containers are put on.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr},
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use http::Method;
use ipnet::IpNet;
use mcp_chassis::database::lock;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Engine,
    api::Product,
    model::{FLEET, Identified, Labels},
};
use crate::runtime::Launch;

/// Another agent on the same engine may take the name or the subnet first.
const CREATE_TRIES: u32 = 3;

/// Whether containers on it can be found by name.
pub fn is_user_defined(network: &str) -> bool {
    !["host", "bridge", "none"].contains(&network) && !network.starts_with("container:")
}

#[derive(Deserialize)]
pub struct Subnet {
    #[serde(alias = "Subnet")]
    pub subnet: IpNet,
    #[serde(alias = "Gateway", default)]
    gateway: String,
}

pub struct Network {
    name: String,
    pub is_bridge: bool,
    /// Only podman says.
    interface: Option<String>,
    pub subnets: Vec<Subnet>,
    labels: Labels,
}

impl Network {
    /// `keys` point to its name, driver, labels and subnets, which podman and Docker put in different places.
    fn read(listed: &Value, keys: [&str; 4]) -> Option<Self> {
        let [name, driver, labels, subnets] = keys.map(|key| listed.pointer(key).unwrap_or(&Value::Null));
        Some(Self {
            name: name.as_str()?.into(),
            is_bridge: driver == "bridge",
            interface: listed["network_interface"].as_str().map(Into::into),
            subnets: subnets.as_array().into_iter().flatten().flat_map(Subnet::deserialize).collect(),
            labels: Labels::deserialize(labels).unwrap_or_default(),
        })
    }
}

pub struct Attachment {
    pub name_servers: Vec<IpAddr>,
    pub address: Option<Ipv4Addr>,
    /// Where it reaches its node. `None`: the engine says.
    pub node_address: Option<IpAddr>,
}

/// Of podman's account of itself.
#[derive(Clone)]
pub struct PodmanInfo {
    run_root: PathBuf,
    pub uses_pasta: bool,
    pub uses_vfs: bool,
}

impl PodmanInfo {
    /// A process in the namespace of a rootless podman's bridges, for as long as any container is on one.
    pub fn network_holder(&self) -> Option<u32> {
        let file = self.run_root.join("networks/aardvark-dns/aardvark.pid");
        let pid: u32 = fs::read_to_string(file).ok()?.trim().parse().ok()?;
        (fs::read_to_string(format!("/proc/{pid}/comm")).ok()?.trim() == "aardvark-dns").then_some(pid)
    }
}

impl Engine {
    pub(crate) async fn is_rootless(&self) -> Result<bool> {
        self.api.is_rootless().await
    }

    /// `None` for Docker. It is slow to give, so it is kept until the engine is next watched anew.
    pub(crate) async fn podman_info(&self) -> Result<Option<PodmanInfo>> {
        if self.api.ping().await? == Product::Docker {
            return Ok(None);
        }
        if let Some(known) = lock(&self.podman_info).clone() {
            return Ok(Some(known));
        }
        let info: Value = self.api.call(Method::GET, "/v4.0.0/libpod/info", &[]).json().await?;
        let info = PodmanInfo {
            run_root: info["store"]["runRoot"].as_str().unwrap_or_default().into(),
            uses_pasta: info["host"]["security"]["rootless"] == true
                && info["host"]["rootlessNetworkCmd"] == "pasta",
            uses_vfs: info["store"]["graphDriverName"] == "vfs",
        };
        Ok(Some(lock(&self.podman_info).insert(info).clone()))
    }

    /// For Docker's form of the list, podman would inspect every container.
    pub(super) async fn all_networks(&self, product: Product) -> Result<Vec<Network>> {
        let (path, keys) = match product {
            Product::Podman { version: (4.., _) } => {
                ("/v4.0.0/libpod/networks/json", ["/name", "/driver", "/labels", "/subnets"])
            }
            Product::Podman { .. } | Product::Docker => {
                ("/networks", ["/Name", "/Driver", "/Labels", "/IPAM/Config"])
            }
        };
        let listed: Vec<Value> = self.api.call(Method::GET, path, &[]).json().await?;
        Ok(listed.iter().filter_map(|network| Network::read(network, keys)).collect())
    }

    async fn network(&self, product: Product, name: &str) -> Result<Option<Network>> {
        Ok(self.all_networks(product).await?.into_iter().find(|network| network.name == name))
    }

    /// The interfaces of the networks that this node has made on podman.
    pub(crate) async fn bridges(&self) -> Result<Vec<String>> {
        let networks = self.all_networks(self.api.ping().await?).await?.into_iter();
        Ok(networks.filter(|it| self.owner.owns(&it.labels)).filter_map(|it| it.interface).collect())
    }

    async fn ensure_network(&self, product: Product, name: &str) -> Result<Network> {
        let _one_at_a_time = self.creating_network.lock().await;
        let mut created = Ok(());
        for tries in 0..=CREATE_TRIES {
            let mut networks = self.all_networks(product).await?;
            if let Some(index) = networks.iter().position(|network| network.name == name) {
                return Ok(networks.swap_remove(index));
            }
            if tries < CREATE_TRIES {
                let subnet =
                    self.pool.pick(networks.iter().flat_map(|it| &it.subnets).map(|it| it.subnet))?;
                let request = json!({
                    "Name": name, "CheckDuplicate": true, "Driver": "bridge", "Labels": self.owner.labels(),
                    "IPAM": { "Driver": "default", "Config": [{ "Subnet": subnet, "Gateway": subnet.hosts().next() }] },
                });
                created =
                    self.api.call(Method::POST, "/networks/create", &[]).with_json(&request).done().await;
            }
        }
        Err(created.err().context("it is removed as soon as it is made")?)
    }

    /// Only one that this fleet made, and only once no container of anyone's, even a stopped one, is on it.
    pub(super) async fn drop_network(&self, name: &str) -> Result<()> {
        let _not_while_creating = self.networking.write().await;
        let Some(network) = self.network(self.api.ping().await?, name).await? else { return Ok(()) };
        let query = [("all", "1"), ("filters", &json!({ "network": [name] }).to_string())];
        let members: Vec<Identified> = self.api.call(Method::GET, "/containers/json", &query).json().await?;
        if members.is_empty() && network.labels.get(FLEET) == self.owner.labels().get(FLEET) {
            self.api.call(Method::DELETE, &format!("/networks/{name}"), &[]).done().await?;
            self.rewired.notify_one();
        }
        Ok(())
    }

    /// Makes the container's network if need be, and says where on it the container goes.
    pub(super) async fn attach(&self, launch: &Launch) -> Result<Attachment> {
        let node_address = launch.node_address.filter(|address| !address.is_loopback());
        let mut attachment =
            Attachment { name_servers: launch.name_servers.clone(), address: None, node_address };
        let Some(name) = launch.spec.network.as_deref().filter(|it| is_user_defined(it)) else {
            return Ok(attachment);
        };
        let product = self.api.ping().await?;
        let network = self.ensure_network(product, name).await;
        let network = network.with_context(|| format!("cannot create the network {name}"))?;
        let (Product::Podman { version }, Some(Subnet { subnet, gateway })) =
            (product, network.subnets.first())
        else {
            return Ok(attachment);
        };

        // Podman before 4.7 does not know the word `host-gateway`.
        attachment.node_address = attachment.node_address.or(gateway.parse().ok());
        // Docker, and podman from 4.4, ask a container's name servers for what their own does not know. Older
        // podman puts them in its own one's place, so that one must be named too.
        if let (Some(first), Ok(gateway), true) =
            (launch.name_servers.first(), gateway.parse(), version < (4, 4))
        {
            attachment.name_servers = vec![*first, gateway];
        }
        // Podman gives a container another address at each start, and nginx, for one, looks a name up only once.
        if let (IpNet::V4(subnet), Some(number), ..=24) = (subnet, launch.host_number, subnet.prefix_len()) {
            attachment.address = Some(subnet.network() | Ipv4Addr::new(0, 0, 0, number));
        }
        Ok(attachment)
    }

    /// Docker and rootless podman relay a published port. Rootful podman only rewrites its packets, which can't
    /// lead from IPv6 to IPv4, nor away from IPv6's loopback.
    pub(super) async fn check_ports(&self, launch: &Launch) -> Result<()> {
        let addresses = launch.spec.ports.iter().filter_map(|port| port.address);
        for address in
            addresses.filter(|it| it.is_ipv6() && !launch.spec.on_host_network()).collect::<Vec<_>>()
        {
            let product = self.api.ping().await?;
            if product == Product::Docker || self.is_rootless().await? {
                return Ok(());
            }
            let network = self.network(product, launch.spec.network.as_deref().unwrap_or_default()).await?;
            let has_ipv6 = network.is_some_and(|it| it.subnets.iter().any(|it| it.subnet.addr().is_ipv6()));
            ensure!(
                has_ipv6 && !address.is_loopback(),
                "rootful podman can't publish a port on [{address}]; give an IPv4 address in `ports`"
            );
        }
        Ok(())
    }
}
