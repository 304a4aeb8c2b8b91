//! The master's own backup: one tar file with the configuration, the database and the keys.

use std::{
    collections::BTreeMap,
    fs,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use mcp_chassis::database;
use mcp_proto::{files::PRIVATE, spec::digest};

use super::{keys, sqlite};
use crate::config::MasterConfig;

/// Its name in a snapshot.
pub const FILE: &str = "backup.tar";
pub const CONFIG: &str = "mcp-master.toml";
/// The digest of every other file, by name. It comes last.
const DIGESTS: &str = "digests.json";
pub const DATABASE: &str = "master.db";

/// By its name in a backup, where each file other than the configuration belongs.
pub fn places(config: &MasterConfig) -> BTreeMap<String, PathBuf> {
    let own = [
        (DATABASE, &config.database.path),
        ("tls.pem", &config.server.tls_cert),
        ("tls.key", &config.server.tls_key),
    ];
    let keys = keys::FILES.map(|name| (format!("keys/{name}"), config.keys_folder().join(name)));
    let outside = [
        ("outside/ca.pem", config.master.ca_cert.as_ref()),
        ("outside/service.token", config.master.service_token_path.as_ref()),
        ("outside/etcd-ca.pem", config.store.ca_cert.as_ref()),
        ("outside/etcd.pem", config.store.tls_cert.as_ref()),
        ("outside/etcd.key", config.store.tls_key.as_ref()),
        ("outside/issuer.pem", config.mcias.as_ref().map(|mcias| &mcias.public_key)),
    ];
    let outside = outside.into_iter().filter_map(|(name, path)| Some((name, path?)));
    own.into_iter().chain(outside).map(|(name, path)| (name.to_owned(), path.clone())).chain(keys).collect()
}

/// The master may be running.
pub fn pack(places: BTreeMap<String, PathBuf>, config_file: &Path) -> Result<Vec<u8>> {
    let mut contents = BTreeMap::new();
    for (name, path) in places.into_iter().chain([(CONFIG.into(), config_file.into())]) {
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
    Ok(archive.into_inner()?)
}

fn digests(contents: &BTreeMap<String, Vec<u8>>) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec(&BTreeMap::from_iter(contents.iter().map(|(name, bytes)| (name, digest(bytes)))))?)
}

pub fn unpack(from: impl Read) -> Result<BTreeMap<String, Vec<u8>>> {
    let mut contents = BTreeMap::new();
    for entry in tar::Archive::new(from).entries()? {
        let (mut entry, mut bytes) = (entry?, Vec::new());
        ensure!(entry.read_to_end(&mut bytes)? as u64 == entry.size(), "it is cut short");
        contents.insert(entry.path()?.to_string_lossy().into_owned(), bytes);
    }
    let listed = contents.remove(DIGESTS).context("it is cut short, or is not a master's backup")?;
    ensure!(listed == digests(&contents)?, "it is damaged");
    sqlite::check_image(contents.get(DATABASE).context("it has no database")?)?;
    Ok(contents)
}
