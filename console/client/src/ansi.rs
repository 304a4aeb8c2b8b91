//! Making a log line safe for a terminal. Its colours are kept, and everything else is text.

use mcp_proto::text::printable;

const TAB_WIDTH: usize = 4;
const LONGEST_COLOUR: usize = 64;

/// The length of the colour sequence (SGR) that `text` starts with.
fn colour_at(text: &str) -> Option<usize> {
    let parameters = text.strip_prefix("\x1b[")?.as_bytes();
    let length =
        parameters.iter().take(LONGEST_COLOUR).position(|byte| !matches!(byte, b'0'..=b'9' | b';'))?;
    (parameters[length] == b'm').then_some(length + 3)
}

fn clean(line: &[u8], keep_colours: bool) -> String {
    let line = String::from_utf8_lossy(line.strip_suffix(b"\r").unwrap_or(line));
    let mut safe = String::with_capacity(line.len());
    let mut rest = &*line;
    while let Some(special) = rest.find(['\x1b', '\t']) {
        safe += &printable(&rest[..special]);
        rest = &rest[special..];
        let length = match colour_at(rest) {
            Some(length) => {
                safe += if keep_colours { &rest[..length] } else { "" };
                length
            }
            None if rest.starts_with('\t') => {
                safe.extend([' '; TAB_WIDTH]);
                1
            }
            None => {
                safe += &printable(&rest[..1]);
                1
            }
        };
        rest = &rest[length..];
    }
    safe + &printable(rest)
}

/// Nothing in the result is obeyed by a terminal but colour sequences.
pub fn with_colours(line: &[u8]) -> String {
    clean(line, true)
}

pub fn without_colours(line: &[u8]) -> String {
    clean(line, false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn colours_pass_and_every_other_control_is_text() {
        let line = b"\x1b[1;31mred\x1b[0m\x1b[2J\x1b]0;title\x07\ta\rb\0\xff\r";
        let tail = "^[[2J^[]0;title^G    a^Mb^@\u{fffd}";
        assert_eq!(with_colours(line), format!("\x1b[1;31mred\x1b[0m{tail}"));
        assert_eq!(without_colours(line), format!("red{tail}"));
        assert_eq!(with_colours(b"\x1b[31"), "^[[31");
    }
}
