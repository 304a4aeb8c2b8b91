//! `ports`, and the route that may be better than one.

use std::{net::IpAddr, ops::RangeInclusive};

use anyhow::Result;
use mcp_proto::spec::{PortMapping, Protocol};

use crate::document::Key;

/// Of one component. Each is written out, and compared with every other.
const MOST_PORTS: usize = 256;
/// Where stock images speak plain HTTP, likeliest first.
const WEB: [u16; 9] = [80, 8080, 8000, 3000, 5000, 8081, 8888, 4000, 2368];

#[derive(Default)]
pub struct Ports {
    pub published: Vec<PortMapping>,
    /// The container's port that a route would lead to.
    pub web: Option<u16>,
}

type Range = RangeInclusive<u16>;

struct Request {
    address: Option<IpAddr>,
    /// `None`: any that is free.
    host: Option<Range>,
    container: Range,
    protocol: String,
}

/// `is_mapped`: it is on a network from which ports can be published. `taken` has the earlier components'.
pub fn read(service: &Key, is_mapped: bool, taken: &mut Vec<PortMapping>) -> Result<Ports> {
    let (mut published, mut served) = (Vec::new(), Vec::new());
    for key in service.list("ports")? {
        let Request { address, host, container, protocol } = request(&key)?;
        let Ok(protocol) = protocol.parse::<Protocol>() else {
            key.lose(format!("ports are tcp or udp, not {protocol:?}"));
            continue;
        };
        let first = *container.start();
        served.extend((protocol == Protocol::Tcp).then_some(first));
        match host {
            _ if !is_mapped => key.leave("with this `network_mode` no port is mapped"),
            None => key
                .named(first)
                .leave("no host port is picked for you; choose one, as in \"8080:80\", or add a route"),
            Some(host) if container.len() > 1 && host.len() != container.len() => {
                return Err(key.error("the two ranges differ in length"));
            }
            Some(_) if published.len() + container.len() > MOST_PORTS => {
                key.lose(format!("for more than {MOST_PORTS} ports, set network = \"host\""));
            }
            Some(mut host) => {
                if host.len() > container.len() {
                    key.note("compose takes any free port of this range; here it is the first");
                    let is_free =
                        |host: &u16| !taken.iter().chain(&published).any(|it: &PortMapping| it.host == *host);
                    host = host.clone().find(is_free).map_or(host, |free| free..=free);
                }
                if address.is_none() && published.iter().all(|it: &PortMapping| it.address.is_some()) {
                    key.note("a port with no address is private here; for the internet, add a public route, or put \"0.0.0.0:\" before it");
                }
                for (host, container) in host.zip(container) {
                    let mapping = PortMapping { address, host, container, protocol };
                    add(&mut published, mapping, &key);
                }
            }
        }
    }
    taken.extend(published.iter().cloned());
    Ok(Ports { published, web: WEB.into_iter().find(|port| served.contains(port)) })
}

/// Compose takes a port with no address and one on 0.0.0.0 for the same.
fn add(published: &mut Vec<PortMapping>, mapping: PortMapping, key: &Key) {
    match published.iter_mut().find(|it| it.clashes_with(&mapping) && it.container == mapping.container) {
        None => published.push(mapping),
        Some(earlier) if earlier.address.is_none() => {
            earlier.address = mapping.address.filter(IpAddr::is_unspecified)
        }
        Some(earlier) if mapping.address.is_none_or(|it| Some(it) == earlier.address) => {}
        Some(_) => key
            .named(mapping)
            .leave("a host port is published on one wildcard address, and the first is kept"),
    }
}

fn request(key: &Key) -> Result<Request> {
    let [address, host, container, protocol] = if key.is_map() {
        // Only a swarm tells its two modes apart.
        key.get("mode")?;
        key.require("target")?;
        let part = |name| key.text_of(name).map(Option::unwrap_or_default);
        [part("host_ip")?, part("published")?, part("target")?, part("protocol")?]
    } else {
        let text = key.text()?;
        let (ports, protocol) = text.split_once('/').unwrap_or((&text, ""));
        let (outside, container) = ports.rsplit_once(':').unwrap_or(("", ports));
        let (address, host) = outside.rsplit_once(':').unwrap_or(("", outside));
        [address, host, container, protocol].map(Into::into)
    };
    let bad = |text: &str, what| {
        key.error(format!(
            "{text:?} is not {what}; write a mapping like \"8080:80\" or \"127.0.0.1:8080:80\""
        ))
    };
    let ports = |text: &str| range(text).ok_or_else(|| bad(text, "a port from 1 to 65535"));
    let ip = |text: &str| text.trim_matches(['[', ']']).parse().map_err(|_| bad(text, "an IP address"));
    Ok(Request {
        address: (!address.is_empty()).then(|| ip(&address)).transpose()?,
        host: (!["", "0"].contains(&&*host)).then(|| ports(&host)).transpose()?,
        container: ports(&container)?,
        protocol,
    })
}

fn range(text: &str) -> Option<Range> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.parse().ok()?..=last.parse().ok()?)
        .filter(|range: &Range| *range.start() > 0 && !range.is_empty())
}
