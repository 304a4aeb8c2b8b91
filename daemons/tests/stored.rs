//! `service show`, `service export`, `edit`, and the entries that `node add` writes.

use std::fs;

use mcp_testkit::{Fleet, Terminal, run};

use crate::IDLE;

#[test]
fn a_lost_definition_comes_back_from_the_fleet_and_can_be_edited() {
    let fleet = Fleet::of_processes();
    fleet.deploy("app", &format!("comment = 'café'{}env = ['A=\"1\"']", fleet.component("web", IDLE)));
    let (file, copy) = (fleet.dir().join("services/app.toml"), fleet.home().join("out/app.toml"));
    let copy_name = copy.to_str().unwrap();
    let meaning = |file: &std::path::Path| fleet.mcp(&["check", "--json", file.to_str().unwrap()]).json();
    let original = meaning(&file);

    let text = fleet.mcp(&["service", "export", "app"]).ok();
    assert_eq!(fleet.mcp(&["--direct", "service", "export", "app"]).ok(), text);
    assert_eq!(fleet.mcp(&["service", "show", "app"]).ok(), format!("# revision 1\n{text}"));
    assert_eq!(
        fleet.mcp(&["service", "show", "app", "--json"]).json()["components"],
        original[0]["components"]
    );
    fleet.mcp(&["service", "export", "app", "-f", copy_name]).ok();
    assert_eq!(meaning(&copy), original);
    fs::write(&copy, "# mine").unwrap();
    fleet.mcp(&["service", "export", "app", "-f", copy_name]).fails_with("add --yes");
    assert_eq!(fs::read_to_string(&copy).unwrap(), "# mine");
    fleet.mcp(&["stop", "app"]).ok();
    fleet.mcp(&["service", "export", "app", "-f", copy_name, "--yes"]).ok();
    assert_eq!(meaning(&copy)[0]["active"], false);

    fs::remove_file(&file).unwrap();
    let editing = |script: &str| {
        let mut command = fleet.command("mcp");
        command.args(["edit", "app"]).env("VISUAL", format!("sed -i '{script}'"));
        command
    };
    run(&mut editing("s/café/tea/; /^active/d")).ok();
    assert_eq!(fleet.row("app", "web")["comment"], "café");
    fleet.mcp(&["sync"]).ok();
    assert_eq!(fleet.until_state("app", "web", "running")["comment"], "tea");

    // The first pass breaks the file, and the second mends it.
    fleet.kill("master");
    let toggle = "s/^coment/comment/; t; s/^comment/coment/";
    let mut terminal = Terminal::start(&editing(toggle), 120, 30);
    terminal.until_line(&["Edit it again?"]);
    terminal.press("y\r");
    assert_eq!(terminal.until_exit(), 0);
    run(&mut editing(toggle)).fails_with("did you mean \"comment\"");
    assert!(fs::read_to_string(&file).unwrap().contains("coment = \"tea\""));
}

#[test]
fn a_node_that_is_added_by_hand_can_be_reached_directly_until_it_is_removed() {
    let fleet = Fleet::of_processes();
    let file = fleet.dir().join("alone.toml");
    let original = "# no master here\r\n[master]\r\nca_cert = 'ca.pem' # the fleet's\r\n";
    fs::write(&file, original).unwrap();
    let alone = |words: &[&str]| fleet.mcp(&[&["-c", file.to_str().unwrap()], words].concat());
    let address = fleet.node("worker")["address"].as_str().unwrap();

    alone(&["node", "add", "worker", address]).ok();
    alone(&["node", "add", "worker", address]).ok();
    alone(&["node", "add", "worker", "127.0.0.1:1"]).fails_with("already");
    let definition = fleet.define("app", &fleet.component("web", IDLE));
    alone(&["sync"]).ok();
    fleet.until_state("app", "web", "running");
    fs::rename(definition, fleet.home().join("aside")).unwrap();
    fleet.define("off", &format!("active = false{}", fleet.component("web", IDLE)));
    alone(&["sync", "--prune", "--yes"]).ok();
    assert_eq!(alone(&["ps", "--json"]).ok(), "[]\n");

    alone(&["node", "remove", "workr"]).fails_with("did you mean \"worker\"");
    alone(&["node", "remove", "worker"]).ok();
    assert_eq!(fs::read_to_string(&file).unwrap(), original);

    fleet.mcp(&["node", "add", "spare", "127.0.0.1:1"]).ok();
    let removed = fleet.mcp(&["node", "remove", "spare", "--yes", "--json"]).json();
    assert_eq!((&removed["from_fleet"], &removed["from_config"]), (&false.into(), &true.into()));
    assert!(!fs::read_to_string(fleet.dir().join("mcp.toml")).unwrap().contains("spare"));
}
