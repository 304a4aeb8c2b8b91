//! The database as bare rows, by table and rowid, for the store on etcd.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use mcp_chassis::database::image_of;
use mcp_proto::{
    files,
    store::{Cell, Row, cell},
};
use rusqlite::{
    Transaction, params_from_iter,
    types::{Value, ValueRef},
};

use super::{Sqlite, load::rows, save};
use crate::{
    model::records::Write,
    store::{CommitError, Version},
};

/// What a database is to etcd.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Standing {
    /// A copy of etcd's state, which no master may change by itself.
    pub is_replica: bool,
    pub lineage: u64,
    pub version: Version,
}

impl Standing {
    /// It follows the clock, so that one from an old backup outranks all that came between.
    pub fn next_lineage(self) -> u64 {
        Timestamp::now().as_millisecond().unsigned_abs().max(self.lineage + 1)
    }
}

pub fn standing(db: &Transaction) -> Result<Standing> {
    let query = "SELECT is_replica, lineage, version FROM standing, counters";
    let (is_replica, lineage, version): (_, i64, _) = db.query_row(query, [], |row| row.try_into())?;
    Ok(Standing { is_replica, lineage: lineage.unsigned_abs(), version: Version(version) })
}

fn tables(db: &Transaction) -> Result<Vec<String>> {
    let query = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT LIKE 'sqlite%' AND name != 'standing'";
    rows(db, query, [], |row| Ok(row.get(0)?))
}

/// Of a row whose first column is its rowid.
fn cells(row: &rusqlite::Row) -> Result<Vec<Cell>> {
    let cell = |column| {
        let value = match row.get_ref(column)? {
            ValueRef::Null => None,
            ValueRef::Integer(number) => Some(cell::Value::Integer(number)),
            text @ ValueRef::Text(_) => Some(cell::Value::Text(text.as_str()?.into())),
            ValueRef::Blob(bytes) => Some(cell::Value::Blob(bytes.into())),
            ValueRef::Real(_) => bail!("no table has a fraction"),
        };
        Ok(Cell { value })
    };
    (1..row.as_ref().column_count()).map(cell).collect()
}

fn value(cell: Cell) -> Value {
    match cell.value {
        None => Value::Null,
        Some(cell::Value::Integer(number)) => number.into(),
        Some(cell::Value::Text(text)) => text.into(),
        Some(cell::Value::Blob(bytes)) => bytes.into(),
    }
}

/// The rows come in no order, so references are checked at the end.
fn write(db: &Transaction, mut changed: Vec<Row>) -> Result<()> {
    db.pragma_update(None, "defer_foreign_keys", true)?;
    for table in tables(db)? {
        let columns =
            rows(db, "SELECT name FROM pragma_table_info(?)", [&table], |row| Ok(row.get::<_, String>(0)?))?;
        let (names, marks) = (columns.join(", "), ", ?".repeat(columns.len()));
        for Row { id, cells, .. } in changed.extract_if(.., |row| row.table == table) {
            let statement = match cells.is_empty() {
                true => format!("DELETE FROM {table} WHERE rowid = ?"),
                false => format!("REPLACE INTO {table} (rowid, {names}) VALUES (?{marks})"),
            };
            let values = [id.into()].into_iter().chain(cells.into_iter().map(value));
            db.prepare_cached(&statement)?.execute(params_from_iter(values))?;
        }
    }
    ensure!(changed.is_empty(), "etcd has a table that this release does not know");
    Ok(db.execute("DELETE FROM temp.touched", []).map(drop)?)
}

impl Sqlite {
    pub async fn standing(&self) -> Result<Standing> {
        self.database.transact(standing).await
    }

    /// Makes it a state of its own, which outranks every earlier one.
    pub async fn begin_lineage(&self) -> Result<()> {
        let begin = |db: &Transaction| {
            let lineage = standing(db)?.next_lineage().cast_signed();
            Ok(db.execute("UPDATE standing SET is_replica = 0, lineage = ?", [lineage]).map(drop)?)
        };
        self.database.transact(begin).await
    }

    /// It must precede the calls below.
    pub async fn track_changes(&self) -> Result<()> {
        let track = |db: &Transaction| {
            // Without this, a row that REPLACE deletes fires no trigger.
            db.execute_batch(
                "PRAGMA recursive_triggers = ON; CREATE TEMP TABLE touched (name TEXT, id INTEGER)",
            )?;
            for table in tables(db)? {
                for (event, row) in [("INSERT", "new"), ("UPDATE", "new"), ("DELETE", "old")] {
                    db.execute_batch(&format!(
                        "CREATE TEMP TRIGGER {table}_{event} AFTER {event} ON main.{table}
                         BEGIN INSERT INTO touched VALUES ('{table}', {row}.rowid); END"
                    ))?;
                }
            }
            Ok(())
        };
        self.database.transact(track).await
    }

    /// The rows that committing `writes` would change. It changes nothing.
    pub async fn rehearse(&self, expected: Version, writes: Vec<Write>) -> Result<Vec<Row>, CommitError> {
        let retention = self.retention;
        let rehearsal = self.database.transact(move |db| {
            db.execute_batch("SAVEPOINT rehearsal")?;
            if !save::commit(db, expected, &writes, retention)? {
                return Ok(Err(CommitError::Conflict));
            }
            let changed = rows(db, "SELECT DISTINCT name, id FROM temp.touched", [], |touched| {
                let (table, id): (String, i64) = touched.try_into()?;
                let found = rows(db, &format!("SELECT rowid, * FROM {table} WHERE rowid = ?"), [id], cells)?;
                Ok(Row { table, id, cells: found.concat() })
            })?;
            db.execute_batch("ROLLBACK TO rehearsal")?;
            Ok(Ok(changed))
        });
        rehearsal.await.context("cannot write the master's database").map_err(CommitError::Failed)?
    }

    pub async fn all_rows(&self) -> Result<Vec<Row>> {
        let read = |db: &Transaction| {
            let mut all = Vec::new();
            for table in tables(db)? {
                let read = |row: &rusqlite::Row| {
                    Ok(Row { table: table.clone(), id: row.get(0)?, cells: cells(row)? })
                };
                all.extend(rows(db, &format!("SELECT rowid, * FROM {table}"), [], read)?);
            }
            Ok(all)
        };
        self.database.transact(read).await
    }

    pub async fn change_rows(&self, expected: Standing, changed: Vec<Row>) -> Result<()> {
        let change = move |db: &Transaction| {
            ensure!(standing(db)? == expected, "it has changed meanwhile");
            write(db, changed)
        };
        self.database.transact(change).await.context("cannot write the master's database")
    }

    /// Makes it a replica that has these rows and no others.
    pub async fn replace_rows(&self, lineage: u64, all: Vec<Row>) -> Result<()> {
        let replace = move |db: &Transaction| {
            db.pragma_update(None, "defer_foreign_keys", true)?;
            tables(db)?
                .iter()
                .try_for_each(|table| db.execute(&format!("DELETE FROM {table}"), []).map(drop))?;
            db.execute("UPDATE standing SET is_replica = 1, lineage = ?", [lineage.cast_signed()])?;
            write(db, all)
        };
        self.database.transact(replace).await.context("cannot write the master's database")
    }

    /// Beside it, and named for the occasion.
    pub async fn keep_copy(&self, occasion: &str) -> Result<PathBuf> {
        let (now, path) = (self.standing().await?, &self.path);
        let copy = path.with_added_extension(format!("{occasion}-{}-{}", now.lineage, now.version.0));
        let path = path.clone();
        let write = move || files::write_atomically(&copy, image_of(&path)?, files::PRIVATE).map(|()| copy);
        tokio::task::spawn_blocking(write).await?
    }
}
