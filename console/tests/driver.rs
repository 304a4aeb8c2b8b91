//! What an operator does at the console, and services to do it to.

use std::{fs, path::Path, process::Command};

use mcp_testkit::{Fleet, Terminal, program, until};

pub const ESCAPE: &str = "\x1b";
/// Says that it has started, and stays.
pub const IDLE: &str = "echo ready; exec sleep 600";

pub fn open(fleet: &Fleet) -> Terminal {
    open_with(&fleet.command("mcp-console"))
}

/// Returns once it shows the fleet.
pub fn open_with(command: &Command) -> Terminal {
    let console = Terminal::start(command, 120, 36);
    console.until_line(&["live", "nodes 3/3"]);
    console
}

/// Another program, in the fleet's environment. `$CONSOLE` is the console.
pub fn beside(fleet: &Fleet, name: &str, arguments: &[&str]) -> Command {
    let (ours, mut command) = (fleet.command("mcp-console"), Command::new(name));
    for (name, value) in ours.get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command.args(arguments).env("CONSOLE", program("mcp-console"));
    command
}

/// A fleet of processes with one service, `app`, whose component `main` runs this script.
pub fn fleet_running(script: &str) -> Fleet {
    let fleet = Fleet::of_processes();
    fleet.deploy("app", &fleet.component("main", script));
    fleet
}

/// The folder is read whole, so once a definition that is not deployed shows, the others are known too.
#[track_caller]
pub fn until_folder_is_read(console: &Terminal, fleet: &Fleet) {
    fleet.define("witness", &fleet.component("main", IDLE));
    console.until_line(&["witness", "not deployed"]);
}

/// Shell that waits for the test to make this file.
pub fn wait_for(file: &Path) -> String {
    format!("until [ -e {} ]; do sleep 0.05; done", file.display())
}

/// Waits for a line in the file, and parses it.
#[track_caller]
pub fn number_in(file: &Path) -> u32 {
    until(|| fs::read_to_string(file).unwrap_or_default(), |text| text.ends_with('\n'))
        .trim()
        .parse()
        .unwrap()
}

pub trait Operator {
    fn select(&mut self, service: &str);
    /// Presses the key, sees the dialog with this title, and confirms it.
    fn confirm(&mut self, key: &str, title: &str);
    fn until_gone(&self, text: &str);
    fn assert_given_back(&self);
}

impl Operator for Terminal {
    #[track_caller]
    fn select(&mut self, service: &str) {
        self.until_line(&[&format!(" {service} ")]);
        self.press(&format!(":{service}\r"));
        self.until_line(&[&format!("Logs: {service} ")]);
    }

    #[track_caller]
    fn confirm(&mut self, key: &str, title: &str) {
        self.press(key);
        self.until_line(&[title]);
        self.press("y");
        self.until_gone(title);
    }

    #[track_caller]
    fn until_gone(&self, text: &str) {
        self.until(|screen| !screen.contains(text));
    }

    #[track_caller]
    fn assert_given_back(&self) {
        let modes = || {
            let screen = self.screen();
            let has_mouse = screen.mouse_protocol_mode() != Default::default();
            [
                !self.is_cooked(),
                screen.alternate_screen(),
                screen.hide_cursor(),
                screen.bracketed_paste(),
                has_mouse,
            ]
        };
        until(modes, |modes| !modes.contains(&true));
    }
}
