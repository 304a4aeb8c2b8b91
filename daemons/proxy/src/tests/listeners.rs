use std::net::{SocketAddr, TcpListener};

use mcp_proto::store::{PlainListener, ProxyTable};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::rig::*;

fn client_hello(visitor: &Visitor) -> Vec<u8> {
    let mut client =
        rustls::ClientConnection::new(visitor.config(H1), visitor.name.try_into().unwrap()).unwrap();
    let mut hello = Vec::new();
    client.write_tls(&mut hello).unwrap();
    hello
}

/// Reads to the end, and only then says what it read.
async fn patient_echo() -> SocketAddr {
    tcp_backend(|mut tcp, _| async move {
        let mut bytes = Vec::new();
        tcp.read_to_end(&mut bytes).await.unwrap();
        tcp.write_all(&bytes).await.unwrap();
    })
    .await
}

async fn assert_passed_through(rig: &Rig, bytes: &[u8], step: usize) {
    let mut tcp = rig.visitor().tcp().await.unwrap();
    for segment in bytes.chunks(step) {
        tcp.write_all(segment).await.unwrap();
        // A round trip through the proxy's one thread, which reads the segment meanwhile.
        rig.status().await;
    }
    tcp.shutdown().await.unwrap();
    let mut echoed = Vec::new();
    soon(tcp.read_to_end(&mut echoed)).await.unwrap();
    assert_eq!(echoed, bytes);
}

#[tokio::test]
async fn one_listener_terminates_one_name_and_passes_another_through() {
    let (rig, own_ca) = (Rig::start(), Authority::root("Own"));
    let plain = Site::plain("plain").await;
    let secure = Site::start("secure", Some(own_ca.issue(OTHER).server(&[H2], None))).await;
    rig.serve(vec![l4(OTHER, &[free_address(), secure.address]), rig.l7(NAME, &[plain.address])]).await;

    assert_eq!(rig.visitor().http(H2).await.get("/").await.saw("site"), ["plain"]);
    let passed = Visitor::new(rig.address, &own_ca).asking_for(OTHER).http(H2).await.get("/").await;
    assert_eq!((passed.saw("site"), passed.saw("x-forwarded-for")), (vec!["secure"], vec![]));
    let route = rig.route().await;
    assert_eq!((route.served, route.failures["connection_refused"]), (1, 1));
}

#[tokio::test]
async fn a_hello_in_many_segments_passes_whole_and_so_does_a_half_close() {
    let rig = Rig::start();
    rig.serve(vec![l4(NAME, &[patient_echo().await])]).await;
    let hello = client_hello(&rig.visitor());
    // The same hello as two records.
    let records = hello[5..]
        .chunks(hello.len() / 2)
        .flat_map(|part| [&hello[..3], &u16::try_from(part.len()).unwrap().to_be_bytes(), part].concat());
    let bytes: Vec<u8> = records.chain(*b"and what follows").collect();
    assert_passed_through(&rig, &bytes, 97).await;
}

#[tokio::test]
async fn a_server_name_matches_in_any_case_and_with_a_final_dot() {
    let rig = Rig::start();
    rig.serve(vec![l4(NAME, &[patient_echo().await])]).await;
    // rustls would trim the dot, so it replaces a letter.
    let mut hello = client_hello(&rig.visitor().asking_for("wiki.example.testx"));
    let at = hello.windows(NAME.len()).position(|window| window == NAME.as_bytes()).unwrap();
    hello[at..=at + NAME.len()].copy_from_slice(b"Wiki.EXAMPLE.test.");
    assert_passed_through(&rig, &hello, hello.len()).await;
}

#[tokio::test]
async fn what_finds_no_route_is_told_so_and_counted() {
    let rig = Rig::start();
    rig.serve(vec![l4(NAME, &[])]).await;
    drop(rig.visitor().tcp().await.unwrap());
    for name in [OTHER, "127.0.0.1"] {
        let error = rig.visitor().asking_for(name).tls(H1).await.unwrap_err();
        assert!(error.to_string().contains("UnrecognisedName"), "{error}");
    }
    converse(rig.visitor().tcp().await.unwrap(), "GET / HTTP/1.1\r\n\r\n").await;
    rig.visitor().tls(H1).await.unwrap_err();
    rig.counts("unknown_name", 2).await;
    rig.counts("handshake_failed", 1).await;
    rig.counts("destination_unavailable", 1).await;
    assert!(rig.log().contains("no route for mail.example.test"), "{}", rig.log());
}

#[tokio::test]
async fn a_listener_closes_when_the_table_drops_it() {
    let rig = Rig::start();
    rig.serve(vec![l4(NAME, &[])]).await;
    rig.visitor().tcp().await.unwrap();
    rig.set(table(vec![])).await;
    assert_eq!(rig.visitor().tcp().await.unwrap_err().kind(), std::io::ErrorKind::ConnectionRefused);
}

#[tokio::test]
async fn a_failed_bind_is_reported_and_mends_itself() {
    let (rig, site, plain) = (Rig::start(), Site::plain("a").await, free_address());
    let squatters = [rig.address, plain].map(|address| TcpListener::bind(address).unwrap());
    let wanted = ProxyTable {
        plain: Some(PlainListener { address: plain.to_string(), ..Default::default() }),
        ..table(vec![listener(rig.address, vec![rig.l7(NAME, &[site.address])])])
    };
    let status = rig.set(wanted).await;
    assert!(
        status.listeners[0].error.contains("in use") && status.plain_error.contains("in use"),
        "{status:?}"
    );

    drop(squatters);
    until(async || {
        let status = rig.status().await;
        status.listeners[0].error.is_empty() && status.plain_error.is_empty()
    })
    .await;
    assert_eq!(rig.visitor().http(H1).await.get("/").await.status, 200);
}

/// Below the kernel's own range, and free on every interface.
fn unused_port() -> u16 {
    let is_free = |port: &u16| TcpListener::bind(("0.0.0.0", *port)).is_ok();
    std::iter::repeat_with(|| fastrand::u16(10_000..16_000)).find(is_free).unwrap()
}

#[tokio::test]
async fn a_listener_on_one_address_shares_its_port_but_not_its_routes() {
    let (rig, public, internal) = (Rig::start(), Site::plain("public").await, Site::plain("internal").await);
    let port = unused_port();
    let [inside, outside] = [own_ip(), own_ip()].map(|ip| rig.visitor().at((ip, port).into()));
    let narrow = listener(inside.to, vec![rig.l7(OTHER, &[internal.address])]);
    let wide = listener(format!(":{port}"), vec![rig.l7(NAME, &[public.address])]);

    rig.set(table(vec![narrow.clone()])).await;
    let mut early = inside.clone().asking_for(OTHER).http(H1).await;
    let status = rig.set(table(vec![narrow.clone(), wide])).await;
    assert!(status.listeners.iter().all(|listener| listener.error.is_empty()), "{status:?}");

    let mut http = outside.http(H1).await;
    assert_eq!(http.get("/").await.saw("site"), ["public"]);
    assert_eq!(http.fetch(http.to(OTHER, "/")).await.status, 421);
    outside.clone().asking_for(OTHER).tls(H1).await.unwrap_err();
    inside.tls(H1).await.unwrap_err();
    assert_eq!(early.get("/").await.saw("site"), ["internal"]);

    rig.set(table(vec![narrow])).await;
    assert_eq!(inside.asking_for(OTHER).http(H2).await.get("/").await.saw("site"), ["internal"]);
    outside.tcp().await.unwrap_err();
}

#[tokio::test]
async fn a_port_that_cannot_be_had_on_every_interface_is_still_had_on_one() {
    let (rig, port) = (Rig::start(), unused_port());
    let _squatter = TcpListener::bind((own_ip(), port)).unwrap();
    let narrow = listener(SocketAddr::from((own_ip(), port)), vec![]);
    let status = rig.set(table(vec![listener(format!(":{port}"), vec![]), narrow])).await;
    assert!(status.listeners[0].error.contains("in use"), "{status:?}");
    assert_eq!(status.listeners[1].error, "");
}

#[tokio::test]
async fn plain_http_answers_challenges_and_redirects_listed_names_only() {
    let rig = Rig::start();
    let mut plain = PlainListener {
        address: rig.address.to_string(),
        hostnames: vec![NAME.into()],
        https_port: 443,
        challenges: [("token".into(), "token.proof".into())].into(),
    };
    let ask = async |host: &str, path: &str| {
        let request = format!("GET {path} HTTP/1.1\r\nhost: {host}\r\nconnection: close\r\n\r\n");
        converse(TcpStream::connect(rig.address).await.unwrap(), &request).await
    };
    rig.set(ProxyTable { plain: Some(plain.clone()), ..table(vec![]) }).await;
    let proof = ask(OTHER, "/.well-known/acme-challenge/token").await;
    assert!(proof.starts_with("HTTP/1.1 200") && proof.ends_with("\r\n\r\ntoken.proof"), "{proof}");
    let moved = ask("WIKI.example.test:80", "/a%20b?c=d").await;
    assert!(
        moved.starts_with("HTTP/1.1 308") && moved.contains(&format!("https://{NAME}/a%20b?c=d\r")),
        "{moved}"
    );
    assert!(ask(OTHER, "/").await.starts_with("HTTP/1.1 404"));

    plain.https_port = 8443;
    rig.set(ProxyTable { plain: Some(plain), ..table(vec![]) }).await;
    assert!(ask(NAME, "/").await.contains(&format!("https://{NAME}:8443/\r")));
}
