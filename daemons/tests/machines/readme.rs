//! The README's commands, on bare servers.

use std::fs;

use mcp_testkit::{Debian, Rig, Uplink, Wiring};

use super::{root_at, until_page, until_well};
use crate::stacks::make_image;

/// With the folder and the port that nginx's image has.
const STAND_IN: &str = "mkdir -p /usr/share/nginx/html; echo Welcome >/usr/share/nginx/html/index.html";
const SERVE: &str = r#"CMD ["sh", "-c", "trap exit TERM; httpd -f -p 80 -h /usr/share/nginx/html & wait"]"#;

#[test]
#[ignore = "needs root and the test images"]
fn its_commands_take_bare_servers_to_a_page_that_has_moved() {
    let rig = Rig::new(Wiring::Internet);
    make_image(&rig.engine, "site", &[], STAND_IN, &[SERVE]);
    rig.publish("localhost/site:v1", "library/nginx:stable");
    let oak = rig.server("oak", 1, Debian::Trixie, Uplink::Direct);
    let elm = rig.server("elm", 2, Debian::Bookworm, Uplink::Direct);
    let block = |heading, language| rig.blocks("../README.md", heading, language).remove(0);

    let first = block("# MCP", "sh");
    let [_install, up, deploy] = Vec::from_iter(first.lines())[..] else { panic!("{first}") };
    rig.sh(&up.replace("mcp up", "mcp up --no-acme")).ok();
    fs::write(rig.config_dir().join("services/site.toml"), block("A service", "toml")).unwrap();
    rig.sh(deploy).ok();
    until_page(&rig, &oak, "www.example.net", "Welcome\n");

    rig.mcp(&["node", "add", &root_at(&elm)]).ok();
    // `why` rightly fails here, where no public name resolves.
    let daily =
        block("A service", "sh").replace("logs -f", "logs").replace("why site", "why site || echo broken");
    let printed = rig.sh(&daily).ok();
    assert!(printed.contains("public DNS") && printed.contains("\nbroken\n"), "{printed}");
    assert!(printed.ends_with("index.html\n"), "{printed}");
    assert_eq!(rig.list(&["ps"])[0]["node"], "elm");
    until_page(&rig, &oak, "www.example.net", "Welcome\n");
    rig.mcp(&["upgrade"]).ok();
    [oak, elm].iter().for_each(|machine| until_well(&rig, machine));
}
