//! Reading a ClientHello without answering it, so that the connection can still be passed through.

use rustls::server::{Accepted, Acceptor};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::failure::{Cause, Failure};

/// Ten times a hello with post-quantum keys and a ticket.
const LONGEST_HELLO: usize = 64 * 1024;

/// Fatal alerts, as whole records. They let a client say why it was turned away.
pub const UNRECOGNIZED_NAME: [u8; 7] = [21, 3, 3, 0, 2, 2, 112];
pub const INTERNAL_ERROR: [u8; 7] = [21, 3, 3, 0, 2, 2, 80];

pub struct PeekedHello {
    pub accepted: Accepted,
    /// Every byte read so far.
    pub raw: Vec<u8>,
}

impl PeekedHello {
    /// `None`: the client left without a word, as a port check does.
    pub async fn read(tcp: &mut TcpStream) -> Result<Option<Self>, Failure> {
        let mut acceptor = Acceptor::default();
        let mut raw = Vec::new();
        while raw.len() < LONGEST_HELLO {
            let known = raw.len();
            raw.reserve(2048);
            match tcp.read_buf(&mut raw).await {
                Ok(1..) => {}
                _ if raw.is_empty() => return Ok(None),
                _ => return Err(Cause::HandshakeFailed.because("the client left in the middle of its hello")),
            }
            let mut fresh = &raw[known..];
            while !fresh.is_empty() {
                if !matches!(acceptor.read_tls(&mut fresh), Ok(1..)) {
                    return Err(Cause::HandshakeFailed.because("a TLS record is too long"));
                }
            }
            match acceptor.accept() {
                Ok(Some(accepted)) => return Ok(Some(Self { accepted, raw })),
                Ok(None) => {}
                Err((error, mut alert)) => {
                    let mut record = Vec::new();
                    let _ = alert.write_all(&mut record);
                    let _ = tcp.write_all(&record).await;
                    return Err(Cause::HandshakeFailed.because(error).at("not a usable TLS hello"));
                }
            }
        }
        Err(Cause::HandshakeFailed.because("the hello is longer than 64 KiB"))
    }

    /// In lower case, with no final dot.
    pub fn name(&self) -> Option<String> {
        let hello = self.accepted.client_hello();
        hello.server_name().map(|name| name.strip_suffix('.').unwrap_or(name).to_ascii_lowercase())
    }
}
