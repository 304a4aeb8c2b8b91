//! A real program in a real pseudo-terminal, and the screen that its output makes.

use std::{
    fmt,
    io::{Read, Write},
    num::NonZeroU16,
    process::Command,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use portable_pty::{Child, CommandBuilder, MasterPty, PtySize, native_pty_system};

use crate::{DEADLINE, until, until_within};

struct Output {
    parser: vt100::Parser,
    bytes: Vec<u8>,
}

pub struct Terminal {
    child: Box<dyn Child + Send + Sync>,
    master: Box<dyn MasterPty + Send>,
    keyboard: Box<dyn Write + Send>,
    output: Arc<Mutex<Output>>,
}

/// Prints as it looks, in a failure.
struct Screen(String);

impl fmt::Debug for Screen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\n{}", self.0)
    }
}

fn side(cells: u16) -> NonZeroU16 {
    NonZeroU16::new(cells).unwrap_or(NonZeroU16::MIN)
}

fn size(cols: u16, rows: u16) -> PtySize {
    PtySize { rows, cols, pixel_width: 0, pixel_height: 0 }
}

impl Terminal {
    pub fn start(command: &Command, columns: u16, rows: u16) -> Self {
        let mut builder = CommandBuilder::new(command.get_program());
        builder.args(command.get_args());
        if let Some(folder) = command.get_current_dir() {
            builder.cwd(folder);
        }
        builder.env("TERM", "xterm-256color");
        builder.env("LANG", "C.UTF-8");
        ["LC_ALL", "LC_CTYPE", "NO_COLOR", "COLORTERM", "TMUX"]
            .iter()
            .for_each(|name| builder.env_remove(name));
        for (name, value) in command.get_envs() {
            match value {
                Some(value) => builder.env(name, value),
                None => builder.env_remove(name),
            }
        }
        let pair = native_pty_system().openpty(size(columns, rows)).unwrap();
        let child = pair.slave.spawn_command(builder).unwrap();

        let output = Arc::new(Mutex::new(Output {
            parser: vt100::Parser::new(side(rows), side(columns), 0),
            bytes: Vec::new(),
        }));
        let (mut reader, shown) = (pair.master.try_clone_reader().unwrap(), output.clone());
        thread::spawn(move || {
            let mut buffer = [0; 16 << 10];
            while let Ok(length @ 1..) = reader.read(&mut buffer) {
                let mut shown = shown.lock().unwrap();
                shown.parser.process(&buffer[..length]);
                shown.bytes.extend(&buffer[..length]);
            }
        });
        Self { child, keyboard: pair.master.take_writer().unwrap(), master: pair.master, output }
    }

    pub fn pid(&self) -> u32 {
        self.child.process_id().unwrap()
    }

    pub fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    pub fn resize(&self, columns: u16, rows: u16) {
        self.output.lock().unwrap().parser.screen_mut().set_size(side(rows), side(columns));
        self.master.resize(size(columns, rows)).unwrap();
    }

    pub fn screen(&self) -> vt100::Screen {
        self.output.lock().unwrap().parser.screen().clone()
    }

    pub fn text(&self) -> String {
        let screen = self.screen();
        screen.rows(0, screen.size().1.get()).collect::<Vec<_>>().join("\n")
    }

    /// All that the program has written.
    pub fn bytes(&self) -> Vec<u8> {
        self.output.lock().unwrap().bytes.clone()
    }

    #[track_caller]
    pub fn until(&self, is_wanted: impl Fn(&str) -> bool) -> String {
        until(|| Screen(self.text()), |screen| is_wanted(&screen.0)).0
    }

    /// Waits for one line that holds all of these.
    #[track_caller]
    pub fn until_line(&self, words: &[&str]) -> String {
        self.until_line_within(DEADLINE, words)
    }

    #[track_caller]
    pub fn until_line_within(&self, time: Duration, words: &[&str]) -> String {
        let has_all = |line: &str| words.iter().all(|word| line.contains(word));
        until_within(time, || Screen(self.text()), |screen| screen.0.lines().any(has_all)).0
    }

    /// Whether the terminal echoes and reads whole lines, as a shell expects to find it.
    pub fn is_cooked(&self) -> bool {
        let flags = format!("{:?}", self.master.get_termios().unwrap().local_flags);
        flags.contains("ICANON")
    }

    #[track_caller]
    pub fn until_exit(&mut self) -> u32 {
        until(|| (self.child.try_wait().unwrap(), Screen(self.text())), |(status, _)| status.is_some())
            .0
            .unwrap()
            .exit_code()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if self.child.try_wait().is_ok_and(|status| status.is_none()) {
            crate::signal(self.pid(), crate::Signal::KILL);
            let _ = self.child.wait();
        }
    }
}
