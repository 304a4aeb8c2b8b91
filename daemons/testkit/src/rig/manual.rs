//! Follows docs/fleet.md, so that the manual is what is tested.

use std::fs;

use super::{Machine, Rig, repository};

const INVITE: &str = "mcp1-";
const INSTALL_AGENT: &str = "/usr/share/metacircular/install-agent\n";

impl Rig {
    /// Runs each shell block under a heading where its first line says, and returns what the last one printed. The
    /// invites that one block prints take the place of `mcp1-…` in those that follow, in order.
    #[track_caller]
    pub fn follow(&self, heading: &str, machines: &[&Machine]) -> String {
        self.follow_with("", heading, machines)
    }

    /// The same, with `options` for `install-agent` wherever the manual gives it none.
    #[track_caller]
    pub fn follow_with(&self, options: &str, heading: &str, machines: &[&Machine]) -> String {
        let manual = self.wiring.readdress(&fs::read_to_string(repository().join("docs/fleet.md")).unwrap());
        let manual = manual.replace(INSTALL_AGENT, &format!("{} {options}\n", INSTALL_AGENT.trim()));
        let section = manual.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
        let (mut invites, mut printed) = (Vec::<String>::new(), String::new());
        for block in section.split("```sh\n").skip(1) {
            let (place, script) = block.split_once("```").unwrap().0.split_once('\n').unwrap();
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
