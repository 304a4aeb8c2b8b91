//! The signals that end the console.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Signals {
    hang_up: Signal,
    terminate: Signal,
    interrupt: Signal,
    quit: Signal,
}

impl Signals {
    pub fn catch() -> io::Result<Self> {
        Ok(Self {
            hang_up: signal(SignalKind::hangup())?,
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            quit: signal(SignalKind::quit())?,
        })
    }

    /// While an editor has the terminal, the signals that keys send are meant for it.
    pub async fn ended(&mut self, has_terminal: bool) {
        loop {
            let is_from_a_key = tokio::select! {
                _ = self.hang_up.recv() => false,
                _ = self.terminate.recv() => false,
                _ = self.interrupt.recv() => true,
                _ = self.quit.recv() => true,
            };
            if has_terminal || !is_from_a_key {
                return;
            }
        }
    }
}
