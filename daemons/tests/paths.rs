//! Services that share a hostname, their rules, and the certificate that a component is given.

use std::{fs, process::Command};

use mcp_testkit::{Engine, Fleet, IMAGE, on_each_engine, run, until, until_eq};

use crate::visitor::{INTERNAL, curl, edge, edge_route, ip, public, reconfigure, visit, web};

const SHOP: &str = "shop.example.test";

/// The status, and the first line of the page.
fn ask(fleet: &Fleet, address: &str, path: &str, options: &[&str]) -> String {
    let said =
        curl(fleet, address, SHOP, &[&["--request-target", path, "-w", "\n%{http_code}"], options].concat())
            .stdout;
    format!("{} {}", said.lines().last().unwrap_or_default(), said.lines().next().unwrap_or_default())
}

fn set_secret(fleet: &Fleet, text: &str) {
    let file = fleet.home().join("secret");
    fs::write(&file, text).unwrap();
    assert!(
        fleet
            .command("mcp")
            .args(["secret", "set", "admins"])
            .stdin(fs::File::open(file).unwrap())
            .output()
            .unwrap()
            .status
            .success()
    );
}

#[test]
#[ignore = "needs curl and htpasswd"]
fn services_on_three_nodes_share_a_hostname_and_each_keeps_its_rules() {
    let fleet = Fleet::of_processes();
    let on = |node: &str, name: &str, keys: &str| {
        format!("node = '{node}'\n{}{}{keys}\n", web(name), public(SHOP))
    };
    fleet.deploy(
        "site",
        &on("hub", "site", "redirect_from = ['www.example.test']\nheaders = { X-Frame-Options = 'DENY' }"),
    );
    fleet.define("api", &on("worker", "api", ""));
    fleet.mcp(&["deploy", "api"]).fails_with("belongs to the service site");
    fleet.define("api", &on("worker", "api", "path = '/api/'\nstrip_path = true\nbasic_auth = 'admins'"));
    set_secret(&fleet, "ada:in the clear\n");
    let plan = fleet.mcp(&["plan", "api"]).ok();
    assert!(plan.contains("site serves shop.example.test/") && plan.contains("4443/api"), "{plan}");
    assert!(!fleet.mcp(&["deploy", "api"]).fails_with("htpasswd -nB").stderr.contains("in the clear"));
    set_secret(&fleet, &run(Command::new("htpasswd").args(["-nbB", "ada", "pw"])).ok());
    fleet.mcp(&["deploy", "api"]).ok();
    fleet.deploy("staff", &on("edge", "staff", "path = '/staff'\nallow = ['192.0.2.0/24']"));

    let (front, worker) = (edge(&fleet), format!("{}:8443", ip(&fleet, "worker")));
    assert_eq!(ask(&fleet, front, "/apiary", &[]), "200 site");
    for address in [front, &worker] {
        assert_eq!(ask(&fleet, address, "/a/../api/users", &[]), "401 401 Unauthorized");
        assert_eq!(ask(&fleet, address, "/api/users", &["-u", "ada:pw"]), "200 api");
    }
    until(|| fleet.mcp(&["logs", "api"]).stdout, |log| log.contains("GET /users 200"));
    assert!(ask(&fleet, front, "/staff", &[]).starts_with("403"));
    assert!(curl(&fleet, front, SHOP, &["-I"]).ok().to_lowercase().contains("x-frame-options: deny"));
    let moved =
        curl(&fleet, front, "www.example.test", &["--request-target", "/a?b", "-w", "%{redirect_url}"]).ok();
    assert!(moved.ends_with("https://shop.example.test/a?b"), "{moved}");
    ["site", "api", "staff"].iter().for_each(|service| drop(fleet.mcp(&["why", service]).ok()));
    assert!(fleet.mcp(&["edge", "list"]).ok().contains("shop.example.test/api "));

    fleet.mcp(&["undeploy", "site"]).ok();
    assert!(ask(&fleet, front, "/", &[]).starts_with("404"));
    assert_eq!(ask(&fleet, front, "/api", &["-u", "ada:pw"]), "200 api");
}

#[test]
#[ignore = "needs curl"]
fn forward_auth_fails_closed_until_its_service_is_there() {
    let fleet = Fleet::of_processes();
    let guard = "forward_auth = 'https://auth.svc.mcp.internal:8443/verify'";
    fleet.deploy("shop", &format!("node = 'hub'\n{}{}{guard}", web("shop"), public(SHOP)));
    assert!(ask(&fleet, edge(&fleet), "/", &[]).starts_with("503"));
    fleet.deploy("auth", &format!("node = 'worker'\n{}{INTERNAL}", web("auth")));
    assert_eq!(ask(&fleet, edge(&fleet), "/", &["--interface", "127.0.0.77"]), "200 shop");
    until(|| fleet.mcp(&["logs", "auth"]).stdout, |log| log.contains("GET /verify 200 from 127.0.0.77"));
}

#[test]
#[ignore = "needs curl"]
fn the_maintenance_page_outlasts_a_deploy_and_a_restart_and_is_shown_as_such() {
    let mut fleet = Fleet::of_processes();
    fleet.deploy("shop", &format!("node = 'hub'\n{}{}", web("v1"), public(SHOP)));
    fleet.mcp(&["maintenance", "shop", "on"]).ok();
    fleet.deploy("shop", &format!("node = 'hub'\n{}{}", web("v2"), public(SHOP)));
    reconfigure(&mut fleet, "master", |config| config);
    for address in [edge(&fleet), &format!("{}:8443", ip(&fleet, "hub"))] {
        assert_eq!(ask(&fleet, address, "/", &[]), "503 <!doctype html>");
    }
    assert!(fleet.mcp(&["ps"]).ok().contains("maintenance page"));
    assert!(fleet.mcp(&["why", "shop"]).stdout.contains("mcp maintenance shop off"));
    fleet.mcp(&["maintenance", "shop", "off"]).ok();
    assert_eq!(visit(&fleet, SHOP), "v2");
    assert!(fleet.mcp(&["audit"]).ok().contains("maintenance page of shop off"));
    fleet.deploy("quiet", &fleet.component("main", crate::IDLE));
    fleet.mcp(&["maintenance", "quiet", "on"]).fails_with("no HTTP route");
}

#[test]
#[ignore = "needs curl"]
fn while_a_deploy_is_verified_the_edge_goes_by_what_the_new_version_allows() {
    let fleet = Fleet::of_processes();
    let closed = public(SHOP) + "path = '/admin'\nallow = ['192.0.2.1']\n";
    let verifying = |node: &str, routes: &str, check: &dyn Fn()| {
        fleet.deploy("shop", &format!("node = '{node}'\n{}{}", web("v1"), public(SHOP)));
        fleet.define("shop", &format!("node = '{node}'\nverify = '10m'\n{}{routes}", web("v2")));
        let deploy = fleet.mcp_in_background(&["deploy", "shop"]);
        until(|| deploy.stderr(), |said| said.contains("health web: ok"));
        check();
        fleet.mcp(&["cancel", "shop"]);
        deploy.finish();
        assert_eq!(visit(&fleet, SHOP), "v1");
        fleet.mcp(&["undeploy", "shop"]).ok();
        fleet.mcp(&["purge", "shop", "--data", "--yes"]).ok();
    };
    let private = public(SHOP).replace("public = true", "");
    verifying("hub", &private, &|| {
        until_eq(|| ask(&fleet, &format!("{}:8443", ip(&fleet, "hub")), "/", &[]), "200 v2");
        assert_eq!(ask(&fleet, edge(&fleet), "/", &[]), "000 ");
    });
    verifying("hub", &public(SHOP).replace("8443", "9443"), &|| until_eq(|| visit(&fleet, SHOP), "v2"));
    verifying("edge", &(public(SHOP) + &closed), &|| {
        until_eq(|| visit(&fleet, SHOP), "v2");
        assert!(ask(&fleet, edge(&fleet), "/admin", &[]).starts_with("403"));
    });
}

on_each_engine!(a_component_behind_l4_is_given_a_certificate_that_is_renewed_in_place);
fn a_component_behind_l4_is_given_a_certificate_that_is_renewed_in_place(engine: &mut Engine) {
    engine.import_with("localhost/tls:v1", "", &["/usr/bin/openssl"]);
    let mut fleet = Fleet::on(engine);
    reconfigure(&mut fleet, "master", |config| config + "\n[certificates]\nlifetime = '30s'\n");
    let server = "exec /usr/bin/openssl s_server -www -port 443 -cert $MCP_TLS_CERT -cert_chain $MCP_TLS_CERT -key $MCP_TLS_KEY";
    let route = public(SHOP).replace("l7", "l4") + "container_port = 443";
    fleet.deploy("shop", &(fleet.component("web", server).replace(IMAGE, "localhost/tls:v1") + &route));
    until_eq(|| curl(&fleet, edge(&fleet), SHOP, &[]).code, Some(0));
    let node = fleet.row("shop", "web")["node"].as_str().unwrap().to_owned();
    curl(&fleet, &format!("{}:8443", ip(&fleet, &node)), "shop.svc.mcp.internal", &[]).ok();
    assert!(edge_route(&fleet, SHOP)["problem"].is_null());

    let read = || fleet.mcp(&["exec", "shop", "--", "cat", "/run/mcp/tls/cert.pem"]).ok();
    let first = read();
    assert!(!first.contains("PRIVATE"));
    until(read, |now| *now != first);
}
