//! A local fleet's addresses and configuration files.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use mcp_proto::{files, node::NodeRole};
use serde::{Deserialize, Serialize};

use super::{RuntimeChoice, engine::Engine};

pub const ZONE: &str = "svc.mcp.internal";
pub const ALLOWED_DOMAIN: &str = "example.test";

const MASTER_PORT: u16 = 9555;
const AGENT_PORT: u16 = 9444;
const DNS_PORT: u16 = 9053;
const EDGE_PORT: u16 = 4443;
const EDGE_PLAIN_PORT: u16 = 4080;

pub struct LocalNode {
    pub name: &'static str,
    role: NodeRole,
    last_octet: u8,
}

pub const NODES: [LocalNode; 3] = [
    LocalNode { name: "hub", role: NodeRole::Master, last_octet: 1 },
    LocalNode { name: "worker", role: NodeRole::Worker, last_octet: 2 },
    LocalNode { name: "edge", role: NodeRole::Edge, last_octet: 3 },
];

/// What was chosen when the fleet was made. Its presence is what makes a folder a fleet.
#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    pub id: String,
    /// The `a` and `b` of 127.a.b.0/24.
    subnet: [u8; 2],
    pub engine: Option<Engine>,
    why_no_engine: String,
    pub has_examples: bool,
    #[serde(default = "one")]
    pub masters: usize,
}

fn one() -> usize {
    1
}

/// `index` is that of its node.
pub fn master_folder(index: usize) -> String {
    if index == 0 { "master".into() } else { format!("master-{}", NODES[index].name) }
}

const PLAN_FILE: &str = "fleet.json";

/// A new fleet must not take over files that are somebody else's.
pub fn check_unused(dir: &Path) -> Result<()> {
    let taken = ["mcp.toml", "token", "ca.pem", "master"].into_iter().find(|name| dir.join(name).exists());
    ensure!(taken.is_none(), "{} is not a local fleet, and is not empty; use another --dir", dir.display());
    Ok(())
}

pub fn operator_name() -> String {
    std::env::var("USER")
        .ok()
        .filter(|name| !name.is_empty() && !name.starts_with('-'))
        .unwrap_or_else(|| "operator".into())
}

/// As a TOML string.
pub fn quoted(path: &Path) -> String {
    toml::Value::from(&*path.to_string_lossy()).to_string()
}

impl Plan {
    pub fn new(engine: Result<Engine, String>, masters: usize) -> Result<Self> {
        let is_free =
            |[a, b]: &[u8; 2]| TcpListener::bind((Ipv4Addr::new(127, *a, *b, 1), MASTER_PORT)).is_ok();
        let subnet = (0..100).map(|_| [fastrand::u8(1..255), fastrand::u8(..)]).find(is_free).with_context(|| {
            format!("cannot listen on port {MASTER_PORT} of any loopback address; is a master listening on all of them?")
        })?;
        Ok(Self {
            id: format!("mcp-{:06x}", fastrand::u32(..1 << 24)),
            subnet,
            why_no_engine: engine.as_ref().err().cloned().unwrap_or_default(),
            engine: engine.ok(),
            has_examples: false,
            masters,
        })
    }

    pub fn load(dir: &Path) -> Result<Option<Self>> {
        let file = dir.join(PLAN_FILE);
        let read = || {
            serde_json::from_str(&files::read_text(&file)?)
                .with_context(|| format!("{} is damaged", file.display()))
        };
        file.exists().then(read).transpose()
    }

    pub fn save(&self, dir: &Path) -> Result<()> {
        files::write_atomically(&dir.join(PLAN_FILE), serde_json::to_vec_pretty(self)?, files::PUBLIC)
    }

    pub fn runtime(&self) -> RuntimeChoice {
        if self.engine.is_some() { RuntimeChoice::Engine } else { RuntimeChoice::Process }
    }

    pub fn runtime_reason(&self) -> String {
        match &self.engine {
            Some(engine) => {
                format!("services run as containers, on the engine at {}", engine.socket.display())
            }
            None => format!("services run as host processes: {}", self.why_no_engine),
        }
    }

    pub fn ip(&self, node: &LocalNode) -> Ipv4Addr {
        Ipv4Addr::new(127, self.subnet[0], self.subnet[1], node.last_octet)
    }

    pub fn master_address(&self, index: usize) -> SocketAddr {
        (self.ip(&NODES[index]), MASTER_PORT).into()
    }

    pub fn agent_address(&self, node: &LocalNode) -> SocketAddr {
        (self.ip(node), AGENT_PORT).into()
    }

    pub fn dns_address(&self, node: &LocalNode) -> SocketAddr {
        (self.ip(node), DNS_PORT).into()
    }

    pub fn edge_address(&self) -> SocketAddr {
        (self.ip(&NODES[2]), EDGE_PORT).into()
    }

    /// A file that exists is left as the operator has edited it.
    pub fn write_missing_configs(&self, dir: &Path) -> Result<()> {
        let write = |name: &str, text: String| match dir.join(name) {
            file if file.exists() => Ok(()),
            file => files::write_atomically(&file, text, files::PUBLIC),
        };
        write("mcp.toml", self.operator_config())?;
        for index in 0..self.masters {
            write(&format!("{}/mcp-master.toml", master_folder(index)), self.master_config(index))?;
        }
        for node in &NODES {
            write(&format!("{}/mcp-agent.toml", node.name), self.agent_config(node))?;
            write(
                &format!("{}/mcp-proxy.toml", node.name),
                "[proxy]\nsocket = \"state/proxy.sock\"\n".into(),
            )?;
            files::create_private_dir(&dir.join(node.name).join("state"))?;
            fs::create_dir_all(dir.join(node.name).join("data"))?;
        }
        Ok(fs::create_dir_all(dir.join("services"))?)
    }

    /// A line of a `[master]` section, for a program that has yet to learn them.
    fn other_masters(&self) -> String {
        let others = Vec::from_iter((1..self.masters).map(|index| self.master_address(index).to_string()));
        if others.is_empty() { String::new() } else { format!("addresses = {}\n", toml::Value::from(others)) }
    }

    fn operator_config(&self) -> String {
        let (master, others) = (self.master_address(0), self.other_masters());
        format!(
            r#"[master]
address = "{master}"
{others}ca_cert = "ca.pem"

[auth]
token_path = "token"

[services]
dir = "services"

[console]
title = "local"
"#
        )
    }

    fn master_config(&self, index: usize) -> String {
        let server = server_section(self.master_address(index));
        format!(
            r#"{server}
[database]
path = "state/master.db"

[edge]
allowed_domains = ["{ALLOWED_DOMAIN}"]
"#
        )
    }

    fn agent_config(&self, node: &LocalNode) -> String {
        let LocalNode { name, role, .. } = node;
        let (server, master, fleet) =
            (server_section(self.agent_address(node)), self.master_address(0), &self.id);
        let (ip, dns, [a, b]) = (self.ip(node), self.dns_address(node), self.subnet);
        let others = self.other_masters();
        let engine = self
            .engine
            .iter()
            .map(|it| format!("engine_socket = {}\n", quoted(&it.socket)))
            .collect::<String>();
        format!(
            r#"{server}
[database]
path = "state/agent.db"

[agent]
node_name = "{name}"
fleet = "{fleet}"
data_root = "data"
runtimes = ["container", "process"]
{engine}
[master]
address = "{master}"
{others}ca_cert = "ca.pem"
token_path = "token"
role = "{role}"

[dns]
listen = "{dns}"

[edge]
listen = "{ip}:{EDGE_PORT}"
plain_listen = "{ip}:{EDGE_PLAIN_PORT}"
overlay_networks = ["127.{a}.{b}.0/24"]
"#
        )
    }
}

fn server_section(address: SocketAddr) -> String {
    format!("[server]\ngrpc_addr = \"{address}\"\ntls_cert = \"tls.pem\"\ntls_key = \"tls.key\"\n")
}
