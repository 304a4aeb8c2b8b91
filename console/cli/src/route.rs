//! `route`, `forward` and `maintenance`.

use anyhow::Result;
use clap::{CommandFactory, error::ErrorKind};
use mcp_client::{Client, actions::forward::Ports};
use mcp_proto::{
    dial::{Address, ListenAddress},
    names::{Hostname, NodeName, ServiceName, Target},
    spec::RouteMode,
    v1::{
        AddProxyRouteRequest, ProxyListenerInfo, ProxyRouteInfo, RemoveProxyRouteRequest,
        change_route_request::Change,
    },
};
use serde_json::{Value, json};

use crate::{
    arguments::{Arguments, Format},
    output::{self, or_dash},
};

#[derive(clap::Args)]
pub struct RouteCommand {
    /// The node (required)
    #[arg(short, long, global = true)]
    node: Option<NodeName>,
    #[command(flatten)]
    format: Format,
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// List what the proxy serves now, with its counts of failures
    #[command(after_help = "Example:\n  mcp route list -n oak")]
    List,
    /// Add a route, or replace one that was added by hand
    #[command(after_help = "Example:\n  mcp route add :8443 nas.example.net 100.64.0.9:443 -n oak")]
    Add {
        /// ip:port, or :port for every interface
        listener: ListenAddress,
        hostname: Hostname,
        /// host:port
        backend: Address,
        /// l4 passes TLS through; l7 terminates it
        #[arg(long, default_value = "l4")]
        mode: RouteMode,
        /// For l7: the backend speaks TLS
        #[arg(long)]
        backend_tls: bool,
        /// For l7: the full chain, as a path on the node
        #[arg(long, value_name = "FILE", requires = "tls_key")]
        tls_cert: Option<String>,
        /// For l7: its key, as a path on the node
        #[arg(long, value_name = "FILE", requires = "tls_cert")]
        tls_key: Option<String>,
    },
    /// Remove a route that was added by hand
    #[command(after_help = "Example:\n  mcp route remove :8443 nas.example.net -n oak")]
    Remove { listener: ListenAddress, hostname: Hostname },
}

pub async fn run(client: &Client, RouteCommand { node, format, verb }: RouteCommand) -> Result<()> {
    // An option that may stand on either side of the verb can't be declared as required.
    let Some(node) = node else {
        Arguments::command().error(ErrorKind::MissingRequiredArgument, "name the node with -n NODE").exit()
    };
    let object = match &verb {
        Verb::List => Value::Null,
        Verb::Add { listener, hostname, .. } | Verb::Remove { listener, hostname } => {
            json!({ "node": node, "listener": listener.to_string(), "hostname": hostname })
        }
    };
    let (change, done) = match verb {
        Verb::List => return list(client, &node, format).await,
        Verb::Add { listener, hostname, backend, mode, backend_tls, tls_cert, tls_key } => {
            let route = AddProxyRouteRequest {
                listener_addr: listener.to_string(),
                hostname: hostname.to_string(),
                backend: backend.to_string(),
                mode: mode.to_string(),
                backend_tls,
                tls_cert: tls_cert.unwrap_or_default(),
                tls_key: tls_key.unwrap_or_default(),
            };
            (Change::AddProxyRoute(route), format!("{node} routes {hostname} on {listener} to {backend}"))
        }
        Verb::Remove { listener, hostname } => {
            let route = RemoveProxyRouteRequest {
                listener_addr: listener.to_string(),
                hostname: hostname.to_string(),
            };
            (Change::RemoveProxyRoute(route), format!("{node} no longer routes {hostname} on {listener}"))
        }
    };
    client.change_route(Some(&node), change).await?;
    format.print(object, done)
}

fn problem<'a>(listener: &'a ProxyListenerInfo, route: &'a ProxyRouteInfo) -> Option<&'a String> {
    [&listener.error, &route.error].into_iter().find(|error| !error.is_empty())
}

async fn list(client: &Client, node: &NodeName, format: Format) -> Result<()> {
    let listeners = client.proxy_routes(node).await?.listeners;
    let routes =
        listeners.iter().flat_map(|listener| listener.routes.iter().map(move |route| (listener, route)));
    if format.json {
        let object = |(listener, route): (&ProxyListenerInfo, &ProxyRouteInfo)| {
            json!({
                "listener": listener.addr,
                "hostname": route.hostname,
                "path": Some(&route.path).filter(|path| !path.is_empty()),
                "mode": route.mode,
                "backends": route.backends,
                "backend_tls": route.backend_tls,
                "service": Some(&route.service).filter(|service| !service.is_empty()),
                "cert_expires": route.certificate.as_ref().map(|certificate| &certificate.not_after),
                "served": route.served,
                "failures": route.failures,
                "listener_failures": listener.failures,
                "problem": problem(listener, route),
            })
        };
        return Ok(output::json(&routes.map(object).collect::<Value>())?);
    }
    let cells = |(listener, route): (&ProxyListenerInfo, &ProxyRouteInfo)| {
        [
            listener.addr.clone(),
            format!("{}{}", route.hostname, route.path),
            route.mode.clone(),
            or_dash(Some(route.backends.join(","))),
            or_dash(Some(&route.service)),
            route.served.to_string(),
            route.failures.values().sum::<u64>().to_string(),
            problem(listener, route).unwrap_or(&route.last_failure).clone(),
        ]
    };
    output::table(
        ["LISTENER", "HOSTNAME", "MODE", "BACKEND", "SERVICE", "SERVED", "FAILED", "LAST PROBLEM"],
        routes.map(cells),
    )?;
    for listener in listeners.iter().filter(|listener| !listener.failures.is_empty()) {
        let causes: Vec<_> =
            listener.failures.iter().map(|(cause, count)| format!("{count} {cause}")).collect();
        output::note(format_args!("{} turned away: {}", listener.addr, causes.join(", ")));
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum OnOff {
    On,
    Off,
}

pub async fn maintenance(client: &Client, service: &ServiceName, state: OnOff, format: Format) -> Result<()> {
    let is_on = state == OnOff::On;
    client.set_maintenance(service, is_on).await?;
    let news = if is_on { "shows the maintenance page" } else { "serves its visitors" };
    format.print(json!({ "service": service, "maintenance": is_on }), format_args!("{service} {news}"))
}

pub async fn forward(client: &Client, target: &Target, ports: Ports) -> Result<()> {
    let forward = client.forward(target, ports).await?;
    output::line(format_args!("{} leads to port {} of {target}", forward.address, ports.remote))?;
    match forward.serve(|error| output::note(format_args!("warning: a connection failed: {error}"))).await {}
}
