//! The default snapshot is the folder as of one instant.

use std::{fs, path::Path};

use mcp_testkit::{Engine, Fleet, IMAGE, Ran, on_each_engine, until, until_eq};

use super::{alerts, deploy_app, newest_archive, snapshots, text};
use crate::{
    load::{Load, serving, site},
    stacks::make_postgres_image,
    visitor::edge,
};

pub const DATABASE: &str = r#"
[[components]]
name = 'db'
image = 'localhost/postgres:v1'
user = '70:70'
volumes = ['rows:/rows']
env = ['PGDATA=/rows/cluster']
stop_signal = 'SIGINT'
health.exec = ['pg_isready', '-h', 'localhost']
cmd = ['sh', '-ec', """
  if [ ! -e $PGDATA/PG_VERSION ]; then
    initdb --no-sync --no-locale -A trust --wal-segsize 1; echo 'host all all all trust' >> $PGDATA/pg_hba.conf
  fi
  exec postgres -c listen_addresses='*' -c unix_socket_directories=/tmp -c jit=off -c min_wal_size=2MB"""]
"#;

const TELLERS: &str = r#"
[[components]]
name = 'load'
image = 'localhost/postgres:v1'
env = ['PGHOST=db']
depends_on = ['db']
stop_timeout = '1s'
cmd = ['sh', '-ec', 'pgbench -qi; (while psql -qc checkpoint; do sleep 1; done) & exec pgbench -c 2 -R 200 -T 9999']
"#;

/// Prints how many transactions there have been, if the books balance and every page and index is sound.
const AUDIT: &str = "export PGHOST=localhost; pg_amcheck --install-missing --heapallindexed --parent-check; \
    psql -Atc 'select count(*) from pgbench_history having sum(delta) = all (values \
    ((select sum(abalance) from pgbench_accounts)), ((select sum(tbalance) from pgbench_tellers)), \
    ((select sum(bbalance) from pgbench_branches)))'";

/// `deploy` takes a service's name and components. Each snapshot of "bank" is started as "copy", and audited.
pub fn audit_snapshots_of_postgres(
    rounds: usize,
    home: &Path,
    deploy: impl Fn(&str, &str),
    mcp: impl Fn(&[&str]) -> Ran,
) {
    deploy("bank", &[DATABASE, TELLERS].concat());
    deploy("copy", DATABASE);
    let count =
        ["exec", "bank/db", "--", "psql", "-Ath", "localhost", "-c", "select count(*) from pgbench_history"];
    let (archive, mut audited) = (home.join("bank.tar.zst").display().to_string(), 0);
    for round in 0..rounds {
        let before = until(|| mcp(&count).stdout.trim().parse().unwrap_or(0), |count: &u64| *count > audited);
        assert!(mcp(&["snapshot", "bank"]).ok().contains("freeze: ok"));
        mcp(&["snapshot", "export", "bank", "-f", &archive]).ok();
        mcp(&["snapshot", "import", "copy", "-f", &archive]).ok();
        assert!(mcp(&["snapshot", "restore", "copy", "-y"]).ok().contains("healthy"));
        audited = mcp(&["exec", "copy", "--", "sh", "-ec", AUDIT]).ok().trim().parse().unwrap_or(0);
        assert!(
            audited >= before,
            "round {round} lost transactions, or does not balance: {audited} of {before}"
        );
    }
    assert!(mcp(&["snapshot", "drill", "copy"]).ok().contains("health: ok: db"));
}

on_each_engine!(every_snapshot_of_a_busy_postgresql_is_sound_and_fails_no_request);
fn every_snapshot_of_a_busy_postgresql_is_sound_and_fails_no_request(engine: &mut Engine) {
    make_postgres_image(engine);
    let (fleet, load) = (Fleet::on(engine), std::cell::OnceCell::new());
    let deploy = |service: &str, components: &str| {
        let web = if service == "bank" { site(IMAGE, "v1", &serving()) } else { String::new() };
        fleet.deploy(service, &format!("{components}{web}"));
        load.get_or_init(|| Load::start(&fleet.dir().join("ca.pem"), edge(&fleet))).expect("v1");
    };
    let rounds = if engine.brand == mcp_testkit::Brand::Podman { 20 } else { 3 };
    audit_snapshots_of_postgres(rounds, fleet.home(), deploy, |it| fleet.mcp(it));
    let failures = load.into_inner().unwrap().failures();
    assert!(failures.is_empty(), "{failures:?}");
}

#[test]
fn files_that_change_in_step_are_in_step_in_every_snapshot() {
    let fleet = Fleet::of_processes();
    let folder = deploy_app(&fleet, "while :; do echo >> a; echo >> z; done", "");
    (0..200).for_each(|number| fs::write(folder.join(format!("between-{number}")), "x").unwrap());
    until(|| text(&folder, "z").len(), |length| *length > 0);
    for _ in 0..5 {
        fleet.mcp(&["snapshot", "app"]).ok();
        let mut tar =
            tar::Archive::new(zstd::Decoder::new(fs::File::open(newest_archive(&fleet)).unwrap()).unwrap());
        let counters = tar.entries().unwrap().flatten().filter(|it| matches!(&*it.path_bytes(), b"a" | b"z"));
        let sizes = Vec::from_iter(counters.map(|it| it.size()));
        assert!(matches!(sizes[..], [a, z] if a == z || a == z + 1), "{sizes:?}");
    }
}

#[test]
fn an_instant_that_takes_over_max_pause_fails_with_an_alert_and_the_service_runs_on() {
    let fleet = Fleet::of_processes();
    let script = "while :; do echo >> ticks; touch large; sleep 0.05; done";
    let folder = deploy_app(&fleet, script, "[snapshot]\nmax_pause = '1ms'");
    fs::write(folder.join("large"), vec![1; 64 << 20]).unwrap();
    fleet.mcp(&["snapshot", "app"]).fails_with("max_pause");
    let ticks = text(&folder, "ticks").len();
    until(|| text(&folder, "ticks").len(), |now| *now > ticks + 2);
    until(|| alerts(&fleet), |all| all.contains("snapshot-failed"));
    assert!(snapshots(&fleet).is_empty());

    deploy_app(&fleet, script, "");
    fleet.mcp(&["snapshot", "app"]).ok();
    until_eq(|| alerts(&fleet).contains("snapshot-failed"), false);
}
