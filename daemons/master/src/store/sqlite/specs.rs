//! Each spec is stored once, by its digest. Revisions, placements and operations refer to it.

use anyhow::{Context, Result};
use mcp_proto::{
    spec::{ServiceSpec, digest},
    store::{Assignment, Progress, progress::Work},
    v1,
};
use prost::Message;
use rusqlite::Transaction;

/// Returns its digest.
pub fn keep(db: &Transaction, service: &str, encoded: &[u8]) -> Result<String> {
    let digest = digest(encoded);
    db.execute("INSERT OR IGNORE INTO specs VALUES (?, ?, ?)", (service, &digest, encoded))?;
    Ok(digest)
}

fn wire(db: &Transaction, service: &str, digest: &str) -> Result<v1::ServiceSpec> {
    let mut query = db.prepare_cached("SELECT spec FROM specs WHERE service = ? AND digest = ?")?;
    let encoded: Vec<u8> = query.query_row([service, digest], |row| row.get(0)).context("it is missing")?;
    Ok(v1::ServiceSpec::decode(&encoded[..])?)
}

pub fn get(db: &Transaction, service: &str, digest: &str) -> Result<ServiceSpec> {
    Ok(wire(db, service, digest)?.try_into()?)
}

pub fn take_out(db: &Transaction, assignment: &mut Assignment) -> Result<()> {
    if let Some(spec) = assignment.spec.take() {
        assignment.spec_digest = keep(db, &assignment.service, &spec.encode_to_vec())?;
    }
    Ok(())
}

pub fn put_back(db: &Transaction, assignment: &mut Assignment) -> Result<()> {
    if !assignment.spec_digest.is_empty() {
        assignment.spec = Some(wire(db, &assignment.service, &assignment.spec_digest)?);
    }
    Ok(())
}

pub fn assignments_in(progress: &mut Progress) -> impl Iterator<Item = &mut Assignment> {
    let tasks =
        if let Some(Work::Rollout(rollout)) = &mut progress.work { &mut rollout.legs[..] } else { &mut [] };
    tasks.iter_mut().filter_map(|task| task.trial.as_mut()?.assignment.as_mut())
}

/// A running operation may refer to any of its service's, so those stay until it ends.
pub fn drop_unused(db: &Transaction, service: &str) -> Result<()> {
    let statement = "DELETE FROM specs WHERE service = ?1
        AND NOT EXISTS (SELECT 1 FROM operations WHERE running AND service = ?1)
        AND digest NOT IN (SELECT digest FROM revisions WHERE service = ?1)
        AND digest NOT IN (SELECT digest FROM placements WHERE service = ?1)";
    Ok(db.execute(statement, [service]).map(drop)?)
}
