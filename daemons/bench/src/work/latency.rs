//! From something that happens in a container to the screen. The engine's own stream is timed for the same event.

use std::time::{Duration, Instant};

use anyhow::Result;
use mcp_testkit::{Fleet, Signal, signal};

use crate::{
    engine::{self, Arrivals, Engine},
    lines::{self, Pipe},
    report::{Report, Target},
    sampling::{Samples, Size, pause},
    screen::{Screen, has_line},
};

/// Podman looks at its files of events and logs this often.
const ENGINE_POLL: Duration = Duration::from_millis(250);
const QUIET: Duration = Duration::from_millis(150);

pub fn run(size: &Size, report: &mut Report) -> Result<()> {
    let podman = mcp_testkit::Engine::podman();
    let (fleet, engine) = (Fleet::on(&podman), Engine(&podman));
    let (mut pipe, echo) = Pipe::deploy(&fleet, &engine, "echo")?;
    engine::define(&fleet, "victim", &["sleep", "86400"], "restart = 'no'");
    fleet.mcp(&["deploy", "victim"]).ok();
    let screen = Screen::open(&fleet.command("mcp-console"))?;
    screen.until_line(&["Logs: echo", "following"])?;
    let [mut written, mut killed] = <[[Samples; 2]; 2]>::default();

    pipe.write(&lines::text(0..1))?;
    let followed = Arrivals::of(engine.follow(&echo)?);
    screen.until_line(&[&lines::label(0)])?;
    for round in 1..=size.of(61) {
        pause(round, QUIET, ENGINE_POLL);
        let (number, began) = (round as u64, Instant::now());
        pipe.write(&lines::text(number..number + 1))?;
        written[0].time(began, screen.until_line(&[&lines::label(number)])?);
        written[1].time(began, followed.next_with(&[&lines::label(number)])?);
    }

    let events = engine.events()?;
    let runs = |text: &str| has_line(text, &["victim", "running", "1/1"]);
    for round in 0..size.of(21) {
        let victim = engine.container("victim")?;
        screen.until("the container running", runs)?;
        pause(round, 2 * QUIET, ENGINE_POLL);
        let began = Instant::now();
        signal(victim.pid, Signal::KILL);
        killed[0].time(began, screen.until_line(&["victim", "failed", "0/1"])?);
        killed[1].time(began, events.next_with(&[&victim.id, r#""Action":"die""#])?);
        fleet.mcp(&["start", "victim"]).ok();
    }

    for (work, [ours, engine]) in [("A container killed", killed), ("A log line written", written)] {
        let (work, engine) = (format!("{work}, to the screen"), ("the engine", engine.median()));
        report.against(&work, "ms", ours.median(), engine, Target::AtMostOver(30.0));
    }
    Ok(())
}
