//! The real terminal: taking it over, and giving it back however the program ends.

mod abilities;
mod decode;
mod keyboard;
mod paint;

use std::{
    io::{self, Write},
    sync::atomic::{AtomicBool, Ordering},
};

pub use abilities::Abilities;
use crossterm::{
    clipboard::CopyToClipboard,
    execute,
    terminal::{disable_raw_mode, enable_raw_mode},
};
pub use keyboard::{Keyboard, until_hung_up};
use paint::Painter;
use ratatui::layout::Size;

use crate::view::Picture;

/// The alternate screen, no wrapping at the margin, and bracketed paste.
const ENTER: &str = "\x1b[?1049h\x1b[?7l\x1b[?2004h";
/// Buttons and the wheel only. Reports of motion would wake the console for nothing.
const MOUSE: &str = "\x1b[?1000h\x1b[?1006h";
const LEAVE: &str = "\x1b[0m\x1b[?1006l\x1b[?1000l\x1b[?2004l\x1b[?7h\x1b[?25h\x1b[?1049l";

/// Static, because the panic hook must know too.
static IS_TAKEN: AtomicBool = AtomicBool::new(false);

fn send(text: &str) -> io::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(text.as_bytes())?;
    out.flush()
}

/// Leaves the terminal as it was found. A terminal that has hung up is past caring.
pub fn release() {
    if IS_TAKEN.swap(false, Ordering::SeqCst) {
        let _ = send(LEAVE);
        let _ = disable_raw_mode();
    }
}

pub fn size() -> Size {
    let size = rustix::termios::tcgetwinsize(io::stdout()).ok();
    // A serial line, or a terminal that nobody has sized, says zero.
    size.filter(|size| size.ws_col > 0 || size.ws_row > 0)
        .map_or(Size::new(80, 24), |it| Size::new(it.ws_col, it.ws_row))
}

pub struct Screen {
    painter: Painter,
    has_mouse: bool,
}

impl Screen {
    pub fn new(abilities: Abilities, has_mouse: bool) -> Self {
        Self { painter: Painter::new(abilities), has_mouse }
    }

    pub fn take(&mut self) -> io::Result<()> {
        enable_raw_mode()?;
        IS_TAKEN.store(true, Ordering::SeqCst);
        self.forget();
        send(&[ENTER, if self.has_mouse { MOUSE } else { "" }].concat())
    }

    /// The next picture is sent whole.
    pub fn forget(&mut self) {
        self.painter.forget();
    }

    pub fn show(&mut self, picture: Picture) -> io::Result<()> {
        send(&self.painter.paint(picture))
    }

    /// By OSC 52, which reaches the operator's own clipboard through SSH.
    pub fn copy(&self, text: &str) -> io::Result<()> {
        execute!(io::stdout(), CopyToClipboard::to_clipboard_from(text))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        release();
    }
}
