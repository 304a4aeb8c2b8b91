//! Kept logs at size: searching them, opening the timeline on them, and a flood beside a quiet service.

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use mcp_testkit::Fleet;

use crate::{
    lines::{self, ECHO, Pipe},
    process::{Daemon, mib_in, output, peak_resident_mib},
    report::{Report, Target},
    sampling::{Samples, Size, joined, pause, wait},
    screen::{ESCAPE, Screen},
};

const BATCH: u64 = 10_000;
const FLOOD_LIMIT_MIB: u32 = 20;

/// Its pipe is `<root>/tmp/lines`.
fn deploy(fleet: &Fleet, service: &str, max_size: &str) -> Result<Pipe> {
    let root = fleet.home().join(service);
    std::fs::create_dir_all(root.join("tmp"))?;
    let script = ECHO.replace("/tmp", &format!("{}/tmp", root.display()));
    fleet.deploy(
        service,
        &format!("node = 'hub'\nlogs.max_size = '{max_size}'\n{}", fleet.component("main", &script)),
    );
    Pipe::open(&root)
}

fn search(fleet: &Fleet, size: &Size, report: &mut Report) -> Result<()> {
    let (mut pipe, count) = (deploy(fleet, "big", "2GiB")?, size.of(1000) as u64 * BATCH);
    let is_kept = |number| {
        ensure!(lines::newest(&fleet.mcp(&["logs", "big", "-n", "1"]).stdout) == Some(number), "not yet");
        Ok(())
    };
    for first in (0..count).step_by(BATCH as usize) {
        pipe.write(&lines::text(first..first + BATCH))?;
        if (first + BATCH).is_multiple_of(10 * BATCH) {
            wait("the lines to be kept", || is_kept(first + BATCH - 1))?;
        }
    }

    let (wanted, journal) = ("line 00[0-9]{2}4242 ", fleet.dir().join("hub/state/journals/big/main"));
    let (mut ours, mut bare) = (Samples::default(), Samples::default());
    for _ in 0..size.of(5) {
        let began = Instant::now();
        let found = output(fleet.command("mcp").args(["logs", "big", "--grep", wanted, "-n", "1000"]))?;
        ours.time(began, Instant::now());
        let (began, script) = (Instant::now(), r#"zstdcat -f "$0"/* | LC_ALL=C grep -E "$1""#);
        let all = output(Command::new("sh").args(["-c", script]).arg(&journal).arg(wanted))?;
        bare.time(began, Instant::now());
        ensure!(found.lines().count() == all.lines().count(), "the two searches found different lines");
    }
    let work = format!("A search of {} MB of kept log", count / 10_000);
    report.against(
        &work,
        "ms",
        ours.median(),
        ("`zstdcat` and `grep`", bare.median()),
        Target::AtMostTimes(2.0),
    );
    let peak = peak_resident_mib(fleet.pid("hub/agent"))?;
    report.alone(&format!("{work}: the agent's peak resident memory"), "MiB", peak, Target::Under(64.0));

    let (mut screen, mut openings) = (Screen::open(&fleet.command("mcp-console"))?, Samples::default());
    for round in 0..size.of(21) {
        screen.until_line(&["Logs: big", "following"])?;
        pause(round, Duration::from_millis(100), Duration::from_millis(100));
        let (pressed, last) = (screen.press("t")?, lines::label(count - 1));
        let is_filled = |text: &str| ["big · last", "max ", &last].iter().all(|part| text.contains(part));
        openings.time(pressed, screen.until("the timeline", is_filled)?);
        screen.press(ESCAPE)?;
    }
    report.alone("The timeline, to its graphs and its log", "ms", openings.median(), Target::Under(100.0));
    Ok(())
}

fn flood(fleet: &Fleet, size: &Size, report: &mut Report) -> Result<()> {
    let (mut loud, mut quiet) =
        (deploy(fleet, "loud", &format!("{FLOOD_LIMIT_MIB}MiB"))?, deploy(fleet, "quiet", "1MiB")?);
    let mut follower =
        Daemon(fleet.command("mcp").args(["logs", "-f", "quiet"]).stdout(Stdio::piped()).spawn()?);
    let mut heard = BufReader::new(follower.0.stdout.take().context("it has no output")?).lines();
    let (journal, mut most) = (fleet.dir().join("hub/state/journals/loud"), 0.0_f64);
    let mut delay = || {
        let mut delays = Samples::default();
        for round in 0..size.of(101) {
            pause(round, Duration::from_millis(100), Duration::from_millis(100));
            let written = Instant::now();
            quiet.write("hello\n")?;
            heard.next().context("the follower ended")??;
            delays.time(written, Instant::now());
            most = most.max(mib_in(&journal).unwrap_or_default());
        }
        anyhow::Ok(delays.median())
    };
    let (alone, is_done) = (delay()?, AtomicBool::new(false));
    // Random, so that it does not compress away.
    let noise = String::from_iter(
        (0..8_000_000).map(|index| if index % 100 == 99 { '\n' } else { fastrand::alphanumeric() }),
    );
    let beside = thread::scope(|scope| {
        let pouring = scope.spawn(|| {
            while !is_done.load(Relaxed) {
                loud.write(&noise)?;
            }
            Ok(())
        });
        let beside = delay();
        is_done.store(true, Relaxed);
        joined(pouring).and(beside)
    })?;
    report.against(
        "A log line to `mcp logs -f`, beside a flood",
        "ms",
        beside,
        ("with none", alone),
        Target::AtMostOver(30.0),
    );
    let limit = ("its `max_size`", f64::from(FLOOD_LIMIT_MIB));
    report.against("That flood's kept log, at its largest", "MiB", most, limit, Target::AtMostTimes(1.0));
    Ok(())
}

pub fn run(size: &Size, report: &mut Report) -> Result<()> {
    let fleet = Fleet::of_processes();
    search(&fleet, size, report)?;
    flood(&fleet, size, report)
}
