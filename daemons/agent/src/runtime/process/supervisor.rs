//! `mcp-agent supervise FOLDER`: runs one process once, logs its output and records how it ended.

use std::{
    fs,
    io::Read,
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, Stdio},
    sync::{Arc, Mutex, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use mcp_chassis::database::lock;
use mcp_proto::{pid::ProcessId, v1::LogSource};
use rustix::{
    io::Errno,
    process::{self, Pid, Signal, WaitOptions},
};

use super::{
    folder::{Folder, Run},
    log::Writer,
};

/// The supervisor's one line of output when all is well. Any other line is the reason it is not.
pub const STARTED: &str = "started";

/// How long output is awaited from processes that left the group and kept its pipes.
const LAST_OUTPUT: Duration = Duration::from_secs(1);

pub fn signal_group(leader: u32, signal: Signal) {
    if let Some(group) = leader.try_into().ok().and_then(Pid::from_raw).filter(|pid| !pid.is_init()) {
        // It fails only if the group is gone already.
        let _ = process::kill_process_group(group, signal);
    }
}

/// Those that the agent's unit has for a rootful engine would make every process root.
pub fn drop_capabilities() -> Result<()> {
    rustix::thread::clear_ambient_capability_set().context("cannot drop the agent's capabilities")
}

pub fn supervise(folder: &Path) -> Result<()> {
    let folder = Folder(folder.to_owned());
    let started = start(&folder);
    let line = started.as_ref().map_or_else(|error| format!("{error:#}\n"), |_| format!("{STARTED}\n"));
    // The agent may have been killed, and the process must carry on without it.
    let _ = std::io::Write::write_all(&mut std::io::stdout(), line.as_bytes());
    let (mut run, copying) = started?;

    run.exit_code = wait_for_group(run.leader.pid, &folder);
    let _ = copying.recv_timeout(LAST_OUTPUT);
    folder.write_run(&run)
}

/// The receiver is disconnected once all output has been copied.
fn start(folder: &Folder) -> Result<(Run, mpsc::Receiver<()>)> {
    process::setsid().context("cannot leave the agent's session")?;
    process::set_child_subreaper(Some(process::getpid()))?;
    drop_capabilities()?;
    let recipe = folder.recipe()?.context("there is nothing to run")?;
    let (program, arguments) = recipe.cmd.split_first().context("there is no command")?;
    let log = Arc::new(Mutex::new(Writer::open(folder.clone())?));
    let _ = fs::remove_file(folder.stop_mark());

    let program = if program.contains('/') { recipe.workdir.join(program) } else { program.into() };
    let mut child = Command::new(&program)
        .args(arguments)
        .env_clear()
        .envs(&recipe.env)
        .current_dir(&recipe.workdir)
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .with_context(|| format!("cannot run {program:?} (check `cmd`)"))?;

    let (busy, copying) = mpsc::sync_channel(0);
    let copy = |mut pipe: Box<dyn Read + Send>, source| {
        let (log, busy) = (log.clone(), busy.clone());
        thread::spawn(move || {
            let mut buffer = vec![0; 16 << 10];
            while let Ok(length @ 1..) = pipe.read(&mut buffer) {
                // On a full disk lines are lost, but the process is not held up.
                let _ = lock(&log).append(source, &buffer[..length]);
            }
            drop(busy);
        });
    };
    copy(Box::new(child.stdout.take().context("no pipe")?), LogSource::Stdout);
    copy(Box::new(child.stderr.take().context("no pipe")?), LogSource::Stderr);

    let record = || {
        let identify = |pid| ProcessId::of(pid).context("cannot read /proc");
        let (supervisor, leader) = (identify(std::process::id())?, identify(child.id())?);
        let run = Run { supervisor, leader, started_at: jiff::Timestamp::now(), exit_code: None };
        folder.write_run(&run).map(|()| run)
    };
    let run = record().inspect_err(|_| signal_group(child.id(), Signal::KILL))?;
    Ok((run, copying))
}

/// Reaps the whole group, and returns how its leader ended.
fn wait_for_group(leader: u32, folder: &Folder) -> Option<i32> {
    let group = Pid::from_raw(leader.try_into().ok()?)?;
    let status = loop {
        match process::wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == group => break status,
            Ok(_) | Err(Errno::INTR) => {}
            Err(_) => return None,
        }
    };
    // As in a container, the rest go with the leader. During a stop they have until its timeout.
    if !folder.stop_mark().exists() {
        signal_group(leader, Signal::KILL);
    }
    while matches!(process::waitpgid(group, WaitOptions::empty()), Ok(_) | Err(Errno::INTR)) {}
    status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal))
}
