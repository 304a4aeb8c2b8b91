//! From rows to values.

use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use mcp_proto::{assignment::Pins, names::ServiceName, spec::ServiceSpec, store, v1};
use prost::Message;
use rusqlite::{Params, Row, Transaction};

use crate::model::records::{Identity, NodeRecord, OperationRecord, SecretRecord, ServiceRecord, Write};

/// As the writes that would rebuild it. Of the operations, only those that have not finished.
pub fn state(db: &Transaction) -> Result<Vec<Write>> {
    let parts = [load_nodes, load_services, load_running, load_publications, load_identities, load_secrets];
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

pub fn spec(row: &Row, column: usize) -> Result<Arc<ServiceSpec>> {
    Ok(Arc::new(decoded::<v1::ServiceSpec>(row, column)?.unwrap_or_default().try_into()?))
}

pub fn pins(row: &Row, column: usize) -> Result<Pins> {
    Ok(decoded::<store::ImagePins>(row, column)?.unwrap_or_default().by_component)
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
