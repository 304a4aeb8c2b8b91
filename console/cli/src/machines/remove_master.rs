//! `mcp master remove`.

use anyhow::{Context, Result, bail, ensure};
use mcp_client::{Client, actions::members::is_unknown, workspace::ssh_entries};
use mcp_proto::{
    names::NodeName,
    node::NodeStatus,
    text::suggest,
    v1::{MasterInfo, StoreKind},
};

use super::{add_master::warn_if_even, persist, reach::Machine};
use crate::{arguments::Format, masters, members::Consent, output};

/// So that the operator's configuration does not rest on a master that has gone.
fn point_at(client: &Client, master: &MasterInfo) -> Result<()> {
    let config = client.config();
    ssh_entries::set_master_address(&config.file, &master.address.parse()?)?;
    let way = config.ssh.get(master.node.as_str()).filter(|_| config.master.ssh.is_some());
    way.map_or(Ok(()), |way| ssh_entries::set_for_master(&config.file, way))
}

async fn retire(client: &Client, leaving: &MasterInfo) -> Result<()> {
    let Machine { shell, facts } = Machine::of_master(client.config(), leaving).await?;
    shell.say("removing its master and its keys");
    let database = facts.master.as_ref().context("it has no master")?.database.path();
    shell.run(&["retire_master", &database]).await.map(drop)
}

pub async fn run(client: &Client, name: &NodeName, consent: &Consent, format: Format) -> Result<()> {
    let list = super::fleet_of_admin(client).await?.masters;
    let is_own_etcd = list.store() == StoreKind::OwnEtcd;
    let (leaving, staying): (Vec<_>, Vec<_>) = list.masters.iter().partition(|it| it.name == name.as_str());
    ensure!(!staying.is_empty(), "{name} is the only master; add others first, with `mcp master add`");
    // A run that was cut short may have left the last master on etcd.
    let last = staying.first().filter(|_| staying.len() == 1 && is_own_etcd);
    if leaving.is_empty() && last.is_none() {
        let names = list.masters.iter().map(|it| it.name.as_str());
        bail!("{name} is not a master; {}", suggest(name.as_str(), names, "see `mcp master list`"));
    }
    let survivor = match last {
        Some(last) => Some(Machine::of_master(client.config(), last).await.context("nothing was changed")?),
        None => None,
    };
    warn_if_even(staying.len());
    let back = last.map(|last| format!(", and put {} back on SQLite", last.name)).unwrap_or_default();
    consent.obtain(&format!("take {name} out of the masters{back}"))?;

    let work = async {
        if let Some(leaving) = leaving.first() {
            let remove = async || {
                client.remove_master(name).await.or_else(|it| is_unknown(&it).then_some(()).ok_or(it))
            };
            super::unless_refused(remove).await?;
            let healthy = staying.iter().find(|it| it.status == NodeStatus::Healthy.as_str());
            let is_usual =
                client.config().master.address.as_ref().is_some_and(|it| it.to_string() == leaving.address);
            healthy.filter(|_| is_usual).map(|master| point_at(client, master)).transpose()?;
            if is_own_etcd && let Err(error) = retire(client, leaving).await {
                output::note(format_args!(
                    "warning: {name} still has the fleet's keys ({error:#}); there, disable mcp-master and mcp-etcd, and \
                     delete /etc/mcp/mcp-master.toml and all of /var/lib/mcp-master but snapshots/"
                ));
            }
        }
        if let Some(Machine { shell, .. }) = &survivor {
            shell.say("moving the fleet's state back to SQLite");
            shell.run(&["leave_etcd"]).await?;
        }
        persist(async || Ok(client.masters().await?.masters)).await
    };
    let now = work.await?;
    let names = Vec::from_iter(now.iter().map(|it| it.name.as_str())).join(", ");
    format.print(masters::objects(&now), format_args!("{name} is no longer a master. That leaves {names}."))
}
