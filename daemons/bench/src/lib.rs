//! Measures MCP and its peers in one run, on the same work. docs/performance.md describes the method.

mod engine;
mod http1;
mod lines;
mod load;
mod peers;
mod process;
mod report;
mod sampling;
mod sandbox;
mod screen;
mod stand_ins;
mod work;

use std::{collections::BTreeSet, path::PathBuf, process::ExitCode, time::Instant};

use anyhow::Result;
use clap::{Parser, ValueEnum};

use crate::{report::Report, sampling::Size, sandbox::Sandbox, work::Benchmark};

/// Measures MCP and its peers on the same work, and prints a Markdown table. Needs root.
#[derive(Parser)]
#[command(bin_name = "deploy/bench", after_help = "Example:\n  deploy/bench proxy flood --flood-seconds 60")]
struct Arguments {
    /// The benchmarks to run [default: all]
    #[arg(value_name = "NAME")]
    names: Vec<Benchmark>,
    /// Measure the programs in this folder, and build nothing but the benchmark
    #[arg(long, value_name = "DIR")]
    programs: Option<PathBuf>,
    #[command(flatten)]
    size: Size,
    /// Run the benchmarks here and now: this is the sandbox
    #[arg(long, hide = true)]
    inside: bool,
}

fn run_inside(Arguments { names, size, .. }: &Arguments) -> Result<bool> {
    for benchmark in names {
        let mut report = Report::default();
        benchmark.run(size, &mut report)?;
        print!("{}", report.encode());
    }
    Ok(true)
}

/// Returns whether every benchmark ran to its end.
async fn run_all(Arguments { mut names, programs, size, .. }: Arguments) -> Result<bool> {
    if names.is_empty() {
        names = Benchmark::value_variants().to_vec();
    }
    let tools = BTreeSet::from_iter(names.iter().flat_map(|benchmark| benchmark.tools()).copied());
    let programs = programs.map_or_else(|| std::env::current_exe().map(|it| it.with_file_name("")), Ok)?;
    let setting = report::setting(&programs, &tools, &size)?;

    let (mut report, mut all_ran) = (Report::default(), true);
    for benchmark in names {
        let (name, began) = (benchmark.name(), Instant::now());
        eprintln!("{name} ...");
        match Sandbox::prepare(&programs)?.run(&name, &size).await {
            Ok(Some(output)) => report.absorb(&output),
            Ok(None) => {
                report.note(format!("Interrupted during `{name}`."));
                all_ran = false;
                break;
            }
            Err(error) => {
                eprintln!("error: {name}: {error:#}");
                report.note(format!("**`{name}` did not run to its end**, and its rows are missing."));
                all_ran = false;
            }
        }
        eprintln!("{name} took {} s", began.elapsed().as_secs());
    }
    println!("{report}\n{setting}");
    Ok(all_ran)
}

pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let outcome = if arguments.inside {
        run_inside(&arguments)
    } else {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(run_all(arguments)))
    };
    match outcome {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
