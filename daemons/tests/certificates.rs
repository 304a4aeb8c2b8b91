//! Certificates from the built-in authority, from pebble by ACME, and from files.

use std::{collections::BTreeSet, fs};

use mcp_proto::internal::{IssueCertificateRequest, authority_client::AuthorityClient};
use mcp_testkit::{Fleet, until, until_eq};
use serde_json::json;

use crate::acme::pebble::Pebble;
use crate::visitor::{
    Authority, curl, curl_trusting, edge, edge_route, ip, public, reconfigure, served_expiry, web,
};

const SHOP: &str = "shop.example.test";

/// Makes requests, each of which must succeed, until the edge has served `count` different certificates.
fn request_through_renewals(fleet: &Fleet, root: &std::path::Path, count: usize) {
    let mut seen = BTreeSet::new();
    let look = || {
        let page = curl_trusting(root, edge(fleet), SHOP, &["-w", "%{certs}"]).ok();
        assert!(page.starts_with("shop\n"), "{page}");
        seen.insert(page.lines().find(|line| line.starts_with("Serial Number")).unwrap().to_owned());
        seen.len()
    };
    until(look, |seen| *seen >= count);
}

#[test]
#[ignore = "needs pebble, curl and openssl"]
fn a_certificate_from_pebble_is_renewed_while_requests_flow_and_none_fails() {
    let mut fleet = Fleet::of_processes();
    let pebble = Pebble::for_fleet(&mut fleet, "[acme]\nemail = 'ops@example.test'\ndirectory", 24);
    pebble.names.point(SHOP, &[ip(&fleet, "edge")]);
    fleet.define("shop", &(web("shop") + &public(SHOP)));
    let deploy = fleet.mcp(&["deploy", "shop"]);
    assert!(deploy.code == Some(0) && !deploy.stderr.contains("browsers"), "{deploy:?}");
    assert_eq!(edge_route(&fleet, SHOP)["cert_source"], "acme");

    request_through_renewals(&fleet, &pebble.root(), 2);
    until(
        || (edge_route(&fleet, SHOP), served_expiry(&fleet, SHOP)),
        |(shown, served)| shown["cert_expires"] == *served,
    );
}

#[test]
#[ignore = "needs pebble and curl"]
fn a_renewal_that_fails_is_seen_and_recovers_by_itself() {
    let mut fleet = Fleet::of_processes();
    let alerts = crate::alerts::record_alerts(&mut fleet, "");
    let mut pebble = Pebble::for_fleet(&mut fleet, "[metacrypt]\nacme_directory", 12);
    pebble.names.point(SHOP, &[ip(&fleet, "edge")]);
    fleet.deploy("shop", &(web("shop") + &public(SHOP)));

    pebble.process = None;
    let failing = until(
        || edge_route(&fleet, SHOP),
        |route| route["problem"].as_str().is_some_and(|it| it.contains("by ACME")),
    );
    for kind in ["certificate-renewal", "certificate-expiry"] {
        until(|| alerts(kind), |alerts| alerts.contains(&format!("firing {SHOP}")));
    }
    pebble.start();
    until(|| alerts("certificate-renewal"), |alerts| alerts.contains(&format!("resolved {SHOP}")));
    until(
        || edge_route(&fleet, SHOP),
        |route| route["problem"].is_null() && route["cert_serial"] != failing["cert_serial"],
    );
    let root = pebble.root();
    until(|| curl_trusting(&root, edge(&fleet), SHOP, &[]), |visit| visit.code == Some(0));
}

#[test]
#[ignore = "needs pebble and curl"]
fn with_no_certificate_there_is_no_route_and_that_step_fails() {
    let mut fleet = Fleet::of_processes();
    let pebble = Pebble::for_fleet(&mut fleet, "[acme]\ndirectory", 3600);
    pebble.names.point(SHOP, &[ip(&fleet, "worker")]);
    fleet.define("shop", &(web("shop") + &public(SHOP)));
    let deploy = fleet.mcp(&["deploy", "shop"]).fails_with("must lead to port 80 of this edge");
    assert!(deploy.stdout.contains("deploy: ok") && deploy.stdout.contains("edge: failed"), "{deploy:?}");
    assert_ne!(curl(&fleet, edge(&fleet), SHOP, &["--insecure"]).code, Some(0));
    assert_eq!(fleet.mcp(&["route", "list", "-n", "edge", "--json"]).json(), json!([]));

    pebble.names.point(SHOP, &[ip(&fleet, "edge")]);
    fleet.mcp(&["deploy", "shop"]).ok();
    curl_trusting(&pebble.root(), edge(&fleet), SHOP, &[]).ok();
}

#[test]
#[ignore = "needs curl"]
fn built_in_certificates_are_renewed_on_both_hops_while_requests_flow() {
    let mut fleet = Fleet::of_processes();
    reconfigure(&mut fleet, "master", |config| config + "\n[certificates]\nlifetime = '15s'\n");
    fleet.deploy("shop", &(web("shop") + &public(SHOP)));
    let of_worker = || fs::read(fleet.dir().join(format!("hub/state/certs/built-in/{SHOP}.pem"))).unwrap();
    let first = of_worker();
    request_through_renewals(&fleet, &fleet.dir().join("ca.pem"), 3);
    assert_ne!(of_worker(), first);
}

#[test]
#[ignore = "needs curl and openssl"]
fn a_replaced_certificate_file_is_served_and_shown_and_a_wrong_key_is_named() {
    let mut fleet = Fleet::of_processes();
    let (root, folder) = (fleet.home().join("own-ca.pem"), fleet.home().join("certs"));
    let authority = Authority::new(&root);
    authority.issue(&folder, SHOP, 2901);
    reconfigure(&mut fleet, "edge/agent", |config| format!("{config}cert_dir = {folder:?}\n"));
    fleet.deploy("shop", &(web("shop") + &public(SHOP)));
    let expiries = || {
        [edge_route(&fleet, SHOP)["cert_expires"].as_str().unwrap().to_owned(), served_expiry(&fleet, SHOP)]
    };
    assert_eq!(expiries(), ["2901-01-01T00:00:00Z"; 2]);

    let [chain, _] = authority.issue(&folder, SHOP, 2902);
    until_eq(expiries, ["2902-01-01T00:00:00Z"; 2]);

    fs::copy(&authority.issue(fleet.home(), SHOP, 2903)[0], chain).unwrap();
    until(
        || edge_route(&fleet, SHOP),
        |route| route["problem"].as_str().is_some_and(|problem| problem.contains("key")),
    );
    assert_eq!(expiries(), ["2902-01-01T00:00:00Z"; 2]);
    curl_trusting(&root, edge(&fleet), SHOP, &[]).ok();
}

#[tokio::test]
async fn the_master_signs_only_a_nodes_own_names_and_takes_only_the_key_from_its_request() {
    let fleet = Fleet::of_processes();
    fleet.deploy("shop", &(web("shop") + &public(SHOP)));
    let mut greedy = rcgen::CertificateParams::new(["bank.example".into()]).unwrap();
    greedy.key_usages = vec![rcgen::KeyUsagePurpose::KeyCertSign];
    let signing_request =
        greedy.serialize_request(&rcgen::KeyPair::generate().unwrap()).unwrap().der().to_vec();
    let ask = async |node: &str, hostname: &str| {
        let request = IssueCertificateRequest {
            hostname: hostname.into(),
            signing_request: signing_request.clone(),
            ..Default::default()
        };
        AuthorityClient::new(fleet.dial("master", &format!("{node}/token")).await)
            .issue_certificate(request)
            .await
    };

    for (node, hostname) in [("worker", SHOP), ("hub", ""), ("edge", "bank.example")] {
        assert_eq!(
            ask(node, hostname).await.unwrap_err().code(),
            tonic::Code::PermissionDenied,
            "{node} {hostname}"
        );
    }
    let file = fleet.home().join("issued.pem");
    fs::write(&file, ask("hub", SHOP).await.unwrap().into_inner().chain_pem).unwrap();
    let chain = mcp_proto::tls::read_certificates(&file).unwrap();
    let leaf = String::from_utf8_lossy(&chain[0]);
    assert!(chain.len() == 2 && leaf.contains(SHOP) && !leaf.contains("bank.example"));
}
