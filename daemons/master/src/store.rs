//! The desired state's one interface: load it, and commit a batch of writes. SQLite implements it.

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result};
use jiff::Timestamp;
use mcp_chassis::database::Database;
use mcp_proto::{
    assignment::Pins,
    names::{ServiceName, or_empty},
    spec::ServiceSpec,
    store, v1,
};
use prost::Message;
use rusqlite::{OptionalExtension, Params, Row, Transaction};

use crate::{
    desired::{Identity, NodeRecord, OperationRecord, Revision, SecretRecord, ServiceRecord, Write},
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
    /// As the writes that would rebuild it. Of the operations, only those that have not finished.
    pub state: Vec<Write>,
    pub last_operation: u64,
}

fn rows<T>(
    db: &Transaction,
    sql: &str,
    params: impl Params,
    read: impl Fn(&Row) -> Result<T>,
) -> Result<Vec<T>> {
    db.prepare_cached(sql)?.query_and_then(params, read)?.collect()
}

fn parsed<T: std::str::FromStr<Err = mcp_proto::BadValue>>(row: &Row, column: usize) -> Result<T> {
    Ok(row.get_ref(column)?.as_str()?.parse()?)
}

fn decoded<M: Message + Default>(row: &Row, column: usize) -> Result<Option<M>> {
    Ok(row.get_ref(column)?.as_blob_or_null()?.map(M::decode).transpose()?)
}

fn words<T: std::str::FromStr<Err = mcp_proto::BadValue>, C: FromIterator<T>>(
    row: &Row,
    column: usize,
) -> Result<C> {
    Ok(row.get_ref(column)?.as_str()?.split_whitespace().map(str::parse).collect::<Result<_, _>>()?)
}

fn spaced(words: impl IntoIterator<Item = impl ToString>) -> String {
    Vec::from_iter(words.into_iter().map(|word| word.to_string())).join(" ")
}

fn spec(row: &Row, column: usize) -> Result<Arc<ServiceSpec>> {
    Ok(Arc::new(decoded::<v1::ServiceSpec>(row, column)?.unwrap_or_default().try_into()?))
}

fn pins(row: &Row, column: usize) -> Result<Pins> {
    Ok(decoded::<store::ImagePins>(row, column)?.unwrap_or_default().by_component)
}

impl Store {
    pub fn open(path: &Path, events_kept: u32) -> Result<Self> {
        Ok(Self { database: Database::open(path, MIGRATIONS)?, events_kept })
    }

    pub async fn load(&self) -> Result<Loaded> {
        let load = self.database.transact(|db| {
            let last: i64 =
                db.query_row("SELECT coalesce(max(id), 0) FROM operations", [], |row| row.get(0))?;
            let state = [
                load_nodes(db)?,
                load_services(db)?,
                load_running(db)?,
                load_publications(db)?,
                load_identities(db)?,
                load_secrets(db)?,
            ]
            .concat();
            Ok(Loaded { state, last_operation: last.try_into()? })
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

fn load_nodes(db: &Transaction) -> Result<Vec<Write>> {
    rows(db, "SELECT name, role, addresses, arch, version, last_heartbeat, draining FROM nodes", [], |row| {
        Ok(Write::Node(NodeRecord {
            name: parsed(row, 0)?,
            role: parsed(row, 1)?,
            addresses: words(row, 2)?,
            arch: row.get(3)?,
            version: row.get(4)?,
            is_draining: row.get(6)?,
            last_heartbeat: row.get::<_, Option<i64>>(5)?.map(Timestamp::from_millisecond).transpose()?,
        }))
    })
}

fn load_services(db: &Transaction) -> Result<Vec<Write>> {
    let query = "SELECT name, revision, spec, images, rolled_back, data_nodes, visited FROM services
                 JOIN revisions ON service = name AND number = revision";
    rows(db, query, [], |row| {
        let name: ServiceName = parsed(row, 0)?;
        let spec = spec(row, 2)?;
        let placements =
            rows(db, "SELECT node, assignment FROM placements WHERE service = ?", [name.as_str()], |row| {
                let stored = decoded::<store::Assignment>(row, 1)?.unwrap_or_default();
                let mut assignment = mcp_proto::assignment::Assignment::try_from(stored)?;
                if assignment.spec.as_ref() == Some(&spec) {
                    assignment.spec = Some(spec.clone());
                }
                Ok((parsed(row, 0)?, assignment))
            })?;
        Ok(Write::Service(ServiceRecord {
            revision: row.get::<_, i64>(1)?.try_into()?,
            images: pins(row, 3)?,
            is_rolled_back: row.get(4)?,
            data_nodes: words(row, 5)?,
            visited: words(row, 6)?,
            placements: placements.into_iter().collect(),
            spec,
            name,
        }))
    })
}

fn load_running(db: &Transaction) -> Result<Vec<Write>> {
    rows(db, "SELECT operation, rollout FROM operations WHERE running", [], |row| {
        let operation = decoded::<v1::Operation>(row, 0)?.unwrap_or_default();
        Ok(Write::Operation(Box::new(OperationRecord {
            service: operation.service.parse()?,
            rollout: decoded::<store::Rollout>(row, 1)?.unwrap_or_default().try_into()?,
            operation,
        })))
    })
}

fn load_publications(db: &Transaction) -> Result<Vec<Write>> {
    rows(db, "SELECT publication FROM publications", [], |row| {
        Ok(Write::Publication(decoded::<store::Publication>(row, 0)?.unwrap_or_default().try_into()?))
    })
}

fn load_identities(db: &Transaction) -> Result<Vec<Write>> {
    rows(
        db,
        "SELECT name, role, node_role, node_key, joined_at, revoked_until, used_invites FROM identities",
        [],
        |row| {
            Ok(Write::Identity(Identity {
                name: row.get(0)?,
                role: row.get_ref(1)?.as_str_or_null()?.map(str::parse).transpose()?,
                node_role: row.get_ref(2)?.as_str_or_null()?.map(str::parse).transpose()?,
                node_key: row.get(3)?,
                joined_at: row.get::<_, Option<i64>>(4)?.map(Timestamp::from_millisecond).transpose()?,
                revoked_until: row.get(5)?,
                used_invites: row.get_ref(6)?.as_str()?.split_whitespace().map(Into::into).collect(),
            }))
        },
    )
}

fn load_secrets(db: &Transaction) -> Result<Vec<Write>> {
    rows(db, "SELECT name, version, sealed, updated_at, updated_by FROM secrets", [], |row| {
        Ok(Write::Secret(SecretRecord {
            name: parsed(row, 0)?,
            version: row.get::<_, i64>(1)?.try_into()?,
            sealed: row.get(2)?,
            updated_at: Timestamp::from_millisecond(row.get(3)?)?,
            updated_by: row.get(4)?,
        }))
    })
}

pub fn check_image(image: &[u8]) -> Result<()> {
    mcp_chassis::database::check_image(image, MIGRATIONS)
}

fn save(db: &Transaction, write: &Write) -> Result<()> {
    match write {
        Write::Node(node) => {
            let seen = node.last_heartbeat.map(Timestamp::as_millisecond);
            let row = (
                node.name.as_str(),
                node.role.as_str(),
                spaced(&node.addresses),
                &node.arch,
                &node.version,
                seen,
                node.is_draining,
            );
            db.execute("REPLACE INTO nodes VALUES (?, ?, ?, ?, ?, ?, ?)", row)?;
        }
        Write::Service(service) => {
            let name = service.name.as_str();
            db.execute("DELETE FROM placements WHERE service = ?", [name])?;
            let (data_nodes, visited) = (spaced(&service.data_nodes), spaced(&service.visited));
            db.execute(
                "REPLACE INTO services VALUES (?, ?, ?, ?, ?)",
                (name, i64::try_from(service.revision)?, service.is_rolled_back, data_nodes, visited),
            )?;
            for (node, assignment) in &service.placements {
                let blob = store::Assignment::from(assignment).encode_to_vec();
                db.execute("INSERT INTO placements VALUES (?, ?, ?)", (name, node.as_str(), blob))?;
            }
        }
        Write::Revision(Revision { number, spec, images, author, created_at, restores }) => {
            let row = (
                spec.name.as_str(),
                i64::try_from(*number)?,
                v1::ServiceSpec::from(&**spec).encode_to_vec(),
                author,
                created_at.as_millisecond(),
                store::ImagePins { by_component: images.clone() }.encode_to_vec(),
                restores.map(i64::try_from).transpose()?,
            );
            db.execute("INSERT INTO revisions VALUES (?, ?, ?, ?, ?, ?, ?)", row)?;
        }
        Write::ServiceRemoved(name) => {
            for statement in [
                "DELETE FROM placements WHERE service = ?",
                "DELETE FROM services WHERE name = ?",
                "DELETE FROM revisions WHERE service = ?",
            ] {
                db.execute(statement, [name.as_str()])?;
            }
        }
        Write::Secret(SecretRecord { name, version, sealed, updated_at, updated_by }) => {
            let row =
                (name.as_str(), i64::try_from(*version)?, sealed, updated_at.as_millisecond(), updated_by);
            db.execute("REPLACE INTO secrets VALUES (?, ?, ?, ?, ?)", row)?;
        }
        Write::SecretRemoved(name) => {
            _ = db.execute("DELETE FROM secrets WHERE name = ?", [name.as_str()])?
        }
        Write::NodeRemoved(name) => drop(db.execute("DELETE FROM nodes WHERE name = ?", [name.as_str()])?),
        Write::Identity(Identity {
            name,
            role,
            node_role,
            node_key,
            joined_at,
            revoked_until,
            used_invites,
        }) => {
            let (role, node_role) = (role.map(|role| role.as_str()), node_role.map(|role| role.as_str()));
            let row = (
                name,
                role,
                node_role,
                node_key,
                joined_at.map(Timestamp::as_millisecond),
                revoked_until,
                used_invites.join(" "),
            );
            db.execute("REPLACE INTO identities VALUES (?, ?, ?, ?, ?, ?, ?)", row)?;
        }
        Write::Publication(publication) => {
            let row = (publication.service.as_str(), store::Publication::from(publication).encode_to_vec());
            db.execute("REPLACE INTO publications VALUES (?, ?)", row)?;
        }
        Write::Event(time, event) => {
            let row = (time.as_millisecond(), &event.service, event.encode_to_vec());
            db.execute("INSERT INTO events (time, service, event) VALUES (?, ?, ?)", row)?;
        }
        Write::Operation(record) => {
            let OperationRecord { service, operation, rollout } = &**record;
            let rollout = store::Rollout::from(rollout).encode_to_vec();
            let id = i64::try_from(operation.id)?;
            let row = (id, service.as_str(), operation.is_running(), operation.encode_to_vec(), rollout);
            db.execute("REPLACE INTO operations VALUES (?, ?, ?, ?, ?)", row)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{fleet, node, spec};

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
