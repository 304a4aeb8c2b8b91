//! What word processors and web pages put in place of quotes, hyphens and spaces.

pub const REMARK: &str = "has a curly quote, long dash or special space, which counts as a letter";
pub const NOTE: &str = "has a curly quote, long dash or special space; retype it if that is a slip";

/// An apostrophe inside a word and a dash between words are prose, and pass.
pub fn are_in(text: &str) -> bool {
    let opens =
        |word: &str| word.starts_with(['“', '”', '„', '‘', '’', '–', '—']) && word.chars().count() > 1;
    text.contains(['\u{a0}', '\u{202f}', '\u{200b}', '\u{feff}']) || text.split([' ', '=', '[']).any(opens)
}
