//! Starting a definition, and editing one in the operator's own editor.

use std::{collections::BTreeSet, env, fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use mcp_client::{
    Client,
    workspace::{editor, folder::Folder},
};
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

/// Saves the definition that a compose file makes, and returns its name and the notes on it.
pub fn import(
    folder: &Folder,
    typed: &str,
    deployed: BTreeSet<ServiceName>,
) -> Result<(ServiceName, String)> {
    let at_home = typed.strip_prefix("~/").zip(env::home_dir()).map(|(rest, home)| home.join(rest));
    let imported =
        mcp_compose::import(&[at_home.unwrap_or(PathBuf::from(typed))], None, mcp_compose::environment())?;
    let (name, file) = (&imported.name, folder.file(&imported.name));
    ensure!(
        file.symlink_metadata().is_err() && !deployed.contains(name),
        "there is a service {name} already; `mcp import --name` gives this one another name"
    );
    // Its variables are filled in, and may hold passwords.
    files::write_atomically(&file, &imported.definition, files::PRIVATE)?;
    Ok((imported.name, imported.notes.headlines()))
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
