//! Editing a definition in the operator's own editor.

use std::{env, fs, path::Path};

use anyhow::{Context, Result, ensure};
use mcp_client::folder::Folder;
use mcp_proto::{files, names::ServiceName};
use tokio::process::Command;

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

/// Offers a template if there is no file. `None`: the template was left as it was, and is removed again.
pub async fn edit(folder: &Folder, service: &ServiceName) -> Result<Option<DefinitionFile>> {
    let file = folder.file(service);
    let offered = file.symlink_metadata().is_err().then(|| template(service));
    if let Some(template) = &offered {
        files::write_atomically(&file, template, files::PUBLIC)?;
    }
    let edited = run_editor(&file).await;
    if offered.is_some() && fs::read_to_string(&file).ok() == offered {
        fs::remove_file(&file).with_context(|| format!("cannot remove {}", file.display()))?;
        return edited.map(|()| None);
    }
    edited.map(|()| Some(folder.load(service).into()))
}

async fn run_editor(file: &Path) -> Result<()> {
    let chosen = ["VISUAL", "EDITOR"]
        .into_iter()
        .filter_map(|name| env::var(name).ok())
        .find(|it| !it.trim().is_empty());
    let editor = chosen.unwrap_or_else(|| "vi".into());
    // The variable may hold arguments, as in "code --wait". The file's name is never read by the shell.
    let mut command = Command::new("/bin/sh");
    command.arg("-c").arg(format!("{editor} \"$1\"")).arg("sh").arg(file);
    let status = command.status().await.with_context(|| format!("cannot run {editor}"))?;
    ensure!(status.code() != Some(127), "there is no editor {editor:?}; set $VISUAL or $EDITOR");
    ensure!(status.success(), "{editor} ended with {status}");
    Ok(())
}
