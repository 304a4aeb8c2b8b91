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

    /// Sets up oak by hand, and elm and gate if they are given, as docs/fleet.md says. Returns the first page, as the
    /// last of them serves it.
    #[track_caller]
    pub fn set_up_by_hand(&self, machines: &[&Machine]) -> String {
        self.set_up_by_hand_with("", machines)
    }

    /// The same, with `options` for `install-agent` wherever the manual gives it none.
    #[track_caller]
    pub fn set_up_by_hand_with(&self, options: &str, machines: &[&Machine]) -> String {
        let with_options = format!("{} {options}\n", INSTALL_AGENT.trim());
        for heading in ["The first machine", "A worker and an edge"].into_iter().take(machines.len()) {
            let blocks = self.blocks("fleet.md", heading, "sh").into_iter();
            self.run_blocks(
                &Vec::from_iter(blocks.map(|it| it.replace(INSTALL_AGENT, &with_options))),
                machines,
            );
        }
        let hello = &self.blocks("fleet.md", "Three commands", "toml")[0];
        fs::write(self.config_dir().join("services/hello.toml"), hello).unwrap();
        let [oak, edge] = [0, machines.len() - 1].map(|it| machines[it].public_address().to_string());
        self.run_blocks(&[self.blocks("fleet.md", "A first page", "sh")[0].replace(&oak, &edge)], machines)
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
