//! Databases among a service's files: copying SQLite's consistently, and knowing those that can't be.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    os::unix::{ffi::OsStrExt, fs::FileExt},
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use rusqlite::{
    Connection, OpenFlags,
    backup::{Backup, StepResult},
};

/// What SQLite adds to a database's name for the files beside it. The last holds nothing that lasts.
pub const COMPANIONS: [&str; 3] = [WAL, "-journal", "-shm"];
const WAL: &str = "-wal";
const LOCK_PATIENCE: Duration = Duration::from_secs(10);

fn holds_at(file: &File, offset: u64, mark: &[u8]) -> bool {
    let mut bytes = vec![0; mark.len()];
    file.read_exact_at(&mut bytes, offset).is_ok() && bytes == mark
}

pub fn is_sqlite(file: &File) -> bool {
    holds_at(file, 0, b"SQLite format 3\0")
}

/// The name of the database that a file of this name would belong to.
pub fn accompanied(name: &OsStr) -> Option<&OsStr> {
    let stem = COMPANIONS.iter().find_map(|ending| name.as_bytes().strip_suffix(ending.as_bytes()));
    stem.map(OsStr::from_bytes)
}

/// Copies the database as it is in one transaction. No other handle on it may be closed meanwhile, since
/// that would drop this process's locks.
pub fn copy_sqlite(database: &Path, to: &Path) -> Result<()> {
    // On closing, a connection that can write deletes the WAL. That is right only for one that it made.
    let has_wal = Path::new(&OsString::from_iter([database.as_os_str(), WAL.as_ref()])).exists();
    let access = if has_wal { OpenFlags::SQLITE_OPEN_READ_ONLY } else { OpenFlags::SQLITE_OPEN_READ_WRITE };
    let source = Connection::open_with_flags(database, access | OpenFlags::SQLITE_OPEN_NOFOLLOW)?;
    // SQLite's own waiting looks too seldom to find a gap between a busy writer's transactions.
    source.busy_timeout(Duration::ZERO)?;
    let mut copy = Connection::open(to)?;
    copy.execute_batch("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")?;
    let (backup, began) = (Backup::new(&source, &mut copy)?, Instant::now());
    while backup.step(-1)? != StepResult::Done {
        ensure!(began.elapsed() < LOCK_PATIENCE, "it stays locked");
        sleep(Duration::from_micros(fastrand::u64(200..2000)));
    }
    Ok(())
}

/// The kind of database that this file is a sign of, if a copy made while it runs may not open.
pub fn fragile_kind(name: &OsStr, file: &File) -> Option<&'static str> {
    Some(match name.as_bytes() {
        b"PG_VERSION" => "PostgreSQL",
        b"ibdata1" | b"aria_log_control" => "MySQL or MariaDB",
        b"WiredTiger" => "MongoDB",
        b"data.mdb" => "LMDB",
        b"CURRENT" if holds_at(file, 0, b"MANIFEST-") => "LevelDB or RocksDB",
        _ if holds_at(file, 16, &0xED0C_DAED_u32.to_le_bytes()) => "Bolt",
        _ => return None,
    })
}
