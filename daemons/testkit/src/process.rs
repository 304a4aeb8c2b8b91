//! Running programs.

use std::{
    fs,
    net::TcpListener,
    path::PathBuf,
    process::{Child, Command, Stdio},
    time::Duration,
};

use mcp_proto::pid::ProcessId;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use crate::{DEADLINE, until_within};

/// One of MCP's programs, as built for this test run.
pub fn program(name: &str) -> PathBuf {
    std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join(name)
}

pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid.try_into().unwrap()).unwrap(), signal).unwrap();
}

pub fn is_alive(pid: u32) -> bool {
    ProcessId::of(pid).is_some_and(|process| process.is_alive())
}

/// On 127.0.0.1.
pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

#[derive(Debug, Clone)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    /// Its output, if it succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self.stdout
    }

    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    /// It exited with 1 and one error message, which holds `cause`.
    #[track_caller]
    pub fn fails_with(self, cause: &str) -> Self {
        let errors = self.stderr.lines().filter(|line| line.starts_with("error: ")).count();
        assert!(
            self.code == Some(1) && errors == 1 && self.stderr.contains(cause),
            "wanted {cause:?}: {self:#?}"
        );
        self
    }
}

/// To its end, within the deadline.
#[track_caller]
pub fn run(command: &mut Command) -> Ran {
    Background::start(command).finish()
}

/// A program that runs beside the test, and is killed when dropped.
pub struct Background {
    child: Child,
    output: [NamedTempFile; 2],
}

impl Background {
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        let output = [NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap()];
        command.stdin(Stdio::null()).stdout(output[0].reopen().unwrap()).stderr(output[1].reopen().unwrap());
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        Self { child, output }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.output[0]).unwrap()).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.output[1]).unwrap()).into_owned()
    }

    #[track_caller]
    pub fn finish(self) -> Ran {
        self.finish_within(DEADLINE)
    }

    #[track_caller]
    pub fn finish_within(mut self, time: Duration) -> Ran {
        let (status, _) = until_within(
            time,
            || (self.child.try_wait().unwrap(), self.stderr()),
            |(status, _)| status.is_some(),
        );
        Ran { code: status.and_then(|status| status.code()), stdout: self.stdout(), stderr: self.stderr() }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
