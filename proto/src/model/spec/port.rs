//! Published ports: `[address:]host_port:container_port[/udp]`.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    num::NonZeroU16,
    str::FromStr,
};

use crate::BadValue;

crate::keywords! {
    pub enum Protocol as "protocol" { Tcp = "tcp", Udp = "udp" }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PortMapping {
    /// `None`: the node's private address, and loopback.
    pub address: Option<IpAddr>,
    pub host: u16,
    pub container: u16,
    pub protocol: Protocol,
}

impl PortMapping {
    pub fn clashes_with(&self, other: &Self) -> bool {
        let specific = |mapping: &Self| mapping.address.filter(|address| !address.is_unspecified());
        (self.host, self.protocol) == (other.host, other.protocol)
            && specific(self).zip(specific(other)).is_none_or(|(ours, theirs)| ours == theirs)
    }
}

impl FromStr for PortMapping {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let bad = || {
            BadValue(format!(
                "{text:?} is not a port mapping; write [address:]host_port:container_port with ports from 1 \
                 to 65535, as in \"127.0.0.1:8080:80\""
            ))
        };
        let port = |digits: &str| {
            digits.parse().ok().filter(|_| !digits.starts_with('+')).map(NonZeroU16::get).ok_or_else(bad)
        };
        let (ports, protocol) = text.trim().split_once('/').unwrap_or((text.trim(), "tcp"));
        if protocol.is_empty() {
            return Err(bad());
        }
        let (outside, container) = ports.rsplit_once(':').ok_or_else(bad)?;
        let (address, host) = match outside.rsplit_once(':') {
            Some((address, host)) => {
                let bare = address.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
                (Some(bare.unwrap_or(address).parse().map_err(|_| bad())?), host)
            }
            None => (None, outside),
        };
        Ok(Self { address, host: port(host)?, container: port(container)?, protocol: protocol.parse()? })
    }
}

impl fmt::Display for PortMapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            Some(address) => write!(f, "{}:{}", SocketAddr::new(address, self.host), self.container)?,
            None => write!(f, "{}:{}", self.host, self.container)?,
        }
        match self.protocol {
            Protocol::Tcp => Ok(()),
            Protocol::Udp => f.write_str("/udp"),
        }
    }
}

crate::serde_as_text!(PortMapping);

impl super::ComponentSpec {
    pub fn has_unaddressed_ports(&self) -> bool {
        self.ports.iter().any(|port| port.address.is_none())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mapping(text: &str) -> PortMapping {
        text.parse().unwrap()
    }

    #[test]
    fn mappings_read_back_what_they_print() {
        for text in ["8080:80", "127.0.0.1:53:5353/udp", "[::1]:8080:80"] {
            assert_eq!(mapping(text).to_string(), text);
        }
        for bad in ["80", "0:80", "80:65536", "host:80:80", "80:80/sctp", "80-90:80-90"] {
            assert!(bad.parse::<PortMapping>().is_err(), "{bad}");
        }
    }

    #[test]
    fn every_interface_clashes_with_any_one() {
        assert!(mapping("80:1").clashes_with(&mapping("127.0.0.1:80:2")));
        assert!(!mapping("127.0.0.2:80:1").clashes_with(&mapping("127.0.0.1:80:1")));
        assert!(!mapping("80:1").clashes_with(&mapping("80:1/udp")));
    }
}
