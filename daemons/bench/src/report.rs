//! The table, its notes, and the machine that it was measured on.

use std::{collections::BTreeSet, fmt, fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};

use crate::{
    peers::Tool,
    process::{output, proc_field},
    sampling::Size,
};

/// What our figure must be. All but the last two are relative to the peer's.
#[derive(Clone, Copy)]
pub enum Target {
    /// At most one part in so many.
    Part(u32),
    AtMostTimes(f64),
    AtLeastTimes(f64),
    AtMostOver(f64),
    Under(f64),
    Zero,
}

impl Target {
    fn holds(self, ours: f64, theirs: f64) -> bool {
        match self {
            Self::Part(parts) => ours * f64::from(parts) <= theirs,
            Self::AtMostTimes(factor) => ours <= theirs * factor,
            Self::AtLeastTimes(factor) => ours >= theirs * factor,
            Self::AtMostOver(margin) => ours <= theirs + margin,
            Self::Under(limit) => ours < limit,
            Self::Zero => ours == 0.0,
        }
    }

    fn words(self, unit: &str) -> String {
        match self {
            Self::Part(parts) => format!("at most 1/{parts}"),
            Self::AtMostTimes(factor) => format!("at most {factor}×"),
            Self::AtLeastTimes(factor) => format!("at least {factor}×"),
            Self::AtMostOver(margin) => format!("at most +{margin} {unit}"),
            Self::Under(limit) => format!("under {limit} {unit}"),
            Self::Zero => "0".into(),
        }
    }
}

/// To three digits or more.
fn figure(value: f64, unit: &str) -> String {
    let decimals = match value.abs() {
        size if size >= 100.0 || size.fract() == 0.0 => 0,
        size if size >= 10.0 => 1,
        size if size >= 1.0 => 2,
        _ => 3,
    };
    format!("{value:.decimals$} {unit}").trim_end().into()
}

#[derive(Default)]
pub struct Report {
    rows: Vec<String>,
    notes: Vec<String>,
}

impl Report {
    pub fn against(
        &mut self,
        work: &str,
        unit: &str,
        ours: f64,
        (peer, theirs): (&str, f64),
        target: Target,
    ) {
        let ratio = match (target, ours / theirs) {
            (Target::AtMostOver(_), _) => format!("{:+.0} {unit}", ours - theirs),
            (Target::Part(_), ratio) if ratio > 0.0 && ratio < 1.0 => format!("1/{:.1}", 1.0 / ratio),
            (Target::Zero, _) => "-".into(),
            (_, ratio) => format!("{ratio:.2}×"),
        };
        let cells = [figure(ours, unit), format!("{peer}: {}", figure(theirs, unit)), ratio];
        self.row(work, cells, target.words(unit), target.holds(ours, theirs));
    }

    pub fn alone(&mut self, work: &str, unit: &str, ours: f64, target: Target) {
        let cells = [figure(ours, unit), "-".into(), "-".into()];
        self.row(work, cells, target.words(unit), target.holds(ours, f64::NAN));
    }

    fn row(&mut self, work: &str, cells: [String; 3], target: String, holds: bool) {
        let verdict = if holds { "yes" } else { "**no**" };
        self.rows.push(format!("| {work} | {} | {target} | {verdict} |", cells.join(" | ")));
    }

    pub fn note(&mut self, note: String) {
        self.notes.push(note);
    }

    /// For the way out of the sandbox.
    pub fn encode(&self) -> String {
        self.rows.iter().chain(&self.notes).map(|line| format!("{line}\n")).collect()
    }

    pub fn absorb(&mut self, encoded: &str) {
        for line in encoded.lines() {
            if line.starts_with('|') { &mut self.rows } else { &mut self.notes }.push(line.into());
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "| Work | MCP | Against | Ratio | Target | Holds |\n|---|---|---|---|---|---|")?;
        self.rows.iter().try_for_each(|row| writeln!(f, "{row}"))?;
        writeln!(f)?;
        self.notes.iter().try_for_each(|note| writeln!(f, "- {note}"))
    }
}

/// The hardware, the versions and any shortening. It fails if a program is missing.
pub fn setting(programs: &Path, tools: &BTreeSet<Tool>, size: &Size) -> Result<String> {
    ensure!(proc_field("self/status", "Uid")? == 0.0, "the benchmarks need root; run deploy/bench");
    let ours = output(Command::new(programs.join("mcp")).arg("--version"))
        .with_context(|| format!("{} does not hold MCP's programs", programs.display()))?;
    let (mut versions, mut missing) = (vec![ours.trim().to_owned()], Vec::new());
    for tool in tools {
        match tool.version() {
            Some(version) => versions.push(format!("{} {version}", tool.program)),
            None => missing.push(format!("{} ({})", tool.program, tool.source)),
        }
    }
    ensure!(missing.is_empty(), "install these, or name other benchmarks: {}", missing.join(", "));

    let processors = fs::read_to_string("/proc/cpuinfo")?;
    let model = processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let load = fs::read_to_string("/proc/loadavg")?;
    let mut text = format!(
        "Measured on {} with {} cores of {}, {:.0} GiB and Linux {}; load {} at the start. Versions: {}.",
        jiff::Timestamp::now().strftime("%F"),
        std::thread::available_parallelism()?,
        model.map_or(std::env::consts::ARCH, |(_, name)| name),
        proc_field("meminfo", "MemTotal")? / 1024.0 / 1024.0,
        fs::read_to_string("/proc/sys/kernel/osrelease")?.trim(),
        load.split(' ').next().unwrap_or_default(),
        versions.join(", "),
    );
    if size.percent < 100 {
        text += &format!("\n\n**Run at {}% of the full size: these figures prove nothing.**", size.percent);
    }
    Ok(text)
}

#[cfg(test)]
#[test]
fn a_target_holds_up_to_its_bound_and_never_without_a_figure() {
    let cases = [
        (Target::Part(4), 25.0, 25.1),
        (Target::AtMostTimes(1.0), 100.0, 100.1),
        (Target::AtLeastTimes(0.9), 90.0, 89.9),
        (Target::AtMostOver(30.0), 130.0, 130.1),
        (Target::Under(64.0), 63.9, 64.0),
        (Target::Zero, 0.0, 1.0),
    ];
    for (target, good, bad) in cases {
        assert_eq!([good, bad, f64::NAN].map(|ours| target.holds(ours, 100.0)), [true, false, false]);
    }
}
