//! Registering with the master, and heartbeats. The agent serves whether or not they get through.

use std::{convert::Infallible, future::pending, sync::Arc, time::Duration};

use anyhow::Result;
use backon::{BackoffBuilder, ExponentialBuilder};
use mcp_chassis::clock::sleep_unless_stepped;
use mcp_proto::{
    dial::Connection,
    internal::{GetTokenKeyRequest, authority_client::AuthorityClient},
    masters::Masters,
    v1::{HeartbeatRequest, RegisterRequest, mcp_master_service_client::McpMasterServiceClient},
};
use tokio::{sync::Notify, time::sleep};
use tracing::{info, warn};

use super::{Node, credentials};
use crate::{
    config::AgentConfig,
    master::{answer, call, connect_as, own_token, remember},
};

const HEARTBEAT_EVERY: Duration = Duration::from_secs(5);
const FIRST_TRY: Duration = Duration::from_secs(3);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

fn heartbeat_interval(config: &AgentConfig) -> Duration {
    config.master.heartbeat_interval.map_or(HEARTBEAT_EVERY, |period| period.0).max(Duration::from_secs(1))
}

pub struct Uplink {
    node: Arc<Node>,
    has_tried: Notify,
}

impl Uplink {
    pub fn new(node: Arc<Node>) -> Result<Self> {
        let master = &node.host.config.master;
        let is_whole = master.address.is_none() || master.token_path.is_some();
        anyhow::ensure!(
            is_whole,
            "[master] address needs [master] token_path, the file with this agent's token"
        );
        Ok(Self { node, has_tried: Notify::new() })
    }

    /// Ends once the master knows the node, so that a deploy may follow `systemctl start`. A master that is away does
    /// not hold up the boot.
    pub async fn first_try(&self) {
        let _ = tokio::time::timeout(FIRST_TRY, self.has_tried.notified()).await;
    }

    pub async fn run(&self) -> Infallible {
        if self.node.host.config.master.address.is_none() {
            info!("no master is configured; running alone");
            self.has_tried.notify_one();
            return pending().await;
        }
        let retries =
            ExponentialBuilder::new().with_max_delay(LONGEST_RETRY).with_jitter().without_max_times();
        let mut pauses = retries.build();
        loop {
            let registered = self.register().await;
            self.has_tried.notify_one();
            let error = match registered {
                Ok(master) => {
                    pauses = retries.build();
                    // A master that lost its database refuses the heartbeat, which leads back to registering.
                    match self.beat(master).await {
                        Ok(()) => continue,
                        Err(error) => error,
                    }
                }
                Err(error) => error,
            };
            warn!(error = format!("{error:#}"), "no contact with the master");
            tokio::select! {
                () = sleep(pauses.next().unwrap_or(LONGEST_RETRY).min(LONGEST_RETRY)) => {}
                () = self.node.master_called.notified() => {}
                () = self.node.overlay_returned.notified() => pauses = retries.build(),
            }
        }
    }

    async fn register(&self) -> Result<Connection> {
        let config = &self.node.host.config;
        // The token that it has may yet be good, and a master that has lost this node's key learns it by that.
        if let Err(error) = credentials::renew_if_due(config).await {
            warn!("{error:#}");
        }
        let (connection, address) = connect_as(config, own_token(config)?).await?;
        // First, because the master calls back as soon as it knows the address.
        let key = call(AuthorityClient::new(connection.clone()).get_token_key(GetTokenKeyRequest {})).await?;
        self.node.believe(key.ed25519_public_key).await?;

        let own = &self.node.host.address;
        let refreshed = own.refresh(config).await;
        own.advertised(config).map_err(|error| refreshed.err().unwrap_or(error))?;
        let mut master = McpMasterServiceClient::new(connection.clone());
        let request = RegisterRequest {
            name: config.agent.node_name.to_string(),
            role: config.master.role.to_string(),
            address: own.advertised(config)?.to_string(),
            arch: mcp_proto::release::architecture().into(),
            version: mcp_proto::VERSION.into(),
            labels: config.agent.labels.clone(),
            addresses: config.agent.addresses.iter().map(ToString::to_string).collect(),
            heartbeat_seconds: heartbeat_interval(config).as_secs().try_into().unwrap_or(u32::MAX),
            node_key: credentials::node_key(config)?.map(|key| key.public_key().to_vec()).unwrap_or_default(),
        };
        call(master.register(request)).await?;
        info!(%address, "registered with the master");
        Ok(connection)
    }

    /// Returns when it is time to register again: to renew the node's credentials, or with a new address.
    async fn beat(&self, connection: Connection) -> Result<()> {
        let mut master = McpMasterServiceClient::new(connection.clone());
        let config = &self.node.host.config;
        // It is due at once only if it has just failed.
        let wait = |due: Duration| {
            if due.is_zero() { HEARTBEAT_EVERY } else { due }
        };
        let renewal = sleep_unless_stepped(credentials::due_in(config).map_or(Duration::MAX, wait));
        tokio::pin!(renewal);
        let mut address = self.node.host.address.known.subscribe();
        loop {
            let figures = self.node.machine.resources();
            let request = HeartbeatRequest {
                name: self.node.host.owner.node.to_string(),
                cpu_millicores: figures.cpu_free_millicores,
                memory_bytes: figures.memory_free_bytes,
                disk_bytes: figures.disk_free_bytes,
                containers: self.node.running_instances(),
                cpu_total_millicores: figures.cpu_total_millicores,
                memory_total_bytes: figures.memory_total_bytes,
                disk_total_bytes: figures.disk_total_bytes,
            };
            let answer = answer(master.heartbeat(request)).await?;
            let outcomes = [
                remember(config, &Masters::in_answer(answer.metadata())),
                self.node.standby.heard(&answer.get_ref().standby).await,
                self.node.audit.hand_over(&connection).await,
            ];
            for error in outcomes.into_iter().filter_map(Result::err) {
                warn!("{error:#}");
            }
            tokio::select! {
                () = sleep(heartbeat_interval(config)) => {}
                () = &mut renewal => return Ok(()),
                _ = address.changed() => return Ok(()),
                () = self.node.audit.filled.notified() => {}
                () = self.node.master_called.notified() => {}
            }
        }
    }
}
