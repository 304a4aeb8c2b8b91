use std::{net::SocketAddr, time::Duration};

use http_body_util::BodyExt;
use mcp_proto::duration::Period;
use tokio::io::AsyncWriteExt;

use super::rig::*;

/// Answers `/quiet` with a head alone, and anything else without end.
async fn endless() -> SocketAddr {
    tcp_backend(|mut tcp, _| async move {
        let is_quiet = read_head(&mut tcp).await.contains("/quiet");
        tcp.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
        while !is_quiet && tcp.write_all(&[b'x'; 1 << 16]).await.is_ok() {}
        read_until_closed(tcp).await;
    })
    .await
}

#[tokio::test]
async fn a_download_that_is_not_read_is_cut_and_a_quiet_one_beside_it_is_not() {
    let rig = Rig::limited(|limits| limits.send_timeout = Period(Duration::from_millis(300)));
    let (mut one, mut two) = (rig.visit(&[endless().await], H1).await, rig.visitor().http(H2).await);
    let _quiet = two.send(two.request("GET", "/quiet"), whole("")).await;
    let mut unread = Vec::new();
    for http in [&mut one, &mut two] {
        unread.push(http.send(http.request("GET", "/"), whole("")).await);
    }
    rig.counts("download_stalled", 2).await;
    for response in unread {
        soon(response.collect()).await.unwrap_err();
    }
    assert_eq!(two.send(two.request("GET", "/quiet"), whole("")).await.status(), 200);
    assert_eq!(rig.route().await.failures["download_stalled"], 2);
}

#[tokio::test]
async fn past_the_limit_the_download_that_has_waited_longest_is_cut() {
    let rig = Rig::limited(|limits| limits.max_stalled_downloads = 2);
    rig.serve(vec![rig.l7(NAME, &[endless().await])]).await;
    let mut unread = Vec::new();
    for protocol in [H1, H2, H1, H2, H1] {
        let mut http = rig.visitor().http(protocol).await;
        unread.push((http.send(http.request("GET", "/"), whole("")).await, http));
    }
    rig.counts("download_stalled", 3).await;
    until(async || rig.status().await.listeners[0].active_connections == 2).await;
}
