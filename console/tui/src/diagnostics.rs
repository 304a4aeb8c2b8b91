//! The console's own log, which goes to a file and never to the screen.

use anyhow::Result;
use mcp_client::workspace::config::state_folder;
use mcp_proto::files;
use tracing_appender::{
    non_blocking::{NonBlockingBuilder, WorkerGuard},
    rolling::{RollingFileAppender, Rotation},
};

const DAYS_KEPT: usize = 7;
const QUEUE: usize = 256;

/// Lines are written for as long as the guard lives.
pub fn start() -> Result<WorkerGuard> {
    let folder = state_folder()?.join("console");
    files::create_private_dir(&folder)?;
    let daily = RollingFileAppender::builder().rotation(Rotation::DAILY).max_log_files(DAYS_KEPT);
    let file = daily.filename_prefix("console").filename_suffix("log").build(folder)?;
    let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(QUEUE).finish(file);
    tracing_subscriber::fmt().with_writer(writer).with_ansi(false).init();
    Ok(guard)
}

/// A panic on any thread gives the terminal back, says its piece there, and ends the program.
pub fn end_on_panic() {
    let tell = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        crate::terminal::release();
        tracing::error!(%panic, "panicked");
        tell(panic);
        std::process::exit(101);
    }));
}

#[cfg(test)]
mod tests {
    use std::{env, process::Command};

    use mcp_testkit::Terminal;

    use crate::terminal::{Abilities, Screen};

    /// It runs itself again, in a terminal, to do the panicking.
    #[test]
    fn a_panic_on_any_thread_gives_the_terminal_back() {
        if env::var_os("PANIC_NOW").is_some() {
            super::end_on_panic();
            let mut screen = Screen::new(Abilities::detect(), true);
            screen.take().unwrap();
            let _ = std::thread::spawn(|| panic!("on purpose")).join();
            unreachable!("the hook ends the program");
        }
        let mut command = Command::new(env::current_exe().unwrap());
        command
            .args(["--nocapture", "a_panic_on_any_thread"])
            .env("PANIC_NOW", "1")
            .env("RUST_BACKTRACE", "0");
        let mut terminal = Terminal::start(&command, 80, 24);
        assert_eq!(terminal.until_exit(), 101);
        terminal.until_line(&["on purpose"]);
        assert!(terminal.is_cooked() && !terminal.screen().alternate_screen());
    }
}
