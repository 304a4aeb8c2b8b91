//! Files as people and their editors save them, and files past the limits.

use std::fs;

use mcp_testkit::{Fleet, Ran};

const WIKI: &str = r#"name = "wiki"
tier = "worker"
comment = "café notes"

[[components]]
name = "web"
image = "registry.example.net:8443/wiki:v1"
memory = "256MiB"
stop_timeout = "90s"
env = ["GREETING=héllo"]
ports = ["53:53/udp"]

[[components.routes]]
port = 8443
mode = "l7"
hostname = "wiki.example.net"
"#;

fn check(fleet: &Fleet, contents: impl AsRef<[u8]>) -> Ran {
    let file = fleet.home().join("my définitions.toml");
    fs::write(&file, contents).unwrap();
    fleet.mcp(&["check", "--json", file.to_str().unwrap()])
}

#[test]
fn a_definition_means_the_same_however_it_was_saved() {
    let fleet = Fleet::prepare();
    let meant = check(&fleet, WIKI).json();
    assert_eq!(meant[0]["components"][0]["env"]["GREETING"], "héllo");
    for variant in [
        format!("\u{feff}{}", WIKI.replace('\n', "\r\n")),
        WIKI.trim_end().replace('\n', " \t\n\n\t").replace(" = ", "="),
        WIKI.replace('"', "'"),
        WIKI.replace("worker", "Worker").replace("l7", "L7").replace("udp", "UDP"),
        WIKI.replace("wiki.example.net", "Wiki.Example.NET."),
        WIKI.replace("256MiB", "256 mi").replace("90s", "1m 30s"),
    ] {
        assert_eq!(check(&fleet, &variant).json(), meant, "{variant}");
    }
}

#[test]
fn what_cannot_be_read_for_sure_is_refused_with_the_cause() {
    let fleet = Fleet::prepare();
    let utf16 = Vec::from_iter(format!("\u{feff}{WIKI}").encode_utf16().flat_map(u16::to_le_bytes));
    let components: String =
        (0..65).map(|n| format!("[[components]]\nname = 'c{n}'\nimage = 'a'\n")).collect();
    for (contents, cause) in [
        (utf16, "save it as UTF-8"),
        (WIKI.chars().map(|it| it as u8).collect(), ":3: this line is not UTF-8"),
        (WIKI.replace("\"web\"", "“web”").into(), "use straight quotes"),
        (WIKI.replace("tier", "Tier").into(), "did you mean \"tier\"?"),
        (WIKI.replace("256MiB", "1,5G").into(), "is not a size"),
        (WIKI.replace("\"90s\"", "90").into(), "is not a duration"),
        (format!("{WIKI}#{}", "x".repeat(1 << 20)).into(), "limit of 1 MiB"),
        (format!("name = 'wiki'\n{components}").into(), "at most 64 components"),
        (format!("name = {}", "[".repeat(100_000)).into(), "my définitions.toml:1:"),
    ] {
        check(&fleet, contents).fails_with(cause);
    }
    fleet.mcp(&["check", "/dev/zero"]).fails_with("limit of 1 MiB");
    fleet.mcp(&["-c", "/dev/zero", "list"]).fails_with("limit of 1 MiB");
}
