use std::fs;

use mcp_proto::{store::ProxyRoute, v1::ProxyRouteInfo};
use rcgen::{CustomExtension, date_time_ymd};

use super::rig::*;

async fn serve_leaf(rig: &Rig, leaf: &Leaf) -> ProxyRouteInfo {
    let certificate = Some(leaf.write(&rig.path(NAME)));
    rig.serve(vec![ProxyRoute { mode: "l7".into(), certificate, ..l4(NAME, &[]) }]).await
}

async fn assert_serves(rig: &Rig, leaf: &Leaf) {
    assert_eq!(rig.route().await.certificate.unwrap().serial, leaf.serial);
    assert_eq!(rig.visitor().served_serial().await, leaf.serial);
}

fn expired(ca: &Authority) -> Leaf {
    ca.issue_with(NAME, |params| params.not_after = date_time_ymd(2001, 1, 1))
}

#[tokio::test]
async fn the_status_describes_the_certificate_served() {
    let rig = Rig::start();
    let leaf = rig.ca.issue_with(NAME, |params| {
        (params.not_before, params.not_after) = (date_time_ymd(2020, 1, 2), date_time_ymd(2120, 3, 4));
    });
    let info = serve_leaf(&rig, &leaf).await.certificate.unwrap();
    assert_eq!([info.not_before, info.not_after], ["2020-01-02T00:00:00Z", "2120-03-04T00:00:00Z"]);
    assert_eq!(info.chain, ["CN=wiki.example.test", "CN=Signer"]);
    assert_eq!(info.issuer, "CN=Root");
    assert_serves(&rig, &leaf).await;
}

#[tokio::test]
async fn files_replaced_one_at_a_time_never_interrupt_service() {
    let rig = Rig::start();
    let (old, new) = (rig.ca.issue(NAME), rig.ca.issue(NAME));
    serve_leaf(&rig, &old).await;
    let mut http = rig.visitor().http(H2).await;

    fs::write(rig.path(&format!("{NAME}.key")), &new.key_pem).unwrap();
    until(async || rig.route().await.error.contains("does not match")).await;
    assert_serves(&rig, &old).await;
    assert!(rig.log().contains("does not match"));

    fs::write(rig.path(&format!("{NAME}.crt")), new.chain_pem()).unwrap();
    until(async || rig.route().await.error.is_empty()).await;
    assert_serves(&rig, &new).await;
    assert_eq!(http.get("/").await.status, 503);
}

#[tokio::test]
async fn a_worse_replacement_is_reported_and_the_good_one_stays() {
    let rig = Rig::start();
    let good = rig.ca.issue(NAME);
    serve_leaf(&rig, &good).await;
    for (bad, complaint) in [
        (expired(&rig.ca), "expired at 2001-01-01"),
        (rig.ca.issue_with(NAME, |params| params.not_before = date_time_ymd(3000, 1, 1)), "not valid until"),
        (rig.ca.issue(OTHER), "does not cover wiki.example.test"),
        (rig.ca.issue(NAME).alone(), "lacks its intermediate"),
        (Leaf { key_pem: "rubbish".into(), ..rig.ca.issue(NAME) }, "holds no PEM private key"),
    ] {
        let error = serve_leaf(&rig, &bad).await.error;
        assert!(error.contains(complaint) && rig.log().contains(complaint), "{error}");
        assert_serves(&rig, &good).await;
    }
    let mut moved = rig.l7(NAME, &[]);
    moved.certificate.as_mut().unwrap().chain_path = rig.path("missing").display().to_string();
    until(async || rig.route().await.error.is_empty()).await;
    let before = rig.visitor().served_serial().await;
    assert!(rig.serve(vec![moved]).await.error.contains("cannot read"));
    assert_eq!(rig.visitor().served_serial().await, before);
}

#[tokio::test]
async fn a_flawed_certificate_is_served_if_there_is_no_other() {
    let rig = Rig::start();
    let leaf = expired(&rig.ca);
    let route = serve_leaf(&rig, &leaf).await;
    assert!(route.error.contains("expired"), "{}", route.error);
    assert_eq!(route.certificate.unwrap().serial, leaf.serial);
    assert!(rig.visitor().tls(H1).await.unwrap_err().to_string().contains("expired"));
    rig.counts("handshake_failed", 1).await;
}

#[tokio::test]
async fn without_a_usable_pair_handshakes_fail_with_the_reason_on_record() {
    let rig = Rig::start();
    let mismatched = Leaf { key_pem: rig.ca.issue(NAME).key_pem, ..rig.ca.issue(NAME) };
    assert_eq!(serve_leaf(&rig, &mismatched).await.certificate, None);
    rig.visitor().tls(H1).await.unwrap_err();
    let failure = rig.route().await.last_failure;
    assert!(
        failure.starts_with("proxy_configuration_error") && failure.contains("does not match"),
        "{failure}"
    );
}

#[tokio::test]
async fn a_lone_leaf_is_suspected_only_with_a_sign_of_an_intermediate() {
    // Authority information access, with one CA issuers entry.
    let access = b"\x30\x1b\x30\x19\x06\x08\x2b\x06\x01\x05\x05\x07\x30\x02\x86\x0dhttp://a.test";
    let access = CustomExtension::from_oid_content(&[1, 3, 6, 1, 5, 5, 7, 1, 1], access.to_vec());
    let signer = |name| Authority::root("Root").intermediate(name);
    for (leaf, is_suspect) in [
        (Authority::root("Home").issue(NAME), false),
        (Authority::root("Home").issue("*.example.test"), false),
        (signer("Fleet Intermediate").issue(NAME), false),
        (signer("Fleet Intermediate").issue(NAME).alone(), true),
        (signer("R3").issue_with(NAME, |params| params.custom_extensions.push(access)).alone(), true),
    ] {
        let route = serve_leaf(&Rig::start(), &leaf).await;
        assert_eq!(route.error.contains("lacks its intermediate"), is_suspect, "{}", route.error);
        assert_eq!((route.error.is_empty(), route.certificate.unwrap().serial), (!is_suspect, leaf.serial));
    }
}

#[tokio::test]
async fn a_replaced_client_certificate_is_shown_on_new_connections() {
    let (rig, ca) = (Rig::start(), Authority::root("Fleet"));
    let site = Site::start("a", Some(ca.issue(NAME).server(&[H1], Some(&ca)))).await;
    let (old, new) = (ca.issue("edge"), ca.issue("edge"));
    let mut route = rig.reencrypting(site.address, &ca);
    route.backend_tls.as_mut().unwrap().client_certificate = Some(old.write(&rig.path("edge")));
    rig.serve(vec![route]).await;
    let mut http = rig.visitor().http(H2).await;
    assert_eq!(http.get("/").await.saw("client-serial"), [&old.serial]);

    new.write(&rig.path("edge"));
    until(async || rig.log().contains(&new.serial)).await;
    // Keeps the pooled connection busy.
    let (_upload, body) = piecemeal();
    let _busy = http.send(http.request("POST", "/echo"), body).await;
    assert_eq!(http.get("/").await.saw("client-serial"), [&new.serial]);
}
