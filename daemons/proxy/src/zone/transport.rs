//! How a DNS message travels.

use std::io;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

#[derive(Clone, Copy)]
pub enum Transport {
    Udp,
    Tcp,
}

pub async fn read_framed(tcp: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; tcp.read_u16().await?.into()];
    tcp.read_exact(&mut message).await?;
    Ok(message)
}

pub async fn write_framed(tcp: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    tcp.write_all(&[&length.to_be_bytes(), message].concat()).await
}
