//! A program in a 200×50 pseudo-terminal. Output is timed as it is read, so no polling adds to a figure.

use std::{
    io::{Read, Write},
    num::NonZeroU16,
    process::Command,
    sync::{Arc, Condvar, Mutex, PoisonError},
    thread,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use mcp_chassis::database::lock;
use portable_pty::{Child, CommandBuilder, PtySize, native_pty_system};

use crate::sampling::PATIENCE;

const COLUMNS: u16 = 200;
const ROWS: u16 = 50;
pub const ESCAPE: &str = "\x1b";

struct Shown {
    parser: vt100::Parser,
    bytes: usize,
    /// When the last of them was read.
    at: Instant,
}

impl Shown {
    fn text(&self) -> String {
        Vec::from_iter(self.parser.screen().rows(0, COLUMNS)).join("\n")
    }
}

pub struct Screen {
    pub launched: Instant,
    pub pid: u32,
    child: Box<dyn Child + Send + Sync>,
    keyboard: Box<dyn Write + Send>,
    shown: Arc<(Mutex<Shown>, Condvar)>,
}

/// Whether one line holds all of these.
pub fn has_line(text: &str, words: &[&str]) -> bool {
    text.lines().any(|line| words.iter().all(|word| line.contains(word)))
}

impl Screen {
    pub fn open(command: &Command) -> Result<Self> {
        let mut builder = CommandBuilder::new(command.get_program());
        builder.args(command.get_args());
        builder.env("TERM", "xterm-256color");
        command.get_envs().for_each(|(name, value)| value.into_iter().for_each(|it| builder.env(name, it)));
        let pair =
            native_pty_system().openpty(PtySize { rows: ROWS, cols: COLUMNS, ..PtySize::default() })?;
        let (mut reader, keyboard) = (pair.master.try_clone_reader()?, pair.master.take_writer()?);
        let parser = vt100::Parser::new(NonZeroU16::try_from(ROWS)?, NonZeroU16::try_from(COLUMNS)?, 0);

        let launched = Instant::now();
        let child = pair.slave.spawn_command(builder)?;
        let shown = Arc::new((Mutex::new(Shown { parser, bytes: 0, at: launched }), Condvar::new()));
        let shared = shown.clone();
        thread::spawn(move || {
            let mut buffer = vec![0; 64 << 10];
            while let Ok(length @ 1..) = reader.read(&mut buffer) {
                let (at, mut shown) = (Instant::now(), lock(&shared.0));
                shown.parser.process(&buffer[..length]);
                (shown.bytes, shown.at) = (shown.bytes + length, at);
                shared.1.notify_all();
            }
        });
        Ok(Self {
            launched,
            pid: child.process_id().context("it has no process id")?,
            child,
            keyboard,
            shown,
        })
    }

    /// Returns when they were pressed.
    pub fn press(&mut self, keys: &str) -> Result<Instant> {
        let now = Instant::now();
        self.keyboard.write_all(keys.as_bytes())?;
        Ok(now)
    }

    pub fn text(&self) -> String {
        lock(&self.shown.0).text()
    }

    /// How many the program has written.
    pub fn bytes(&self) -> usize {
        lock(&self.shown.0).bytes
    }

    /// Returns when the output arrived that was first seen to make it so.
    pub fn until(&self, what: &str, is_wanted: impl Fn(&str) -> bool) -> Result<Instant> {
        let waited =
            self.shown.1.wait_timeout_while(lock(&self.shown.0), PATIENCE, |it| !is_wanted(&it.text()));
        let (shown, wait) = waited.unwrap_or_else(PoisonError::into_inner);
        ensure!(!wait.timed_out(), "the screen never showed {what}:\n{}", shown.text());
        Ok(shown.at)
    }

    pub fn until_line(&self, words: &[&str]) -> Result<Instant> {
        self.until(&words.join(" and "), |text| has_line(text, words))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
