//! The networks between a rig's machines: bridges in the test's namespace, which forwards nothing.

use std::{
    fs::{self, File},
    net::Ipv4Addr,
    os::fd::AsRawFd,
    process::Command,
    thread,
};

use nix::sched::{CloneFlags, unshare};

use super::ip;
use crate::run;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Wiring {
    /// A public interface, which has the default route, and an overlay's. The addresses are the manual's.
    Overlay,
    /// The same, but the overlay's interface appears only once the machine has booted.
    LateOverlay,
    /// One interface on a private LAN.
    OneNic,
    /// One public interface, and no overlay.
    Internet,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Lan {
    interface: &'static str,
    prefix: [u8; 3],
}

const PUBLIC: Lan = Lan { interface: "eth0", prefix: [203, 0, 113] };
const OVERLAY: Lan = Lan { interface: "ov0", prefix: [100, 64, 0] };
const OFFICE: Lan = Lan { interface: "eth0", prefix: [192, 168, 1] };

/// Behind each router.
const HOME: Lan = Lan { interface: "eth0", prefix: [192, 168, 7] };

/// A router that is no help: it takes nothing in but SSH, picks its ports at random, and drops large datagrams in silence.
const ROUTER: &str = "table ip router {
    chain input { type filter hook input priority 0; drop; }
    chain forward { type filter hook forward priority 0; ip protocol udp ip length > 1280 drop; }
    chain inward { type nat hook prerouting priority -100; iifname eth0 tcp dport 22 dnat to MACHINE; }
    chain outward { type nat hook postrouting priority 100; oifname eth0 masquerade fully-random; }
}";

/// A veth would hand a router a batch of datagrams as one large one, which no wire does.
const AS_ON_A_WIRE: &str = "gso_max_segs 1";

/// The operator's number on each network.
const GATEWAY: u8 = 254;

impl Lan {
    pub(super) fn address(self, number: u8) -> Ipv4Addr {
        let [a, b, c] = self.prefix;
        Ipv4Addr::new(a, b, c, number)
    }

    fn prefix(self) -> String {
        self.prefix.map(|part| format!("{part}.")).concat()
    }
}

impl Wiring {
    pub(super) fn private(self) -> Lan {
        match self {
            Self::OneNic => OFFICE,
            Self::Internet => PUBLIC,
            Self::Overlay | Self::LateOverlay => OVERLAY,
        }
    }

    pub(super) fn public(self) -> Lan {
        if self == Self::OneNic { OFFICE } else { PUBLIC }
    }

    pub(super) fn gateway(self) -> Ipv4Addr {
        self.public().address(GATEWAY)
    }

    pub(super) fn make_switch(self) {
        fs::write("/proc/sys/net/ipv4/ip_forward", "0").unwrap();
        let overlay = (self.private() == OVERLAY).then_some(OVERLAY);
        for lan in overlay.into_iter().chain([self.public()]) {
            // A bridge with no MAC address of its own takes another whenever a port comes or goes.
            ip(&format!("link add {} address 02:00:00:00:00:fe up type bridge", lan.interface));
            ip(&format!("address add {}/24 dev {}", lan.address(GATEWAY), lan.interface));
        }
    }

    /// Replaces the manual's addresses with this wiring's.
    pub(super) fn readdress(self, text: &str) -> String {
        text.replace(&OVERLAY.prefix(), &self.private().prefix())
            .replace(&PUBLIC.prefix(), &self.public().prefix())
    }
}

/// A machine's network namespace. It lasts for one boot, as its firewall rules and bridges would.
pub(super) struct Namespace {
    file: File,
    number: u8,
    lans: Vec<Lan>,
    /// It has the public address in the machine's place.
    router: Option<Box<Self>>,
}

impl Namespace {
    fn empty(number: u8) -> Self {
        let made = thread::spawn(|| {
            unshare(CloneFlags::CLONE_NEWNET).unwrap();
            File::open("/proc/thread-self/ns/net").unwrap()
        });
        Self { file: made.join().unwrap(), number, lans: Vec::new(), router: None }
    }

    pub(super) fn new(wiring: Wiring, number: u8) -> Self {
        let mut namespace = Self::empty(number);
        namespace.plug(wiring.public());
        namespace.ip(&format!("route add default via {}", wiring.gateway()));
        namespace
    }

    pub(super) fn behind_nat(wiring: Wiring, number: u8) -> Self {
        let (router, mut namespace) = (Self::new(wiring, number), Self::empty(number));
        let (own, gateway) = (HOME.address(number), HOME.address(GATEWAY));
        router.ip(&format!("link add lan up type veth peer eth0 netns {}", namespace.path()));
        router.ip(&format!("address add {gateway}/24 dev lan"));
        router.run(&["sysctl", "-w", "net.ipv4.ip_forward=1"]);
        router.run(&["nft", &ROUTER.replace("MACHINE", &own.to_string())]);
        namespace.ip(&format!("address add {own}/24 dev eth0"));
        namespace.ip(&format!("link set eth0 up {AS_ON_A_WIRE}"));
        namespace.ip(&format!("route add default via {gateway}"));
        namespace.router = Some(router.into());
        namespace
    }

    /// As a provider does to a home.
    pub(super) fn renumber_router(&self, number: u8) {
        let router = self.router.as_ref().unwrap();
        router.ip("address flush dev eth0");
        router.ip(&format!("address add {}/24 dev eth0", PUBLIC.address(number)));
    }

    pub(super) fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd())
    }

    pub(super) fn plug(&mut self, lan: Lan) {
        if self.lans.contains(&lan) || self.router.is_some() {
            return;
        }
        let (name, number, path) = (lan.interface, self.number, self.path());
        let mac = format!("02:00:00:00:00:{number:02x}");
        ip(&format!(
            "link add {name}-{number} up master {name} type veth peer {name} address {mac} netns {path}"
        ));
        self.lans.push(lan);
        self.ip(&format!("address add {}/24 dev {name}", lan.address(number)));
        self.ip(&format!("link set {name} up {AS_ON_A_WIRE}"));
    }

    fn ip(&self, arguments: &str) {
        self.run(&Vec::from_iter(["ip"].into_iter().chain(arguments.split(' '))));
    }

    fn run(&self, command: &[&str]) {
        run(Command::new("nsenter").arg(format!("--net={}", self.path())).args(command)).ok();
    }
}

impl Drop for Namespace {
    /// The kernel would delete the links later, and the next boot needs their names.
    fn drop(&mut self) {
        for lan in &self.lans {
            let link = format!("{}-{}", lan.interface, self.number);
            let _ = Command::new("ip").args(["link", "delete", &link]).output();
        }
    }
}
