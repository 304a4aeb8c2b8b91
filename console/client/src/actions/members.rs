//! Letting people and machines in, and putting them out.

use std::{path::Path, time::Duration};

use anyhow::{Context, ensure};
use mcp_proto::{
    files::{self, PRIVATE, PUBLIC},
    invite::{self, Invite},
    labels::Labels,
    names::{NodeName, ServiceName},
    node::NodeRole,
    ssh::{Destination, Login, Tunnel},
    v1::{self, InviteRequest, InviteResponse, JoinRequest},
};

use crate::{
    Client, Error, Result,
    workspace::{config::OperatorConfig, ssh_entries},
};

pub enum Invitee<'a> {
    Node(&'a NodeName, NodeRole),
    /// With no `services`, they have rights on all.
    User {
        name: &'a str,
        role: &'a str,
        services: &'a [ServiceName],
    },
}

/// Takes an invite, or an outside issuer's token, and returns a sentence that says what came of it.
/// The configuration is written if there is none, and is otherwise kept as it is, but for `ssh`.
pub async fn log_in(
    file: &Path,
    secret: &str,
    ssh: Option<&Destination>,
    login: Login,
) -> anyhow::Result<String> {
    let existing = file.exists().then(|| OperatorConfig::load(file)).transpose()?.map(|loaded| loaded.config);
    let way = ssh.cloned().or_else(|| existing.as_ref()?.master.ssh.clone());
    let note_way = || ssh.map_or(Ok(()), |destination| ssh_entries::set_for_master(file, destination));
    if !secret.contains(invite::PREFIX) && secret.split('.').count() == 3 {
        let config =
            existing.with_context(|| format!("a token needs [master] address in {}", file.display()))?;
        // It is tried from a file of its own, so that a bad one does not replace a good one.
        let (kept, mut trial) = (config.token_path(), OperatorConfig { login, ..config });
        trial.master.ssh = way;
        let offered = trial.auth.token_path.insert(kept.with_added_extension("new")).clone();
        files::write_atomically(&offered, secret.trim(), PRIVATE)?;
        let tried = Client::new(trial).fleet().await.inspect_err(|_| drop(std::fs::remove_file(&offered)));
        let fleet = tried.context("the token was not saved")?;
        std::fs::rename(&offered, kept)?;
        note_way()?;
        return Ok(format!("Logged in as {} ({}).", fleet.caller, fleet.role));
    }
    let invite: Invite = secret.trim().trim_start_matches("mcp login").parse()?;
    ensure!(invite.node().is_none(), "this invite is for a node; use it with `mcp-agent join`");
    // Behind SSH, the address does not tell one fleet from another.
    let is_same_fleet = existing.as_ref().is_none_or(|it| {
        let has_address = it.master.address.as_ref().is_some_and(|it| invite.addresses.contains(it));
        has_address && (way.is_none() || it.trusts(&invite.roots))
    });
    ensure!(is_same_fleet, "{} is for another master; give this fleet a name with --fleet", file.display());
    let (token, ca) = (file.with_extension("token"), file.with_extension("ca.pem"));
    let token_path = existing.as_ref().map_or(token.clone(), OperatorConfig::token_path);
    // An invite is used up by the attempt, so it is first made sure that its token can be kept.
    files::write_atomically(&token_path.with_added_extension("new"), "", PRIVATE)?;
    std::fs::remove_file(token_path.with_added_extension("new"))?;

    let granted =
        invite.redeem(JoinRequest::default(), way.map(|destination| Tunnel { destination, login })).await?;
    files::write_atomically(&token_path, &granted.token, PRIVATE)?;
    // A file of the operator's own choosing is theirs to keep up to date.
    if existing.as_ref().is_none_or(|config| config.ca_cert() == Some(&ca)) {
        files::write_atomically(&ca, &granted.ca_pem, PUBLIC)?;
    }
    if existing.is_none() {
        let beside =
            |path: &Path| toml::Value::from(&*path.file_name().unwrap_or_default().to_string_lossy());
        let addresses =
            Vec::from_iter(invite.addresses.iter().map(|address| toml::Value::from(address.to_string())));
        let (first, rest) = addresses.split_first().context("the invite has no address")?;
        let (rest, ca_name, token_name) = (toml::Value::from(rest.to_vec()), beside(&ca), beside(&token));
        let text = format!(
            "[master]\naddress = {first}\naddresses = {rest}\nca_cert = {ca_name}\n\n[auth]\ntoken_path = {token_name}\n\n[services]\ndir = \"services\"\n"
        );
        files::write_atomically(file, text, PUBLIC)?;
        std::fs::create_dir_all(file.with_file_name("services"))?;
    }
    note_way()?;
    Ok(format!("Logged in as {} ({}). Your configuration is {}.", granted.name, granted.role, file.display()))
}

/// Whether the master has never heard of the name.
pub fn is_unknown(error: &Error) -> bool {
    matches!(error, Error::Refused { code: tonic::Code::NotFound, .. })
}

impl Client {
    pub async fn invite(&self, invitee: Invitee<'_>, valid: Duration) -> Result<InviteResponse> {
        let (name, role, node, services) = match invitee {
            Invitee::Node(name, role) => (name.to_string(), role.to_string(), true, &[][..]),
            Invitee::User { name, role, services } => (name.to_owned(), role.to_owned(), false, services),
        };
        let request = InviteRequest {
            name,
            role,
            node,
            services: services.iter().map(ToString::to_string).collect(),
            valid_seconds: valid.as_secs().max(1).try_into().unwrap_or(u32::MAX),
        };
        self.call(async move |mut master| master.create_invite(request).await).await
    }

    pub async fn setup(&self) -> Result<v1::Setup> {
        self.call(async |mut master| master.get_setup(v1::GetSetupRequest {}).await).await
    }

    pub async fn add_peer(&self, request: v1::AddPeerRequest) -> Result<v1::AddPeerResponse> {
        self.call(async move |mut master| master.add_peer(request).await).await
    }

    pub async fn users(&self) -> Result<Vec<v1::User>> {
        Ok(self.call(async |mut master| master.list_users(v1::ListUsersRequest {}).await).await?.users)
    }

    pub async fn revoke_user(&self, name: String) -> Result<()> {
        self.call(async move |mut master| master.revoke_user(v1::RevokeUserRequest { name }).await)
            .await
            .map(drop)
    }

    /// An empty value removes a label. Returns all that the node then has.
    pub async fn label_node(&self, name: &NodeName, labels: Labels) -> Result<Labels> {
        let request = v1::LabelNodeRequest { node: name.to_string(), labels };
        Ok(self.call(async move |mut master| master.label_node(request).await).await?.labels)
    }

    pub async fn remove_node(&self, name: &NodeName, force: bool) -> Result<()> {
        let request = v1::RemoveNodeRequest { name: name.to_string(), force };
        self.call(async move |mut master| master.remove_node(request).await).await?;
        // This makes --direct forget the node, and refuse its certificate.
        let _ = self.fleet().await;
        Ok(())
    }
}
