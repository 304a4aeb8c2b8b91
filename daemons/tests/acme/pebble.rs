//! Let's Encrypt's own test authority.

use std::{
    fs,
    net::{SocketAddr, TcpStream},
    path::PathBuf,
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
        let (address, tls_root) = (format!("{}9", ip(fleet, "hub")), fleet.home().join("pebble-tls.pem"));
        let [certificate, key] = Authority::new(&tls_root).issue(fleet.home(), &address, 2999);
        let settings = json!({ "pebble": {
            "listenAddress": format!("{address}:14000"), "managementListenAddress": format!("{address}:15000"),
            "certificate": certificate, "privateKey": key, "httpPort": 4080, "tlsPort": 4443,
            "certificateValidityPeriod": life_seconds,
        }});
        let config = fleet.home().join("pebble.json");
        fs::write(&config, settings.to_string()).unwrap();
        reconfigure(fleet, "edge/agent", |agent| {
            format!("{agent}\n{section} = 'https://{address}:14000/dir'\nca_cert = {tls_root:?}\n")
        });
        let names = NameServer::start();
        let mut pebble = Self { address, config, tls_root, resolver: names.address, names, process: None };
        pebble.start();
        pebble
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
