//! The same traffic through nginx, and through an edge and a worker, to one backend.

mod cases;
mod message;

use std::{
    collections::BTreeSet,
    fs,
    net::SocketAddr,
    process::{Child, Command},
    sync::{Arc, Mutex},
};

use cases::Case;
use http_body_util::BodyExt;
use message::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::rig::*;

const MANUAL: &str = include_str!("../../../../../docs/proxy.md");

struct Nginx(Child);

impl Nginx {
    /// With the settings that guides to running an application behind it give.
    async fn start(rig: &Rig, address: SocketAddr, backend: SocketAddr) -> Self {
        let (files, folder) = (rig.ca.issue(NAME).write(&rig.path("nginx-pair")), rig.path("nginx"));
        let kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
        let temporary = kinds.map(|kind| format!("{kind}_temp_path {kind};")).concat();
        let config = format!(
            "daemon off; master_process off; pid pid; error_log log; events {{}}
            http {{ access_log off; {temporary} server {{
                listen {address} ssl http2; ssl_protocols TLSv1.3; ssl_certificate {}; ssl_certificate_key {};
                location / {{
                    proxy_pass http://{backend}; proxy_http_version 1.1; proxy_buffering off;
                    proxy_set_header Host $http_host; proxy_set_header X-Forwarded-Host $http_host;
                    proxy_set_header X-Real-IP $remote_addr; proxy_set_header X-Forwarded-For $remote_addr;
                    proxy_set_header X-Forwarded-Proto https; proxy_set_header X-Forwarded-Port 443;
                }}
            }} }}",
            files.chain_path, files.key_path
        );
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join("conf"), config).unwrap();
        let nginx =
            Self(spawn(Command::new("nginx").args(["-e", "log", "-c", "conf", "-p"]).arg(folder)).await);
        until(async || tokio::net::TcpStream::connect(address).await.is_ok()).await;
        nginx
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// The backend's next answer, and the last request that it got.
type Script = Arc<Mutex<(String, Option<Message>)>>;

async fn backend(script: Script) -> SocketAddr {
    tcp_backend(move |mut tcp, _| {
        let script = script.clone();
        async move {
            let mut bytes = Vec::new();
            while tcp.read_buf(&mut bytes).await.is_ok_and(|count| count > 0) {
                let Some(request) = Message::parse(&bytes) else { continue };
                script.lock().unwrap().1 = Some(request);
                // It closes, and says so, since a proxy could otherwise pick the connection at that moment.
                let answer = script.lock().unwrap().0.replacen("OK\r\n", "OK\r\nConnection: close\r\n", 1);
                let _ = tcp.write_all(answer.as_bytes()).await;
                return;
            }
        }
    })
    .await
}

/// What the backend got, and what the client got.
async fn observe(visitor: &Visitor, protocol: &str, case: &Case, script: &Script) -> [Option<Message>; 2] {
    *script.lock().unwrap() = (case.response.clone(), None);
    let answer = if protocol == H1 {
        Message::parse(visitor.raw(&case.request).await.as_bytes())
    } else {
        let mut http = visitor.http(H2).await;
        let request = http.request("GET", "/").header("cookie", "a=1").header("cookie", "b=2");
        match http.try_send(request, whole("")).await.map(http::Response::into_parts) {
            Err(_) => None,
            Ok((head, body)) => soon(body.collect()).await.ok().map(|body| {
                let fields = head.headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes()));
                Message::new(head.status.as_str().into(), fields, body.to_bytes().into())
            }),
        }
    };
    [script.lock().unwrap().1.take(), answer.map(|answer| answer.without_own_page(&case.response))]
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn both_hops_differ_from_nginx_exactly_where_the_manual_says() {
    let script = Script::default();
    let backend = backend(script.clone()).await;
    let (edge, _worker) = two_hops(backend).await;
    let ours = edge.visitor();
    let theirs = ours.clone().at(free_address());
    let _nginx = Nginx::start(&edge, theirs.to, backend).await;

    let section = MANUAL.split_once("\n## Beside nginx\n").unwrap().1.split("\n## ").next().unwrap();
    let rows = section.lines().filter_map(|line| line.strip_prefix("| ")?.split(" | ").next());
    let listed = BTreeSet::from_iter(rows.skip(1));
    let (mut differing, mut unlisted) = (BTreeSet::new(), Vec::new());
    for (protocol, cases) in [(H1, cases::requests()), (H1, cases::responses()), (H2, cases::responses())] {
        for case in cases {
            let seen = [
                observe(&theirs, protocol, &case, &script).await,
                observe(&ours, protocol, &case, &script).await,
            ];
            if seen[0] != seen[1] {
                differing.insert(case.topic);
                let [asked, answered] = [&case.request, &case.response].map(|text| format!("{text:?}"));
                let [nginx, mcp] = seen;
                let found =
                    format!("{protocol} {asked:.150} {answered:.100}\n  nginx: {nginx:?}\n  mcp: {mcp:?}");
                unlisted.extend((!listed.contains(case.topic)).then_some(found));
            }
        }
    }
    assert!(unlisted.is_empty(), "{}", unlisted.join("\n"));
    assert_eq!(differing, listed);
}
