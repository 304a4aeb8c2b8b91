//! `mcp-master backup` and `restore`: one tar file with the configuration, the database and the keys.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use mcp_chassis::database::{self, Database};
use mcp_proto::{
    files::{self, PRIVATE},
    spec::digest,
};

use crate::{
    config::MasterConfig,
    model::records::Write,
    plan::machine,
    store::{
        CommitError, Retention, Store, keys,
        sqlite::{self, Sqlite},
    },
};

const CONFIG: &str = "mcp-master.toml";
/// The digest of every other file, by name. It comes last.
const DIGESTS: &str = "digests.json";
const DATABASE: &str = "master.db";

/// By its name in a backup, where each file other than the configuration belongs.
fn places(config: &MasterConfig) -> BTreeMap<String, PathBuf> {
    let own = [
        (DATABASE, &config.database.path),
        ("tls.pem", &config.server.tls_cert),
        ("tls.key", &config.server.tls_key),
    ];
    let keys = keys::FILES.map(|name| (format!("keys/{name}"), config.keys_folder().join(name)));
    let outside = [
        ("outside/ca.pem", config.master.ca_cert.as_ref()),
        ("outside/service.token", config.master.service_token_path.as_ref()),
        ("outside/issuer.pem", config.mcias.as_ref().map(|mcias| &mcias.public_key)),
    ];
    let outside = outside.into_iter().filter_map(|(name, path)| Some((name, path?)));
    own.into_iter().chain(outside).map(|(name, path)| (name.to_owned(), path.clone())).chain(keys).collect()
}

/// The master may be running.
pub fn back_up(config_file: &Path, to: &Path) -> Result<()> {
    let config = MasterConfig::load(config_file)?;
    let mut contents = BTreeMap::new();
    for (name, path) in places(&config).into_iter().chain([(CONFIG.into(), config_file.into())]) {
        let bytes = if name == DATABASE { database::image_of(&path) } else { Ok(fs::read(&path)?) };
        contents.insert(name, bytes.with_context(|| format!("cannot read {}", path.display()))?);
    }
    let (mut archive, listed) = (tar::Builder::new(Vec::new()), digests(&contents)?);
    for (name, bytes) in contents.into_iter().chain([(DIGESTS.into(), listed)]) {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(PRIVATE);
        header.set_mtime(jiff::Timestamp::now().as_second().unsigned_abs());
        archive.append_data(&mut header, name, &bytes[..])?;
    }
    files::write_atomically(to, archive.into_inner()?, PRIVATE)?;
    eprintln!("Wrote {}. It holds the fleet's keys: keep it as safe as the master.", to.display());
    Ok(())
}

fn digests(contents: &BTreeMap<String, Vec<u8>>) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec(&BTreeMap::from_iter(contents.iter().map(|(name, bytes)| (name, digest(bytes)))))?)
}

fn unpack(from: &Path) -> Result<BTreeMap<String, Vec<u8>>> {
    let mut contents = BTreeMap::new();
    for entry in tar::Archive::new(File::open(from)?).entries()? {
        let (mut entry, mut bytes) = (entry?, Vec::new());
        ensure!(entry.read_to_end(&mut bytes)? as u64 == entry.size(), "it is cut short");
        contents.insert(entry.path()?.to_string_lossy().into_owned(), bytes);
    }
    let listed = contents.remove(DIGESTS).context("it is cut short, or is not a master's backup")?;
    ensure!(listed == digests(&contents)?, "it is damaged");
    sqlite::check_image(contents.get(DATABASE).context("it has no database")?)?;
    Ok(contents)
}

/// Checks the whole backup first. What it replaces is kept beside the new, and never deleted.
pub async fn restore(config_file: &Path, from: &Path) -> Result<()> {
    let contents = unpack(from).with_context(|| format!("cannot restore from {}", from.display()))?;
    if let Some(text) = contents.get(CONFIG).filter(|_| !config_file.exists()) {
        files::write_atomically(config_file, text, files::PUBLIC)?;
    }
    let config = MasterConfig::load(config_file)?;
    let stopped = Database::claim(&config.database.path)?;
    files::create_private_dir(&config.keys_folder())?;
    let aside = format!("before-restore-{}", jiff::Timestamp::now().as_millisecond());
    // The configuration may name an outside file that the one in the backup did not.
    for (name, path, bytes) in
        places(&config).iter().filter_map(|(name, path)| Some((name, path, contents.get(name)?)))
    {
        // A database's log belongs to it, and would corrupt another.
        for suffix in ["", "-wal", "-shm"] {
            let [old, kept] = [path.clone(), path.with_added_extension(&aside)]
                .map(|it| PathBuf::from(format!("{}{suffix}", it.display())));
            if old.exists() && (name == DATABASE || fs::read(&old)? != *bytes) {
                fs::rename(&old, &kept).with_context(|| format!("cannot set {} aside", old.display()))?;
            }
        }
        files::write_atomically(path, bytes, PRIVATE)?;
    }
    drop(stopped);
    abandon_operations(&config).await?;
    eprintln!("Restored. Any file that it replaced now ends in .{aside}. Start the master.");
    Ok(())
}

/// Those that the backup caught under way have ended since. Taken up again, they would act on an old record.
async fn abandon_operations(config: &MasterConfig) -> Result<()> {
    let store = Sqlite::open(&config.database.path, Retention::of(config))?;
    let loaded = store.load().await?;
    let abandon = |write: &Write| match write {
        Write::Operation(record) => machine::abandon(record, jiff::Timestamp::now()),
        _ => Vec::new(),
    };
    match store.commit(loaded.version, loaded.state.iter().flat_map(abandon).collect()).await {
        Ok(_) => Ok(()),
        Err(CommitError::Failed(error)) => Err(error),
        Err(CommitError::Conflict) => {
            anyhow::bail!("a master has written to the database; stop it, and restore again")
        }
    }
}
