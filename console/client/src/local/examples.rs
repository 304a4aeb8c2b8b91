//! The local fleet's example services: ordinary definitions, which run a small program that is built
//! into `mcp-agent` so that nothing has to be downloaded.

use std::path::Path;

use anyhow::{Result, ensure};
use mcp_proto::{
    files,
    names::ServiceName,
    v1::{OperationKind, Outcome},
};

use super::{
    daemon,
    layout::{Plan, quoted},
};
use crate::{Client, actions::changes::Action, model::fleet::Service};

/// In each, `@run NAME` stands for the lines that run that program, and `@visit` for those that make it a visitor.
const HELLO: &str = r#"# A web server, published through the edge with a certificate.
name = "hello"
comment = "a public web page"

[[components]]
name = "web"
@run web
env = { GREETING = "Hello from MCP" }

[[components.routes]]
port = 8443
mode = "l7"
hostname = "hello.example.test"
public = true
"#;

const MONITOR: &str = r#"# Two components on the master node, one of them reachable inside the fleet.
name = "monitor"
tier = "core"
comment = "watches this machine's load"

[[components]]
name = "sampler"
@run load
@visit

[[components]]
name = "web"
@run web
env = { GREETING = "The monitor is up" }

[[components.routes]]
port = 8443
mode = "l7"
"#;

const PRIMES: &str = r#"# A background worker with no route.
name = "primes"
comment = "searches for primes"

[[components]]
name = "search"
@run primes
"#;

const NOTES: &str = r#"# Not deployed yet: select it in the console and press d, or run `mcp deploy notes`.
name = "notes"
comment = "press d to deploy me"

[[components]]
name = "web"
@run web
env = { GREETING = "You deployed this" }

[[components.routes]]
port = 8443
mode = "l7"
hostname = "notes.example.test"
public = true
"#;

pub fn image() -> String {
    format!("localhost/mcp-example:v{}", mcp_proto::VERSION)
}

fn render(template: &str, plan: &Plan, ca: &Path) -> Result<String> {
    let start = match plan.engine {
        Some(_) => format!("image = \"{}\"\ncmd = [\"/mcp-agent\"", image()),
        None => format!("runtime = \"process\"\ncmd = [{}", quoted(&daemon::program("mcp-agent")?)),
    };
    let (network, ca) = match plan.engine {
        Some(_) => ("network = \"host\"\n", quoted("/run/mcp/ca.pem".as_ref())),
        None => ("", quoted(ca)),
    };
    let line = |line: &str| match line.strip_prefix("@run ") {
        Some(program) => format!("{start}, \"example\", \"{program}\"]\n"),
        None if line == "@visit" => {
            format!("{network}env = {{ VISIT = \"{}\", CA = {ca} }}\n", plan.edge_address())
        }
        None => format!("{line}\n"),
    };
    Ok(template.lines().map(line).collect())
}

pub async fn deploy(client: &Client, plan: &Plan) -> Result<()> {
    for (name, template) in [("hello", HELLO), ("monitor", MONITOR), ("primes", PRIMES), ("notes", NOTES)] {
        let file = client.folder().file(&name.parse()?);
        if !file.exists() {
            files::write_atomically(
                &file,
                render(template, plan, client.config().ca_cert().unwrap_or(Path::new("")))?,
                files::PUBLIC,
            )?;
        }
    }
    let (placed, first_placed) = tokio::sync::watch::channel(0);
    // They start side by side, but are placed in this order, so that they land on the same nodes every time.
    let deploy = async |turn: usize, name: &str| {
        let _ = first_placed.clone().wait_for(|placed| *placed >= turn).await;
        let pass_turn = || placed.send_modify(|placed| *placed = (*placed).max(turn + 1));
        let action = Action::new(OperationKind::Deploy, name.parse::<ServiceName>()?.into());
        let operation = client.perform(&action, |_| pass_turn()).await?;
        ensure!(operation.outcome() == Outcome::Ok, "cannot deploy the example {name}: {}", operation.error);
        Ok(())
    };
    tokio::try_join!(deploy(0, "monitor"), deploy(1, "hello"), deploy(2, "primes")).map(drop)
}

/// A fleet that is down has no containers, so a prune may have taken the image. A new one has another id than
/// the one that the services are pinned to.
pub async fn mend_image(client: &Client, socket: &Path) -> Result<()> {
    let mut command = tokio::process::Command::new(daemon::program("mcp-agent")?);
    if daemon::run(command.args(["local", "image", &image()]).arg(socket)).await?.is_empty() {
        return Ok(());
    }
    let fleet = client.fleet().await?;
    let runs_it = |service: &&Service| service.components().any(|it| it.active && it.image == image());
    for service in fleet.services.values().filter(runs_it) {
        let action = Action { pull: true, ..Action::new(OperationKind::Deploy, service.name.clone().into()) };
        // One that fails shows so, and is no reason to refuse the fleet.
        let _ = client.perform(&action, |_| {}).await;
    }
    Ok(())
}
