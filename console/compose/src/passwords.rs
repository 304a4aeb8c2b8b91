//! Telling which values should be secrets.

const ENDINGS: [&str; 8] =
    ["PASSWORD", "PASSWD", "PASSPHRASE", "SECRET", "TOKEN", "APIKEY", "CREDENTIALS", "SALT"];
const WORDS: [&str; 4] = ["PASS", "PWD", "PW", "KEY"];
/// With one of these last, the variable is about a password and does not hold one.
const ABOUT: [&str; 10] = ["FILE", "PATH", "DIR", "URL", "ID", "NAME", "LENGTH", "TTL", "TIMEOUT", "ENABLED"];
const SWITCHES: [&str; 9] = ["", "0", "1", "true", "false", "yes", "no", "on", "off"];

pub fn is_password(name: &str, value: &str) -> bool {
    let upper = name.to_ascii_uppercase();
    let words: Vec<_> = upper.split(|it: char| !it.is_ascii_alphabetic()).collect();
    let is_named =
        words.iter().any(|word| WORDS.contains(word) || ENDINGS.iter().any(|it| word.ends_with(it)))
            && !words.last().is_some_and(|last| ABOUT.contains(last))
            && !words.contains(&"PUBLIC");
    let is_plain = SWITCHES.contains(&&*value.to_ascii_lowercase()) || value.starts_with("/run/secrets/");
    (is_named && !is_plain) || holds_password(value)
}

/// As in `postgres://app:hunter2@db` and `Server=db;Password=hunter2`.
fn holds_password(value: &str) -> bool {
    let in_address = value.split("://").skip(1).any(|rest| {
        let user = rest.split('/').next().and_then(|authority| authority.rsplit_once('@'));
        user.and_then(|(user, _)| user.split_once(':')).is_some_and(|(_, password)| !password.is_empty())
    });
    let is_assigned = value
        .to_ascii_lowercase()
        .split("password=")
        .skip(1)
        .any(|it| !it.trim_start_matches('"').starts_with('$'));
    in_address || is_assigned || value.contains("PRIVATE KEY-----")
}

/// Whether a command has one, such as `--requirepass hunter2`.
pub fn has_password(arguments: &[String]) -> bool {
    let words: Vec<_> = arguments.iter().flat_map(|argument| argument.split_whitespace()).collect();
    words.iter().enumerate().any(|(index, word)| {
        let (option, value) = word.split_once('=').unwrap_or((word, words.get(index + 1).unwrap_or(&"")));
        let is_option = option.starts_with("--") && !value.starts_with(['-', '$', '/']);
        (is_option && is_password(&option.replace("requirepass", "pass"), value)) || holds_password(word)
    })
}
