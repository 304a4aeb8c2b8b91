//! Telling the frames of a stack trace from other output.

use std::sync::LazyLock;

use regex::Regex;

/// As Java, JavaScript, .NET, Python, Ruby, Rust, Go and PHP write them.
static FRAME: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let indented =
        r#"at \S|File ".+", line [0-9]|from \S+:[0-9]+:in |[0-9]+: +(?:0x|<?[a-z_]+::)|\.\.\. [0-9]+ more"#;
    Regex::new(&format!(r"^(?: +(?:{indented})|goroutine [0-9]+ \[|#[0-9]+ /)")).ok()
});
/// What comes between frames: a line of source, or one of Go's functions.
static BETWEEN: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r"^(?: +\S|created by |\S+\(.*\)$|#[0-9]+ )").ok());

/// `is_within`: the line before was one.
pub fn is_frame(text: &str, is_within: bool) -> bool {
    let matches = |pattern: &Option<Regex>| pattern.as_ref().is_some_and(|it| it.is_match(text));
    text.starts_with([' ', 'g', '#']) && matches(&FRAME) || is_within && matches(&BETWEEN)
}
