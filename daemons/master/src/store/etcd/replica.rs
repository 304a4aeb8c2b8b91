//! Keeping a master's database the same as etcd's rows, and filling etcd from a database in the first place.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use anyhow::{Context, Result, ensure};
use mcp_proto::store::{Origin, Row};
use prost::Message;
use tracing::{info, warn};

use super::{
    Etcd,
    layout::{Control, FOLDED, LEADER, ORIGIN, SEEDING, VERSION, batches},
    wire::{Compare, Op, Span},
};
use crate::store::{
    Version, keys,
    sqlite::{FORMAT, Sqlite, Standing},
    vault::Vault,
};

/// Why a master must not go on with this etcd. Only an admin can choose.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Discord {
    #[error(
        "etcd has none of the state that this master's database is a copy of; if other masters run, remove and add \
         this one, and otherwise run `mcp-master alone` on one of them"
    )]
    Emptied,
    #[error(
        "etcd holds a state of this fleet, and the database here has one of its own; move the database away to use \
         etcd's, or run `mcp-master alone` to replace etcd's with it"
    )]
    TwoStates,
    #[error(
        "etcd holds another fleet's state, or secrets.key is not this fleet's; give each fleet its own [store] prefix"
    )]
    OtherFleet,
    #[error(
        "the state in etcd has format {0}, and this release's is {FORMAT}; run the other masters' release"
    )]
    Format(u32),
}

#[derive(Debug, PartialEq)]
enum Course {
    /// The database replaces whatever etcd has.
    Seed,
    Follow,
}

fn course(local: Standing, origin: Option<&Origin>) -> Result<Course, Discord> {
    let Some(origin) = origin else {
        return if local.is_replica { Err(Discord::Emptied) } else { Ok(Course::Seed) };
    };
    let is_source = (origin.source_lineage, origin.source_version) == (local.lineage, local.version.0);
    match () {
        () if !local.is_replica && local.lineage > origin.lineage => Ok(Course::Seed),
        () if origin.format != FORMAT => Err(Discord::Format(origin.format)),
        () if local.is_replica || local.version.0 == 0 || is_source => Ok(Course::Follow),
        () => Err(Discord::TwoStates),
    }
}

pub struct Replica {
    pub database: Arc<Sqlite>,
    vault: Vault,
    keys_folder: std::path::PathBuf,
    /// A file may have been replaced while no master ran, so a process first loads all of it.
    is_loaded: AtomicBool,
}

impl Replica {
    pub async fn new(database: Arc<Sqlite>, keys_folder: std::path::PathBuf) -> Result<Self> {
        database.track_changes().await?;
        Ok(Self { database, vault: Vault::open(&keys_folder)?, keys_folder, is_loaded: false.into() })
    }

    /// Reads etcd's control keys, once it holds this fleet's state.
    pub async fn look(&self, etcd: &Etcd) -> Result<Control> {
        loop {
            let (control, local) = (etcd.control().await?, self.database.standing().await?);
            if control.origin.as_ref().is_some_and(|it| keys::unseal(&self.vault, &it.keys).is_none()) {
                return Err(Discord::OtherFleet.into());
            }
            match course(local, control.origin.as_ref())? {
                Course::Follow => return Ok(control),
                Course::Seed => self.seed(etcd, &control, local).await?,
            }
        }
    }

    /// The rows go where no reader looks, and one last write makes them the state and deposes any leader.
    async fn seed(&self, etcd: &Etcd, seen: &Control, local: Standing) -> Result<()> {
        let (lineage, version) = (local.next_lineage(), local.version.0);
        let unchanged = Compare::changed_at(etcd.control_key(ORIGIN), seen.origin_revision);
        let abandoned = Span {
            key: etcd.state_folder(seen.origin.as_ref().map_or(0, |it| it.lineage + 1)),
            ..etcd.states()
        };
        let claim = [Op::put(etcd.control_key(SEEDING), lineage.to_string()), Op::delete(abandoned)];
        let taken = "another master is filling etcd";
        ensure!(etcd.client.txn(std::slice::from_ref(&unchanged), &claim).await?, taken);

        let origin = Origin {
            format: FORMAT,
            lineage,
            source_lineage: local.lineage,
            source_version: version,
            keys: keys::seal(&self.vault, &self.keys_folder)?,
        };
        let switch = vec![
            Op::put(etcd.control_key(ORIGIN), origin.encode_to_vec()),
            Op::put(etcd.control_key(VERSION), version.to_string()),
            Op::put(etcd.control_key(FOLDED), version.to_string()),
            Op::delete(Span::only(etcd.control_key(LEADER))),
            Op::delete(Span { range_end: etcd.state_folder(lineage), ..etcd.states() }),
        ];
        let rows = self.database.all_rows().await?;
        let conditions = [unchanged, Compare::holds(etcd.control_key(SEEDING), lineage)];
        for ops in batches(rows.iter().flat_map(|row| etcd.row_ops(lineage, row))).into_iter().chain([switch])
        {
            ensure!(etcd.client.txn(&conditions, &ops).await?, taken);
        }
        info!(rows = rows.len(), "moved the state into etcd");
        Ok(())
    }

    /// Returns whether an identity may have changed.
    pub async fn catch_up(&self, etcd: &Etcd, control: &Control) -> Result<bool> {
        let (local, lineage) =
            (self.database.standing().await?, control.origin.as_ref().context(Discord::Emptied)?.lineage);
        let is_ancestor = local.lineage == lineage && local.version.0 <= control.version;
        if is_ancestor && local.version.0 >= control.folded && self.is_loaded.load(Relaxed) {
            if local.version.0 == control.version {
                return Ok(false);
            }
            let rows =
                etcd.changed_rows(lineage, [local.version.0, control.version], control.revision).await?;
            let has_identities = rows.values().any(|row| row.table == "identities");
            self.database.change_rows(local, rows.into_values().collect()).await?;
            return Ok(has_identities);
        }

        let mut rows =
            etcd.changed_rows(lineage, [control.folded, control.version], control.revision).await?;
        let folded = Span::below(&format!("{}rows/", etcd.state_folder(lineage)));
        // A row that the log has too may be half written.
        for (key, value) in etcd.values(folded, control.revision).await? {
            if let std::collections::btree_map::Entry::Vacant(place) = rows.entry(key) {
                let damaged = || format!("etcd's key {} is damaged", place.key());
                let row = Row::decode(&*value).with_context(damaged)?;
                place.insert(row);
            }
        }
        if !is_ancestor && local.version != Version(0) {
            let copy = self.database.keep_copy("before-etcd").await?;
            warn!(copy = %copy.display(), "etcd's state takes the place of this master's database");
        }
        self.database.replace_rows(lineage, rows.into_values().collect()).await?;
        self.is_loaded.store(true, Relaxed);
        Ok(true)
    }
}

#[cfg(test)]
#[test]
fn no_state_replaces_another_on_a_guess() {
    let origin =
        Origin { format: FORMAT, lineage: 50, source_lineage: 10, source_version: 7, ..Origin::default() };
    let of = |is_replica, lineage, version, origin| {
        course(Standing { is_replica, lineage, version: Version(version) }, origin)
    };
    assert_eq!(of(false, 0, 7, None), Ok(Course::Seed));
    assert_eq!(of(true, 50, 9, None), Err(Discord::Emptied));
    for (is_replica, lineage, version) in [(false, 0, 0), (false, 10, 7), (true, 20, 99), (true, 60, 1)] {
        assert_eq!(of(is_replica, lineage, version, Some(&origin)), Ok(Course::Follow));
    }
    assert_eq!(of(false, 10, 8, Some(&origin)), Err(Discord::TwoStates));
    assert_eq!(of(false, 51, 1, Some(&origin)), Ok(Course::Seed));
    assert_eq!(of(true, 50, 9, Some(&Origin { format: 99, ..origin.clone() })), Err(Discord::Format(99)));
}
