//! What the tests of routes share: real clients, a web service, certificates and a public name server.

use std::{
    collections::BTreeMap,
    fs,
    net::{Ipv4Addr, SocketAddr, UdpSocket},
    path::Path,
    process::Command,
    sync::{Arc, Mutex},
    thread,
};

use hickory_proto::{
    op::{Message, ResponseCode},
    rr::{RData, Record, RecordType},
};
use mcp_testkit::{Fleet, Ran, program, run};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::Value;

/// A process that serves `greeting` and the client's address on $PORT. Keys may follow it.
pub fn web(greeting: &str) -> String {
    let program = program("mcp-agent");
    format!(
        "[[components]]\nname = 'web'\nruntime = 'process'\ncmd = [{program:?}, 'example', 'web']\nenv = ['GREETING={greeting}']\n"
    )
}

pub fn public(hostname: &str) -> String {
    format!("[[components.routes]]\nport = 8443\nmode = 'l7'\nhostname = '{hostname}'\npublic = true\n")
}

pub const INTERNAL: &str = "[[components.routes]]\nport = 8443\nmode = 'l7'\n";

pub fn ip<'a>(fleet: &'a Fleet, node: &str) -> &'a str {
    fleet.node(node)["ip"].as_str().unwrap()
}

pub fn edge(fleet: &Fleet) -> &str {
    fleet.summary["edge"].as_str().unwrap()
}

/// Asks for `https://hostname/` at `address`, trusting only `root`.
pub fn curl_trusting(root: &Path, address: &str, hostname: &str, options: &[&str]) -> Ran {
    let mut curl = Command::new("curl");
    curl.args([
        "-sS",
        "--noproxy",
        "*",
        "--fail-with-body",
        "-m",
        "20",
        "--capath",
        "/nonexistent",
        "--cacert",
    ])
    .arg(root);
    run(curl
        .args(["--connect-to", &format!("::{address}")])
        .args(options)
        .arg(format!("https://{hostname}/")))
}

pub fn curl(fleet: &Fleet, address: &str, hostname: &str, options: &[&str]) -> Ran {
    curl_trusting(&fleet.dir().join("ca.pem"), address, hostname, options)
}

/// The first line of the page at a public name, or curl's complaint.
pub fn visit(fleet: &Fleet, hostname: &str) -> String {
    let visit = curl(fleet, edge(fleet), hostname, &[]);
    (visit.stderr + &visit.stdout).lines().next().unwrap_or_default().to_owned()
}

pub fn dig(fleet: &Fleet, node: &str, arguments: &[&str]) -> String {
    let server: SocketAddr = fleet.node(node)["dns"].as_str().unwrap().parse().unwrap();
    let at = [format!("@{}", server.ip()), format!("-p{}", server.port())];
    run(Command::new("dig").args(at).args(["+tries=1", "+short"]).args(arguments)).stdout.trim().to_owned()
}

/// The expiry of the certificate that the edge serves, as openssl reads it, in RFC 3339.
pub fn served_expiry(fleet: &Fleet, hostname: &str) -> String {
    let script =
        r#"openssl s_client -connect "$0" -servername "$1" | openssl x509 -noout -enddate -dateopt iso_8601"#;
    let said = run(Command::new("sh").args(["-c", script, edge(fleet), hostname])).stdout;
    said.trim().trim_start_matches("notAfter=").replace(' ', "T")
}

/// The name's row in `mcp edge list --json`, or null.
pub fn edge_route(fleet: &Fleet, hostname: &str) -> Value {
    let listed = fleet.mcp(&["edge", "list", "--json"]).json();
    listed.as_array().unwrap().iter().find(|route| route["hostname"] == hostname).cloned().unwrap_or_default()
}

/// Restarts a daemon with its configuration changed.
pub fn reconfigure(fleet: &mut Fleet, daemon: &str, edit: impl FnOnce(String) -> String) {
    let file = daemon
        .split_once('/')
        .map_or("master/mcp-master.toml".into(), |(node, it)| format!("{node}/mcp-{it}.toml"));
    fleet.kill(daemon);
    fleet.edit(&file, edit);
    fleet.up();
}

/// An authority that is not the fleet's.
pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    /// Writes its root certificate to `file`.
    pub fn new(file: &Path) -> Self {
        let mut parameters = CertificateParams::default();
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        parameters.distinguished_name.push(DnType::CommonName, "Test root");
        let issuer = CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap();
        fs::write(file, issuer.pem()).unwrap();
        Self(issuer)
    }

    /// Writes `<name>.pem` and `<name>.key`, good until this year begins, and returns their paths.
    pub fn issue(&self, folder: &Path, name: &str, year: i32) -> [String; 2] {
        let (key, mut parameters) =
            (KeyPair::generate().unwrap(), CertificateParams::new([name.into()]).unwrap());
        parameters.not_after = rcgen::date_time_ymd(year, 1, 1);
        fs::create_dir_all(folder).unwrap();
        [("pem", parameters.signed_by(&key, &self.0).unwrap().pem()), ("key", key.serialize_pem())].map(
            |(extension, pem)| {
                let file = folder.join(format!("{name}.{extension}"));
                fs::write(&file, pem).unwrap();
                file.to_str().unwrap().to_owned()
            },
        )
    }
}

/// Stands in for public DNS.
pub struct NameServer {
    pub address: SocketAddr,
    records: Arc<Mutex<BTreeMap<String, Vec<Ipv4Addr>>>>,
}

impl NameServer {
    pub fn start() -> Self {
        Self::start_at((Ipv4Addr::LOCALHOST, 0).into())
    }

    pub fn start_at(address: SocketAddr) -> Self {
        let socket = UdpSocket::bind(address).unwrap();
        let server = Self { address: socket.local_addr().unwrap(), records: Arc::default() };
        let records = server.records.clone();
        thread::spawn(move || {
            let mut datagram = [0; 1500];
            while let Ok((length @ 1.., peer)) = socket.recv_from(&mut datagram) {
                let question = Message::from_vec(&datagram[..length]).unwrap();
                let (query, mut reply) = (
                    &question.queries[0],
                    Message::response(question.metadata.id, question.metadata.op_code),
                );
                reply.metadata.recursion_available = true;
                reply.add_query(query.clone());
                match records.lock().unwrap().get(query.name().to_string().trim_end_matches('.')) {
                    Some(addresses) if query.query_type() == RecordType::A => {
                        reply.add_answers(
                            addresses.iter().map(|it| {
                                Record::from_rdata(query.name().clone(), 1, RData::A((*it).into()))
                            }),
                        );
                    }
                    Some(_) => {}
                    None => reply.metadata.response_code = ResponseCode::NXDomain,
                }
                socket.send_to(&reply.to_vec().unwrap(), peer).unwrap();
            }
        });
        server
    }

    pub fn point(&self, name: &str, addresses: &[&str]) {
        self.records
            .lock()
            .unwrap()
            .insert(name.into(), addresses.iter().map(|it| it.parse().unwrap()).collect());
    }

    /// Makes it the master's resolver.
    pub fn serve(&self, fleet: &mut Fleet) {
        reconfigure(fleet, "master", |config| format!("{config}\n[dns]\nresolver = '{}'\n", self.address));
    }
}

impl Drop for NameServer {
    fn drop(&mut self) {
        // An empty datagram ends its thread.
        let _ = UdpSocket::bind((self.address.ip(), 0)).and_then(|socket| socket.send_to(&[], self.address));
    }
}
