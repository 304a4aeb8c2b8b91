//! The local fleet's processes. They outlive the command that starts them, and are found again by a
//! file that names them beyond doubt.

use std::{
    env,
    fs::{self, File},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use mcp_proto::{files, pid::ProcessId};
use rustix::process::{Pid, Signal, kill_process};
use tokio::time::{Instant, sleep};

const READY_WITHIN: Duration = Duration::from_secs(60);
const STOP_WITHIN: Duration = Duration::from_secs(5);
const LOOK_AGAIN: Duration = Duration::from_millis(20);

pub fn on_path(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|folder| folder.join(name)).find(|path| path.is_file())
}

/// One of MCP's programs: the one beside this program, else the one on the path.
pub fn program(name: &str) -> Result<PathBuf> {
    let beside = env::current_exe().ok().map(|own| own.with_file_name(name)).filter(|path| path.is_file());
    beside
        .or_else(|| on_path(name))
        .with_context(|| format!("cannot find {name}; install all of MCP's programs"))
}

/// Runs a command to its end, and returns its output. Its error is the last line that it wrote.
pub async fn run(command: &mut tokio::process::Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output().await?;
    ensure!(output.status.success(), last_line(&output.stderr));
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn last_line(output: &[u8]) -> String {
    let text = String::from_utf8_lossy(output);
    let from_error = text.rfind("error: ").map(|start| &text[start + "error: ".len()..]);
    from_error.or(text.trim().lines().last()).unwrap_or("it gave no reason").trim().to_owned()
}

/// Starts a command that keys typed at this terminal don't reach, and returns its id.
pub fn detach(command: &mut Command, log: &Path) -> Result<u32> {
    let log = File::options()
        .create(true)
        .append(true)
        .open(log)
        .with_context(|| format!("cannot open {}", log.display()))?;
    let spawned = command.process_group(0).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn();
    let mut child = spawned.with_context(|| format!("cannot start {}", command.get_program().display()))?;
    let pid = child.id();
    std::thread::spawn(move || child.wait());
    Ok(pid)
}

pub struct Daemon {
    pub folder: PathBuf,
    name: &'static str,
}

impl Daemon {
    pub fn new(folder: PathBuf, name: &'static str) -> Self {
        Self { folder, name }
    }

    fn file(&self, extension: &str) -> PathBuf {
        self.folder.join(self.name).with_extension(extension)
    }

    pub fn log(&self) -> PathBuf {
        self.file("log")
    }

    /// `None` if it is not running.
    pub fn process(&self) -> Option<ProcessId> {
        serde_json::from_slice(&fs::read(self.file("pid")).ok()?).ok().filter(ProcessId::is_alive)
    }

    /// One of the program's commands, with its configuration and none of this environment's overrides.
    pub fn command(&self, verb: &str) -> Result<tokio::process::Command> {
        let mut command = tokio::process::Command::new(program(self.name)?);
        command.args([verb, "--config"]).arg(self.file("toml")).current_dir(&self.folder);
        for (name, _) in env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("MCP_MASTER_"))
        {
            command.env_remove(name);
        }
        Ok(command)
    }

    pub fn serve(&self) -> Result<()> {
        self.start(self.command("server")?.as_std_mut())
    }

    pub fn start(&self, command: &mut Command) -> Result<()> {
        let process = ProcessId::of(detach(command, &self.log())?);
        files::write_atomically(&self.file("pid"), serde_json::to_vec(&process)?, files::PUBLIC)
    }
}

/// Tries `check` until it passes, the time is up, or one of the daemons has ended.
pub async fn until<F: Future<Output = Result<()>>>(daemons: &[Daemon], check: impl Fn() -> F) -> Result<()> {
    let deadline = Instant::now() + READY_WITHIN;
    loop {
        let Err(error) = check().await else { return Ok(()) };
        if let Some(ended) = daemons.iter().find(|daemon| daemon.process().is_none()) {
            let reason = last_line(&fs::read(ended.log()).unwrap_or_default());
            bail!("{} ended: {reason} (see {})", ended.name, ended.log().display());
        }
        if Instant::now() > deadline {
            return Err(error.context("the local fleet did not become ready"));
        }
        sleep(LOOK_AGAIN).await;
    }
}

pub async fn stop_all(daemons: impl IntoIterator<Item = Daemon>) {
    let mut running: Vec<_> = daemons.into_iter().filter_map(|daemon| daemon.process()).collect();
    for signals in [&[Signal::TERM, Signal::CONT][..], &[Signal::KILL]] {
        for pid in running.iter().filter_map(|process| Pid::from_raw(process.pid.try_into().ok()?)) {
            for signal in signals {
                let _ = kill_process(pid, *signal);
            }
        }
        let deadline = Instant::now() + STOP_WITHIN;
        while !running.is_empty() && Instant::now() < deadline {
            sleep(LOOK_AGAIN).await;
            running.retain(ProcessId::is_alive);
        }
    }
}
