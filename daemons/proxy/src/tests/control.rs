use std::{fs, os::unix::fs::PermissionsExt};

use mcp_proto::{internal::GetStatusRequest, store::ProxyRoute};

use super::rig::*;

#[tokio::test]
async fn the_last_table_is_served_after_a_restart_with_no_agent() {
    let (mut rig, site) = (Rig::start(), Site::plain("a").await);
    let before = rig.set(table(vec![listener(rig.address, vec![rig.l7(NAME, &[site.address])])])).await;
    rig.restart();
    until(async || rig.visitor().tcp().await.is_ok()).await;
    assert_eq!(rig.visitor().http(H1).await.get("/").await.saw("site"), ["a"]);
    assert_eq!(rig.status().await.table_id, before.table_id);
    assert!(rig.path("run/proxy-table.bin").is_file());
}

#[tokio::test]
async fn a_corrupt_state_file_means_an_empty_table() {
    let mut rig = Rig::start();
    rig.serve(vec![l4(NAME, &[])]).await;
    fs::write(rig.config.proxy.state_path(), b"\xff\xff not a table").unwrap();
    rig.restart();
    let status = rig.status().await;
    assert_eq!((status.table_id.as_str(), status.listeners.len()), ("", 0));
    assert!(rig.log().contains("cannot read the saved table"), "{}", rig.log());
}

#[tokio::test]
async fn a_table_that_cannot_be_saved_is_served_and_saved_later() {
    let (rig, site) = (Rig::start(), Site::plain("a").await);
    let state = rig.config.proxy.state_path();
    fs::create_dir_all(&state).unwrap();
    assert_eq!(rig.visit(&[site.address], H1).await.get("/").await.status, 200);
    assert_eq!(rig.log().matches("would not survive a restart").count(), 1);
    fs::remove_dir(&state).unwrap();
    until(async || state.is_file()).await;
}

#[tokio::test]
async fn the_socket_is_private_and_is_not_taken_from_a_proxy_that_cannot_hand_over() {
    let rig = Rig::start();
    rig.status().await;
    assert_eq!(fs::metadata(&rig.config.proxy.socket).unwrap().permissions().mode() & 0o777, 0o600);
    fs::remove_file(crate::succession::handover::path_beside(&rig.config.proxy.socket)).unwrap();
    let error = soon(crate::server::run(rig.config.clone(), Vec::new(), async {})).await.unwrap_err();
    assert!(format!("{error:#}").contains("in use"), "{error:#}");
    assert_eq!(rig.status().await.version, mcp_proto::VERSION);
}

#[tokio::test]
async fn what_makes_no_sense_is_named_and_holds_up_nothing_else() {
    let (rig, site) = (Rig::start(), Site::plain("a").await);
    let routes = vec![
        rig.l7(NAME, &[site.address]),
        l4(&NAME.to_uppercase(), &[]),
        l4("../etc", &[]),
        ProxyRoute { mode: "l5".into(), ..l4("a.test", &[]) },
        ProxyRoute { mode: "l7".into(), ..l4("b.test", &[]) },
        ProxyRoute { backends: vec!["nowhere".into()], ..l4("c.test", &[]) },
    ];
    let listeners =
        vec![listener(rig.address, routes), listener("soon", vec![]), listener(rig.address, vec![])];
    let status = rig.set(table(listeners)).await;

    let routes = status.listeners[0].routes.iter().map(|route| &route.error);
    let errors: Vec<_> = routes.chain(status.listeners[1..].iter().map(|listener| &listener.error)).collect();
    let expected =
        ["twice", "hostname", "route mode", "needs a certificate", "host:port", "ip:port", "twice"];
    assert_eq!((errors[0].as_str(), errors.len()), ("", 8));
    for (error, expected) in errors[1..].iter().zip(expected) {
        assert!(error.contains(expected), "{error}");
    }
    assert_eq!(rig.visitor().http(H2).await.get("/").await.status, 200);
}

#[tokio::test]
async fn a_watcher_hears_of_changes_but_not_of_counts() {
    let (rig, site) = (Rig::start(), Site::plain("a").await);
    let same = table(vec![listener(rig.address, vec![rig.l7(NAME, &[site.address])])]);
    rig.set(same.clone()).await;
    let mut watch = rig.control().await.watch_status(GetStatusRequest {}).await.unwrap().into_inner();
    assert_eq!(soon(watch.message()).await.unwrap().unwrap().table_id, same.id);

    rig.visitor().http(H1).await.get("/").await;
    rig.set(same).await;
    let renewed = rig.ca.issue(NAME);
    let both = renewed.chain_pem() + &renewed.key_pem;
    fs::write(rig.path("both.pem"), both).unwrap();
    let path = rig.path("both.pem").display().to_string();
    let certificate = Some(mcp_proto::store::KeyFiles { chain_path: path.clone(), key_path: path });
    rig.serve(vec![ProxyRoute { mode: "l7".into(), certificate, ..l4(NAME, &[]) }]).await;

    let route = soon(watch.message()).await.unwrap().unwrap().listeners.remove(0).routes.remove(0);
    assert_eq!((route.certificate.unwrap().serial, route.served), (renewed.serial, 1));
}

#[tokio::test]
async fn counts_survive_a_new_table() {
    let rig = Rig::start();
    rig.visit(&[free_address()], H1).await.get("/").await;
    rig.visitor().asking_for(OTHER).tls(H1).await.unwrap_err();
    rig.counts("unknown_name", 1).await;

    let route = rig.serve(vec![rig.l7(NAME, &[free_address()]), l4(OTHER, &[])]).await;
    assert_eq!((route.served, route.failures["connection_refused"]), (1, 1));
    assert!(route.last_failure.starts_with("connection_refused: 127."), "{}", route.last_failure);
    let status = rig.status().await;
    assert_eq!((status.total_connections, status.listeners[0].failures["unknown_name"]), (2, 1));
}

#[tokio::test]
async fn a_flood_of_failures_is_counted_in_full_and_logged_once() {
    let rig = Rig::start();
    rig.serve(vec![rig.l7(NAME, &[])]).await;
    let mut http = rig.visitor().http(H1).await;
    let host = format!("a\u{202e}\t{}", "b".repeat(5000));
    for _ in 0..30 {
        http.fetch(http::Request::get("/").header("host", host.as_bytes())).await;
    }
    assert_eq!(rig.route().await.failures["misdirected_request"], 30);
    let log = rig.log();
    let lines: Vec<_> = log.lines().filter(|line| line.contains("misdirected_request")).collect();
    assert_eq!(lines.len(), 1, "{log}");
    assert!(lines[0].len() < 1000 && !lines[0].contains(mcp_proto::text::is_unprintable), "{}", lines[0]);
}
