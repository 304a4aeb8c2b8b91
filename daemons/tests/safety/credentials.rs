//! What a credential is good for, and for how long.

use std::{fs, time::Duration};

use jiff::{SignedDuration, Timestamp};
use mcp_chassis::token::{Audience, Caller, Issuer, Role, validity};
use mcp_proto::{
    user_token,
    v1::{
        self, mcp_agent_service_client::McpAgentServiceClient,
        mcp_master_service_client::McpMasterServiceClient,
    },
};
use mcp_testkit::{Fleet, until};
use tonic::Code;

use super::{User, mcp};
use crate::{
    crashes::lose_database,
    members::last_word,
    visitor::{curl, ip, public, visit, web},
};

/// What the master, the hub and the worker answer to a call that every user may make.
async fn answers(fleet: &Fleet, token: &str) -> [Code; 3] {
    let code = |error: Option<tonic::Status>| error.map_or(Code::Ok, |status| status.code());
    let agent = async |node| {
        let mut agent = McpAgentServiceClient::new(fleet.dial_with(node, token.into()).await);
        code(agent.list_services(v1::ListServicesRequest::default()).await.err())
    };
    let mut master = McpMasterServiceClient::new(fleet.dial_with("master", token.into()).await);
    [code(master.list_nodes(v1::ListNodesRequest {}).await.err()), agent("hub").await, agent("worker").await]
}

#[tokio::test]
async fn what_a_node_is_shown_or_holds_is_good_on_no_other_daemon() {
    use Code::{Ok, PermissionDenied, Unauthenticated};
    let fleet = Fleet::of_processes();
    let read = |file: &str| fs::read_to_string(fleet.dir().join(file)).unwrap().trim().to_owned();
    let shown = user_token::for_agent(&read("token"), &"hub".parse().unwrap()).unwrap();
    assert_eq!(answers(&fleet, &shown).await, [Unauthenticated, Ok, Unauthenticated]);
    for part in shown.split(user_token::SEPARATOR) {
        assert_eq!(answers(&fleet, part).await, [Unauthenticated; 3]);
    }
    let [on_master, _, on_worker] = answers(&fleet, &read("hub/token")).await;
    assert!(on_master == PermissionDenied && on_worker != Ok);
    let mut worker = McpAgentServiceClient::new(fleet.dial("worker", "hub/token").await);
    assert!(worker.health_check(v1::HealthCheckRequest::default()).await.is_err());
}

#[test]
fn a_token_renews_as_it_is_used_and_works_directly_without_the_master() {
    let fleet = Fleet::of_processes();
    let (bob, year) = (User::invited(&fleet, "bob"), Duration::from_secs(365 * 86_400));
    let key = rcgen::KeyPair::from_pem(
        &fs::read_to_string(fleet.dir().join("master/state/keys/token.key")).unwrap(),
    )
    .unwrap();
    let long_ago = Timestamp::now() - SignedDuration::from_hours(360 * 24);
    let old = Issuer::from_pkcs8(key.serialized_der())
        .unwrap()
        .issue_at(long_ago, &Caller::new("bob", Role::Operator), &Audience::Fleet, year)
        .unwrap();
    fs::write(bob.token_file(), &old).unwrap();
    bob.mcp(&fleet, "ps").ok();
    let (issued, expires) = validity(&fs::read_to_string(bob.token_file()).unwrap()).unwrap();
    assert!(issued > long_ago && expires == issued + year);
    bob.mcp(&fleet, "user list").fails_with("bob has the role operator");

    fs::write(bob.token_file(), &old).unwrap();
    fleet.kill("master");
    bob.mcp(&fleet, "--direct route list -n hub").ok();
}

#[test]
fn a_used_invite_stays_used_when_the_database_is_lost() {
    let mut fleet = Fleet::of_processes();
    let invite = last_word(mcp(&fleet, "user invite bob"));
    let login = format!("login {invite} -c {}", fleet.home().join("bob.toml").display());
    mcp(&fleet, &login).ok();
    fleet.kill("master");
    lose_database(&fleet, "master/state/master.db");
    fleet.up();
    mcp(&fleet, &login).fails_with("has been used");
}

#[test]
#[ignore = "needs curl"]
fn a_removed_edge_is_no_longer_believed() {
    let fleet = Fleet::of_processes();
    fleet.deploy("shop", &format!("node = 'worker'\n{}{}", web("shop"), public("shop.example.test")));
    assert_eq!(visit(&fleet, "shop.example.test"), "shop");
    let stolen = fleet.home().join("stolen.pem");
    fs::copy(fleet.dir().join("edge/state/certs/edge.pem"), &stolen).unwrap();
    let forge = || {
        let options = ["--cert", stolen.to_str().unwrap(), "-H", "X-Forwarded-For: 203.0.113.9"];
        curl(&fleet, &format!("{}:8443", ip(&fleet, "worker")), "shop.example.test", &options).stdout
    };
    assert!(forge().contains("203.0.113.9"), "{}", forge());
    mcp(&fleet, "node remove edge --force --yes").ok();
    until(forge, |page| page.starts_with("shop") && !page.contains("203.0.113.9"));
}
