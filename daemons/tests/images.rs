//! Building images, private registries, and sending images that are in none. The operator's podman is not
//! the nodes'.

use std::{fs, net::TcpStream, path::PathBuf, process::Command};

use mcp_proto::v1::{
    self, load_image_request::Part as Loaded, mcp_image_service_client::McpImageServiceClient,
    save_image_response::Part as Saved,
};
use mcp_testkit::{Background, Engine, Fleet, IMAGE, Ran, run, until, until_eq};

use crate::IDLE;

const REGISTRY: &str = Engine::REGISTRY;
const OTHER_ARCHITECTURE: &str = "s390x";

/// In the order in which they are dropped.
struct Workshop {
    fleet: Fleet,
    operator: Engine,
    node: Engine,
}

impl Workshop {
    fn open() -> Self {
        let node = Engine::podman();
        Self { operator: node.beside(), fleet: Fleet::on(&node), node }
    }

    fn operators_logins(&self) -> PathBuf {
        self.fleet.home().join("operator-auth.json")
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.fleet.command("mcp");
        command.args(arguments).env_remove("CONTAINER_HOST").envs(self.operator.environment());
        command.env("REGISTRY_AUTH_FILE", self.operators_logins());
        command
    }

    #[track_caller]
    fn mcp(&self, arguments: &[&str]) -> Ran {
        run(&mut self.command(arguments))
    }

    fn define(&self, service: &str, image: &str, rest: &str) {
        self.fleet.define(service, &(self.fleet.component("web", IDLE).replace(IMAGE, image) + rest));
    }

    fn write_source(&self, path: &str, text: &str) {
        let file = self.fleet.dir().join("services").join(path);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, text).unwrap();
    }

    /// What the service's container has, as its own engine sees it.
    #[track_caller]
    fn page(&self, service: &str) -> String {
        let container = self.node.inspect(service, "web");
        self.node.run(&["exec", container["Id"].as_str().unwrap(), "cat", "/www/index.html"]).ok()
    }

    fn node_has(&self, image: &str) -> bool {
        self.node.run(&["image", "exists", image]).code == Some(0)
    }

    fn make_foreign(&self, image: &str) {
        self.write_source("foreign/Dockerfile", "FROM scratch\nCOPY Dockerfile /\n");
        let (source, platform) =
            (self.fleet.dir().join("services/foreign"), format!("linux/{OTHER_ARCHITECTURE}"));
        self.operator.run(&["build", "--platform", &platform, "--tag", image, source.to_str().unwrap()]).ok();
    }

    /// Its one account is ada's, with the password "se:same".
    fn start_registry(&self) -> Background {
        let home = self.fleet.home();
        fs::write(home.join("htpasswd"), run(Command::new("htpasswd").args(["-Bbn", "ada", "se:same"])).ok())
            .unwrap();
        let settings = serde_json::json!({
            "version": "0.1",
            "http": { "addr": REGISTRY },
            "storage": { "filesystem": { "rootdirectory": home.join("registry") } },
            "auth": { "htpasswd": { "realm": "test", "path": home.join("htpasswd") } },
        });
        fs::write(home.join("registry.yml"), settings.to_string()).unwrap();
        let registry =
            Background::start(Command::new("docker-registry").arg("serve").arg(home.join("registry.yml")));
        until(|| (TcpStream::connect(REGISTRY).is_ok(), registry.stderr()), |(is_up, _)| *is_up);
        registry
    }
}

#[test]
#[ignore = "needs root and podman"]
fn an_image_that_is_in_no_registry_is_sent_and_sent_again_only_when_it_has_changed() {
    let shop = Workshop::open();
    shop.operator.import("localhost/wiki:v1", "first");
    shop.define("wiki", "wiki:v1", "");
    let deployed = shop.mcp(&["deploy", "wiki"]);
    assert!(deployed.stderr.contains("send web on hub: ok: wiki:v1"), "{deployed:#?}");
    assert_eq!(shop.page("wiki"), "first");
    until(|| shop.mcp(&["events"]).ok(), |events| events.contains("ada sent the image wiki:v1 to hub"));

    let container = shop.node.containers("wiki");
    for arguments in [&["deploy", "wiki"][..], &["deploy", "wiki", "--pull"]] {
        let again = shop.mcp(arguments);
        assert!(again.code == Some(0) && !again.stderr.contains("send"), "{again:#?}");
    }
    // Nor does a machine with no engine need one.
    run(shop.command(&["deploy", "wiki"]).env("PATH", "")).ok();
    assert_eq!(shop.node.containers("wiki"), container);

    shop.operator.import("localhost/wiki:v1", "second");
    shop.mcp(&["deploy", "wiki"]).ok();
    assert_eq!(shop.page("wiki"), "second");

    shop.make_foreign("localhost/wiki:v1");
    shop.mcp(&["deploy", "wiki"]).fails_with(&format!("built for the architecture {OTHER_ARCHITECTURE}"));
    assert_eq!(
        shop.node.run(&["run", "--rm", "--network=none", "wiki:v1", "cat", "/www/index.html"]).ok(),
        "second"
    );

    shop.operator.import("localhost/twin:v1", "twin");
    for twin in ["castor", "pollux"] {
        shop.define(twin, "localhost/twin:v1", "");
    }
    shop.mcp(&["sync"]).ok();
    assert_eq!(["castor", "pollux"].map(|twin| shop.page(twin)), ["twin", "twin"]);
    until_eq(|| shop.mcp(&["events"]).ok().matches("sent the image localhost/twin:v1").count(), 1);

    shop.fleet.kill("master");
    shop.operator.import("localhost/wiki:v1", "third");
    shop.mcp(&["--direct", "deploy", "wiki"]).ok();
    assert_eq!(shop.page("wiki"), "third");
}

#[test]
#[ignore = "needs root and podman"]
fn a_deploy_builds_what_is_missing_and_a_failed_build_changes_nothing() {
    let shop = Workshop::open();
    let build = "[build.images]\n\
                 blog = { dockerfile = 'Containerfile', context = 'site', target = 'live', args = { PAGE = 'a b' } }";
    shop.define("blog", "localhost/blog:v1", build);
    shop.mcp(&["build", "blog"]).fails_with("blog/Containerfile, which is not there");
    let stages = "ARG PAGE\nCOPY [\"$PAGE\", \"/www/index.html\"]\nFROM scratch\nCOPY wrong-stage /\n";
    shop.write_source("blog/Containerfile", &format!("FROM {IMAGE} AS live\n{stages}"));
    shop.write_source("blog/site/other", "");
    shop.mcp(&["deploy", "blog"]).fails_with("podman build failed").fails_with("| ");
    assert_eq!(shop.mcp(&["ps", "--json"]).json(), serde_json::json!([]));

    shop.write_source("blog/site/a b", "built");
    shop.mcp(&["deploy", "blog"]).ok();
    assert_eq!(shop.page("blog"), "built");

    shop.write_source("blog/site/a b", "rebuilt");
    let built = shop.mcp(&["build", "blog", "--json"]).json();
    assert_eq!(built[0]["pushed"], false);
    shop.mcp(&["deploy", "blog"]).ok();
    assert_eq!(shop.page("blog"), "rebuilt");
    assert_eq!(
        built[0]["id"],
        format!("sha256:{}", shop.node.inspect("blog", "web")["Image"].as_str().unwrap())
    );

    shop.define("blog", "localhost/other:v1", build);
    shop.mcp(&["build", "blog"]).fails_with("no component's image has that name");
}

#[test]
#[ignore = "needs root, podman, docker-registry and htpasswd"]
fn a_private_registry_serves_a_node_that_has_logged_in_and_each_failure_names_its_cause() {
    let shop = Workshop::open();
    let _registry = shop.start_registry();
    let image = |tag: &str| format!("{REGISTRY}/team/shop:{tag}");
    let log_in = |file: &std::path::Path| {
        let file = file.to_str().unwrap();
        shop.operator.run(&["login", "--authfile", file, "-u", "ada", "-p", "se:same", REGISTRY]).ok()
    };
    let build = "[build.images]\nshop = 'Dockerfile'";
    shop.define("shop", &image("v1"), build);
    shop.write_source("shop/Dockerfile", &format!("FROM {IMAGE}\nCOPY page /www/index.html\n"));
    shop.write_source("shop/page", "one");
    fs::write(shop.operators_logins(), "{}").unwrap();
    shop.mcp(&["build", "shop"]).fails_with(&format!("run `podman login {REGISTRY}`"));
    log_in(&shop.operators_logins());
    assert!(shop.mcp(&["build", "shop"]).ok().contains("pushed"));

    shop.mcp(&["deploy", "shop"]).fails_with("the node has no credentials for it");
    let nodes_logins = shop.fleet.home().join(".docker/config.json");
    fs::create_dir(nodes_logins.parent().unwrap()).unwrap();
    let wrong = serde_json::json!({ "auths": { REGISTRY: { "username": "ada", "password": "barley" } } });
    fs::write(&nodes_logins, wrong.to_string()).unwrap();
    let refused = shop.mcp(&["deploy", "shop"]).fails_with("refused the user name or password in");
    assert!(!refused.stderr.contains("barley") && !shop.node_has(&image("v1")), "{refused:#?}");

    log_in(&nodes_logins);
    let pulled = shop.mcp(&["deploy", "shop"]);
    assert!(pulled.stderr.contains("pull web") && !pulled.stderr.contains("send"), "{pulled:#?}");
    assert_eq!(shop.page("shop"), "one");

    shop.write_source("shop/page", "one, mended");
    shop.mcp(&["build", "shop"]).ok();
    assert!(!shop.mcp(&["deploy", "shop"]).stderr.contains("send"));
    assert_eq!(shop.page("shop"), "one, mended");

    shop.define("shop", &image("v2"), "");
    shop.mcp(&["deploy", "shop"]).fails_with("v2 was not found in the registry");
    shop.define("shop", &image("v2"), build);
    shop.write_source("shop/page", "two");
    let built = shop.mcp(&["deploy", "shop"]);
    assert!(built.stderr.contains("push web: ok") && !built.stderr.contains("send"), "{built:#?}");
    assert_eq!(shop.page("shop"), "two");

    let logins = shop.operators_logins();
    for tag in ["v2", "v3"] {
        shop.make_foreign(&image(tag));
        shop.operator.run(&["push", "--authfile", logins.to_str().unwrap(), &image(tag)]).ok();
        shop.define("shop", &image(tag), "");
        let refused = shop.mcp(&["deploy", "shop", "--pull"]);
        assert!(refused.stderr.contains(&format!("architecture {OTHER_ARCHITECTURE}")), "{refused:#?}");
        assert_eq!(refused.code, Some(1), "{refused:#?}");
    }
    let kept = shop.node.run(&["run", "--rm", "--network=none", &image("v2"), "cat", "/www/index.html"]);
    assert_eq!(
        (kept.ok(), shop.page("shop"), shop.node_has(&image("v3"))),
        ("two".into(), "two".into(), false)
    );
}

#[test]
#[ignore = "needs root and podman"]
fn what_a_node_saves_can_be_loaded_but_only_whole() {
    let podman = Engine::podman();
    let fleet = Fleet::on(&podman);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut master = McpImageServiceClient::new(runtime.block_on(fleet.dial("master", "token")));
    let mut parts = Vec::new();
    runtime.block_on(async {
        let request = v1::SaveImageRequest { node: "hub".into(), image: IMAGE.into() };
        let mut saved = master.save_image(request).await.unwrap().into_inner();
        while let Some(message) = saved.message().await.unwrap() {
            let (node, name) = ("worker".into(), "localhost/copy:v1".into());
            parts.push(match message.part.unwrap() {
                Saved::Start(image) => Loaded::Start(v1::LoadImageStart { node, name, image: Some(image) }),
                Saved::Data(data) => Loaded::Data(data),
                Saved::End(count) => Loaded::End(count),
            });
        }
    });
    let ids = || podman.run(&["images", "--quiet", "--no-trunc"]).ok();
    let original = ids();
    podman.run(&["rmi", IMAGE]).ok();
    let mut load = |parts: &[Loaded]| {
        let requests =
            Vec::from_iter(parts.iter().map(|part| v1::LoadImageRequest { part: Some(part.clone()) }));
        runtime.block_on(master.load_image(futures_util::stream::iter(requests))).map(drop)
    };

    let before = ids();
    load(&parts[..parts.len() - 1]).unwrap_err();
    assert_eq!(ids(), before);
    load(&parts).unwrap();
    let copy = podman.run(&["images", "--quiet", "--no-trunc", "localhost/copy:v1"]).ok();
    assert!(!copy.is_empty() && original.contains(&copy) && !before.contains(&copy), "{copy} {original}");
}

/// The master's record of a node that is down stands in for a machine of another architecture.
#[test]
#[ignore = "needs root and podman"]
fn in_a_mixed_fleet_no_node_is_chosen_that_cannot_run_the_image() {
    let shop = Workshop::open();
    ["edge/agent", "master"].into_iter().for_each(|daemon| shop.fleet.kill(daemon));
    let database = shop.fleet.dir().join("master/state/master.db");
    run(Command::new("sqlite3")
        .arg(database)
        .arg(format!("UPDATE nodes SET arch = '{OTHER_ARCHITECTURE}' WHERE name = 'edge'")))
    .ok();
    let _master = Background::start(
        shop.fleet
            .command("mcp-master")
            .arg("-c")
            .arg(shop.fleet.dir().join("master/mcp-master.toml"))
            .arg("server"),
    );
    shop.make_foreign("localhost/wiki:v1");
    shop.define("wiki", "wiki:v1", "");
    let refused = until(|| shop.mcp(&["deploy", "wiki"]), |ran| ran.stderr.contains("has no build for that"));
    assert!(refused.stderr.contains("no node can take wiki") && !shop.node_has("wiki:v1"), "{refused:#?}");

    shop.operator.import("localhost/wiki:v1", "native");
    shop.mcp(&["deploy", "wiki"]).ok();
    assert_eq!(shop.page("wiki"), "native");
}
