use super::*;
use mcp_proto::spec::{RestartPolicy, Tier};

const WIKI: &str = r#"
name = "wiki"
tier = "Core"
comment = "team notes"

[build]
uses_mcdsl = true
images = { wiki = "Dockerfile" }

[[components]]
name = "web"
image = "registry.example.net:8443/wiki:v1.4.0"
cmd = ["serve", "--workers", 4]
env = { LOG = "info", RATIO = 1.10, DEBUG = false }
volumes = ["/srv/wiki:/srv/wiki"]
ports = ["127.0.0.1:9100:9100"]
user = 1000
restart = "On-Failure"

[[components.routes]]
name = "internal"
port = 8443
mode = "L7"

[[components.routes]]
name = "public"
port = 8443
mode = "l7"
hostname = "Wiki.Example.net."
public = true

[snapshot]
excludes = ["cache/"]
"#;

fn parse(text: &str) -> Result<Definition, Diagnostic> {
    Definition::parse(Path::new("wiki.toml"), text)
}

fn component(lines: &str) -> String {
    format!("name = 'wiki'\n[[components]]\nname = 'web'\nimage = 'wiki:v1'\n{lines}\n")
}

#[test]
fn a_full_definition_is_read_with_its_defaults() {
    let Definition { spec, active, path, warnings, .. } = parse(WIKI).unwrap();
    assert_eq!((spec.tier, active, path.to_str()), (Tier::Core, true, Some("wiki")));
    assert_eq!((spec.snapshot.method.to_string().as_str(), spec.snapshot.exclude.len()), ("full", 1));
    let web = &spec.components[0];
    assert_eq!((web.restart, web.version().as_str()), (RestartPolicy::OnFailure, "v1.4.0"));
    assert_eq!(web.cmd, ["serve", "--workers", "4"]);
    assert_eq!((&**web.env.get("RATIO").unwrap(), &**web.env.get("DEBUG").unwrap()), ("1.10", "false"));
    assert_eq!(web.routes[1].hostname.as_ref().unwrap().as_str(), "wiki.example.net");
    assert_eq!(warnings, []);
}

#[test]
fn windows_line_ends_change_nothing() {
    assert_eq!(parse(&WIKI.replace('\n', "\r\n")), parse(WIKI));
}

#[test]
fn a_spec_survives_the_wire() {
    let spec = parse(WIKI).unwrap().spec;
    assert_eq!(ServiceSpec::try_from(v1::ServiceSpec::from(&spec)), Ok(spec));
}

#[test]
fn routes_on_one_listener_share_a_port_and_each_name_it() {
    let backends = parse(WIKI).unwrap().spec.components[0].backends();
    let variables: Vec<_> = backends.into_values().map(|backend| backend.variables).collect();
    assert_eq!(variables, [["PORT_INTERNAL", "PORT_PUBLIC", "PORT"]]);

    let mixed = "routes = [{name='a', port=1}, {name='b', port=2}, {name='c', port=3, container_port=443}]";
    let backends = parse(&component(mixed)).unwrap().spec.components[0].backends();
    let variables: Vec<_> = backends.into_values().flat_map(|backend| backend.variables).collect();
    assert_eq!(variables, ["PORT_A", "PORT_B"]);
}

#[test]
fn each_mistake_is_shown_at_its_line_and_column_with_the_fix() {
    for (lines, place, fix) in [
        ("volume = []", "5:1", r#"did you mean "volumes"?"#),
        ("cmd = 'serve -x'", "5:7", "takes a list"),
        ("ports = [\n  '80:80',\n  '80',\n]", "7:3", "host_port:container_port"),
        ("ports = ['80:80', '80:81']", "5:19", "published twice"),
        ("restart = 'sometimes'", "5:11", "unless-stopped, always"),
        ("env = ['A=1', 'A=2']", "5:15", "set twice"),
        ("env = { 'A B' = 1 }", "5:17", "no space"),
        ("runtime = 'process'\ncmd = ['x']", "4:9", "is for containers"),
        ("[[components.routes]]\nmode = 'l7'", "5:1", "needs `port`"),
        ("[[components.routes]]\nport = 70000", "6:8", "1 to 65535"),
        ("[[components.routes]]\nport = 1\npublic = true", "7:10", "needs a `hostname`"),
        (
            "routes = [{ port = 1, hostname = 'a.lan' }, { port = 2, mode = 'l7', hostname = 'a.lan', path = '/a' }]",
            "5:45",
            "on one `port`",
        ),
        ("[[components.routes]]\nport = 1\nallow = ['10.0.0.1']", "7:9", "is for mode = \"l7\""),
        ("[[components.routes]]\nport = 1\nmode = 'l7'\npath = '/api/*'", "8:8", "covers all below it"),
        ("[[components.routes]]\nport = 1\nmode = 'l7'\nrate_limit = '100'", "8:14", "100/s"),
        (
            "[[components.routes]]\nport = 1\nmode = 'l7'\nheaders = { Connection = 'a' }",
            "8:11",
            "proxy's own",
        ),
        (
            "[[components.routes]]\nport = 1\nmode = 'udp'\npublic = true\nproxy_protocol = true",
            "9:18",
            "mode = \"tcp\"",
        ),
        ("[[components]]\nname = 'web'\nimage = 'x'", "6:8", "rename one"),
        ("[[components]]\nname = 'db'", "5:1", "needs an `image`"),
        ("user = “root”", "5:8", "straight quotes"),
    ] {
        let shown = parse(&component(lines)).unwrap_err().to_string();
        assert!(shown.contains(&format!("wiki.toml:{place}\n")) && shown.contains(fix), "{lines}\n{shown}");
    }
}

#[test]
fn an_empty_file_asks_for_a_name() {
    assert_eq!(parse("").unwrap_err().summary(), "line 1: a service name is required");
}

#[test]
fn plain_http_behind_l4_is_warned_about() {
    let warnings = parse(&component("routes = [{ port = 80 }]")).unwrap().warnings;
    assert!(warnings[0].message.contains("container_port = 80"), "{warnings:?}");
}

#[test]
fn a_sixty_fifth_component_is_refused() {
    let many: String = (0..64).map(|n| format!("[[components]]\nname = 'c{n}'\nimage = 'x'\n")).collect();
    assert!(parse(&format!("name = 'a'\n{many}")).is_ok());
    assert!(parse(&component(&many)).unwrap_err().message.contains("at most 64"));
}

#[test]
fn lists_that_are_too_long_to_check_and_cycles_are_refused() {
    let refusal = |keys: &str| {
        let text = format!("name = 'a'\n[[components]]\nname = 'web'\nimage = 'x'\n{keys}");
        Definition::parse("a.toml".as_ref(), &text).unwrap_err().message
    };
    let volumes = Vec::from_iter((0..20_000).map(|number| format!("v:/{number}")));
    assert!(refusal(&format!("volumes = {volumes:?}")).contains("at most 256 `volumes`"));
    let others = "[[components]]\nname = 'db'\nimage = 'x'\ndepends_on = ['cache']\n[[components]]\nname = 'cache'\nimage = 'x'\ndepends_on = ['db']";
    assert!(refusal(&format!("depends_on = ['db']\n{others}")).contains("each other: db -> cache -> db;"));
    assert!(refusal("depends_on = ['wbe']").contains("did you mean \"web\""));
}
