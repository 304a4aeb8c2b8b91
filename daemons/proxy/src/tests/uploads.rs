use std::time::Duration;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::sleep,
};

use super::rig::*;

const REFUSAL: &str =
    "HTTP/1.1 413 Content Too Large\r\ncontent-length: 9\r\nconnection: close\r\n\r\ntoo large";
const LARGE: usize = 20 << 20;

#[tokio::test]
async fn a_refusal_early_in_an_upload_reaches_a_client_that_sends_it_all_first() {
    let backend = canned_backend(REFUSAL).await;
    let (alone, (edge, _worker)) = (Rig::start(), two_hops(backend).await);
    alone.serve(vec![alone.l7(NAME, &[backend])]).await;
    for rig in [&alone, &edge] {
        for _ in 0..5 {
            let mut tls = rig.visitor().tls(H1).await.unwrap();
            let head = format!("POST / HTTP/1.1\r\nhost: {NAME}\r\ncontent-length: {LARGE}\r\n\r\n");
            soon(tls.write_all(&[head.as_bytes(), &vec![b'x'; LARGE]].concat())).await.unwrap();
            tls.flush().await.unwrap();
            let answer = read_until_closed(tls).await;
            assert!(answer.starts_with("HTTP/1.1 413") && answer.ends_with("too large"), "{answer}");
        }
        for _ in 0..20 {
            let page = rig.visitor().http(H2).await.post("/", whole(vec![b'x'; LARGE])).await;
            assert_eq!((page.status, &*page.text), (413, "too large"));
        }
    }
}

/// As one whose keep-alive ends just when a request is on its way.
#[tokio::test]
async fn a_post_is_not_risked_on_a_connection_that_an_application_may_be_closing() {
    const KEEP_ALIVE: Duration = Duration::from_millis(1200);
    let backend = tcp_backend(|mut tcp, _| async move {
        while tokio::time::timeout(KEEP_ALIVE, read_head(&mut tcp)).await.is_ok_and(|head| !head.is_empty()) {
            tcp.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
        }
        let _ = tcp.read_u8().await;
    })
    .await;
    let rig = Rig::start();
    let mut http = rig.visit(&[backend], H1).await;
    assert_eq!(http.post("/", whole("")).await.status, 204);
    sleep(KEEP_ALIVE + Duration::from_millis(100)).await;
    assert_eq!(http.post("/", whole("")).await.status, 204);
}
