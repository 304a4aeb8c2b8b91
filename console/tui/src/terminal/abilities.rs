//! What the terminal can show, judged from the environment. It is never asked, since it may not answer.

use crate::theme::Depth;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Abilities {
    pub depth: Depth,
    pub has_unicode: bool,
}

impl Abilities {
    pub fn detect() -> Self {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Self {
        let set =
            |name: &str| variable(name).filter(|value| !value.is_empty()).map(|value| value.to_lowercase());
        let term = set("TERM").unwrap_or_default();
        let depth = if set("NO_COLOR").is_some()
            || term == "dumb"
            || term.starts_with("vt") && !term.starts_with("vte")
        {
            Depth::None
        } else if matches!(set("COLORTERM").as_deref(), Some("truecolor" | "24bit"))
            || term.ends_with("direct")
        {
            Depth::Full
        } else if ["256", "kitty", "alacritty", "foot", "wezterm", "ghostty"]
            .iter()
            .any(|it| term.contains(it))
        {
            Depth::Indexed
        } else {
            Depth::Sixteen
        };
        let locale = ["LC_ALL", "LC_CTYPE", "LANG"].into_iter().find_map(set).unwrap_or_default();
        Self { depth, has_unicode: locale.contains("utf-8") || locale.contains("utf8") }
    }
}

/// What stands for a character where there is only ASCII.
pub fn in_ascii(character: char) -> char {
    match character {
        ' '..='~' => character,
        '─' | '·' => '-',
        '│' | '├' => '|',
        '╭' | '╮' | '╰' | '╯' | '✓' => '+',
        '└' => '`',
        '●' => '*',
        '○' => 'o',
        '◐' | '…' => '~',
        '▲' => '!',
        '✕' => 'x',
        '▶' | '▸' | '→' => '>',
        '←' => '<',
        '↑' => '^',
        '↓' => 'v',
        '▁' => '_',
        '▂' | '▃' | '┄' => '.',
        '▄' | '▅' => ':',
        '▆' | '▇' | '█' | '━' => '#',
        _ => '?',
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detected(variables: &[(&str, &str)]) -> (Depth, bool) {
        let value =
            |name: &str| variables.iter().find(|(it, _)| *it == name).map(|(_, value)| value.to_string());
        let abilities = Abilities::from_variables(value);
        (abilities.depth, abilities.has_unicode)
    }

    #[test]
    fn only_what_the_environment_promises_is_used() {
        assert_eq!(detected(&[("TERM", "unheard-of")]), (Depth::Sixteen, false));
        assert_eq!(detected(&[("TERM", "tmux-256color"), ("LANG", "de_DE.utf8")]), (Depth::Indexed, true));
        assert_eq!(detected(&[("COLORTERM", "truecolor"), ("NO_COLOR", "")]), (Depth::Full, false));
        assert_eq!(
            detected(&[("NO_COLOR", "1"), ("LC_ALL", "C"), ("LANG", "C.UTF-8")]),
            (Depth::None, false)
        );
    }
}
