//! Starting programs, and what they take from the machine.

use std::{
    fs::{self, File},
    path::Path,
    process::{Child, Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nix::{time::ClockId, unistd::Pid};

use crate::sandbox;

/// Runs it to its end, which must be a success. Unlike the testkit's, it returns the moment that it ends.
pub fn output(command: &mut Command) -> Result<String> {
    let ran = command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {command:?}"))?;
    let [stdout, stderr] = [&ran.stdout, &ran.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    ensure!(ran.status.success(), "{command:?} ended with {}: {stdout}{stderr}", ran.status);
    Ok(stdout.into_owned())
}

pub fn mib_in(folder: &Path) -> Result<f64> {
    let said = output(Command::new("du").arg("-sk").arg(folder))?;
    Ok(said.split_whitespace().next().context("du said nothing")?.parse::<f64>()? / 1024.0)
}

/// Killed when dropped.
pub struct Daemon(pub Child);

impl Daemon {
    /// Its output is shown if the benchmark fails.
    pub fn start(name: &str, command: &mut Command) -> Result<Self> {
        let log = File::create(sandbox::write(format!("logs/{name}"), "")?)?;
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        Ok(Self(command.spawn().with_context(|| format!("cannot start {name}"))?))
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    /// Its own id, and those of its workers. It fails until there is one for each core.
    pub fn with_workers(&self) -> Result<Vec<u32>> {
        let workers = children_of(&[self.pid()])?;
        ensure!(workers.len() >= std::thread::available_parallelism()?.get(), "it has {workers:?}");
        Ok([workers, vec![self.pid()]].concat())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn all() -> Result<Vec<u32>> {
    Ok(fs::read_dir("/proc")?
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect())
}

pub fn children_of(parents: &[u32]) -> Result<Vec<u32>> {
    let is_child = |pid: &u32| {
        proc_field(&format!("{pid}/status"), "PPid").is_ok_and(|it| parents.contains(&(it as u32)))
    };
    Ok(all()?.into_iter().filter(is_child).collect())
}

/// How many of the sandbox's processes run a program whose name starts so.
pub fn count_running(prefix: &str) -> Result<usize> {
    let is_it =
        |program: &Path| program.file_name().is_some_and(|it| it.to_string_lossy().starts_with(prefix));
    let programs = all()?.into_iter().filter_map(|pid| fs::read_link(format!("/proc/{pid}/exe")).ok());
    Ok(programs.filter(|program| is_it(program)).count())
}

/// The first number after `key:` in a file of /proc.
pub fn proc_field(file: &str, key: &str) -> Result<f64> {
    let text =
        fs::read_to_string(format!("/proc/{file}")).with_context(|| format!("cannot read /proc/{file}"))?;
    let rest = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
    rest.and_then(|rest| rest.split_whitespace().next()?.parse().ok())
        .with_context(|| format!("/proc/{file} has no {key}"))
}

pub fn resident_mib(pid: u32) -> Result<f64> {
    Ok(proc_field(&format!("{pid}/smaps_rollup"), "Rss")? / 1024.0)
}

pub fn peak_resident_mib(pid: u32) -> Result<f64> {
    Ok(proc_field(&format!("{pid}/status"), "VmHWM")? / 1024.0)
}

/// User and system time of all its threads, past and present. The ticks in /proc are too coarse for an idle one.
pub fn cpu_time(pid: u32) -> Result<Duration> {
    let clock = ClockId::pid_cpu_clock_id(Pid::from_raw(pid.try_into()?));
    Ok(clock.and_then(ClockId::now).with_context(|| format!("process {pid} has gone"))?.into())
}

/// Of the sandbox's processes, and of the children that they have waited for. This program is left out too.
pub fn cpu_time_of_all_but(others: &[u32]) -> Result<Duration> {
    const TICK: Duration = Duration::from_millis(10);
    let with_children = |pid: u32| {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        // After the name, cutime and cstime are the 14th and 15th fields.
        let ticks = stat.rsplit_once(')')?.1.split_whitespace().skip(13).take(2).flat_map(str::parse::<u32>);
        Some(cpu_time(pid).ok()? + TICK * ticks.sum())
    };
    let is_counted = |pid: &u32| !others.contains(pid) && *pid != std::process::id();
    Ok(all()?.into_iter().filter(is_counted).filter_map(with_children).sum())
}

#[derive(Clone, Copy, Default)]
pub struct Cost {
    /// Of one core.
    pub cpu_percent: f64,
    pub resident_mib: f64,
}

/// Watches them all over the same stretch of time.
pub fn costs<const N: usize>(pids: [u32; N], stretch: Duration) -> Result<[Cost; N]> {
    let (began, before) = (Instant::now(), pids.map(cpu_time));
    sleep(stretch);
    let mut costs = [Cost::default(); N];
    for ((cost, pid), before) in costs.iter_mut().zip(pids).zip(before) {
        cost.cpu_percent = (cpu_time(pid)? - before?).div_duration_f64(began.elapsed()) * 100.0;
        cost.resident_mib = resident_mib(pid)?;
    }
    Ok(costs)
}
