//! What agents call. A node is always the one that its token names.

use std::{net::SocketAddr, time::Duration};

use jiff::Timestamp;
use mcp_chassis::{
    access,
    stream::{Reply, internal},
    token::{AGENT_PREFIX, Caller},
};
use mcp_proto::{
    Refusal, RefusalKind,
    dial::{Address, ListenAddress, in_order},
    internal::{
        GetTokenKeyRequest, IssueCertificateRequest, IssuedCertificate, RenewRequest, ReportAuditResponse,
        TokenKey, authority_server::Authority,
    },
    labels,
    names::{Hostname, NodeName},
    store::NodeLabels,
    text::printable,
    v1::{AuditBatch, AuditRecord, Credentials, HeartbeatRequest, NodeResources, RegisterRequest, Severity},
};
use rcgen::ExtendedKeyUsagePurpose;
use tonic::{Request, Response, Status};
use tracing::info;

use super::Api;
use crate::{
    access::membership,
    model::{
        events,
        fleet::Fleet,
        node::UNDECLARED_INTERVAL,
        records::{NodeRecord, Write},
    },
    state::{Master, configured},
};

const MOST_FALLBACKS: usize = 8;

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

/// A node may claim any address anyway, so it gains nothing by forging the header.
fn caller_address<T>(request: &Request<T>) -> Option<SocketAddr> {
    let forwarded = request.metadata().get(super::FORWARDED_FOR);
    forwarded.and_then(|it| it.to_str().ok()?.parse().ok()).or(request.remote_addr())
}

pub async fn register(master: &Master, request: Request<RegisterRequest>) -> Result<NodeName, Status> {
    let (Caller { name: identity, node_role: invited_as, .. }, name) =
        (access::caller(&request)?, calling_node(&request)?);
    let claim = request.get_ref();
    let allowed = &master.config.registration.allowed_agents;
    if claim.name != name.as_str() {
        return Err(Status::permission_denied(format!("{identity} may not register as {:?}", claim.name)));
    }
    if !allowed.is_empty() && !allowed.contains(&identity) {
        return Err(Status::permission_denied(format!("{identity} is not in [registration] allowed_agents")));
    }
    labels::check(&claim.labels)?;
    let label = |text: &str| printable(text).chars().take(32).collect::<String>();
    let claimed = [&claim.address].into_iter().chain(claim.addresses.iter().take(MOST_FALLBACKS));
    let record = NodeRecord {
        is_draining: false,
        labels: NodeLabels { own: claim.labels.clone(), ..NodeLabels::default() },
        name: name.clone(),
        role: claim.role.parse()?,
        addresses: in_order(
            &claimed.map(|it| reachable_at(it, caller_address(&request))).collect::<Result<Vec<_>, _>>()?,
        ),
        arch: if claim.arch.is_empty() { "amd64".into() } else { label(&claim.arch) },
        version: label(&claim.version),
        last_heartbeat: Some(Timestamp::now()),
    };
    let record = master.config.node(&name).map_or(record.clone(), |entry| configured(entry, Some(&record)));
    let most = master.config.registration.max_nodes;
    let declared =
        Some(Duration::from_secs(claim.heartbeat_seconds.min(3600).into())).filter(|it| !it.is_zero());
    let (bearing, node_key) = (access::bearing(&request)?, claim.node_key.clone());
    let admit = move |fleet: &Fleet| {
        let known = fleet.nodes.get(&record.name).map(|node| node.record.role);
        if let Some(role) = invited_as.or(known).filter(|role| *role != record.role) {
            let why = format!(
                "{} joined as {role} and may not change its own role; set [master] role = \"{role}\"",
                record.name
            );
            return Err(Refusal::denied(why));
        }
        if known.is_none() && fleet.nodes.len() >= most {
            return Err(Refusal::new(
                RefusalKind::LimitReached,
                format!("the fleet has {most} nodes; raise [registration] max_nodes"),
            ));
        }
        info!(node = %record.name, role = %record.role, "registered");
        let joined =
            events::of_node(&record.name, Severity::Info, &format!("joined, with the role {}", record.role));
        let mut writes = Vec::from_iter(known.is_none().then(|| Write::Event(Timestamp::now(), joined)));
        writes.extend(membership::relearn_key(fleet, &bearing, &node_key));
        let mut record = record;
        if let Some(stored) = fleet.nodes.get(&record.name).map(|node| &node.record) {
            (record.is_draining, record.labels.given) = (stored.is_draining, stored.labels.given.clone());
        }
        writes.push(Write::Node(record));
        Ok(((), writes))
    };

    master.commit(admit).await?;
    master.observe(|fleet| {
        fleet
            .nodes
            .get_mut(&name)
            .map(|node| node.heartbeat_interval = declared.unwrap_or(UNDECLARED_INTERVAL))
    });
    Ok(name)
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
        let mut names = vec![name.clone()];
        for more in request.more_hostnames.iter().filter(|_| hostname.is_some()) {
            let more: Hostname = more.parse()?;
            if !self.master.read(|fleet| fleet.may_certify(&node, Some(&more))) {
                return Err(Status::permission_denied(format!("{node} is not meant to serve {more}")));
            }
            names.push(more.to_string());
        }
        let key = membership::requested_key(request.signing_request)?;
        info!(%node, name, "issuing a certificate");
        let identity = format!("{AGENT_PREFIX}{node}");
        let issued = self.master.read(|fleet| membership::issue_time(fleet, &identity));
        let chain = self.master.authority.certify(
            &key,
            names,
            purpose,
            self.master.config.certificates.lifetime.0,
            Some((&identity, issued)),
        );
        Ok(Response::new(IssuedCertificate { chain_pem: chain.map_err(internal)? }))
    }

    async fn share_challenge(
        &self,
        request: Request<mcp_proto::internal::AcmeChallenge>,
    ) -> Reply<mcp_proto::internal::ShareChallengeResponse> {
        let node = calling_node(&request)?;
        super::routes::share_challenge(&self.master, &node, request.into_inner()).await?;
        Ok(Response::new(Default::default()))
    }

    async fn renew(&self, request: Request<RenewRequest>) -> Reply<Credentials> {
        Ok(Response::new(membership::renew(
            &self.master,
            &calling_node(&request)?,
            request.into_inner().signing_request,
        )?))
    }

    async fn report_audit(&self, request: Request<AuditBatch>) -> Reply<ReportAuditResponse> {
        let node = calling_node(&request)?;
        let short = |text: &str, most| printable(text).chars().take(most).collect();
        let write = |record: &AuditRecord| {
            let (user, service, text) =
                (short(&record.user, 64), short(&record.service, 64), short(&record.text, 1000));
            let time = record.time.parse().unwrap_or_else(|_| Timestamp::now());
            Write::DirectAction(
                time,
                AuditRecord {
                    id: record.id,
                    user,
                    service,
                    text,
                    node: node.to_string(),
                    ..Default::default()
                },
            )
        };
        self.master.commit(|_| Ok(((), request.get_ref().records.iter().map(write).collect()))).await?;
        Ok(Response::new(ReportAuditResponse {}))
    }

    async fn get_token_key(&self, _: Request<GetTokenKeyRequest>) -> Reply<TokenKey> {
        Ok(Response::new(TokenKey {
            ed25519_public_key: self.master.authority.tokens.public_key().to_vec(),
            now_unix_seconds: Timestamp::now().as_second(),
        }))
    }
}
