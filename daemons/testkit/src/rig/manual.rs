//! Follows the manual, so that the manual is what is tested.

use std::fs;

use super::{Machine, Rig, repository};

const INVITE: &str = "mcp1-";
const INSTALL_AGENT: &str = "/usr/share/metacircular/install-agent\n";

impl Rig {
    /// The code blocks in this language under a heading of a page in docs/, with the rig's addresses.
    #[track_caller]
    pub fn blocks(&self, page: &str, heading: &str, language: &str) -> Vec<String> {
        let manual =
            self.wiring.readdress(&fs::read_to_string(repository().join("docs").join(page)).unwrap());
        let section = manual.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
        let fence = format!("```{language}\n");
        let blocks = section.split(&fence).skip(1);
        blocks.map(|block| block.split_once("```").unwrap().0.trim_start().to_owned()).collect()
    }

    /// Runs the shell blocks under a heading of docs/fleet.md.
    #[track_caller]
    pub fn follow(&self, heading: &str, machines: &[&Machine]) -> String {
        self.follow_with("", heading, machines)
    }

    /// The same, with `options` for `install-agent` wherever the manual gives it none.
    #[track_caller]
    pub fn follow_with(&self, options: &str, heading: &str, machines: &[&Machine]) -> String {
        let with_options = format!("{} {options}\n", INSTALL_AGENT.trim());
        let blocks = self.blocks("fleet.md", heading, "sh").into_iter();
        self.run_blocks(&Vec::from_iter(blocks.map(|it| it.replace(INSTALL_AGENT, &with_options))), machines)
    }

    /// Runs each where its first line says, and returns what the last one printed. The invites that one block prints
    /// take the place of `mcp1-…` in those that follow, in order.
    #[track_caller]
    pub fn run_blocks(&self, blocks: &[String], machines: &[&Machine]) -> String {
        let (mut invites, mut printed) = (Vec::<String>::new(), String::new());
        for block in blocks {
            let (place, script) = block.split_once('\n').unwrap();
            let mut script = script.to_owned();
            if script.contains("mcp1-…") {
                script = script.replace("mcp1-…", &invites.remove(0));
            }
            let ran = match place.strip_prefix("# As root on ") {
                Some(name) => machines.iter().find(|machine| machine.name == name).unwrap().sh(&script),
                None if place == "# On your machine" => self.sh(&script),
                None => panic!("this block does not say where it runs: {block}"),
            };
            assert_eq!(ran.code, Some(0), "{place}\n{script}\n{}\n{}", ran.stdout, ran.stderr);
            printed = ran.stdout;
            invites
                .extend(printed.split_whitespace().filter(|word| word.starts_with(INVITE)).map(Into::into));
        }
        printed
    }
}
