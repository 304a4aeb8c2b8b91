//! People and machines joining, renewing and being put out; outside issuers; configurations made by hand.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf, process::Command};

use mcp_proto::v1::{self, mcp_master_service_client::McpMasterServiceClient};
use mcp_testkit::{Background, Fleet, Ran, run, until, until_eq};
use serde_json::{Value, json};
use tonic::Code;

use crate::{
    IDLE,
    visitor::{Authority, curl_trusting, ip, public, reconfigure, web},
};

pub fn last_word(line: Ran) -> String {
    line.ok().split_whitespace().last().unwrap().to_owned()
}

fn node(fleet: &Fleet, name: &str) -> Value {
    let nodes = fleet.mcp(&["node", "list", "--json"]).json();
    nodes.as_array().unwrap().iter().find(|node| node["name"] == name).cloned().unwrap_or_default()
}

/// A further node, on the fleet's own network.
pub struct Joiner<'a> {
    fleet: &'a Fleet,
    dir: PathBuf,
}

impl<'a> Joiner<'a> {
    pub fn new(fleet: &'a Fleet, folder: &str) -> Self {
        Self { fleet, dir: fleet.home().join(folder) }
    }

    fn command(&self, name: &str, verb: &str) -> Command {
        let mut command = self.fleet.command(name);
        command.args([verb, "-c"]).arg(self.dir.join(format!("{name}.toml")));
        command
    }

    pub fn join(&self, invite: &str, ip: &str) -> Ran {
        let mut join = self.command("mcp-agent", "join");
        let joined = run(join
            .args([invite, "--address", &format!("{ip}:9444"), "--state-dir"])
            .arg(self.dir.join("state"))
            .arg("--data-root")
            .arg(self.dir.join("srv")));
        // Other tests share this machine, so it listens on its own address alone, and runs processes.
        self.edit(|config| {
            config
                .replace("\":9444\"", &format!("'{ip}:9444'"))
                .replace("\ndata_root", "\nruntimes = ['process']\n data_root")
        });
        joined
    }

    fn edit(&self, edit: impl FnOnce(String) -> String) {
        let file = self.dir.join("mcp-agent.toml");
        if let Ok(config) = fs::read_to_string(&file) {
            fs::write(&file, edit(config)).unwrap();
        }
    }

    pub fn start(&self, name: &str) -> Background {
        Background::start(&mut self.command(name, "server"))
    }
}

#[test]
fn an_invite_works_once_for_what_it_was_made_and_only_with_its_own_master() {
    let (fleet, other) = (Fleet::of_processes(), Fleet::of_processes());
    let (ash, address) = (Joiner::new(&fleet, "ash"), format!("{}0", ip(&fleet, "hub")));
    let invite = last_word(fleet.mcp(&["node", "invite", "ash", "--role", "edge"]));
    let login =
        |invite: &str| fleet.mcp(&["login", invite, "-c", fleet.home().join("bob.toml").to_str().unwrap()]);
    login(&invite).fails_with("use it with `mcp-agent join`");
    ash.join(&invite[..invite.len() - 40], &address).fails_with("not a whole invite");

    let mut misled: mcp_proto::invite::Invite = invite.parse().unwrap();
    misled.addresses = vec![other.summary["master"]["address"].as_str().unwrap().parse().unwrap()];
    ash.join(&misled.to_string(), &address).fails_with("invalid peer certificate");

    let said = ash.join(&invite, &address).ok();
    assert!(
        said.contains("ok       clock")
            && said.contains("PROBLEM  overlay")
            && said.contains("to mend: set [agent] address"),
        "{said}"
    );
    Joiner::new(&fleet, "thief").join(&invite, &address).fails_with("has been used");
    for secret in ["token", "tls.key", "node.key"] {
        assert_eq!(
            fs::metadata(ash.dir.join("state").join(secret)).unwrap().permissions().mode() & 0o777,
            0o600
        );
    }

    let (key, ghost) = (
        fs::read(ash.dir.join("state/node.key")).unwrap(),
        last_word(fleet.mcp(&["node", "invite", "ghost"])),
    );
    ash.join(&ghost, &address).fails_with("is ash's; nothing was changed");
    assert_eq!(fs::read(ash.dir.join("state/node.key")).unwrap(), key);
    fleet.mcp(&["node", "remove", "ghost", "--yes"]).ok();
    Joiner::new(&fleet, "ghost").join(&ghost, &address).fails_with("has been revoked");

    ash.edit(|config| config.replace("\"edge\"", "'master'"));
    let promoted = ash.start("mcp-agent");
    until(|| promoted.stderr(), |log| log.contains("may not change its own role"));
    assert_eq!(node(&fleet, "ash"), json!(null));

    let brief = last_word(fleet.mcp(&["user", "invite", "bob", "--expires", "1s"]));
    let (_, expires) =
        mcp_chassis::token::validity(&brief.parse::<mcp_proto::invite::Invite>().unwrap().token).unwrap();
    until(jiff::Timestamp::now, |now| now.as_second() > expires.as_second());
    login(&brief).fails_with("has expired");
}

#[test]
fn a_node_renews_itself_even_after_all_has_expired_until_it_is_removed() {
    let mut fleet = Fleet::of_processes();
    reconfigure(&mut fleet, "master", |config| config + "\n[certificates]\nlifetime = '6s'\n");
    let ash = Joiner::new(&fleet, "ash");
    ash.join(&last_word(fleet.mcp(&["node", "invite", "ash"])), &format!("{}0", ip(&fleet, "hub"))).ok();
    let (certificate, token) = (ash.dir.join("state/tls.pem"), ash.dir.join("state/token"));
    let expiry = || mcp_chassis::validity::Validity::read(&certificate).unwrap().until;
    until(jiff::Timestamp::now, |now| now.as_second() > expiry().as_second());
    fs::write(&token, "long.since.expired").unwrap();

    let agent = ash.start("mcp-agent");
    until_eq(|| node(&fleet, "ash")["status"].clone(), "healthy");
    let first = expiry();
    until(expiry, |next| *next > first);

    // A master that has lost the node's key learns it again.
    fleet.kill("master");
    crate::crashes::lose_database(&fleet, "master/state/master.db");
    fleet.up();
    let before = expiry();
    until(expiry, |next| *next > before);
    until_eq(|| node(&fleet, "ash")["status"].clone(), "healthy");

    fleet.deploy("app", &format!("node = 'ash'\n{}", fleet.component("web", IDLE)));
    fleet.mcp(&["node", "remove", "ash"]).fails_with("add --yes");
    fleet.mcp(&["node", "remove", "ash", "--yes"]).fails_with("ash still has app");
    fleet.mcp(&["undeploy", "app"]).ok();
    fleet.mcp(&["node", "remove", "ash", "--yes"]).ok();
    until(
        || agent.stderr(),
        |log| {
            log.split_once("has been revoked").is_some_and(|(_, after)| after.contains("no key of this node"))
        },
    );
    assert_eq!(node(&fleet, "ash"), json!(null));
    assert!(fleet.mcp(&["events"]).ok().contains("ada removed the node ash"));
}

#[test]
fn revoking_a_user_ends_their_streams_on_the_master_and_on_agents() {
    let mut fleet = Fleet::of_processes();
    fleet.deploy("app", &fleet.component("web", IDLE));
    let config = fleet.home().join("bob/mcp.toml");
    let bob = |fleet: &Fleet, arguments: &[&str]| {
        fleet.mcp_in_background(&[&["-c", config.to_str().unwrap()], arguments].concat())
    };
    let log_in = |fleet: &Fleet, role| {
        bob(fleet, &["login", &last_word(fleet.mcp(&["user", "invite", "bob", "--role", role]))])
            .finish()
            .ok()
    };
    assert!(log_in(&fleet, "viewer").starts_with("Logged in as bob (viewer)"));
    bob(&fleet, &["stop", "app"]).finish().fails_with("bob has the role viewer");
    let followers = [bob(&fleet, &["logs", "-f", "app"]), bob(&fleet, &["logs", "-f", "app", "--direct"])];
    followers.iter().for_each(|follower| until_eq(|| follower.stdout(), "ready\n"));

    let unused = last_word(fleet.mcp(&["user", "invite", "bob"]));
    fleet.mcp(&["user", "revoke", "bbo", "--yes"]).fails_with("did you mean \"bob\"?");
    fleet.mcp(&["user", "revoke", "bob", "--yes"]).ok();
    followers.into_iter().for_each(|follower| drop(follower.finish().fails_with("has been revoked")));
    bob(&fleet, &["login", &unused]).finish().fails_with("has been revoked");
    assert!(fleet.mcp(&["user", "list", "--json"]).json()[0]["revoked_at"].is_string());

    ["master", "hub/agent"].iter().for_each(|daemon| fleet.kill(daemon));
    let agent = Background::start(
        fleet.command("mcp-agent").args(["server", "-c"]).arg(fleet.dir().join("hub/mcp-agent.toml")),
    );
    until(
        || bob(&fleet, &["ps", "--direct", "-n", "hub"]).finish().stderr,
        |refusal| refusal.contains("has been revoked"),
    );
    drop(agent);
    crate::crashes::lose_database(&fleet, "master/state/master.db");
    fleet.up();
    bob(&fleet, &["ps"]).finish().fails_with("has been revoked");

    log_in(&fleet, "admin");
    bob(&fleet, &["login", "not.a.token"]).finish().fails_with("the token was not saved");
    let spare = last_word(bob(&fleet, &["user", "invite", "spare", "--role", "admin"]).finish());
    assert_eq!(fleet.mcp(&["user", "list", "--json"]).json()[1]["name"], "spare");
    fleet.mcp(&["user", "revoke", "bob", "--yes"]).ok();
    bob(&fleet, &["login", &spare]).finish().fails_with("whoever made this invite has been revoked");
}

#[test]
#[ignore = "needs curl"]
fn one_machine_is_a_whole_fleet_and_its_master_renews_its_own_certificate() {
    let (fleet, ip) = (Fleet::prepare(), format!("127.{}.{}.1", fastrand::u8(1..255), fastrand::u8(..)));
    let solo = Joiner::new(&fleet, "solo");
    let invite = last_word(run(solo
        .command("mcp-master", "init")
        .args(["--address", &format!("{ip}:9555"), "--state-dir"])
        .arg(solo.dir.join("master"))));
    let config = solo.dir.join("mcp-master.toml");
    let edited = fs::read_to_string(&config).unwrap().replace("\":9555\"", &format!("'{ip}:9555'"));
    fs::write(&config, edited + "\n[certificates]\nlifetime = '1h'\n").unwrap();
    // As if it had been off for months: its certificate is made anew with the shortest life, and left to expire.
    let certificate = solo.dir.join("master/tls.pem");
    fs::remove_file(&certificate).unwrap();
    fs::write(solo.dir.join("brief.toml"), fs::read_to_string(&config).unwrap().replace("'1h'", "'5s'"))
        .unwrap();
    run(fleet.command("mcp-master").args(["init", "-c"]).arg(solo.dir.join("brief.toml"))).ok();
    let expiry = mcp_chassis::validity::Validity::read(&certificate).unwrap().until;
    until(jiff::Timestamp::now, |now| *now > expiry);

    let _master = solo.start("mcp-master");
    until(|| fleet.mcp(&["login", &invite]), |login| login.code == Some(0));
    solo.join(&last_word(fleet.mcp(&["node", "invite", "solo", "--role", "master"])), &ip).ok();
    solo.edit(|config| format!("{config}\n[dns]\nlisten = '{ip}:9053'\n[edge]\nlisten = '{ip}:4443'\nplain_listen = '{ip}:4080'\n"));
    let _daemons = ["mcp-proxy", "mcp-agent"].map(|name| solo.start(name));
    until(|| fleet.mcp(&["route", "list", "-n", "solo"]), |listed| listed.code == Some(0));

    fs::write(
        fleet.home().join("mcp/services/shop.toml"),
        format!("name = 'shop'\n{}{}", web("shop"), public("shop.example.test")),
    )
    .unwrap();
    let deploy = fleet.mcp(&["deploy", "shop"]);
    let page =
        curl_trusting(&fleet.home().join("mcp/mcp.ca.pem"), &format!("{ip}:4443"), "shop.example.test", &[]);
    fleet.mcp(&["undeploy", "shop"]).ok();
    assert!(deploy.code == Some(0) && page.ok().starts_with("shop\n"), "{deploy:?}");
}

#[tokio::test]
#[ignore = "needs jwt, the command of golang-jwt"]
async fn an_outside_issuer_and_a_node_made_by_hand_work_together() {
    let mut fleet = Fleet::of_processes();
    let (home, address) = (fleet.home().to_owned(), format!("{}0", ip(&fleet, "hub")));
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap();
    fs::write(home.join("issuer.key"), key.serialize_pem()).unwrap();
    fs::write(home.join("issuer.pem"), key.public_key_pem()).unwrap();
    let token = |name: &str, changes: Value| {
        let now = jiff::Timestamp::now().as_second();
        let mut claims = json!({ "iss": "mcias", "aud": "mcp", "user": name, "groups": ["staff", "sre"], "iat": now, "exp": now + 600 });
        claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        fs::write(home.join("claims.json"), claims.to_string()).unwrap();
        let signed = run(Command::new("jwt")
            .args(["-alg", "EdDSA", "-key", "issuer.key", "-sign", "claims.json"])
            .current_dir(&home));
        fs::write(home.join(name), signed.ok()).unwrap();
        home.join(name).to_str().unwrap().to_owned()
    };
    let mcias = format!(
        "\n[mcias]\nserver_url = 'https://unused.example'\npublic_key = {:?}\nissuer = 'mcias'\naudience = 'mcp'\nname_claim = 'user'\n\
         role_claim = 'groups'\nroles = {{ sre = 'operator' }}\n",
        home.join("issuer.pem")
    );
    let ([chain, tls_key], root) =
        (Authority::new(&home.join("own-ca.pem")).issue(&home, &address, 2999), home.join("own-ca.pem"));
    let by_hand = format!(
        "server = {{ grpc_addr = '{address}:9444', tls_cert = '{chain}', tls_key = '{tls_key}' }}\ndatabase.path = 'state/agent.db'\n\
         agent = {{ node_name = 'ash', data_root = 'srv', runtimes = ['process'] }}\n{mcias}"
    );
    fs::write(home.join("mcp-agent.toml"), by_hand).unwrap();
    let _agent =
        Background::start(fleet.command("mcp-agent").args(["server", "-c"]).arg(home.join("mcp-agent.toml")));
    let service_token = token("mcp-master", json!({ "groups": "master" }));
    let listed =
        format!("[[nodes]]\nname = 'ash'\naddress = '{address}:1'\naddresses = ['{address}:9444']\n");
    reconfigure(&mut fleet, "master", |config| {
        format!(
            "{config}{mcias}[master]\nca_cert = {root:?}\nservice_token_path = '{service_token}'\n[registration]\nmax_nodes = 5\n{listed}"
        )
    });
    let ash = until(|| node(&fleet, "ash"), |ash| ash["status"] == "healthy");
    assert_eq!((&ash["address"], &ash["last_heartbeat"]), (&json!(format!("{address}:9444")), &json!(null)));

    fleet.define("app", &format!("node = 'ash'\n{}", fleet.component("job", "true") + "restart = 'no'"));
    fs::copy(token("eve", json!({})), fleet.dir().join("token")).unwrap();
    fleet.mcp(&["deploy", "app"]).ok();
    assert!(fleet.mcp(&["events", "app"]).ok().contains("deployed app on ash by eve"));
    fleet.mcp(&["user", "list"]).fails_with("eve has the role operator");
    for (changes, cause) in [
        (json!({ "exp": 1 }), "expired"),
        (json!({ "aud": "other" }), "meant for another"),
        (json!({ "iss": "other" }), "not one of this fleet's"),
        (json!({ "groups": ["staff", "node-key"] }), "no role"),
    ] {
        let mut master = McpMasterServiceClient::new(fleet.dial("master", &token("bad", changes)).await);
        let refusal = master.list_nodes(v1::ListNodesRequest {}).await.unwrap_err();
        assert!(refusal.code() == Code::Unauthenticated && refusal.message().contains(cause), "{refusal}");
    }

    // Agents of an outside issuer's, which can't be watched: they are healthy for as long as they beat.
    let agent = async |name: &str| {
        McpMasterServiceClient::new(fleet.dial("master", &token(name, json!({ "groups": "agent" }))).await)
    };
    let register = |name: &str| v1::RegisterRequest {
        name: name.into(),
        address: "0.0.0.0:1".into(),
        heartbeat_seconds: 1,
        ..Default::default()
    };
    let mut yew = agent("agent-yew").await;
    assert_eq!(yew.heartbeat(v1::HeartbeatRequest::default()).await.unwrap_err().code(), Code::NotFound);
    assert_eq!(
        agent("yew").await.register(register("yew")).await.unwrap_err().code(),
        Code::PermissionDenied
    );
    for _twice in 0..2 {
        yew.register(register("yew")).await.unwrap();
    }
    assert_eq!(
        agent("agent-fir").await.register(register("fir")).await.unwrap_err().code(),
        Code::ResourceExhausted
    );
    assert_eq!(node(&fleet, "yew")["address"], "127.0.0.1:1");
    for _twice in 0..2 {
        until_eq(|| node(&fleet, "yew")["status"].clone(), "unhealthy");
        yew.heartbeat(v1::HeartbeatRequest { name: "hub".into(), ..Default::default() }).await.unwrap();
        assert_eq!(node(&fleet, "yew")["status"], "healthy");
    }
}
