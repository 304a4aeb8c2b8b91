//! Who may call what. A call that is not in the table is refused.

use tonic::Status;

use crate::{
    scope::Scope,
    token::{
        Bearing, Caller,
        Role::{self, *},
    },
};

const EVERYONE: &[Role] = &[Viewer, Operator, Admin, Agent, Master];
const READERS: &[Role] = &[Viewer, Operator, Admin];
const OPERATORS: &[Role] = &[Operator, Admin];

/// A service, the roles, and the methods that those roles may call.
const TABLE: &[(&str, &[Role], &[&str])] = &[
    ("grpc.health.v1.Health", EVERYONE, &["Check", "Watch"]),
    ("grpc.reflection.v1.ServerReflection", EVERYONE, &["ServerReflectionInfo"]),
    ("grpc.reflection.v1alpha.ServerReflection", EVERYONE, &["ServerReflectionInfo"]),
    ("mcp.v1.McpMasterService", READERS, &["Status", "ListNodes", "WatchFleet", "FollowOperation", "Logs"]),
    (
        "mcp.v1.McpMasterService",
        READERS,
        &["Events", "Diagnose", "ListProxyRoutes", "ListDNSRecords", "CheckDNS"],
    ),
    ("mcp.v1.McpMasterService", OPERATORS, &["Deploy", "Undeploy", "SubmitOperation", "Exec", "ChangeRoute"]),
    ("mcp.v1.McpMasterService", READERS, &["ListDefinitions", "GetHistory", "ListSecrets"]),
    // A definition's `env` and `files` may hold what a viewer should not see.
    (
        "mcp.v1.McpMasterService",
        OPERATORS,
        &["GetDefinition", "PlanOperation", "CancelOperation", "SetSecret", "RemoveSecret"],
    ),
    ("mcp.v1.McpMasterService", OPERATORS, &["Purge", "SetDraining", "DrainNode", "PlanDrain"]),
    ("mcp.v1.McpMasterService", READERS, &["Audit", "ListAlerts", "RenewToken"]),
    ("mcp.v1.McpMasterService", OPERATORS, &["TestAlerts", "SilenceAlerts", "SetMaintenance", "Forward"]),
    ("mcp.v1.McpMasterService", OPERATORS, &["Run", "LabelNode"]),
    ("mcp.v1.McpHistoryService", &[Viewer, Operator, Admin, Master], &["GetFigures", "ListRequests"]),
    ("mcp.v1.McpAgentService", OPERATORS, &["Purge"]),
    ("mcp.v1.McpAgentService", &[Operator, Admin, Master], &["GetDefinition", "Run"]),
    ("mcp.v1.McpFileService", &[Operator, Admin, Master], &["PushFile", "PullFile"]),
    (
        "mcp.v1.McpImageService",
        &[Operator, Admin, Master],
        &["InspectImage", "PullImage", "LoadImage", "SaveImage"],
    ),
    ("mcp.v1.McpContainerService", &[Viewer, Operator, Admin, Master], &["ListOrphans"]),
    ("mcp.v1.McpContainerService", &[Operator, Admin, Master], &["DescribeContainers"]),
    ("mcp.v1.McpSnapshotService", READERS, &["ListSnapshots"]),
    (
        "mcp.v1.McpSnapshotService",
        OPERATORS,
        &["TakeSnapshot", "RestoreSnapshot", "DrillSnapshot", "RemoveSnapshot"],
    ),
    (
        "mcp.v1.McpSnapshotService",
        OPERATORS,
        &["ExportSnapshot", "ImportSnapshot", "ListSetAside", "RemoveSetAside"],
    ),
    ("mcp.v1.McpSnapshotService", &[Admin], &["GetRecoveryKey"]),
    ("mcp.internal.v1.Data", &[Master], &["Snapshot", "Drill", "HoldRequests", "RemoveAside"]),
    (
        "mcp.internal.v1.Data",
        &[Master],
        &["Survey", "Archive", "Stage", "Swap", "Discard", "SetAside", "Erase"],
    ),
    ("mcp.v1.McpMasterService", &[Admin], &["CreateInvite", "ListUsers", "RevokeUser", "RemoveNode"]),
    ("mcp.v1.McpMasterService", &[Admin], &["GetSetup", "AddPeer"]),
    ("mcp.v1.McpClusterService", READERS, &["ListMasters", "PlanLoss"]),
    ("mcp.v1.McpClusterService", &[Admin], &["AddMaster", "RemoveMaster"]),
    ("mcp.internal.v1.Repositories", &[Master], &["ListNames", "List", "Get", "Put", "Delete", "Settle"]),
    ("mcp.v1.McpMasterService", &[Invitee], &["Join"]),
    ("mcp.internal.v1.Authority", &[NodeKey], &["Renew"]),
    ("mcp.v1.McpMasterService", &[Agent], &["Register", "Heartbeat"]),
    (
        "mcp.internal.v1.Authority",
        &[Agent],
        &["GetTokenKey", "IssueCertificate", "ShareChallenge", "ReportAudit"],
    ),
    (
        "mcp.v1.McpAgentService",
        READERS,
        &["WatchFleet", "ListServices", "GetServiceStatus", "NodeStatus", "ListEdgeRoutes", "ListDNSRecords"],
    ),
    (
        "mcp.v1.McpAgentService",
        &[Viewer, Operator, Admin, Master],
        &["HealthCheck", "Logs", "ListProxyRoutes"],
    ),
    (
        "mcp.v1.McpAgentService",
        &[Operator, Admin, Master],
        &["Exec", "SetupEdgeRoute", "RemoveEdgeRoute", "AddProxyRoute", "RemoveProxyRoute"],
    ),
    (
        "mcp.v1.McpAgentService",
        OPERATORS,
        &["Deploy", "UndeployService", "StopService", "StartService", "RestartService"],
    ),
    (
        "mcp.internal.v1.Node",
        &[Master],
        &[
            "Apply",
            "Cancel",
            "Watch",
            "Publish",
            "Promote",
            "GetAssignment",
            "Probe",
            "Forward",
            "SetSchedules",
        ],
    ),
];

/// The calls whose handlers hold a caller to their [`Scope`]. A user with rights on some services may make no other.
const SCOPED: &[(&str, &[&str])] = &[
    ("grpc.health.v1.Health", &["Check", "Watch"]),
    ("grpc.reflection.v1.ServerReflection", &["ServerReflectionInfo"]),
    ("grpc.reflection.v1alpha.ServerReflection", &["ServerReflectionInfo"]),
    (
        "mcp.v1.McpMasterService",
        &["Status", "ListNodes", "WatchFleet", "FollowOperation", "Logs", "Events", "Audit"],
    ),
    (
        "mcp.v1.McpMasterService",
        &["Diagnose", "ListDNSRecords", "CheckDNS", "ListAlerts", "SilenceAlerts", "Exec", "Run"],
    ),
    (
        "mcp.v1.McpMasterService",
        &["Deploy", "Undeploy", "SubmitOperation", "PlanOperation", "CancelOperation"],
    ),
    ("mcp.v1.McpMasterService", &["ListDefinitions", "GetDefinition", "GetHistory", "Purge", "RenewToken"]),
    ("mcp.v1.McpMasterService", &["ListSecrets", "SetSecret", "RemoveSecret", "SetMaintenance", "Forward"]),
    ("mcp.v1.McpSnapshotService", &["ListSnapshots", "TakeSnapshot", "RestoreSnapshot", "DrillSnapshot"]),
    (
        "mcp.v1.McpSnapshotService",
        &["RemoveSnapshot", "ExportSnapshot", "ImportSnapshot", "ListSetAside", "RemoveSetAside"],
    ),
    ("mcp.v1.McpFileService", &["PushFile", "PullFile"]),
    ("mcp.v1.McpContainerService", &["ListOrphans"]),
    ("mcp.v1.McpClusterService", &["ListMasters"]),
    ("mcp.v1.McpHistoryService", &["GetFigures", "ListRequests"]),
    // Only the master knows enough of the other services to judge a definition.
    (
        "mcp.v1.McpAgentService",
        &["WatchFleet", "ListServices", "GetServiceStatus", "GetDefinition", "Logs", "Exec", "Run"],
    ),
    (
        "mcp.v1.McpAgentService",
        &["StopService", "StartService", "RestartService", "UndeployService", "HealthCheck"],
    ),
];

pub fn is_scoped(path: &str) -> bool {
    let call = path.strip_prefix('/').and_then(|path| path.split_once('/'));
    call.is_some_and(|(service, method)| {
        SCOPED.iter().any(|(name, methods)| *name == service && methods.contains(&method))
    })
}

/// `path` is `/package.Service/Method`.
pub fn may_call(role: Role, path: &str) -> bool {
    let Some((service, method)) = path.strip_prefix('/').and_then(|path| path.split_once('/')) else {
        return false;
    };
    TABLE
        .iter()
        .any(|(name, roles, methods)| *name == service && roles.contains(&role) && methods.contains(&method))
}

/// What the token that the guard let in says.
pub fn bearing<T>(request: &tonic::Request<T>) -> Result<Bearing, Status> {
    request.extensions().get().cloned().ok_or_else(|| Status::unauthenticated("the call has no caller"))
}

pub fn caller<T>(request: &tonic::Request<T>) -> Result<Caller, Status> {
    bearing(request).map(|bearing| bearing.caller)
}

pub fn scope<T>(request: &tonic::Request<T>) -> Result<Scope, Status> {
    caller(request).map(|caller| caller.scope)
}

/// The caller, who has rights on `service`.
pub fn caller_of<T>(request: &tonic::Request<T>, service: &str) -> Result<Caller, Status> {
    let caller = caller(request)?;
    caller.scope.check(service)?;
    Ok(caller)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_missing_from_the_table_is_refused_to_everyone() {
        for role in Role::ALL {
            assert!(!may_call(*role, "/mcp.v1.McpMasterService/Shutdown"));
            assert!(!may_call(*role, "/"));
        }
    }

    #[test]
    fn a_viewer_reads_and_an_agent_does_not_deploy() {
        assert!(may_call(Viewer, "/mcp.v1.McpMasterService/ListNodes"));
        assert!(!may_call(Viewer, "/mcp.v1.McpMasterService/SubmitOperation"));
        assert!(!may_call(Agent, "/mcp.v1.McpMasterService/Deploy"));
        assert!(!may_call(Admin, "/mcp.internal.v1.Node/Apply"));
    }
}
