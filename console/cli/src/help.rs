//! The commands in `mcp --help`, by job.

use std::fmt::Write;

use clap::{Command, CommandFactory, builder::StyledStr};

use crate::arguments::Arguments;

const GROUPS: [(&str, &str); 7] = [
    ("See what is going on", "status list ps top jobs logs requests events alerts why audit"),
    (
        "Change a service",
        "deploy plan set scale stop start restart rollback history cancel undeploy sync exec run",
    ),
    ("Definitions, images and secrets", "edit check service import adopt build secret"),
    ("Data", "snapshot aside migrate push pull purge"),
    ("Routes and names", "route edge dns forward maintenance"),
    ("Fleets, machines and people", "up node master upgrade login fleet user local"),
    ("This program", "completions man version"),
];

/// Clap has headings for options, and none for commands.
pub fn command() -> Command {
    let (command, mut template) =
        (Arguments::command(), StyledStr::from("{about-with-newline}\n{usage-heading} {usage}\n"));
    let (heading, literal) = (*command.get_styles().get_header(), *command.get_styles().get_literal());
    for (title, names) in GROUPS {
        let _ = writeln!(template, "\n{heading}{title}:{heading:#}");
        for (name, about) in
            names.split(' ').filter_map(|name| Some((name, command.find_subcommand(name)?.get_about()?)))
        {
            let _ = writeln!(template, "  {literal}{name:12}{literal:#} {about}");
        }
    }
    let _ = write!(template, "\n{heading}Options:{heading:#}\n{{options}}{{after-help}}");
    command.help_template(template)
}

#[cfg(test)]
#[test]
fn every_command_is_in_one_group() {
    let command = Arguments::command();
    let mut all =
        Vec::from_iter(command.get_subcommands().filter(|it| !it.is_hide_set()).map(Command::get_name));
    let mut grouped = Vec::from_iter(GROUPS.iter().flat_map(|(_, names)| names.split(' ')));
    all.sort();
    grouped.sort();
    assert_eq!(grouped, all);
}
