//! Filling a new volume with what the image has at its path. The engine does the writing, so that owners
//! come out right in a user namespace too.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Seek},
    os::unix::fs::FileExt,
    path::{Component, Path, PathBuf},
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
    model::{self, Identified},
    users,
};
use crate::runtime::{InstanceId, Launch, Purpose};

/// Where the folder that is to hold the volume is mounted.
const STAGE: &str = "/.mcp-seed";
const MOST_LINKS: usize = 40;

impl Engine {
    /// Makes the volume's folder, under another name first so that half a copy is never taken for it. Where the
    /// image has nothing at its path, it is empty and goes to the container's user.
    pub(crate) async fn seed(&self, launch: &Launch, volume: &Volume) -> Result<()> {
        let partial = volume.host.with_added_extension("mcp-seeding");
        let (parent, name) = partial.parent().zip(partial.file_name()).context("it has no name")?;
        // It is never started. Its labels see to it that it is removed if the agent dies meanwhile.
        let request = json!({
            "Image": launch.image_id.clone().unwrap_or_else(|| or_empty(launch.spec.image.as_ref())),
            "Cmd": ["none"],
            "User": or_empty(launch.spec.user.as_ref()),
            "Labels": model::labels(launch, &self.owner, Purpose::Seeding),
            "HostConfig": {
                "Binds": [format!("{}:{STAGE}", parent.display())],
                "NetworkMode": "none",
                "SecurityOpt": ["label=disable"],
            },
        });
        let call = self.api.call(Method::POST, "/containers/create", &[("name", &launch.passing_name())]);
        let id = InstanceId(call.with_json(&request).json::<Identified>().await?.id);

        let copy = async {
            // Asked for one folder, podman would hide what is under a VOLUME, and change every owner.
            let mut whole =
                self.on(Method::GET, &id, "/export", &[]).allowing(PULL_PATIENCE).reader().await?;
            let mut spool = tokio::fs::File::from_std(tempfile::tempfile_in(parent)?);
            tokio::io::copy(&mut whole, &mut spool).await?;
            spool.flush().await?;
            let (spool, into) = (spool.into_std().await, tempfile::tempfile_in(parent)?);
            let (path, name) = (volume.container.clone(), PathBuf::from(name));
            let user = self.container(&id.0).await?.context("its container is gone")?.user().to_owned();
            let archive =
                tokio::task::spawn_blocking(move || extract(&spool, &path, &name, &user, into)).await??;
            // The archive has the owners: Docker before 28 can't look a numeric user up by itself.
            self.on(Method::PUT, &id, "/archive", &[("path", STAGE), ("copyUIDGID", "false")])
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

/// From the image's root, with no `.` or `..` in it.
fn plain(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut plain, part| {
        match part {
            Component::Normal(name) => plain.push(name),
            Component::ParentDir => _ = plain.pop(),
            Component::RootDir | Component::CurDir | Component::Prefix(_) => {}
        }
        plain
    })
}

/// As the image's own symbolic links lead.
fn resolve(path: &Path, links: &BTreeMap<PathBuf, PathBuf>) -> Option<PathBuf> {
    let mut path = plain(path);
    for _ in 0..MOST_LINKS {
        let Some((link, target)) = path.ancestors().find_map(|it| links.get_key_value(it)) else {
            return Some(path);
        };
        path = plain(&link.parent()?.join(target).join(path.strip_prefix(link).ok()?));
    }
    None
}

/// An archive of the image's folder at `path`, called `name`. If there is none, of an empty one of `user`'s.
fn extract(image: &File, path: &Path, name: &Path, user: &str, into: File) -> Result<File> {
    let (mut links, mut places) = (BTreeMap::new(), BTreeMap::new());
    let mut cursor = image;
    cursor.rewind()?;
    for entry in tar::Archive::new(image).entries_with_seek()? {
        let entry = entry?;
        match entry.link_name()?.filter(|_| entry.header().entry_type() == EntryType::Symlink) {
            Some(target) => drop(links.insert(plain(&entry.path()?), target.into_owned())),
            None => _ = places.insert(plain(&entry.path()?), (entry.raw_file_position(), entry.size())),
        }
    }
    let top = resolve(path, &links).context("the image's links there lead in a circle")?;
    let renamed =
        |path: &Path| Some(name.iter().chain(plain(path).strip_prefix(&top).ok()?).collect::<PathBuf>());

    let read = |&(position, size): &(u64, u64)| {
        let mut data = vec![0; size.try_into()?];
        image.read_exact_at(&mut data, position)?;
        anyhow::Ok(data)
    };

    let (mut copy, mut is_blank) = (tar::Builder::new(into), true);
    cursor.rewind()?;
    for entry in tar::Archive::new(image).entries_with_seek()? {
        let mut entry = entry?;
        let Some(path) = renamed(&entry.path()?) else { continue };
        let mut header = entry.header().clone();
        ensure!(
            path != name || header.entry_type().is_dir(),
            "the image has a file there; mount that with `files`"
        );
        is_blank = false;
        match (header.entry_type(), entry.link_name()?.map(|target| target.into_owned())) {
            (EntryType::Link, Some(target)) if let Some(inside) = renamed(&target) => {
                copy.append_link(&mut header, path, inside)?
            }
            (EntryType::Link, Some(outside)) => {
                let data = read(places.get(&plain(&outside)).context("a hard link leads nowhere")?)?;
                header.set_entry_type(EntryType::Regular);
                header.set_size(data.len() as u64);
                copy.append_data(&mut header, path, &data[..])?;
            }
            (_, Some(target)) => copy.append_link(&mut header, path, target)?,
            (_, None) => copy.append_data(&mut header, path, &mut entry)?,
        }
    }
    if is_blank {
        let [passwd, groups] = ["etc/passwd", "etc/group"].map(|list| {
            let place = resolve(list.as_ref(), &links).and_then(|path| places.get(&path));
            place.and_then(|place| read(place).ok()).unwrap_or_default()
        });
        let (uid, gid) =
            users::ids(user, &String::from_utf8_lossy(&passwd), &String::from_utf8_lossy(&groups))?;
        let mut header = tar::Header::new_gnu();
        header.set_uid(uid);
        header.set_gid(gid);
        header.set_entry_type(EntryType::Directory);
        header.set_mode(0o755);
        header.set_size(0);
        header.set_mtime(jiff::Timestamp::now().as_second().unsigned_abs());
        copy.append_data(&mut header, name, io::empty())?;
    }
    let mut file = copy.into_inner()?;
    file.rewind()?;
    Ok(file)
}
