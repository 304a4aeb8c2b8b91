//! The hops of a `tcp` or `udp` route. Nothing is sent to its component, whose protocol is not known.

use std::time::Duration;

use mcp_proto::{
    internal::ProbeResult,
    spec::{Protocol, RouteMode, ServedName},
    v1::Hop,
};
use tokio::{io::AsyncReadExt, net::TcpStream, time::timeout};

use super::{
    Entry, Scene,
    probe::{Manner, Reply, probe},
};
use crate::machine::ports::BACKEND_IP;

pub const NO_HANDSHAKE: &str = "UDP has no handshake to try";

/// An engine takes a connection for its container, and hangs up if that does not listen.
const HANG_UP_WITHIN: Duration = Duration::from_millis(300);

impl Scene<'_> {
    /// The hop of a listener to which no connection can be made, or should be.
    pub(super) fn unasked_socket(&self, hop: &str, entry: &Entry) -> Option<Hop> {
        match entry.whole_port? {
            _ if entry.backends.is_empty() && !entry.is_held => {
                Some(Hop::untested(hop, "its port is closed while nothing serves it"))
            }
            Protocol::Udp => Some(Hop::ok(hop, format!("{} listens on {} (udp)", self.node, entry.address))),
            Protocol::Tcp => None,
        }
    }

    pub(super) async fn edge_port(&self, entry: Option<Entry>) -> ProbeResult {
        const HOP: &str = Hop::EDGE_PROXY;
        let Some(entry) = entry else {
            return ProbeResult { hops: vec![self.no_route(HOP)], ..ProbeResult::default() };
        };
        let (overlay, refused) = self.overlay(&entry).await;
        let proxy = match self.proxy_trouble(HOP, &entry).or_else(|| self.unasked_socket(HOP, &entry)) {
            _ if !entry.problem.is_empty() => Hop::untested(HOP, "the route is held back"),
            Some(hop) => hop,
            None => match probe(
                &entry.address.to_string(),
                Manner { hostname: &self.hostname, roots: None, path: None },
            )
            .await
            {
                Reply::Open => Hop::ok(HOP, format!("{} answers on {} (tcp)", self.node, entry.address)),
                failure => self.listener_failure(HOP, &entry, &failure),
            },
        };
        ProbeResult { hops: vec![proxy, overlay], refused, ..ProbeResult::default() }
    }

    pub(super) async fn container_socket(
        &self,
        ServedName { component, route, .. }: &ServedName<'_>,
        port: u32,
    ) -> Hop {
        const HOP: &str = Hop::CONTAINER_PORT;
        if route.mode == RouteMode::Udp {
            return Hop::untested(HOP, NO_HANDSHAKE);
        }
        let own_port = route.container_port.map_or(format!("$PORT ({port})"), |own| format!("port {own}"));
        let first_byte = async { TcpStream::connect(format!("{BACKEND_IP}:{port}")).await?.read_u8().await };
        match timeout(HANG_UP_WITHIN, first_byte).await {
            Ok(Ok(_)) | Err(_) => Hop::ok(HOP, format!("{} takes connections on {own_port}", component.name)),
            Ok(Err(_)) => Hop::broken(
                HOP,
                format!("{} does not listen on {own_port}", component.name),
                "have it listen on every address at that port, or set `container_port` to the one it uses",
            ),
        }
    }
}
