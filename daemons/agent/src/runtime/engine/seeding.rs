//! Filling a new volume with what the image has at its path. The engine does the copying, so that owners
//! come out right in a user namespace too.

use std::{
    fs::{self, File},
    io::{self, Seek},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use http::Method;
use mcp_proto::{names::or_empty, spec::Volume};
use serde_json::json;
use tar::EntryType;
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use super::{
    Engine, PULL_PATIENCE,
    api::found,
    model::{self, Identified},
};
use crate::runtime::{InstanceId, Launch};

/// Where the folder that is to hold the volume is mounted.
const STAGE: &str = "/.mcp-seed";

impl Engine {
    /// A container that is never started. Its labels see to it that it is removed if the agent dies meanwhile.
    async fn create_stage(&self, launch: &Launch, folder: &Path) -> Result<InstanceId> {
        let image = launch.image_id.clone().unwrap_or_else(|| or_empty(launch.spec.image.as_ref()));
        let (name, user) = (launch.passing_name(), or_empty(launch.spec.user.as_ref()));
        let labels = model::labels(launch, &self.owner, "seeding");
        // Podman hides what the image has at a VOLUME until the first start. Only its own API can turn that off.
        let call = if self.podman_version().await?.is_some() {
            self.api.call(Method::POST, "/v4.0.0/libpod/containers/create", &[]).with_json(&json!({
                "name": name, "image": image, "command": ["none"], "user": user, "labels": labels,
                "mounts": [{ "type": "bind", "source": folder, "destination": STAGE }],
                "netns": { "nsmode": "none" }, "selinux_opts": ["disable"], "image_volume_mode": "ignore",
            }))
        } else {
            self.api.call(Method::POST, "/containers/create", &[("name", &name)]).with_json(&json!({
                "Image": image, "Cmd": ["none"], "User": user, "Labels": labels,
                "HostConfig": {
                    "Binds": [format!("{}:{STAGE}", folder.display())],
                    "NetworkMode": "none", "SecurityOpt": ["label=disable"],
                },
            }))
        };
        Ok(InstanceId(call.json::<Identified>().await?.id))
    }

    /// Makes the volume's folder, under another name first so that half a copy is never taken for it. Where the
    /// image has nothing at its path, it is empty and goes to the container's user.
    pub(crate) async fn seed(&self, launch: &Launch, volume: &Volume) -> Result<()> {
        let partial = volume.host.with_added_extension("mcp-seeding");
        let (parent, name) = partial.parent().zip(partial.file_name()).context("it has no name")?;
        let id = self.create_stage(launch, parent).await?;

        let copy = async {
            let mut spool = tokio::fs::File::from_std(tempfile::tempfile_in(parent)?);
            let source =
                self.on(Method::GET, &id, "/archive", &[("path", &volume.container.to_string_lossy())]);
            if let Some(mut archive) = found(source.reader().await)? {
                tokio::io::copy(&mut archive, &mut spool).await?;
                spool.flush().await?;
            }
            let (spool, into, name) =
                (spool.into_std().await, tempfile::tempfile_in(parent)?, name.to_owned());
            let (archive, is_blank) =
                tokio::task::spawn_blocking(move || renamed(spool, name.as_ref(), into)).await??;
            let target = self.on(
                Method::PUT,
                &id,
                "/archive",
                &[("path", STAGE), ("copyUIDGID", &is_blank.to_string())],
            );
            target
                .with_tar_stream(ReaderStream::new(tokio::fs::File::from_std(archive)))
                .allowing(PULL_PATIENCE)
                .done()
                .await
        };
        let copied = copy.await;
        copied.and(self.on(Method::DELETE, &id, "", &[("force", "1"), ("v", "1")]).done().await)?;
        Ok(fs::rename(&partial, &volume.host)?)
    }
}

/// The archive of one folder, with that folder called `name`. Also says whether it had to make up the folder.
fn renamed(mut source: File, name: &Path, into: File) -> Result<(File, bool)> {
    let under_name = |path: &Path| name.iter().chain(path.iter().skip(1)).collect::<std::path::PathBuf>();
    source.rewind()?;
    let (mut archive, mut copy, mut is_blank) = (tar::Archive::new(source), tar::Builder::new(into), true);
    for entry in archive.entries()? {
        let mut entry = entry?;
        let (mut header, path) = (entry.header().clone(), under_name(&entry.path()?));
        let kind = header.entry_type();
        if is_blank && kind == EntryType::Symlink {
            break;
        }
        ensure!(!is_blank || kind.is_dir(), "the image has a file there; mount that with `files`");
        is_blank = false;
        match entry.link_name()?.map(|target| target.into_owned()) {
            Some(target) if kind == EntryType::Link => {
                copy.append_link(&mut header, path, under_name(&target))?
            }
            Some(target) => copy.append_link(&mut header, path, target)?,
            None => copy.append_data(&mut header, path, &mut entry)?,
        }
    }
    if is_blank {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(EntryType::Directory);
        header.set_mode(0o755);
        header.set_size(0);
        header.set_mtime(jiff::Timestamp::now().as_second().unsigned_abs());
        copy.append_data(&mut header, name, io::empty())?;
    }
    let mut file = copy.into_inner()?;
    file.rewind()?;
    Ok((file, is_blank))
}
