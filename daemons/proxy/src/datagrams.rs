//! A `udp` route. Each client gets a socket of its own towards one backend, by which answers find their way back.

use std::{
    cell::RefCell,
    collections::HashMap,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    time::Duration,
};

use mcp_chassis::database::lock;
use mcp_proto::spec::Protocol;
use tokio::{
    io::Interest,
    net::UdpSocket,
    sync::oneshot,
    task::{AbortHandle, JoinSet},
    time::{Instant, timeout_at},
};

use crate::{
    backend::{Backend, unreached},
    client::Shared,
    failure::{Cause, Failure, Tally},
    route::Route,
};

/// On one port. Past this, the client that has been quiet longest is forgotten.
const MOST_FLOWS: usize = 4096;
/// As long as RFC 4787 has a NAT keep a mapping.
const IDLE_FOR: Duration = Duration::from_secs(120);
const LARGEST_DATAGRAM: usize = 1 << 16;

thread_local! {
    /// So that a flow that waits holds no buffer.
    static ANSWER: RefCell<Vec<u8>> = RefCell::new(vec![0; LARGEST_DATAGRAM]);
}

struct Flow {
    far: UdpSocket,
    backend: Arc<Backend>,
    used_at: Mutex<Instant>,
}

struct Flows {
    near: Arc<UdpSocket>,
    by_client: HashMap<SocketAddr, (Arc<Flow>, AbortHandle)>,
    tasks: JoinSet<SocketAddr>,
}

pub async fn serve(socket: UdpSocket, shared: Arc<Shared>, mut closed: oneshot::Receiver<()>) {
    let Ok(local) = socket.local_addr() else { return };
    let mut flows = Flows { near: Arc::new(socket), by_client: HashMap::new(), tasks: JoinSet::new() };
    let mut buffer = vec![0; LARGEST_DATAGRAM];
    loop {
        tokio::select! {
            _ = &mut closed => break,
            Some(ended) = flows.tasks.join_next_with_id() => {
                if let Ok((id, client)) = ended && flows.by_client.get(&client).is_some_and(|(_, task)| task.id() == id) {
                    flows.by_client.remove(&client);
                }
            }
            received = flows.near.recv_from(&mut buffer) => {
                let Ok((length, client)) = received else { continue };
                let route = shared.table.load().listener_of(Protocol::Udp, local).and_then(|it| Some(it.whole_port()?.1.clone()));
                if let Some(route) = route && let Err(failure) = flows.send(&buffer[..length], client, &route, &shared).await {
                    route.record(failure, client.ip());
                }
            }
        }
    }
    // The port is free only once these let go of it.
    flows.tasks.shutdown().await;
}

impl Flows {
    async fn send(
        &mut self,
        datagram: &[u8],
        client: SocketAddr,
        route: &Route,
        shared: &Shared,
    ) -> Result<(), Failure> {
        let flow = match self.by_client.get(&client) {
            Some((flow, task)) if !flow.backend.is_dropped() && !task.is_finished() => flow.clone(),
            _ => self.open(client, route, shared).await?,
        };
        *lock(&flow.used_at) = Instant::now();
        flow.far.send(datagram).await.map(drop).map_err(|error| unreached(error).at(&flow.backend.address))
    }

    async fn open(
        &mut self,
        client: SocketAddr,
        route: &Route,
        shared: &Shared,
    ) -> Result<Arc<Flow>, Failure> {
        let backend = route.backends().and_then(|backends| backends.turn(|failure| failure.cause).best());
        let backend =
            backend.ok_or_else(|| Cause::NoBackend.because("nothing runs behind the route"))?.clone();
        let address = backend.resolve(shared.limits.connect_timeout).await?.into_iter().next();
        let address = address.ok_or_else(|| Cause::Unresolved.because("the name has no address"))?;
        let any: IpAddr =
            if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let far = UdpSocket::bind((any, 0)).await.map_err(unreached)?;
        far.connect(address).await.map_err(unreached)?;

        if self.by_client.len() >= MOST_FLOWS {
            let quietest = self
                .by_client
                .iter()
                .min_by_key(|(_, (flow, _))| *lock(&flow.used_at))
                .map(|(client, _)| *client);
            quietest.and_then(|client| self.by_client.remove(&client)).inspect(|(_, task)| task.abort());
        }
        route.tally.served.fetch_add(1, Relaxed);
        let flow = Arc::new(Flow { far, backend, used_at: Instant::now().into() });
        let task = self.tasks.spawn(answer(flow.clone(), self.near.clone(), client, route.tally.clone()));
        self.by_client.insert(client, (flow.clone(), task)).inspect(|(_, earlier)| earlier.abort());
        Ok(flow)
    }
}

/// Until the flow is idle or refused, after which the client's next datagram takes the next backend.
async fn answer(flow: Arc<Flow>, near: Arc<UdpSocket>, client: SocketAddr, tally: Arc<Tally>) -> SocketAddr {
    loop {
        let idle_at = *lock(&flow.used_at) + IDLE_FOR;
        let relayed = match timeout_at(idle_at, flow.far.ready(Interest::READABLE | Interest::ERROR)).await {
            Ok(Ok(ready)) if ready.is_error() => Err(io::ErrorKind::ConnectionRefused.into()),
            Ok(ready) => ready.and_then(|_| {
                // One that can't be sent now is lost, as on any network.
                ANSWER.with_borrow_mut(|it| {
                    flow.far.try_recv(it).map(|length| drop(near.try_send_to(&it[..length], client)))
                })
            }),
            Err(_) if *lock(&flow.used_at) + IDLE_FOR == idle_at => return client,
            Err(_) => continue,
        };
        match relayed {
            Ok(()) => *lock(&flow.used_at) = Instant::now(),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => {
                tally.record(&unreached(error).at(&flow.backend.address), Some(client.ip()));
                return client;
            }
        }
        tokio::task::coop::consume_budget().await;
    }
}
