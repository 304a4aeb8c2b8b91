//! A rate limit for each client: a bucket that holds one period's requests, and fills evenly.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv6Addr},
    sync::Mutex,
    time::{Duration, Instant},
};

use mcp_chassis::database::lock;
use mcp_proto::spec::Rate;

/// Further clients share one bucket, so that having many addresses gets nobody round the limit.
const MOST_CLIENTS: usize = 100_000;

pub struct Limiter {
    pub rate: Rate,
    /// When each client's bucket will be full again.
    full_at: Mutex<HashMap<Option<IpAddr>, Instant>>,
}

impl Limiter {
    pub fn new(rate: Rate) -> Self {
        Self { rate, full_at: Mutex::default() }
    }

    /// The error is how long the client must wait.
    pub fn admit(&self, client: IpAddr, now: Instant) -> Result<(), Duration> {
        // One subscriber has a whole /64.
        let client = match client {
            IpAddr::V4(_) => Some(client),
            IpAddr::V6(ip) => Some(Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into()),
        };
        let mut clients = lock(&self.full_at);
        let client = client.filter(|_| clients.len() < MOST_CLIENTS || clients.contains_key(&client));
        let full_at = clients.entry(client).or_insert(now);
        let later = now.max(*full_at) + self.rate.period / self.rate.requests.get();
        match later.checked_duration_since(now + self.rate.period).filter(|wait| !wait.is_zero()) {
            Some(wait) => Err(wait),
            None => {
                *full_at = later;
                Ok(())
            }
        }
    }

    pub fn forget_idle(&self) {
        let now = Instant::now();
        lock(&self.full_at).retain(|_, full_at| *full_at > now);
    }
}

#[cfg(test)]
#[test]
fn a_client_gets_a_periods_requests_at_once_and_then_one_at_a_time() {
    let (limiter, start) = (Limiter::new("3/m".parse().unwrap()), Instant::now());
    let wait = |client: &str, second| {
        limiter
            .admit(client.parse().unwrap(), start + Duration::from_secs(second))
            .err()
            .map(|it| it.as_secs())
    };
    assert_eq!(
        [0, 0, 0, 0, 19, 20, 20].map(|at| wait("192.0.2.1", at)),
        [None, None, None, Some(20), Some(1), None, Some(20)]
    );
    assert_eq!(wait("192.0.2.2", 20), None);
    let of_one_network = ["2001:db8::1", "2001:db8::2", "2001:db8::3", "2001:db8::4", "2001:db8:0:1::1"];
    assert_eq!(of_one_network.map(|client| wait(client, 0)), [None, None, None, Some(20), None]);
}
