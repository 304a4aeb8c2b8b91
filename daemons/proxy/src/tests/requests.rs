use super::rig::*;

#[tokio::test]
async fn both_versions_of_http_are_served_over_both_versions_of_tls() {
    let (rig, site) = (Rig::start(), Site::plain("a").await);
    rig.serve(vec![rig.l7(NAME, &[site.address])]).await;
    for version in rustls::ALL_VERSIONS {
        for protocol in [H1, H2] {
            let mut visitor = rig.visitor();
            visitor.version = version;
            let page = visitor.http(protocol).await.post("/a//b/../%2f?x=1;y&&z=%zz", whole("hello")).await;
            assert_eq!(page.saw("target"), ["/a//b/../%2f?x=1;y&&z=%zz"]);
            assert_eq!(
                [page.saw("host"), page.saw("version"), page.saw("received")],
                [[NAME], ["HTTP/1.1"], ["5"]]
            );
        }
    }
}

#[tokio::test]
async fn a_request_for_another_host_reaches_no_backend() {
    let (rig, wiki, mail) = (Rig::start(), Site::plain("wiki").await, Site::plain("mail").await);
    rig.serve(vec![rig.l7(NAME, &[wiki.address]), rig.l7(OTHER, &[mail.address])]).await;
    for protocol in [H1, H2] {
        let mut http = rig.visitor().http(protocol).await;
        for host in [OTHER, "unknown.test", "wiki.example.test:1@mail.example.test"] {
            assert_eq!(
                http.fetch(http.to(host, "/")).await.error(),
                (421, "destination_not_found"),
                "{host}"
            );
        }
        assert_eq!(http.fetch(http.to("WIKI.example.test.:8443", "/")).await.saw("site"), ["wiki"]);
    }
    assert_eq!(mail.open_connections(), 0);
}

#[tokio::test]
async fn a_request_cannot_name_one_host_to_the_proxy_and_another_to_the_backend() {
    let (rig, site) = (Rig::start(), Site::plain("a").await);
    let mut http = rig.visit(&[site.address], H2).await;
    assert_eq!(http.fetch(http.request("GET", "/").header("host", OTHER)).await.saw("host"), [NAME]);

    let ask = async |head: String| rig.visitor().raw(&format!("{head}\r\nconnection: close\r\n\r\n")).await;
    let absolute = ask(format!("GET https://{NAME}/ HTTP/1.1\r\nhost: {OTHER}")).await;
    assert!(absolute.contains(&format!("\nhost: {NAME}\n")) && !absolute.contains(OTHER), "{absolute}");
    assert!(ask("GET / HTTP/1.0".into()).await.contains(&format!("\nhost: {NAME}\n")));
    for (head, status) in [
        (format!("GET https://{OTHER}/ HTTP/1.1\r\nhost: {NAME}"), "421"),
        (format!("GET / HTTP/1.1\r\nhost: {NAME}\r\nhost: {OTHER}"), "400"),
        (format!("CONNECT {NAME}:443 HTTP/1.1\r\nhost: {NAME}"), "400"),
        ("GET / HTTP/1.1".into(), "400"),
    ] {
        assert_eq!(&ask(head.clone()).await[9..12], status, "{head}");
    }
}

#[tokio::test]
async fn hop_by_hop_headers_stop_at_the_proxy() {
    let (rig, site) = (Rig::start(), Site::plain("a").await);
    let mut http = rig.visit(&[site.address], H1).await;
    let request = http
        .request("GET", "/")
        .header("connection", "Upgrade, X-Private, x-forwarded-for, host")
        .header("upgrade", "h2c")
        .header("x-private", "1")
        .header("keep-alive", "timeout=5")
        .header("proxy-authorization", "secret")
        .header("te", "gzip")
        .header("authorization", "kept");
    let page = http.fetch(request).await;
    for name in ["connection", "upgrade", "x-private", "keep-alive", "proxy-authorization", "te"] {
        assert!(page.saw(name).is_empty(), "{name}");
    }
    assert_eq!([page.saw("authorization"), page.saw("host")], [["kept"], [NAME]]);
    assert_eq!(page.saw("x-forwarded-for").len(), 1);

    let old = "HTTP/1.0 200 OK\r\nconnection: close, x-private\r\nx-private: 1\r\nset-cookie: a\r\nset-cookie: b\r\n\r\nhi";
    let mut http = rig.visit(&[canned_backend(old).await], H1).await;
    for _ in 0..2 {
        let page = http.get("/").await;
        assert_eq!((page.text.as_str(), page.headers.get_all("set-cookie").iter().count()), ("hi", 2));
        assert!(!page.headers.contains_key("x-private") && !page.headers.contains_key("connection"));
    }
}

#[tokio::test]
async fn cookies_split_by_http2_are_joined_for_http1() {
    let (rig, site) = (Rig::start(), Site::plain("a").await);
    let mut http = rig.visit(&[site.address], H2).await;
    let page = http.fetch(http.request("GET", "/").header("cookie", "a=1").header("cookie", "b=2")).await;
    assert_eq!(page.saw("cookie"), ["a=1; b=2"]);
}

#[tokio::test]
async fn a_chunked_body_is_framed_anew_whatever_length_it_claims() {
    let (rig, site) = (Rig::start(), Site::plain("a").await);
    rig.serve(vec![rig.l7(NAME, &[site.address])]).await;
    let head = format!("GET / HTTP/1.1\r\nhost: {NAME}\r\nconnection: close\r\ncontent-length: 1\r\n");
    let answer =
        rig.visitor().raw(&format!("{head}transfer-encoding: chunked\r\n\r\n3\r\nabc\r\n0\r\n\r\n")).await;
    assert!(answer.contains("received: 3") && !answer.contains("\ncontent-length: 1\n"), "{answer}");
}

#[tokio::test]
async fn head_keeps_its_length_and_has_no_body() {
    let (rig, backend) =
        (Rig::start(), canned_backend("HTTP/1.1 200 OK\r\ncontent-length: 42\r\n\r\n").await);
    for protocol in [H1, H2] {
        let mut http = rig.visit(&[backend], protocol).await;
        let page = http.fetch(http.request("HEAD", "/")).await;
        assert_eq!((page.headers["content-length"].as_bytes(), page.text.as_str()), (&b"42"[..], ""));
        assert_eq!(http.fetch(http.to(OTHER, "/").method("HEAD")).await.text, "");
    }
}

#[tokio::test]
async fn an_old_connection_follows_the_new_table() {
    for protocol in [H1, H2] {
        let (rig, old, new) = (Rig::start(), Site::plain("old").await, Site::plain("new").await);
        let mut http = rig.visit(&[old.address], protocol).await;
        assert_eq!(http.get("/").await.saw("site"), ["old"]);
        rig.serve(vec![rig.l7(NAME, &[new.address])]).await;
        assert_eq!(http.get("/").await.saw("site"), ["new"]);
        until(async || old.open_connections() == 0).await;
        rig.serve(vec![rig.l7(OTHER, &[new.address])]).await;
        assert_eq!(http.get("/").await.status, 421);
    }
}
