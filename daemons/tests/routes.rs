//! From `public = true` to a page, through real proxies, with real clients.

use std::{fs, net::TcpListener, process::Command};

use mcp_testkit::{Background, Engine, Fleet, on_each_engine, run, until, until_eq};
use serde_json::json;

use crate::{
    IDLE,
    visitor::{
        Authority, INTERNAL, NameServer, curl, curl_trusting, dig, edge, edge_route, ip, public, reconfigure,
        served_expiry, visit, web,
    },
};

const SHOP: &str = "shop.example.test";
const NODES: [&str; 3] = ["hub", "worker", "edge"];

on_each_engine!(a_container_is_published_and_stays_so_with_master_and_agents_dead);
fn a_container_is_published_and_stays_so_with_master_and_agents_dead(engine: &mut Engine) {
    let fleet = Fleet::on(engine);
    let httpd = fleet.component("web", &format!("httpd -p 80 -h /www; {IDLE}"));
    fleet.define("shop", &format!("node = 'worker'\n{httpd}{}container_port = 80", public(SHOP)));
    let deploy = fleet.mcp(&["deploy", "shop"]);
    assert!(!deploy.stderr.contains("warning"), "a name under .test is not meant to be public: {deploy:?}");
    let steps: Vec<_> =
        deploy.ok().lines().map(|line| line.split(": ").take(2).collect::<Vec<_>>().join(" ")).collect();
    assert_eq!(steps, ["node worker", "deploy ok", "dns ok", "edge ok"]);

    let serves = || {
        until_eq(|| visit(&fleet, SHOP), "page of v1");
        for (node, transport) in [("hub", "+notcp"), ("worker", "+tcp"), ("edge", "+notcp")] {
            until_eq(|| dig(&fleet, node, &[transport, "shop.svc.mcp.internal"]), ip(&fleet, "worker"));
        }
        let inside = curl(&fleet, &format!("{}:8443", ip(&fleet, "worker")), "shop.svc.mcp.internal", &[]);
        assert_eq!(inside.ok(), "page of v1");
    };
    serves();
    let route = edge_route(&fleet, SHOP);
    assert_eq!(route["cert_expires"], served_expiry(&fleet, SHOP));
    let left = route["cert_expires"]
        .as_str()
        .unwrap()
        .parse::<jiff::Timestamp>()
        .unwrap()
        .duration_since(jiff::Timestamp::now());
    assert_eq!(
        (left.as_hours() / 24, &route["service"], &route["edge_node"]),
        (89, &json!("shop"), &json!("edge"))
    );
    let plain = format!("http://{}:4080/a?b", ip(&fleet, "edge"));
    let redirect = run(Command::new("curl").args([
        "-s",
        "--noproxy",
        "*",
        "-w",
        "%{redirect_url}",
        "-o",
        "/dev/null",
        "-H",
        &format!("Host: {SHOP}"),
        &plain,
    ]));
    assert_eq!(redirect.ok(), format!("https://{SHOP}:4443/a?b"));

    fleet.kill("master");
    NODES.iter().for_each(|node| fleet.kill(&format!("{node}/agent")));
    serves();
    let _proxies = NODES.map(|node| {
        fleet.kill(&format!("{node}/proxy"));
        Background::start(
            fleet
                .command("mcp-proxy")
                .args(["server", "-c"])
                .arg(fleet.dir().join(node).join("mcp-proxy.toml")),
        )
    });
    serves();
}

on_each_engine!(a_container_finds_names_through_its_node_and_has_the_fleets_root);
fn a_container_finds_names_through_its_node_and_has_the_fleets_root(engine: &mut Engine) {
    run(Command::new("ip").args(["address", "add", "100.64.0.1/32", "dev", "lo"])).ok();
    let (outside, mut fleet) = (NameServer::start(), Fleet::on(engine));
    outside.point("elsewhere.example", &["192.0.2.7"]);
    let dns = format!("listen = {}", fleet.node("hub")["dns"]);
    reconfigure(&mut fleet, "hub/agent", |config| {
        config.replace(&dns, &format!("listen = '100.64.0.1:53'\nupstreams = ['{}']", outside.address))
    });
    fleet.deploy("other", &format!("node = 'worker'\n{}{INTERNAL}", web("other")));
    fleet.deploy("app", &format!("node = 'hub'\n{}", fleet.component("web", IDLE)));

    let inside =
        |command: &[&str]| engine.run(&[&["exec", &engine.containers("app")[0]], command].concat()).stdout;
    for (name, address) in
        [("other.svc.mcp.internal", ip(&fleet, "worker")), ("elsewhere.example", "192.0.2.7")]
    {
        until(|| inside(&["nslookup", "-type=a", &format!("{name}.")]), |answer| answer.contains(address));
    }
    assert_eq!(inside(&["cat", "/run/mcp/ca.pem"]), fs::read_to_string(fleet.dir().join("ca.pem")).unwrap());

    let stranger =
        run(Command::new("dig").args(["@100.64.0.1", "-b", "127.0.0.9", "elsewhere.example"])).ok();
    assert!(stranger.contains("status: REFUSED"), "{stranger}");
}

#[test]
#[ignore = "needs curl and dig"]
fn a_name_that_may_not_be_had_is_refused_before_anything_starts() {
    let fleet = Fleet::of_processes();
    fleet.deploy("shop", &(web("the shop") + &public(SHOP)));
    let _taken = TcpListener::bind((ip(&fleet, "worker"), 9000)).unwrap();
    let marker = fleet.component("marker", &format!("touch {}/started; {IDLE}", fleet.home().display()));
    for (route, cause) in [
        (public("shop.badexample.test"), "outside the master's [edge] allowed_domains (example.test)"),
        (public("Shop.Example.Test."), "shop.example.test belongs to the service shop"),
        (public("../../etc/x.example.test"), "is not a valid hostname"),
        (INTERNAL.replace("8443", "9000"), ":9000 is already in use"),
    ] {
        fleet.define("rival", &(marker.clone() + &route));
        fleet.mcp(&["deploy", "rival"]).fails_with(cause);
    }
    fleet.kill("worker/proxy");
    fleet.define("rival", &(marker + INTERNAL));
    fleet.mcp(&["deploy", "rival"]).fails_with("mcp-proxy does not answer");

    assert!(!fleet.home().join("started").exists());
    assert_eq!(
        (visit(&fleet, SHOP), dig(&fleet, "hub", &["rival.svc.mcp.internal"])),
        ("the shop".into(), String::new())
    );
}

#[test]
#[ignore = "needs curl and dig"]
fn the_edge_follows_every_change_of_a_definition() {
    let mut fleet = Fleet::of_processes();
    let certificates = |fleet: &Fleet, node: &str| {
        fs::read_dir(fleet.dir().join(node).join("state/certs/built-in")).unwrap().count()
    };
    fleet.deploy("shop", &format!("node = 'worker'\n{}{}", web("v1"), public(SHOP)));
    assert_eq!(visit(&fleet, SHOP), "v1");

    fleet.deploy("shop", &format!("node = 'worker'\n{}{}", web("v2"), public(SHOP).replace("8443", "8444")));
    assert_eq!(visit(&fleet, SHOP), "v2");

    let (old, new) = (ip(&fleet, "worker").to_owned(), format!("{}0", ip(&fleet, "worker")));
    fleet.kill("worker/agent");
    fleet.edit("worker/mcp-agent.toml", |config| {
        config.replace(&format!("{old}:9444"), &format!("{new}:9444"))
    });
    let folder = fleet.dir().join("worker");
    run(fleet
        .command("mcp-master")
        .arg("-c")
        .arg(fleet.dir().join("master/mcp-master.toml"))
        .arg("provision")
        .arg(&folder)
        .args(["--host", &new]))
    .ok();
    let moved = Background::start(
        fleet.command("mcp-agent").args(["server", "-c"]).arg(folder.join("mcp-agent.toml")),
    );
    until_eq(|| dig(&fleet, "edge", &["shop.svc.mcp.internal"]), new);
    until_eq(|| visit(&fleet, SHOP), "v2");
    drop(moved);
    fleet.edit("worker/mcp-agent.toml", |config| {
        config.replace(&format!("{old}0:9444"), &format!("{old}:9444"))
    });
    fleet.up();
    until_eq(|| dig(&fleet, "edge", &["shop.svc.mcp.internal"]), old);

    fleet.mcp(&["stop", "shop"]).ok();
    assert!(visit(&fleet, SHOP).contains("503"));

    fleet.deploy("shop", &format!("{}{}", web("v3"), public("new.example.test")));
    assert_eq!((visit(&fleet, "new.example.test"), edge_route(&fleet, SHOP)), ("v3".into(), json!(null)));
    assert_ne!(curl(&fleet, edge(&fleet), SHOP, &[]).code, Some(0));

    fleet.mcp(&["undeploy", "shop"]).ok();
    assert_ne!(curl(&fleet, edge(&fleet), "new.example.test", &[]).code, Some(0));
    assert_eq!(
        (fleet.mcp(&["dns", "--json"]).json(), dig(&fleet, "hub", &["shop.svc.mcp.internal"])),
        (json!([]), String::new())
    );
    until_eq(|| (certificates(&fleet, "edge"), certificates(&fleet, "worker")), (0, 0));
}

#[test]
#[ignore = "needs curl"]
fn a_route_removed_while_its_edge_is_down_goes_when_the_edge_returns() {
    let mut fleet = Fleet::of_processes();
    fleet.deploy("shop", &(web("shop") + &public(SHOP)));
    fleet.kill("edge/agent");
    fleet.define("shop", &(web("shop") + INTERNAL));
    let deploy = fleet.mcp(&["deploy", "shop"]).fails_with("the change is stored");
    assert!(deploy.stdout.contains("deploy: ok") && deploy.stdout.contains("edge: failed"), "{deploy:?}");
    fleet.up();
    until_eq(|| edge_route(&fleet, SHOP), json!(null));
    assert_ne!(curl(&fleet, edge(&fleet), SHOP, &[]).code, Some(0));
}

#[test]
#[ignore = "needs curl"]
fn a_service_sees_the_real_client_and_the_edge_gives_no_way_to_an_internal_one() {
    let fleet = Fleet::of_processes();
    fleet.deploy("shop", &format!("node = 'worker'\n{}{}", web("shop"), public(SHOP)));
    fleet.deploy("near", &format!("node = 'edge'\n{}{}", web("near"), public("near.example.test")));
    fleet.deploy("admin", &format!("node = 'worker'\n{}{INTERNAL}", web("secret")));

    let worker = format!("{}:8443", ip(&fleet, "worker"));
    for (address, hostname) in [(edge(&fleet), SHOP), (edge(&fleet), "near.example.test"), (&worker, SHOP)] {
        let page = curl(
            &fleet,
            address,
            hostname,
            &["--interface", "127.0.0.77", "-H", "X-Forwarded-For: 192.0.2.1"],
        )
        .ok();
        assert!(page.ends_with("from 127.0.0.77.\n"), "{hostname} at {address}: {page}");
    }
    for version in ["--http1.1", "--http2"] {
        let asked = curl(&fleet, edge(&fleet), SHOP, &[version, "-H", "Host: admin.svc.mcp.internal"]);
        assert!(asked.code != Some(0) && !asked.stdout.contains("secret"), "{asked:?}");
    }
    assert_ne!(curl(&fleet, edge(&fleet), "admin.svc.mcp.internal", &[]).code, Some(0));
}

#[test]
#[ignore = "needs curl and openssl"]
fn behind_l4_the_component_answers_for_itself_and_the_edge_verifies_it() {
    let mut fleet = Fleet::of_processes();
    let root = fleet.home().join("own-ca.pem");
    let [chain, key] = Authority::new(&root).issue(fleet.home(), SHOP, 2999);
    let server = fleet.component(
        "web",
        &format!("exec openssl s_server -quiet -www -accept $HOST:$PORT -cert {chain} -key {key}"),
    );
    let passed_through = server + &public(SHOP).replace("l7", "l4");
    fleet.deploy("shop", &passed_through);

    until(
        || curl_trusting(&root, &format!("{}:8443", ip(&fleet, "hub")), SHOP, &[]),
        |it| it.stdout.contains("s_server"),
    );
    assert!(visit(&fleet, SHOP).contains("502"));
    assert!(fleet.mcp(&["why", "shop"]).stdout.contains("[edge] backend_ca on edge"));

    reconfigure(&mut fleet, "edge/agent", |config| format!("{config}backend_ca = {root:?}\n"));
    until(|| curl(&fleet, edge(&fleet), SHOP, &[]), |it| it.stdout.contains("s_server"));

    // The edge has a connection to the terminating route, and must not go on using it.
    fleet.deploy("shop", &(web("terminated") + &public(SHOP)));
    assert_eq!(visit(&fleet, SHOP), "terminated");
    fleet.deploy("shop", &passed_through);
    assert!(curl(&fleet, edge(&fleet), SHOP, &[]).ok().contains("s_server"));
}

#[test]
#[ignore = "needs curl and dig"]
fn a_proxy_that_lost_its_state_gets_it_back_from_its_agent_alone() {
    let fleet = Fleet::of_processes();
    fleet.deploy("shop", &(web("shop") + &public(SHOP)));
    fleet.kill("master");
    let _daemons = ["hub", "edge"].map(|node| {
        let folder = fleet.dir().join(node);
        ["proxy", "agent"].iter().for_each(|daemon| fleet.kill(&format!("{node}/{daemon}")));
        fs::remove_file(folder.join("state/proxy-table.bin")).unwrap();
        ["mcp-agent", "mcp-proxy"].map(|name| {
            Background::start(
                fleet.command(name).args(["server", "-c"]).arg(folder.join(format!("{name}.toml"))),
            )
        })
    });
    until_eq(|| visit(&fleet, SHOP), "shop");
    assert_eq!(dig(&fleet, "edge", &["shop.svc.mcp.internal"]), ip(&fleet, "hub"));
}

#[test]
#[ignore = "needs curl and dig"]
fn a_master_that_lost_its_database_unpublishes_nothing() {
    let mut fleet = Fleet::of_processes();
    fleet.deploy("shop", &(web("shop") + &public(SHOP)));
    fleet.kill("master");
    crate::crashes::lose_database(&fleet, "master/state/master.db");
    fleet.up();
    fleet.define("rival", &(web("rival") + &public(SHOP)));
    fleet.mcp(&["deploy", "rival"]).fails_with("belongs to the service shop");
    assert_eq!(
        (visit(&fleet, SHOP), dig(&fleet, "edge", &["shop.svc.mcp.internal"])),
        ("shop".into(), ip(&fleet, "hub").into())
    );

    fleet.deploy("shop", &(web("renamed") + &public("new.example.test")));
    assert_eq!(
        (visit(&fleet, "new.example.test"), edge_route(&fleet, SHOP)),
        ("renamed".into(), json!(null))
    );
}

#[test]
#[ignore = "needs curl"]
fn a_public_name_goes_to_the_edge_that_it_resolves_to_and_dns_check_says_when_it_does_not() {
    let (names, mut fleet) = (NameServer::start(), Fleet::of_processes());
    names.serve(&mut fleet);
    reconfigure(&mut fleet, "master", |config| config.replace("[edge]\n", "[edge]\ndefault_node = 'hub'\n"));
    names.point(SHOP, &[ip(&fleet, "edge")]);
    fleet.deploy("shop", &(web("shop") + &public(SHOP)));
    assert_eq!(visit(&fleet, SHOP), "shop");
    assert!(fleet.mcp(&["dns", "check"]).ok().contains("ok"));

    fleet.define("blog", &(web("blog") + &public("blog.example.test")));
    let warnings = fleet.mcp(&["deploy", "blog"]).stderr;
    assert!(warnings.contains("browsers won't trust") && warnings.contains("resolves nowhere"), "{warnings}");
    assert!(
        curl(&fleet, &format!("{}:4443", ip(&fleet, "hub")), "blog.example.test", &[])
            .ok()
            .starts_with("blog")
    );
    names.point(SHOP, &[ip(&fleet, "edge"), "192.0.2.1"]);
    let check = fleet.mcp(&["dns", "check"]);
    assert_eq!(check.code, Some(1));
    assert!(
        check.stdout.contains("blog.example.test resolves nowhere")
            && check.stdout.contains("192.0.2.1, which is not edge"),
        "{check:?}"
    );
}
