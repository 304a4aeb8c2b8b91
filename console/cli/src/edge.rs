//! `edge list`, `edge setup` and `edge remove`.

use anyhow::Result;
use jiff::Timestamp;
use mcp_client::{Client, actions::routes::Route, format::span, model::fleet::Fleet};
use mcp_proto::{
    names::{Hostname, NodeName},
    node::CertificateSource,
    v1::{RemoveEdgeRouteRequest, SetupEdgeRouteRequest, change_route_request::Change},
};
use serde_json::{Value, json};

use crate::{
    arguments::Format,
    listings::warn_of_nodes,
    output::{self, or_dash},
};

#[derive(clap::Args)]
pub struct EdgeCommand {
    /// The edge [default: all to list; else the one that has the name, or that a deploy would choose]
    #[arg(short, long, global = true)]
    node: Option<NodeName>,
    #[command(flatten)]
    format: Format,
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// List the public routes, soonest expiry first
    #[command(after_help = "Example:\n  mcp edge list")]
    List,
    /// Publish a TLS server inside the overlay under a public name
    #[command(
        after_help = "Example:\n  mcp edge setup nas.example.net --backend-hostname 100.64.0.9 --backend-port 443"
    )]
    Setup {
        hostname: Hostname,
        /// A name or an address. The server is asked for HOSTNAME, and must prove it
        #[arg(long, value_name = "HOST")]
        backend_hostname: String,
        #[arg(long, value_name = "PORT")]
        backend_port: u16,
    },
    /// Remove a public route that was set up by hand
    #[command(after_help = "Example:\n  mcp edge remove nas.example.net")]
    Remove { hostname: Hostname },
}

pub async fn run(client: &Client, EdgeCommand { node, format, verb }: EdgeCommand) -> Result<()> {
    match verb {
        Verb::List => list(client, node, format).await,
        Verb::Setup { hostname, backend_hostname, backend_port } => {
            let route = SetupEdgeRouteRequest {
                hostname: hostname.to_string(),
                backend_hostname,
                backend_port: backend_port.into(),
                backend_tls: true,
            };
            let edge = client.change_route(node.as_ref(), Change::SetupEdgeRoute(route)).await?;
            let fleet = client.fleet().await?;
            if fleet
                .public_routes()
                .iter()
                .any(|route| route.hostname == hostname && route.source == CertificateSource::BuiltIn)
            {
                output::note("warning: its certificate is from the built-in CA, which browsers won't trust");
            }
            format.print(
                json!({ "hostname": hostname, "edge_node": edge }),
                format_args!("{hostname} is on {edge}"),
            )
        }
        Verb::Remove { hostname } => {
            let route = RemoveEdgeRouteRequest { hostname: hostname.to_string() };
            let edge = client.change_route(node.as_ref(), Change::RemoveEdgeRoute(route)).await?;
            format.print(
                json!({ "hostname": hostname, "edge_node": edge }),
                format_args!("{hostname} is removed from {edge}"),
            )
        }
    }
}

fn problem(route: &Route) -> Option<&str> {
    let stale = if route.stale { "its edge is unreachable" } else { "" };
    [stale, &route.error, &route.renewal_error].into_iter().find(|problem| !problem.is_empty())
}

pub fn object(route: &Route) -> Value {
    json!({
        "hostname": route.hostname,
        "path": Some(&route.path).filter(|path| !path.is_empty()),
        "mode": route.mode,
        "port": route.address.map(|address| address.port()),
        "redirect_to": route.redirect_to,
        "service": route.service,
        "edge_node": route.node,
        "cert_serial": route.certificate.as_ref().map(|certificate| &certificate.serial),
        "cert_expires": route.expires(),
        "cert_source": route.certificate_source(),
        "backends": route.backends,
        "problem": problem(route),
    })
}

pub fn print_routes(fleet: &Fleet, routes: &[&Route]) -> std::io::Result<()> {
    let now = fleet.master_time(Timestamp::now());
    let cells = |route: &&Route| {
        let left = |expires| {
            if expires > now {
                format!("{expires:.0} ({})", span(now, expires))
            } else {
                format!("{expires:.0} (expired)")
            }
        };
        let (hostname, node, source) =
            (route.label(), route.node.to_string(), or_dash(route.certificate_source()));
        [
            hostname,
            or_dash(route.service.as_ref()),
            node,
            source,
            or_dash(route.expires().map(left)),
            problem(route).unwrap_or("ok").into(),
        ]
    };
    output::table(
        ["HOSTNAME", "SERVICE", "EDGE", "CERTIFICATE", "EXPIRES", "STATE"],
        routes.iter().map(cells),
    )
}

async fn list(client: &Client, node: Option<NodeName>, format: Format) -> Result<()> {
    let fleet = client.fleet().await?;
    node.iter().try_for_each(|node| fleet.require_node(node))?;
    warn_of_nodes(&fleet);
    let mut routes = fleet.public_routes();
    routes.retain(|route| node.as_ref().is_none_or(|node| route.node == *node));
    if format.json {
        return Ok(output::json(&routes.into_iter().map(object).collect::<Value>())?);
    }
    print_routes(&fleet, &routes)?;
    if let Some(route) =
        routes.iter().find(|route| route.source == CertificateSource::BuiltIn && route.certificate.is_some())
    {
        output::note(format_args!(
            "Browsers won't trust a built-in certificate. To open one:\n  {}",
            route.curl_command(client.config())
        ));
    }
    Ok(())
}
