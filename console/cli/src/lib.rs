//! `mcp`: the console's actions, for scripts. Results go to stdout, progress and errors to stderr.

mod arguments;
mod change;
mod check;
mod dns;
mod edge;
mod events;
mod listings;
mod local;
mod logs;
mod output;
mod route;
mod why;

use std::{io, path::Path, process::ExitCode};

use anyhow::Result;
use arguments::{Arguments, Command, NodeCommand};
use clap::Parser;
use mcp_client::{Client, actions::Action, config::OperatorConfig};
use mcp_proto::v1::OperationKind;

pub fn main() -> ExitCode {
    let Arguments { config, command } = Arguments::parse();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = runtime.map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(run(command, config.as_deref()));
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        outcome
    });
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
            ExitCode::FAILURE
        }
    }
}

fn connect(config: Option<&Path>) -> Result<Client> {
    let loaded = OperatorConfig::find(config)?;
    loaded.warnings.iter().for_each(|warning| output::note(format_args!("warning: {warning}")));
    Ok(Client::new(loaded.config))
}

async fn run(command: Command, config: Option<&Path>) -> Result<ExitCode> {
    let client = || connect(config);
    let change = async |action| change::run(&client()?, action).await;
    match command {
        Command::Deploy { target, file, pull } => {
            change(Action { kind: OperationKind::Deploy, target, file, pull }).await?
        }
        Command::Undeploy { service } => change(Action::new(OperationKind::Undeploy, service.into())).await?,
        Command::Stop { target } => change(Action::new(OperationKind::Stop, target)).await?,
        Command::Start { target } => change(Action::new(OperationKind::Start, target)).await?,
        Command::Restart { target } => change(Action::new(OperationKind::Restart, target)).await?,
        Command::Ps(format) => listings::ps(&client()?, format).await?,
        Command::Node(NodeCommand::List(format)) => listings::nodes(&client()?, format).await?,
        Command::Logs(arguments) => logs::run(&client()?, arguments).await?,
        Command::Events(arguments) => events::run(&client()?, arguments).await?,
        Command::Route(command) => route::run(&client()?, command).await?,
        Command::Edge(command) => edge::run(&client()?, command).await?,
        Command::Dns { check: None, format } => dns::list(&client()?, format).await?,
        Command::Dns { check: Some(_), format } => return dns::check(&client()?, format).await,
        Command::Local(command) => local::run(command).await?,
        Command::Version => output::line(format_args!("mcp {}", mcp_proto::VERSION))?,
        Command::Check { files, format } => return check::run(&files, format),
        Command::Why { service, format } => return why::run(&client()?, &service, format).await,
        Command::Exec { target, cmd } => {
            return Ok(
                u8::try_from(client()?.exec(&target, cmd).await?).map_or(ExitCode::FAILURE, ExitCode::from)
            );
        }
    }
    Ok(ExitCode::SUCCESS)
}
