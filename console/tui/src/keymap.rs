//! Keys, their names, and the commands that they are bound to.

use std::{collections::BTreeMap, fmt, str::FromStr};

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use mcp_client::workspace::config::{Keys, UserCommand};
use mcp_proto::text::suggest;

use crate::commands::{Command, Scope, actions};

const NAMES: [(&str, KeyCode); 15] = [
    ("space", KeyCode::Char(' ')),
    ("enter", KeyCode::Enter),
    ("esc", KeyCode::Esc),
    ("tab", KeyCode::Tab),
    ("shift-tab", KeyCode::BackTab),
    ("backspace", KeyCode::Backspace),
    ("delete", KeyCode::Delete),
    ("up", KeyCode::Up),
    ("down", KeyCode::Down),
    ("left", KeyCode::Left),
    ("right", KeyCode::Right),
    ("home", KeyCode::Home),
    ("end", KeyCode::End),
    ("pgup", KeyCode::PageUp),
    ("pgdn", KeyCode::PageDown),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Key {
    Plain(KeyCode),
    /// A lower-case letter.
    Control(char),
}

impl From<Key> for KeyEvent {
    fn from(key: Key) -> Self {
        match key {
            Key::Plain(code) => code.into(),
            Key::Control(letter) => Self::new(KeyCode::Char(letter), KeyModifiers::CONTROL),
        }
    }
}

impl FromStr for Key {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.to_ascii_lowercase();
        let character = || Some(Self::Plain(KeyCode::Char(text.parse().ok()?)));
        let named = || NAMES.iter().find(|(name, _)| *name == lower).map(|(_, code)| Self::Plain(*code));
        let function = || {
            let number = lower.strip_prefix('f')?.parse().ok().filter(|number| (1..=12).contains(number))?;
            Some(Self::Plain(KeyCode::F(number)))
        };
        // A terminal sends the four left out as backspace, tab and enter.
        let is_distinct = |letter: &char| letter.is_ascii_lowercase() && !"hijm".contains(*letter);
        let control = || lower.strip_prefix("ctrl-")?.parse().ok().filter(is_distinct).map(Self::Control);
        character().or_else(named).or_else(function).or_else(control).ok_or_else(|| {
            format!("{text:?} is not a key; write a character, or a name such as ctrl-d, f5, enter or pgdn")
        })
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Control(letter) => write!(f, "ctrl-{letter}"),
            Self::Plain(code) => match NAMES.iter().find(|(_, named)| named == code) {
                Some((name, _)) => f.write_str(name),
                None => code.fmt(f),
            },
        }
    }
}

#[derive(Debug, Clone)]
pub struct Keymap(Vec<(Key, Command)>);

impl Keymap {
    /// The table's keys with the operator's in their place, and what is wrong with the latter.
    pub fn new(rebound: &BTreeMap<String, Keys>) -> (Self, Vec<String>) {
        let own = actions().flat_map(|action| {
            action.keys.split(' ').filter_map(|key| Some((key.parse().ok()?, action.command)))
        });
        let mut keymap = Self(own.collect());
        let mistakes = rebound.iter().filter_map(|(name, keys)| {
            keymap.rebind(name, keys).err().map(|mistake| format!("[console.keys] {name}: {mistake}"))
        });
        let mistakes = mistakes.collect();
        (keymap, mistakes)
    }

    fn rebind(&mut self, name: &str, keys: &Keys) -> Result<(), String> {
        let Some(command) = actions().find(|action| action.name == name).map(|action| action.command) else {
            let hint = suggest(name, actions().map(|action| action.name), "the help lists their names");
            return Err(format!("there is no such action; {hint}"));
        };
        let keys = match keys {
            Keys::One(key) => std::slice::from_ref(key),
            Keys::Several(keys) => keys,
        };
        let keys = keys.iter().map(|key| key.parse()).collect::<Result<Vec<Key>, _>>()?;
        self.0.retain(|(key, bound)| {
            *bound != command && !(keys.contains(key) && bound.scope() == command.scope())
        });
        self.0.extend(keys.into_iter().map(|key| (key, command)));
        Ok(())
    }

    /// Gives the operator's own commands their keys, and returns what is wrong with those.
    pub fn bind_user_commands(&mut self, commands: &[UserCommand]) -> Vec<String> {
        let mut bind = |index, UserCommand { name, key, .. }: &UserCommand| {
            if actions().any(|action| action.name == name) {
                return Err("an action has that name; choose another".to_owned());
            }
            let Some(key) = key.as_ref().map(|key| key.parse()).transpose()? else { return Ok(()) };
            self.0.retain(|(bound, command)| *bound != key || command.scope() != Scope::Anywhere);
            self.0.push((key, Command::User(index)));
            Ok(())
        };
        let mistakes = commands.iter().enumerate().filter_map(|(index, command)| {
            Some(format!("[[console.commands]] {}: {}", command.name, bind(index, command).err()?))
        });
        mistakes.collect()
    }

    pub fn command(&self, key: Key, scope: Scope) -> Option<Command> {
        let bound = self.0.iter().filter(|(bound, _)| *bound == key).map(|(_, command)| *command);
        bound
            .filter(|command| [Scope::Anywhere, scope].contains(&command.scope()))
            .max_by_key(|command| command.scope())
    }

    pub fn keys(&self, command: Command) -> impl Iterator<Item = Key> {
        self.0.iter().filter(move |(_, bound)| *bound == command).map(|(key, _)| *key)
    }

    /// What to tell the operator to type: its first key or, if it has none, its command line.
    pub fn label(&self, command: Command) -> String {
        self.keys(command).next().map_or_else(|| format!(":{}", command.name()), |key| key.to_string())
    }
}

#[cfg(test)]
mod tests {
    use mcp_proto::v1::OperationKind;

    use super::*;

    #[test]
    fn every_key_in_the_table_runs_its_own_action() {
        let (keymap, _) = Keymap::new(&BTreeMap::new());
        for action in actions() {
            for name in action.keys.split_whitespace() {
                let key: Key = name.parse().unwrap();
                assert_eq!(key.to_string(), name);
                assert_eq!(keymap.command(key, action.command.scope()), Some(action.command));
            }
        }
    }

    #[test]
    fn a_rebound_key_leaves_its_old_action_and_a_mistake_changes_nothing() {
        let rebound = [("deploy", "s"), ("restrat", "R"), ("quit", "hyper-q")];
        let (keymap, mistakes) =
            Keymap::new(&rebound.map(|(name, key)| (name.into(), Keys::One(key.into()))).into());
        let command = |key: &str| keymap.command(key.parse().unwrap(), Scope::Anywhere);
        assert_eq!(
            ["s", "d", "q"].map(command),
            [Some(Command::Operate(OperationKind::Deploy)), None, Some(Command::Quit)]
        );
        assert_eq!(keymap.label(Command::Operate(OperationKind::Stop)), ":stop");
        assert!(mistakes[0].contains("is not a key") && mistakes[1].ends_with("did you mean \"restart\"?"));
    }
}
