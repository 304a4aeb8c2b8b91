//! The keys that set up a container, each as seen from inside one.

use mcp_testkit::{Brand, Engine, Fleet, IMAGE, Ran, on_each_engine, until, until_eq};

use crate::{IDLE, visitor::reconfigure};

type Mcp<'a> = &'a dyn Fn(&[&str]) -> Ran;

fn inside(fleet: &Fleet, target: &str, script: &str) -> String {
    seen_by(&|it| fleet.mcp(it), target, script)
}

#[track_caller]
fn seen_by(mcp: Mcp, target: &str, script: &str) -> String {
    let ran = mcp(&["exec", target, "--", "sh", "-c", script]);
    (ran.stdout + &ran.stderr).trim().into()
}

/// A field of the shell's /proc/self/status.
fn status(field: &str) -> String {
    format!("awk '/^{field}:/ {{ $1 = \"\"; print }}' /proc/self/status")
}

pub const PIDS_LIMIT: &str = "cat /sys/fs/cgroup/pids.max /sys/fs/cgroup/pids/pids.max 2>/dev/null";
const SHM_KIB: &str = "df -k /dev/shm | awk 'END { print $2 }'";

on_each_engine!(each_key_takes_effect_in_the_container);
fn each_key_takes_effect_in_the_container(engine: &mut Engine) {
    let fleet = Fleet::on(engine);
    assert_each_key_takes_effect(
        &|it| fleet.mcp(it),
        |name, rest| drop(fleet.deploy(name, rest)),
        |name, it| fleet.component(name, it),
    );
    fleet.deploy("few", &(fleet.component("web", IDLE) + "pids_limit = 40"));
    assert_eq!(inside(&fleet, "few", PIDS_LIMIT), "40");
    if engine.brand == Brand::Podman {
        fleet.define("other", &(fleet.component("web", IDLE) + "tmpfs = ['/a:uid=7']"));
        fleet.mcp(&["deploy", "other"]).fails_with("set `user` to its uid:gid");
    }
}

/// But `pids_limit`, for which the rig's machines may have no cgroup.
pub fn assert_each_key_takes_effect(
    mcp: Mcp,
    deploy: impl Fn(&str, &str),
    component: impl Fn(&str, &str) -> String,
) {
    let keys = r#"
hostname = "rabbit"
user = "7:8"
aliases = ["shop_db", "db.example.test"]
extra_hosts = ["nas:192.0.2.7", "node:host-gateway"]
working_dir = "/www"
init = true
shm_size = "256MiB"
tmpfs = ["/www", "/scratch", "/run/app:size=8m,mode=750,uid=7,gid=8,exec"]
ulimits = { nofile = "512:1024", core = 0, nproc = 4096 }
read_only = true
cap_drop = ["ALL"]
cap_add = ["CHOWN"]
group_add = ["77"]
security_opt = ["no-new-privileges"]
"#;
    let serving = format!("httpd -p 80 -h /bin; {IDLE}");
    let plain = component("plain", &serving) + "user = '1000'\n";
    deploy("app", &(component("set", &serving) + keys + &plain));
    for (script, wanted) in [
        ("hostname", "rabbit"),
        ("awk '$2 == \"nas\" { print $1 }' /etc/hosts", "192.0.2.7"),
        ("grep -cE '^[0-9.]+\\s+node$' /etc/hosts", "1"),
        ("pwd", "/www"),
        ("grep -c init /proc/1/comm", "1"),
        (SHM_KIB, "262144"),
        (
            "ls /www; cp /bin/busybox /scratch/true; /scratch/true; echo $?",
            "sh: /scratch/true: Permission denied\n126",
        ),
        ("stat -c '%a %u %g' /run/app; df -k /run/app | awk 'END { print $2 }'", "750 7 8\n8192"),
        ("grep ' /run/app ' /proc/mounts | grep -c noexec", "0"),
        ("awk '/core file|open files/ { print $(NF - 2), $(NF - 1) }' /proc/1/limits", "0 0\n512 1024"),
        ("awk '$2 == \"/\" { print substr($4, 1, 2) }' /proc/mounts", "ro"),
        (&status("CapBnd"), "0000000000000001"),
        ("id -G | grep -cw 77", "1"),
        (&status("NoNewPrivs"), "1"),
    ] {
        assert_eq!(seen_by(mcp, "app/set", &format!("exec 2>&1; {script}")), wanted, "{script}");
    }
    for name in ["set", "rabbit", "shop_db", "db.example.test", "plain"] {
        until_eq(
            || seen_by(mcp, "app/plain", &format!("nc {name} 80 </dev/null && echo reached")),
            "reached",
        );
    }

    assert_eq!(mcp(&["run", "app/set", "--", "sh", "-c", "id -u; ulimit -Sn; exit 4"]).stdout, "7\n512\n");

    mcp(&["restart", "app/set"]).ok();
    assert_eq!(seen_by(mcp, "app/set", "grep -c 'open files *512 ' /proc/1/limits"), "1");

    let defaults = format!("hostname; {SHM_KIB}; cat /proc/1/comm; {}", status("NoNewPrivs"));
    assert_eq!(seen_by(mcp, "app/plain", &defaults), "plain\n1048576\nsh\n 0");
    deploy("app", &(plain + "env = ['NEW=1']"));
    assert_eq!(seen_by(mcp, "app/plain", "echo $NEW; hostname"), "1\nplain");
}

// `privileged` itself needs capabilities that a test machine may lack, and is tried on the rig's machines.
on_each_engine!(what_loosens_a_container_needs_its_nodes_consent);
fn what_loosens_a_container_needs_its_nodes_consent(engine: &mut Engine) {
    let mut fleet = Fleet::on(engine);
    let keys = [
        "privileged = true",
        "security_opt = ['seccomp=unconfined']",
        "security_opt = ['apparmor=unconfined']",
        "security_opt = ['label=disable']",
    ];
    for key in keys {
        fleet.define("app", &format!("node = 'worker'\n{}{key}", fleet.component("web", IDLE)));
        fleet.mcp(&["deploy", "app"]).fails_with("allow_privileged");
        fleet.mcp(&["--direct", "deploy", "app"]).fails_with("allow_privileged");
    }
    assert_eq!(engine.containers("app"), [""; 0]);

    reconfigure(&mut fleet, "worker/agent", |config| {
        config.replace("[agent]\n", "[agent]\nallow_privileged = true\n")
    });
    let components = [("open", keys[1]), ("usual", "")];
    fleet.define("app", &components.map(|(name, key)| fleet.component(name, IDLE) + key).concat());
    until(|| fleet.mcp(&["deploy", "app"]), |ran| ran.code == Some(0));
    assert_eq!(fleet.row("app", "open")["node"], "worker");
    let seen = |name: &str| {
        inside(
            &fleet,
            &format!("app/{name}"),
            &format!("mount -t tmpfs none /www 2>/dev/null; echo $?; {}", status("Seccomp")),
        )
    };
    assert_eq!([seen("open"), seen("usual")], ["1\n 0", "1\n 2"]);
}

on_each_engine!(an_images_own_check_gates_a_deploy_and_leaves_no_zombies);
fn an_images_own_check_gates_a_deploy_and_leaves_no_zombies(engine: &mut Engine) {
    let check = "(true &); echo >> /tmp/checks; test -e /tmp/well";
    engine.derive("localhost/checked:v1", &format!("HEALTHCHECK --interval=1s --retries=2 CMD {check}"));
    let fleet = Fleet::on(engine);
    let web = |script: &str| fleet.component("web", script).replace(IMAGE, "localhost/checked:v1");
    fleet.define("app", &web("exec sleep 600"));
    let deploy = fleet.mcp_in_background(&["deploy", "app"]);
    let id = until(|| engine.containers("app"), |all| all.len() == 1).remove(0);
    until(
        || engine.run(&["exec", &id, "wc", "-l", "/tmp/checks"]).stdout,
        |count| count.split(' ').next().unwrap().parse().is_ok_and(|it: u32| it > 2),
    );
    assert!(mcp_testkit::is_alive(deploy.pid()), "{}", deploy.stderr());
    engine.run(&["exec", &id, "touch", "/tmp/well"]).ok();
    deploy.finish().ok();
    until_eq(|| inside(&fleet, "app", "ps -o stat | grep -c Z"), "0");
    inside(&fleet, "app", "rm /tmp/well");
    until(|| fleet.row("app", "web"), |row| row["restarts"] != 0 || row["state"] == "unhealthy");

    fleet.deploy("app", &(web("exec sleep 601") + "health = false"));
    assert_eq!(inside(&fleet, "app", "ls /tmp"), "");
    fleet.deploy(
        "app",
        &(web("exec sleep 602")
            + "health = { exec = ['sh', '-c', '(true &); echo >> /tmp/own'], interval = '1s' }"),
    );
    until(|| inside(&fleet, "app", "wc -l < /tmp/own"), |count| count.parse().is_ok_and(|it: u32| it > 2));
    until_eq(|| inside(&fleet, "app", "ls /tmp; ps -o stat | grep -c Z"), "own\n0");
}
