//! Adding and removing masters.

use std::net::SocketAddr;

use jiff::Timestamp;
use mcp_proto::{
    Refusal, RefusalKind,
    ips::is_public,
    names::NodeName,
    text::suggest,
    v1::{AddMasterRequest, AddMasterResponse},
};

use crate::{
    followers,
    model::{events, masters::MasterRecord, records::Write},
    state::Master,
    store::etcd::{self, member::peer_url},
};

/// Each commit waits for most of them.
const MOST_MASTERS: usize = 7;

/// etcd also refuses for a few seconds after any member has come or gone.
fn of_etcd(error: etcd::Error) -> Refusal {
    Refusal::busy(format!("{error}; the other masters must be healthy, so see `mcp master list`"))
}

pub async fn add(master: &Master, by: &str, request: AddMasterRequest) -> Result<AddMasterResponse, Refusal> {
    let term = master.term.as_ref().filter(|term| term.etcd.is_own);
    let term =
        term.ok_or_else(|| Refusal::unmet("this fleet has no etcd of its own; use `mcp master add`"))?;
    let address = request.address.parse().ok().filter(|it: &SocketAddr| !is_public(&it.ip()));
    let address =
        address.ok_or_else(|| Refusal::invalid("a master needs a private IP address, and its port"))?;
    let record =
        MasterRecord { name: request.name.parse()?, address: address.into(), peer_url: peer_url(address) };

    let _turn = master.changing_masters.lock().await;
    let decide = |fleet: &crate::model::fleet::Fleet| {
        let records = &fleet.masters.records;
        match records.values().find(|it| it.name == record.name || it.address == record.address) {
            Some(known) if *known == record => Ok(((), Vec::new())),
            Some(MasterRecord { name, address, .. }) => Err(Refusal::taken(format!(
                "there is a master {name} at {address}; run `mcp master remove {name}` first"
            ))),
            None if records.len() >= MOST_MASTERS => Err(Refusal::new(
                RefusalKind::LimitReached,
                format!("a fleet has {MOST_MASTERS} masters at most"),
            )),
            None => {
                let event =
                    events::recorded(by, format!("added the master {}", record.name), Timestamp::now());
                Ok(((), vec![Write::Master(record.clone()), event]))
            }
        }
    };
    // The record comes first, so that `master remove` can undo whatever follows.
    master.commit(decide).await?;
    let mut members = term.etcd.client.members().await.map_err(of_etcd)?;
    if members.iter().all(|it| !it.peer_urls.contains(&record.peer_url)) {
        members = term.etcd.client.add_learner(record.peer_url.clone()).await.map_err(of_etcd)?;
    }
    let (mut listed, mut answer) = (Vec::new(), AddMasterResponse::default());
    for member in members {
        let is_new = member.peer_urls.contains(&record.peer_url);
        let name = if is_new { record.name.as_str() } else { &member.name };
        listed.extend(member.peer_urls.iter().map(|url| format!("{name}={url}")));
        if is_new {
            (answer.member_id, answer.has_started) = (member.id, !member.name.is_empty());
        }
    }
    Ok(AddMasterResponse { members: listed.join(","), ..answer })
}

/// Makes sure that a master that stays has every snapshot.
async fn hand_over_snapshots(master: &Master, leaving: &NodeName, is_own: bool) -> Result<(), Refusal> {
    let (names, mut failures) = followers::all_repositories(master).await;
    if let Some(why) = failures.remove(leaving) {
        return Err(Refusal::unmet(format!(
            "cannot ask {leaving} for its snapshots ({why}); mend it, or stop it"
        )));
    }
    for repository in names {
        if !is_own {
            followers::gather(master, &repository)
                .await
                .map_err(|error| Refusal::unmet(format!("{error:#}")))?;
        } else if let Some(why) = followers::lack(master, &repository).await {
            return Err(Refusal::unmet(format!("only {leaving} has every snapshot of {repository}: {why}")));
        }
    }
    Ok(())
}

pub async fn remove(master: &Master, by: &str, name: &NodeName) -> Result<(), Refusal> {
    let masters = master.read(|fleet| fleet.masters.clone());
    let term = master.term.as_ref().filter(|_| masters.others() > 0);
    let term = term.ok_or_else(|| Refusal::unmet("the fleet has only one master, which can't be removed"))?;
    let record = masters.records.get(name).ok_or_else(|| {
        let hint =
            suggest(name.as_str(), masters.records.keys().map(NodeName::as_str), "see `mcp master list`");
        Refusal::not_found(format!("{name} is not a master; {hint}"))
    })?;
    if !term.etcd.is_own && !masters.is_absent(name) {
        return Err(Refusal::unmet(format!(
            "{name} is running, and would come back by itself; stop it first"
        )));
    }
    let is_own = name.as_str() == masters.own.name;
    let voters = Vec::from_iter(masters.voters.iter().filter(|voter| *voter != name));
    let able = voters.iter().filter(|voter| !masters.is_absent(voter)).count();
    if masters.voters.contains(name) && able <= voters.len() / 2 {
        return Err(Refusal::unmet(format!(
            "without {name}, too few masters would be healthy for a quorum; remove the unhealthy ones first"
        )));
    }
    hand_over_snapshots(master, name, is_own).await?;
    if is_own {
        master.resign();
        return Err(Refusal::new(
            RefusalKind::Unavailable,
            format!("{name} is handing the lead over; ask again"),
        ));
    }
    let _turn = master.changing_masters.lock().await;
    if term.etcd.is_own {
        let members = term.etcd.client.members().await.map_err(of_etcd)?;
        if let Some(member) = members.iter().find(|it| it.peer_urls.contains(&record.peer_url)) {
            term.etcd.client.remove_member(member.id).await.map_err(of_etcd)?;
        }
    }
    term.drop_presence(name.as_str()).await.map_err(|error| Refusal::busy(format!("{error:#}")))?;
    let event = events::recorded(by, format!("removed the master {name}"), Timestamp::now());
    master.commit(|_| Ok(((), vec![Write::MasterRemoved(name.clone()), event]))).await
}
