//! Containers that no service accounts for: listing them, and adopting them.

use std::fs;

use mcp_proto::{
    spec::ServiceSpec,
    v1::{self, mcp_container_service_client::McpContainerServiceClient},
};
use mcp_testkit::{Engine, Fleet, IMAGE, on_each_engine, until};
use serde_json::{Value, json};

use crate::IDLE;

fn ask<T>(
    fleet: &Fleet,
    call: impl AsyncFnOnce(McpContainerServiceClient<mcp_proto::dial::Connection>) -> T,
) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime
        .block_on(async { call(McpContainerServiceClient::new(fleet.dial("master", "token").await)).await })
}

fn orphans(fleet: &Fleet) -> v1::ListOrphansResponse {
    ask(fleet, async |mut master| master.list_orphans(v1::ListOrphansRequest {}).await.unwrap().into_inner())
}

/// `options` are words, and `image` is followed by a command that idles.
#[track_caller]
fn run_by_hand(engine: &Engine, options: &str) -> String {
    let options = Vec::from_iter(options.split_whitespace());
    engine.run(&[&["run", "--detach"], &options[..], &[IMAGE, "sh", "-c", IDLE]].concat()).ok().trim().into()
}

on_each_engine!(orphans_are_the_unmanaged_and_the_forgotten_and_a_lost_node_hides_no_other);
fn orphans_are_the_unmanaged_and_the_forgotten_and_a_lost_node_hides_no_other(engine: &mut Engine) {
    let fleet = Fleet::on(engine);
    fleet.deploy("wiki", &format!("node = 'hub'\n{}", fleet.component("web", IDLE)));
    let labels = engine.inspect("wiki", "web")["Config"]["Labels"].clone();
    let ours = labels["mcp.fleet"].as_str().unwrap();
    for (name, fleet) in [("forgotten", ours), ("theirs", "elsewhere")] {
        let labels = format!("-l=mcp.fleet={fleet} -l=mcp.node=hub -l=mcp.service=old -l=mcp.component=web");
        run_by_hand(engine, &format!("--name={name} --network=none {labels}"));
    }
    engine.run(&["create", "--name=stray", IMAGE, "true"]).ok();

    fleet.kill("worker/agent");
    let listed = until(|| orphans(&fleet), |listed| listed.problems.keys().eq(["worker"]));
    let on_hub = listed.orphans.iter().filter(|it| it.node == "hub");
    let mut rows = Vec::from_iter(on_hub.map(|it| [&*it.name, &*it.service, &*it.state, &*it.image]));
    rows.sort_unstable();
    assert_eq!(rows, [["forgotten", "old", "running", IMAGE], ["stray", "", "created", IMAGE]]);
}

on_each_engine!(a_description_has_every_setting_that_was_chosen_and_warns_of_the_rest);
fn a_description_has_every_setting_that_was_chosen_and_warns_of_the_rest(engine: &mut Engine) {
    let fleet = Fleet::on(engine);
    let data = fleet.dir().join("hub/data/shop");
    fs::create_dir_all(&data).unwrap();
    engine.run(&["network", "create", "back"]).ok();
    run_by_hand(engine, "--name=shop");
    run_by_hand(engine, "--name=shopping --network=none");
    engine.run(&["create", "--name=shop-old", IMAGE, "true"]).ok();
    let db = run_by_hand(
        engine,
        &format!(
            "--name=shop-db --network=back -e A=b=c -p 127.0.0.1:8080:80 -p 5353:53/udp -v {}:/data:ro -u 0:5 \
             --memory=64m --cpus=0.5 --cap-add=NET_ADMIN --sysctl net.core.somaxconn=99 --device=/dev/zero:/dev/z \
             --stop-signal=INT --stop-timeout=3 --restart=on-failure --health-cmd=true --health-interval=5s \
             --log-opt=max-size=5m --entrypoint=env --tmpfs=/scratch:noexec,size=1m --workdir=/bin --dns=192.0.2.53 \
             --hostname=pg --network-alias=store --add-host=nas:192.0.2.7 --shm-size=128m --ulimit=nofile=512:1024 \
             --ulimit=nproc=4096 --pids-limit=99 --cap-drop=CHOWN --group-add=7 --security-opt=no-new-privileges --init",
            data.display()
        ),
    );
    engine.run(&["exec", &db, "touch", "/www/upload", "/tmp/lock"]).ok();

    let request = v1::DescribeContainersRequest { node: "hub".into(), service: "shop".into() };
    let described =
        ask(&fleet, async |mut master| master.describe_containers(request).await.unwrap().into_inner());
    assert_eq!(described.containers["db"], db);
    let spec = json!(ServiceSpec::try_from(described.spec.unwrap()).unwrap());
    let chosen = |component: &Value| {
        let is_set = |value: &Value| ![json!(null), json!([]), json!({}), json!(false)].contains(value);
        Value::from_iter(
            component.as_object().unwrap().clone().into_iter().filter(|(_, value)| is_set(value)),
        )
    };
    let plain = json!({
        "name": "shop", "runtime": "container", "image": IMAGE, "cmd": ["sh", "-c", IDLE],
        "restart": "unless-stopped", "stop_timeout": "10s", "log_max_size": "50MiB",
    });
    let elaborate = json!({
        "name": "db", "runtime": "container", "image": IMAGE, "entrypoint": ["env"], "cmd": ["sh", "-c", IDLE],
        "env": { "A": "b=c" }, "network": "back", "ports": ["5353:53/udp", "127.0.0.1:8080:80"],
        "volumes": [format!("{}:/data:ro", data.display())], "user": "0:5", "memory": "64MiB", "cpus": 0.5,
        "cap_add": ["NET_ADMIN"], "sysctls": { "net.core.somaxconn": "99" }, "devices": ["/dev/zero:/dev/z:rwm"],
        "stop_signal": "SIGINT", "stop_timeout": "3s", "restart": "on-failure", "log_max_size": "5MiB",
        "tmpfs": ["/scratch:size=1m"], "working_dir": "/bin", "hostname": "pg", "aliases": ["store"],
        "extra_hosts": ["nas:192.0.2.7"], "shm_size": "128MiB", "ulimits": ["nofile=512:1024", "nproc=4096"], "pids_limit": 99,
        "cap_drop": ["CHOWN"], "group_add": ["7"], "security_opt": ["no-new-privileges"], "init": true,
        "health": {
            "exec": ["/bin/sh", "-c", "true"], "port": null, "interval": "5s", "timeout": "30s", "retries": 3,
            "start_within": "1m",
        },
    });
    assert_eq!(Vec::from_iter(spec["components"].as_array().unwrap().iter().map(chosen)), [plain, elaborate]);
    assert_eq!(
        described.warnings,
        [
            "shop-db: a definition cannot express --dns, so a new container will differ",
            "shop-db: it has changed /www/upload outside any volume, which a new container will not have",
            "shop-old is left out: it is not running",
        ]
    );

    run_by_hand(engine, "--name=mail --network=none -v letters:/mail");
    fleet.mcp(&["adopt", "mail", "-n", "hub"]).fails_with("recreating it would lose the data at /mail");
    fleet.mcp(&["adopt", "shoping", "-n", "hub"]).fails_with("did you mean \"shopping\"?");
    assert_eq!(fleet.mcp(&["ps", "--json"]).json(), json!([]));
}

on_each_engine!(adopted_containers_go_on_running_and_their_definition_recreates_them);
fn adopted_containers_go_on_running_and_their_definition_recreates_them(engine: &mut Engine) {
    let fleet = Fleet::on(engine);
    let data = fleet.dir().join("worker/data/wiki");
    fs::create_dir_all(&data).unwrap();
    fs::write(data.join("page"), "kept").unwrap();
    let web = run_by_hand(
        engine,
        &format!("--name=wiki-web -e WORD=hi -v {}:/data --dns=192.0.2.53", data.display()),
    );
    let solo = run_by_hand(engine, "--name=solo --network=none");
    let started =
        |id: &str| engine.run(&["inspect", "--format={{.State.Running}} {{.State.StartedAt}}", id]).ok();
    let before = [&web, &solo].map(|id| started(id));

    let adopted = fleet.mcp(&["adopt", "wiki", "-n", "worker"]);
    assert!(adopted.code == Some(0) && adopted.stderr.contains("cannot express --dns"), "{adopted:#?}");
    fleet.mcp(&["--direct", "adopt", "solo", "-n", "hub"]).ok();
    assert_eq!(fleet.until_state("wiki", "web", "running")["node"], "worker");
    assert_eq!(fleet.until_state("solo", "solo", "running")["node"], "hub");
    assert!(!orphans(&fleet).orphans.iter().any(|it| it.id == web && it.node == "worker"));
    fleet.mcp(&["adopt", "wiki", "-n", "worker"]).fails_with("already");

    let exported = fleet.mcp(&["service", "export", "wiki"]).ok();
    fs::write(fleet.dir().join("services/wiki.toml"), exported).unwrap();
    fleet.mcp(&["deploy", "wiki"]).ok();
    assert_eq!([&web, &solo].map(|id| started(id)), before);

    engine.remove(&web);
    until(
        || fleet.mcp(&["exec", "wiki", "--", "sh", "-c", "echo $WORD; cat /data/page"]),
        |ran| ran.stdout == "hi\nkept",
    );
}
