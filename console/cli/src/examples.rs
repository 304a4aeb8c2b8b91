//! The examples in the help and in the manual are held to what `mcp` accepts.

use std::{
    fs,
    path::{Path, PathBuf},
};

use clap::{Command, CommandFactory, error::ErrorKind};
use mcp_client::workspace::config::OperatorConfig;
use mcp_definition::Definition;

use crate::arguments::Arguments;

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn pages() -> Vec<(String, String)> {
    let docs = fs::read_dir(root().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages =
        docs.chain([root().join("README.md")]).filter(|it| it.extension().is_some_and(|it| it == "md"));
    pages.map(|it| (it.file_name().unwrap().display().to_string(), fs::read_to_string(it).unwrap())).collect()
}

fn blocks<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    page.split("```")
        .skip(1)
        .step_by(2)
        .filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

/// Every command that can be run, with the words that lead to it.
fn commands(path: &str, command: &Command) -> Vec<(String, Command)> {
    let inner = command.get_subcommands().filter(|it| !it.is_hide_set());
    let mut all = Vec::from_iter(inner.flat_map(|it| commands(&format!("{path} {}", it.get_name()), it)));
    all.extend((!command.is_subcommand_required_set()).then(|| (path.to_owned(), command.clone())));
    all
}

/// The `mcp` commands in some lines of shell, each up to its redirection.
fn invocations(script: &str) -> Vec<Vec<String>> {
    let script = script.replace("\\\n", " ");
    let substituted = script.split("$(").skip(1).filter_map(|rest| rest.split(')').next());
    let mut found = Vec::new();
    for line in script.lines().chain(substituted).filter(|line| line.contains("mcp ")) {
        let words =
            shlex::split(line.trim().trim_start_matches("$ ")).unwrap_or_else(|| panic!("quotes: {line}"));
        for command in words.split(|word| ["|", "&&", "||", ";"].contains(&word.as_str())) {
            let is_argument = |word: &&String| !word.trim_start_matches('2').starts_with(['<', '>']);
            let words = Vec::from_iter(command.iter().take_while(is_argument).cloned());
            found.extend(words.first().is_some_and(|program| program == "mcp").then_some(words));
        }
    }
    found
}

fn refusal(words: &[String]) -> Option<String> {
    let error = Arguments::command().try_get_matches_from(words).err()?;
    (error.kind() != ErrorKind::DisplayHelp).then(|| format!("{}: {error}", words.join(" ")))
}

/// Of a synopsis such as `mcp logs S [-f]`: a subcommand or an option that does not exist.
fn unknown_word(synopsis: &str) -> Option<&str> {
    let mut root = Arguments::command();
    root.build();
    let mut command = &root;
    for word in synopsis.split([' ', '[', ']', '/']).skip(1).take_while(|word| *word != "--") {
        let has_option = |it: &clap::Arg| {
            it.get_long().is_some_and(|long| word.split('=').next() == Some(&format!("--{long}")))
                || it.get_short().is_some_and(|short| word == format!("-{short}"))
        };
        let first = word.split(['\\', '|']).next().unwrap_or(word);
        match command.find_subcommand(first) {
            Some(inner) => command = inner,
            None if word.len() > 1 && word.starts_with('-') && !command.get_arguments().any(has_option) => {
                return Some(word);
            }
            None if command.is_subcommand_required_set() && word.starts_with(char::is_lowercase) => {
                return Some(word);
            }
            None => {}
        }
    }
    None
}

#[test]
fn every_command_has_an_example_that_parses_and_a_place_in_the_manual() {
    let (manual, mut faults) = (fs::read_to_string(root().join("docs/commands.md")).unwrap(), Vec::new());
    for (path, command) in commands("mcp", &Arguments::command()) {
        let help = command.get_after_long_help().or(command.get_after_help()).map(ToString::to_string);
        let examples = invocations(&help.unwrap_or_default());
        faults.extend(examples.is_empty().then(|| format!("{path} has no example in its help")));
        faults.extend(examples.iter().filter_map(|words| refusal(words)));
        faults.extend((!manual.contains(&path)).then(|| format!("{path} is not in commands.md")));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn the_command_lines_in_the_manual_parse() {
    let (mut count, mut faults) = (0, Vec::new());
    for (name, page) in pages() {
        for words in blocks(&page, "sh").flat_map(invocations) {
            count += 1;
            let line = words.join(" ");
            let fault = match line.contains(" [-") {
                true => unknown_word(&line).map(|word| format!("{word} in {line}")),
                false => refusal(&words),
            };
            faults.extend(fault.map(|fault| format!("{name}: {fault}")));
        }
        let spans = page.split("```").step_by(2).flat_map(|prose| prose.split('`').skip(1).step_by(2));
        for synopsis in spans.filter(|span| span.starts_with("mcp ")).map(|span| span.replace('\n', " ")) {
            count += 1;
            faults.extend(unknown_word(&synopsis).map(|word| format!("{name}: {word} in `{synopsis}`")));
        }
    }
    assert!(count > 50 && faults.is_empty(), "of {count}:\n{}", faults.join("\n"));
    assert_eq!(["mcp node lsit", "mcp ps [--jsno]"].map(unknown_word), [Some("lsit"), Some("--jsno")]);
}

/// A block that shows only some keys is given the rest.
fn completed(block: &str, table: &toml::Table) -> String {
    let named = table.get("snapshot").and_then(|snapshot| snapshot.get("component")?.as_str());
    let component = format!("[[components]]\nname = '{}'\nimage = 'example'\n", named.unwrap_or("example"));
    let name = if table.contains_key("name") { "" } else { "name = 'example'\n" };
    match (block.contains("[[components]]"), table.contains_key("components")) {
        (true, _) => format!("{name}{block}"),
        (false, true) => format!("{name}{component}{block}"),
        (false, false) => format!("{name}{block}\n{component}"),
    }
}

fn check_definition(text: &str, file: &Path) -> Result<(), String> {
    let table: toml::Table = text.parse().map_err(|error| format!("{error}"))?;
    let components = table["components"].as_array().into_iter().flatten();
    for source in components.filter_map(|it| it.get("files")?.as_table()).flat_map(|it| it.values()) {
        let source = file.with_file_name(source.as_str().unwrap().trim_end_matches('/'));
        mcp_proto::files::write_atomically(&source, "", 0o644).unwrap();
    }
    let warnings = Definition::parse(file, text).map_err(|invalid| invalid.to_string())?.warnings;
    warnings.first().map_or(Ok(()), |warning| Err(warning.to_string()))
}

#[test]
fn the_definitions_and_configurations_in_the_manual_load() {
    let (mut definitions, mut configurations, mut faults) = (0, 0, Vec::new());
    let operators = serde_json::to_value(OperatorConfig::default()).unwrap();
    for (name, page) in pages() {
        for block in blocks(&page, "toml") {
            let folder = tempfile::tempdir().unwrap();
            let file = folder.path().join("example.toml");
            let table: toml::Table = block.parse().unwrap_or_else(|error| panic!("{name}: {error}"));
            let builds = table.get("build").is_some_and(|build| build.get("images").is_some());
            if builds || ["name", "components", "snapshot"].iter().any(|key| table.contains_key(*key)) {
                definitions += 1;
                faults.extend(
                    check_definition(&completed(block, &table), &file)
                        .err()
                        .map(|it| format!("{name}: {it}")),
                );
            } else if table.keys().all(|key| operators.get(key).is_some()) {
                configurations += 1;
                fs::write(&file, block).unwrap();
                faults.extend(
                    OperatorConfig::load(&file).unwrap().warnings.iter().map(|it| format!("{name}: {it}")),
                );
            }
        }
    }
    assert!(definitions >= 3 && configurations >= 2 && faults.is_empty(), "{}", faults.join("\n"));
}
