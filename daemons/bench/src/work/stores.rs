//! The master on SQLite, against three on etcd.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use mcp_testkit::{Engine, Fleet, Signal, signal};

use crate::{
    engine,
    process::{costs, output},
    report::{Report, Target},
    sampling::{Samples, Size, retry},
};

const QUIET: Duration = Duration::from_millis(500);

/// Of the leader and its member of etcd.
fn leaders_pids(fleet: &Fleet) -> Result<[u32; 2]> {
    let listed = fleet.mcp(&["master", "list", "--json"]).json();
    let leader =
        listed.as_array().into_iter().flatten().find(|it| it["is_leader"] == true).context("none leads")?;
    let entry =
        fleet.summary["masters"].as_array().into_iter().flatten().find(|it| it["name"] == leader["name"]);
    let pid = |key| entry?[key].as_u64()?.try_into().ok();
    pid("pid").zip(pid("etcd_pid")).map(Into::into).context("the leader is not running")
}

pub fn run(size: &Size, report: &mut Report) -> Result<()> {
    let podman = Engine::podman();
    let (alone, mut three) = (Fleet::on(&podman), Fleet::on_with(&podman, &["--masters", "3"]));
    let [leader, etcd] = leaders_pids(&three)?;
    let [single, leader, etcd] =
        costs([alone.pid("master"), leader, etcd], size.seconds(30))?.map(|it| it.resident_mib);
    report.note(format!("`stores`: idle, the single master has {single:.1} MiB resident, the leader {leader:.1} MiB and its etcd {etcd:.1} MiB."));

    let mut times = <[Samples; 2]>::default();
    for round in 0..=size.of(9) {
        for (fleet, samples) in [&alone, &three].into_iter().zip(&mut times) {
            let name = format!("idle-{round}");
            engine::define(fleet, &name, &["sh", "-c", "trap exit TERM; sleep 86400 & wait"], "");
            sleep(QUIET);
            let began = Instant::now();
            output(fleet.command("mcp").args(["deploy", &name]))?;
            samples.time(began, Instant::now());
            fleet.mcp(&["undeploy", &name]).ok();
        }
        // The first round only warms the caches.
        if round == 0 {
            times = Default::default();
        }
    }
    let work = "`mcp deploy` to its end, with three masters on etcd";
    report.against(
        work,
        "ms",
        times[1].median(),
        ("one on SQLite", times[0].median()),
        Target::AtMostTimes(1.25),
    );

    let mut slowest = Duration::ZERO;
    for round in 0..size.of(9) {
        sleep(size.seconds(2));
        let (pids, began) = (leaders_pids(&three)?, Instant::now());
        pids.into_iter().for_each(|pid| signal(pid, Signal::KILL));
        let label = format!("round={round}");
        retry("a change", QUIET / 10, || {
            output(three.command("mcp").args(["node", "label", "hub", &label]))
        })?;
        slowest = slowest.max(began.elapsed());
        three.up();
    }
    let work = "The leader and its etcd killed, to the next change: the slowest";
    report.alone(work, "ms", slowest.as_secs_f64() * 1000.0, Target::Under(5000.0));
    Ok(())
}
