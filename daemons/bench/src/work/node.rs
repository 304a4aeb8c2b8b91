//! What a full node costs while nothing happens on it.

use std::{thread::sleep, time::Instant};

use anyhow::{Result, ensure};
use mcp_testkit::{Engine, Fleet};

use crate::{
    process::{cpu_time, cpu_time_of_all_but},
    report::{Report, Target},
    sampling::Size,
};

/// Two of the agent's longest periods.
const STRETCH_SECONDS: u64 = 240;

pub fn run(size: &Size, report: &mut Report) -> Result<()> {
    for (start, what) in
        [(Engine::podman as fn() -> Engine, "containers on podman"), (Engine::docker, "containers on Docker")]
    {
        let engine = start();
        measure(&Fleet::on(&engine), size.of(100), what, size, report)?;
    }
    measure(&Fleet::of_processes(), size.of(300), "processes", size, report)
}

fn measure(fleet: &Fleet, count: usize, what: &str, size: &Size, report: &mut Report) -> Result<()> {
    let definition = format!("node = 'hub'\n{}", fleet.component("web", "exec sleep 86400"));
    (0..count).for_each(|number| drop(fleet.deploy(&format!("s{number}"), &definition)));
    // They would call the same engine.
    ["worker/agent", "edge/agent"].into_iter().for_each(|daemon| fleet.kill(daemon));
    sleep(size.seconds(15));

    let others = ["master", "hub/proxy", "worker/proxy", "edge/proxy"].map(|daemon| fleet.pid(daemon));
    let used = || anyhow::Ok([cpu_time_of_all_but(&others)?, cpu_time(fleet.pid("hub/agent"))?]);
    let (began, before) = (Instant::now(), used()?);
    sleep(size.seconds(STRETCH_SECONDS));
    let after = used()?;
    let [all, agent] =
        [0, 1].map(|it| after[it].saturating_sub(before[it]).div_duration_f64(began.elapsed()) * 100.0);

    let rows = fleet.mcp(&["ps", "--json"]).json();
    let running = rows.as_array().into_iter().flatten().filter(|row| row["state"] == "running").count();
    ensure!(running == count, "only {running} of {count} {what} were running");
    report.alone(&format!("Idle node, {count} {what}: CPU"), "% of a core", all, Target::Under(2.0));
    report.note(format!("`node`: with {what}, the agent's own share is {agent:.2}% of a core."));
    Ok(())
}
