//! From rows to values.

use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use litemap::LiteMap;
use mcp_chassis::scope::Scope;
use mcp_proto::{
    assignment::{self, Assignment, Pins},
    names::{NodeName, ServiceName},
    spec::ServiceSpec,
    store, v1,
};
use prost::Message;
use rusqlite::{Params, Row, Transaction};

use super::specs;
use crate::{
    model::{
        operation::{OperationRecord, Subject, Work},
        records::{Identity, NodeRecord, Revision, SecretRecord, ServiceRecord, Write},
    },
    store::progress,
};

pub fn state(db: &Transaction) -> Result<Vec<Write>> {
    let parts = [
        load_nodes,
        load_services,
        load_running,
        load_publications,
        load_identities,
        load_peers,
        load_masters,
        load_secrets,
        load_alerts,
    ];
    Ok(parts.into_iter().map(|load| load(db)).collect::<Result<Vec<_>>>()?.concat())
}

pub fn rows<T>(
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

pub fn decoded<M: Message + Default>(row: &Row, column: usize) -> Result<Option<M>> {
    Ok(row.get_ref(column)?.as_blob_or_null()?.map(M::decode).transpose()?)
}

fn words<T: std::str::FromStr<Err = mcp_proto::BadValue>, C: FromIterator<T>>(
    row: &Row,
    column: usize,
) -> Result<C> {
    Ok(row.get_ref(column)?.as_str()?.split_whitespace().map(str::parse).collect::<Result<_, _>>()?)
}

pub fn pins(row: &Row, column: usize) -> Result<Pins> {
    Ok(assignment::pins(decoded::<store::ImagePins>(row, column)?.unwrap_or_default().by_component))
}

fn load_nodes(db: &Transaction) -> Result<Vec<Write>> {
    rows(
        db,
        "SELECT name, role, addresses, arch, version, last_heartbeat, draining, labels FROM nodes",
        [],
        |row| {
            Ok(Write::Node(NodeRecord {
                name: parsed(row, 0)?,
                role: parsed(row, 1)?,
                addresses: words(row, 2)?,
                arch: row.get(3)?,
                version: row.get(4)?,
                is_draining: row.get(6)?,
                labels: decoded(row, 7)?.unwrap_or_default(),
                last_heartbeat: row.get::<_, Option<i64>>(5)?.map(Timestamp::from_millisecond).transpose()?,
            }))
        },
    )
}

/// A definition that this release can't read must not keep the master from starting. Its service is loaded with
/// where its data is, and nothing that could be sent to a node.
fn load_services(db: &Transaction) -> Result<Vec<Write>> {
    let query = "SELECT name, revision, digest, images, rolled_back, data_nodes, visited FROM services
                 JOIN revisions ON service = name AND number = revision";
    rows(db, query, [], |row| {
        let name: ServiceName = parsed(row, 0)?;
        let ((spec, placements), unreadable) = match definition(db, &name, row.get_ref(2)?.as_str()?) {
            Ok(read) => (read, None),
            Err(error) => {
                ((ServiceSpec::placeholder(name.clone()).into(), LiteMap::new()), Some(format!("{error:#}")))
            }
        };
        Ok(Write::Service(ServiceRecord {
            revision: row.get::<_, i64>(1)?.try_into()?,
            images: pins(row, 3)?,
            is_rolled_back: row.get(4)?,
            data_nodes: words(row, 5)?,
            visited: words(row, 6)?,
            placements,
            spec,
            name,
            unreadable,
        }))
    })
}

/// A service's spec, and its placements, most of which share that.
fn definition(
    db: &Transaction,
    name: &ServiceName,
    digest: &str,
) -> Result<(Arc<ServiceSpec>, LiteMap<NodeName, Assignment>)> {
    let spec = Arc::new(specs::get(db, name.as_str(), digest)?);
    let placements = rows(
        db,
        "SELECT node, assignment, digest FROM placements WHERE service = ?",
        [name.as_str()],
        |row| {
            let assignment = Assignment::try_from(decoded::<store::Assignment>(row, 1)?.unwrap_or_default())?;
            let spec = match row.get_ref(2)?.as_str()? {
                "" => None,
                same if same == digest => Some(spec.clone()),
                other => Some(specs::get(db, name.as_str(), other)?.into()),
            };
            Ok((parsed(row, 0)?, Assignment { spec, ..assignment }))
        },
    )?;
    Ok((spec, placements.into_iter().collect()))
}

pub fn revisions(db: &Transaction, service: &ServiceName, newest: u64, most: u32) -> Result<Vec<Revision>> {
    let query = "SELECT number, digest, images, author, created_at, restores, origin FROM revisions
                 WHERE service = ? AND number <= ? ORDER BY number DESC LIMIT ?";
    let read = |row: &Row| {
        let Ok(spec) = specs::get(db, service.as_str(), row.get_ref(1)?.as_str()?) else { return Ok(None) };
        Ok(Some(Revision {
            number: row.get::<_, i64>(0)?.try_into()?,
            spec: spec.into(),
            images: pins(row, 2)?,
            author: row.get(3)?,
            created_at: Timestamp::from_millisecond(row.get(4)?)?,
            restores: row.get::<_, Option<i64>>(5)?.map(i64::unsigned_abs),
            origin: row.get(6)?,
        }))
    };
    Ok(rows(db, query, (service.as_str(), i64::try_from(newest)?, most), read)?
        .into_iter()
        .flatten()
        .collect())
}

/// One whose work can't be read is given none, and so ends as failed.
fn load_running(db: &Transaction) -> Result<Vec<Write>> {
    rows(db, "SELECT operation, progress FROM operations WHERE running", [], |row| {
        let operation = decoded::<v1::Operation>(row, 0)?.unwrap_or_default();
        let subject = match ServiceName::optional(&operation.service)? {
            Some(service) => Subject::Service(service),
            None => Subject::Node(operation.node.parse()?),
        };
        let mut stored = decoded::<store::Progress>(row, 1)?.unwrap_or_default();
        let whole =
            specs::assignments_in(&mut stored).try_for_each(|assignment| specs::put_back(db, assignment));
        let work = whole.and_then(|()| progress::work_from(stored.work)).unwrap_or(Work::Ended);
        let abort = Some(stored.abort).filter(|why| !why.is_empty());
        Ok(Write::Operation(Box::new(OperationRecord { subject, operation, work, abort })))
    })
}

fn load_publications(db: &Transaction) -> Result<Vec<Write>> {
    rows(db, "SELECT publication FROM publications", [], |row| {
        Ok(Write::Publication(decoded::<store::Publication>(row, 0)?.unwrap_or_default().try_into()?))
    })
}

pub fn load_identities(db: &Transaction) -> Result<Vec<Write>> {
    rows(
        db,
        "SELECT name, role, node_role, node_key, joined_at, revoked_until, used_invites, services FROM identities",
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
                scope: Scope(words(row, 7)?),
            }))
        },
    )
}

fn load_peers(db: &Transaction) -> Result<Vec<Write>> {
    rows(db, "SELECT peer FROM peers", [], |row| {
        Ok(Write::Peer(decoded::<store::Peer>(row, 0)?.unwrap_or_default().try_into()?))
    })
}

fn load_masters(db: &Transaction) -> Result<Vec<Write>> {
    rows(db, "SELECT master FROM masters", [], |row| {
        Ok(Write::Master(decoded::<store::Master>(row, 0)?.unwrap_or_default().try_into()?))
    })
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

fn load_alerts(db: &Transaction) -> Result<Vec<Write>> {
    let read = |row: &Row| {
        let silences = decoded::<v1::SilenceList>(row, 1)?.unwrap_or_default().silences;
        Ok([Write::Alerts(decoded(row, 0)?.unwrap_or_default()), Write::Silences(silences)])
    };
    Ok(rows(db, "SELECT board, silences FROM alerts", [], read)?.concat())
}
