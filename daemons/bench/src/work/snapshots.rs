//! Snapshots, restores and moves of a large folder, beside restic.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    process::Command,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use mcp_testkit::Fleet;

use crate::{
    process::{children_of, mib_in, output, peak_resident_mib, proc_field},
    report::{Report, Target},
    sampling::{Samples, Size, joined},
};

const FILE_BYTES: usize = 16 << 20;
/// The longest gap in these is how long the service stood still.
const TICKS: &str = "while :; do date +%s%3N >> ticks; sleep 0.02; done";
/// By then a new file counts as at rest, and the daemons have let go of their threads.
const REST: Duration = Duration::from_secs(12);

/// zstd halves it.
fn contents(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::fill(&mut bytes);
    bytes.iter_mut().for_each(|byte| *byte &= 0x0f);
    bytes
}

fn mcp(fleet: &Fleet, arguments: &[&str]) -> Result<String> {
    output(fleet.command("mcp").args(arguments))
}

fn folder_of(fleet: &Fleet, service: &str) -> Result<(String, PathBuf)> {
    let node = fleet.row(service, "main")["node"].as_str().context("it has no node")?.to_owned();
    let root = fleet.node(&node)["data_root"].as_str().context("it has no data root")?;
    Ok((node, Path::new(root).join(service)))
}

/// Its repository is made, and its folder is then filled. Returns its node and that folder.
fn deploy(fleet: &Fleet, service: &str, files: usize, bytes: usize) -> Result<(String, PathBuf)> {
    fleet.deploy(service, &(fleet.component("main", TICKS) + "[snapshot]\nmax_pause = '10m'"));
    let (node, folder) = folder_of(fleet, service)?;
    mcp(fleet, &["snapshot", service])?;
    for number in 0..files {
        let within = folder.join((number / 1000).to_string());
        fs::create_dir_all(&within)?;
        fs::write(within.join(number.to_string()), contents(bytes))?;
    }
    output(&mut Command::new("sync"))?;
    sleep(REST);
    Ok((node, folder))
}

fn time(samples: &mut Samples, work: impl FnOnce() -> Result<String>) -> Result<()> {
    output(&mut Command::new("sync"))?;
    let began = Instant::now();
    work().map(|_| samples.time(began, Instant::now()))
}

/// When the longest gap since `from` began, and its length, in milliseconds.
fn longest_gap(folder: &Path, from: i64) -> Result<(i64, i64)> {
    let ticks = Vec::<i64>::from_iter(fs::read_to_string(folder.join("ticks"))?.lines().flat_map(str::parse));
    let gaps = ticks.iter().zip(ticks.iter().skip(1)).filter(|(_, next)| **next > from);
    gaps.map(|(one, next)| (*one, next - one)).max_by_key(|gap| gap.1).context("the service has not run")
}

fn now() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

/// A hundredth of the folder, as a stretch in every eighth file.
fn change(folder: &Path, files: usize) -> Result<()> {
    let changed = Vec::from_iter((0..files).step_by(8));
    let length = files * FILE_BYTES / 100 / changed.len();
    changed.iter().try_for_each(|number| {
        let file = File::options().write(true).open(folder.join(format!("0/{number}")))?;
        Ok(file.write_all_at(&contents(length), fastrand::u64(0..(FILE_BYTES - length) as u64))?)
    })
}

fn heap_mib(fleet: &Fleet) -> Result<f64> {
    let of = |daemon| proc_field(&format!("{}/status", fleet.pid(daemon)), "RssAnon");
    Ok((of("master")? + of("hub/agent")? + of("worker/agent")?) / 1024.0)
}

pub fn run(size: &Size, report: &mut Report) -> Result<()> {
    let (fleet, files) = (Fleet::of_processes(), size.of(128));
    let (node, folder) = deploy(&fleet, "big", files, FILE_BYTES)?;
    let (idle, repository) = (heap_mib(&fleet)?, fleet.dir().join("master/state/snapshots/big"));
    let restic = |arguments: &[&str]| {
        let mut restic = Command::new("restic");
        restic.current_dir(fleet.home()).env("RESTIC_PASSWORD", "word").args([
            "-r",
            "restic",
            "--cache-dir=cache",
        ]);
        output(restic.args(arguments))
    };
    restic(&["init"])?;
    let [mut first, mut later, mut restore] = <[[Samples; 2]; 3]>::default();
    let snapshot = |[ours, theirs]: &mut [Samples; 2]| {
        let from = now();
        time(ours, || mcp(&fleet, &["snapshot", "big"]))?;
        time(theirs, || restic(&["backup", &folder.to_string_lossy()]))?;
        anyhow::Ok(longest_gap(&folder, from)?.1 as f64)
    };
    snapshot(&mut first)?;
    let (stored, rounds, mut freeze) = (mib_in(&repository)?, size.of(5), 0.0_f64);
    for _ in 0..rounds {
        change(&folder, files)?;
        freeze = freeze.max(snapshot(&mut later)?);
    }
    let added = (mib_in(&repository)? / stored - 1.0) * 100.0 / rounds as f64;
    for round in 0..size.of(3) {
        time(&mut restore[0], || mcp(&fleet, &["snapshot", "restore", "big", "--yes"]))?;
        time(&mut restore[1], || restic(&["restore", "latest", "--target", &format!("out-{round}")]))?;
    }
    let whole = format!("{} MiB", files * FILE_BYTES / (1 << 20));
    for (work, [ours, theirs]) in
        [("the first snapshot", first), ("a snapshot with 1% changed", later), ("a restore", restore)]
    {
        let theirs = ("restic", theirs.median());
        report.against(&format!("{whole}: {work}"), "ms", ours.median(), theirs, Target::AtMostTimes(1.0));
    }
    report.alone(&format!("{whole}, 1% changed: the repository grows"), "%", added, Target::Under(3.0));
    report.alone(&format!("{whole}, 1% changed: the longest freeze"), "ms", freeze, Target::Under(1000.0));

    output(&mut Command::new("sync"))?;
    sleep(REST);
    let began = now();
    mcp(&fleet, &["migrate", "big", "--to", if node == "hub" { "worker" } else { "hub" }])?;
    sleep(REST);
    let (stopped, down) = longest_gap(&folder_of(&fleet, "big")?.1, began)?;
    let copy = ("its copy", (stopped - began) as f64);
    report.against(&format!("{whole}: a move's outage"), "ms", down as f64, copy, Target::Part(10));
    let work = "The idle master and two agents after all that: anonymous memory";
    report.against(work, "MiB", heap_mib(&fleet)?, ("before", idle), Target::AtMostTimes(1.25));
    Ok(())
}

/// The most that a helper of the master or of the node held while `mcp` ran.
fn helpers_peak_mib(fleet: &Fleet, node: &str, arguments: &[&str]) -> Result<f64> {
    let (daemons, mut command) =
        ([fleet.pid("master"), fleet.pid(&format!("{node}/agent"))], fleet.command("mcp"));
    thread::scope(|scope| {
        let (running, mut most) = (scope.spawn(|| output(command.args(arguments))), 0.0_f64);
        while !running.is_finished() {
            let helpers = children_of(&daemons)?.into_iter();
            most = helpers.flat_map(peak_resident_mib).fold(most, f64::max);
            sleep(Duration::from_millis(50));
        }
        joined(running).map(|_| most)
    })
}

pub fn helpers_on_bytes(size: &Size, report: &mut Report) -> Result<()> {
    helpers(size.of(1280), FILE_BYTES, report)
}

pub fn helpers_on_files(size: &Size, report: &mut Report) -> Result<()> {
    helpers(size.of(1_000_000), 100, report)
}

fn helpers(files: usize, bytes: usize, report: &mut Report) -> Result<()> {
    let fleet = Fleet::of_processes();
    let (node, folder) = deploy(&fleet, "big", files, bytes)?;
    let whole = format!("{} MiB in {files} files", files * bytes / (1 << 20));
    for (work, arguments) in [
        ("the first snapshot", &["snapshot", "big"][..]),
        ("a later snapshot", &["snapshot", "big"]),
        ("a restore", &["snapshot", "restore", "big", "--yes"]),
    ] {
        let (began, peak) = (now(), helpers_peak_mib(&fleet, &node, arguments)?);
        report.alone(
            &format!("{whole}, {work}: a helper's peak resident memory"),
            "MiB",
            peak,
            Target::Under(256.0),
        );
        let mut note = format!("with {whole}, {work} takes {} s", (now() - began) / 1000);
        if work != "a restore" {
            note += &format!(", and its freeze {} ms", longest_gap(&folder, began)?.1);
        }
        report.note(note + ".");
    }
    Ok(())
}
