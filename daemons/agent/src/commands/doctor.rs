//! `mcp-agent doctor`: what this machine lacks to be a node, and how to mend each thing.

use std::{fs, io::ErrorKind, net::IpAddr, path::Path};

use anyhow::{Context, Result};
use jiff::Timestamp;
use mcp_chassis::sockets;
use mcp_proto::{
    dial::ListenAddress,
    internal::{GetTokenKeyRequest, authority_client::AuthorityClient},
    node::NodeRole,
    spec::RuntimeKind,
    text::printable,
    v1::{NodeProblem, PeerLink, PeerPath},
};
use rustix::process::getuid;

use crate::{
    config::AgentConfig,
    host,
    machine::address::{Found, OwnAddress},
    master, network,
    node::checks,
    runtime::{Owner, engine::Engine},
    store::Store,
};

/// Tokens are given a minute's grace.
const LARGEST_SKEW_SECONDS: i64 = 30;

/// What is well, or what is wrong and how to mend it.
type Finding = Result<String, Fault>;

struct Fault {
    what: String,
    fix: String,
}

fn wrong(problem: impl std::fmt::Display, fix: impl Into<String>) -> Finding {
    Err(Fault { what: format!("{problem:#}"), fix: fix.into() })
}

pub fn check_writable(folder: &Path) -> Result<()> {
    let probe = folder.join(format!(".mcp-probe-{:08x}", fastrand::u32(..)));
    let tried = fs::create_dir_all(folder)
        .and_then(|()| fs::write(&probe, ""))
        .and_then(|()| fs::remove_file(&probe));
    tried.with_context(|| format!("cannot write in {}", folder.display()))
}

impl From<NodeProblem> for Fault {
    fn from(problem: NodeProblem) -> Self {
        Self { what: problem.what, fix: problem.fix }
    }
}

async fn engine(config: &AgentConfig, engine: &Engine) -> Finding {
    if !config.allows(RuntimeKind::Container) {
        return Ok("not used".into());
    }
    match engine.podman_info().await {
        Ok(Some(podman)) if podman.uses_vfs => wrong(
            "podman stores images with vfs, which makes a whole copy for each container",
            "drain this node, and change to overlay as docs/changelog.md says under 0.2.0",
        ),
        Ok(_) => Ok("it answers".into()),
        Err(_) if !config.needs_engine() => Ok("there is none, and this node needs none".into()),
        Err(error) => {
            let problem = checks::engine_problem(config, error);
            wrong(problem.what, format!("run install-agent; or, if that is done, {}", problem.fix))
        }
    }
}

async fn names(config: &AgentConfig, engine: &Engine, ip: Option<IpAddr>) -> Finding {
    let resolver = config.resolver(ip).filter(|_| config.allows(RuntimeKind::Container));
    let Some(resolver) = resolver else { return Ok("not used".into()) };
    let zone = Store::zone_in(&config.database.path).unwrap_or("the fleet's zone".into());
    let ids = engine.running().await.unwrap_or_default();
    match checks::names::check(engine, &ids, &zone, resolver).await? {
        true => Ok(format!("{zone} resolves in a container")),
        false => Ok("no container runs yet to ask from".into()),
    }
}

fn low_ports(config: &AgentConfig, ip: Option<IpAddr>) -> Finding {
    let public = [80, config.edge.listen.port].into_iter().filter(|_| config.master.role != NodeRole::Worker);
    let lowest = public.chain(config.dns_listener(ip).map(|dns| dns.port)).min().unwrap_or(u16::MAX);
    let setting = fs::read_to_string("/proc/sys/net/ipv4/ip_unprivileged_port_start").unwrap_or_default();
    if getuid().is_root() || setting.trim().parse().unwrap_or(1024) <= lowest {
        return Ok(format!("port {lowest} can be bound"));
    }
    let fix = format!(
        "echo net.ipv4.ip_unprivileged_port_start={lowest} > /etc/sysctl.d/50-mcp.conf; sysctl --system"
    );
    wrong(format_args!("this user may not bind port {lowest}"), fix)
}

async fn lingering(engine: &Engine) -> Finding {
    let user = std::env::var("USER").unwrap_or_default();
    if !engine.is_rootless().await.unwrap_or(false) {
        return Ok("only a rootless engine needs it".into());
    }
    if !user.is_empty() && Path::new("/var/lib/systemd/linger").join(&user).exists() {
        return Ok(format!("{user}'s containers outlive a logout"));
    }
    wrong(
        "this user's containers end at logout, and do not start at boot",
        format!("loginctl enable-linger {user}"),
    )
}

fn data_root(config: &AgentConfig) -> Finding {
    checks::data_root(config)?;
    Ok(match config.master.role {
        NodeRole::Edge => "there is room".into(),
        NodeRole::Master | NodeRole::Worker => format!("{} is writable", config.agent.data_root.display()),
    })
}

async fn dns_port(config: &AgentConfig, ip: Option<IpAddr>) -> Finding {
    let Some(address) = config.dns_listener(ip) else { return Ok("not used".into()) };
    if sockets::connect_unix(&config.proxy_socket()).await.is_ok() {
        return Ok("the proxy is running; a deploy says if it can't serve names".into());
    }
    let bind = |address: ListenAddress| sockets::listen_udp(address).and(sockets::listen_tcp(address));
    match bind(address) {
        Err(error) if error.kind() != ErrorKind::PermissionDenied => wrong(
            format_args!("cannot listen on {address}: {error}"),
            "stop the other name server there, or change [dns] listen",
        ),
        _ => Ok(format!("{address} is free")),
    }
}

fn overlay(config: &AgentConfig, found: &Result<Option<IpAddr>>) -> Finding {
    let Some(ip) = *found.as_ref().map_err(checks::unknown_address)? else {
        return Ok("this node runs alone".into());
    };
    checks::address(config, ip)?;
    if !config.is_on_overlay(ip) {
        return Err(checks::outside_overlay(ip).into());
    }
    Ok(format!("this node is {ip}"))
}

async fn clock(config: &AgentConfig) -> Finding {
    if config.master.address.is_none() {
        return Ok("there is no master to compare with".into());
    }
    let ask = async {
        master::call(
            AuthorityClient::new(master::connect(config).await?).get_token_key(GetTokenKeyRequest {}),
        )
        .await
    };
    match ask.await.map(|reply| (Timestamp::now().as_second() - reply.now_unix_seconds).abs()) {
        Ok(skew) if skew <= LARGEST_SKEW_SECONDS => Ok("it agrees with the master's".into()),
        Ok(skew) => wrong(format_args!("it is {skew} s from the master's"), "timedatectl set-ntp true"),
        Err(error) => wrong(error, "let this node reach the master, and check the date"),
    }
}

/// The unit, and then each peer.
fn private_network() -> Vec<(&'static str, Finding)> {
    let report = match network::files::report() {
        None => return Vec::new(),
        Some(Err(problem)) => return vec![("network", Err(problem.into()))],
        Some(Ok(report)) => report,
    };
    let unit = Ok(format!("WireGuard runs in {}", if report.in_kernel { "the kernel" } else { "userspace" }));
    let peer = |link: &PeerLink| {
        let said = format!("{}: {}", link.peer, link.describe(Timestamp::now()));
        let fix = "start that node, or let both reach the WireGuard port of a node with a public address";
        ("peer", if link.path() == PeerPath::None { wrong(said, fix) } else { Ok(said) })
    };
    [("network", unit)].into_iter().chain(report.links.iter().map(peer)).collect()
}

/// Prints each finding. True if nothing is wrong.
pub async fn examine(config: &AgentConfig) -> bool {
    let own = OwnAddress::open(config);
    let found = own.find(config).await.map(|found| found.map(Found::ip));
    let found = found.or_else(|error| own.ip(config).map_err(|_| error));
    let ip = found.as_ref().ok().copied().flatten();
    let owner = Owner { fleet: config.agent.fleet.clone(), node: config.agent.node_name.clone() };
    let containers = host::engine_of(config, &owner);
    let mut findings = vec![
        ("engine", engine(config, &containers).await),
        ("low ports", low_ports(config, ip)),
        ("lingering", lingering(&containers).await),
        ("data root", data_root(config)),
        ("DNS port", dns_port(config, ip).await),
        ("overlay", overlay(config, &found)),
        ("names", names(config, &containers, ip).await),
        ("clock", clock(config).await),
    ];
    findings.extend(private_network());
    for (check, finding) in &findings {
        match finding {
            Ok(well) => println!("ok       {check:9}  {}", printable(well)),
            Err(Fault { what, fix }) => {
                println!("PROBLEM  {check:9}  {}\n{:20}to mend: {}", printable(what), "", printable(fix))
            }
        }
    }
    findings.iter().all(|(_, finding)| finding.is_ok())
}
