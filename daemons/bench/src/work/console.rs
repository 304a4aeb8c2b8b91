//! The console on a large fleet, against k9s, and at rest on a small one.

use std::{
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use mcp_testkit::Fleet;

use crate::{
    lines,
    peers::kubernetes::Cluster,
    process::costs,
    report::{Report, Target},
    sampling::{Samples, Size, pause, wait},
    screen::{ESCAPE, Screen, has_line},
    stand_ins::{LargeFleet, Shape, service_name},
};

/// How often k9s refreshes its table. It is a multiple of our console's own tick.
const REFRESH: Duration = Duration::from_secs(2);
const QUIET: Duration = Duration::from_millis(200);
/// Both programs have room for this many rows.
const ROWS_IN_VIEW: usize = 10;
const CHANGING: usize = 3;

/// One of the two programs, and what it looks at.
enum Side<'a> {
    Ours(&'a LargeFleet),
    K9s(&'a Cluster, Shape),
}

/// Ours says "running", and k9s "Running".
fn has_row(screen: &str, service: usize, cell: &str) -> bool {
    has_line(screen, &[&service_name(service), "unning", "1/1", cell])
}

fn has_first_rows(screen: &str) -> bool {
    (0..ROWS_IN_VIEW).all(|service| has_row(screen, service, ""))
}

impl Side<'_> {
    fn command(&self) -> Result<Command> {
        match self {
            Self::Ours(fleet) => Ok(fleet.command("mcp-console")),
            Self::K9s(cluster, _) => cluster.k9s(),
        }
    }

    /// Also returns when it had rows, and a count of them all.
    fn launch(&self) -> Result<(Screen, Instant)> {
        let counts_all = |text: &str| match self {
            Self::Ours(fleet) => fleet.is_shown_whole(text),
            Self::K9s(_, shape) => text.replace(',', "").contains(&format!("[{}]", shape.services)),
        };
        let screen = Screen::open(&self.command()?)?;
        let filled = screen.until("the whole fleet", |text| counts_all(text) && has_first_rows(text))?;
        Ok((screen, filled))
    }

    /// Returns when its clock starts. Ours includes the way to the master; k9s is spared the API server's write.
    fn set_restarts(&self, restarts: u32) -> Result<Instant> {
        let before = Instant::now();
        match self {
            Self::Ours(fleet) => {
                fleet.set_restarts(CHANGING, restarts);
                Ok(before)
            }
            Self::K9s(cluster, _) => cluster.set_restarts(CHANGING, restarts).map(|()| Instant::now()),
        }
    }
}

/// k9s sometimes applies a filter again just after it has been cleared, so it is cleared until it stays so.
fn clear_filter(screen: &mut Screen) -> Result<()> {
    wait("the first rows, with no filter", || {
        // Ours keeps the found row selected, so it is sent back to the top, where k9s is.
        for key in [ESCAPE, "g"] {
            screen.press(key)?;
            sleep(REFRESH / 2);
        }
        ensure!(has_first_rows(&screen.text()), "it shows:\n{}", screen.text());
        Ok(())
    })
}

pub fn against_k9s(size: &Size, report: &mut Report) -> Result<()> {
    let shape = Shape::large(size);
    let cluster = Cluster::start(shape)?;
    let fleet = LargeFleet::start(0, shape)?;
    let sides = [Side::Ours(&fleet), Side::K9s(&cluster, shape)];
    let [mut launches, mut changes, mut filters] = <[[Samples; 2]; 3]>::default();

    // The first launch of each only warms the caches.
    for round in 0..=size.of(5) {
        for (side, samples) in sides.iter().zip(&mut launches) {
            sleep(QUIET);
            let (screen, filled) = side.launch()?;
            if round > 0 {
                samples.time(screen.launched, filled);
            }
        }
    }

    let mut screens = [sides[0].launch()?.0, sides[1].launch()?.0];
    screens[0].until("the selected service's log", |text| lines::newest(text).is_some())?;
    sleep(size.seconds(5));
    let [ours, theirs] = costs(screens.each_ref().map(|screen| screen.pid), size.seconds(30))?;

    for round in 0..size.of(11) {
        let restarts = 7000 + u32::try_from(round)?;
        for ((side, screen), samples) in sides.iter().zip(&screens).zip(&mut changes) {
            pause(round, QUIET, REFRESH);
            let changed = side.set_restarts(restarts)?;
            let cell = format!(" {restarts} ");
            samples.time(changed, screen.until("the change", |text| has_row(text, CHANGING, &cell))?);
        }
    }
    for round in 0..size.of(9) {
        let wanted = shape.services / 2 + round;
        for (screen, samples) in screens.iter_mut().zip(&mut filters) {
            pause(round, QUIET, REFRESH / 2);
            let pressed = screen.press(&format!("/{}\r", service_name(wanted)))?;
            let is_filtered = |text: &str| has_row(text, wanted, "") && !has_row(text, 1, "");
            samples.time(pressed, screen.until("the filtered row", is_filtered)?);
            clear_filter(screen)?;
        }
    }
    ensure!(fleet.is_shown_whole(&screens[0].text()), "the fleet did not stay well:\n{}", screens[0].text());

    let Shape { nodes, services } = shape;
    let mut row = |work: &str, unit, [ours, theirs]: [f64; 2], parts| {
        report.against(
            &format!("Console, {services} services: {work}"),
            unit,
            ours,
            ("k9s", theirs),
            Target::Part(parts),
        );
    };
    row("launch to a filled screen", "ms", launches.map(|it| it.median()), 20);
    row("resident memory", "MiB", [ours.resident_mib, theirs.resident_mib], 10);
    row("idle CPU", "% of a core", [ours.cpu_percent, theirs.cpu_percent], 20);
    row("a change at an agent, to the screen", "ms", changes.map(|it| it.median()), 20);
    row("a filter, to the screen", "ms", filters.map(|it| it.median()), 20);
    report.note(format!(
        "`console`: the {nodes} agents are stand-ins that speak the real protocol to the real master. Every \
         service's CPU and memory change every 5 s; k9s is given no such figures."
    ));
    Ok(())
}

pub fn idle(size: &Size, report: &mut Report) -> Result<()> {
    const SERVICES: usize = 6;
    let fleet = Fleet::of_processes();
    for number in 0..SERVICES {
        let node = ["hub", "worker", "edge"][number % 3];
        let component = fleet.component("main", "echo ready; exec sleep 86400");
        fleet.deploy(&service_name(number), &format!("node = '{node}'\n{component}"));
    }
    let screen = Screen::open(&fleet.command("mcp-console"))?;
    screen.until_line(&["nodes 3/3", &format!("services {SERVICES}/{SERVICES}")])?;
    sleep(size.seconds(5));
    let (before, stretch) = (screen.bytes(), size.seconds(30));
    sleep(stretch);
    let rate = (screen.bytes() - before) as f64 / stretch.as_secs_f64();
    report.alone(
        "Console, idle on three nodes: output to the terminal",
        "bytes/s",
        rate,
        Target::Under(300.0),
    );
    Ok(())
}
