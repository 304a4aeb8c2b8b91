//! The console under a flood of log lines.

use std::{
    path::Path,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::Result;
use mcp_testkit::Fleet;

use crate::{
    lines::{self, ECHO, Pipe},
    process::{peak_resident_mib, resident_mib},
    report::{Report, Target},
    sampling::{FULL_FLOOD_SECONDS, Samples, Size, joined, pause},
    screen::Screen,
};

const LINES_A_SECOND: u64 = 50_000;
const BURSTS_A_SECOND: u64 = 100;
const BETWEEN_KEYS: Duration = Duration::from_millis(200);

/// It keeps to the clock, so a writer that was held up makes good what it missed.
fn pour(pipe: &mut Pipe, began: Instant, seconds: u64) -> Result<()> {
    let burst = LINES_A_SECOND / BURSTS_A_SECOND;
    for number in 0..seconds * BURSTS_A_SECOND {
        let due = began + Duration::from_millis(number * 1000 / BURSTS_A_SECOND);
        sleep(due.saturating_duration_since(Instant::now()));
        pipe.write(&lines::text(number * burst..(number + 1) * burst))?;
    }
    Ok(())
}

pub fn run(size: &Size, report: &mut Report) -> Result<()> {
    // A process, because podman can't deliver lines this fast.
    let fleet = Fleet::of_processes();
    fleet.deploy("flood", &fleet.component("main", ECHO));
    let mut pipe = Pipe::open(Path::new("/"))?;
    let mut screen = Screen::open(&fleet.command("mcp-console"))?;
    screen.until_line(&["Logs: flood", "following"])?;
    screen.press("l")?;

    let (seconds, began) = (size.flood_seconds, Instant::now());
    let (mut keys, mut memory) = (Samples::default(), Vec::new());
    let (mut shown, mut shown_after) = (0, Duration::ZERO);
    thread::scope(|scope| {
        let pouring = scope.spawn(|| pour(&mut pipe, began, seconds));
        while !pouring.is_finished() {
            pause(keys.count(), BETWEEN_KEYS, BETWEEN_KEYS);
            let wraps = keys.count() % 2 == 0;
            let pressed = screen.press("w")?;
            keys.time(pressed, screen.until("the key's effect", |text| text.contains("wrapped") == wraps)?);
            memory.push(resident_mib(screen.pid)?);
            (shown, shown_after) = (lines::newest(&screen.text()).unwrap_or(shown), began.elapsed());
        }
        joined(pouring)
    })?;

    let fifth = |index: usize| {
        let bound = |index| memory.len() * index / 5;
        Samples::from_iter(memory[bound(index)..bound(index + 1)].iter().copied()).median()
    };
    let work = |what| format!("Console, {LINES_A_SECOND} log lines a second for {seconds} s: {what}");
    let (pace, written) = (shown as f64 / shown_after.as_secs_f64(), ("written", LINES_A_SECOND as f64));
    report.against(&work("the pane's pace"), "lines/s", pace, written, Target::AtLeastTimes(0.99));
    report.alone(&work("a key, 99th percentile"), "ms", keys.percentile(99), Target::Under(30.0));
    report.alone(&work("the slowest key"), "ms", keys.percentile(100), Target::Under(30.0));
    report.alone(&work("peak resident memory"), "MiB", peak_resident_mib(screen.pid)?, Target::Under(64.0));
    let earlier = ("second fifth", fifth(1));
    report.against(&work("memory in the last fifth"), "MiB", fifth(4), earlier, Target::AtMostTimes(1.05));
    report.note(format!("`flood`: the median of {} keys is {:.1} ms.", keys.count(), keys.median()));
    if seconds < FULL_FLOOD_SECONDS {
        report.note(format!("**The log flood was cut to {seconds} s of its ten minutes.**"));
    }
    Ok(())
}
