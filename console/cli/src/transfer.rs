//! `push`, `pull`, `build` and `adopt`.

use std::{
    fs::File,
    io::{self, BufReader, Read, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, bail, ensure};
use mcp_client::{
    Client,
    actions::files::{Copied, Download, RemoteFile},
    format::bytes,
};
use mcp_proto::{
    names::{NodeName, ServiceName},
    v1::Step,
};
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    Globals,
    arguments::Format,
    change::{self, Narrator},
    hints,
    members::Consent,
    output, progress,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Copy a file into a service's data folder
    #[command(after_help = "Example:\n  mcp push wiki.yml wiki config/wiki.yml")]
    Push {
        /// The file on this machine, or - for standard input
        file: PathBuf,
        service: ServiceName,
        /// Where it goes in the data folder. End a folder with / [default: the file's name]
        path: Option<String>,
        /// Only to this node [default: every node that has the service]
        #[arg(short, long)]
        node: Option<NodeName>,
        #[command(flatten)]
        format: Format,
    },
    /// Copy a file out of a service's data folder. It asks before it replaces other contents
    #[command(after_help = "Example:\n  mcp pull wiki config/wiki.yml")]
    Pull {
        service: ServiceName,
        /// The file in the data folder
        path: String,
        /// The file or folder on this machine, or - for standard output [default: the file's name]
        file: Option<PathBuf>,
        /// The node, if the service is on several
        #[arg(short, long)]
        node: Option<NodeName>,
        #[command(flatten)]
        consent: Consent,
        #[command(flatten)]
        format: Format,
    },
    /// Build a service's images with this machine's podman or Docker, and push them to their registry
    #[command(after_help = "Example:\n  mcp build wiki")]
    Build {
        service: ServiceName,
        #[command(flatten)]
        format: Format,
    },
    /// Take over running containers named SERVICE or SERVICE-COMPONENT, without restarting them
    #[command(after_help = "Example:\n  mcp adopt wiki -n oak")]
    Adopt {
        service: ServiceName,
        /// The node that runs them
        #[arg(short, long)]
        node: NodeName,
        #[command(flatten)]
        format: Format,
    },
}

fn show(step: &Step) {
    progress::show([format!("  {} ...", change::activity(step))]);
}

fn is_dash(file: &Path) -> bool {
    file.as_os_str() == "-"
}

/// With --direct, a node that was named is the only one that is asked.
fn client_for(globals: &Globals, node: Option<&NodeName>) -> Result<Client> {
    let mut config = globals.client()?.config().clone();
    config.only_node = node.filter(|_| config.direct).cloned();
    Ok(Client::new(config))
}

async fn push(client: &Client, file: &Path, mut to: RemoteFile, format: Format) -> Result<()> {
    if to.path.is_empty() || to.path == "." || to.path.ends_with('/') {
        let name = file.file_name().and_then(|name| name.to_str()).filter(|_| !is_dash(file));
        let name = name.with_context(|| format!("{} has no name to keep; give a PATH", file.display()))?;
        to.path = Path::new(&to.path).join(name).display().to_string();
    }
    let is_swapped = !is_dash(file) && !file.exists() && Path::new(to.service.as_str()).is_file();
    ensure!(!is_swapped, "there is no file {}; {}", file.display(), hints::PUSH_ORDER);
    let source = if is_dash(file) { Path::new("/dev/stdin") } else { file };
    let copies = client.push(source, &to, show).await?;
    progress::clear();
    if format.json {
        return Ok(output::json(&copies)?);
    }
    for Copied { node, path, bytes: count } in copies {
        output::line(format_args!("pushed {node}:{path} ({})", bytes(count)))?;
    }
    Ok(())
}

/// It reads only as far as the first difference. A file that can't be read counts as different.
async fn differs(mut download: Download, file: &Path) -> Result<bool> {
    let Ok(mut local) = File::open(file).map(BufReader::new) else { return Ok(true) };
    while let Some(theirs) = download.next(&mut show).await? {
        let mut ours = vec![0; theirs.len()];
        if local.read_exact(&mut ours).is_err() || ours != theirs {
            return Ok(true);
        }
    }
    Ok(!matches!(local.read(&mut [0]), Ok(0)))
}

async fn pull(
    client: &Client,
    from: RemoteFile,
    file: PathBuf,
    consent: Consent,
    format: Format,
) -> Result<()> {
    ensure!(!(format.json && is_dash(&file)), "--json and the file cannot both go to standard output");
    let mut download = client.pull(&from).await?;
    if is_dash(&file) {
        while let Some(data) = download.next(&mut |_| {}).await? {
            io::stdout().write_all(&data)?;
        }
        return Ok(io::stdout().flush()?);
    }
    let is_folder = file.is_dir() || file.as_os_str().is_empty() || file.to_string_lossy().ends_with('/');
    let file =
        if is_folder { file.join(Path::new(&from.path).file_name().unwrap_or_default()) } else { file };
    if file.is_file() && !consent.yes {
        if differs(download, &file).await? {
            progress::clear();
            consent.obtain(&format!("replace {}, which has other contents", file.display()))?;
        }
        download = client.pull(&from).await?;
    }
    // Ending by way of an error removes the half-written file.
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut show = show;
    let copied = tokio::select! {
        saved = download.save(&file, &mut show) => saved?,
        _ = interrupt.recv() => bail!("interrupted; {} is as it was", file.display()),
        _ = terminate.recv() => bail!("terminated; {} is as it was", file.display()),
    };
    progress::clear();
    if format.json {
        return Ok(output::json(&copied)?);
    }
    Ok(output::line(format_args!("pulled {} from {} ({})", copied.path, copied.node, bytes(copied.bytes)))?)
}

async fn build(client: &Client, service: &ServiceName, format: Format) -> Result<()> {
    let mut narrator = Narrator::new(format);
    let images = client.build(service, |operation| narrator.tell(operation)).await?;
    if format.json {
        return Ok(output::json(&images)?);
    }
    for built in images {
        let fate = if built.pushed { "and pushed it" } else { "here; a deploy sends it to its node" };
        output::line(format_args!("built {} {fate}", built.image))?;
    }
    Ok(())
}

pub async fn run(globals: &Globals, command: Command) -> Result<ExitCode> {
    let outcome = match command {
        Command::Push { file, service, path, node, format } => {
            let client = client_for(globals, node.as_ref())?;
            push(&client, &file, RemoteFile { service, path: path.unwrap_or_default(), node }, format).await
        }
        Command::Pull { service, path, file, node, consent, format } => {
            let client = client_for(globals, node.as_ref())?;
            pull(&client, RemoteFile { service, path, node }, file.unwrap_or_default(), consent, format).await
        }
        Command::Build { service, format } => build(&globals.client()?, &service, format).await,
        Command::Adopt { service, node, format } => {
            let mut narrator = Narrator::new(format);
            let client = globals.client()?;
            change::conclude_as(&client.adopt(&service, &node, |state| narrator.tell(state)).await?, format)
        }
    };
    progress::clear();
    outcome.map(|()| ExitCode::SUCCESS)
}
