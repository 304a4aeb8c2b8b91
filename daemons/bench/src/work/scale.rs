//! What ten times the fleet costs the master and a console.

use std::thread::sleep;

use anyhow::{Result, ensure};

use crate::{
    process::{costs, peak_resident_mib},
    report::{Report, Target},
    sampling::Size,
    screen::Screen,
    stand_ins::{LargeFleet, Shape},
};

const GROWTH: usize = 10;

fn watch(fleet: &LargeFleet) -> Result<Screen> {
    let screen = Screen::open(&fleet.command("mcp-console"))?;
    screen.until("the whole fleet", |text| fleet.is_shown_whole(text))?;
    Ok(screen)
}

pub fn run(size: &Size, report: &mut Report) -> Result<()> {
    let shape = Shape::large(size);
    let (small, large) =
        (LargeFleet::start(0, Shape::of(shape.nodes / GROWTH))?, LargeFleet::start(1, shape)?);
    let screens = [watch(&large)?, watch(&small)?];
    sleep(size.seconds(5));

    let [master, small_master, console, small_console] =
        costs([large.master.pid(), small.master.pid(), screens[0].pid, screens[1].pid], size.seconds(30))?;
    for (fleet, screen) in [&large, &small].into_iter().zip(screens.iter().map(Screen::text)) {
        ensure!(fleet.is_shown_whole(&screen), "a fleet did not stay well:\n{screen}");
    }

    let fleet = format!("{} nodes and {} services", shape.nodes, shape.services);
    let tenth = format!("{} and {}", small.shape.nodes, small.shape.services);
    let target = Target::AtMostTimes(GROWTH as f64);
    for (whose, large, small) in [("master", master, small_master), ("console", console, small_console)] {
        let work = |what| format!("{fleet}: the {whose}'s {what}");
        report.against(
            &work("resident memory"),
            "MiB",
            large.resident_mib,
            (&tenth, small.resident_mib),
            target,
        );
        report.against(&work("CPU"), "% of a core", large.cpu_percent, (&tenth, small.cpu_percent), target);
    }
    let peak = peak_resident_mib(large.master.pid())?;
    report.alone(
        &format!("{fleet}: the master's CPU"),
        "% of a core",
        master.cpu_percent,
        Target::Under(5.0),
    );
    report.alone(&format!("{fleet}: the master's peak resident memory"), "MiB", peak, Target::Under(64.0));
    report.note("`scale`: the agents are stand-ins that speak the real protocol to the real master.".into());
    Ok(())
}
