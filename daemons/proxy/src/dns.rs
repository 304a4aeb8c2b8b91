//! DNS over UDP and TCP: the zone from the table, and other names for the node's own containers.

use std::{io, net::IpAddr, sync::Arc, time::Duration};

use tokio::{
    net::{TcpStream, UdpSocket},
    sync::oneshot,
    task::JoinSet,
    time::timeout,
};

use crate::{
    client::Shared,
    failure::Cause,
    zone::{
        Verdict,
        transport::{Transport, read_framed, write_framed},
    },
};

/// Over UDP. Each holds a socket while it waits.
const MOST_FORWARDED: usize = 512;

/// For a TCP client to ask, be answered and read the answer.
const TCP_TURN: Duration = Duration::from_secs(10);

/// Far more than any query needs.
const LARGEST_QUERY: usize = 4096;

pub async fn serve_udp(socket: UdpSocket, shared: Arc<Shared>, mut closed: oneshot::Receiver<()>) {
    let socket = Arc::new(socket);
    let mut forwarding = JoinSet::new();
    let mut buffer = vec![0; LARGEST_QUERY];
    loop {
        let (length, client) = tokio::select! {
            _ = &mut closed => break,
            Some(_) = forwarding.join_next() => continue,
            received = socket.recv_from(&mut buffer) => match received {
                Ok(received) => received,
                // It reports the fate of an earlier datagram.
                Err(_) => continue,
            },
        };
        let answer = match judge(&shared, &buffer[..length], client.ip(), Transport::Udp) {
            Verdict::Ignore => continue,
            Verdict::Answer(answer) => answer,
            Verdict::Forward(question) if forwarding.len() < MOST_FORWARDED => {
                let (socket, shared) = (socket.clone(), shared.clone());
                forwarding.spawn(async move {
                    let _ = socket.send_to(&question.ask(&shared.tally).await, client).await;
                });
                continue;
            }
            Verdict::Forward(question) => {
                let failure = Cause::ConnectionLimit.because("too many DNS queries are being forwarded");
                shared.tally.record(&failure, Some(client.ip()));
                question.server_failure
            }
        };
        // A client that can't be reached will ask again.
        let _ = socket.send_to(&answer, client).await;
    }
    // The port is free only once these let go of it.
    forwarding.shutdown().await;
}

pub fn take_tcp(shared: &Arc<Shared>, mut tcp: TcpStream) {
    let Ok(client) = tcp.peer_addr().map(|client| client.ip()) else { return };
    let Ok(slot) = shared.dns_clients.clone().try_acquire_owned() else {
        return shared
            .tally
            .record(&Cause::ConnectionLimit.because("too many DNS connections"), Some(client));
    };
    let shared = shared.clone();
    tokio::spawn(async move {
        while let Ok(Ok(())) = timeout(TCP_TURN, take_turn(&shared, &mut tcp, client)).await {}
        drop(slot);
    });
}

async fn take_turn(shared: &Shared, tcp: &mut TcpStream, client: IpAddr) -> io::Result<()> {
    let query = read_framed(tcp).await?;
    let answer = match judge(shared, &query, client, Transport::Tcp) {
        Verdict::Ignore => return Err(io::ErrorKind::InvalidData.into()),
        Verdict::Answer(answer) => answer,
        Verdict::Forward(question) => question.ask(&shared.tally).await,
    };
    write_framed(tcp, &answer).await
}

fn judge(shared: &Shared, query: &[u8], client: IpAddr, transport: Transport) -> Verdict {
    let table = shared.table.load();
    table.zone.served().map_or(Verdict::Ignore, |zone| zone.judge(query, client.to_canonical(), transport))
}
