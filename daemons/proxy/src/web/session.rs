//! A client's HTTP connection: who asks, and for which host.

use std::{
    net::IpAddr,
    sync::{Arc, OnceLock},
};

use http::{HeaderMap, HeaderValue, Method, Request, Version};
use hyper::body::Incoming;
use tokio::sync::Notify;

use super::{
    authority,
    headers::{self, Origin},
};
use crate::{
    backend::Reserved,
    client::Client,
    download::Download,
    failure::{Cause, Failure},
    host::VirtualHost,
    trust::EdgeProof,
    upload::Upload,
};

/// What the requests of one connection have in common.
pub struct Session {
    pub client: Client,
    ip: HeaderValue,
    /// From the handshake: this connection serves only its virtual host.
    pub name: String,
    proof: Option<EdgeProof>,
    pub is_between_proxies: bool,
    /// A stalled response has been given up.
    pub on_cut: Arc<Notify>,
    reserved: OnceLock<Arc<Reserved>>,
}

impl Session {
    pub fn new(
        client: Client,
        name: String,
        proof: Option<EdgeProof>,
        is_between_proxies: bool,
    ) -> Option<Self> {
        Some(Self {
            ip: client.ip.to_string().try_into().ok()?,
            client,
            name,
            proof,
            is_between_proxies,
            on_cut: Arc::default(),
            reserved: OnceLock::new(),
        })
    }

    pub fn is_from_edge(&self) -> bool {
        self.proof.is_some()
    }

    /// In the table of the moment.
    pub fn host(&self, headers: &HeaderMap) -> Option<(Arc<VirtualHost>, Origin)> {
        let table = self.client.shared.table.load();
        let listener = table.listener_at(self.client.local)?;
        let is_edge = self.proof.as_ref().is_some_and(|proof| proof.satisfies(&listener.trust));
        let is_proxy = |ip: IpAddr| listener.trusted_proxies.iter().any(|network| network.contains(ip));
        let (mut ip, mut before) = (self.client.ip, headers::forwarded_for(headers));
        if is_edge {
            ip = before.next().unwrap_or(ip);
        }
        while !is_edge
            && is_proxy(ip)
            && let Some(earlier) = before.next()
        {
            ip = earlier;
        }
        let text = if ip == self.client.ip { self.ip.clone() } else { ip.to_string().try_into().ok()? };
        Some((
            listener.host(&self.name).filter(|host| host.termination.is_some())?.clone(),
            Origin { ip, text, is_edge },
        ))
    }

    /// An edge watches its own clients.
    pub fn watch(&self, download: Download) -> Download {
        let Client { shared, ip, .. } = &self.client;
        if self.is_from_edge() {
            download
        } else {
            shared.stalls.watch(download, *ip, &self.on_cut, &shared.limits)
        }
    }

    /// From the first request that signs in a connection, the client has one of its own.
    pub fn reserved(&self, request: &Request<Upload>) -> Option<Arc<Reserved>> {
        match headers::signs_in_connection(request.headers()) {
            false => self.reserved.get().cloned(),
            // An edge's HTTP/2 connection carries many clients.
            true if self.is_between_proxies && request.version() == Version::HTTP_2 => Some(Arc::default()),
            true => Some(self.reserved.get_or_init(Arc::default).clone()),
        }
    }

    /// Browsers and edges use one connection for all the names of a wildcard.
    fn is_under_one_wildcard(&self, asked: &str) -> bool {
        let hosts = self.client.host(&self.name).zip(self.client.host(&asked.to_ascii_lowercase()));
        !asked.contains('*') && hosts.is_some_and(|(own, other)| own.name == other.name)
    }

    pub fn authority(&self, request: &Request<Incoming>) -> Result<HeaderValue, Failure> {
        if request.method() == Method::CONNECT {
            return Err(Cause::BadRequest.because("CONNECT is not served"));
        }
        if headers::has_unknown_coding(request.headers()) {
            return Err(Cause::BadRequest.because("the only transfer coding that is served is chunked"));
        }
        match authority::of(request)? {
            Some(authority) if authority::split(&authority).0.eq_ignore_ascii_case(&self.name) => {
                Ok(authority)
            }
            Some(authority) if self.is_under_one_wildcard(authority::split(&authority).0) => Ok(authority),
            Some(authority) => {
                let asked = String::from_utf8_lossy(authority.as_bytes());
                Err(Cause::Misdirected.because(format_args!("a request for {asked}")))
            }
            None => HeaderValue::from_str(&self.name).map_err(|error| Cause::BadRequest.because(error)),
        }
    }
}
