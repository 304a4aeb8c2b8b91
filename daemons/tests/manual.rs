//! Completions and man pages.

use std::{fs, process::Command};

use mcp_testkit::{Fleet, run};

#[test]
fn bash_completes_commands_and_their_options() {
    let fleet = Fleet::prepare();
    let script = fleet.home().join("completions");
    fs::write(&script, fleet.mcp(&["completions", "bash"]).ok()).unwrap();
    let complete = r#". "$0"; COMP_WORDS=(mcp "$@"); COMP_CWORD=$#; _mcp mcp "${@: -1}" "${COMP_WORDS[$#-1]}"; echo "${COMPREPLY[*]}""#;
    let offers =
        |words: &[&str]| run(Command::new("bash").args(["-c", complete]).arg(&script).args(words)).ok();
    assert_eq!([offers(&["syn"]), offers(&["sync", "--pr"])], ["sync\n", "--prune\n"]);
}

#[test]
fn each_command_has_a_man_page_with_its_options_and_example() {
    let fleet = Fleet::prepare();
    let folder = fleet.home().join("man/man1");
    fleet.mcp(&["man", folder.to_str().unwrap()]).ok();
    let page = |name| fs::read_to_string(folder.join(name)).unwrap().replace("\\-", "-");
    assert!(page("mcp.1").contains("mcp-sync(1)"));
    assert!(page("mcp-node-add.1").contains("--json"));
    assert!(page("mcp-sync.1").contains("mcp sync --prune --yes"));
}
