//! `mcp`: the console's actions, for scripts. Results go to stdout, progress and errors to stderr.

mod alerts;
mod arguments;
mod aside;
mod audit;
mod change;
mod check;
mod dns;
mod edge;
mod events;
#[cfg(test)]
mod examples;
mod fleets;
mod help;
mod hints;
mod import;
mod jobs;
mod listings;
mod local;
mod logs;
mod machines;
mod manual;
mod masters;
mod members;
mod moves;
mod nodes;
mod output;
mod progress;
mod releases;
mod requests;
mod route;
mod services;
mod snapshots;
mod stored;
mod sync;
mod top;
mod transfer;
mod why;

use std::{fmt, io, path::PathBuf, process::ExitCode};

use anyhow::{Result, anyhow, ensure};
use arguments::{Arguments, Command, OnNode, Switch};
use clap::{FromArgMatches, error::ErrorKind, parser::ValueSource};
use mcp_client::{
    Client,
    actions::changes::Action,
    model::survey::Survey,
    workspace::{self, config::OperatorConfig},
};
use mcp_proto::{config::Loaded, names::NodeName, v1::OperationKind};
use serde_json::json;

const MISUSE: u8 = 2;

/// The parser can't tell, since a configuration with no master implies --direct.
#[derive(Debug)]
struct NodeNeedsDirect;

impl fmt::Display for NodeNeedsDirect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("--node needs --direct")
    }
}

pub fn main() -> ExitCode {
    let matches = help::command().try_get_matches().unwrap_or_else(|error| hints::add_to(error).exit());
    let Arguments { config, fleet, direct, command } =
        Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let is_typed = |option| matches.value_source(option) == Some(ValueSource::CommandLine);
    if is_typed("config") && is_typed("fleet") {
        help::command().error(ErrorKind::ArgumentConflict, "give --config or --fleet, not both").exit();
    }
    // What is typed comes before the environment.
    let fleet = fleet.filter(|_| is_typed("fleet") || config.is_none());
    let is_deploy = matches!(command, Command::Deploy { .. });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = runtime.map_err(Into::into).and_then(|runtime| {
        let locate = if matches!(command, Command::Login { .. } | Command::Machines(machines::Command::Up(_)))
        {
            workspace::fleets::file_of
        } else {
            workspace::fleets::existing
        };
        let config = fleet.as_ref().map(locate).transpose()?.or(config);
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
        Err(error) if error.is::<NodeNeedsDirect>() => {
            let advice = if is_deploy { "; to pin a service, set `node` in its definition" } else { "" };
            output::note(format_args!("error: {error}{advice}"));
            ExitCode::from(MISUSE)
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
        ensure!(config.direct || node.is_none(), NodeNeedsDirect);
        (config.only_node, config.login) = (node, members::ssh_login());
        Ok(Client::new(config))
    }
}

/// Whoever refused an unknown name may not know the services that are only files, or on other nodes.
async fn run_with_hint(command: Command, globals: &Globals) -> Result<ExitCode> {
    let wants_it_deployed = !matches!(command, Command::Deploy { .. } | Command::Undeploy { .. });
    let (service, outcome) = (command.service().cloned(), run(command, globals).await);
    let (Some(service), Err(error)) = (service, &outcome) else { return outcome };
    let message = format!("{error:#}");
    let is_refusal = matches!(error.downcast_ref(), Some(mcp_client::Error::Refused { .. }));
    if !is_refusal || message.contains("`mcp deploy") {
        return outcome;
    }
    let Some(survey) = survey(globals).await else { return outcome };
    let is_only_a_file = survey.standings().any(|it| *it.name == service && it.has_file && !it.is_deployed());
    match survey.meant(&service) {
        Some(meant) if !message.contains("did you mean") => {
            Err(anyhow!("{message}\nDid you mean {meant:?}?"))
        }
        None if is_only_a_file && wants_it_deployed => {
            Err(anyhow!("{message}\n{service} has a file, and is not deployed; run `mcp deploy {service}`"))
        }
        _ => outcome,
    }
}

async fn survey(globals: &Globals) -> Option<Survey> {
    let mut config = OperatorConfig::find(globals.config.as_deref()).ok()?.config;
    config.direct |= globals.direct;
    Client::new(config).survey().await.ok()
}

fn exit_code(status: i32) -> ExitCode {
    u8::try_from(status).map_or(ExitCode::FAILURE, ExitCode::from)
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
        Command::Node(command) => nodes::run(globals, command).await?,
        Command::Machines(command) => machines::run(globals, command).await?,
        Command::Master(command) => masters::run(&client()?, command).await?,
        Command::User(command) => members::user(&client()?, command).await?,
        Command::Login { invite, ssh, format } => {
            members::log_in(globals.config.as_deref(), invite, ssh, format).await?
        }
        Command::Logs(arguments) => {
            logs::run(&globals.client_on(arguments.node.clone().filter(|_| globals.direct))?, arguments)
                .await?
        }
        Command::Events(arguments) => events::run(&client()?, arguments).await?,
        Command::Top(arguments) => top::run(&client()?, arguments).await?,
        Command::Requests(arguments) => requests::run(&client()?, arguments).await?,
        Command::Aside(command) => aside::run(&client()?, command).await?,
        Command::Fleet(command) => fleets::run(globals, command)?,
        Command::Audit(arguments) => audit::run(&client()?, arguments).await?,
        Command::Alerts(command) => alerts::run(&client()?, command).await?,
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
        Command::Check { files, format } => return check::run(globals, &files, format),
        Command::Forward { target, ports } => route::forward(&client()?, &target, ports).await?,
        Command::Maintenance { service, state, format } => {
            route::maintenance(&client()?, &service, state, format).await?
        }
        Command::Why { service, format } => return why::run(&client()?, &service, format).await,
        Command::Jobs { service, format } => jobs::list(&client()?, service.as_ref(), format).await?,
        Command::Exec { target, node, cmd } => {
            return client()?.exec(&target, node, cmd).await.map(exit_code).map_err(Into::into);
        }
        Command::Run { target, node, cmd } => {
            return client()?.run(&target, node, cmd).await.map(exit_code).map_err(Into::into);
        }
    }
    Ok(ExitCode::SUCCESS)
}
