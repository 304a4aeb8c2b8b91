//! What an imported stack's containers see, beside what they see under `docker compose up` on the same dockerd.

use std::fs;

use mcp_testkit::{Engine, Fleet, run, until, until_eq};

use crate::{compose::fixture, visitor::reconfigure};

/// MCP's own mounts, under /run/mcp, are left out. So is a hostname that compose makes up.
/// The limits are the first process's, since runc 1.1.5 races with Go's runtime when it sets those of an `exec`.
const LOOK: &str = r#"exec 2>&1
id; pwd; echo "$WORD"; test "$NAMED" && hostname
grep -E '^(Cap|NoNewPrivs|Seccomp:)' /proc/self/status
cat /proc/1/limits /proc/1/comm /proc/sys/net/ipv4/ip_unprivileged_port_start /proc/sys/net/core/somaxconn
for it in pids.max memory.max cpu.max pids/pids.max memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us; do
  cat /sys/fs/cgroup/$it 2>/dev/null
done
grep -E 'nas|gateway' /etc/hosts | sed 's/^172\.[0-9.]*/node/' | sort
awk '$2 !~ "^/run/mcp" { print $2, ($3 == "tmpfs" ? $4 : substr($4, 1, 2)) }' /proc/mounts | sort
stat -c '%n %a %u %g' /scratch /cache 2>/dev/null
ls /dev /sys/class/net; ls /media /media/* /downloads /shared 2>/dev/null; cat /etc/app.conf 2>/dev/null
for name in $NAMES; do echo $name $(wget -qO- http://$name/ 2>/dev/null || echo unknown); done"#;

#[test]
#[ignore = "needs root and Docker"]
fn imported_containers_see_what_they_see_under_compose() {
    let engine = Engine::docker();
    let mut fleet = Fleet::on(&engine);
    reconfigure(&mut fleet, "hub/agent", |config| {
        config.replace("[agent]\n", "[agent]\nallow_privileged = true\n")
    });
    run(std::process::Command::new("cp")
        .arg("-r")
        .arg(fixture("surroundings"))
        .arg(fleet.home().join("site")))
    .ok();
    let project = fleet.home().join("site");
    let services =
        [("web", "web"), ("app_db", "app-db"), ("fetcher", "fetcher"), ("vpn", "vpn"), ("sealed", "sealed")];

    engine.compose(&project, &["up", "--detach"]).ok();
    let under_compose =
        |service: &str| engine.compose(&project, &["exec", "-T", service, "sh", "-c", LOOK]).stdout;
    until(|| under_compose("web"), |seen| seen.contains("film") && seen.matches("unknown").count() == 1);
    let theirs = services.map(|(service, _)| under_compose(service));
    engine.compose(&project, &["down", "--timeout=0", "--volumes"]).ok();
    assert!(theirs[0].contains("store postgres") && theirs[1].contains("size=131072k"), "{theirs:#?}");

    fs::write(fleet.dir().join("services/site.toml"), fleet.mcp(&["import", project.to_str().unwrap()]).ok())
        .unwrap();
    until(|| fleet.mcp(&["plan", "site"]), |ran| ran.code != Some(1));
    fleet.mcp(&["deploy", "site"]).ok();
    let imported =
        |component: &str| fleet.mcp(&["exec", &format!("site/{component}"), "--", "sh", "-c", LOOK]).stdout;
    until(|| imported("web"), |seen| seen.contains("film") && seen.matches("unknown").count() == 1);
    for ((_, component), theirs) in services.into_iter().zip(theirs) {
        let only = |a: &str, b: &str| {
            Vec::from_iter(a.lines().filter(|it| !b.lines().any(|other| other == *it)).map(String::from))
        };
        let ours = imported(component);
        assert!(
            ours == theirs,
            "{component}: only here {:#?}, only there {:#?}",
            only(&ours, &theirs),
            only(&theirs, &ours)
        );
    }
    until_eq(|| fleet.row("site", "once")["state"].clone(), "exited");
    assert_eq!(fleet.row("site", "once")["restarts"], 0);
}
