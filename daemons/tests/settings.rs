//! `mcp set`, `mcp scale`, and choosing among fleets.

use std::fs;

use mcp_testkit::{Fleet, until};

#[test]
fn set_and_scale_change_the_file_keep_its_comments_and_deploy_it() {
    let fleet = Fleet::of_processes();
    let web = fleet.component("web", "echo says $WORD; exec sleep 600");
    fleet.deploy("app", &format!("# Ask cara first.\n{web}env = ['WORD=old', 'SPARE=1'] # as agreed\n"));
    fleet.mcp(&["set", "app", "env.WORD=a \"new\" one", "env.SPARE-"]).ok();
    until(|| fleet.mcp(&["logs", "app"]).ok(), |log| log.ends_with("says a \"new\" one\n"));
    fleet.mcp(&["scale", "app", "2"]).ok();
    assert_eq!(fleet.mcp(&["ps", "--json"]).json().as_array().unwrap().len(), 2);

    let read = || fs::read_to_string(fleet.dir().join("services/app.toml")).unwrap();
    let file = read();
    for kept in ["# Ask cara first.", "# as agreed", "replicas = 2"] {
        assert!(file.contains(kept) && !file.contains("SPARE"), "{file}");
    }
    fleet.mcp(&["scale", "app", "9"]).fails_with("9");
    assert!(fleet.mcp(&["set", "app", "memroy=1GiB"]).stderr.contains("memory=SIZE"));
    assert_eq!(read(), file, "what is refused leaves the file alone");
}

#[test]
fn a_second_fleet_is_logged_in_to_by_name_and_chosen() {
    let (here, there) = (Fleet::of_processes(), Fleet::of_processes());
    there.deploy("remote", &there.component("web", "exec sleep 600"));
    let invite = there.mcp(&["user", "invite", "bob", "--json"]).json();
    here.mcp(&["login", "--fleet", "lab", invite["invite"].as_str().unwrap()]).ok();
    let sees_it = |options: &[&str]| here.mcp(&[&["ps"], options].concat()).ok().contains("remote");
    assert!(!sees_it(&[]) && sees_it(&["--fleet", "lab"]));

    here.mcp(&["fleet", "use", "lab"]).ok();
    assert!(sees_it(&[]) && !sees_it(&["--fleet", "local"]));
    let listed = here.mcp(&["fleet", "list", "--json"]).json();
    assert!(listed[0]["name"] == "lab" && listed[0]["current"] == true && listed[1]["name"] == "local");
    here.mcp(&["ps", "--fleet", "lba"]).fails_with("there is no fleet \"lba\"");
}
