//! Just enough HTTP. Version 1.0 has no chunks, so a reply's body is the rest of the connection.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{Ipv4Addr, TcpStream},
    sync::Arc,
};

use anyhow::{Result, ensure};
use mcp_proto::tls;
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use serde_json::Value;

use crate::{sampling::PATIENCE, sandbox};

/// `request` is a method and a path, and each of `headers` ends with CRLF. Fails unless the status is 2xx.
pub fn open<S: Read + Write>(
    mut stream: S,
    request: &str,
    headers: &str,
    body: &Value,
) -> Result<BufReader<S>> {
    let body = if body.is_null() { String::new() } else { body.to_string() };
    let length = body.len();
    stream.write_all(
        format!("{request} HTTP/1.0\r\nHost: localhost\r\n{headers}Content-Length: {length}\r\n\r\n{body}")
            .as_bytes(),
    )?;
    let (mut reply, mut head) = (BufReader::with_capacity(256 << 10, stream), String::new());
    while !head.ends_with("\r\n\r\n") {
        ensure!(reply.read_line(&mut head)? > 0, "{request} got no whole answer");
    }
    let status = head.split(' ').nth(1).unwrap_or_default();
    ensure!(status.starts_with('2'), "{request} got {status}: {}", rest(reply).unwrap_or_default());
    Ok(reply)
}

pub fn rest(reply: impl Read) -> Result<String> {
    Ok(std::io::read_to_string(reply)?)
}

pub fn connect(port: u16) -> Result<TcpStream> {
    let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    Ok(stream)
}

pub fn get(port: u16, path: &str) -> Result<BufReader<TcpStream>> {
    open(connect(port)?, &format!("GET {path}"), "", &Value::Null)
}

/// An ECDSA P-256 certificate for `localhost`, and a client that trusts it.
pub struct Certificate(Arc<ClientConfig>);

impl Certificate {
    pub const CHAIN: &str = "/tmp/localhost.pem";
    pub const KEY: &str = "/tmp/localhost.key";

    pub fn make() -> Result<Self> {
        let made = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
        sandbox::write(Self::KEY, made.signing_key.serialize_pem())?;
        let roots = tls::roots(Some(&sandbox::write(Self::CHAIN, made.cert.pem())?))?;
        Ok(Self(Arc::new(tls::web_client(roots)?)))
    }

    pub fn connect(&self, port: u16) -> Result<StreamOwned<ClientConnection, TcpStream>> {
        Ok(StreamOwned::new(ClientConnection::new(self.0.clone(), "localhost".try_into()?)?, connect(port)?))
    }
}
