//! From the terminal's bytes to keys, clicks and pastes.
//!
//! Crossterm's reader is not used: it spins for ever on a terminal that has hung up, can lose a key that
//! arrives together with a resize, and cannot be paused while another program has the terminal.

use crossterm::event::KeyCode;
use ratatui::layout::Position;

use crate::{event::Input, keymap::Key};

const ESCAPE: u8 = 0x1b;
const PASTE_START: &[u8] = b"\x1b[200~";
const PASTE_END: &[u8] = b"\x1b[201~";
/// More of a paste than any prompt would take is dropped.
const LONGEST_PASTE: usize = 4096;
const LONGEST_SEQUENCE: usize = 32;

#[derive(Default)]
pub struct Decoder {
    pending: Vec<u8>,
}

/// How many bytes were used, and what they meant, if anything. `None`: more are to come.
type Decoded = Option<(usize, Option<Input>)>;

fn key(code: KeyCode) -> Option<Input> {
    Some(Input::Key(Key::Plain(code)))
}

impl Decoder {
    pub fn feed(&mut self, bytes: &[u8]) {
        self.pending.extend(bytes);
    }

    pub fn next(&mut self) -> Option<Input> {
        loop {
            let (length, input) = match self.pending.as_slice() {
                [] => None,
                bytes if bytes.starts_with(PASTE_START) => self.paste(),
                [ESCAPE] | [ESCAPE, b'O'] => None,
                [ESCAPE, b'[', rest @ ..] => sequence(rest).map(|(length, input)| (length + 2, input)),
                [ESCAPE, b'O', last, ..] => Some((3, lettered(*last))),
                // Alt with a key, which is bound to nothing.
                [ESCAPE, rest @ ..] if !rest.starts_with(&[ESCAPE]) => {
                    character(rest).map(|(length, _)| (length + 1, None))
                }
                bytes => character(bytes),
            }?;
            self.pending.drain(..length);
            if input.is_some() {
                return input;
            }
        }
    }

    /// Whether what is left may be the Escape key, or else the start of a sequence.
    pub fn is_undecided(&self) -> bool {
        matches!(self.pending[..], [ESCAPE] | [ESCAPE, b'O' | b'['])
    }

    /// Nothing more came, so it was the key, or Alt with one.
    pub fn decide(&mut self) -> Option<Input> {
        key(KeyCode::Esc).filter(|_| std::mem::take(&mut self.pending) == [ESCAPE])
    }

    fn paste(&mut self) -> Decoded {
        let Some(end) = self.pending.windows(PASTE_END.len()).position(|bytes| bytes == PASTE_END) else {
            let excess_end = self.pending.len().saturating_sub(PASTE_END.len());
            self.pending.drain(LONGEST_PASTE.min(excess_end)..excess_end);
            return None;
        };
        let text = String::from_utf8_lossy(&self.pending[PASTE_START.len()..end]).into_owned();
        Some((end + PASTE_END.len(), Some(Input::Paste(text))))
    }
}

fn character(bytes: &[u8]) -> Decoded {
    let input = match *bytes.first()? {
        ESCAPE => key(KeyCode::Esc),
        b'\r' | b'\n' => key(KeyCode::Enter),
        b'\t' => key(KeyCode::Tab),
        0x08 | 0x7f => key(KeyCode::Backspace),
        control @ 1..=26 => Some(Input::Key(Key::Control(char::from(b'a' + control - 1)))),
        _ => {
            let chunk = bytes[..bytes.len().min(4)].utf8_chunks().next()?;
            let Some(character) = chunk.valid().chars().next() else {
                return str::from_utf8(bytes).err()?.error_len().map(|length| (length, None));
            };
            return Some((
                character.len_utf8(),
                key(KeyCode::Char(character)).filter(|_| !character.is_control()),
            ));
        }
    };
    Some((1, input))
}

/// What follows `ESC [`.
fn sequence(bytes: &[u8]) -> Decoded {
    // The Linux console's first five function keys.
    if let [b'[', rest @ ..] = bytes {
        return rest.first().map(|last| (2, key(KeyCode::F(last.wrapping_sub(b'@')))));
    }
    let Some(end) = bytes.iter().position(|byte| !(0x20..0x40).contains(byte)) else {
        return (bytes.len() > LONGEST_SEQUENCE).then_some((bytes.len(), None));
    };
    let parameters = String::from_utf8_lossy(&bytes[..end]);
    let numbers: Vec<u16> =
        parameters.trim_start_matches('<').split(';').filter_map(|it| it.parse().ok()).collect();
    let input = match (bytes[end], numbers.as_slice()) {
        (..0x20, _) => return Some((end, None)),
        // The oldest form of mouse report, whose three bytes must not pass for keys.
        (b'M', []) => return (bytes.len() > end + 3).then_some((end + 4, None)),
        (b'M', &[button, x, y]) => mouse(button, Position::new(x.saturating_sub(1), y.saturating_sub(1))),
        (b'~', &[number, ..]) => numbered(number),
        (last, _) => lettered(last),
    };
    Some((end + 1, input))
}

fn mouse(button: u16, position: Position) -> Option<Input> {
    match button {
        0 => Some(Input::Click(position)),
        64 => Some(Input::Wheel(position, -1)),
        65 => Some(Input::Wheel(position, 1)),
        _ => None,
    }
}

fn lettered(last: u8) -> Option<Input> {
    key(match last {
        b'A' => KeyCode::Up,
        b'B' => KeyCode::Down,
        b'C' => KeyCode::Right,
        b'D' => KeyCode::Left,
        b'H' => KeyCode::Home,
        b'F' => KeyCode::End,
        b'Z' => KeyCode::BackTab,
        b'P'..=b'S' => KeyCode::F(last - b'O'),
        _ => return None,
    })
}

fn numbered(number: u16) -> Option<Input> {
    key(match u8::try_from(number).ok()? {
        1 | 7 => KeyCode::Home,
        3 => KeyCode::Delete,
        4 | 8 => KeyCode::End,
        5 => KeyCode::PageUp,
        6 => KeyCode::PageDown,
        number @ 11..=15 => KeyCode::F(number - 10),
        number @ 17..=21 => KeyCode::F(number - 11),
        number @ 23..=24 => KeyCode::F(number - 12),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decoded(bytes: &[u8], at_a_time: usize) -> Vec<Input> {
        let (mut decoder, mut inputs) = (Decoder::default(), Vec::new());
        for chunk in bytes.chunks(at_a_time) {
            decoder.feed(chunk);
            inputs.extend(std::iter::from_fn(|| decoder.next()));
        }
        inputs
    }

    fn keys(names: &str) -> Vec<Input> {
        names.split(' ').map(|name| Input::Key(name.parse().unwrap())).collect()
    }

    #[test]
    fn keys_are_the_same_however_their_bytes_are_split() {
        let bytes = "j日\r\x13\x1b[A\x1bOB\x1b[6~\x1b[1;5C\x1b[15~\x1b[Z\x1b\x1bsq".as_bytes();
        for at_a_time in 1..bytes.len() {
            assert_eq!(
                decoded(bytes, at_a_time),
                keys("j 日 enter ctrl-s up down pgdn right f5 shift-tab esc q")
            );
        }
    }

    #[test]
    fn reports_and_broken_bytes_are_not_keys() {
        assert_eq!(decoded(b"\x1b[?62;4c\x1b[<0;3;4m\x1b[Msyq\xff\xe6k", 3), keys("k"));
        assert_eq!(decoded(b"\x1b[<0;3;4M", 1), [Input::Click(Position::new(2, 3))]);
    }

    #[test]
    fn a_paste_of_any_length_is_one_input() {
        let bytes = [PASTE_START, "sy\r".repeat(100_000).as_bytes(), PASTE_END, b"q"].concat();
        let inputs = decoded(&bytes, 1000);
        assert!(matches!(&inputs[0], Input::Paste(text) if text.len() < 2 * LONGEST_PASTE));
        assert_eq!(inputs[1..], keys("q"));
    }
}
