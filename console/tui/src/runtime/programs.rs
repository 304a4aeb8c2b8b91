//! Lending the terminal to `mcp`, or to a command of the operator's own.

use mcp_client::{local, workspace::config::OperatorConfig};
use tokio::process::Command;

use crate::{event::Event, model::Program};

/// Runs its arguments, and keeps their output on screen until Enter.
const THEN_WAIT: &str =
    r#""$@"; status=$?; printf '\nPress Enter to return to the console.'; read -r _; exit $status"#;

pub async fn run(config: &OperatorConfig, program: Program) -> Event {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", THEN_WAIT, "sh"]).env("MCP_CONFIG", &config.file).env_remove("MCP_FLEET");
    let name = match program {
        Program::Mcp(arguments) => {
            command
                .arg(local::program("mcp").unwrap_or_else(|_| "mcp".into()))
                .args(config.direct.then_some("--direct"))
                .args(arguments);
            "mcp".into()
        }
        Program::User(own, variables) => {
            command.args(["/bin/sh", "-c", &own.run]).envs(variables);
            own.name
        }
    };
    Event::Ran(name, command.status().await.map_err(|error| error.to_string()))
}
