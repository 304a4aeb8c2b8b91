use std::net::SocketAddr;

use mcp_proto::store::Listener;
use tokio::io::AsyncWriteExt;

use super::rig::*;

const FORGED: &str = "203.0.113.9";

async fn forge(http: &mut Http) -> Page {
    let mut request = http.to(&format!("{NAME}:8443"), "/");
    let names = ["for", "for", "host", "proto", "port", "user"].map(|name| format!("x-forwarded-{name}"));
    for name in names.iter().map(String::as_str).chain(["forwarded", "x-real-ip", "x_forwarded_for"]) {
        request = request.header(name, FORGED);
    }
    http.fetch(request).await
}

async fn assert_sees_the_truth(visitor: Visitor) {
    for protocol in [H1, H2] {
        let page = forge(&mut visitor.http(protocol).await).await;
        assert!(!page.text.contains(FORGED), "{}", page.text);
        assert_eq!(page.saw("x-forwarded-for"), [visitor.from.to_string()]);
        assert_eq!(page.saw("x-forwarded-host"), [format!("{NAME}:8443")]);
        assert_eq!([page.saw("x-forwarded-proto"), page.saw("x-forwarded-port")], [["https"], ["8443"]]);
    }
}

#[tokio::test]
async fn after_two_hops_the_backend_sees_the_client_and_none_of_its_claims() {
    let (edge, _worker) = two_hops(Site::plain("a").await.address).await;
    assert_sees_the_truth(edge.visitor()).await;
}

#[tokio::test]
async fn a_worker_believes_no_client_without_an_edges_certificate() {
    let (_edge, worker) = two_hops(Site::plain("a").await.address).await;
    assert_sees_the_truth(worker.visitor()).await;

    let impostor = worker.visitor().showing(Authority::root("Edges").issue("edge"));
    assert_eq!(impostor.raw(&format!("GET / HTTP/1.1\r\nhost: {NAME}\r\n\r\n")).await, "");
    worker.counts("handshake_failed", 1).await;
}

#[tokio::test]
async fn a_listener_with_no_edge_authority_asks_for_no_certificate() {
    let (rig, site) = (Rig::start(), Site::plain("a").await);
    rig.serve(vec![rig.l7(NAME, &[site.address])]).await;
    assert_sees_the_truth(rig.visitor().showing(Authority::root("Stranger").issue("edge"))).await;
}

#[tokio::test]
async fn an_open_connection_is_believed_only_while_its_authority_is() {
    let (rig, site) = (Rig::start(), Site::plain("a").await);
    let (old, new) = (Authority::root("Old"), Authority::root("New"));
    let trust = async |edge_ca_pem: String| {
        let listener = listener(rig.address, vec![rig.l7(NAME, &[site.address])]);
        rig.set(table(vec![Listener { edge_ca_pem, ..listener }])).await.listeners.remove(0).routes.remove(0)
    };
    trust(old.root_pem.clone()).await;
    let mut http = rig.visitor().showing(old.issue("edge")).http(H2).await;
    let both = old.root_pem.clone() + &new.root_pem;
    for (pem, is_believed) in
        [(old.root_pem, true), (both, true), (new.root_pem, false), (String::new(), false)]
    {
        trust(pem).await;
        assert_eq!(forge(&mut http).await.text.contains(FORGED), is_believed);
    }
    assert!(trust("rubbish".into()).await.error.contains("edges' authority"));
    assert!(!forge(&mut http).await.text.contains(FORGED));
}

#[tokio::test]
async fn a_host_sent_to_the_edge_reaches_no_internal_service() {
    let (public, internal) = (Site::plain("public").await, Site::plain("internal").await);
    let (edge, worker) = (Rig::start(), Rig::start());
    worker.serve(vec![worker.l7(NAME, &[public.address]), worker.l7(OTHER, &[internal.address])]).await;
    edge.serve(vec![edge.reencrypting(worker.address, &worker.ca)]).await;
    for protocol in [H1, H2] {
        let mut http = edge.visitor().http(protocol).await;
        assert_eq!(http.fetch(http.to(OTHER, "/")).await.status, 421);
        assert_eq!(http.get("/").await.saw("site"), ["public"]);
    }
    assert_eq!(internal.open_connections(), 0);
}

#[tokio::test]
async fn the_workers_verdict_reaches_the_client_through_the_edge() {
    let (edge, _worker) = two_hops(free_address()).await;
    assert_eq!(edge.visitor().http(H1).await.get("/").await.error(), (502, "connection_refused"));
    assert_eq!(edge.route().await.failures, [("server_error".into(), 1)].into());
}

/// Signs a connection in, as IIS does, and tells each request who it is.
async fn backend_that_signs_in_connections() -> SocketAddr {
    tcp_backend(|mut stream, _| async move {
        let mut user = "nobody".to_owned();
        while let head = read_head(&mut stream).await.to_lowercase()
            && !head.is_empty()
        {
            let claimed =
                head.lines().find_map(|line| line.strip_prefix("authorization: ")?.split(' ').nth(1));
            user = claimed.map_or(user, String::from);
            let response = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{user}", user.len());
            stream.write_all(response.as_bytes()).await.unwrap();
        }
    })
    .await
}

#[tokio::test]
async fn a_backend_connection_that_a_client_has_signed_in_serves_that_client_alone() {
    let (edge, worker) = two_hops(backend_that_signs_in_connections().await).await;
    for (rig, protocol, scheme) in
        [(&worker, H1, "NTLM"), (&worker, H2, "negotiate"), (&edge, H1, "Negotiate"), (&edge, H2, "NTLM")]
    {
        let (mut ada, mut other) = (rig.visitor().http(protocol).await, rig.visitor().http(protocol).await);
        assert_eq!(other.get("/").await.text, "nobody");
        assert_eq!(
            ada.fetch(ada.request("GET", "/").header("authorization", format!("{scheme} ada"))).await.text,
            "ada"
        );
        assert_eq!([other.get("/").await.text, ada.get("/").await.text], ["nobody", "ada"]);
        drop(ada);
        assert_eq!(rig.visitor().http(protocol).await.get("/").await.text, "nobody");
    }
}
