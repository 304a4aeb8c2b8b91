//! Running a command beside a process: in its folder, with its environment.

use std::{
    ffi::OsString,
    future::ready,
    io,
    os::{
        fd::OwnedFd,
        unix::process::{CommandExt, ExitStatusExt},
    },
    path::Path,
    process::{ExitStatus, Stdio},
};

use anyhow::{Context, Result};
use futures_util::{FutureExt, Stream, StreamExt, stream};
use mcp_proto::v1::{TerminalSize, exec_output::Output};
use rustix::{
    process::Signal,
    pty::{self, OpenptFlags},
    termios::{self, Winsize},
};
use tokio::{io::AsyncRead, net::unix::pipe, process::Child};
use tokio_util::{io::ReaderStream, task::AbortOnDropHandle};

use super::{
    folder::Recipe,
    supervisor::{drop_capabilities, signal_group},
};
use crate::runtime::{Command, Session};

/// `mcp-agent attach -- CMD`: becomes the command, in a session of its own whose terminal is its
/// standard input, if that is one. This can't be done safely between a fork and an exec.
pub fn attach(cmd: &[OsString]) -> Result<()> {
    let (program, arguments) = cmd.split_first().context("there is no command")?;
    rustix::process::setsid()?;
    drop_capabilities()?;
    rustix::process::set_parent_process_death_signal(Some(Signal::HUP))?;
    let _ = rustix::process::ioctl_tiocsctty(io::stdin());
    let error = std::process::Command::new(program).args(arguments).exec();
    eprintln!("cannot run {program:?}: {error}");
    std::process::exit(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
}

/// What becomes of a command's processes when it is dropped.
#[derive(Clone, Copy)]
pub enum Ending {
    /// Unless it has ended.
    HangUp,
    /// Also what it has left running.
    KillAll,
}

struct Line {
    child: Child,
    group: Option<u32>,
    ending: Ending,
}

impl Line {
    fn new(child: Child, ending: Ending) -> Self {
        Self { group: child.id(), child, ending }
    }

    async fn wait(&mut self) -> io::Result<ExitStatus> {
        self.child.wait().await
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let (leader, signal) = match self.ending {
            Ending::HangUp => (self.child.id(), Signal::HUP),
            Ending::KillAll => (self.group, Signal::KILL),
        };
        leader.into_iter().for_each(|leader| signal_group(leader, signal));
    }
}

fn set_size(terminal: &OwnedFd, size: TerminalSize) -> io::Result<()> {
    let side = |cells: u32| cells.try_into().unwrap_or(u16::MAX);
    Ok(termios::tcsetwinsize(
        terminal,
        Winsize { ws_row: side(size.rows), ws_col: side(size.columns), ws_xpixel: 0, ws_ypixel: 0 },
    )?)
}

/// A terminal ends with an error, not with an empty read.
fn pieces(from: impl AsyncRead, wrap: fn(Vec<u8>) -> Output) -> impl Stream<Item = Result<Output>> {
    ReaderStream::with_capacity(from, 32 << 10)
        .filter_map(move |read| ready(read.ok().map(|bytes| Ok(wrap(bytes.into())))))
}

/// The wait begins at once, so that what the command leaves running is ended, and lets go of its output.
fn exit_code(mut line: Line) -> impl Stream<Item = Result<Output>> {
    let ended = AbortOnDropHandle::new(tokio::spawn(async move { line.wait().await }));
    stream::once(async move {
        let status = ended.await??;
        Ok(Output::ExitCode(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1)))
    })
}

/// Also returns the command's process, which leads its group.
pub fn start(
    agent: &Path,
    recipe: &Recipe,
    command: Command,
    ending: Ending,
) -> Result<(Session, Option<u32>)> {
    let mut child = tokio::process::Command::new(agent);
    child.args(["attach", "--"]).args(&command.cmd).current_dir(&recipe.workdir);
    child.env_clear().envs(&recipe.env).envs(command.term.map(|term| ("TERM", term)));
    let Some(size) = command.terminal else {
        let mut child = child.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
        let ((input, stdout), stderr) = pipes.context("no pipe")?;
        let output = stream::select(pieces(stdout, Output::Stdout), pieces(stderr, Output::Stderr));
        let leader = child.id();
        let output = output.chain(exit_code(Line::new(child, ending))).boxed();
        return Ok((
            Session { input: Box::new(input), output, resize: Box::new(|_| ready(()).boxed()) },
            leader,
        ));
    };

    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = pty::openpt(flags).context("cannot open a terminal")?;
    pty::unlockpt(&ours)?;
    let theirs = pty::ioctl_tiocgptpeer(&ours, flags)?;
    set_size(&ours, size)?;
    rustix::io::ioctl_fionbio(&ours, true)?;
    let line = Line::new(
        child.stdin(theirs.try_clone()?).stdout(theirs.try_clone()?).stderr(theirs).spawn()?,
        ending,
    );
    let output = pieces(pipe::Receiver::from_owned_fd_unchecked(ours.try_clone()?)?, Output::Stdout);
    let leader = line.group;
    let session = Session {
        input: Box::new(pipe::Sender::from_owned_fd_unchecked(ours.try_clone()?)?),
        output: output.chain(exit_code(line)).boxed(),
        resize: Box::new(move |size| {
            let _ = set_size(&ours, size);
            ready(()).boxed()
        }),
    };
    Ok((session, leader))
}
