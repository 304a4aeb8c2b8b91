//! `mcp`: the console's actions, for scripts. Results go to stdout, progress and errors to stderr.

mod arguments;
mod change;
mod check;
mod dns;
mod edge;
mod events;
#[cfg(test)]
mod examples;
mod import;
mod listings;
mod local;
mod logs;
mod manual;
mod members;
mod moves;
mod output;
mod progress;
mod releases;
mod route;
mod services;
mod snapshots;
mod stored;
mod sync;
mod transfer;
mod why;

use std::{io, path::PathBuf, process::ExitCode};

use anyhow::{Result, anyhow, ensure};
use arguments::{Arguments, Command, OnNode, Switch};
use clap::Parser;
use mcp_client::{Client, actions::Action, config::OperatorConfig};
use mcp_proto::{
    config::Loaded,
    names::{NodeName, ServiceName},
    v1::OperationKind,
};
use serde_json::json;

pub fn main() -> ExitCode {
    let Arguments { config, direct, command } = Arguments::parse();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = runtime.map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(run_with_hint(command, &Globals { config, direct }));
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

/// Whoever refused an unknown name may not know the services that are only files, or on other nodes.
async fn run_with_hint(command: Command, globals: &Globals) -> Result<ExitCode> {
    let (service, outcome) = (command.service().cloned(), run(command, globals).await);
    let (Some(service), Err(error)) = (service, &outcome) else { return outcome };
    let message = format!("{error:#}");
    let is_refusal = matches!(error.downcast_ref(), Some(mcp_client::Error::Refused { .. }));
    if is_refusal
        && !message.contains("did you mean")
        && let Some(meant) = meant(globals, &service).await
    {
        return Err(anyhow!("{message}\nDid you mean {meant:?}?"));
    }
    outcome
}

async fn meant(globals: &Globals, typed: &ServiceName) -> Option<String> {
    let mut config = OperatorConfig::find(globals.config.as_deref()).ok()?.config;
    config.direct |= globals.direct;
    Client::new(config).survey().await.ok()?.meant(typed).map(Into::into)
}

async fn run(command: Command, globals: &Globals) -> Result<ExitCode> {
    let client = || globals.client();
    let client_on = |on: OnNode| globals.client_on(on.node);
    let change = async |action, on, format| change::run(&client_on(on)?, action, format).await;
    let switch =
        async |kind, Switch { target, on, format }| change(Action::new(kind, target), on, format).await;
    match command {
        Command::Deploy { target, file, pull, on, format } => {
            change(Action { file, pull, ..Action::new(OperationKind::Deploy, target) }, on, format).await?
        }
        Command::Undeploy { service, on, format } => {
            change(Action::new(OperationKind::Undeploy, service.into()), on, format).await?
        }
        Command::Stop(arguments) => switch(OperationKind::Stop, arguments).await?,
        Command::Start(arguments) => switch(OperationKind::Start, arguments).await?,
        Command::Restart(arguments) => switch(OperationKind::Restart, arguments).await?,
        Command::Sync(arguments) => sync::run(globals, arguments).await?,
        Command::List { format, on } => services::list(&client_on(on)?, format).await?,
        Command::Status { service, format, on } => {
            services::status(&client_on(on)?, service.as_ref(), format).await?
        }
        Command::Edit(which) => stored::edit(globals, which).await?,
        Command::Service(command) => stored::run(globals, command).await?,
        Command::Completions { shell } => manual::completions(shell)?,
        Command::Man { dir } => manual::man_pages(&dir)?,
        Command::Ps { format, on } => listings::ps(&client_on(on)?, format).await?,
        Command::Node(command) => members::node(globals, command).await?,
        Command::User(command) => members::user(&client()?, command).await?,
        Command::Login { invite, format } => {
            members::log_in(globals.config.as_deref(), invite, format).await?
        }
        Command::Logs(arguments) => logs::run(&globals.client_on(arguments.node.clone())?, arguments).await?,
        Command::Events(arguments) => events::run(&client()?, arguments).await?,
        Command::Route(command) => route::run(&client()?, command).await?,
        Command::Edge(command) => edge::run(&client()?, command).await?,
        Command::Dns { check: None, format } => dns::list(&client()?, format).await?,
        Command::Dns { check: Some(_), format } => return dns::check(&client()?, format).await,
        Command::Local(command) => local::run(command).await?,
        Command::Version(format) => format
            .print(json!({ "version": mcp_proto::VERSION }), format_args!("mcp {}", mcp_proto::VERSION))?,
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
