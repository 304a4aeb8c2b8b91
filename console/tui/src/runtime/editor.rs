//! Editing a definition in the operator's own editor.

use std::fs;

use anyhow::{Context, Result};
use mcp_client::{Client, workspace::editor};
use mcp_proto::{files, names::ServiceName};

use crate::model::DefinitionFile;

fn template(service: &ServiceName) -> String {
    format!(
        r#"# Save this to have it checked and offered for deploy. Left as it is, it is discarded.
name = "{service}"
# comment = "shown in listings"

[[components]]
name = "web"
image = "docker.io/library/nginx:stable"
# cmd = ["serve", "--data", "/data"]
# env = {{ LOG = "info" }}
# volumes = ["data:/data"]

[[components.routes]]
port = 8443             # the proxy's TLS listener
mode = "l7"
container_port = 80     # where the image listens
# hostname = "{service}.example.net"
# public = true
"#
    )
}

/// With no file, it exports what is deployed, or else offers a template. `None`: the template was left as it was, and is removed again.
pub async fn edit(
    client: &Client,
    service: &ServiceName,
    is_deployed: bool,
) -> Result<Option<DefinitionFile>> {
    if is_deployed {
        client.export_if_missing(service).await?;
    }
    let folder = client.folder();
    let file = folder.file(service);
    let offered = file.symlink_metadata().is_err().then(|| template(service));
    if let Some(template) = &offered {
        files::write_atomically(&file, template, files::PUBLIC)?;
    }
    let edited = editor::open(&file).await;
    if offered.is_some() && fs::read_to_string(&file).ok() == offered {
        fs::remove_file(&file).with_context(|| format!("cannot remove {}", file.display()))?;
        return edited.map(|()| None);
    }
    edited.map(|()| Some(folder.load(service).into()))
}
