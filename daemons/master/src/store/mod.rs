//! The desired state's one interface: load it, and commit a batch of writes. SQLite implements it.

pub mod keys;
pub mod snapshots;
pub mod sqlite;

use std::path::Path;

use anyhow::{Context, Result};
use jiff::Timestamp;
use mcp_chassis::database::Database;
use mcp_proto::{
    names::{ServiceName, or_empty},
    v1,
};
use prost::Message;
use rusqlite::{OptionalExtension, Row, Transaction};
use sqlite::{
    load::{self, decoded, pins, rows, spec},
    save::save,
};

use crate::model::{
    records::{Revision, Write},
    view,
};

/// Times are Unix milliseconds. Blobs are protobuf messages.
const MIGRATIONS: &[&str] = &["
    CREATE TABLE nodes (
        name TEXT PRIMARY KEY,
        role TEXT NOT NULL,
        addresses TEXT NOT NULL, -- separated by spaces
        arch TEXT NOT NULL,
        version TEXT NOT NULL,
        last_heartbeat INTEGER,
        draining INTEGER NOT NULL
    ) STRICT;
    CREATE TABLE revisions (
        service TEXT NOT NULL,
        number INTEGER NOT NULL,
        spec BLOB NOT NULL, -- mcp.v1.ServiceSpec
        author TEXT NOT NULL,
        created_at INTEGER NOT NULL,
        images BLOB NOT NULL, -- mcp.store.v1.ImagePins
        restores INTEGER,
        PRIMARY KEY (service, number)
    ) STRICT;
    CREATE TABLE services (
        name TEXT PRIMARY KEY,
        revision INTEGER NOT NULL,
        rolled_back INTEGER NOT NULL,
        data_nodes TEXT NOT NULL, -- separated by spaces
        visited TEXT NOT NULL, -- nodes, separated by spaces
        FOREIGN KEY (name, revision) REFERENCES revisions DEFERRABLE INITIALLY DEFERRED
    ) STRICT;
    CREATE TABLE placements (
        service TEXT NOT NULL REFERENCES services,
        node TEXT NOT NULL,
        assignment BLOB NOT NULL, -- mcp.store.v1.Assignment
        PRIMARY KEY (service, node)
    ) STRICT;
    CREATE TABLE operations (
        id INTEGER PRIMARY KEY,
        service TEXT NOT NULL,
        running INTEGER NOT NULL,
        operation BLOB NOT NULL, -- mcp.v1.Operation
        rollout BLOB NOT NULL -- mcp.store.v1.Rollout
    ) STRICT;
    CREATE INDEX running_operations ON operations (id) WHERE running;
    CREATE TABLE identities (
        name TEXT PRIMARY KEY,
        role TEXT,
        node_role TEXT,
        node_key BLOB,
        joined_at INTEGER,
        revoked_until INTEGER, -- in seconds, as tokens have it
        used_invites TEXT NOT NULL -- separated by spaces
    ) STRICT;
    CREATE TABLE events (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        time INTEGER NOT NULL,
        service TEXT NOT NULL,
        event BLOB NOT NULL -- mcp.v1.Event, less its id and time
    ) STRICT;
    CREATE TABLE secrets (
        name TEXT PRIMARY KEY,
        version INTEGER NOT NULL,
        sealed BLOB NOT NULL, -- a format byte, a nonce and the ciphertext
        updated_at INTEGER NOT NULL,
        updated_by TEXT NOT NULL
    ) STRICT;
    CREATE TABLE publications (
        service TEXT PRIMARY KEY,
        publication BLOB NOT NULL -- mcp.store.v1.Publication
    ) STRICT;
"];

pub struct Store {
    database: Database,
    events_kept: u32,
}

pub struct Loaded {
    pub state: Vec<Write>,
    pub last_operation: u64,
}

impl Store {
    pub fn open(path: &Path, events_kept: u32) -> Result<Self> {
        Ok(Self { database: Database::open(path, MIGRATIONS)?, events_kept })
    }

    pub async fn load(&self) -> Result<Loaded> {
        let load = self.database.transact(|db| {
            let last: i64 =
                db.query_row("SELECT coalesce(max(id), 0) FROM operations", [], |row| row.get(0))?;
            Ok(Loaded { state: load::state(db)?, last_operation: last.try_into()? })
        });
        load.await.context("cannot read the master's database")
    }

    pub async fn commit(&self, writes: Vec<Write>) -> Result<()> {
        let events_kept = self.events_kept;
        let commit = self.database.transact(move |db| {
            writes.iter().try_for_each(|write| save(db, write))?;
            db.execute("DELETE FROM events WHERE id <= (SELECT max(id) FROM events) - ?", [events_kept])?;
            Ok(())
        });
        commit.await.context("cannot write the master's database")
    }

    /// The id that the last `count` events come after.
    pub async fn before_last_events(&self, service: Option<ServiceName>, count: u32) -> Result<u64> {
        let query = "SELECT id FROM events WHERE ?1 IN ('', service) ORDER BY id DESC LIMIT 1 OFFSET ?2";
        let find = move |db: &Transaction| {
            Ok(db.query_row(query, (or_empty(service), count), |row| row.get(0)).optional()?)
        };
        Ok(self.database.transact(find).await?.map_or(0, i64::unsigned_abs))
    }

    /// One page, oldest first.
    pub async fn events(
        &self,
        service: Option<ServiceName>,
        after: u64,
        most: u32,
    ) -> Result<Vec<v1::Event>> {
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

    /// What `keep` makes of each of the last `most` up to `newest`, newest first.
    pub async fn revisions<T: Send + 'static>(
        &self,
        service: &ServiceName,
        newest: u64,
        most: u32,
        keep: impl Fn(Revision) -> T + Send + 'static,
    ) -> Result<Vec<T>> {
        let query = "SELECT number, spec, images, author, created_at, restores FROM revisions
                     WHERE service = ? AND number <= ? ORDER BY number DESC LIMIT ?";
        let read = move |row: &Row| {
            Ok(keep(Revision {
                number: row.get::<_, i64>(0)?.try_into()?,
                spec: spec(row, 1)?,
                images: pins(row, 2)?,
                author: row.get(3)?,
                created_at: Timestamp::from_millisecond(row.get(4)?)?,
                restores: row.get::<_, Option<i64>>(5)?.map(i64::unsigned_abs),
            }))
        };
        let parameters = (service.to_string(), i64::try_from(newest)?, most);
        self.database.transact(move |db| rows(db, query, parameters, read)).await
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
}

pub fn check_image(image: &[u8]) -> Result<()> {
    mcp_chassis::database::check_image(image, MIGRATIONS)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::records::NodeRecord,
        testing::{fleet, node, spec},
    };

    #[tokio::test]
    async fn what_was_committed_is_loaded_again_heartbeat_times_included() {
        let mut fleet = fleet(&["oak"]);
        fleet.deploy(spec("wiki", "volumes = ['db:/db']"));
        let service = fleet.services["wiki"].clone();
        let oak =
            NodeRecord { last_heartbeat: Some("2026-03-01T12:30:45.123Z".parse().unwrap()), ..node("oak") };
        let (spec, author) = (service.spec.clone(), "ada".into());
        let (images, created_at) = (service.images.clone(), Timestamp::UNIX_EPOCH);
        let revision =
            Write::Revision(Revision { number: 1, spec, images, author, created_at, restores: None });

        let dir = tempfile::tempdir().unwrap();
        let open = || Store::open(&dir.path().join("master.db"), 10).unwrap();
        open()
            .commit(vec![Write::Node(oak.clone()), Write::Service(service.clone()), revision])
            .await
            .unwrap();
        let loaded = open().load().await.unwrap().state;
        assert!(
            matches!(&loaded[..], [Write::Node(n), Write::Service(s)] if *n == oak && *s == service),
            "{loaded:?}"
        );
    }

    #[tokio::test]
    async fn only_the_newest_events_are_kept() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(&dir.path().join("master.db"), 4).unwrap();
        let event = |service: &str| {
            Write::Event(Timestamp::UNIX_EPOCH, v1::Event { service: service.into(), ..Default::default() })
        };
        store.commit(["a", "a", "a", "b", "a", "b"].map(event).into()).await.unwrap();
        let last = async |service: &str, count| {
            let after = store.before_last_events(service.parse().ok(), count).await.unwrap();
            store
                .events(service.parse().ok(), after, 100)
                .await
                .unwrap()
                .iter()
                .map(|event| event.id)
                .collect::<Vec<_>>()
        };
        assert_eq!(
            [last("", 100).await, last("", 0).await, last("a", 1).await],
            [&[3, 4, 5, 6][..], &[], &[5]]
        );
    }
}
