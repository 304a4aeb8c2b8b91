//! Freezing processes that have no control group to be frozen by.

use std::{fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use mcp_proto::pid::ProcessStat;
use rustix::{
    io::Errno,
    process::{Pid, Signal, kill_process},
};
use tokio::time::{Instant, sleep};

/// A parent in `vfork` can't stop while its child is stopped, so after this long all are let go for a moment.
const TRY_AFRESH_AFTER: Duration = Duration::from_secs(2);

pub enum Family {
    Group(u32),
    /// As the link in `/proc` names it.
    PidNamespace(PathBuf),
}

fn numbers_in(folder: &str) -> impl Iterator<Item = u32> + use<> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

fn namespace_of(pid: u32) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{pid}/ns/pid")).ok()
}

fn is_stopped(pid: u32) -> bool {
    numbers_in(&format!("/proc/{pid}/task")).filter_map(ProcessStat::of).all(|thread| thread.is_stopped)
}

fn signal(pid: u32, signal: Signal) -> Result<()> {
    match pid.try_into().ok().and_then(Pid::from_raw).map(|pid| kill_process(pid, signal)) {
        None | Some(Err(Errno::SRCH)) => Ok(()),
        Some(sent) => sent.with_context(|| format!("cannot signal process {pid}")),
    }
}

impl Family {
    /// `None` if that is the agent's own.
    pub fn namespace_of(pid: u32) -> Option<Self> {
        namespace_of(pid)
            .filter(|theirs| Some(theirs) != namespace_of(std::process::id()).as_ref())
            .map(Self::PidNamespace)
    }

    fn members(&self) -> impl Iterator<Item = u32> {
        numbers_in("/proc").filter(move |pid| match self {
            Self::Group(leader) => ProcessStat::of(*pid).is_some_and(|stat| stat.group == *leader),
            Self::PidNamespace(link) => namespace_of(*pid).as_ref() == Some(link),
        })
    }

    pub fn is_frozen(&self) -> bool {
        self.members().all(is_stopped)
    }

    /// A signal is not taken at once, and a process may have a child meanwhile, so it takes two quiet looks.
    pub async fn freeze(&self) -> Result<()> {
        let (mut since, mut quiet_looks) = (Instant::now(), 0);
        while quiet_looks < 2 {
            let running = Vec::from_iter(self.members().filter(|pid| !is_stopped(*pid)));
            quiet_looks = if running.is_empty() { quiet_looks + 1 } else { 0 };
            running.into_iter().try_for_each(|pid| signal(pid, Signal::STOP))?;
            if since.elapsed() > TRY_AFRESH_AFTER {
                (since, quiet_looks) = (Instant::now(), 0);
                self.thaw()?;
            }
            sleep(Duration::from_millis(2)).await;
        }
        Ok(())
    }

    pub fn thaw(&self) -> Result<()> {
        // One that can't be signalled must not leave the others stopped.
        Vec::from_iter(self.members().map(|pid| signal(pid, Signal::CONT))).into_iter().collect()
    }
}
