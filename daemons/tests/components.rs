//! What a stack of containers is given: a network, volumes, files, limits and the engine's own options.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
};

use mcp_testkit::{Brand, Engine, Fleet, Hosts, IMAGE, on_each_engine, until_eq};
use serde_json::json;

use crate::{IDLE, hosts::container, secrets, visitor::INTERNAL};

fn shell(fleet: &Fleet, target: &str, script: &str) -> String {
    fleet.mcp(&["exec", target, "--", "sh", "-c", script]).ok()
}

on_each_engine!(a_named_volume_starts_with_the_images_contents_and_owner_and_only_once);
fn a_named_volume_starts_with_the_images_contents_and_owner_and_only_once(engine: &mut Engine) {
    let fleet = Fleet::on(engine);
    let prepare = "mkdir -p /data/sub /cache; echo seed >/data/sub/file; chown -R 70:71 /data; chmod 750 /data; \
        mkdir /var; ln -s ../far /var/link; mkdir /far; chown 8 /far; echo shared >/shared; ln /shared /data/sub/hard; chown 5:6 /shared";
    engine.run(&["run", "--name=base", "--network=none", IMAGE, "sh", "-c", prepare]).ok();
    engine
        .run(&[
            "commit",
            "--change=USER 70",
            "--change=VOLUME /data",
            "--change=VOLUME /cache",
            "base",
            "localhost/db:v1",
        ])
        .ok();
    let db = |mark: &str| {
        let keys = format!(
            "env = ['MARK={mark}']\nvolumes = ['db:/data', 'spool:/not/there', 'far:/var/link', './plain:/www:ro']\nports = ['0.0.0.0:5353:53/udp']"
        );
        format!("node = 'worker'{}{keys}", fleet.component("db", IDLE).replace(IMAGE, "localhost/db:v1"))
    };
    fleet.define("db", &db("a"));
    let warnings = fleet.mcp(&["plan", "db"]).stderr;
    assert!(
        warnings.contains("VOLUME at /cache")
            && !warnings.contains("at /data")
            && warnings.contains("port 5353 on every interface"),
        "{warnings}"
    );
    fleet.mcp(&["deploy", "db"]).ok();

    assert_eq!(
        shell(
            &fleet,
            "db",
            "cat /data/sub/file; ls /www; echo changed >/data/sub/file; touch /data/new /not/there/new"
        ),
        "seed\n"
    );
    let folder =
        fs::metadata(format!("{}/db/db", fleet.node("worker")["data_root"].as_str().unwrap())).unwrap();
    assert_eq!((folder.uid(), folder.gid(), folder.mode() & 0o777), (70, 71, 0o750));
    assert_eq!(
        shell(&fleet, "db", "cat /data/sub/hard; stat -c %u:%g /data/sub/hard /data/sub /far"),
        "shared\n5:6\n70:71\n8:0\n"
    );
    assert!(fleet.mcp(&["exec", "db", "--", "touch", "/www/x"]).stderr.contains("Read-only"));
    assert_eq!(engine.inspect("db", "db")["NetworkSettings"]["Ports"]["53/udp"][0]["HostPort"], "5353");
    fleet.deploy("db", &db("b"));
    assert_eq!(shell(&fleet, "db", "cat /data/sub/file"), "changed\n");
    assert_eq!(engine.containers("db").len(), 1);
}

on_each_engine!(files_secrets_limits_and_options_reach_the_container);
fn files_secrets_limits_and_options_reach_the_container(engine: &mut Engine) {
    let fleet = Fleet::on(engine);
    let conf = fleet.dir().join("services/conf.d");
    fs::create_dir_all(conf.join("deep")).unwrap();
    fs::write(conf.join("deep/é.conf"), "setting\n").unwrap();
    fs::write(
        conf.join("run"),
        "#!/bin/sh\ntrap 'echo quit; exit' QUIT; echo \"$@\"; while :; do sleep 600 & wait; done",
    )
    .unwrap();
    fs::set_permissions(conf.join("run"), fs::Permissions::from_mode(0o700)).unwrap();
    secrets::set(&fleet, "key", "line\n");
    let keys = "user = '70'\nentrypoint = ['/etc/app/run', 'first']\ncmd = ['second']\nfiles = { '/etc/app' = 'conf.d' }\n\
        secret_files = { '/run/secrets/key' = 'key' }\nmemory = '32MiB'\ncpus = 0.25\ncap_add = ['net_admin']\n\
        sysctls = { net.core.somaxconn = 321 }\ndevices = ['/dev/zero:/dev/nothing:r']\nstop_signal = 'SIGQUIT'\nlog_max_size = '32MiB'";
    let app = format!("node = 'worker'\n[[components]]\nname = 'app'\nimage = '{IMAGE}'\n{keys}");
    fleet.deploy("app", &app);

    let look = "cat /etc/app/deep/é.conf /run/secrets/key /proc/sys/net/core/somaxconn; head -c 3 /dev/nothing | wc -c";
    assert_eq!(shell(&fleet, "app", look), "setting\nline\n321\n3\n");
    let limits = "cd /sys/fs/cgroup; cat memory.max memory/memory.limit_in_bytes cpu.max cpu/cpu.cfs_quota_us 2>/dev/null | cut -d' ' -f1";
    assert_eq!(shell(&fleet, "app", limits), "33554432\n25000\n");
    assert!(fleet.mcp(&["exec", "app", "--", "touch", "/etc/app/run"]).stderr.contains("Read-only"));
    let host = engine.inspect("app", "app")["HostConfig"].clone();
    let (capability, log_size, wanted) = match engine.brand {
        Brand::Podman => ("CAP_NET_ADMIN", &host["LogConfig"]["Size"], "33.55MB"),
        Brand::Docker => ("NET_ADMIN", &host["LogConfig"]["Config"]["max-size"], "16777216"),
    };
    assert_eq!((&host["CapAdd"], log_size), (&json!([capability]), &json!(wanted)));
    fleet.mcp(&["stop", "app"]).ok();
    assert_eq!(fleet.mcp(&["logs", "app"]).ok(), "first second\nquit\n");

    fleet.define("big", &app.replace("32MiB", "1PiB"));
    fleet.mcp(&["deploy", "big"]).fails_with("of memory unreserved");
    fleet.mcp(&["undeploy", "app"]).ok();
    assert_eq!(
        fs::read_dir(fleet.dir().join("worker/state/files")).unwrap().count(),
        0,
        "its secret is gone from the node"
    );
    assert_eq!(engine.run(&["network", "ls", "--quiet", "--filter=name=mcp"]).ok(), "");
}

#[test]
#[ignore = "needs root, podman, nftables and curl"]
fn components_find_each_other_by_name_and_other_services_by_the_zone() {
    let hosts = Hosts::start();
    hosts.all["elm"].podman.import_with("localhost/curl:v1", "", &["/usr/bin/curl"]);
    let db = |page: &str| {
        container(IMAGE, &format!("echo {page} >/www/index.html; httpd -p 80 -h /www; {IDLE}"))
            .replace("'web'", "'db'")
    };
    let shop = |page: &str| format!("node = 'elm'\n{}{}", db(page), container("localhost/curl:v1", IDLE));
    hosts.define("shop", &shop("ours"));
    hosts.define("stock", &format!("node = 'elm'\n{}{INTERNAL}container_port = 80", db("theirs")));
    for service in ["shop", "stock"] {
        hosts.mcp(&["deploy", service]).ok();
    }
    let fetch = |url: &str| {
        hosts.mcp(&["exec", "shop/web", "--", "/usr/bin/curl", "-sSm9", "--cacert", "/run/mcp/ca.pem", url])
    };
    assert_eq!(fetch("http://db/").ok(), "ours\n");
    assert_eq!(fetch("https://stock.svc.mcp.internal:8443/").ok(), "theirs\n");
    hosts.define("shop", &shop("newer"));
    hosts.mcp(&["deploy", "shop"]).ok();
    until_eq(|| fetch("http://db/").stdout, "newer\n");
}
