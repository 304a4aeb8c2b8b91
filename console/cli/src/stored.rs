//! `service show`, `service export` and `edit`.

use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use mcp_client::{
    Client,
    workspace::{editor, export::Stored},
};
use mcp_definition::Definition;
use mcp_proto::names::ServiceName;
use serde_json::json;

use crate::{
    Globals,
    arguments::{Format, OnNode},
    members::{Consent, ask},
    output,
};

#[derive(clap::Subcommand)]
pub enum ServiceCommand {
    /// Print the definition that is deployed, with its revision
    #[command(after_help = "Example:\n  mcp service show wiki")]
    Show(Which),
    /// Print the definition that is deployed, or write it and its `files` to a folder
    #[command(after_help = "Example:\n  mcp service export wiki -f services/wiki.toml")]
    Export {
        #[command(flatten)]
        which: Which,
        /// Write it here, and its `files` beside it. It asks before it replaces other contents
        #[arg(short, long)]
        file: Option<PathBuf>,
        #[command(flatten)]
        consent: Consent,
    },
    /// The same as `mcp edit`
    #[command(hide = true)]
    Edit(Which),
}

#[derive(clap::Args)]
pub struct Which {
    pub service: ServiceName,
    #[command(flatten)]
    on: OnNode,
    #[command(flatten)]
    format: Format,
}

impl Which {
    fn client(&self, globals: &Globals) -> Result<Client> {
        globals.client_on(self.on.node.clone())
    }
}

impl ServiceCommand {
    pub fn which(&self) -> &Which {
        let (Self::Show(which) | Self::Export { which, .. } | Self::Edit(which)) = self;
        which
    }
}

fn print(stored: &Stored, header: &str, format: Format) -> Result<()> {
    let mut object = serde_json::to_value(&stored.spec)?;
    (object["active"], object["revision"]) = (stored.active.into(), stored.revision.into());
    format.print(object, format_args!("{header}{}", stored.to_toml()))
}

/// Returns the files that were written.
fn write(stored: &Stored, file: &Path, consent: &Consent) -> Result<Vec<String>> {
    let export = stored.export(file)?;
    let names = |paths: Vec<&Path>| Vec::from_iter(paths.iter().map(|path| path.display().to_string()));
    let overwritten = names(export.overwritten().collect());
    if !overwritten.is_empty() {
        consent.obtain(&format!("replace {}", overwritten.join(", ")))?;
    }
    export.write()?;
    for (source, inside) in &export.moved {
        output::note(format_args!(
            "warning: {source} is outside the folder, so the file names {inside} instead"
        ));
    }
    if export.moved.is_empty() && Definition::load(file)?.spec != stored.spec {
        output::note("warning: a folder in `files` also holds files that the revision does not");
    }
    Ok(names(export.paths().collect()))
}

pub async fn run(globals: &Globals, command: ServiceCommand) -> Result<()> {
    let fetch = async |which: &Which| anyhow::Ok(which.client(globals)?.stored(&which.service).await?);
    match command {
        ServiceCommand::Edit(which) => edit(globals, which).await,
        ServiceCommand::Show(which) => {
            let stored = fetch(&which).await?;
            print(&stored, &format!("# revision {}\n", stored.revision), which.format)
        }
        ServiceCommand::Export { which, file: None, .. } => {
            let stored = fetch(&which).await?;
            if stored.spec.components.iter().any(|component| !component.files.is_empty()) {
                output::note("warning: its `files` are written only with -f FILE");
            }
            print(&stored, "", which.format)
        }
        ServiceCommand::Export { which, file: Some(file), consent } => {
            let stored = fetch(&which).await?;
            let written = write(&stored, &file, &consent)?;
            let mut text: String = written.iter().map(|path| format!("wrote {path}\n")).collect();
            if written.is_empty() {
                text = format!("{} says the same already", file.display());
            }
            let object = json!({ "service": which.service, "revision": stored.revision, "written": written });
            which.format.print(object, text)
        }
    }
}

fn wants_another_go() -> Result<bool> {
    let is_attended = io::stdin().is_terminal() && io::stderr().is_terminal();
    Ok(is_attended && ask("Edit it again? [y/N]")?.eq_ignore_ascii_case("y"))
}

/// With a file at hand it needs no fleet.
pub async fn edit(globals: &Globals, which: Which) -> Result<()> {
    let (client, service) = (which.client(globals)?, &which.service);
    let (folder, file) = (client.folder(), client.folder().file(service));
    if file.symlink_metadata().is_err() {
        let stored =
            client.stored(service).await.with_context(|| format!("there is no {}", file.display()))?;
        if !io::stdin().is_terminal()
            && let Some(other) = stored.export(&file)?.overwritten().next()
        {
            anyhow::bail!(
                "there is no {0}, and exporting it would replace {1}; move that away, or run \
                 `mcp service export {service} -f {0} --yes`",
                file.display(),
                other.display()
            );
        }
        let written = write(&stored, &file, &Consent::default())?;
        output::note(format_args!("Wrote revision {} to {}", stored.revision, written.join(", ")));
    }
    let before = folder.load(service).ok();
    let after = loop {
        editor::open(&file).await?;
        match folder.load(service) {
            Ok(definition) => break definition,
            Err(invalid) => {
                output::note(format_args!("warning: {invalid}"));
                anyhow::ensure!(wants_another_go()?, "{} is saved, but is not valid", file.display());
            }
        }
    };
    after.warnings.iter().for_each(|warning| output::note(format_args!("warning: {warning}")));
    let is_changed = before.is_none_or(|before| json!(before) != json!(after));
    let text = match is_changed {
        true => format!("{} is saved; `mcp sync` or `mcp deploy {service}` applies it", file.display()),
        false => format!("{} means the same as before", file.display()),
    };
    let object = json!({ "service": service, "file": file.to_string_lossy(), "changed": is_changed });
    which.format.print(object, text)
}
