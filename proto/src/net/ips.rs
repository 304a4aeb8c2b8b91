//! Which addresses the Internet routes.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::Ipv4Net;

pub fn is_private(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_private() || ip.is_loopback(),
        IpAddr::V6(ip) => ip.is_unique_local() || ip.is_loopback(),
    }
}

/// In the range that carriers and Tailscale use.
pub fn is_shared(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V4(ip) if Ipv4Net::new_assert(Ipv4Addr::new(100, 64, 0, 0), 10).contains(&ip))
}

pub fn is_public(ip: &IpAddr) -> bool {
    let is_link_local = match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    !(is_private(*ip) || is_shared(*ip) || is_link_local)
}
