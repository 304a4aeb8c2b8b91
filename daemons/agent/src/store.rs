//! What the agent keeps on disk.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::LazyLock,
};

use anyhow::Context;
use mcp_chassis::{
    database::{Database, Migration},
    token::Epoch,
};
use mcp_proto::{
    assignment::Assignment,
    names::{ComponentName, ServiceName},
    spec::{ComponentSpec, RuntimeKind},
    store::{self, DirectChange},
};
use prost::Message;
use rusqlite::{Connection, OpenFlags};

const MIGRATIONS: &[Migration] = &[Migration::sql(
    "
    CREATE TABLE records (
        kind TEXT NOT NULL,
        name TEXT NOT NULL,
        body BLOB NOT NULL, -- a protobuf message, whose type follows from the kind
        PRIMARY KEY (kind, name)
    ) STRICT;
",
)];
pub const REVOKED: &str = "revoked";
const PURGED_THROUGH: &str = "purged through";
const LINEAGE: &str = "lineage";
const TERM: &str = "term";

/// A message that the store can keep, by name.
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

impl Record for store::NodeAddresses {
    const KIND: &str = "node addresses";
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

/// Until the master has it.
impl Record for mcp_proto::v1::AuditRecord {
    const KIND: &str = "audit";
}

impl Record for store::Standby {
    const KIND: &str = "standby";
}

/// One that has been sent, until its resolution has.
impl Record for store::Page {
    const KIND: &str = "page";
}

impl Record for u64 {
    const KIND: &str = "counter";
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

    /// By name, each service's record or why this release can't read it. One such must not stop the others.
    pub async fn services(&self) -> anyhow::Result<BTreeMap<String, anyhow::Result<ServiceRecord>>> {
        Ok(self
            .all::<store::Holding>()
            .await?
            .into_iter()
            .map(|(name, body)| (name, body.try_into()))
            .collect())
    }

    pub async fn revocations(&self) -> anyhow::Result<BTreeMap<String, i64>> {
        Ok(self.all::<store::Revocations>().await?.remove(REVOKED).unwrap_or_default().until)
    }

    /// Of the newest leader that has watched this node.
    pub async fn epoch(&self) -> anyhow::Result<Epoch> {
        let counters = self.all::<u64>().await?;
        let [lineage, term] = [LINEAGE, TERM].map(|name| counters.get(name).copied().unwrap_or_default());
        Ok(Epoch { lineage, term })
    }

    pub async fn raise_epoch(&self, epoch: Epoch) -> anyhow::Result<()> {
        if epoch <= self.epoch().await? {
            return Ok(());
        }
        self.write([(LINEAGE.into(), Some(&epoch.lineage)), (TERM.into(), Some(&epoch.term))]).await
    }

    /// The highest generation of any service that has been purged here.
    pub async fn purged_through(&self) -> anyhow::Result<u64> {
        Ok(self.all::<u64>().await?.remove(PURGED_THROUGH).unwrap_or_default())
    }

    pub async fn raise_purged_through(&self, generation: u64) -> anyhow::Result<()> {
        if self.purged_through().await? < generation {
            self.put(PURGED_THROUGH, &generation).await
        } else {
            Ok(())
        }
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
    /// Where it may have instances. Widened before any is made, and narrowed once they are gone.
    pub runtimes: BTreeSet<RuntimeKind>,
    pub components: BTreeMap<ComponentName, store::ComponentRecord>,
    /// Why the assignment's deploy failed, if it was held in place.
    pub failure: String,
    /// Oldest first.
    pub used_images: Vec<store::ImagePins>,
    /// By container id. One stays for as long as its container does.
    pub adopted: BTreeMap<String, store::Adoption>,
    /// They outlast a removal, so that the service's next node can be given them.
    pub schedules: store::Schedules,
}

impl ServiceRecord {
    pub fn nothing(service: ServiceName) -> Self {
        let assignment = Assignment::nothing(service);
        Self {
            assignment,
            runtimes: BTreeSet::new(),
            components: BTreeMap::new(),
            failure: String::new(),
            used_images: Vec::new(),
            adopted: BTreeMap::new(),
            schedules: store::Schedules::default(),
        }
    }

    pub fn component(&self, component: &ComponentName) -> &store::ComponentRecord {
        static NONE: LazyLock<store::ComponentRecord> = LazyLock::new(Default::default);
        self.components.get(component).unwrap_or(&NONE)
    }

    pub fn component_mut(&mut self, component: &ComponentName) -> &mut store::ComponentRecord {
        self.components.entry(component.clone()).or_default()
    }

    /// Of the components with routes, the one whose requests get longest to finish.
    pub fn slowest_routed(&self) -> Option<&ComponentSpec> {
        let components = self.assignment.spec.iter().flat_map(|spec| &spec.components);
        components.filter(|it| !it.routes.is_empty()).max_by_key(|it| it.stop_timeout)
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
        let mut assignment = Assignment::try_from(stored.assignment.unwrap_or_default())?;
        if !stored.drift.is_empty() {
            assignment.direct = Some(Box::new(DirectChange { what: stored.drift, caller: String::new() }));
        }
        Ok(Self {
            assignment,
            failure: stored.failure,
            used_images: stored.used_images,
            adopted: stored.adopted,
            schedules: stored.schedules.unwrap_or_default(),
            runtimes: stored.runtimes.iter().map(|runtime| runtime.parse()).collect::<Result<_, _>>()?,
            components: components.collect::<anyhow::Result<_>>()?,
        })
    }
}

impl From<&ServiceRecord> for store::Holding {
    fn from(holding: &ServiceRecord) -> Self {
        Self {
            assignment: Some((&holding.assignment).into()),
            drift: String::new(),
            failure: holding.failure.clone(),
            used_images: holding.used_images.clone(),
            adopted: holding.adopted.clone(),
            schedules: Some(holding.schedules.clone()).filter(|it| it.term > 0),
            runtimes: holding.runtimes.iter().map(ToString::to_string).collect(),
            components: holding
                .components
                .iter()
                .map(|(name, kept)| (name.to_string(), kept.clone()))
                .collect(),
        }
    }
}
