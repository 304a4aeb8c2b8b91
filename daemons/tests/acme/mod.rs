//! Living within an ACME authority's rules, and proving names by DNS or on several edges.

mod front;
pub mod pebble;

use std::{fs, process::Command};

use front::Front;
use mcp_testkit::{Background, Fleet, free_port, run, until, until_eq};
use pebble::Pebble;

use crate::visitor::{NameServer, curl_trusting, edge, edge_route, ip, public, reconfigure, web};

const SHOP: &str = "shop.example.test";

fn shop_with_pebble(life_seconds: u32) -> (Pebble, Fleet) {
    let mut fleet = Fleet::of_processes();
    let pebble = Pebble::for_fleet(&mut fleet, "[acme]\ndirectory", life_seconds);
    pebble.names.point(SHOP, &[ip(&fleet, "edge")]);
    fleet.define("shop", &(web("shop") + &public(SHOP)));
    (pebble, fleet)
}

fn change_directory(fleet: &mut Fleet, pebble: &Pebble, front: &Front) {
    let own = format!("https://{}:14000/dir", pebble.address);
    reconfigure(fleet, "edge/agent", |config| config.replace(&own, &format!("http://{}/dir", front.address)));
}

#[test]
#[ignore = "needs pebble and curl"]
fn redeploys_order_one_certificate_and_only_another_authority_or_its_advice_a_second() {
    let (pebble, mut fleet) = shop_with_pebble(200);
    for _ in 0..5 {
        fleet.mcp(&["deploy", "shop"]).ok();
        curl_trusting(&pebble.root(), edge(&fleet), SHOP, &[]).ok();
        fleet.mcp(&["undeploy", "shop"]).ok();
    }
    reconfigure(&mut fleet, "edge/agent", |config| config);
    fleet.mcp(&["deploy", "shop"]).ok();
    assert_eq!(pebble.issued(), 1);

    let (front, serial) =
        (Front::of(&pebble), |fleet: &Fleet| edge_route(fleet, SHOP)["cert_serial"].clone());
    let first = serial(&fleet);
    change_directory(&mut fleet, &pebble, &front);
    let second = until(|| serial(&fleet), |now| now.is_string() && *now != first);
    front.mood.lock().unwrap().wants_renewal = true;
    until(|| serial(&fleet), |now| now.is_string() && *now != second);
    assert_eq!(pebble.issued(), 3);
}

#[test]
#[ignore = "needs pebble and curl"]
fn a_rate_limit_is_waited_out_through_deploys_and_restarts() {
    let (pebble, mut fleet) = shop_with_pebble(3600);
    let front = Front::of(&pebble);
    front.mood.lock().unwrap().is_limiting = true;
    change_directory(&mut fleet, &pebble, &front);
    fleet.mcp(&["deploy", "shop"]).fails_with("too many certificates");
    fleet.mcp(&["undeploy", "shop"]).ok();
    reconfigure(&mut fleet, "edge/agent", |config| config);
    fleet.mcp(&["deploy", "shop"]).fails_with("the authority asks to wait until");
    assert_eq!(front.mood.lock().unwrap().refused, 1);
}

#[test]
#[ignore = "needs pebble and curl"]
fn an_authority_that_wants_an_account_of_its_own_gets_it() {
    const KEY: &str = "dGhpcnR5LXR3byBieXRlcyBvZiBhIHRlc3Qga2V5Pz8_";
    let (mut pebble, mut fleet) = shop_with_pebble(3600);
    pebble.require_account("ours", KEY);
    fleet.mcp(&["deploy", "shop"]).fails_with("eab_kid");
    let file = fleet.home().join("eab");
    fs::write(&file, format!("{KEY}\r\n")).unwrap();
    reconfigure(&mut fleet, "edge/agent", |config| {
        format!("{config}eab_kid = 'ours'\neab_key_path = {file:?}\n")
    });
    fleet.mcp(&["deploy", "shop"]).ok();
    curl_trusting(&pebble.root(), edge(&fleet), SHOP, &[]).ok();
}

#[test]
#[ignore = "needs pebble, bind9, dig and curl"]
fn dns_01_through_bind_gives_a_wildcard_and_a_private_name_their_certificates() {
    let (mut pebble, mut fleet) = shop_with_pebble(3600);
    let (home, port) = (fleet.home().display().to_string(), free_port());
    let write = |name: &str, text: String| fs::write(format!("{home}/{name}"), text).unwrap();
    write("tsig", run(Command::new("tsig-keygen").arg("mcp")).ok());
    write("zone", "$TTL 1\n@ SOA ns hostmaster 1 60 60 60 1\n@ NS ns\nns A 127.0.0.1\n".into());
    write(
        "named.conf",
        format!(
            "include \"{home}/tsig\"; controls {{ }};
             options {{ directory \"{home}\"; pid-file none; session-keyfile none; recursion no; notify no;
                 dnssec-validation no; listen-on port {port} {{ 127.0.0.1; }}; listen-on-v6 {{ none; }}; }};
             zone \"example.test\" {{ type primary; file \"zone\"; update-policy {{ grant mcp zonesub TXT; }}; }};"
        ),
    );
    let named = Background::start(Command::new("named").args(["-g", "-c", &format!("{home}/named.conf")]));
    let dig = |name: &str, kind: &str| {
        run(Command::new("dig").args(["@127.0.0.1", &format!("-p{port}"), "+short", "+time=1", name, kind]))
            .stdout
    };
    until(|| (dig("ns.example.test", "A"), named.stderr()), |(said, _)| said == "127.0.0.1\n");
    pebble.resolver = ([127, 0, 0, 1], port).into();
    pebble.start();

    fleet.define("shop", &(web("shop") + &public("*.example.test")));
    fleet.mcp(&["deploy", "shop"]).fails_with("needs DNS-01");
    let section = "[acme.dns]\nzones = ['example.test']\ndelay = '0s'";
    reconfigure(&mut fleet, "edge/agent", |config| {
        format!("{config}{section}\nserver = '127.0.0.1:{port}'\nkey_path = '{home}/tsig'\n")
    });
    fleet.mcp(&["deploy", "shop"]).ok();
    for name in [SHOP, "other.example.test"] {
        assert!(curl_trusting(&pebble.root(), edge(&fleet), name, &[]).ok().starts_with("shop\n"));
    }
    fleet.mcp(&["why", "shop"]).ok();
    until_eq(|| dig("_acme-challenge.example.test", "TXT"), "");

    // A name whose own certificate can't be had is not left to the wildcard's service.
    write("tsig-kept", fs::read_to_string(format!("{home}/tsig")).unwrap());
    write("tsig", run(Command::new("tsig-keygen").arg("mcp")).ok());
    fleet.define("staff", &(web("staff") + &public("staff.example.test")));
    fleet.mcp(&["deploy", "staff"]).fails_with("may update TXT records");
    assert!(curl_trusting(&pebble.root(), edge(&fleet), "staff.example.test", &[]).stdout.starts_with("503"));
    fleet.mcp(&["undeploy", "staff"]).ok();
    fs::rename(format!("{home}/tsig-kept"), format!("{home}/tsig")).unwrap();

    let hook = format!(
        "[ $1 = present ] && verb=add || verb=delete
         printf 'server 127.0.0.1 {port}\\nupdate %s %s 1 TXT \"%s\"\\nsend\\n' $verb $2 $3 | nsupdate -k {home}/tsig"
    );
    write("hook", hook);
    let acme = format!(
        "[acme]\ndirectory = 'https://{}:14000/dir'\nca_cert = {:?}",
        pebble.address, pebble.tls_root
    );
    reconfigure(&mut fleet, "worker/agent", |config| {
        format!("{config}{acme}\n{section}\ncommand = ['sh', '{home}/hook']\n")
    });
    let private = public("admin.lan.example.test").replace("public = true", "");
    fleet.deploy("admin", &format!("node = 'worker'\n{}{private}", web("admin")));
    curl_trusting(&pebble.root(), &format!("{}:8443", ip(&fleet, "worker")), "admin.lan.example.test", &[])
        .ok();
    until_eq(|| dig("_acme-challenge.admin.lan.example.test", "TXT"), "");
}

#[test]
#[ignore = "needs pebble and curl"]
fn a_name_with_two_edges_is_certified_on_both_and_served_while_one_is_dead() {
    let (pebble, mut fleet) = shop_with_pebble(3600);
    let acme = format!(
        "[acme]\ndirectory = 'https://{}:14000/dir'\nca_cert = {:?}\n",
        pebble.address, pebble.tls_root
    );
    reconfigure(&mut fleet, "worker/agent", |config| config + &acme);
    reconfigure(&mut fleet, "master", |config| {
        config.replace("[edge]\n", "[edge]\ndefault_node = 'worker'\n")
    });
    // The authority asks only one of the two, whichever has ordered.
    let (names, addresses) =
        (NameServer::start(), ["edge", "worker"].map(|node| ip(&fleet, node).to_owned()));
    names.point(SHOP, &[&addresses[0], &addresses[1]]);
    names.serve(&mut fleet);
    fleet.deploy("shop", &format!("node = 'hub'\n{}{}", web("shop"), public(SHOP)));
    let visit = |address: &str| curl_trusting(&pebble.root(), &format!("{address}:4443"), SHOP, &[]);
    addresses.iter().for_each(|address| assert!(visit(address).ok().starts_with("shop\n")));
    fleet.mcp(&["dns", "check"]).ok();

    ["edge/agent", "edge/proxy"].iter().for_each(|daemon| fleet.kill(daemon));
    assert!(visit(&addresses[1]).ok().starts_with("shop\n"));
    let why = fleet.mcp(&["why", "shop"]);
    assert!(
        why.code == Some(1) && ["through edge", "through worker"].iter().all(|it| why.stdout.contains(it)),
        "{why:?}"
    );
}
