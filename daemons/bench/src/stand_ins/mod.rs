//! A large fleet: the real master, set up as the manual says, whose agents are stand-ins in this process.

mod agent;
mod logs;
mod uplink;

use std::{fs, path::PathBuf, process::Command, sync::Arc};

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use mcp_definition::Definition;
use mcp_proto::{
    dial::{Bearer, Connection, Peer},
    invite::Invite,
    v1::{
        InviteRequest, JoinRequest, ListNodesRequest, MasterDeployRequest,
        mcp_master_service_client::McpMasterServiceClient,
    },
};
use mcp_testkit::program;
use tokio::runtime::Runtime;

use self::agent::Agent;
use crate::{
    process::{Daemon, output},
    sampling::{Size, wait},
    sandbox,
};

pub const IMAGE: &str = "registry.example.net/shop/app:v1.4.0";
const SERVICES_A_NODE: usize = 50;
/// One service in so many has a route, and so a name that every node is told of.
const ROUTED_EVERY: usize = 10;
const DEPLOYS_AT_ONCE: usize = 16;

type Master = McpMasterServiceClient<Connection>;

#[derive(Clone, Copy)]
pub struct Shape {
    pub nodes: usize,
    pub services: usize,
}

impl Shape {
    pub fn of(nodes: usize) -> Self {
        Self { nodes, services: nodes * SERVICES_A_NODE }
    }

    pub fn large(size: &Size) -> Self {
        Self::of(size.of(10) * 10)
    }

    pub fn node_of(self, service: usize) -> String {
        node_name(service % self.nodes)
    }
}

fn node_name(number: usize) -> String {
    format!("node-{number:03}")
}

pub fn service_name(number: usize) -> String {
    format!("app-{number:05}")
}

fn definition(number: usize, shape: Shape) -> String {
    let (name, node) = (service_name(number), shape.node_of(number));
    let route = "[[components.routes]]\nport = 8443\nmode = 'l7'\ncontainer_port = 8080\n";
    format!(
        "name = '{name}'\nnode = '{node}'\n[[components]]\nname = 'main'\nimage = '{IMAGE}'\n\
         cmd = ['serve', '--listen', ':8080']\nenv = ['LOG=info', 'SHARD={number}']\n{}",
        if (number / shape.nodes).is_multiple_of(ROUTED_EVERY) { route } else { "" }
    )
}

pub struct LargeFleet {
    /// First, so that the stand-ins end before their master does.
    runtime: Runtime,
    agents: Vec<Arc<Agent>>,
    pub master: Daemon,
    pub shape: Shape,
    home: PathBuf,
}

impl LargeFleet {
    /// Returns once every service is deployed. Fleets that run together need different numbers.
    pub fn start(number: u8, shape: Shape) -> Result<Self> {
        let home = sandbox::file(format!("fleet-{number}"));
        let config = home.join("mcp-master.toml");
        let master_command = |verb| {
            let mut command = Command::new(program("mcp-master"));
            command.arg(verb).arg("--config").arg(&config);
            command
        };
        let admin_invite = || {
            let address = format!("--address=127.0.0.1:{}", 9555 + u16::from(number));
            let said =
                output(master_command("init").arg(address).arg("--state-dir").arg(home.join("master")))?;
            said.split_whitespace().last().map(str::to_owned).context("init gave no invite")
        };
        let (for_console, for_us) = (admin_invite()?, admin_invite()?);
        sandbox::write(
            &config,
            fs::read_to_string(&config)? + &format!("[registration]\nmax_nodes = {}\n", shape.nodes),
        )?;
        let master = Daemon::start(&format!("master-{number}"), &mut master_command("server"))?;

        let mut fleet = Self { shape, master, home, agents: Vec::new(), runtime: Runtime::new()? };
        wait("the master", || output(fleet.command("mcp").args(["login", &for_console])))?;
        let admin = fleet.runtime.block_on(log_in(for_us.parse()?))?;
        for node in 0..shape.nodes {
            let request = InviteRequest {
                name: node_name(node),
                role: "worker".into(),
                node: true,
                ..InviteRequest::default()
            };
            let invite = fleet.runtime.block_on(admin.clone().create_invite(request))?.into_inner().invite;
            let address = format!("127.1.{number}.{}:9444", node + 1);
            let phase = node as f64 / shape.nodes as f64;
            fleet.agents.push(fleet.runtime.block_on(uplink::join(invite.parse()?, &address, phase))?);
        }
        wait("the nodes", || {
            let nodes =
                fleet.runtime.block_on(admin.clone().list_nodes(ListNodesRequest {}))?.into_inner().nodes;
            let ready =
                nodes.iter().filter(|node| node.status == "healthy" && node.problem.is_empty()).count();
            ensure!(ready == shape.nodes, "{ready} are healthy");
            Ok(())
        })?;
        let deploys = stream::iter(0..shape.services).map(|service| fleet.deploy(admin.clone(), service));
        fleet.runtime.block_on(deploys.buffer_unordered(DEPLOYS_AT_ONCE).try_collect::<()>())?;
        Ok(fleet)
    }

    /// The definition stays in the operator's folder, where the console reads it.
    async fn deploy(&self, mut admin: Master, number: usize) -> Result<()> {
        let file = self.home.join(format!("mcp/services/{}.toml", service_name(number)));
        let definition = Definition::load(&sandbox::write(file, definition(number, self.shape))?);
        let service = Some((&definition.map_err(|mistake| anyhow!("{mistake}"))?.spec).into());
        let reply = admin.deploy(MasterDeployRequest { service }).await?.into_inner();
        ensure!(reply.success, "cannot deploy {}: {}", service_name(number), reply.error);
        Ok(())
    }

    /// One of the operator's programs.
    pub fn command(&self, name: &str) -> Command {
        let mut command = Command::new(program(name));
        command.envs(["XDG_CONFIG_HOME", "XDG_STATE_HOME"].map(|name| (name, &self.home)));
        command
    }

    /// Whether a console's header counts the whole fleet as well.
    pub fn is_shown_whole(&self, screen: &str) -> bool {
        let Shape { nodes, services } = self.shape;
        let screen = screen.replace(',', "");
        screen.contains(&format!("nodes {nodes}/{nodes}"))
            && screen.contains(&format!("services {services}/{services}"))
    }

    /// Makes the service's agent report this.
    pub fn set_restarts(&self, service: usize, restarts: u32) {
        self.agents[service % self.shape.nodes].change(&service_name(service), |it| it.restarts = restarts);
    }
}

async fn dial(invite: &Invite, token: String) -> Result<Connection> {
    let master = Peer::master(invite.addresses.clone(), invite.roots.clone().into());
    Ok(master.dial(Bearer::minted_by(move || Ok(token.clone()))).await?.0)
}

async fn log_in(invite: Invite) -> Result<Master> {
    let granted = invite.redeem(JoinRequest::default(), None).await?;
    Ok(Master::new(dial(&invite, granted.token).await?))
}
