use mcp_proto::store::Listener;

use super::rig::*;

#[tokio::test]
async fn only_a_trusted_proxy_can_name_the_client() {
    let (rig, site) = (Rig::start(), Site::plain("a").await);
    let (cdn, stranger) = (rig.visitor(), rig.visitor());
    let trusted_proxies = vec![cdn.from.to_string(), "10.0.0.0/8".into()];
    rig.set(table(vec![Listener {
        trusted_proxies,
        ..listener(rig.address, vec![rig.l7(NAME, &[site.address])])
    }]))
    .await;
    let own = [&cdn, &stranger].map(|visitor| visitor.from.to_string());
    for (visitor, said, believed) in [
        (&cdn, &["192.0.2.1"][..], "192.0.2.1"),
        (&cdn, &["198.51.100.9, 192.0.2.1, 10.1.1.1"], "192.0.2.1"),
        (&cdn, &["10.2.2.2", "192.0.2.1:4711"], "192.0.2.1"),
        (&cdn, &["[2001:db8::1]:4711"], "2001:db8::1"),
        (&cdn, &["192.0.2.1, unknown"], &own[0]),
        (&cdn, &[], &own[0]),
        (&stranger, &["192.0.2.1, 10.1.1.1"], &own[1]),
    ] {
        let mut http = visitor.http(H1).await;
        let request = http.request("GET", "/").header("x-real-ip", "198.51.100.9");
        let page =
            http.fetch(said.iter().fold(request, |request, it| request.header("x-forwarded-for", *it))).await;
        assert_eq!([page.saw("x-forwarded-for"), page.saw("x-real-ip")], [[believed]; 2], "{said:?}");
    }
}

#[tokio::test]
async fn a_websockets_header_names_keep_their_case_across_both_hops() {
    let backend = tcp_backend(|mut tcp, _| async move {
        let is_understood = read_head(&mut tcp).await.contains("\r\nSec-WebSocket-Key: a\r\n");
        let answer = if is_understood { "200 OK\r\nSec-WebSocket-Accept: b" } else { "400 Bad" };
        let answer = format!("HTTP/1.1 {answer}\r\nContent-Length: 0\r\n\r\n");
        tokio::io::AsyncWriteExt::write_all(&mut tcp, answer.as_bytes()).await.unwrap();
    });
    let (edge, _worker) = two_hops(backend.await).await;
    let asked = "Connection: close, Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Key: a";
    let answer = edge.visitor().raw(&format!("GET / HTTP/1.1\r\nHost: {NAME}\r\n{asked}\r\n\r\n")).await;
    assert!(answer.contains("\r\nSec-WebSocket-Accept: b\r\n"), "{answer}");
}
