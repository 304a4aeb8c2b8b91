//! A long way between two machines. The delay is in this process, since not every kernel has netem.

use std::{
    fs,
    net::UdpSocket,
    process::Command,
    sync::Arc,
    thread::{self, sleep},
    time::Duration,
};

use super::{Machine, Rig, ip};
use crate::{Background, run, until};

impl Rig {
    /// Runs `work` while each packet from one machine to the other's public address is that much later.
    pub fn with_delay<T>(
        &self,
        from: &Machine,
        to: &Machine,
        delay: Duration,
        work: impl FnOnce() -> T,
    ) -> T {
        let echo = Arc::new(UdpSocket::bind("127.0.0.1:0").unwrap());
        let (address, far) = (echo.local_addr().unwrap(), to.public_address());
        let echoing = thread::spawn(move || {
            let mut buffer = [0; 2048];
            while let Ok((length @ 1.., tunnel)) = echo.recv_from(&mut buffer) {
                let echo = echo.clone();
                thread::spawn(move || {
                    sleep(delay);
                    echo.send_to(&buffer[..length], tunnel)
                });
            }
        });
        let tunnel = Background::start(
            Command::new("socat").args(["TUN,tun-name=slow,iff-no-pi,iff-up", &format!("UDP:{address}")]),
        );
        let route = ["route", "add", "default", "dev", "slow", "table", "7"];
        until(|| run(Command::new("ip").args(route)), |ran| ran.stderr.is_empty());
        ip(&format!("rule add iif eth0 to {far} table 7"));
        for (key, value) in [("conf/all/rp_filter", "0"), ("conf/slow/rp_filter", "0"), ("ip_forward", "1")] {
            fs::write(format!("/proc/sys/net/ipv4/{key}"), value).unwrap();
        }
        from.sh(&format!("ip route add {far} via {}", self.gateway())).ok();

        let outcome = work();
        from.sh(&format!("ip route del {far}")).ok();
        fs::write("/proc/sys/net/ipv4/ip_forward", "0").unwrap();
        drop(tunnel);
        UdpSocket::bind("127.0.0.1:0").unwrap().send_to(&[], address).unwrap();
        echoing.join().unwrap();
        outcome
    }
}
