//! docs/tutorial.md, from its first command to its last.

use std::fs;

use mcp_testkit::{Debian, Rig, Uplink, Wiring, until, until_eq};

use super::{
    disaster::{STORE, near_the_store},
    until_well, visit,
};
use crate::{
    snapshots::remote::{CREDENTIALS, serve_s3},
    stacks::{make_postgres_image, make_visitors_book_image},
};

/// Runs a section, and types what its commands ask for.
fn follow(rig: &Rig, heading: &str, machines: &[&mcp_testkit::Machine]) {
    let [(_, access), (_, secret)] = CREDENTIALS;
    let answers =
        [("feeds-admin", "hunter2"), ("snapshots-access-key", access), ("snapshots-secret-key", secret)];
    let answered = |block: String| {
        let block = block
            .replace("--email ada@example.net", "--no-acme")
            .replace("restore feeds", "restore feeds --yes");
        answers.iter().fold(block, |block, (name, value)| block.replace(name, &format!("{name} <<<{value}")))
    };
    rig.run_blocks(
        &Vec::from_iter(rig.blocks("tutorial.md", heading, "sh").into_iter().map(answered)),
        machines,
    );
}

#[test]
#[ignore = "needs root, the test images and rclone"]
fn a_bare_server_gets_an_app_with_its_database_backed_up() {
    let (rig, away) = (Rig::new(Wiring::Internet), tempfile::tempdir().unwrap());
    let _store = serve_s3(away.path(), STORE, (rig.gateway(), 443).into());
    make_postgres_image(&rig.engine);
    make_visitors_book_image(&rig.engine);
    rig.publish("localhost/postgres:v1", "library/postgres:17");
    rig.publish("localhost/book:v1", "miniflux/miniflux:latest");
    let root = fs::read_to_string(away.path().join("root.pem")).unwrap();
    let oak = near_the_store(&rig, rig.server("oak", 1, Debian::Trixie, Uplink::Direct), &root);
    let visits = || visit(&rig, &oak, "feeds.example.net", &["--request-target", "/cgi-bin/sign"]).stdout;

    follow(&rig, "Set up the server", &[]);
    follow(&rig, "Describe the app", &[]);
    let definition = &rig.blocks("tutorial.md", "Describe the app", "toml")[0];
    fs::write(rig.config_dir().join("services/feeds.toml"), definition).unwrap();
    follow(&rig, "Deploy it", &[]);
    assert_eq!(visits(), "1\n");

    follow(&rig, "Back it up", &[&oak]);
    until(|| rig.mcp(&["snapshot", "list", "feeds"]).stdout, |all| all.contains("off the machine"));
    assert_eq!([visits(), visits()], ["2\n", "3\n"]);
    follow(&rig, "Go back", &[]);
    until_eq(visits, "2\n");
    until_well(&rig, &oak);
}
