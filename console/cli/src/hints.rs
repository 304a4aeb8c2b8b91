//! Advice for a command line that was refused, where the slip is a common one.

use std::path::Path;

use clap::{
    CommandFactory,
    error::{ContextKind, ContextValue, ErrorKind},
};

use crate::arguments::Arguments;

pub const PUSH_ORDER: &str = "the order is `mcp push FILE SERVICE [PATH]`";

/// The words that are neither an option nor the configuration file.
fn plain_words() -> Vec<String> {
    let all = Vec::from_iter(std::env::args_os().map(|word| word.to_string_lossy().into_owned()));
    let is_plain =
        |pair: &&[String]| !["-c", "--config"].contains(&pair[0].as_str()) && !pair[1].starts_with('-');
    all.windows(2).filter(is_plain).map(|pair| pair[1].clone()).collect()
}

/// For `restore`, `mcp snapshot restore`.
fn longer_forms(verb: &str) -> Option<String> {
    let root = Arguments::command();
    let nouns = root.get_subcommands().filter(|noun| noun.find_subcommand(verb).is_some());
    let forms = Vec::from_iter(nouns.map(|noun| format!("`mcp {} {verb}`", noun.get_name())));
    (!forms.is_empty()).then(|| format!("did you mean {}?", forms.join(" or ")))
}

fn advice(error: &clap::Error, words: &[&str]) -> Option<String> {
    let value = error.get(ContextKind::InvalidValue).map(ToString::to_string).unwrap_or_default();
    let is_about_service =
        error.get(ContextKind::InvalidArg).is_some_and(|it| it.to_string().contains("SERVICE"));
    match (error.kind(), words) {
        (ErrorKind::InvalidSubcommand, ["secret", "get" | "show" | "read" | "cat" | "export", ..]) => {
            Some("a secret cannot be read back; `mcp secret list` shows which are set".into())
        }
        (ErrorKind::InvalidSubcommand, [verb, ..])
            if Arguments::command().find_subcommand(verb).is_none() =>
        {
            longer_forms(verb)
        }
        (ErrorKind::UnknownArgument, ["exec", ..]) => {
            Some("the command goes after `--`, as in `mcp exec wiki -- ls /data`".into())
        }
        (ErrorKind::ValueValidation, _) if !is_about_service => None,
        (ErrorKind::ValueValidation, ["push", ..]) => Some(PUSH_ORDER.into()),
        (ErrorKind::ValueValidation, ["pull", ..]) => {
            Some("the order is `mcp pull SERVICE PATH [FILE]`".into())
        }
        (ErrorKind::ValueValidation, [verb @ ("deploy" | "plan"), ..]) if value.ends_with(".toml") => {
            let service = Path::new(&value).file_stem()?.to_str()?;
            let line = shlex::try_join(["mcp", verb, service, "-f", &value]).ok()?;
            Some(format!("a file goes after -f, as in `{}`", mcp_proto::text::printable(&line)))
        }
        _ => None,
    }
}

/// The advice takes the place of guesses that go by spelling alone.
pub fn add_to(mut error: clap::Error) -> clap::Error {
    let words = plain_words();
    if let Some(advice) = advice(&error, &Vec::from_iter(words.iter().map(String::as_str))) {
        error.remove(ContextKind::SuggestedSubcommand);
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![advice.into()]));
    }
    error
}
