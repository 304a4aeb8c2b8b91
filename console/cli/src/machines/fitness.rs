//! Whether a machine can take the programs and its role. Nothing here does I/O.

use std::net::IpAddr;

use anyhow::{Result, bail};
use mcp_client::format::bytes;
use mcp_proto::{
    node::NodeRole,
    peers::{INTERFACE, Range, USUAL_PORT},
};

use super::{
    facts::{Facts, Glibc, Listener, NetworkSection},
    programs::Build,
};

/// The build that runs on it, or why none does.
pub fn build_for<'a>(facts: &Facts, builds: &'a [Build]) -> Result<&'a Build, String> {
    let Facts { arch, free_bytes, .. } = facts;
    let Some(build) = builds.iter().find(|it| it.arch == *arch) else {
        let others = Vec::from_iter(builds.iter().map(|it| it.arch.as_str())).join(" and ");
        return Err(format!(
            "it is {arch}, and the programs are for {others}; give --programs a folder of programs for {arch}"
        ));
    };
    match (facts.glibc, build.glibc) {
        (None, Some(_)) => Err("it has no glibc; use a distribution that has, such as Debian".into()),
        (Some(has @ Glibc(a, b)), Some(needed @ Glibc(c, d))) if has < needed => Err(format!(
            "it has glibc {a}.{b}, and the programs need {c}.{d}; use a newer distribution, or build them on an older one"
        )),
        _ if facts.build != build.id && *free_bytes < build.size() => Err(format!(
            "it has {} free in /usr/local, and the programs need {}; make room",
            bytes(*free_bytes),
            bytes(build.size())
        )),
        _ => Ok(build),
    }
}

pub fn objections(facts: &Facts, role: NodeRole, engine: &str, range: Option<Range>) -> Vec<String> {
    let mut found = Vec::new();
    if !facts.has_systemd {
        found.push("it does not run systemd; use a distribution that does".into());
    }
    let has = |command: &&str| facts.commands.iter().any(|it| it == command);
    let mut needed = vec!["ip", "ss"];
    if !has(&"apt-get") {
        needed.extend(range.map(|_| ["nft", "wg"]).into_iter().flatten());
        needed.extend(match engine {
            "podman" => &["podman", "slirp4netns", "newuidmap", "nft"][..],
            "rootful-podman" => &["podman", "nft"],
            "docker" => &["dockerd"],
            _ => &[],
        });
    }
    let missing = std::collections::BTreeSet::from_iter(needed.into_iter().filter(|it| !has(it)));
    if !missing.is_empty() {
        found.push(format!("it lacks the commands {}; install them", Vec::from_iter(missing).join(", ")));
    }
    let is_in_the_way = |it: &&Listener| {
        let is_needed = match it.port {
            80 | 443 => it.is_tcp && role != NodeRole::Worker,
            9555 => it.is_tcp && role == NodeRole::Master,
            9444 => it.is_tcp,
            53 => it.is_everywhere,
            _ => false,
        };
        is_needed && !it.program.starts_with("mcp-")
    };
    let taken = std::collections::BTreeMap::from_iter(
        facts.listeners.iter().filter(is_in_the_way).map(|it| (it.port, &it.program)),
    );
    found.extend(
        taken
            .into_iter()
            .map(|(port, program)| format!("port {port} is taken by {program}; stop that, or move it")),
    );
    if let Some(range) = range {
        let ours = range.network();
        // A route to a whole private block is a provider's catch-all.
        let overlaps = |it: &ipnet::Ipv4Net| it.prefix_len() > 8 && (it.contains(&ours) || ours.contains(it));
        let fix =
            if role == NodeRole::Master { "choose another with --network" } else { "renumber that network" };
        let clash = facts.routes.iter().find(|(interface, it)| interface != INTERFACE && overlaps(it));
        found.extend(clash.map(|(interface, it)| {
            format!("its {it} on {interface} overlaps the private network's {range}; {fix}")
        }));
        // The network's firewall would cut it off from these.
        let own = facts.addresses.iter().map(|(_, ip)| *ip);
        let mut used = own.chain(facts.neighbours.iter().map(|ip| IpAddr::V4(*ip)));
        let inside = used.find(|ip| matches!(ip, IpAddr::V4(ip) if ours.contains(ip)));
        found.extend(
            inside.filter(|_| clash.is_none() && facts.network.is_none()).map(|ip| {
                format!("it has or talks to {ip}, which is in the private network's {range}; {fix}")
            }),
        );
        let is_left_over = |own: &NetworkSection| {
            own.range != range
                || role == NodeRole::Master && own.address != range.address(1) && facts.master.is_none()
        };
        found.extend(facts.network.as_ref().filter(|it| is_left_over(&it.network)).map(|it| {
            format!("it is on another private network, at {}; clean it with `mcp node remove NAME --clean=USER@HOST`", it.network.address)
        }));
    }
    found
}

pub fn refuse_for(label: &str, objections: &[String]) -> Result<()> {
    match objections {
        [] => Ok(()),
        [only] => bail!("{label} was left as it is: {only}"),
        all => bail!("{label} was left as it is:\n  - {}", all.join("\n  - ")),
    }
}

/// The one that it has, else the first that no other WireGuard has.
pub fn wireguard_port(facts: &Facts) -> u16 {
    let is_free = |port: &u16| !facts.listeners.iter().any(|it| !it.is_tcp && it.port == *port);
    let own = facts.network.as_ref().map(|file| file.network.port);
    own.or_else(|| (USUAL_PORT..u16::MAX).find(is_free)).unwrap_or(USUAL_PORT)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machines::shell::Told;

    const SERVER: &str = "arch x86_64\nlibc glibc 2.36\nsystemd yes\ncommand apt-get\ncommand ip\ncommand ss\n\
        listener udp UNCONN 0 0 127.0.0.53%lo:53 0.0.0.0:* users:((\"systemd-resolve\",pid=5,fd=13))\n\
        listener tcp LISTEN 0 9 *:443 *:* users:((\"systemd\",pid=1,fd=9),(\"mcp-proxy\",pid=7,fd=3))\n\
        route default via 10.0.0.1 dev eth0\nroute 10.0.0.0/8 via 10.0.0.1 dev eth0\nroute 10.213.0.0/16 dev mcp0\n";

    fn facts(survey: &str) -> Facts {
        Facts::read(&Told::read(&survey.lines().map(|line| format!("mcp: {line}\n")).collect::<String>()))
            .unwrap()
    }

    fn judge(survey: &str, role: NodeRole) -> String {
        let mut build = Build::default();
        (build.arch, build.glibc) = ("amd64".into(), Some(Glibc(2, 34)));
        let (facts, range) = (facts(survey), mcp_proto::peers::USUAL_RANGE.parse().ok());
        let unfit = build_for(&facts, &[build]).err();
        Vec::from_iter(unfit.into_iter().chain(objections(&facts, role, "podman", range))).join("|")
    }

    #[test]
    fn each_way_to_be_unfit_is_named() {
        assert_eq!(judge(SERVER, NodeRole::Master), "");
        for (from, to, wanted) in [
            ("x86_64", "aarch64", "it is arm64, and the programs are for amd64"),
            ("2.36", "2.4", "it has glibc 2.4, and the programs need 2.34"),
            ("libc glibc 2.36", "", "it has no glibc"),
            ("systemd yes", "", "it does not run systemd"),
            ("command apt-get", "command nft", "it lacks the commands newuidmap, podman, slirp4netns, wg;"),
            ("mcp-proxy", "nginx", "port 443 is taken by nginx"),
            ("127.0.0.53%lo", "0.0.0.0", "port 53 is taken by systemd-resolve"),
            ("10.0.0.0/8", "10.213.7.9", "its 10.213.7.9/32 on eth0 overlaps"),
            (
                "command ss",
                "command ss\naddress 2: eth0 inet 10.213.5.5/8 scope global",
                "it has or talks to 10.213.5.5",
            ),
            (
                "command ss",
                "command ss\nneighbour 10.0.0.1\nneighbour 10.213.0.9",
                "it has or talks to 10.213.0.9",
            ),
            (
                "command ss",
                "command ss\nnetwork network = { range = '10.213.0.0/16', address = '10.213.0.2', port = 1 }",
                "it is on another private network, at 10.213.0.2",
            ),
        ] {
            let said = judge(&SERVER.replace(from, to), NodeRole::Master);
            assert!(said.starts_with(wanted) && !said.contains('|'), "{said}");
        }
        assert_eq!(judge(&SERVER.replace("mcp-proxy", "nginx"), NodeRole::Worker), "");
    }

    #[test]
    fn another_wireguard_keeps_its_port() {
        assert_eq!(wireguard_port(&facts(SERVER)), 51820);
        assert_eq!(wireguard_port(&facts("listener udp UNCONN 0 0 0.0.0.0:51820 0.0.0.0:*")), 51821);
    }
}
