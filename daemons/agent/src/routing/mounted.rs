//! The certificate and key that a component which speaks TLS is given. Its folder is what is mounted, so a renewal
//! reaches a container that runs.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use mcp_proto::{
    files,
    names::{ComponentName, ServiceName},
};
use tracing::warn;

use super::{Router, certificates::Wanted};

pub const IN_CONTAINER: &str = "/run/mcp/tls";
/// Each with the variable that holds its path.
pub const FILES: [(&str, &str); 2] = [("key.pem", "MCP_TLS_KEY"), ("cert.pem", "MCP_TLS_CERT")];

pub fn folder(certificates: &Path, service: &ServiceName, component: &ComponentName) -> PathBuf {
    certificates.join(format!("mounted/{service}_{component}"))
}

/// The folder stays, since a container may still have it.
pub fn clear(folder: &Path) {
    FILES.iter().for_each(|(name, _)| drop(fs::remove_file(folder.join(name))));
}

/// Any user in the container may read them. On the node, the folder above keeps everyone else out.
fn fill(folder: &Path, pair: Option<&Path>) -> Result<()> {
    if !folder.exists() {
        folder.parent().map(files::create_private_dir).transpose()?;
        fs::create_dir(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    }
    let Some(pair) = pair.map(files::read_text).transpose()? else { return Ok(()) };
    let (key, chain) =
        pair.split_at(pair.find("-----BEGIN CERTIFICATE").context("the pair has no certificate")?);
    for ((name, _), pem) in FILES.iter().zip([key, chain]) {
        if fs::read(folder.join(name)).ok().is_none_or(|known| known != pem.as_bytes()) {
            files::write_atomically(&folder.join(name), pem, 0o444)?;
        }
    }
    Ok(())
}

impl Router {
    pub(super) fn mount(&self, wanted: &Wanted) {
        let Wanted::Component(service, component, _) = wanted else { return };
        let pair = self.certificates.files(wanted).map(|files| PathBuf::from(files.chain_path));
        if let Err(error) = fill(&folder(&self.certificates.folder, service, component), pair.as_deref()) {
            warn!(%service, %component, error = format!("{error:#}"), "cannot give a component its certificate");
        }
    }
}
