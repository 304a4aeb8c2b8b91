//! SQLite, in WAL mode, with numbered migrations, off the async threads.

use std::{
    fs::{File, TryLockError},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use mcp_proto::files;
use rusqlite::{Connection, MAIN_DB, OpenFlags, Transaction};
use rusqlite_migration::{HookError, M, Migrations};

/// Takes the lock even if its last holder panicked, so that one failed task does not end the others.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone, Copy)]
pub struct Migration {
    pub sql: &'static str,
    /// Runs after `sql`, for what SQL can't do.
    pub rewrite: fn(&Transaction) -> anyhow::Result<()>,
}

impl Migration {
    pub const fn sql(sql: &'static str) -> Self {
        Self { sql, rewrite: |_| Ok(()) }
    }
}

#[derive(Clone)]
pub struct Database {
    connection: Arc<Mutex<Connection>>,
    _sole_owner: Arc<Claim>,
}

/// Keeps every other daemon from a database until it is dropped.
pub struct Claim(File);

impl Drop for Claim {
    fn drop(&mut self) {
        // Closing is not enough: a child that another thread is starting has a copy of the file until its exec.
        let _ = self.0.unlock();
    }
}

fn create_private(path: &Path) -> anyhow::Result<File> {
    let opened = File::options().create(true).append(true).mode(files::PRIVATE).open(path);
    opened.with_context(|| format!("cannot open {}", path.display()))
}

impl Database {
    pub fn claim(path: &Path) -> anyhow::Result<Claim> {
        path.parent().map(files::create_private_dir).transpose()?;
        let claim = create_private(&path.with_added_extension("lock"))?;
        match claim.try_lock() {
            Ok(()) => Ok(Claim(claim)),
            Err(TryLockError::WouldBlock) => {
                bail!("another daemon is using {}; stop it first", path.display())
            }
            Err(TryLockError::Error(error)) => bail!("cannot lock {}: {error}", path.display()),
        }
    }

    /// `migrations` is only ever appended to: a database records how many it has had.
    pub fn open(path: &Path, migrations: &[Migration]) -> anyhow::Result<Self> {
        let sole_owner = Self::claim(path)?;
        create_private(path)?;
        let connection = connect(path, migrations)
            .with_context(|| format!("cannot open the database {}", path.display()))?;
        Ok(Self { connection: Arc::new(Mutex::new(connection)), _sole_owner: Arc::new(sole_owner) })
    }

    /// All of `work` is on disk when this returns, or none of it.
    pub async fn transact<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Transaction) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let connection = self.connection.clone();
        let run = move || {
            let mut connection = lock(&connection);
            let transaction = connection.transaction()?;
            let value = work(&transaction)?;
            transaction.commit()?;
            Ok(value)
        };
        tokio::task::spawn_blocking(run).await?
    }
}

fn version_of(connection: &Connection, migrations: &[Migration]) -> anyhow::Result<usize> {
    let version: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    ensure!(version as usize <= migrations.len(), "a newer release wrote it; run that release");
    Ok(version as usize)
}

/// The whole database at one moment, as the bytes of a file, while its daemon may be writing to it.
pub fn image_of(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    connection.busy_timeout(Duration::from_secs(5))?;
    connection.execute_batch("BEGIN")?;
    connection.query_row("SELECT count(*) FROM sqlite_schema", [], |_| Ok(()))?;
    let mut image = connection.serialize(MAIN_DB)?.to_vec();
    // These two bytes say whether it needs a write-ahead log beside it, which an image does not.
    image.get_mut(18..20).context("it is empty")?.fill(1);
    Ok(image)
}

/// Fails unless the image is whole, and one that this release can open.
pub fn check_image(image: &[u8], migrations: &[Migration]) -> anyhow::Result<()> {
    let mut connection = Connection::open_in_memory()?;
    connection.deserialize_read_exact(MAIN_DB, image, image.len(), true)?;
    let verdict: String = connection.pragma_query_value(None, "integrity_check", |row| row.get(0))?;
    ensure!(verdict == "ok", "its database is damaged: {verdict}");
    version_of(&connection, migrations).map(drop)
}

fn connect(path: &Path, migrations: &[Migration]) -> anyhow::Result<Connection> {
    let mut connection = Connection::open(path)?;
    connection.busy_timeout(Duration::from_secs(5))?;
    let version = version_of(&connection, migrations)?;
    if (1..migrations.len()).contains(&version) {
        let backup = path.with_added_extension(format!("v{version}.bak"));
        files::write_atomically(&backup, &*connection.serialize(MAIN_DB)?, files::PRIVATE)?;
    }
    connection.pragma_update(None, "journal_mode", "WAL")?;
    connection.pragma_update(None, "synchronous", "FULL")?;
    connection.pragma_update(None, "foreign_keys", true)?;
    // In KiB. Daemons read from memory, and the kernel caches the file too.
    connection.pragma_update(None, "cache_size", -256)?;
    let step = |&Migration { sql, rewrite }| {
        M::up_with_hook(sql, move |db: &Transaction| {
            rewrite(db).map_err(|error| HookError::Hook(format!("{error:#}")))
        })
    };
    Migrations::from_iter(migrations.iter().map(step)).to_latest(&mut connection)?;
    Ok(connection)
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEPS: [Migration; 2] =
        [Migration::sql("CREATE TABLE a (x)"), Migration::sql("CREATE TABLE b (x)")];

    fn refusal(path: &Path, migrations: &[Migration]) -> String {
        format!("{:#}", Database::open(path, migrations).err().unwrap())
    }

    #[test]
    fn a_migration_is_preceded_by_a_backup_and_one_that_fails_changes_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("state.db");
        drop(Database::open(&path, &STEPS[..1]).unwrap());
        let before = image_of(&path).unwrap();
        assert!(
            refusal(&path, &[STEPS[0], Migration::sql("CREATE TABLE b (x); nonsense")]).contains("nonsense")
        );
        assert_eq!(image_of(&path).unwrap(), before);

        drop(Database::open(&path, &STEPS).unwrap());
        assert_eq!(image_of(&dir.path().join("state.db.v1.bak")).unwrap(), before);
    }

    #[test]
    fn a_database_is_refused_while_in_use_and_when_a_newer_release_wrote_it() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("state.db");
        let first = Database::open(&path, &STEPS).unwrap();
        assert!(refusal(&path, &STEPS).contains("another daemon"));
        drop(first);
        assert!(refusal(&path, &STEPS[..1]).contains("a newer release"));
        assert!(Database::open(&path, &STEPS).is_ok());
    }

    #[test]
    fn a_claim_ends_although_a_child_has_a_copy_of_its_file() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("state.db");
        let claim = Database::claim(&path).unwrap();
        let _as_after_a_fork = claim.0.try_clone().unwrap();
        drop(claim);
        assert!(Database::open(&path, &STEPS).is_ok());
    }
}
