//! Putting a master on the fleet's own etcd, running its member, and taking it off any etcd.

use std::{
    fs,
    net::{SocketAddr, ToSocketAddrs},
    os::unix::process::CommandExt,
    path::Path,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use mcp_chassis::token::{Audience, Caller, Role};
use mcp_proto::{
    config::Config,
    dial::{self, Bearer, Peer},
    ips::is_public,
    names::NodeName,
};

use super::backup::abandon_operations;
use crate::{
    config::MasterConfig,
    model::{masters::MasterRecord, records::Write},
    seat::Seat,
    store::{
        Retention,
        etcd::{
            Etcd, Replica,
            member::{Entry, Member, peer_url},
        },
        sqlite::{Sqlite, Standing, standing_in},
    },
};

#[derive(clap::Args)]
pub struct Enlist {
    name: NodeName,
    /// As NAME=URL,… [default: this master alone]
    #[arg(long)]
    members: Option<String>,
    /// The same for all who found a cluster together
    #[arg(long)]
    token: Option<String>,
    /// Join a cluster that runs, as the member with this id
    #[arg(long, value_name = "ID", requires = "members", conflicts_with = "token")]
    joins: Option<u64>,
    /// That member has run before
    #[arg(long, requires = "joins")]
    has_started: bool,
}

fn private_address(config: &MasterConfig) -> Result<SocketAddr> {
    let first = config.addresses().into_iter().next().context("the master has no [master] addresses")?;
    let found =
        (first.host(), first.port).to_socket_addrs().with_context(|| format!("cannot look up {first}"))?;
    found.into_iter().find(|it| !is_public(&it.ip())).with_context(|| {
        format!("etcd runs only on a private network, and the master's first address is {first}")
    })
}

impl Enlist {
    /// Run again, it changes nothing.
    pub fn run(self, config_file: &Path) -> Result<()> {
        let mut config = MasterConfig::load(config_file)?;
        ensure!(config.store.etcd.is_empty(), "this master uses the cluster in [store] etcd");
        let (address, known) = (private_address(&config)?, Member::load(&config)?);
        let entry = match self.joins {
            Some(id) => Entry::Joins { id },
            None if known.is_some() => return Ok(()),
            None => {
                Entry::Founds { token: self.token.unwrap_or(Timestamp::now().as_millisecond().to_string()) }
            }
        };
        if self.has_started {
            let name = &self.name;
            ensure!(
                Member::has_data(&config),
                "etcd's data is gone from here; run `mcp master remove {name}` first"
            );
            return Ok(());
        }
        let database = &config.database.path;
        let is_own = |it: Standing| !it.is_replica && it.version.has_reached(1);
        ensure!(
            self.joins.is_none() || !database.exists() || standing_in(database).is_ok_and(|it| !is_own(it)),
            "{} has a state of its own, which could replace the fleet's; move it away",
            database.display()
        );
        if known.is_some_and(|known| known.entry != entry) {
            // It is that of a member that has been removed.
            fs::remove_dir_all(Member::folder(&config))?;
        }
        let members = self.members.unwrap_or(format!("{}={}", self.name, peer_url(address)));
        let member = Member { name: self.name, address, members, entry };
        let own = [&config.server.tls_cert, &config.server.tls_key, &config.database.path].map(Clone::clone);
        let snapshots = config.snapshots.dir.clone();
        let outside =
            config.paths().into_iter().filter(|it| !own.contains(it) && snapshots.as_ref() != Some(it));
        if let Some(missing) = outside.into_iter().find(|path| !path.exists()) {
            bail!("the masters' configuration names {}; copy that to this machine first", missing.display());
        }
        member.save(&config)
    }
}

/// Becomes etcd.
pub fn run_member(config_file: &Path) -> Result<()> {
    let config = MasterConfig::load(config_file)?;
    let member = Member::load(&config)?.context("this master has no member of etcd; see `mcp master add`")?;
    Err(member.command(&config)?.exec()).context("cannot run etcd; install it, such as Debian's etcd-server")
}

/// Returns whether it has every commit.
async fn catch_up(etcd: &Etcd, database: &Arc<Sqlite>, seat: &Seat) -> Result<bool> {
    let control = etcd.control().await.ok().filter(|control| control.origin.is_some());
    let Some(control) = control else { return Ok(false) };
    let others =
        Vec::from_iter(control.masters.keys().map(NodeName::as_str).filter(|it| *it != seat.presence.name));
    ensure!(
        others.is_empty(),
        "the fleet has a quorum, and other masters run ({}); use `mcp master remove`, or stop them first",
        others.join(", ")
    );
    if database.standing().await?.is_replica {
        Replica::new(database.clone(), seat.config.keys_folder()).await?.catch_up(etcd, &control).await?;
    }
    Ok(true)
}

/// This master's own way to etcd may be all that is broken.
async fn check_no_leader(database: &Sqlite, seat: &Seat) -> Result<()> {
    let caller = Caller::new("master", Role::Master);
    let token = seat.authority.tokens.issue(&caller, &Audience::Fleet, Duration::from_secs(3600))?;
    for write in database.load().await?.state {
        let Write::Master(MasterRecord { name, address, .. }) = write else { continue };
        let peer = Peer::master(vec![address], seat.roots.clone()).among_several();
        if let Ok((connection, _)) = peer.dial(Bearer::of(token.clone())).await {
            ensure!(
                dial::probe(connection).await.is_err(),
                "the fleet has a quorum, since the master {name} has a leader; to mend this one, use `mcp master remove` and `mcp master add`"
            );
        }
    }
    Ok(())
}

pub async fn go_alone(config_file: &Path) -> Result<()> {
    let config = MasterConfig::load(config_file)?;
    ensure!(config.database.path.exists(), "there is no {}", config.database.path.display());
    let database = Arc::new(Sqlite::open(&config.database.path, Retention::of(&config))?);
    let (etcd, seat) = (Etcd::of(&config)?, Seat::new(config, config_file)?);
    let is_current = match &etcd {
        Some(etcd) => catch_up(etcd, &database, &seat).await?,
        None => !database.standing().await?.is_replica,
    };
    let standing = database.standing().await?;
    if !is_current {
        check_no_leader(&database, &seat).await?;
    }
    ensure!(
        standing.is_replica || standing.version.has_reached(1),
        "this master has never had the fleet's state"
    );

    database.begin_lineage().await?;
    if !is_current {
        abandon_operations(&database).await?;
    }
    database.commit_offline(Vec::from_iter(seat.record().map(Write::Master))).await?;
    let folder = Member::folder(&seat.config);
    if folder.exists() {
        let aside =
            folder.with_added_extension(format!("before-alone-{}", Timestamp::now().as_millisecond()));
        fs::rename(&folder, &aside).with_context(|| format!("cannot set {} aside", folder.display()))?;
        if is_current {
            // The member may still be writing there.
            let _ = fs::remove_dir_all(aside);
        }
    }
    let doubt = if is_current { "" } else { " Whatever etcd took after that is lost." };
    let next = if seat.config.store.etcd.is_empty() {
        "Stop and disable mcp-etcd, and start the master."
    } else {
        "Take [store] out of its configuration, or leave it to fill that etcd anew. Then start the master."
    };
    eprintln!(
        "This master now has the fleet's state as its own, at version {}.{doubt}\n{next}",
        standing.version
    );
    Ok(())
}
