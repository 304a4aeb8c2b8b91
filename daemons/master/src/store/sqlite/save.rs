//! From writes to rows.

use anyhow::Result;
use jiff::Timestamp;
use mcp_proto::{store, v1};
use prost::Message;
use rusqlite::Transaction;

use super::specs;
use crate::{
    model::records::{Identity, Revision, SecretRecord, Write},
    store::{Retention, Version, progress},
};

fn spaced(words: impl IntoIterator<Item = impl ToString>) -> String {
    Vec::from_iter(words.into_iter().map(|word| word.to_string())).join(" ")
}

pub fn audit(
    db: &Transaction,
    time: i64,
    v1::Event { caller, service, node, text, .. }: &v1::Event,
) -> Result<()> {
    db.execute("INSERT INTO audit VALUES (NULL, ?, ?, ?, ?, ?, NULL)", (time, caller, service, node, text))?;
    Ok(())
}

/// False, with nothing stored, unless the database is at `expected`.
pub fn commit(db: &Transaction, expected: Version, writes: &[Write], retention: Retention) -> Result<bool> {
    if db.execute("UPDATE counters SET version = version + 1 WHERE version = ?", [expected.0])? == 0 {
        return Ok(false);
    }
    writes.iter().try_for_each(|write| save(db, write))?;
    prune(db, writes, retention).map(|()| true)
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
                node.labels.encode_to_vec(),
            );
            db.execute("REPLACE INTO nodes VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)?;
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
                let mut stored = store::Assignment::from(assignment);
                specs::take_out(db, &mut stored)?;
                let row = (name, node.as_str(), stored.encode_to_vec(), stored.spec_digest);
                db.execute("INSERT INTO placements VALUES (?, ?, ?, ?)", row)?;
            }
        }
        Write::Revision(Revision { number, spec, images, author, created_at, restores, origin }) => {
            let row = (
                spec.name.as_str(),
                i64::try_from(*number)?,
                author,
                created_at.as_millisecond(),
                store::ImagePins { by_component: (**images).clone().into_iter().collect() }.encode_to_vec(),
                restores.map(i64::try_from).transpose()?,
                specs::keep(db, spec.name.as_str(), &v1::ServiceSpec::from(&**spec).encode_to_vec())?,
                origin,
            );
            db.execute("INSERT INTO revisions VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)?;
        }
        Write::ServiceRemoved(name) => {
            for statement in [
                "DELETE FROM placements WHERE service = ?",
                "DELETE FROM services WHERE name = ?",
                "DELETE FROM revisions WHERE service = ?",
                "DELETE FROM specs WHERE service = ?",
                "DELETE FROM operations WHERE service = ?",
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
            scope,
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
                spaced(&scope.0),
            );
            db.execute("REPLACE INTO identities VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)?;
        }
        Write::Peer(peer) => {
            let row = (peer.node.as_str(), store::Peer::from(peer).encode_to_vec());
            db.execute("REPLACE INTO peers VALUES (?, ?)", row)?;
        }
        Write::Master(master) => {
            let row = (master.name.as_str(), store::Master::from(master).encode_to_vec());
            db.execute("REPLACE INTO masters VALUES (?, ?)", row)?;
        }
        Write::MasterRemoved(name) => {
            _ = db.execute("DELETE FROM masters WHERE name = ?", [name.as_str()])?
        }
        Write::Publication(publication) => {
            let row = (publication.service.as_str(), store::Publication::from(publication).encode_to_vec());
            db.execute("REPLACE INTO publications VALUES (?, ?)", row)?;
        }
        Write::PublicationRemoved(service) => {
            _ = db.execute("DELETE FROM publications WHERE service = ?", [service.as_str()])?
        }
        Write::Action(time, event) => {
            audit(db, time.as_millisecond(), event)?;
            save(db, &Write::Event(*time, event.clone()))?;
        }
        Write::DirectAction(time, v1::AuditRecord { id, user, service, node, text, .. }) => {
            let row = (time.as_millisecond(), user, service, node, text, id.cast_signed());
            db.execute("INSERT OR IGNORE INTO audit VALUES (NULL, ?, ?, ?, ?, ?, ?)", row)?;
        }
        Write::Alerts(board) => _ = db.execute("UPDATE alerts SET board = ?", [board.encode_to_vec()])?,
        Write::Silences(silences) => {
            db.execute(
                "UPDATE alerts SET silences = ?",
                [v1::SilenceList { silences: silences.clone() }.encode_to_vec()],
            )?;
        }
        Write::Event(time, event) => {
            let row = (time.as_millisecond(), &event.service, event.encode_to_vec());
            db.execute("INSERT INTO events (time, service, event) VALUES (?, ?, ?)", row)?;
        }
        Write::Operation(record) => {
            let (operation, mut stored) = (&record.operation, progress::of(record));
            specs::assignments_in(&mut stored).try_for_each(|assignment| specs::take_out(db, assignment))?;
            let id = i64::try_from(operation.id)?;
            let row = (
                id,
                &operation.service,
                operation.is_running(),
                operation.encode_to_vec(),
                stored.encode_to_vec(),
            );
            db.execute("REPLACE INTO operations VALUES (?, ?, ?, ?, ?)", row)?;
            db.execute("UPDATE counters SET last_operation = max(last_operation, ?)", [id])?;
        }
    }
    Ok(())
}

/// Deletes what `writes` have pushed out.
fn prune(db: &Transaction, writes: &[Write], kept: Retention) -> Result<()> {
    db.execute("DELETE FROM events WHERE id <= (SELECT max(id) FROM events) - ?", [kept.events])?;
    for write in writes {
        let Write::Operation(record) = write else { continue };
        if !record.operation.is_running() {
            let (service, revisions) = (&record.operation.service, kept.revisions.max(1));
            let statement = "DELETE FROM revisions WHERE service = ?1 AND number <= (SELECT revision FROM services WHERE name = ?1) - ?2";
            db.execute(statement, (service, revisions))?;
            let statement = "DELETE FROM operations WHERE NOT running AND id <= (SELECT last_operation FROM counters) - ?";
            db.execute(statement, [kept.operations])?;
            specs::drop_unused(db, service)?;
        }
    }
    Ok(())
}
