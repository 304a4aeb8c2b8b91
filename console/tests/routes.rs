//! Public routes, and asking why one fails.

use std::process::Command;

use mcp_testkit::{Fleet, program, run};

use crate::driver::{Operator, open};

fn fleet_with_a_site() -> Fleet {
    let fleet = Fleet::of_processes();
    let server = fleet.component("web", &format!("exec {} example web", program("mcp-agent").display()));
    let route =
        "[[components.routes]]\nport = 8443\nmode = 'l7'\nhostname = 'site.example.test'\npublic = true";
    fleet.deploy("site", &(server + route));
    fleet
}

#[test]
fn the_expiry_on_screen_is_that_of_the_certificate_being_served() {
    let fleet = fleet_with_a_site();
    let mut console = open(&fleet);
    console.until_line(&["site.example.test", "━", "89d"]);
    console.until_line(&["Edge routes", "built-in CA"]);
    let edge = fleet.summary["edge"].as_str().unwrap();
    console.until_line(&[&format!("https://site.example.test:{}/", edge.rsplit(':').next().unwrap())]);

    let ask = format!(
        "openssl s_client -connect {edge} -servername site.example.test | openssl x509 -noout -enddate -dateopt iso_8601"
    );
    let served = run(Command::new("sh").args(["-c", &ask])).ok();
    console.press("3\r");
    console.until_line(&["expires", served.trim().trim_start_matches("notAfter=").trim_end_matches('Z')]);
}

#[test]
fn why_names_the_broken_hop_and_is_content_once_it_is_mended() {
    let fleet = fleet_with_a_site();
    fleet.mcp(&["stop", "site"]).ok();
    let mut console = open(&fleet);
    console.press("w");
    console.until_line(&["First broken hop: container"]);
    console.confirm("S", "Start site?");
    console.until_line(&["site", "running"]);
    console.until_line(&["GET /health 200"]);
    console.press("w");
    console.until_line(&["No hop is broken"]);
}

#[test]
fn maintenance_is_begun_and_ended_and_a_port_is_forwarded() {
    let fleet = fleet_with_a_site();
    let mut console = open(&fleet);
    console.until_line(&["site", "running"]);
    console.confirm(":maintenance site\r", "Begin maintenance of site?");
    console.until_line(&["site", " maintenance "]);
    console.confirm(":maintenance site\r", "End maintenance of site?");
    console.until_line(&["site", "running"]);

    let port = mcp_testkit::free_port();
    console.press(":forward site\r");
    console.until_line(&["Port of site:"]);
    console.press(&format!("{port}:8443\r"));
    console.until_line(&[&format!("127.0.0.1:{port} leads to port 8443")]);
    let fetch = || run(Command::new("curl").args(["-s", "--noproxy", "*", &format!("127.0.0.1:{port}")]));
    assert!(fetch().ok().starts_with("Hello from MCP"));
    console.press(":forward site\r");
    console.until_line(&["nothing to end its forwards"]);
    console.press("\r");
    mcp_testkit::until_eq(|| fetch().code, Some(7));
}
