//! `mcp`: the console's actions, for scripts. Results go to stdout, progress and errors to stderr.

mod arguments;
mod change;
mod check;
mod dns;
mod edge;
mod events;
mod import;
mod listings;
mod local;
mod logs;
mod members;
mod moves;
mod output;
mod progress;
mod releases;
mod route;
mod snapshots;
mod transfer;
mod why;

use std::{io, path::PathBuf, process::ExitCode};

use anyhow::{Result, ensure};
use arguments::{Arguments, Command, OnNode};
use clap::Parser;
use mcp_client::{Client, actions::Action, config::OperatorConfig};
use mcp_proto::{config::Loaded, names::NodeName, v1::OperationKind};

pub fn main() -> ExitCode {
    let Arguments { config, direct, command } = Arguments::parse();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = runtime.map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(run(command, &Globals { config, direct }));
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    progress::clear();
    match outcome {
        Ok(code) => code,
        // Whoever was reading has seen enough.
        Err(error)
            if error.downcast_ref().is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            output::note(format_args!("error: {error:#}"));
            if matches!(error.downcast_ref(), Some(mcp_client::Error::Unreachable { .. })) && !direct {
                output::note(
                    "Services go on running without the master. To reach their nodes, add --direct.",
                );
            }
            ExitCode::FAILURE
        }
    }
}

/// The options that every command takes.
struct Globals {
    config: Option<PathBuf>,
    direct: bool,
}

impl Globals {
    fn client(&self) -> Result<Client> {
        self.client_on(None)
    }

    /// With --direct, it asks only `node`.
    fn client_on(&self, node: Option<NodeName>) -> Result<Client> {
        let Loaded { mut config, warnings } = OperatorConfig::find(self.config.as_deref())?;
        warnings.iter().for_each(|warning| output::note(format_args!("warning: {warning}")));
        config.direct |= self.direct;
        ensure!(
            config.direct || node.is_none(),
            "--node needs --direct; to pin a service, set `node` in its definition"
        );
        config.only_node = node;
        Ok(Client::new(config))
    }
}

async fn run(command: Command, globals: &Globals) -> Result<ExitCode> {
    let client = || globals.client();
    let client_on = |on: OnNode| globals.client_on(on.node);
    let change = async |action, on| change::run(&client_on(on)?, action).await;
    match command {
        Command::Deploy { target, file, pull, on } => {
            change(Action { file, pull, ..Action::new(OperationKind::Deploy, target) }, on).await?
        }
        Command::Undeploy { service, on } => {
            change(Action::new(OperationKind::Undeploy, service.into()), on).await?
        }
        Command::Stop { target, on } => change(Action::new(OperationKind::Stop, target), on).await?,
        Command::Start { target, on } => change(Action::new(OperationKind::Start, target), on).await?,
        Command::Restart { target, on } => change(Action::new(OperationKind::Restart, target), on).await?,
        Command::Ps { format, on } => listings::ps(&client_on(on)?, format).await?,
        Command::Node(command) => members::node(&client()?, command).await?,
        Command::User(command) => members::user(&client()?, command).await?,
        Command::Login { invite } => members::log_in(globals.config.as_deref(), invite).await?,
        Command::Logs(arguments) => logs::run(&globals.client_on(arguments.node.clone())?, arguments).await?,
        Command::Events(arguments) => events::run(&client()?, arguments).await?,
        Command::Route(command) => route::run(&client()?, command).await?,
        Command::Edge(command) => edge::run(&client()?, command).await?,
        Command::Dns { check: None, format } => dns::list(&client()?, format).await?,
        Command::Dns { check: Some(_), format } => return dns::check(&client()?, format).await,
        Command::Local(command) => local::run(command).await?,
        Command::Version => output::line(format_args!("mcp {}", mcp_proto::VERSION))?,
        Command::Transfer(command) => return transfer::run(globals, command).await,
        Command::Import(command) => return import::run(globals, command).await,
        Command::Snapshots(command) => return snapshots::run(globals, command).await,
        Command::Releases(command) => return releases::run(globals, command).await,
        Command::Moves(command) => return moves::run(globals, command).await,
        Command::Check { files, format } => return check::run(&files, format),
        Command::Why { service, format } => return why::run(&client()?, &service, format).await,
        Command::Exec { target, on, cmd } => {
            return Ok(u8::try_from(client_on(on)?.exec(&target, cmd).await?)
                .map_or(ExitCode::FAILURE, ExitCode::from));
        }
    }
    Ok(ExitCode::SUCCESS)
}
