//! Reading the terminal. It is read only while someone awaits a key, so lending it out needs no pause.

use std::{io, os::fd::AsFd, time::Duration};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    termios::{QueueSelector, tcflush},
};
use tokio::{
    net::unix::pipe::Receiver,
    time::{Instant, sleep, timeout_at},
};

use super::decode::Decoder;
use crate::event::Input;

/// The rest of a sequence follows its first byte sooner than this, and nobody notices Escape so late.
const ESCAPE_PATIENCE: Duration = Duration::from_millis(25);
const HANG_UP_POLL: Duration = Duration::from_millis(200);

fn readiness() -> PollFlags {
    let stdin = io::stdin();
    let mut watched = [PollFd::new(&stdin, PollFlags::IN)];
    poll(&mut watched, Some(&Timespec::default())).map_or(PollFlags::empty(), |_| watched[0].revents())
}

/// For while another program reads the terminal, and SIGHUP may never come.
pub async fn until_hung_up() {
    while !readiness().intersects(PollFlags::HUP | PollFlags::ERR) {
        sleep(HANG_UP_POLL).await;
    }
}

pub struct Keyboard {
    /// Not a pipe, but this is tokio's safe way to wait on a descriptor.
    stdin: Receiver,
    decoder: Decoder,
    last_read: Instant,
}

impl Keyboard {
    pub fn new() -> io::Result<Self> {
        let stdin = Receiver::from_owned_fd_unchecked(io::stdin().as_fd().try_clone_to_owned()?)?;
        Ok(Self { stdin, decoder: Decoder::default(), last_read: Instant::now() })
    }

    /// `None`: the terminal has hung up. Cancelling it loses nothing.
    pub async fn next(&mut self) -> Option<Input> {
        loop {
            if let Some(input) = self.decoder.next() {
                return Some(input);
            }
            if !self.decoder.is_undecided() {
                self.read().await?;
            } else if let Ok(read) = timeout_at(self.last_read + ESCAPE_PATIENCE, self.read()).await {
                read?;
            } else if let Some(input) = self.decoder.decide() {
                return Some(input);
            }
        }
    }

    /// What came together with the last input.
    pub fn rest(&mut self) -> Option<Input> {
        self.decoder.next()
    }

    /// What was typed for an editor or a shell must not reach the console as commands.
    pub fn discard(&mut self) {
        self.decoder = Decoder::default();
        let _ = tcflush(&self.stdin, QueueSelector::IFlush);
    }

    async fn read(&mut self) -> Option<()> {
        // The descriptor is shared with the shell and so stays blocking: it is read only when that can't block.
        while readiness().is_empty() {
            self.stdin.readable().await.ok()?;
            let _ = self.stdin.try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
        }
        let mut bytes = [0; 4096];
        match rustix::io::read(&self.stdin, &mut bytes) {
            Ok(length @ 1..) => self.decoder.feed(&bytes[..length]),
            Err(rustix::io::Errno::INTR | rustix::io::Errno::AGAIN) => {}
            Ok(0) | Err(_) => return None,
        }
        self.last_read = Instant::now();
        Some(())
    }
}
