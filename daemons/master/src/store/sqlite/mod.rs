//! The store on SQLite.

mod load;
mod migrations;
mod save;
mod specs;

use std::path::Path;

use anyhow::{Context, Result};
use jiff::Timestamp;
use load::{decoded, rows};
use mcp_chassis::database::Database;
use mcp_proto::{
    names::{ServiceName, or_empty},
    v1,
};
use migrations::MIGRATIONS;
use prost::Message;
use rusqlite::{OptionalExtension, Row, Transaction};

use super::{CommitError, Loaded, Retention, Store, Version};
use crate::model::{
    records::{Revision, Write},
    view,
};

pub struct Sqlite {
    database: Database,
    retention: Retention,
}

impl Sqlite {
    pub fn open(path: &Path, retention: Retention) -> Result<Self> {
        Ok(Self { database: Database::open(path, MIGRATIONS)?, retention })
    }
}

pub fn check_image(image: &[u8]) -> Result<()> {
    mcp_chassis::database::check_image(image, MIGRATIONS)
}

#[tonic::async_trait]
impl Store for Sqlite {
    async fn load(&self) -> Result<Loaded> {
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

    async fn commit(&self, Version(expected): Version, writes: Vec<Write>) -> Result<Version, CommitError> {
        let retention = self.retention;
        let commit = self.database.transact(move |db| {
            if db.execute("UPDATE counters SET version = version + 1 WHERE version = ?", [expected])? == 0 {
                return Ok(Err(CommitError::Conflict));
            }
            writes.iter().try_for_each(|write| save::save(db, write))?;
            save::prune(db, &writes, retention)?;
            Ok(Ok(Version(expected + 1)))
        });
        commit.await.context("cannot write the master's database").map_err(CommitError::Failed)?
    }

    async fn before_last_events(&self, service: Option<ServiceName>, count: u32) -> Result<u64> {
        let query = "SELECT id FROM events WHERE ?1 IN ('', service) ORDER BY id DESC LIMIT 1 OFFSET ?2";
        let find = move |db: &Transaction| {
            Ok(db.query_row(query, (or_empty(service), count), |row| row.get(0)).optional()?)
        };
        Ok(self.database.transact(find).await?.map_or(0, i64::unsigned_abs))
    }

    async fn events(&self, service: Option<ServiceName>, after: u64, most: u32) -> Result<Vec<v1::Event>> {
        let query =
            "SELECT id, time, event FROM events WHERE id > ? AND ? IN ('', service) ORDER BY id LIMIT ?";
        let read = |row: &Row| {
            let (id, time) =
                (row.get::<_, i64>(0)?.unsigned_abs(), Timestamp::from_millisecond(row.get(1)?)?);
            Ok(v1::Event { id, time: view::time(time), ..decoded(row, 2)?.unwrap_or_default() })
        };
        let after = i64::try_from(after).unwrap_or(i64::MAX);
        self.database.transact(move |db| rows(db, query, (after, or_empty(service), most), read)).await
    }

    async fn revisions(&self, service: &ServiceName, newest: u64, most: u32) -> Result<Vec<Revision>> {
        let service = service.clone();
        self.database.transact(move |db| load::revisions(db, &service, newest, most)).await
    }

    async fn operation(&self, id: u64) -> Result<Option<v1::Operation>> {
        let find = move |db: &Transaction| {
            let query = "SELECT operation FROM operations WHERE id = ?";
            let found: Option<Vec<u8>> =
                db.query_row(query, [id.cast_signed()], |row| row.get(0)).optional()?;
            Ok(found.map(|blob| v1::Operation::decode(&blob[..])).transpose()?)
        };
        self.database.transact(find).await
    }
}
