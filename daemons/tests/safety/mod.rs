//! With default settings nothing leaks, and each user reaches only what they were given.

mod audit;
mod credentials;
mod hardening;
mod leaks;
mod limited;
mod limits;

use std::{fs, path::PathBuf};

use mcp_testkit::{Fleet, Ran};

use crate::members::last_word;

/// `words` are separated by spaces.
#[track_caller]
fn mcp(fleet: &Fleet, words: &str) -> Ran {
    fleet.mcp(&Vec::from_iter(words.split(' ')))
}

/// Someone who has logged in, with a folder of their own.
pub struct User {
    pub config: PathBuf,
}

impl User {
    /// `invite` follows `mcp user invite`, and begins with their name.
    pub fn invited(fleet: &Fleet, invite: &str) -> Self {
        let user = Self { config: fleet.home().join(invite.split(' ').next().unwrap()).join("mcp.toml") };
        user.mcp(fleet, &format!("login {}", last_word(mcp(fleet, &format!("user invite {invite}"))))).ok();
        user
    }

    #[track_caller]
    fn mcp(&self, fleet: &Fleet, words: &str) -> Ran {
        mcp(fleet, &format!("-c {} {words}", self.config.display()))
    }

    pub fn token_file(&self) -> String {
        self.config.with_extension("token").to_str().unwrap().into()
    }

    /// Whether they may.
    fn set_secret(&self, fleet: &Fleet, name: &str) -> bool {
        let mut command = fleet.command("mcp");
        command
            .arg("-c")
            .arg(&self.config)
            .args(["secret", "set", name])
            .stdin(fs::File::open(&self.config).unwrap());
        command.output().unwrap().status.success()
    }

    fn define(&self, service: &str, rest: &str) {
        let file = self.config.with_file_name(format!("services/{service}.toml"));
        fs::write(file, format!("name = '{service}'\n{rest}")).unwrap();
    }

    /// All that the listings tell them of the fleet and of these services, refusals included.
    fn reads(&self, fleet: &Fleet, services: &[&str]) -> String {
        let general = "list,ps,top --since 1h,status,events --tail 9999,audit,alerts,node list,edge list,dns,secret list,snapshot list,\
                       route list -n hub,route list -n worker,route list -n edge,--direct ps,--direct status";
        let particular = |service| {
            ["status", "history", "why", "requests", "events", "audit", "snapshot list"]
                .map(|verb| format!("{verb} {service}"))
        };
        let commands = general.split(',').map(String::from).chain(services.iter().flat_map(particular));
        let said = |words: String| {
            let Ran { code, stdout, stderr, .. } = self.mcp(fleet, &words);
            assert_ne!(code, Some(2), "{words}: {stderr}");
            format!("$ {words}\n{stdout}{stderr}")
        };
        commands.flat_map(|words| [format!("{words} --json"), words]).map(said).collect()
    }
}

#[track_caller]
fn assert_lacks(text: &str, word: &str) {
    let found = Vec::from_iter(text.lines().filter(|line| line.to_lowercase().contains(word)));
    assert!(found.is_empty(), "{found:#?}");
}
