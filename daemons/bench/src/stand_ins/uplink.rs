//! A stand-in's life: joining with an invite, serving over TLS, registering, heartbeats and usage reports.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use mcp_chassis::{
    config::ServerSection,
    listeners::OwnAddresses,
    scope::HiddenNames,
    serve::{Port, guarded},
    tls_key,
    token::{Audience, Issuer, Verifier},
    trust::Trust,
};
use mcp_proto::{
    internal::{GetTokenKeyRequest, authority_client::AuthorityClient, node_server::NodeServer},
    invite::Invite,
    v1::{HeartbeatRequest, JoinRequest, RegisterRequest},
};
use rcgen::{CertificateParams, KeyPair, PKCS_ED25519};
use tokio::time::{Instant, interval_at};
use tonic::service::Routes;

use super::{
    Master,
    agent::{Agent, resources},
    dial,
    logs::Logs,
};
use crate::sandbox;

/// Of heartbeats and of measuring, as in the real agent.
const PERIOD: Duration = Duration::from_secs(5);

/// `phase` is where in the period its turn comes, from 0 to 1: real agents do not start together.
pub async fn join(invite: Invite, address: &str, phase: f64) -> Result<Arc<Agent>> {
    let name = invite.node().context("the invite is not for a node")?;
    let tls_key = tls_key::generate()?;
    let node_key =
        Issuer::from_pkcs8(KeyPair::generate_for(&PKCS_ED25519)?.serialized_der())?.public_key().to_vec();
    let signing_request = CertificateParams::default().serialize_request(&tls_key)?.der().to_vec();
    let granted = invite.redeem(JoinRequest { node_key: node_key.clone(), signing_request }, None).await?;

    let connection = dial(&invite, granted.token).await?;
    let key =
        AuthorityClient::new(connection.clone()).get_token_key(GetTokenKeyRequest {}).await?.into_inner();
    let trust = Arc::new(Trust::new(None, None)?);
    trust.believe(Verifier::new(&key.ed25519_public_key, &[Audience::Agent(name.clone())]));
    let port = Port::open(&ServerSection {
        grpc_addr: address.parse()?,
        tls_cert: sandbox::write(format!("stand-ins/{address}.pem"), granted.chain_pem)?,
        tls_key: sandbox::write(format!("stand-ins/{address}.key"), tls_key.serialize_pem())?,
    })?;
    let agent = Arc::new(Agent::new(address.parse()?));
    let routes = Routes::new(NodeServer::from_arc(agent.clone())).add_service(Logs);
    let own = OwnAddresses { named: Vec::new(), found: None };
    let api = guarded(routes, "mcp.v1.McpAgentService", trust, Arc::new(|_| HiddenNames::default())).await?;
    tokio::spawn(port.serve(api, own));

    let mut master = Master::new(connection);
    let request = RegisterRequest {
        name: name.to_string(),
        address: address.into(),
        version: mcp_proto::VERSION.into(),
        heartbeat_seconds: PERIOD.as_secs().try_into()?,
        node_key,
        ..RegisterRequest::default()
    };
    master.register(request).await?;
    tokio::spawn(keep(agent.clone(), master, name.to_string(), phase));
    Ok(agent)
}

async fn keep(agent: Arc<Agent>, mut master: Master, name: String, phase: f64) {
    let mut turns = interval_at(Instant::now() + PERIOD.mul_f64(phase), PERIOD);
    loop {
        let (figures, services) = (resources(), agent.services());
        let request = HeartbeatRequest {
            name: name.clone(),
            containers: services.len().try_into().unwrap_or(i32::MAX),
            cpu_millicores: figures.cpu_free_millicores,
            cpu_total_millicores: figures.cpu_total_millicores,
            memory_bytes: figures.memory_free_bytes,
            memory_total_bytes: figures.memory_total_bytes,
            disk_bytes: figures.disk_free_bytes,
            disk_total_bytes: figures.disk_total_bytes,
        };
        if let Err(status) = master.heartbeat(request).await {
            eprintln!("the master refused {name}'s heartbeat: {}", status.message());
        }
        agent.measure(&services, |component| {
            component.cpu_millicores = Some(fastrand::u32(0..40));
            let memory = component.memory_bytes.unwrap_or_else(|| fastrand::u64(20..400) << 20);
            let step = if fastrand::bool() { 128 << 10 } else { -128 << 10 };
            component.memory_bytes = Some(memory.saturating_add_signed(step));
        });
        turns.tick().await;
    }
}
