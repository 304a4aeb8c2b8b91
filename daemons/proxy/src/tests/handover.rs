use mcp_chassis::sockets::connect_unix;
use tokio::io::AsyncReadExt;

use super::rig::*;
use crate::succession::handover;

#[tokio::test]
async fn a_replaced_proxy_finishes_its_tunnels_and_streams_and_then_ends() {
    let site = Site::plain("a").await;
    let (mut edge, mut worker) = two_hops(site.address).await;
    let (mut socket, mut http) = (open_socket(&edge.visitor()).await, edge.visitor().http(H2).await);
    let (upload, body) = piecemeal();
    let mut stream = http.send(http.request("POST", "/echo"), body).await.into_body();
    let (mut kept, idle) = (edge.visitor().http(H1).await, edge.visitor().http(H1).await);

    let old = [worker.replace().await, edge.replace().await];
    until(async || edge.log().contains("has taken over")).await;
    if !kept.is_closed() {
        assert_eq!(kept.post("/", whole("a")).await.headers["connection"], "close");
    }
    until(async || idle.is_closed()).await;
    assert_eq!(edge.visitor().http(H1).await.post("/", whole("a")).await.status, 200);
    assert_eq!(edge.route().await.served, 1);
    assert_echoes(&mut socket).await;
    upload.send(piece("still here")).await.unwrap();
    assert_eq!(next_piece(&mut stream).await, "still here");
    assert!(!old.iter().any(Running::has_ended));

    drop((socket, upload, stream, http));
    until(async || old.iter().all(Running::has_ended)).await;
    edge.set(table(vec![])).await;
    until(async || edge.visitor().tcp().await.is_err()).await;
}

#[tokio::test]
async fn a_successor_that_dies_half_way_changes_nothing() {
    let (rig, site) = (Rig::start(), Site::plain("a").await);
    let mut http = rig.visit(&[site.address], H1).await;
    let mut successor = connect_unix(&handover::path_beside(&rig.config.proxy.socket)).await.unwrap();
    soon(successor.read_to_end(&mut Vec::new())).await.unwrap();
    drop(successor);
    until(async || rig.log().contains("failed to take over")).await;
    assert!(!http.get("/").await.headers.contains_key("connection"));
    assert_eq!(rig.visitor().http(H2).await.get("/").await.status, 200);
}

#[tokio::test]
async fn a_handover_waits_for_requests_that_wait_for_a_backend() {
    let (rig, site) = (Rig::start(), Site::plain("a").await);
    let route = rig.l7(NAME, &[site.address]);
    rig.serve(vec![held(&route, 60)]).await;
    let mut http = rig.visitor().http(H1).await;
    let replacing = async {
        rig.has_served(1).await;
        let mut successor = connect_unix(&handover::path_beside(&rig.config.proxy.socket)).await.unwrap();
        rig.serve(vec![route]).await;
        let mut offer = Vec::new();
        soon(successor.read_to_end(&mut offer)).await.unwrap();
        assert!(String::from_utf8_lossy(&offer).contains(&site.address.to_string()));
    };
    assert_eq!(tokio::join!(http.get("/"), replacing).0.status, 200);
}
