//! The gRPC contract, as other people's clients see it.

use std::{fs, process::Command};

use mcp_definition::Definition;
use mcp_proto::v1::{
    self, mcp_agent_service_client::McpAgentServiceClient, mcp_master_service_client::McpMasterServiceClient,
};
use mcp_testkit::{Fleet, Ran, run, until};
use tonic::Code;

use crate::IDLE;

/// One call, made by curl. The output has the reply's bytes, headers and trailers.
fn curl(fleet: &Fleet, method: &str, message: &[u8], options: &[&str]) -> Ran {
    let body = fleet.home().join("request");
    fs::write(&body, [&[0, 0, 0, 0, message.len() as u8], message].concat()).unwrap();
    let url = format!("https://{}/{method}", fleet.summary["master"]["address"].as_str().unwrap());
    let mut curl = Command::new("curl");
    curl.args(["-sSi", "--noproxy", "*", "--http2", "-H", "content-type: application/grpc", "--cacert"]);
    run(curl.arg(fleet.dir().join("ca.pem")).args(options).args([
        "--data-binary",
        &format!("@{}", body.display()),
        &url,
    ]))
}

#[test]
#[ignore = "needs curl"]
fn a_client_that_we_did_not_write_gets_in_with_a_token_and_tls_1_3_only() {
    const LIST: &str = "mcp.v1.McpMasterService/ListNodes";
    let fleet = Fleet::of_processes();
    let bearer =
        |file| format!("authorization: Bearer {}", fs::read_to_string(fleet.dir().join(file)).unwrap());
    let admin = ["-H", &bearer("token")];

    let nodes = curl(&fleet, LIST, b"", &admin).ok();
    assert!(nodes.contains("grpc-status: 0") && nodes.contains("\x0a\x03hub\x12\x06master"), "{nodes:?}");
    let services =
        curl(&fleet, "grpc.reflection.v1.ServerReflection/ServerReflectionInfo", b"\x3a\x00", &admin).ok();
    assert!(services.contains("mcp.v1.McpMasterService"), "{services:?}");
    assert!(curl(&fleet, "grpc.health.v1.Health/Check", b"", &admin).ok().contains("\x08\x01"));

    for (options, status) in
        [(&[][..], 16), (&["-H", "authorization: Bearer x.y.z"], 16), (&["-H", &bearer("hub/token")], 7)]
    {
        let refused = curl(&fleet, LIST, b"", options).stdout;
        assert!(
            refused.contains(&format!("grpc-status: {status}")) && !refused.contains("worker"),
            "{refused:?}"
        );
    }
    const HANDSHAKE_FAILED: i32 = 35;
    assert_eq!(
        curl(&fleet, LIST, b"", &[&admin[..], &["--tls-max", "1.2"]].concat()).code,
        Some(HANDSHAKE_FAILED)
    );
}

fn spec(fleet: &Fleet, rest: &str) -> Option<v1::ServiceSpec> {
    Some((&Definition::load(&fleet.define("app", rest)).unwrap().spec).into())
}

#[tokio::test]
async fn deploy_and_undeploy_wait_and_report_failure_in_their_replies() {
    let fleet = Fleet::of_processes();
    let mut master = McpMasterServiceClient::new(fleet.dial("master", "token").await);
    let mut deploy =
        async |service| master.deploy(v1::MasterDeployRequest { service }).await.map(|it| it.into_inner());

    assert_eq!(deploy(None).await.unwrap_err().code(), Code::InvalidArgument);
    let unplaced =
        deploy(spec(&fleet, &format!("node = 'elm'\n{}", fleet.component("web", IDLE)))).await.unwrap();
    assert!(!unplaced.success && unplaced.error.contains("not a node") && unplaced.deploy_result.is_none());
    let failed = deploy(spec(&fleet, &fleet.component("web", "exit 1"))).await.unwrap();
    assert!(!failed.success && failed.deploy_result.unwrap().error.contains("status 1"));
    let done = deploy(spec(&fleet, &fleet.component("web", IDLE))).await.unwrap();
    assert!(
        done.success
            && done.node == "hub"
            && done.deploy_result.unwrap().success
            && done.dns_result.is_none()
    );

    for (name, wanted) in [("app", &["running"][..]), ("", &["running"]), ("other", &[])] {
        let listed =
            master.status(v1::MasterStatusRequest { service_name: name.into() }).await.unwrap().into_inner();
        assert_eq!(listed.services.iter().map(|service| &service.status).collect::<Vec<_>>(), wanted);
    }
    for success in [true, false] {
        let reply = master
            .undeploy(v1::MasterUndeployRequest { service_name: "app".into() })
            .await
            .unwrap()
            .into_inner();
        assert_eq!((reply.success, reply.error.is_empty()), (success, success));
    }
}

#[tokio::test]
async fn heartbeats_carry_real_figures_and_are_timed_by_the_master() {
    let fleet = Fleet::of_processes();
    fleet.deploy("app", &fleet.component("web", IDLE));
    let hub = || fleet.mcp(&["node", "list", "--json"]).json()[1].clone();
    let first = hub();
    assert_eq!([&first["containers"], &first["services"]], [1, 1]);
    let began = jiff::Timestamp::now();
    until(hub, |now| now["last_heartbeat"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap() > began);

    let mut master = McpMasterServiceClient::new(fleet.dial("master", "token").await);
    let figures =
        master.list_nodes(v1::ListNodesRequest {}).await.unwrap().into_inner().nodes[1].resources.unwrap();
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap();
    assert_eq!(meminfo.split_whitespace().nth(1).unwrap(), (figures.memory_total_bytes / 1024).to_string());
    assert!((1..=figures.cpu_total_millicores).contains(&figures.cpu_free_millicores), "{figures:?}");
    assert!((1..figures.memory_total_bytes).contains(&figures.memory_free_bytes), "{figures:?}");
    assert!((1..figures.disk_total_bytes).contains(&figures.disk_free_bytes), "{figures:?}");
}

#[tokio::test]
async fn an_agent_registers_only_as_itself_and_in_its_own_role() {
    let fleet = Fleet::of_processes();
    let mut master = McpMasterServiceClient::new(fleet.dial("master", "worker/token").await);
    for (name, role) in [("hub", "master"), ("worker", "edge")] {
        let request = v1::RegisterRequest {
            name: name.into(),
            role: role.into(),
            address: "127.0.0.1:1".into(),
            ..Default::default()
        };
        assert_eq!(master.register(request).await.unwrap_err().code(), Code::PermissionDenied);
    }
}

#[tokio::test]
async fn an_agent_takes_an_operators_orders_while_the_master_is_down() {
    let mut fleet = Fleet::of_processes();
    fleet.deploy("app", &fleet.component("web", IDLE));
    fleet.kill("master");
    let mut agent = McpAgentServiceClient::new(fleet.dial("hub", "token").await);
    let stop = |component: &str| v1::StopServiceRequest { name: "app".into(), component: component.into() };
    assert_eq!(agent.stop_service(stop("db")).await.unwrap_err().code(), Code::NotFound);
    assert!(agent.stop_service(stop("")).await.unwrap().into_inner().results[0].success);
    let health = agent.health_check(v1::HealthCheckRequest {}).await.unwrap().into_inner();
    assert_eq!((health.status.as_str(), health.containers), ("healthy", 0));

    let mut is_drifted = async || {
        agent.list_services(v1::ListServicesRequest {}).await.unwrap().into_inner().services[0].drift
            == "stop of app by ada"
    };
    fleet.up();
    assert_eq!(fleet.row("app", "web")["state"], "stopped");
    assert!(is_drifted().await);
    fleet.mcp(&["start", "app"]).ok();
    assert!(!is_drifted().await);
}
