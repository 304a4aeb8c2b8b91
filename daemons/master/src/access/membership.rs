//! Who belongs to the fleet: invites, joining, renewing and revoking.
//!
//! An invite is a signed token, so `mcp-master init` can make one without the database. That it is used
//! only once is remembered in the database, and in a copy beside the keys.

use std::time::Duration;

use jiff::Timestamp;
use mcp_chassis::{
    scope::Scope,
    token::{AGENT_PREFIX, Audience, Bearing, Caller, Invitation, Role},
};
use mcp_proto::{
    Refusal,
    dial::{Peer, in_order},
    names::{NodeName, or_empty},
    spec::digest,
    text::suggest,
    v1::{Credentials, InviteRequest, InviteResponse, JoinRequest, User},
};
use rcgen::{CertificateSigningRequestParams, ExtendedKeyUsagePurpose, PublicKey};

use super::identity;
use crate::{
    model::records::ServiceRecord,
    model::{
        events,
        fleet::Fleet,
        records::{Identity, Write},
        view,
    },
    plan::{peers, spread},
    state::Master,
};

pub const INVITE_LIFE: Duration = Duration::from_secs(3600);
const LONGEST_INVITE: Duration = Duration::from_secs(30 * 86_400);
/// They are in every token of the user's, which must fit in a header.
const MOST_SERVICES: usize = 100;
const USER_TOKEN_LIFE: Duration = Duration::from_secs(365 * 86_400);

/// Checks the name and the role of someone who is to be a user.
pub fn user(name: &str, role: Role) -> Result<Caller, Refusal> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-@".contains(&byte));
    if !is_plain || !(1..=64).contains(&name.len()) || name.starts_with(AGENT_PREFIX) || name == "master" {
        let rule = "use up to 64 letters, digits and . _ - @, other than master and agent-*";
        return Err(Refusal::invalid(format!("{name:?} is not a valid user name; {rule}")));
    }
    if role > Role::Admin {
        return Err(Refusal::invalid("a user's role is viewer, operator or admin"));
    }
    Ok(Caller::new(name, role))
}

/// A token issued at this time is newer than any revocation of the name, even one in this very second.
pub fn issue_time(fleet: &Fleet, name: &str) -> Timestamp {
    let revoked = fleet.identities.get(name).and_then(|identity| identity.revoked_until);
    revoked.and_then(|until| Timestamp::from_second(until + 1).ok()).unwrap_or_default().max(Timestamp::now())
}

pub fn users(fleet: &Fleet) -> Vec<User> {
    let user = |identity: &Identity| User {
        name: identity.name.clone(),
        role: or_empty(identity.role),
        services: identity.scope.names(),
        joined_at: or_empty(identity.joined_at.map(view::time)),
        revoked_at: or_empty(
            identity
                .revoked_until
                .filter(|_| !identity.is_member())
                .and_then(|it| Timestamp::from_second(it).ok()),
        ),
    };
    fleet.identities.values().filter(|identity| !identity.name.starts_with(AGENT_PREFIX)).map(user).collect()
}

fn revoked(fleet: &Fleet, name: &str) -> Identity {
    let known = fleet.identities.get(name).cloned().unwrap_or_else(|| Identity::named(name));
    let until = issue_time(fleet, name).max(known.joined_at.unwrap_or_default());
    Identity { revoked_until: Some(until.as_second()), node_key: None, ..known }
}

pub async fn invite(master: &Master, by: &str, request: InviteRequest) -> Result<InviteResponse, Refusal> {
    let InviteRequest { name, role, node, valid_seconds, services } = request;
    let scope = Scope(services.iter().map(|name| name.parse()).collect::<Result<_, _>>()?);
    let invited =
        if node { Caller::agent(&name.parse()?, role.parse()?) } else { user(&name, role.parse()?)? };
    if !scope.is_whole() && (invited.role > Role::Operator || scope.0.len() > MOST_SERVICES) {
        return Err(Refusal::invalid(format!(
            "only a viewer or an operator can be limited to services, and to {MOST_SERVICES} at most"
        )));
    }
    if let Some(node) = invited.node().filter(|_| master.config.network.is_some())
        && master.read(|fleet| fleet.peers.member(&node).is_none())
    {
        return Err(Refusal::unmet(format!(
            "{node} is not on this fleet's private network, so it could not use an invite; run `mcp node add USER@HOST`"
        )));
    }
    let limit = if scope.is_whole() { String::new() } else { format!(" of {}", scope.names().join(", ")) };
    let invited = Caller { vouched_by: Some(by.to_owned()), scope, ..invited };
    let life =
        Some(Duration::from_secs(valid_seconds.into())).filter(|life| !life.is_zero()).unwrap_or(INVITE_LIFE);
    if life > LONGEST_INVITE {
        return Err(Refusal::invalid("an invite is good for 30 days at most"));
    }
    let now = master.read(|fleet| issue_time(fleet, &invited.name).max(issue_time(fleet, by)));
    let mut invite = identity::invite(&master.config, &master.authority, &invited, now, life)
        .map_err(|error| Refusal::unmet(format!("{error:#}")))?;
    let masters = master.read(|fleet| fleet.masters.known()).0;
    invite.addresses = in_order(invite.addresses.iter().chain(masters.iter().map(|(_, address)| address)));
    let role = invited.node_role.map_or(invited.role.as_str(), |role| role.as_str());
    let event = events::recorded(
        by,
        format!("invited the {} {name} as {role}{limit}", if node { "node" } else { "user" }),
        Timestamp::now(),
    );
    // Known from now on, so that it is listed, and can be revoked before it is used.
    let pending = Write::Identity(Identity {
        role: Some(invited.role),
        scope: invited.scope.clone(),
        ..Identity::named(&invited.name)
    });
    let record = |fleet: &Fleet| {
        Vec::from_iter(
            (!fleet.identities.contains_key(&invited.name)).then_some(pending).into_iter().chain([event]),
        )
    };
    master.commit(|fleet| Ok(((), record(fleet)))).await?;
    Ok(InviteResponse { invite: invite.to_string(), expires_at: view::time(now + life) })
}

pub fn requested_key(signing_request: Vec<u8>) -> Result<PublicKey, Refusal> {
    let parsed = CertificateSigningRequestParams::from_der(&signing_request.into());
    Ok(parsed.map_err(|error| Refusal::invalid(format!("the signing request: {error}")))?.public_key)
}

fn credentials(
    master: &Master,
    caller: &Caller,
    signing_request: Vec<u8>,
    now: Timestamp,
) -> Result<Credentials, Refusal> {
    let (authority, node) = (&master.authority, caller.node());
    let life = if node.is_some() { master.config.certificates.lifetime.0 } else { USER_TOKEN_LIFE };
    // It names the node and no address, so that no node can get a certificate that passes for another's.
    let certify = |node| {
        authority
            .certify(
                &requested_key(signing_request)?,
                vec![Peer::name_of_node(node)],
                ExtendedKeyUsagePurpose::ServerAuth,
                life,
                Some((&caller.name, now)),
            )
            .map_err(Refusal::internal)
    };
    Ok(Credentials {
        name: node.as_ref().map_or(caller.name.clone(), ToString::to_string),
        role: caller.node_role.map_or(caller.role.to_string(), |role| role.to_string()),
        token: authority.tokens.issue_at(now, caller, &Audience::Fleet, life).map_err(Refusal::internal)?,
        ca_pem: identity::roots_pem(&master.config, authority).map_err(Refusal::internal)?,
        chain_pem: node.as_ref().map(certify).transpose()?.unwrap_or_default(),
    })
}

/// Whoever had the name before loses it.
pub async fn join(master: &Master, bearing: Bearing, request: JoinRequest) -> Result<Credentials, Refusal> {
    let Invitation { id, as_caller: mut caller } = bearing
        .invite
        .ok_or_else(|| Refusal::new(mcp_proto::RefusalKind::Unauthenticated, "there is no invite"))?;
    if caller.node().is_some() && request.node_key.len() != 32 {
        return Err(Refusal::invalid("this invite is for a node; use it with `mcp-agent join`"));
    }
    let author = std::mem::replace(
        &mut caller.vouched_by,
        Some(digest(&request.node_key)).filter(|_| !request.node_key.is_empty()),
    );
    let decide = |fleet: &Fleet| {
        if author.and_then(|author| fleet.identities.get(&author)?.revoked_until) >= Some(bearing.issued) {
            return Err(Refusal::denied("whoever made this invite has been revoked; ask for a new one"));
        }
        let known =
            fleet.identities.get(&caller.name).cloned().unwrap_or_else(|| Identity::named(&caller.name));
        if known.used_invites.contains(&id) {
            return Err(Refusal::denied("this invite has been used; ask for a new one"));
        }
        // A user may be on several machines. A node is one machine, and new rights end the old.
        let is_replaced = known.is_member()
            && (caller.node().is_some() || known.role != Some(caller.role) || known.scope != caller.scope);
        let mut identity = if is_replaced { revoked(fleet, &caller.name) } else { known };
        let after_revocation =
            identity.revoked_until.and_then(|until| Timestamp::from_second(until + 1).ok());
        let now = after_revocation.unwrap_or_default().max(Timestamp::now());
        (identity.role, identity.node_role, identity.joined_at) =
            (Some(caller.role), caller.node_role, Some(now));
        identity.node_key = caller.node().map(|_| request.node_key);
        identity.used_invites.push(id);
        identity.scope = caller.scope.clone();
        let granted = credentials(master, &caller, request.signing_request, now)?;
        Ok((
            granted,
            vec![
                Write::Identity(identity),
                events::recorded(&caller.name, "used an invite".into(), Timestamp::now()),
            ],
        ))
    };
    master.commit(decide).await
}

/// For a node that has proved its key, however long its token and certificate have been expired.
pub fn renew(master: &Master, node: &NodeName, signing_request: Vec<u8>) -> Result<Credentials, Refusal> {
    let name = format!("{AGENT_PREFIX}{node}");
    let (identity, now) = master
        .read(|fleet| (fleet.identities.get(&name).cloned().unwrap_or_default(), issue_time(fleet, &name)));
    let vouched_by = identity.node_key.as_deref().map(digest);
    credentials(
        master,
        &Caller { vouched_by, ..Caller::agent(node, identity.node_role.unwrap_or_default()) },
        signing_request,
        now,
    )
}

/// It is issued under the fleet's lock, so that a revocation either refuses it or covers it.
pub fn renew_token(
    master: &Master,
    Bearing { caller, issued, life, .. }: &Bearing,
) -> Result<String, Refusal> {
    let life = life.ok_or_else(|| Refusal::unmet("only its own issuer can renew this token"))?;
    master.read(|fleet| {
        if fleet.identities.get(&caller.name).and_then(|it| it.revoked_until) >= Some(*issued) {
            return Err(Refusal::denied(mcp_chassis::trust::REVOKED));
        }
        let now = issue_time(fleet, &caller.name);
        master.authority.tokens.issue_at(now, caller, &Audience::Fleet, life).map_err(Refusal::internal)
    })
}

/// A master that has lost a node's key, or has an older one, takes the key that its own token vouches for.
pub fn relearn_key(fleet: &Fleet, Bearing { caller, issued, .. }: &Bearing, claimed: &[u8]) -> Option<Write> {
    let known = fleet.identities.get(&caller.name).cloned().unwrap_or_else(|| Identity::named(&caller.name));
    let is_news = known.node_key.as_deref() != Some(claimed)
        && known.joined_at.map(Timestamp::as_second) < Some(*issued);
    (is_news && caller.vouched_by == Some(digest(claimed))).then(|| {
        let (joined_at, node_key) = (Timestamp::from_second(*issued).ok(), Some(claimed.to_vec()));
        Write::Identity(Identity {
            role: Some(Role::Agent),
            node_role: caller.node_role,
            node_key,
            joined_at,
            ..known
        })
    })
}

pub async fn revoke_user(master: &Master, by: &str, name: &str) -> Result<(), Refusal> {
    let decide = |fleet: &Fleet| {
        if name == by || name.is_empty() || name.starts_with(AGENT_PREFIX) {
            return Err(Refusal::unmet("name another user; a node is removed with `mcp node remove`"));
        }
        // An outside issuer's users are known only by their tokens.
        if !fleet.identities.contains_key(name) && master.config.mcias.is_none() {
            let hint = suggest(name, fleet.identities.keys().map(String::as_str), "see `mcp user list`");
            return Err(Refusal::not_found(format!("there is no user {name:?}; {hint}")));
        }
        Ok((
            (),
            vec![
                Write::Identity(revoked(fleet, name)),
                events::recorded(by, format!("revoked the user {name}"), Timestamp::now()),
            ],
        ))
    };
    master.commit(decide).await
}

pub async fn remove_node(master: &Master, by: &str, name: &NodeName, force: bool) -> Result<(), Refusal> {
    let decide = |fleet: &Fleet| {
        let identity = format!("{AGENT_PREFIX}{name}");
        let is_known = fleet.identities.contains_key(&identity) || fleet.peers.member(name).is_some();
        if !fleet.nodes.contains_key(name) && !is_known {
            fleet.node(name)?;
        }
        if master.config.node(name).is_some() {
            return Err(Refusal::unmet(format!(
                "{name} is in the master's [[nodes]]; take it out there and restart the master first"
            )));
        }
        if fleet.running_operations().any(|record| record.involves(name)) {
            return Err(Refusal::busy(format!(
                "an operation on {name} is under way; try again when it ends"
            )));
        }
        let held =
            Vec::from_iter(fleet.services.values().filter(|record| record.placements.contains_key(name)));
        let goes_on_elsewhere =
            |it: &&&ServiceRecord| spread::is_spread(it) && it.deployed().any(|(other, _)| other != name);
        let names = Vec::from_iter(
            held.iter().filter(|it| !goes_on_elsewhere(it)).map(|record| record.name.as_str()),
        );
        if !names.is_empty() && !force {
            return Err(Refusal::unmet(format!(
                "{name} still has {}; undeploy them, or forget them with --force",
                names.join(", ")
            )));
        }
        let mut writes = vec![
            Write::Identity(revoked(fleet, &identity)),
            events::recorded(by, format!("removed the node {name}"), Timestamp::now()),
        ];
        if let Some(range) = master.config.range() {
            writes.extend(peers::remove(fleet, range, name, force, Timestamp::now())?);
        }
        for (index, record) in held.into_iter().enumerate() {
            let mut record = record.clone();
            record.placements.remove(name);
            let mut withdrawn = fleet.publication(&record.name, Default::default(), Timestamp::now());
            withdrawn.generation += index as u64;
            writes.extend(record.deployed().next().is_none().then_some(Write::Publication(withdrawn)));
            writes.push(Write::Service(record));
        }
        writes.push(Write::NodeRemoved(name.clone()));
        Ok(((), writes))
    };
    master.commit(decide).await?;
    master.resync_nodes();
    Ok(())
}
