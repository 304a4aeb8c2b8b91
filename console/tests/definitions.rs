//! The services folder, and editing it from the console.

use std::fs;

use mcp_testkit::{Fleet, Terminal};

use crate::driver::{IDLE, Operator, fleet_running, open, open_with, until_folder_is_read};

/// The editor reads one line from the terminal, and runs it as a `sed` script on the file.
fn open_with_editor(fleet: &Fleet) -> Terminal {
    let editor = fleet.home().join("editor");
    fs::write(&editor, r#"echo "editing ${1##*/}"; read -r script; sed -i "$script" "$1"; printf '\033[2J'"#)
        .unwrap();
    open_with(fleet.command("mcp-console").env("VISUAL", format!("sh {}", editor.display())))
}

#[track_caller]
fn edit(console: &mut Terminal, keys: &str, script: &str) {
    console.press(keys);
    console.until_line(&["editing ", ".toml"]);
    console.press(&format!("{script}\r"));
}

#[test]
fn a_definition_shows_as_it_is_saved() {
    let fleet = fleet_running(IDLE);
    let console = open(&fleet);
    let file = fleet.define("fresh", &fleet.component("main", IDLE));
    console.until_line(&["fresh", "not deployed"]);
    fleet.define("fresh", "teir = 'core'");
    console.until_line(&["fresh", "invalid", "line 2"]);
    fs::remove_file(file).unwrap();
    console.until_gone("fresh");
    fleet.define("app", &fleet.component("main", "sleep 500"));
    console.until_line(&["app", "running", "changed since deployed"]);
}

#[test]
fn the_files_that_a_definition_mounts_are_watched_too_and_are_not_taken_for_services() {
    let fleet = Fleet::of_processes();
    let mounted = fleet.dir().join("services/settings.toml");
    fleet.define(
        "blog",
        "[[components]]\nname = 'web'\nimage = 'blog:v1'\nfiles.'/etc/blog' = 'settings.toml'",
    );
    let console = open(&fleet);
    console.until_line(&["blog", "invalid"]);
    fs::write(&mounted, "theme = 'dark'").unwrap();
    console.until(|screen| screen.contains("not deployed") && !screen.contains("invalid"));
    fs::remove_file(mounted).unwrap();
    console.until_line(&["blog", "invalid"]);
}

#[test]
fn an_edit_is_checked_mended_and_deployed() {
    let fleet = fleet_running(IDLE);
    let mut console = open_with_editor(&fleet);
    until_folder_is_read(&console, &fleet);
    edit(&mut console, "e", "s/^cmd/cdm/");
    console.until_line(&["app.toml is invalid"]);
    edit(&mut console, "y", "s/^cdm/cmd/; s/ready/edited/");
    console.confirm("", "Deploy app?");
    console.until_line(&["main", "edited"]);
}

#[test]
fn a_new_definition_starts_from_a_valid_template_and_is_kept_only_if_changed() {
    let fleet = Fleet::of_processes();
    let mut console = open_with_editor(&fleet);
    edit(&mut console, "nblog\r", "");
    console.until_line(&["blog.toml", "discarded"]);
    assert!(!fleet.dir().join("services/blog.toml").exists());
    edit(&mut console, "nblog\r", "s/stable/1.27/");
    // This fleet runs no containers.
    console.until_line(&["Cannot deploy blog"]);
    console.press("n");
    console.until_line(&["blog", "not deployed", "1.27"]);
}
