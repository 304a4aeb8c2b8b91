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
};
use rustix::process::getuid;

use crate::{
    config::AgentConfig,
    runtime::{Owner, Runtime, engine::Engine},
    uplink,
};

/// Tokens are given a minute's grace.
const LARGEST_SKEW_SECONDS: i64 = 30;

/// What is well, or what is wrong and how to mend it.
type Finding = Result<String, (String, String)>;

fn wrong(problem: impl std::fmt::Display, fix: impl Into<String>) -> Finding {
    Err((format!("{problem:#}"), fix.into()))
}

pub fn check_writable(folder: &Path) -> Result<()> {
    let probe = folder.join(format!(".mcp-probe-{:08x}", fastrand::u32(..)));
    let tried = fs::create_dir_all(folder)
        .and_then(|()| fs::write(&probe, ""))
        .and_then(|()| fs::remove_file(&probe));
    tried.with_context(|| format!("cannot write in {}", folder.display()))
}

async fn engine(config: &AgentConfig) -> Finding {
    if !config.allows(RuntimeKind::Container) {
        return Ok("not used".into());
    }
    let owner = Owner { fleet: None, node: config.agent.node_name.clone() };
    let user = if getuid().is_root() { "" } else { " --user" };
    match Engine::new(config.agent.engine_socket.clone(), owner).networks().await {
        Ok(_) => Ok("it answers".into()),
        Err(_) if !config.needs_engine() => Ok("there is none, and this node needs none".into()),
        Err(error) => {
            wrong(error, format!("install podman, and run: systemctl{user} enable --now podman.socket"))
        }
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

fn lingering() -> Finding {
    let user = std::env::var("USER").unwrap_or_default();
    if getuid().is_root() {
        return Ok("not needed for root".into());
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
    let root = &config.agent.data_root;
    if let Err(error) = check_writable(root) {
        return wrong(error, "give that folder to this user, or change [agent] data_root");
    }
    match crate::machine::check_room(config) {
        Ok(()) => Ok(format!("{} is writable", root.display())),
        Err(error) => wrong(error, "free some space"),
    }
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

fn overlay(config: &AgentConfig, ip: &Result<IpAddr>) -> Finding {
    match ip {
        Ok(ip) if config.edge.overlay_networks.iter().any(|network| network.contains(ip)) => {
            Ok(format!("this node is {ip}"))
        }
        Ok(ip) => wrong(
            format_args!("this node's address, {ip}, is outside [edge] overlay_networks"),
            "set [agent] address to its address on the overlay, or add that network to [edge] overlay_networks on every node",
        ),
        Err(error) => wrong(error, "bring the overlay up, or set [agent] address"),
    }
}

async fn clock(config: &AgentConfig) -> Finding {
    if config.master.address.is_none() {
        return Ok("there is no master to compare with".into());
    }
    let ask = async {
        uplink::call(
            AuthorityClient::new(uplink::connect(config).await?).get_token_key(GetTokenKeyRequest {}),
        )
        .await
    };
    match ask.await.map(|reply| (Timestamp::now().as_second() - reply.now_unix_seconds).abs()) {
        Ok(skew) if skew <= LARGEST_SKEW_SECONDS => Ok("it agrees with the master's".into()),
        Ok(skew) => wrong(format_args!("it is {skew} s from the master's"), "timedatectl set-ntp true"),
        Err(error) => wrong(error, "let this node reach the master, and check the date"),
    }
}

/// Prints each finding. True if nothing is wrong.
pub async fn examine(config: &AgentConfig) -> bool {
    let found = async { sockets::resolve(&uplink::own_address(config).await?).await }.await;
    let ip = found.as_ref().ok().copied();
    let findings = [
        ("engine", engine(config).await),
        ("low ports", low_ports(config, ip)),
        ("lingering", lingering()),
        ("data root", data_root(config)),
        ("DNS port", dns_port(config, ip).await),
        ("overlay", overlay(config, &found)),
        ("clock", clock(config).await),
    ];
    for (check, finding) in &findings {
        match finding {
            Ok(well) => println!("ok       {check:9}  {}", printable(well)),
            Err((problem, fix)) => {
                println!("PROBLEM  {check:9}  {}\n{:20}to mend: {}", printable(problem), "", printable(fix))
            }
        }
    }
    findings.iter().all(|(_, finding)| finding.is_ok())
}
