//! What must be on the node's disk before a component starts: its folders, its files and its secrets.

use std::{
    collections::BTreeSet,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use mcp_proto::spec::is_named_as_a_file;
use mcp_proto::{
    files,
    names::{SecretName, ServiceName},
    spec::{ComponentSpec, Volume},
    store::ComponentRecord,
};

use crate::{
    config::FILES_FOLDER, host::Host, machine::mounts::MadeFolders, runtime::Launch, store::ServiceRecord,
};

fn of_service(host: &Host, service: &ServiceName) -> PathBuf {
    host.config.database.beside(FILES_FOLDER).join(service.as_str())
}

/// An instance has its own, so that a replacement's files never change under the one that it replaces.
fn of_instance(host: &Host, launch: &Launch) -> PathBuf {
    of_service(host, &launch.service).join(&launch.fingerprint)
}

/// Those of its `files` and then of its `secret_files`.
pub fn mounts(host: &Host, launch: &Launch) -> Vec<Volume> {
    let paths = launch.spec.files.keys().chain(launch.spec.secret_files.keys());
    let mount = |(index, path): (usize, &String)| Volume {
        host: of_instance(host, launch).join(index.to_string()),
        container: path.into(),
        options: vec!["ro".into(), "z".into()],
    };
    paths.enumerate().map(mount).collect()
}

pub fn secret<'a>(record: &'a ComponentRecord, name: &SecretName) -> Result<&'a [u8]> {
    let secret = record.secrets.get(name.as_str());
    Ok(&secret
        .with_context(|| format!("this node was not given the secret {name}; deploy through the master"))?
        .value)
}

pub fn is_a_file(volume: &Volume) -> bool {
    is_named_as_a_file(&volume.host) || is_named_as_a_file(&volume.container)
}

/// A volume that is missing is made as a folder, so one that is meant to be a file must be there already.
pub fn check(spec: &ComponentSpec, launch: &Launch) -> Result<()> {
    for (written, real) in spec.volumes.iter().zip(&launch.spec.volumes) {
        if is_a_file(written) && real.host.try_exists().is_ok_and(|is| !is) {
            bail!(
                "the volume {written} looks like a file, and the node has no {}; put it there with `mcp push`, or ship it \
                 with the definition under `files`. If it is meant to be a folder, make it there first",
                real.host.display()
            );
        }
    }
    Ok(())
}

/// `spec` is as the definition has it, and `launch` is what was planned from it.
pub async fn provide(
    host: &Host,
    holding: &ServiceRecord,
    spec: &ComponentSpec,
    launch: &Launch,
    made: &mut MadeFolders,
) -> Result<()> {
    check(spec, launch)?;
    made.ensure(&launch.data_folder)?;
    for (written, real) in spec.volumes.iter().zip(&launch.spec.volumes) {
        if written.is_named() && !real.host.exists() {
            host.engine()?
                .seed(launch, real)
                .await
                .with_context(|| format!("cannot fill the volume {written} from the image"))?;
            made.note(&real.host);
        }
        made.ensure(&real.host)?;
    }
    write_files(host, holding.component(&spec.name), launch).context("cannot write its files")
}

/// Any user in the container may read them. On the node, the folders above keep everyone else out.
fn write_files(host: &Host, record: &ComponentRecord, launch: &Launch) -> Result<()> {
    let (folder, spec) = (of_instance(host, launch), &launch.spec);
    if folder.exists() || (spec.files.is_empty() && spec.secret_files.is_empty()) {
        return Ok(());
    }
    let partial = folder.with_added_extension("partial");
    files::create_private_dir(&partial)?;
    let place = |index: usize| partial.join(index.to_string());
    for (index, mounted) in spec.files.values().enumerate() {
        if mounted.entries.is_empty() {
            open_folders(&place(index), &partial)?;
        }
        for (name, file) in &mounted.entries {
            let path = if name.is_empty() { place(index) } else { place(index).join(name) };
            path.parent().map(|parent| open_folders(parent, &partial)).transpose()?;
            files::write_atomically(&path, &file.data, if file.executable { 0o555 } else { 0o444 })?;
        }
    }
    for (index, name) in spec.secret_files.values().enumerate() {
        files::write_atomically(&place(spec.files.len() + index), secret(record, name)?, 0o444)?;
    }
    Ok(fs::rename(&partial, &folder)?)
}

/// Whatever the agent's umask.
fn open_folders(folder: &Path, below: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    let mut made = folder.ancestors().take_while(|it| *it != below);
    Ok(made.try_for_each(|it| fs::set_permissions(it, Permissions::from_mode(0o755)))?)
}

/// Deletes the files of every instance but those with these fingerprints.
pub fn discard_others(host: &Host, service: &ServiceName, kept: &BTreeSet<String>) {
    let folder = of_service(host, service);
    for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
        if !kept.contains(&*entry.file_name().to_string_lossy()) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
    let _ = fs::remove_dir(folder);
}
