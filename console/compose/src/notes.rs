//! What the operator should know or do. Notes that say the same are told together, the gravest first.

use std::collections::{BTreeMap, BTreeSet};

use crate::writer::comment;

/// Of the subjects of one note, how many a summary names.
const NAMED: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Weight {
    /// The stack is not likely to work until it is seen to.
    Blocking,
    /// It works, and not quite as under compose or as the file means it to.
    Change,
    /// It is as under compose, or of no effect.
    Remark,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Note {
    pub weight: Weight,
    pub file: String,
    pub line: usize,
    /// Such as `web.ports`. Empty for a whole file.
    pub subject: String,
    /// Lines after the first are for this subject alone, as in a shell: commands, and comments after #.
    pub message: String,
}

impl Note {
    fn text(&self) -> &str {
        self.message.lines().next().unwrap_or_default()
    }
}

#[derive(Default)]
pub struct Notes(BTreeSet<Note>);

/// Notes of one weight and text, in the file's order.
struct Group<'a> {
    first: &'a Note,
    subjects: Vec<&'a str>,
    commands: BTreeSet<&'a str>,
    reasons: BTreeSet<&'a str>,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Detail {
    None,
    Commands,
    All,
}

impl Group<'_> {
    fn told(&self, most: usize, detail: Detail) -> String {
        let (named, others) = self.subjects.split_at(self.subjects.len().min(most));
        let mut text = named.join(", ");
        text.extend((!others.is_empty()).then(|| format!(" and {} more", others.len())));
        text.extend([if text.is_empty() { "" } else { ": " }, self.first.text()]);
        let commands = self.commands.iter().filter(|_| detail >= Detail::Commands);
        text.extend(
            commands
                .chain(self.reasons.iter().filter(|_| detail == Detail::All))
                .flat_map(|command| ["\n", command]),
        );
        text
    }

    fn placed(&self, most: usize, detail: Detail) -> String {
        let Note { file, line, .. } = self.first;
        format!("  {file}:{line}: {}\n", self.told(most, detail).replace('\n', "\n      "))
    }

    fn heading(&self) -> &'static str {
        if self.first.weight == Weight::Blocking { "To do before it works:\n" } else { "Worth knowing:\n" }
    }
}

impl Notes {
    /// Adds them, and returns those that are new as comments. `within` is the subject that goes without saying.
    pub(crate) fn add(&mut self, notes: BTreeSet<Note>, within: &str) -> String {
        let mut new = Self::default();
        for note in notes.into_iter().filter(|note| self.0.insert(note.clone())) {
            let rest = note.subject.strip_prefix(within).filter(|it| it.is_empty() || it.starts_with('.'));
            let subject = rest.map_or(&*note.subject, |rest| rest.trim_start_matches('.')).into();
            new.0.insert(Note { subject, ..note });
        }
        let mark = |group: &Group| if group.first.weight == Weight::Blocking { "TODO: " } else { "" };
        new.groups()
            .iter()
            .map(|it| comment(&format!("{}{}", mark(it), it.told(usize::MAX, Detail::All))))
            .collect()
    }

    fn groups(&self) -> Vec<Group<'_>> {
        let (mut groups, mut seen) = (BTreeMap::new(), BTreeSet::new());
        for note in &self.0 {
            let new = || Group {
                first: note,
                subjects: Vec::new(),
                commands: BTreeSet::new(),
                reasons: BTreeSet::new(),
            };
            let group = groups.entry((note.weight, note.text())).or_insert_with(new);
            if !note.subject.is_empty() && seen.insert((note.text(), &note.subject)) {
                group.subjects.push(&note.subject);
            }
            for line in note.message.lines().skip(1) {
                if line.starts_with('#') { &mut group.reasons } else { &mut group.commands }.insert(line);
            }
        }
        let mut groups = Vec::from_iter(groups.into_values());
        groups.sort_by_key(|group| group.first);
        groups
    }

    /// Those that stop the stack from working. The definition has the rest.
    pub fn headlines(&self) -> String {
        let (groups, is_blocking) = (self.groups(), |group: &&Group| group.first.weight == Weight::Blocking);
        let mut lines = Vec::from_iter(
            groups.iter().filter(is_blocking).map(|group| group.told(NAMED, Detail::Commands)),
        );
        lines.extend(
            (!lines.is_empty())
                .then(|| "Each is marked TODO in the definition, among the other notes.".into()),
        );
        lines.join("\n")
    }

    /// Every note, with all its subjects and commands.
    pub fn in_full(&self) -> String {
        let groups = self.groups();
        let section = |groups: &[Group]| {
            let notes = groups.iter().map(|group| group.placed(usize::MAX, Detail::All));
            groups
                .first()
                .map(|first| first.heading().to_owned())
                .into_iter()
                .chain(notes)
                .collect::<String>()
        };
        groups.chunk_by(|a, b| a.heading() == b.heading()).map(section).collect()
    }

    /// As many as fit on a screen of this size, and how many of each kind do not.
    pub fn summary(&self, columns: usize, rows: usize) -> String {
        let height =
            |text: &str| text.lines().map(|it| it.chars().count().div_ceil(columns.max(1))).sum::<usize>();
        let (groups, mut text, mut heading) = (self.groups(), String::new(), "");
        let blocking = || groups.iter().filter(|it| it.first.weight == Weight::Blocking);
        // Commands may push out only what is merely worth knowing.
        let has_room =
            blocking().map(|it| height(&it.placed(NAMED, Detail::Commands))).sum::<usize>() + 4 <= rows;
        for (index, group) in groups.iter().enumerate() {
            let above = if group.heading() == heading { "" } else { group.heading() };
            let detail = if has_room && group.first.weight == Weight::Blocking {
                Detail::Commands
            } else {
                Detail::None
            };
            let form = above.to_owned() + &group.placed(NAMED, detail);
            // The last rows are for the count of the rest, and for the prompt.
            if height(&text) + height(&form) + 3 > rows {
                let rest = &groups[index..];
                let blocking = rest.iter().filter(|it| it.first.weight == Weight::Blocking).count();
                let grave =
                    if blocking > 0 { format!(", {blocking} of them to do first,") } else { String::new() };
                return format!(
                    "{text}{} more{grave} are in the definition's comments; --all-notes prints all.\n",
                    rest.len()
                );
            }
            text += &form;
            heading = group.heading();
        }
        text
    }
}
