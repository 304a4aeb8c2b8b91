//! The database's formats. Times are Unix milliseconds, and blobs are protobuf messages.

use anyhow::Result;
use mcp_chassis::database::Migration;
use mcp_proto::{
    store::{self, progress::Work},
    v1::{self, Effect, OperationKind, Outcome},
};
use prost::Message;
use rusqlite::Transaction;

use super::{
    load::{decoded, rows},
    specs,
};
use crate::model::rollout::Stage;

pub const MIGRATIONS: &[Migration] = &[
    Migration::sql(FIRST),
    Migration { sql: SECOND, rewrite: to_second },
    Migration::sql(THIRD),
    Migration::sql(FOURTH),
    Migration::sql(FIFTH),
];

const FIRST: &str = "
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
";

const SECOND: &str = "
    CREATE TABLE specs (
        service TEXT NOT NULL,
        digest TEXT NOT NULL,
        spec BLOB NOT NULL, -- mcp.v1.ServiceSpec
        PRIMARY KEY (service, digest)
    ) STRICT;
    ALTER TABLE revisions ADD COLUMN digest TEXT NOT NULL DEFAULT '';
    ALTER TABLE revisions ADD COLUMN origin TEXT NOT NULL DEFAULT '';
    ALTER TABLE placements ADD COLUMN digest TEXT NOT NULL DEFAULT '';
    ALTER TABLE operations RENAME COLUMN rollout TO progress; -- mcp.store.v1.Progress
    ALTER TABLE identities ADD COLUMN services TEXT NOT NULL DEFAULT ''; -- separated by spaces
    CREATE TABLE audit (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        time INTEGER NOT NULL,
        user TEXT NOT NULL,
        service TEXT NOT NULL,
        node TEXT NOT NULL,
        text TEXT NOT NULL,
        node_id INTEGER, -- of a direct action, its node's own id for it
        UNIQUE (node, node_id)
    ) STRICT;
    CREATE TABLE alerts (
        board BLOB NOT NULL, -- mcp.store.v1.AlertBoard
        silences BLOB NOT NULL -- mcp.v1.SilenceList
    ) STRICT;
    INSERT INTO alerts VALUES (x'', x'');
    CREATE TABLE counters (version INTEGER NOT NULL, last_operation INTEGER NOT NULL) STRICT;
    INSERT INTO counters SELECT 0, coalesce(max(id), 0) FROM operations;
";

const THIRD: &str =
    "ALTER TABLE nodes ADD COLUMN labels BLOB NOT NULL DEFAULT x''; -- mcp.store.v1.NodeLabels";

const FOURTH: &str =
    "CREATE TABLE peers (node TEXT PRIMARY KEY, peer BLOB NOT NULL) STRICT; -- mcp.store.v1.Peer";

const FIFTH: &str = "
    CREATE TABLE masters (name TEXT PRIMARY KEY, master BLOB NOT NULL) STRICT; -- mcp.store.v1.Master
    CREATE TABLE standing (is_replica INTEGER NOT NULL, lineage INTEGER NOT NULL) STRICT; -- not in etcd
    INSERT INTO standing VALUES (0, 0);
";

const _: () =
    assert!(MIGRATIONS.len() == 5, "etcd holds rows of format 5, so a new format must migrate those too");

/// Takes the specs out of the rows that held them, and gives operations their stage and effect. The audit log
/// begins with the events that name a caller.
fn to_second(db: &Transaction) -> Result<()> {
    for row in rows(db, "SELECT rowid FROM revisions", [], |row| Ok(row.get::<_, i64>(0)?))? {
        let query = "SELECT service, spec FROM revisions WHERE rowid = ?";
        let (service, spec): (String, Vec<u8>) = db.query_row(query, [row], |row| row.try_into())?;
        db.execute(
            "UPDATE revisions SET digest = ? WHERE rowid = ?",
            (specs::keep(db, &service, &spec)?, row),
        )?;
    }
    db.execute("ALTER TABLE revisions DROP COLUMN spec", [])?;

    let placement = |row: &rusqlite::Row| {
        Ok((row.get::<_, i64>(0)?, decoded::<store::Assignment>(row, 1)?.unwrap_or_default()))
    };
    for (row, mut assignment) in rows(db, "SELECT rowid, assignment FROM placements", [], placement)? {
        specs::take_out(db, &mut assignment)?;
        let values = (assignment.encode_to_vec(), assignment.spec_digest, row);
        db.execute("UPDATE placements SET assignment = ?, digest = ? WHERE rowid = ?", values)?;
    }

    let event =
        |row: &rusqlite::Row| Ok((row.get::<_, i64>(0)?, decoded::<v1::Event>(row, 1)?.unwrap_or_default()));
    for (time, event) in rows(db, "SELECT time, event FROM events ORDER BY id", [], event)? {
        if !event.caller.is_empty() {
            super::save::audit(db, time, &event)?;
        }
    }

    let both =
        |row: &rusqlite::Row| Ok((decoded::<v1::Operation>(row, 0)?, decoded::<store::Rollout>(row, 1)?));
    for (operation, rollout) in rows(db, "SELECT operation, progress FROM operations", [], both)? {
        let mut operation = operation.unwrap_or_default();
        let mut progress = with_progress(&mut operation, rollout.unwrap_or_default());
        specs::assignments_in(&mut progress).try_for_each(|assignment| specs::take_out(db, assignment))?;
        let values = (operation.encode_to_vec(), progress.encode_to_vec(), operation.id.cast_signed());
        db.execute("UPDATE operations SET operation = ?, progress = ? WHERE id = ?", values)?;
    }
    Ok(())
}

/// Format 1 listed an operation's nodes in one text, and marked its conclusion by a step with its own name.
fn with_progress(operation: &mut v1::Operation, mut rollout: store::Rollout) -> store::Progress {
    let kind = operation.kind();
    operation.nodes = operation.node.split(", ").filter(|it| !it.is_empty()).map(Into::into).collect();
    let conclusion =
        operation.step(&kind.to_string()).map(v1::Step::outcome).filter(|it| *it != Outcome::Running);
    operation.set_effect(match conclusion {
        Some(Outcome::Ok) => Effect::Applied,
        _ if matches!(kind, OperationKind::Stop | OperationKind::Undeploy) => Effect::Applied,
        None if kind != OperationKind::Restore => Effect::Unchanged,
        _ => Effect::Unknown,
    });
    let abort =
        if std::mem::take(&mut rollout.cancelled) { "it was cancelled".into() } else { String::new() };
    let stage = match rollout.r#move.as_mut().map(|it| std::mem::take(&mut it.stage)) {
        _ if conclusion.is_some() => Stage::Finishing,
        stage => stage.and_then(|it| it.parse().ok()).unwrap_or(Stage::Applying),
    };
    if let Some(movement) = &mut rollout.r#move {
        // Format 1 counted generations from one, so this outranks whatever the source has.
        let generation = jiff::Timestamp::now().as_microsecond().unsigned_abs();
        let (service, moved_to) = (operation.service.clone(), operation.node.clone());
        movement.release =
            Some(store::Assignment { service, generation, moved_to, sets_aside: true, ..Default::default() });
        // The source is stopped under the trial's generation.
        let trials = rollout.legs.iter_mut().flat_map(|leg| leg.trial.as_mut()?.assignment.as_mut());
        trials.filter(|_| stage == Stage::Checking).for_each(|trial| trial.generation = generation - 1);
    }
    let work = match kind {
        _ if !operation.is_running() || kind == OperationKind::Restore => None,
        OperationKind::Snapshot => Some(Work::Snapshot(store::Snapshot { node: operation.node.clone() })),
        _ => Some(Work::Rollout(store::Rollout { stage: stage.to_string(), ..rollout })),
    };
    store::Progress { abort, work }
}
