//! How fast a burst of log lines reaches a follower.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use mcp_testkit::Fleet;

use crate::{
    engine::Engine,
    lines::{self, Pipe},
    process::Daemon,
    report::{Report, Target},
    sampling::{PATIENCE, Samples, Size},
};

/// After the last line is written, so long a silence means that the rest is lost.
const SILENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Tally {
    rates: Samples,
    lost: u64,
}

impl Tally {
    /// A line counts if it is whole and in order.
    fn burst(&mut self, pipe: &mut Pipe, follower: impl BufRead + Send + 'static, count: u64) -> Result<()> {
        let (sender, progress) = mpsc::sync_channel(1 << 10);
        thread::spawn(move || {
            let (mut good, mut next) = (0, 0);
            for line in follower.lines().map_while(Result::ok) {
                let number = line.get(5..13).and_then(|digits| digits.parse().ok());
                let Some(number) = number.filter(|it| *it >= next && lines::line(*it) == line) else {
                    continue;
                };
                (good, next) = (good + u64::from(number > 0), number + 1);
                // Telling of every line would slow the reader down.
                if (number % 1000 == 0 || number == count)
                    && sender.send((good, number, Instant::now())).is_err()
                {
                    return;
                }
            }
        });
        progress.recv_timeout(PATIENCE).context("the follower never got the first line")?;

        let (text, began) = (lines::text(1..count + 1), Instant::now());
        pipe.write(&text)?;
        let (mut good, mut newest, mut at) = (0, 0, Instant::now());
        while newest < count
            && let Ok(told) = progress.recv_timeout(SILENCE)
        {
            (good, newest, at) = told;
        }
        self.rates.push(good as f64 / (at - began).as_secs_f64());
        self.lost += count - good;
        Ok(())
    }
}

pub fn run(size: &Size, report: &mut Report) -> Result<()> {
    let podman = mcp_testkit::Engine::podman();
    let (fleet, engine) = (Fleet::on(&podman), Engine(&podman));
    let (count, rounds) = (size.of(200_000) as u64, size.of(3));
    let (mut ours, mut bare) = (Tally::default(), Tally::default());
    for round in 0..2 * rounds {
        // A new container each time, so that no follower has an old burst to read first.
        let service = format!("burst-{round}");
        let (mut pipe, container) = Pipe::deploy(&fleet, &engine, &service)?;
        pipe.write(&lines::text(0..1))?;
        if round % 2 == 0 {
            let mut command = fleet.command("mcp");
            let mut follower = Daemon(command.args(["logs", "-f", &service]).stdout(Stdio::piped()).spawn()?);
            ours.burst(
                &mut pipe,
                BufReader::new(follower.0.stdout.take().context("it has no output")?),
                count,
            )?;
        } else {
            bare.burst(&mut pipe, engine.follow(&container)?, count)?;
        }
        fleet.mcp(&["undeploy", &service]).ok();
    }
    let rate = ("the engine", bare.rates.median());
    report.against("`mcp logs -f`: rate", "lines/s", ours.rates.median(), rate, Target::AtLeastTimes(1.0));
    let work = format!("`mcp logs -f`: lines lost of {}", count * rounds as u64);
    report.against(&work, "", ours.lost as f64, ("the engine", bare.lost as f64), Target::Zero);
    Ok(())
}
