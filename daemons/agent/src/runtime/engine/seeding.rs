//! Filling a new volume with what the image has at its path. The engine does the copying, so that owners
//! come out right in a user namespace too.

use std::path::Path;

use anyhow::{Context, Result};
use http::Method;
use mcp_proto::names::or_empty;
use serde_json::json;
use tokio_util::io::ReaderStream;

use super::{
    Engine, PULL_PATIENCE,
    api::found,
    model::{self, Identified},
};
use crate::runtime::{InstanceId, Launch};

const STAGE: &str = "/.mcp-seed";

impl Engine {
    /// `folder` exists and is empty. Where the image has nothing at `path`, it goes to the container's user.
    pub(crate) async fn seed(&self, launch: &Launch, path: &Path, folder: &Path) -> Result<()> {
        let leaf = path.file_name().context("a volume can't be mounted at /")?.to_string_lossy();
        // It is never started. Its labels see to it that it is removed if the agent dies meanwhile.
        let request = json!({
            "Image": launch.image_id.clone().unwrap_or_else(|| or_empty(launch.spec.image.as_ref())),
            "Cmd": ["none"],
            "User": or_empty(launch.spec.user.as_ref()),
            "Labels": model::labels(launch, &self.owner, "seeding"),
            "HostConfig": { "Binds": [format!("{}:{STAGE}/{leaf}:z", folder.display())], "NetworkMode": "none" },
        });
        let call = self.api.call(Method::POST, "/containers/create", &[("name", &launch.passing_name())]);
        let id = InstanceId(call.with_json(&request).json::<Identified>().await?.id);

        let copy = async {
            let source = self.on(Method::GET, &id, "/archive", &[("path", &path.to_string_lossy())]);
            let put =
                |as_user| self.on(Method::PUT, &id, "/archive", &[("path", STAGE), ("copyUIDGID", as_user)]);
            match found(source.reader().await)? {
                Some(archive) => put("false").with_tar_stream(ReaderStream::new(archive)),
                None => put("true").with_tar(empty_folder(&leaf)?),
            }
            .allowing(PULL_PATIENCE)
            .done()
            .await
        };
        let copied = copy.await;
        copied.and(self.on(Method::DELETE, &id, "", &[("force", "1"), ("v", "1")]).done().await)
    }
}

fn empty_folder(name: &str) -> Result<Vec<u8>> {
    let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    header.set_entry_type(tar::EntryType::Directory);
    header.set_mode(0o755);
    header.set_size(0);
    header.set_mtime(jiff::Timestamp::now().as_second().unsigned_abs());
    archive.append_data(&mut header, name, std::io::empty())?;
    Ok(archive.into_inner()?)
}
