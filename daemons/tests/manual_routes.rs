//! `mcp route`, `mcp edge`, and the agent's route calls behind them.

use mcp_proto::v1::{self, mcp_agent_service_client::McpAgentServiceClient};
use mcp_testkit::{Fleet, until_eq};
use serde_json::json;
use tonic::Code;

use crate::visitor::{Authority, INTERNAL, curl, curl_trusting, edge_route, ip, public, visit, web};

#[test]
#[ignore = "needs curl"]
fn routes_added_by_hand_serve_survive_restarts_and_can_be_removed() {
    const OLD: &str = "old.example.test";
    let mut fleet = Fleet::of_processes();
    fleet.deploy("app", &format!("{}{INTERNAL}hostname = 'app.lan'", web("app")));
    let backend = fleet.mcp(&["route", "list", "-n", "hub", "--json"]).json()[0]["backends"][0]
        .as_str()
        .unwrap()
        .to_owned();
    let root = fleet.home().join("own-ca.pem");
    let authority = Authority::new(&root);
    let ([chain, key], [_, wrong_key]) =
        (authority.issue(fleet.home(), OLD, 2999), authority.issue(fleet.home(), "x.test", 2999));
    let (listener, service) =
        (format!("{}:9443", ip(&fleet, "worker")), format!("{}:8443", ip(&fleet, "hub")));
    let add = |fleet: &Fleet, rest: &[&str]| {
        fleet.mcp(&[&["route", "add", "-n", "worker", &listener], rest].concat())
    };

    add(&fleet, &[OLD, &backend, "--mode", "l7"]).fails_with("l7 needs a TLS certificate and key");
    add(&fleet, &[OLD, &backend, "--mode", "l7", "--tls-cert", &chain, "--tls-key", &wrong_key])
        .fails_with("key");
    fleet.mcp(&["route", "add", "-n", "hub", &service, "app.lan", &backend]).fails_with("belongs to app");
    assert_eq!(fleet.mcp(&["route", "-n", "worker", "list", "--json"]).json(), json!([]));
    assert_eq!(fleet.mcp(&["route", "list"]).code, Some(2));

    add(&fleet, &[OLD, &backend, "--mode", "l7", "--tls-cert", &chain, "--tls-key", &key]).ok();
    add(&fleet, &["app.lan", &service]).ok();
    fleet.edit("edge/mcp-agent.toml", |config| format!("{config}backend_ca = {root:?}\n"));
    let setup = |hostname, backend| {
        fleet.mcp(&["edge", "setup", hostname, "--backend-hostname", backend, "--backend-port", "9443"])
    };
    setup("old.example.net", ip(&fleet, "worker")).fails_with("allowed_domains");
    setup(OLD, "127.0.0.1").fails_with("outside [edge] overlay_networks");
    assert_eq!(setup(OLD, ip(&fleet, "worker")).ok(), format!("{OLD} is on edge\n"));
    fleet.define("rival", &(web("rival") + &public(OLD)));
    fleet.mcp(&["deploy", "rival"]).fails_with("set up by hand on edge");

    for daemon in ["worker/agent", "worker/proxy", "edge/agent", "edge/proxy"] {
        fleet.kill(daemon);
    }
    ["worker", "edge"]
        .iter()
        .for_each(|node| std::fs::remove_file(fleet.dir().join(node).join("state/proxy-table.bin")).unwrap());
    fleet.up();
    until_eq(|| visit(&fleet, OLD), "app");
    assert!(curl(&fleet, &listener, "app.lan", &[]).ok().starts_with("app\n"));

    fleet.mcp(&["edge", "remove", OLD]).ok();
    assert_eq!(edge_route(&fleet, OLD), json!(null));
    curl_trusting(&root, &listener, OLD, &[]).ok();
    fleet.mcp(&["route", "remove", "-n", "worker", &listener, OLD]).ok();
    assert_ne!(curl_trusting(&root, &listener, OLD, &[]).code, Some(0));
    fleet.mcp(&["route", "remove", "-n", "worker", &listener, OLD]).fails_with("there is no route");
}

#[tokio::test]
async fn an_agents_edge_calls_answer_with_the_agreed_codes() {
    let fleet = Fleet::of_processes();
    fleet.deploy("app", &(web("app") + INTERNAL));
    let mut agent = McpAgentServiceClient::new(fleet.dial("edge", "token").await);
    let good = v1::SetupEdgeRouteRequest {
        hostname: "a.example.test".into(),
        backend_hostname: "app.svc.mcp.internal".into(),
        backend_port: 8443,
        backend_tls: true,
    };
    let changed = |change: fn(&mut v1::SetupEdgeRouteRequest)| {
        let mut request = good.clone();
        change(&mut request);
        request
    };
    for (request, code) in [
        (changed(|it| it.hostname.clear()), Code::InvalidArgument),
        (changed(|it| it.hostname = "../../x".into()), Code::InvalidArgument),
        (changed(|it| it.backend_hostname.clear()), Code::InvalidArgument),
        (changed(|it| it.backend_hostname = "localhost".into()), Code::InvalidArgument),
        (changed(|it| it.backend_hostname = "none.svc.mcp.internal".into()), Code::InvalidArgument),
        (changed(|it| it.backend_port = 0), Code::InvalidArgument),
        (changed(|it| it.backend_tls = false), Code::InvalidArgument),
        (changed(|it| it.hostname = "a.example.net".into()), Code::Internal),
    ] {
        assert_eq!(agent.setup_edge_route(request.clone()).await.unwrap_err().code(), code, "{request:?}");
    }

    agent.setup_edge_route(good.clone()).await.unwrap();
    let routes = agent.list_edge_routes(v1::ListEdgeRoutesRequest {}).await.unwrap().into_inner().routes;
    let [route] = &routes[..] else { panic!("{routes:?}") };
    assert_eq!((&route.backend_hostname, route.backend_port), (&good.backend_hostname, 8443));
    assert!(
        route.cert_serial.parse::<u128>().is_ok() && route.cert_expires.parse::<jiff::Timestamp>().is_ok(),
        "{route:?}"
    );
    let zone = agent.list_dns_records(v1::ListDnsRecordsRequest {}).await.unwrap().into_inner().records;
    assert_eq!((&zone[0].name, &*zone[0].value), (&good.backend_hostname, ip(&fleet, "hub")));

    for _twice in 0..2 {
        agent
            .remove_edge_route(v1::RemoveEdgeRouteRequest { hostname: good.hostname.clone() })
            .await
            .unwrap();
    }
    fleet.kill("edge/proxy");
    assert_eq!(agent.setup_edge_route(good).await.unwrap_err().code(), Code::FailedPrecondition);
}
