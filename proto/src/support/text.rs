//! Text for people: suggestions, and other people's words made safe for a terminal.

use std::{borrow::Cow, error::Error};

/// The candidate that `typed` most plausibly meant.
pub fn nearest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    candidates
        .into_iter()
        .map(|candidate| (strsim::damerau_levenshtein(&typed, candidate), candidate))
        .filter(|(distance, candidate)| {
            *distance <= candidate.len().div_ceil(3) || (typed.len() > 2 && typed.starts_with(candidate))
        })
        .min()
        .map(|(_, candidate)| candidate)
}

/// `did you mean "x"?` if a candidate is near, else `otherwise`.
pub fn suggest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>, otherwise: &str) -> String {
    nearest(typed, candidates).map_or_else(|| otherwise.to_owned(), |near| format!("did you mean {near:?}?"))
}

/// Characters that a terminal would obey, or that reorder the text around them.
pub fn is_unprintable(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// One line with nothing in it that a terminal would obey.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unprintable) {
        return Cow::Borrowed(text);
    }
    let mut line = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\t' | '\n' => line.push(' '),
            '\0'..='\x1f' | '\x7f' => line.extend(['^', char::from(character as u8 ^ 0x40)]),
            _ if is_unprintable(character) => line.push(char::REPLACEMENT_CHARACTER),
            _ => line.push(character),
        }
    }
    Cow::Owned(line)
}

/// As [`printable`], keeping line breaks.
pub fn printable_lines(text: &str) -> String {
    text.lines().map(printable).collect::<Vec<_>>().join("\n")
}

/// An error and its causes on one line, leaving out causes that a library already quoted.
pub fn chain(error: &(dyn Error + 'static)) -> String {
    let mut line = String::new();
    for cause in std::iter::successors(Some(error), |error| (*error).source()) {
        let text = cause.to_string();
        if !line.contains(&text) {
            line += if line.is_empty() { "" } else { ": " };
            line += &text;
        }
    }
    line
}

/// Of a command's first word, what may be shown. A whole command line is often typed as one word, secrets and all.
pub fn program(word: &str) -> &str {
    word.split([' ', '=', ':']).next().unwrap_or(word)
}
#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plausible_slip_gets_a_suggestion() {
        let keys = ["image", "volumes", "env", "cmd"];
        assert_eq!(nearest("imgae", keys), Some("image"));
        assert_eq!(nearest("Volume", keys), Some("volumes"));
        assert_eq!(nearest("environment", keys), Some("env"));
        assert_eq!(nearest("replicas", keys), None);
    }

    #[test]
    fn control_characters_are_shown_not_obeyed() {
        assert_eq!(printable("a\x1b[2J\r\0\tb\u{9b}\u{202e}"), "a^[[2J^M^@ b\u{fffd}\u{fffd}");
        assert_eq!(printable("日本 é"), "日本 é");
    }
}
