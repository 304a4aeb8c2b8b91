//! Running a command in a component, on this program's own standard streams.

use std::{
    io::{self, IsTerminal, Write},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
};

use anyhow::Context;
use mcp_proto::{
    names::{NodeName, Target, or_empty},
    v1::{ExecInput, ExecOutput, ExecStart, TerminalSize, exec_input::Input, exec_output::Output},
};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    termios::{self, OptionalActions, Termios},
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use crate::{Client, Error, Result, backend::Place};

/// How soon the reader of standard input notices that it is no longer wanted.
const INPUT_POLL: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

fn message(input: Input) -> ExecInput {
    ExecInput { input: Some(input) }
}

fn terminal_size() -> Option<TerminalSize> {
    let size = termios::tcgetwinsize(io::stdout()).ok()?;
    Some(TerminalSize { columns: size.ws_col.into(), rows: size.ws_row.into() })
}

/// Puts the terminal back as it was when dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> io::Result<Self> {
        let original = termios::tcgetattr(io::stdin())?;
        let mut raw = original.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Drain, &raw)?;
        Ok(Self(original))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

/// Forwards standard input until dropped. It never blocks in a read, so it can't swallow a key that was
/// meant for whoever has the terminal next.
struct Typing(Arc<AtomicBool>);

impl Typing {
    fn start(inputs: mpsc::Sender<ExecInput>) -> Self {
        let done = Arc::new(AtomicBool::new(false));
        let stop = done.clone();
        thread::spawn(move || {
            let (stdin, mut buffer) = (io::stdin(), vec![0; 32 << 10]);
            while !stop.load(Ordering::Relaxed) {
                let is_ready =
                    poll(&mut [PollFd::new(&stdin, PollFlags::IN)], Some(&INPUT_POLL)).is_ok_and(|n| n > 0);
                if is_ready && !stop.load(Ordering::Relaxed) {
                    let length = rustix::io::read(&stdin, &mut buffer).unwrap_or(0);
                    if inputs.blocking_send(message(Input::Stdin(buffer[..length].to_vec()))).is_err()
                        || length == 0
                    {
                        return;
                    }
                }
            }
        });
        Self(done)
    }
}

impl Drop for Typing {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// What a shell reports of a command that SIGPIPE ended.
const READER_LEFT: i32 = 141;

fn copy(mut to: impl Write, bytes: &[u8]) -> io::Result<()> {
    to.write_all(bytes).and_then(|()| to.flush())
}

fn start_of(target: &Target, node: Option<NodeName>, cmd: Vec<String>) -> ExecStart {
    ExecStart {
        service: target.service.to_string(),
        component: or_empty(target.component.as_ref()),
        node: or_empty(node.as_ref()),
        cmd,
        terminal: terminal_size().filter(|_| io::stdin().is_terminal()),
        term: std::env::var("TERM").unwrap_or_default(),
        caller: String::new(),
    }
}

impl Client {
    /// Runs `cmd`, or a shell if that is empty, and returns its exit status. It gets a terminal if
    /// standard input and output both are one. Nothing else may read standard input meanwhile.
    /// Dropping the future hangs up on the command and restores the terminal. `node` picks one of its copies.
    pub async fn exec(&self, target: &Target, node: Option<NodeName>, cmd: Vec<String>) -> Result<i32> {
        self.attach(Place::RunningInstance, start_of(target, node, cmd)).await
    }

    /// As [`Self::exec`], in an instance of its own. With no `cmd` it is the component's, and a scheduled component's
    /// run then goes on if the future is dropped.
    pub async fn run(&self, target: &Target, node: Option<NodeName>, cmd: Vec<String>) -> Result<i32> {
        let mut start = start_of(target, node, cmd);
        // Such a run takes no input, and Ctrl-C must still end the wait for it.
        if start.cmd.is_empty() && self.has_job(target).await? {
            start.terminal = None;
        }
        self.attach(Place::NewInstance, start).await
    }

    async fn has_job(&self, target: &Target) -> Result<bool> {
        let fleet = self.fleet().await?;
        Ok(fleet
            .services
            .get(&target.service)
            .is_some_and(|it| it.jobs().iter().any(|it| target.covers(&it.component.name))))
    }

    /// Returns once a run of the scheduled component has begun.
    pub async fn run_now(&self, target: &Target) -> Result<()> {
        let start = ExecStart { terminal: None, ..start_of(target, None, Vec::new()) };
        self.open(Place::NewInstance, &start).await.map(drop)
    }

    async fn open(
        &self,
        place: Place,
        start: &ExecStart,
    ) -> Result<(mpsc::Sender<ExecInput>, Streaming<ExecOutput>)> {
        let (inputs, queue) = mpsc::channel(4);
        inputs
            .try_send(message(Input::Start(start.clone())))
            .map_err(|error| Error::Local(error.to_string()))?;
        Ok((inputs, self.backend().exec(place, start, ReceiverStream::new(queue)).await?))
    }

    async fn attach(&self, place: Place, start: ExecStart) -> Result<i32> {
        let mut resized = signal(SignalKind::window_change()).context("cannot watch the terminal's size")?;
        let (terminal, (inputs, mut outputs)) = (start.terminal, self.open(place, &start).await?);

        let _raw = terminal.map(|_| RawMode::enter()).transpose().context("cannot take over the terminal")?;
        let _typing = Typing::start(inputs.clone());
        loop {
            let output = tokio::select! {
                output = outputs.message() => output.map_err(|status| self.failed(status))?,
                _ = resized.recv(), if terminal.is_some() => {
                    if let Some(size) = terminal_size() {
                        let _ = inputs.try_send(message(Input::Resize(size)));
                    }
                    continue;
                }
            };
            let copied = match output.ok_or_else(|| self.hung_up())?.output {
                Some(Output::Stdout(bytes)) => copy(io::stdout(), &bytes),
                Some(Output::Stderr(bytes)) => copy(io::stderr(), &bytes),
                Some(Output::ExitCode(code)) => return Ok(code),
                None => Ok(()),
            };
            match copied {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(READER_LEFT),
                copied => copied.context("cannot write the command's output")?,
            }
        }
    }
}
