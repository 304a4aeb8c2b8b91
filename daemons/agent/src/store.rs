//! What the agent keeps on disk.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::LazyLock,
};

use anyhow::Context;
use mcp_chassis::database::Database;
use mcp_proto::{
    assignment::Assignment,
    names::{ComponentName, ServiceName},
    spec::{ComponentSpec, RuntimeKind},
    store,
};
use prost::Message;
use rusqlite::{Connection, OpenFlags};

const MIGRATIONS: &[&str] = &["
    CREATE TABLE records (
        kind TEXT NOT NULL,
        name TEXT NOT NULL,
        body BLOB NOT NULL, -- a protobuf message, whose type follows from the kind
        PRIMARY KEY (kind, name)
    ) STRICT;
"];

/// A message that the registry can keep, by name.
pub trait Record: Message + Default + 'static {
    const KIND: &str;
}

impl Record for store::Holding {
    const KIND: &str = "service";
}

impl Record for store::Publication {
    const KIND: &str = "publication";
}

impl Record for store::FleetSettings {
    const KIND: &str = "settings";
}

impl Record for store::ManualRoute {
    const KIND: &str = "route";
}

impl Record for store::ManualEdgeRoute {
    const KIND: &str = "edge route";
}

impl Record for store::ImageLedger {
    const KIND: &str = "images";
}

impl Record for store::Revocations {
    const KIND: &str = "revocations";
}

/// The key that the master's tokens are verified with.
impl Record for Vec<u8> {
    const KIND: &str = "key";
}

pub struct Store(Database);

impl Store {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        Database::open(path, MIGRATIONS).map(Self)
    }

    /// The fleet's zone, read beside a running agent.
    pub fn zone_in(path: &Path) -> Option<String> {
        let database = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY).ok()?;
        let query = "SELECT body FROM records WHERE kind = ?";
        let body: Vec<u8> = database.query_row(query, [store::FleetSettings::KIND], |row| row.get(0)).ok()?;
        Some(store::FleetSettings::decode(&body[..]).ok()?.zone)
    }

    pub async fn all<R: Record>(&self) -> anyhow::Result<BTreeMap<String, R>> {
        let read = self.0.transact(|db| {
            let mut query = db.prepare("SELECT name, body FROM records WHERE kind = ?")?;
            let rows = query.query_map([R::KIND], |row| Ok((row.get(0)?, row.get::<_, Vec<u8>>(1)?)))?;
            rows.map(|row| {
                let (name, body) = row?;
                Ok((name, R::decode(&body[..])?))
            })
            .collect()
        });
        read.await.with_context(|| format!("cannot read the agent's {} records", R::KIND))
    }

    pub async fn put<R: Record>(&self, name: &str, record: &R) -> anyhow::Result<()> {
        self.write([(name.to_owned(), Some(record))]).await
    }

    /// All or none. `None` deletes.
    pub async fn write<'a, R: Record>(
        &self,
        changes: impl IntoIterator<Item = (String, Option<&'a R>)>,
    ) -> anyhow::Result<()> {
        let rows: Vec<_> =
            changes.into_iter().map(|(name, record)| (name, record.map(R::encode_to_vec))).collect();
        let write = self.0.transact(move |db| {
            for (name, body) in rows {
                match body {
                    Some(body) => {
                        db.execute("REPLACE INTO records VALUES (?, ?, ?)", (R::KIND, name, body))?
                    }
                    None => db.execute("DELETE FROM records WHERE kind = ? AND name = ?", (R::KIND, name))?,
                };
            }
            Ok(())
        });
        write.await.context("cannot write the agent's database")
    }
}

/// Everything the agent must remember of one service.
#[derive(Debug, Clone, PartialEq)]
pub struct ServiceRecord {
    pub assignment: Assignment,
    /// What was done to it here, and by whom. Empty: it is as the master ordered.
    pub drift: String,
    /// Where it may have instances. Widened before any is made, and narrowed once they are gone.
    pub runtimes: BTreeSet<RuntimeKind>,
    pub components: BTreeMap<ComponentName, store::ComponentRecord>,
    /// Why the assignment's deploy failed, if it was held in place.
    pub failure: String,
    /// Oldest first.
    pub used_images: Vec<store::ImagePins>,
    /// By container id. One stays for as long as its container does.
    pub adopted: BTreeMap<String, store::Adoption>,
}

impl ServiceRecord {
    pub fn nothing(service: ServiceName) -> Self {
        let assignment = Assignment::nothing(service);
        Self {
            assignment,
            drift: String::new(),
            runtimes: BTreeSet::new(),
            components: BTreeMap::new(),
            failure: String::new(),
            used_images: Vec::new(),
            adopted: BTreeMap::new(),
        }
    }

    pub fn component(&self, component: &ComponentName) -> &store::ComponentRecord {
        static NONE: LazyLock<store::ComponentRecord> = LazyLock::new(Default::default);
        self.components.get(component).unwrap_or(&NONE)
    }

    pub fn spec_of(&self, component: &ComponentName) -> Option<&ComponentSpec> {
        self.assignment.spec.as_ref()?.component(component)
    }

    pub fn pin(&self, component: &ComponentName) -> Option<&store::ImagePin> {
        self.assignment.images.get(component.as_str())
    }

    pub fn ports(&self) -> impl Iterator<Item = u32> {
        self.components.values().flat_map(|record| record.ports.values().copied())
    }
}

impl TryFrom<store::Holding> for ServiceRecord {
    type Error = anyhow::Error;

    fn try_from(stored: store::Holding) -> anyhow::Result<Self> {
        let components = stored.components.into_iter().map(|(name, record)| Ok((name.parse()?, record)));
        Ok(Self {
            assignment: stored.assignment.unwrap_or_default().try_into()?,
            drift: stored.drift,
            failure: stored.failure,
            used_images: stored.used_images,
            adopted: stored.adopted,
            runtimes: stored.runtimes.iter().map(|runtime| runtime.parse()).collect::<Result<_, _>>()?,
            components: components.collect::<anyhow::Result<_>>()?,
        })
    }
}

impl From<&ServiceRecord> for store::Holding {
    fn from(holding: &ServiceRecord) -> Self {
        Self {
            assignment: Some((&holding.assignment).into()),
            drift: holding.drift.clone(),
            failure: holding.failure.clone(),
            used_images: holding.used_images.clone(),
            adopted: holding.adopted.clone(),
            runtimes: holding.runtimes.iter().map(ToString::to_string).collect(),
            components: holding
                .components
                .iter()
                .map(|(name, kept)| (name.to_string(), kept.clone()))
                .collect(),
        }
    }
}
