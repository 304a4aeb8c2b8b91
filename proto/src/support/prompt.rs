//! Reading one line from the terminal, unseen, and leaving none of a longer paste for the shell.

use std::io::{self, Write};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::retry_on_intr,
    termios::{self, OptionalActions, Termios},
};

/// A paste may come in pieces, over a slow link.
const PASTE_GAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 300_000_000 };

const CTRL_C: u8 = 0x03;
const CTRL_D: u8 = 0x04;
const CTRL_H: u8 = 0x08;
const CTRL_U: u8 = 0x15;
const DELETE: u8 = 0x7f;

pub enum Typed {
    Line(Vec<u8>),
    SeveralLines,
    Abandoned,
}

/// Holds the terminal's own settings, and restores them when dropped.
struct Unseen(Termios);

impl Drop for Unseen {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Flush, &self.0);
        let _ = writeln!(io::stderr());
    }
}

/// Unbuffered, so that `poll` tells the truth.
fn next_byte() -> io::Result<Option<u8>> {
    let mut byte = [0];
    let count = retry_on_intr(|| rustix::io::read(io::stdin(), &mut byte))?;
    Ok((count > 0).then_some(byte[0]))
}

/// Whether there was more than line ends.
fn swallow_the_rest() -> io::Result<bool> {
    let (stdin, mut has_text) = (io::stdin(), false);
    while retry_on_intr(|| poll(&mut [PollFd::new(&stdin, PollFlags::IN)], Some(&PASTE_GAP)))? > 0
        && let Some(byte) = next_byte()?
    {
        has_text |= !b"\r\n".contains(&byte);
    }
    Ok(has_text)
}

pub fn read(prompt: &str) -> io::Result<Typed> {
    let unseen = Unseen(termios::tcgetattr(io::stdin())?);
    // Raw, since the terminal's own editing would cut a long line short, and hold back an unfinished one.
    let mut raw = unseen.0.clone();
    raw.make_raw();
    termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
    write!(io::stderr(), "{prompt}")?;
    let mut line = Vec::new();
    loop {
        match next_byte()? {
            None | Some(CTRL_C | CTRL_D) => return swallow_the_rest().map(|_| Typed::Abandoned),
            Some(b'\r' | b'\n') if swallow_the_rest()? => return Ok(Typed::SeveralLines),
            Some(b'\r' | b'\n') => return Ok(Typed::Line(line)),
            Some(CTRL_U) => line.clear(),
            Some(CTRL_H | DELETE) => {
                let starts_character = |byte: &u8| byte & 0xc0 != 0x80;
                line.truncate(line.iter().rposition(starts_character).unwrap_or(0));
            }
            Some(byte) => line.push(byte),
        }
    }
}
