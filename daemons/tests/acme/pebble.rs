//! Let's Encrypt's own test authority.

use std::{
    fs,
    net::{SocketAddr, TcpStream},
    path::{Path, PathBuf},
    process::Command,
};

use mcp_testkit::{Background, Fleet, run, until_eq};
use serde_json::json;

use crate::visitor::{Authority, NameServer, ip, reconfigure};

/// An ACME authority on an address of the fleet's own network, which really validates challenges.
pub struct Pebble {
    pub address: String,
    config: PathBuf,
    pub tls_root: PathBuf,
    pub names: NameServer,
    /// Where it looks names up.
    pub resolver: SocketAddr,
    pub process: Option<Background>,
}

impl Pebble {
    pub fn for_fleet(fleet: &mut Fleet, section: &str, life_seconds: u32) -> Self {
        let address = format!("{}9", ip(fleet, "hub"));
        let pebble = Self::new(fleet.home(), &address, 4080, life_seconds, NameServer::start());
        reconfigure(fleet, "edge/agent", |agent| {
            format!("{agent}\n{section} = '{}'\nca_cert = {:?}\n", pebble.directory(), pebble.tls_root)
        });
        pebble
    }

    /// It asks for the answers to its challenges at `http_port`.
    pub fn new(home: &Path, address: &str, http_port: u16, life_seconds: u32, names: NameServer) -> Self {
        let tls_root = home.join("pebble-tls.pem");
        let [certificate, key] = Authority::new(&tls_root).issue(home, address, 2999);
        let settings = json!({ "pebble": {
            "listenAddress": format!("{address}:14000"), "managementListenAddress": format!("{address}:15000"),
            "certificate": certificate, "privateKey": key, "httpPort": http_port, "tlsPort": 4443,
            "certificateValidityPeriod": life_seconds,
        }});
        let config = home.join("pebble.json");
        fs::write(&config, settings.to_string()).unwrap();
        let mut pebble =
            Self { address: address.into(), config, tls_root, resolver: names.address, names, process: None };
        pebble.start();
        pebble
    }

    pub fn directory(&self) -> String {
        format!("https://{}:14000/dir", self.address)
    }

    /// It forgets everything between runs, its root and its accounts too.
    pub fn start(&mut self) {
        self.process = None;
        let mut command = Command::new("pebble");
        command.arg("-config").arg(&self.config).args(["-strict", "-dnsserver", &self.resolver.to_string()]);
        command.envs([
            ("PEBBLE_VA_NOSLEEP", "1"),
            ("PEBBLE_WFE_NONCEREJECT", "0"),
            ("PEBBLE_AUTHZREUSE", "0"),
        ]);
        self.process = Some(Background::start(&mut command));
        until_eq(
            || [14_000, 15_000].map(|port| TcpStream::connect((&*self.address, port)).is_ok()),
            [true; 2],
        );
    }

    pub fn issued(&self) -> usize {
        self.process.as_ref().unwrap().stdout().matches("Issued certificate serial").count()
    }

    pub fn require_account(&mut self, kid: &str, key: &str) {
        let mut settings: serde_json::Value =
            serde_json::from_slice(&fs::read(&self.config).unwrap()).unwrap();
        settings["pebble"]["externalAccountBindingRequired"] = true.into();
        settings["pebble"]["externalAccountMACKeys"] = json!({ kid: key });
        fs::write(&self.config, settings.to_string()).unwrap();
        self.start();
    }

    /// A file with the root of the certificates that it issues.
    pub fn root(&self) -> PathBuf {
        let (file, url) = (
            self.config.with_file_name("pebble-root.pem"),
            format!("https://{}:15000/roots/0", self.address),
        );
        run(Command::new("curl")
            .args(["-sS", "--noproxy", "*", "--cacert"])
            .arg(&self.tls_root)
            .arg("-o")
            .arg(&file)
            .arg(url))
        .ok();
        file
    }
}
