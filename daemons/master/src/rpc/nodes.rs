//! What agents call. A node is always the one that its token names.

use std::{net::SocketAddr, sync::Arc};

use jiff::Timestamp;
use mcp_chassis::{
    access,
    stream::{Reply, detached, internal},
};
use mcp_proto::{
    dial::{Address, ListenAddress},
    internal::{
        GetTokenKeyRequest, IssueCertificateRequest, IssuedCertificate, TokenKey, authority_server::Authority,
    },
    names::{Hostname, NodeName},
    text::printable,
    v1::{HeartbeatRequest, NodeResources, RegisterRequest, Severity},
};
use rcgen::{CertificateSigningRequestParams, ExtendedKeyUsagePurpose};
use tonic::{Request, Response, Status};
use tracing::info;

use super::Api;
use crate::{
    desired::{NodeRecord, Write},
    events,
    fleet::Fleet,
    master::Master,
};

fn calling_node<T>(request: &Request<T>) -> Result<NodeName, Status> {
    let caller = access::caller(request)?;
    caller.node().ok_or_else(|| Status::permission_denied(format!("{} is not agent-<node>", caller.name)))
}

/// An agent that gives its listen address, every interface, is at the address that it called from.
fn reachable_at(claimed: &str, peer: Option<SocketAddr>) -> Result<Address, Status> {
    match (claimed.parse(), peer) {
        (Ok(ListenAddress { ip: None, port }), Some(peer)) => {
            Ok(SocketAddr::new(peer.ip().to_canonical(), port).into())
        }
        _ => Ok(claimed.parse()?),
    }
}

pub async fn register(master: &Arc<Master>, request: Request<RegisterRequest>) -> Result<NodeName, Status> {
    let (identity, name) = (access::caller(&request)?.name, calling_node(&request)?);
    let claim = request.get_ref();
    let allowed = &master.config.registration.allowed_agents;
    if claim.name != name.as_str() {
        return Err(Status::permission_denied(format!("{identity} may not register as {:?}", claim.name)));
    }
    if !allowed.is_empty() && !allowed.contains(&identity) {
        return Err(Status::permission_denied(format!("{identity} is not in [registration] allowed_agents")));
    }
    let label = |text: &str| printable(text).chars().take(32).collect::<String>();
    let record = NodeRecord {
        name: name.clone(),
        role: claim.role.parse()?,
        address: reachable_at(&claim.address, request.remote_addr())?,
        arch: if claim.arch.is_empty() { "amd64".into() } else { label(&claim.arch) },
        version: label(&claim.version),
        last_heartbeat: Some(Timestamp::now()),
    };
    let (master, most) = (master.clone(), master.config.registration.max_nodes);
    let admit = move |fleet: &Fleet| match fleet.nodes.get(&name) {
        Some(known) if known.record.role != record.role => Err(Status::permission_denied(format!(
            "{name} joined as {0} and may not change its own role; set [master] role = \"{0}\"",
            known.record.role
        ))),
        None if fleet.nodes.len() >= most => Err(Status::resource_exhausted(format!(
            "the fleet has {most} nodes; raise [registration] max_nodes"
        ))),
        _ => {
            info!(node = %name, role = %record.role, address = %record.address, "registered");
            let joined =
                events::of_node(&name, Severity::Info, &format!("joined, with the role {}", record.role));
            let news = (!fleet.nodes.contains_key(&name)).then(|| Write::Event(Timestamp::now(), joined));
            Ok((name, news.into_iter().chain([Write::Node(record)]).collect()))
        }
    };
    detached(async move { master.commit(admit).await }).await
}

/// Stamped by the master's clock, so that the node's own can't make it look dead.
pub fn heartbeat(master: &Master, request: &Request<HeartbeatRequest>) -> Result<NodeName, Status> {
    let (name, beat) = (calling_node(request)?, request.get_ref());
    let resources = NodeResources {
        cpu_total_millicores: beat.cpu_total_millicores,
        cpu_free_millicores: beat.cpu_millicores,
        memory_total_bytes: beat.memory_total_bytes,
        memory_free_bytes: beat.memory_bytes,
        disk_total_bytes: beat.disk_total_bytes,
        disk_free_bytes: beat.disk_bytes,
    };
    if master.observe(|fleet| fleet.heartbeat(&name, resources, Timestamp::now())) {
        return Ok(name);
    }
    Err(Status::not_found(format!("{name} is not registered")))
}

#[tonic::async_trait]
impl Authority for Api {
    async fn issue_certificate(&self, request: Request<IssueCertificateRequest>) -> Reply<IssuedCertificate> {
        let (node, request) = (calling_node(&request)?, request.into_inner());
        let hostname = Hostname::optional(&request.hostname)?;
        let (name, purpose) = match &hostname {
            Some(hostname) => (hostname.to_string(), ExtendedKeyUsagePurpose::ServerAuth),
            None => (format!("{node}.edge.invalid"), ExtendedKeyUsagePurpose::ClientAuth),
        };
        if !self.master.read(|fleet| fleet.may_certify(&node, hostname.as_ref())) {
            let why = hostname
                .map_or("is not an edge".into(), |hostname| format!("is not meant to serve {hostname}"));
            return Err(Status::permission_denied(format!("{node} {why}")));
        }
        let parsed = CertificateSigningRequestParams::from_der(&request.signing_request.into());
        let key = parsed
            .map_err(|error| Status::invalid_argument(format!("the signing request: {error}")))?
            .public_key;
        info!(%node, name, "issuing a certificate");
        let chain = self.master.authority.certify(
            &key,
            vec![name],
            purpose,
            self.master.config.certificates.lifetime.0,
        );
        Ok(Response::new(IssuedCertificate { chain_pem: chain.map_err(internal)? }))
    }

    async fn get_token_key(&self, _: Request<GetTokenKeyRequest>) -> Reply<TokenKey> {
        Ok(Response::new(TokenKey { ed25519_public_key: self.master.authority.tokens.public_key().to_vec() }))
    }
}
