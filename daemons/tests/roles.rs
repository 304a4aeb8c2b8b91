//! Every RPC, called with every role.

use mcp_chassis::{access::may_call, token::Role};
use mcp_testkit::{Fleet, run};
use prost::Message;
use tonic::{Code, Request, client::Grpc};

use crate::safety::User;

/// Each call of a daemon, and the roles that may make it: viewer, operator, admin, agent (n) and master.
const WANTED: [(&str, &str); 7] = [
    (
        "voa",
        "Status ListNodes WatchFleet FollowOperation Events Diagnose CheckDNS ListDNSRecords ListServices GetServiceStatus NodeStatus ListEdgeRoutes \
             McpMasterService/Logs McpMasterService/ListProxyRoutes ListDefinitions GetHistory ListSecrets ListSnapshots \
             Audit ListAlerts RenewToken ListMasters PlanLoss",
    ),
    (
        "voam",
        "HealthCheck ListOrphans GetFigures ListRequests McpAgentService/Logs McpAgentService/ListProxyRoutes",
    ),
    (
        "oa",
        "Deploy Undeploy SubmitOperation ChangeRoute McpMasterService/Exec UndeployService StopService StartService RestartService \
         PlanOperation CancelOperation McpMasterService/GetDefinition SetSecret RemoveSecret Purge SetDraining DrainNode PlanDrain \
         TakeSnapshot RestoreSnapshot TestAlerts SilenceAlerts SetMaintenance McpMasterService/Forward \
         DrillSnapshot RemoveSnapshot ExportSnapshot ImportSnapshot ListSetAside RemoveSetAside McpMasterService/Run LabelNode",
    ),
    (
        "oam",
        "McpAgentService/Exec SetupEdgeRoute RemoveEdgeRoute AddProxyRoute RemoveProxyRoute McpAgentService/GetDefinition \
         PushFile PullFile InspectImage PullImage LoadImage SaveImage DescribeContainers McpAgentService/Run",
    ),
    (
        "a",
        "CreateInvite ListUsers RevokeUser RemoveNode GetRecoveryKey GetSetup AddPeer AddMaster RemoveMaster",
    ),
    ("n", "Register Heartbeat GetTokenKey IssueCertificate ShareChallenge ReportAudit"),
    (
        "m",
        "Apply Cancel Watch Publish Probe Survey Archive Stage Swap Discard SetAside Erase Promote GetAssignment \
         Data/Snapshot Drill HoldRequests RemoveAside Node/Forward SetSchedules \
         ListNames Repositories/List Repositories/Get Repositories/Put Repositories/Delete Settle",
    ),
];

/// Of an operator's calls, those that are open to one with rights on some services.
const LIMITED: &str = "Status ListNodes WatchFleet FollowOperation Events Audit Diagnose CheckDNS McpMasterService/ListDNSRecords ListServices \
    GetServiceStatus Logs ListDefinitions GetHistory ListSecrets ListSnapshots ListAlerts RenewToken HealthCheck ListOrphans GetFigures ListRequests \
    McpMasterService/Deploy Undeploy SubmitOperation Exec Run UndeployService StopService StartService RestartService PlanOperation \
    CancelOperation GetDefinition SetSecret RemoveSecret McpMasterService/Purge TakeSnapshot RestoreSnapshot SilenceAlerts PushFile PullFile \
    DrillSnapshot RemoveSnapshot ExportSnapshot ImportSnapshot ListSetAside RemoveSetAside SetMaintenance McpMasterService/Forward ListMasters";

fn every_call() -> Vec<String> {
    let files = prost_types::FileDescriptorSet::decode(mcp_proto::ALL_DESCRIPTORS).unwrap().file;
    let services =
        files.iter().flat_map(|file| file.service.iter().map(move |service| (file.package(), service)));
    // The proxy's calls are on a unix socket, for its own agent alone.
    let served = services.filter(|(_, service)| service.name() != "Proxy");
    served
        .flat_map(|(package, service)| {
            service.method.iter().map(move |it| format!("/{package}.{}/{}", service.name(), it.name()))
        })
        .collect()
}

#[tokio::test]
async fn every_call_lets_in_exactly_the_roles_that_it_should() {
    let (fleet, calls) = (Fleet::of_processes(), every_call());
    assert!(calls.len() > 40, "{calls:?}");
    let limited = User::invited(&fleet, "bob --service wiki").token_file();
    for (letter, role) in "voanm".chars().zip(Role::ALL).chain([('l', &Role::Operator)]) {
        let mut provision = fleet.command("mcp-master");
        provision
            .arg("-c")
            .arg(fleet.dir().join("master/mcp-master.toml"))
            .arg("provision")
            .arg(fleet.dir().join("as"));
        run(provision.args(["--name", "agent-x", "--role", role.as_str()])).ok();
        let token = if letter == 'l' { &limited } else { "as/token" };
        let (master, agent) = (fleet.dial("master", token).await, fleet.dial("worker", token).await);
        for path in &calls {
            let is_named =
                |name: &str| path.ends_with(&format!("/{name}")) || path.ends_with(&format!(".{name}"));
            let wanted = WANTED
                .iter()
                .chain(&[("l", LIMITED)])
                .any(|(roles, names)| roles.contains(letter) && names.split_whitespace().any(is_named));
            let mut grpc = Grpc::new(
                if ["Master", "McpSnapshot", "McpCluster", "Authority", "Repositories"]
                    .iter()
                    .any(|it| path.contains(it))
                {
                    master.clone()
                } else {
                    agent.clone()
                },
            );
            grpc.ready().await.unwrap();
            let reply = grpc
                .server_streaming(
                    Request::new(()),
                    path.parse().unwrap(),
                    tonic_prost::ProstCodec::<(), ()>::default(),
                )
                .await;
            let refusal = reply.err().filter(|status| {
                status.code() == Code::Unauthenticated
                    || status.code() == Code::PermissionDenied && status.message().contains("may not call")
            });
            assert_eq!(refusal.is_none(), wanted, "{letter} calling {path}");
        }
    }
    for (role, only) in [
        (Role::Invitee, "/mcp.v1.McpMasterService/Join"),
        (Role::NodeKey, "/mcp.internal.v1.Authority/Renew"),
    ] {
        assert_eq!(Vec::from_iter(calls.iter().filter(|path| may_call(role, path))), [only]);
    }
}
