use base64::prelude::{BASE64_STANDARD, Engine};
use mcp_proto::store::{ProxyRoute, RouteRules, Verifier};
use tokio::io::AsyncWriteExt;

use super::rig::*;

/// An edge, and a worker that has the rules.
async fn behind_an_edge(site: &Site, rules: RouteRules) -> (Rig, Rig) {
    let (edge, worker, edges) = (Rig::start(), Rig::start(), Authority::root("Edges"));
    worker.work(&edges, ruled(worker.l7(NAME, &[site.address]), "", rules)).await;
    edge.front(&edges, &[&worker]).await;
    (edge, worker)
}

#[tokio::test]
#[ignore = "needs htpasswd"]
async fn basic_auth_takes_each_hash_that_htpasswd_writes() {
    let (site, file) = (Site::plain("a").await, tempfile::NamedTempFile::new().unwrap());
    let users = [
        ("B", "pa:ss wörd"),
        ("m", "a"),
        ("m", "one of more than sixteen bytes, and more than thirty-two"),
        ("s", "plain"),
    ];
    for (number, (kind, password)) in users.iter().enumerate() {
        shell(&format!("htpasswd -nb{kind} user{number} '{password}' >> {}", file.path().display())).await;
    }
    let as_saved =
        format!("\u{feff}# admins\r\n{}", std::fs::read_to_string(file).unwrap().replace('\n', "\r\n"));
    let (edge, worker) =
        behind_an_edge(&site, RouteRules { htpasswd: Some(as_saved.into()), ..Default::default() }).await;
    for rig in [&edge, &worker] {
        let mut http = rig.visitor().http(H2).await;
        let challenge = http.get("/").await;
        assert!(
            challenge.status == 401
                && challenge.headers["www-authenticate"].to_str().unwrap().starts_with("Basic ")
        );
        for (number, (_, password)) in users.iter().enumerate() {
            let user = format!("user{number}");
            for (pair, status) in [
                (format!("{user}:{password}"), 200),
                (format!("{user}:{password}x"), 401),
                (format!("nobody:{password}"), 401),
                (format!("{user}:"), 401),
            ] {
                let request = http
                    .request("GET", "/")
                    .header("authorization", format!("basic {}", BASE64_STANDARD.encode(&pair)));
                assert_eq!(http.fetch(request).await.status, status, "{pair}");
            }
        }
    }
}

#[tokio::test]
async fn allow_and_rate_limit_go_by_the_real_client_on_either_listener() {
    let (site, [friend, other]) = (Site::plain("a").await, [own_ip(), own_ip()]);
    let headers =
        [("Strict-Transport-Security".into(), "max-age=1".into()), ("version".into(), String::new())].into();
    let rules = RouteRules {
        allow: vec![friend.to_string(), other.to_string()],
        rate_limit: "2/h".into(),
        headers,
        ..Default::default()
    };
    let (edge, worker) = behind_an_edge(&site, rules).await;
    let ask = async |rig: &Rig, from| {
        let mut visitor = rig.visitor();
        visitor.from = from;
        let mut http = visitor.http(H1).await;
        let page = http.fetch(http.request("GET", "/").header("x-forwarded-for", friend.to_string())).await;
        assert!(
            page.headers["strict-transport-security"] == "max-age=1" && !page.headers.contains_key("version")
        );
        (page.status, page.headers.contains_key("retry-after"))
    };
    assert_eq!([ask(&edge, own_ip()).await, ask(&worker, own_ip()).await], [(403, false); 2]);
    assert_eq!(
        [ask(&edge, friend).await, ask(&worker, friend).await, ask(&edge, friend).await],
        [(200, false), (200, false), (429, true)]
    );
    assert_eq!(ask(&edge, other).await, (200, false));
}

#[tokio::test]
async fn forward_auth_decides_and_alone_says_who_the_user_is() {
    let verifier = tcp_backend(|mut tcp, _| async move {
        let head = read_head(&mut tcp).await.to_lowercase();
        let told = [
            "get /verify?rd=1 ",
            "x-forwarded-uri: /a?b\r",
            "x-forwarded-method: post\r",
            "x-forwarded-host: wiki.",
        ];
        let answer = match (told.iter().all(|it| head.contains(it)), head.contains("cookie: session=1")) {
            (false, _) => "400 Bad",
            (true, false) => "302 Found\r\nLocation: https://login.example.test/",
            (true, true) => "200 OK\r\nRemote-User: ada\r\nSet-Cookie: session=2",
        };
        tcp.write_all(
            format!("HTTP/1.1 {answer}\r\nConnection: close\r\nContent-Length: 0\r\n\r\n").as_bytes(),
        )
        .await
        .unwrap();
    })
    .await;
    // The verifier is behind a proxy of its own, as a service is.
    let (gate, site) = (Rig::start(), Site::plain("a").await);
    gate.serve(vec![ProxyRoute { verifier_paths: vec!["/verify".into()], ..gate.l7(OTHER, &[verifier]) }])
        .await;
    let tls =
        Some(mcp_proto::store::BackendTls { roots_pem: gate.ca.root_pem.clone(), ..Default::default() });
    let forward_auth = Some(Verifier {
        url: format!("https://{OTHER}/verify?rd=1"),
        backends: vec![gate.address.to_string()],
        tls,
    });
    let (edge, _worker) = behind_an_edge(&site, RouteRules { forward_auth, ..Default::default() }).await;
    let mut http = edge.visitor().http(H2).await;
    let mut post = async |cookie| {
        let forged =
            http.request("POST", "/a?b").header("remote-user", "root").header("remote_groups", "admins");
        Page::read(
            http.send(forged.header("x-forwarded-uri", "/open").header("cookie", cookie), whole("body"))
                .await,
        )
        .await
    };

    assert_eq!(post("session=0").await.headers["location"], "https://login.example.test/");
    let page = post("session=1").await;
    assert_eq!(
        [page.saw("remote-user"), page.saw("remote_groups"), page.saw("received")],
        [vec!["ada"], vec![], vec!["4"]]
    );
    assert_eq!(page.headers["set-cookie"], "session=2");
    let (beside, _worker) =
        behind_an_edge(&site, RouteRules { drop_identity: true, ..Default::default() }).await;
    let mut open = beside.visitor().http(H1).await;
    assert_eq!(
        open.fetch(open.request("GET", "/").header("remote-user", "root")).await.saw("remote-user"),
        [""; 0]
    );
    drop(gate);
    assert_eq!((post("session=1").await.status, site.requests()), (502, 2));
}
