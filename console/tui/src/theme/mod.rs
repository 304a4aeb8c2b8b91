//! Themes. Views ask for a role, never for a colour.

mod colour;

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context, Result, anyhow, bail};
pub use colour::Depth;
use mcp_client::model::health::Health;
use mcp_proto::{
    files,
    text::{printable, suggest},
};
use ratatui::{
    style::{Color, Modifier, Style},
    text::Span,
};

pub const DEFAULT: &str = "terminal";
pub const COLOURLESS: &str = "mono";

/// Each comes after the one that it is based on.
const BUILT_IN: [(&str, &str); 6] = [
    (DEFAULT, include_str!("../../../../themes/terminal.toml")),
    ("dark", include_str!("../../../../themes/dark.toml")),
    ("light", include_str!("../../../../themes/light.toml")),
    ("high-contrast", include_str!("../../../../themes/high-contrast.toml")),
    ("colour-blind", include_str!("../../../../themes/colour-blind.toml")),
    (COLOURLESS, include_str!("../../../../themes/mono.toml")),
];

mcp_proto::keywords! {
    pub enum Role as "role" {
        Text = "text",
        Muted = "muted",
        Border = "border",
        Focus = "focus",
        Heading = "heading",
        Accent = "accent",
        Selected = "selected",
        Badge = "badge",
        Found = "found",
        Good = "good",
        Busy = "busy",
        Warning = "warning",
        Bad = "bad",
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Theme([Style; Role::ALL.len()]);

impl Theme {
    pub fn style(&self, role: Role) -> Style {
        self.0[role as usize]
    }

    /// Views make their text here, so that none of it can give the terminal an order.
    pub fn span(&self, role: Role, text: impl AsRef<str>) -> Span<'static> {
        // Plain text lies on whatever is behind it.
        let style = if role == Role::Text { Style::new() } else { self.style(role) };
        Span::styled(printable(text.as_ref()).into_owned(), style)
    }

    /// Keeps the selection visible where few colours would make it one with the background.
    fn fitted_to(mut self, depth: Depth) -> Self {
        let background = |role| self.style(role).bg.map(|colour| depth.reduce(colour));
        let is_pale_tint = depth == Depth::Sixteen && self.style(Role::Selected).fg.is_none();
        if is_pale_tint || background(Role::Selected) == background(Role::Text) {
            self.0[Role::Selected as usize] = Style::new().add_modifier(Modifier::REVERSED);
        }
        self
    }
}

fn colour(word: &str) -> Result<Color> {
    word.parse().map_err(|_| anyhow!("{word:?} is not a colour; write a name, 0 to 255 or #rrggbb"))
}

/// A fleet's name looks the same in every theme. Red is never picked, so that an operator can keep it for one.
pub fn fleet_style(title: &str, chosen: Option<&str>) -> Result<Style> {
    let palette = [Color::Green, Color::Yellow, Color::Blue, Color::Magenta, Color::Cyan];
    let picked = palette[title.bytes().map(usize::from).sum::<usize>() % palette.len()];
    Ok(Style::new().fg(chosen.map_or(Ok(picked), colour)?).add_modifier(Modifier::BOLD | Modifier::REVERSED))
}

/// Words such as `bold #ffffff on blue`.
fn parse_style(text: &str) -> Result<Style> {
    let (mut style, mut words) = (Style::new(), text.split_whitespace());
    while let Some(word) = words.next() {
        style = match word {
            "bold" => style.add_modifier(Modifier::BOLD),
            "dim" => style.add_modifier(Modifier::DIM),
            "italic" => style.add_modifier(Modifier::ITALIC),
            "underlined" => style.add_modifier(Modifier::UNDERLINED),
            "reversed" => style.add_modifier(Modifier::REVERSED),
            "on" => style.bg(colour(words.next().context("\"on\" needs a colour after it")?)?),
            _ => style.fg(colour(word)?),
        };
    }
    Ok(style)
}

#[derive(Debug, Clone)]
pub struct Themes {
    by_name: BTreeMap<String, Theme>,
    depth: Depth,
}

impl Themes {
    pub fn built_in(depth: Depth) -> Result<Self> {
        let mut themes = Self { by_name: BTreeMap::new(), depth };
        BUILT_IN.iter().try_for_each(|(name, text)| themes.add(name, text))?;
        Ok(themes)
    }

    /// Adds each `NAME.toml` in the folder, and returns what is wrong with those that it left out.
    pub fn add_folder(&mut self, folder: &Path) -> Vec<String> {
        let mut paths: Vec<_> =
            fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path()).collect();
        paths.sort();
        let add = |path: &Path| {
            let name = path.file_name()?.to_str()?.strip_suffix(".toml")?;
            let error = files::read_text(path).and_then(|text| self.add(name, &text)).err()?;
            Some(format!("{}: {error:#}", path.display()))
        };
        paths.iter().map(AsRef::as_ref).filter_map(add).collect()
    }

    /// A theme is a patch over its `base`.
    fn add(&mut self, name: &str, text: &str) -> Result<()> {
        let mut entries: BTreeMap<String, String> = toml::from_str(text)?;
        let mut theme = match entries.remove("base") {
            Some(base) => self.named(&base)?.clone(),
            None => self.by_name.get(DEFAULT).cloned().unwrap_or_default(),
        };
        for (role, style) in entries {
            theme.0[role.parse::<Role>()? as usize] = parse_style(&style).with_context(|| role.clone())?;
        }
        self.by_name.insert(name.to_owned(), theme);
        Ok(())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.by_name.keys().map(String::as_str)
    }

    fn named(&self, name: &str) -> Result<&Theme> {
        let Some(theme) = self.by_name.get(name) else {
            let all = format!("use one of: {}", Vec::from_iter(self.names()).join(", "));
            bail!("there is no theme {name:?}; {}", suggest(name, self.names(), &all));
        };
        Ok(theme)
    }

    /// As this terminal can show it.
    pub fn get(&self, name: &str) -> Result<Theme> {
        let asked_for = self.named(name)?;
        let theme = if self.depth == Depth::None { self.named(COLOURLESS)? } else { asked_for };
        Ok(theme.clone().fitted_to(self.depth))
    }
}

/// The colours of a verdict, which also has a glyph.
pub trait Coloured {
    fn role(self) -> Role;

    /// For words, which are coloured only when they call for attention.
    fn text_role(self) -> Role;
}

impl Coloured for Health {
    fn role(self) -> Role {
        match self {
            Self::Idle => Role::Muted,
            Self::Good => Role::Good,
            Self::Busy => Role::Busy,
            Self::Warning | Self::Unknown => Role::Warning,
            Self::Bad => Role::Bad,
        }
    }

    fn text_role(self) -> Role {
        if self.is_problem() { self.role() } else { Role::Text }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_theme_is_a_patch_over_its_base() {
        let mut themes = Themes::built_in(Depth::Full).unwrap();
        themes.add("mine", "base = 'dark'\nbad = 'underlined 208 on black'").unwrap();
        let (mine, dark) = (themes.get("mine").unwrap(), themes.get("dark").unwrap());
        assert_eq!(mine.style(Role::Good), dark.style(Role::Good));
        assert_eq!(mine.style(Role::Bad), Style::new().underlined().fg(Color::Indexed(208)).bg(Color::Black));
    }

    #[test]
    fn a_mistake_in_a_theme_names_its_role_and_the_fix() {
        let mut themes = Themes::built_in(Depth::Full).unwrap();
        let error = format!("{:#}", themes.add("mine", "bad = 'rouge'").unwrap_err());
        assert!(error.starts_with("bad: \"rouge\" is not a colour"), "{error}");
        assert!(themes.get("drak").unwrap_err().to_string().ends_with("did you mean \"dark\"?"));
    }

    #[test]
    fn every_role_of_every_theme_stays_legible_with_fewer_colours() {
        for depth in [Depth::Full, Depth::Indexed, Depth::Sixteen] {
            let themes = Themes::built_in(depth).unwrap();
            for name in themes.names() {
                let theme = themes.get(name).unwrap();
                for role in Role::ALL {
                    let style = theme.style(Role::Text).patch(theme.style(*role));
                    let [fg, bg] = [style.fg, style.bg].map(|colour| colour.map(|it| depth.reduce(it)));
                    assert!(fg.is_none() || fg != bg, "{name} {role} {depth:?}");
                }
            }
        }
    }
}
