//! The keys in etcd, all below one prefix.
//!
//! ```text
//! control/origin, version, folded, leader, seeding, masters/<name>
//! state/<lineage>/log/<version>/<part>          the rows that each commit after `folded` has changed
//! state/<lineage>/rows/<table>/<id>/<part>      the rows as of `folded`
//! ```

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use mcp_proto::{
    internal::Presence,
    names::NodeName,
    store::{LogEntry, Origin, Row},
};
use prost::Message;

use super::{
    Etcd,
    wire::{KeyValue, Op, Span},
};

pub const ORIGIN: &str = "origin";
pub const VERSION: &str = "version";
pub const FOLDED: &str = "folded";
pub const LEADER: &str = "leader";
pub const SEEDING: &str = "seeding";

/// These leave room below etcd's default limits, of 1.5 MiB and 128 operations to a request.
const PART_BYTES: usize = 512 << 10;
const BATCH_BYTES: usize = 1 << 20;
const BATCH_OPS: usize = 120;

/// A value that lasts as long as its master's lease.
#[derive(Debug, Clone, PartialEq)]
pub struct Leased {
    pub presence: Presence,
    pub lease: i64,
    /// The revision that made it. The leader's is its term.
    pub since: i64,
}

/// The small keys, at one revision.
#[derive(Debug, Default)]
pub struct Control {
    pub revision: i64,
    /// `None`: etcd has no state.
    pub origin: Option<Origin>,
    pub origin_revision: i64,
    pub version: i64,
    pub folded: i64,
    pub folded_revision: i64,
    pub leader: Option<Leased>,
    pub masters: BTreeMap<NodeName, Leased>,
}

impl Control {
    fn take(&mut self, name: &str, entry: &KeyValue) -> Result<()> {
        let number = || anyhow::Ok(str::from_utf8(&entry.value)?.parse::<i64>()?);
        let leased = || {
            let presence = Presence::decode(&*entry.value)?;
            anyhow::Ok(Leased { presence, lease: entry.lease, since: entry.create_revision })
        };
        match name.split_once('/') {
            Some((_, master)) => drop(self.masters.insert(master.parse()?, leased()?)),
            None if name == LEADER => self.leader = Some(leased()?),
            None if name == VERSION => self.version = number()?,
            None if name == FOLDED => (self.folded, self.folded_revision) = (number()?, entry.mod_revision),
            None if name == ORIGIN => {
                (self.origin, self.origin_revision) =
                    (Some(Origin::decode(&*entry.value)?), entry.mod_revision)
            }
            None => {}
        }
        Ok(())
    }
}

/// The operations that store a value of any size, or with none delete it.
pub fn in_parts(key: &str, value: &[u8]) -> Vec<Op> {
    let part = |number: usize| format!("{key}/{number:04x}");
    let parts = value.chunks(PART_BYTES);
    let rest = Span { key: part(parts.len()), ..Span::below(key) };
    parts.enumerate().map(|(number, bytes)| Op::put(part(number), bytes)).chain([Op::delete(rest)]).collect()
}

/// Each fits one request, with room for a few small operations more.
pub fn batches(ops: impl IntoIterator<Item = Op>) -> Vec<Vec<Op>> {
    let (mut all, mut bytes) = (Vec::<Vec<Op>>::new(), 0);
    for op in ops {
        bytes += op.encoded_len();
        match all.last_mut().filter(|last| last.len() < BATCH_OPS && bytes <= BATCH_BYTES) {
            Some(last) => last.push(op),
            None => {
                bytes = op.encoded_len();
                all.push(vec![op]);
            }
        }
    }
    all
}

impl Etcd {
    pub(super) fn control_key(&self, name: &str) -> String {
        format!("{}control/{name}", self.prefix)
    }

    pub(super) fn presence_key(&self, master: &str) -> String {
        self.control_key(&format!("masters/{master}"))
    }

    pub(super) fn states(&self) -> Span {
        Span::below(&format!("{}state/", self.prefix))
    }

    pub(super) fn state_folder(&self, lineage: u64) -> String {
        format!("{}state/{lineage:016x}/", self.prefix)
    }

    pub(super) fn log_key(&self, lineage: u64, version: i64) -> String {
        format!("{}log/{version:016x}", self.state_folder(lineage))
    }

    /// The entries after one version, through another.
    pub(super) fn log_span(&self, lineage: u64, after: i64, through: i64) -> Span {
        Span { key: self.log_key(lineage, after + 1), range_end: self.log_key(lineage, through + 1) }
    }

    pub(super) fn row_key(&self, lineage: u64, row: &Row) -> String {
        format!("{}rows/{}/{:016x}", self.state_folder(lineage), row.table, row.id)
    }

    pub(super) fn row_ops(&self, lineage: u64, row: &Row) -> Vec<Op> {
        let value = if row.cells.is_empty() { Vec::new() } else { row.encode_to_vec() };
        in_parts(&self.row_key(lineage, row), &value)
    }

    pub async fn control(&self) -> Result<Control> {
        let folder = self.control_key("");
        let (entries, revision) = self.client.get(Span::below(&folder)).await?;
        let mut control = Control { revision, ..Control::default() };
        for entry in entries {
            let name = entry.key.strip_prefix(&folder).unwrap_or_default();
            control.take(name, &entry).with_context(|| format!("etcd's key {} is damaged", entry.key))?;
        }
        Ok(control)
    }

    /// By key, the values that [`in_parts`] has stored.
    pub(super) async fn values(&self, span: Span, revision: i64) -> Result<BTreeMap<String, Vec<u8>>> {
        let mut values = BTreeMap::<_, Vec<u8>>::new();
        for part in self.client.get_all(span, revision).await? {
            let key = part.key.rsplit_once('/').map_or("", |(key, _)| key);
            values.entry(key.to_owned()).or_default().extend(part.value);
        }
        Ok(values)
    }

    /// By key, the last state of each row that those commits changed.
    pub(super) async fn changed_rows(
        &self,
        lineage: u64,
        [after, through]: [i64; 2],
        revision: i64,
    ) -> Result<BTreeMap<String, Row>> {
        let entries = self.values(self.log_span(lineage, after, through), revision).await?;
        anyhow::ensure!(entries.len() as i64 == through - after, "etcd lacks commits after version {after}");
        let mut rows = BTreeMap::new();
        for (key, value) in entries {
            let entry = LogEntry::decode(&*value).with_context(|| format!("etcd's key {key} is damaged"))?;
            rows.extend(entry.rows.into_iter().map(|row| (self.row_key(lineage, &row), row)));
        }
        Ok(rows)
    }
}
