//! The store on SQLite.

mod load;
mod migrations;
mod replication;
mod save;
mod specs;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use load::{decoded, rows};
use mcp_chassis::{database::Database, scope::Scope};
use mcp_proto::{names::ServiceName, v1};
use migrations::MIGRATIONS;
use prost::Message;
pub use replication::Standing;
use rusqlite::{Connection, OpenFlags, OptionalExtension, Row, Transaction};

use super::{AuditFilter, CommitError, Loaded, Retention, Store, Version};
use crate::model::{
    records::{Identity, Revision, Write},
    view,
};

pub const FORMAT: u32 = MIGRATIONS.len() as u32;

/// For a query whose first parameter is from [`listed`].
const IN_SCOPE: &str = "(?1 = '' OR instr(?1, ' ' || service || ' '))";
/// The second and third parameters are an [`AuditFilter`]'s user and time.
const AUDITED: &str = "?2 IN ('', user) AND time >= ?3";

fn listed(services: &Scope) -> String {
    if services.is_whole() { String::new() } else { format!(" {} ", services.names().join(" ")) }
}

pub struct Sqlite {
    path: PathBuf,
    database: Database,
    retention: Retention,
}

impl Sqlite {
    pub fn open(path: &Path, retention: Retention) -> Result<Self> {
        Ok(Self { path: path.into(), database: Database::open(path, MIGRATIONS)?, retention })
    }
}

/// Beside a master that may be running.
pub fn standing_in(path: &Path) -> Result<Standing> {
    let mut connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    replication::standing(&connection.transaction()?)
}

pub fn check_image(image: &[u8]) -> Result<()> {
    mcp_chassis::database::check_image(image, MIGRATIONS)
}

#[tonic::async_trait]
impl Store for Sqlite {
    fn database(&self) -> &Sqlite {
        self
    }

    async fn commit(&self, expected: Version, writes: Vec<Write>) -> Result<Version, CommitError> {
        let retention = self.retention;
        let commit = self.database.transact(move |db| save::commit(db, expected, &writes, retention));
        let is_stored =
            commit.await.context("cannot write the master's database").map_err(CommitError::Failed)?;
        is_stored.then_some(Version(expected.0 + 1)).ok_or(CommitError::Conflict)
    }
}

impl Sqlite {
    /// For a command that runs while the master is stopped.
    pub async fn commit_offline(&self, writes: Vec<Write>) -> Result<()> {
        match self.commit(self.standing().await?.version, writes).await {
            Ok(_) => Ok(()),
            Err(CommitError::Failed(error)) => Err(error),
            Err(CommitError::Conflict) => {
                bail!("a master has written to the database; stop it, and try again")
            }
        }
    }

    pub async fn identities(&self) -> Result<BTreeMap<String, Identity>> {
        let named = |write| if let Write::Identity(it) = write { Some((it.name.clone(), it)) } else { None };
        Ok(self.database.transact(load::load_identities).await?.into_iter().filter_map(named).collect())
    }

    pub async fn load(&self) -> Result<Loaded> {
        let load = self.database.transact(|db| {
            let (version, last): (i64, i64) =
                db.query_row("SELECT version, last_operation FROM counters", [], |row| row.try_into())?;
            Ok(Loaded {
                version: Version(version),
                state: load::state(db)?,
                last_operation: last.try_into()?,
            })
        });
        load.await.context("cannot read the master's database")
    }

    /// The id that the last `count` events come after.
    pub async fn before_last_events(&self, services: &Scope, count: u32) -> Result<u64> {
        let query = format!("SELECT id FROM events WHERE {IN_SCOPE} ORDER BY id DESC LIMIT 1 OFFSET ?2");
        let services = listed(services);
        let find = move |db: &Transaction| {
            Ok(db.query_row(&query, (services, count), |row| row.get(0)).optional()?)
        };
        Ok(self.database.transact(find).await?.map_or(0, i64::unsigned_abs))
    }

    /// One page, oldest first.
    pub async fn events(&self, services: &Scope, after: u64, most: u32) -> Result<Vec<v1::Event>> {
        let query =
            format!("SELECT id, time, event FROM events WHERE {IN_SCOPE} AND id > ?2 ORDER BY id LIMIT ?3");
        let services = listed(services);
        let read = |row: &Row| {
            let (id, time) =
                (row.get::<_, i64>(0)?.unsigned_abs(), Timestamp::from_millisecond(row.get(1)?)?);
            Ok(v1::Event { id, time: view::time(time), ..decoded(row, 2)?.unwrap_or_default() })
        };
        let after = i64::try_from(after).unwrap_or(i64::MAX);
        self.database.transact(move |db| rows(db, &query, (services, after, most), read)).await
    }

    /// The id that the last `count` matching records come after.
    pub async fn before_last_audit(&self, filter: &AuditFilter, count: u32) -> Result<u64> {
        let query =
            format!("SELECT id FROM audit WHERE {IN_SCOPE} AND {AUDITED} ORDER BY id DESC LIMIT 1 OFFSET ?4");
        let values = (listed(&filter.services), filter.user.clone(), filter.since.as_millisecond(), count);
        let find = move |db: &Transaction| Ok(db.query_row(&query, values, |row| row.get(0)).optional()?);
        Ok(self.database.transact(find).await?.map_or(0, i64::unsigned_abs))
    }

    /// One page, oldest first.
    pub async fn audit(&self, filter: &AuditFilter, after: u64, most: u32) -> Result<Vec<v1::AuditRecord>> {
        let query = format!(
            "SELECT id, time, user, service, node, text, node_id IS NOT NULL FROM audit
             WHERE {IN_SCOPE} AND {AUDITED} AND id > ?4 ORDER BY id LIMIT ?5"
        );
        let read = |row: &Row| {
            let (id, time, user, service, node, text, direct): (i64, _, _, _, _, _, _) = row.try_into()?;
            let time = view::time(Timestamp::from_millisecond(time)?);
            Ok(v1::AuditRecord { id: id.unsigned_abs(), time, user, service, node, text, direct })
        };
        let values = (
            listed(&filter.services),
            filter.user.clone(),
            filter.since.as_millisecond(),
            after.cast_signed(),
            most,
        );
        self.database.transact(move |db| rows(db, &query, values, read)).await
    }

    /// The last `most` up to `newest`, newest first, less any that this release can't read.
    pub async fn revisions(&self, service: &ServiceName, newest: u64, most: u32) -> Result<Vec<Revision>> {
        let service = service.clone();
        self.database.transact(move |db| load::revisions(db, &service, newest, most)).await
    }

    pub async fn operation(&self, id: u64) -> Result<Option<v1::Operation>> {
        let find = move |db: &Transaction| {
            let query = "SELECT operation FROM operations WHERE id = ?";
            let found: Option<Vec<u8>> =
                db.query_row(query, [id.cast_signed()], |row| row.get(0)).optional()?;
            Ok(found.map(|blob| v1::Operation::decode(&blob[..])).transpose()?)
        };
        self.database.transact(find).await
    }

    pub async fn operation_of_request(
        &self,
        service: &str,
        request_id: &str,
    ) -> Result<Option<v1::Operation>> {
        let query = "SELECT operation FROM operations WHERE service = ?";
        let service = service.to_owned();
        let all = self
            .database
            .transact(move |db| rows(db, query, [service], |row| decoded::<v1::Operation>(row, 0)));
        Ok(all.await?.into_iter().flatten().find(|operation| operation.request_id == request_id))
    }
}
