//! `mcp import`, held to what Docker Compose makes of the same files. `fixtures/resolve` says how that was had.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use mcp_testkit::{Ran, program, run};
use serde_json::{Value, json};
use tempfile::TempDir;

pub fn fixture(name: &str) -> PathBuf {
    let root = PathBuf::from(env!("CARGO_MANIFEST_DIR"));
    root.join("console/compose/fixtures").join(name).canonicalize().unwrap()
}

fn import(folder: &Path, options: &[&str]) -> Ran {
    let mut mcp = Command::new(program("mcp"));
    mcp.env_clear().env("FROM_SHELL", "shell");
    run(mcp.args(["import", "--all-notes"]).arg(folder.join("compose.yaml")).args(options))
}

/// What `mcp check` reads in the definition, saved in another folder, with its components by name.
#[track_caller]
fn checked(imported: &Ran) -> Value {
    let elsewhere = folder(&[("imported.toml", &imported.clone().ok())]);
    let file = elsewhere.path().join("imported.toml");
    let check = run(Command::new(program("mcp")).args(["check", "--json"]).arg(file));
    assert_eq!(check.stderr, "");
    let mut definition = check.json()[0].take();
    for component in each(&definition["components"].take()) {
        definition[text(&component["name"])] = component.clone();
    }
    definition
}

fn folder(files: &[(&str, &str)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in files {
        let file = folder.path().join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, content).unwrap();
    }
    folder
}

fn import_text(compose: &str) -> Ran {
    import(folder(&[("compose.yaml", compose)]).path(), &["--name", "shop"])
}

fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[track_caller]
fn assert_notes(imported: &Ran, wanted: &[&str]) {
    for note in wanted {
        assert!(imported.stderr.contains(note), "wanted {note:?} in:\n{}", imported.stderr);
    }
}

/// Imports `folder`, which holds the fixture `name` or a copy of it.
fn assert_agrees_with_compose(name: &str, folder: &Path) {
    let resolved = fs::read_to_string(fixture(name).join("resolved.json")).unwrap().replace("$$", "$");
    let resolved: Value = serde_json::from_str(&resolved).unwrap();
    let ours = checked(&import(folder, &[]));
    for (service, theirs) in resolved["services"].as_object().unwrap() {
        let (ours, at) = (&ours[service], format!("{name}: {service}"));
        assert_eq!(ours["image"], theirs["image"], "{at}");
        for (our_key, their_key) in [("cmd", "command"), ("entrypoint", "entrypoint")] {
            assert_eq!(ours[our_key], each(&theirs[their_key]).cloned().collect::<Value>(), "{at}");
        }
        let mut environment = theirs["environment"].as_object().cloned().unwrap_or_default();
        environment.retain(|_, value| !value.is_null());
        assert_eq!(ours["env"], Value::from(environment), "{at}");

        let published = each(&theirs["ports"]).filter(|port| port["published"].is_string());
        assert_eq!(ours["ports"], published.map(port).collect::<Value>(), "{at}");

        let mut mounts: Vec<_> = each(&ours["volumes"]).map(|volume| text(volume).to_owned()).collect();
        let is_config = |target: &str| each(&theirs["configs"]).any(|config| config["target"] == target);
        for (target, source) in ours["files"].as_object().unwrap().iter().filter(|it| !is_config(it.0)) {
            let source = Path::new(text(source)).strip_prefix(folder.canonicalize().unwrap()).unwrap();
            mounts.push(format!("./{}:{target}", source.display()));
        }
        let as_files = |volume: &Value| ours["files"][text(&volume["target"])].is_string();
        let mut wanted: Vec<_> =
            each(&theirs["volumes"]).map(|it| mount(service, it, as_files(it))).collect();
        mounts.sort();
        wanted.sort();
        assert_eq!(mounts, wanted, "{at}");
    }
}

fn port(port: &Value) -> String {
    let address = match text(&port["host_ip"]) {
        "" => String::new(),
        v6 if v6.contains(':') => format!("[{v6}]:"),
        v4 => format!("{v4}:"),
    };
    let protocol = if port["protocol"] == "udp" { "/udp" } else { "" };
    format!("{address}{}:{}{protocol}", text(&port["published"]), port["target"])
}

fn mount(service: &str, volume: &Value, as_files: bool) -> String {
    let target = text(&volume["target"]);
    let source =
        volume["source"].as_str().map_or(format!("{service}{}", target.replace('/', "-")), Into::into);
    let read_only = (volume["read_only"] == true && !as_files).then_some("ro");
    let options: Vec<_> = read_only.into_iter().chain(volume["bind"]["selinux"].as_str()).collect();
    format!("{source}:{target}:{}", options.join(",")).trim_end_matches(':').into()
}

const FIXTURES: [&str; 7] = ["anchors", "commands", "joined", "ports", "shop", "variables", "volumes"];

#[test]
fn environment_commands_ports_and_volumes_are_what_compose_resolves() {
    FIXTURES.iter().for_each(|name| assert_agrees_with_compose(name, &fixture(name)));
}

#[test]
fn where_compose_surprises_or_cannot_be_followed_there_is_a_note() {
    assert_notes(
        &import(&fixture("variables"), &[]),
        &["$NOPE", "not set, so", ".VERSION", "compose reads this as a number", ".NOWHERE", "no value here"],
    );
    assert_notes(&import(&fixture("commands"), &[]), &["cut-short.command", "compose runs no shell"]);
    assert_notes(&import(&fixture("ports"), &[]), &["ports.3000", "ports.3001", "ports.81", "no host port"]);
}

#[test]
fn files_saved_on_windows_read_the_same() {
    let copy = folder(&[]);
    for entry in fs::read_dir(fixture("variables")).unwrap().flatten() {
        // In quotes, compose takes a line break as it stands.
        let saved =
            fs::read_to_string(entry.path()).unwrap().replace('\n', "\r\n").replace("\"one\r", "\"one");
        fs::write(copy.path().join(entry.file_name()), format!("\u{feff}{}", saved.trim_end())).unwrap();
    }
    assert_agrees_with_compose("variables", copy.path());

    let compose = "services:\n  a:\n    image: x\n    volumes: ['.\\etc\\a.ini:/a.ini:ro', 'C:\\data:/data']";
    let project = folder(&[("compose.yaml", compose), ("etc/a.ini", "a = 1")]);
    let imported = import(project.path(), &[]);
    assert!(text(&checked(&imported)["a"]["files"]["/a.ini"]).ends_with("/etc/a.ini"));
    assert_notes(&imported, &["not carried over; a node has no drive letters"]);

    fs::write(project.path().join(".env"), "A='one\r\ntwo'\r\nB=x\u{a0}# why\r\n").unwrap();
    assert_notes(
        &import(project.path(), &[]),
        &[":1: A: keeps its Windows line breaks", ":3: B: has a curly quote"],
    );
    fs::write(project.path().join(".env"), b"\xff\xfeA\0=\x001\0").unwrap();
    import(project.path(), &[]).fails_with(".env is saved as UTF-16");
    fs::write(project.path().join(".env"), b"A=1\nB=caf\xe9\n").unwrap();
    import(project.path(), &[]).fails_with(".env:2: this line is not UTF-8");
    fs::write(project.path().join(".env"), "# settings\rA=1\r").unwrap();
    import(project.path(), &[]).fails_with(".env:1: lines end in CR alone");
}

#[test]
fn a_slip_is_refused_at_its_line_with_the_fix() {
    for (keys, cause) in [
        ("\tuser: me", "compose.yaml:4: this is not valid YAML"),
        ("\u{a0}\u{a0}\u{a0}\u{a0}user: me", ":4: this key has a curly quote, long dash or special space"),
        ("    user:\u{a0}me\n    init: true", "line 4 has a curly quote, long dash or special space"),
        ("    ports: [“80:80”]", ":4: services.a.ports: \"“80\" is not a port"),
        ("    ports:\n      - 80: 80", ":5: services.a.ports: `target` is missing"),
        ("    ports: 80:80", "this takes a list"),
        ("    ports: [1-3:1-2]", "the two ranges differ in length"),
        ("    image: y", ":4: \"image\" is set twice"),
        ("    environment:\n      - A: b", "quote text that has \": \" in it"),
        ("    environment: [A = b]", "with no space in the name"),
        ("    environment:\n      A=b", "this takes a list"),
        ("    user: ${WHO:?say who}", "services.a.user: $WHO needs a value (say who)"),
        ("    user: ${WHO", "a dollar sign as $$"),
        ("    command: echo 'hi", "unbalanced"),
        ("    env_file: absent.env", "there is no file"),
        ("    volumes: [data:/data]", "\"data\" is not in the top-level `volumes`"),
        ("    volumes: [conf/a:/a]", "start a path with ./ or /"),
        ("    depends_on: [aa]", "did you mean \"a\"?"),
        ("    depends_on: [a]", "in the component \"a\", these wait for each other"),
        ("    ports: !rest []", "compose has !reset and !override"),
        ("    extends: a", "services extend each other in a circle"),
        ("    extends: { file: compose.yaml, service: a }", "in a circle"),
        ("    extends: b", ":4: services.a.extends: there is no service \"b\" to extend"),
        ("include: [compose.yaml]", "files include each other in a circle"),
        ("include: [absent.yaml]", ":4: include: there is no file"),
        ("    shm_size: 1,5g", "services.a.shm_size"),
        ("    ulimits: { nofile: { soft: 9, hard: 1 } }", "the soft limit comes first"),
        ("    extra_hosts: [nas]", "is not a host"),
        ("---\nservices: {}", ":5: a second document starts here"),
    ] {
        let refused = import_text(&format!("services:\n  a:\n    image: x\n{keys}\n")).fails_with(cause);
        assert_eq!(refused.stdout, "");
    }
    import(folder(&[("compose.yaml", "name: Café\nservices: {a: {image: x}}")]).path(), &[])
        .fails_with("--name");
    assert_notes(&import_text("services: {a: {image: x, command: 'ls\u{a0}-l'}}"), &["special space"]);
    import_text("web:\n  image: x").fails_with("has no `services`");
    assert_notes(
        &import_text("services: {a: {image: x, command: say “hi”}}"),
        &["a.command: has a curly quote"],
    );
}

#[test]
fn input_that_is_too_large_or_too_deep_is_refused() {
    let aliases = (1..40).map(|n| format!("x-{n}: &a{n} [*a{0}, *a{0}, *a{0}, *a{0}]\n", n - 1));
    import_text(&format!("x-0: &a0 ha\n{}", aliases.collect::<String>())).fails_with("larger than the limit");
    import_text(&"#".repeat(2 << 20)).fails_with("larger than the limit of 1 MiB");
    import_text(&"- ".repeat(200_000)).fails_with("compose.yaml:1");
    import_text(&"[".repeat(200_000)).fails_with("compose.yaml:1");
    import_text(&format!("a: {}{}", "[".repeat(40), "]".repeat(40))).fails_with("nested deeper");
    import_text("a: &a [*a]").fails_with("inside the value that it stands for");
    let nested = format!("{}x{}", "${A:-".repeat(50_000), "}".repeat(50_000));
    import_text(&format!("services: {{a: {{image: '{nested}'}}}}")).fails_with("nested deeper");
    let doubling =
        folder(&[("compose.yaml", "services:"), (".env", &format!("A=ha\n{}", "A=$A$A\n".repeat(64)))]);
    import(doubling.path(), &[]).fails_with("larger than the limit of 16 MiB");
}

#[test]
fn every_key_is_carried_over_or_named() {
    let compose = "
name: My_Shop
x-mine: 1
services:
  web:
    build: { context: ./site, dockerfile: ../Web.docker, target: slim, args: [V=1], ssh: [default] }
    privileged: true
    enviroment: [A=1]
    user: 33:33
    stop_signal: SIGQUIT
    stop_grace_period: 1m30s
    cap_add: [NET_ADMIN]
    sysctls: { net.core.somaxconn: 1024 }
    devices: [/dev/ttyUSB0:/dev/zigbee, vendor.com/gpu=all]
    logging: { driver: json-file, options: { max-size: 10m, max-file: '3' } }
    deploy: { replicas: 2, resources: { limits: { cpus: '0.5', memory: 512MB, pids: 9 } } }
    healthcheck: { test: 'true', interval: 20s, retries: 5, start_period: 40s, start_interval: 1s }
    volumes: [{ type: volume, source: rows, target: /rows, volume: { nocopy: true } }, { type: tmpfs, target: /t }]
    secrets: [{ source: key, target: tls.key, mode: 0400 }]
    configs: [inline]
  lan: { image: x, network_mode: host, ports: ['53:53'], restart: 'on-failure:3' }
  debug: { image: x, profiles: [tools] }
volumes: { rows: { external: true }, unused: }
secrets: { key: { environment: TLS_KEY } }
configs: { inline: { content: hello } }
";
    let project = folder(&[("compose.yaml", compose)]);
    let imported = import(project.path(), &[]);
    let definition = checked(&imported);
    let build = json!({"context": "site", "dockerfile": "Web.docker", "target": "slim", "args": {"V": "1"}});
    assert_eq!(definition["build"]["images"], json!({"my-shop-web": build}));
    assert_eq!(definition["path"], json!(project.path().canonicalize().unwrap()));
    let web = json!({
        "image": "my-shop-web:latest", "user": "33:33", "stop_signal": "SIGQUIT", "stop_timeout": "1m30s",
        "cap_add": ["NET_ADMIN"], "sysctls": {"net.core.somaxconn": "1024"}, "log_max_size": "10MiB",
        "devices": ["/dev/ttyUSB0:/dev/zigbee:rwm"], "memory": "512MiB", "cpus": 0.5, "volumes": ["rows:/rows"],
        "secret_files": {"/run/secrets/tls.key": "my-shop-key"}, "restart": "no", "privileged": true, "pids_limit": 9, "tmpfs": ["/t"],
        "health": {
            "exec": ["/bin/sh", "-c", "true"], "port": null, "interval": "20s", "timeout": "30s", "retries": 5,
            "start_within": "2m20s",
        },
    });
    web.as_object()
        .unwrap()
        .iter()
        .for_each(|(key, value)| assert_eq!(definition["web"][key], *value, "{key}"));
    assert_eq!([&definition["lan"]["network"], &definition["lan"]["restart"]], ["host", "on-failure"]);

    let left =
        imported.stderr.lines().filter_map(|line| line.split_once(": not carried over")?.0.split_once(": "));
    let mut left = Vec::from_iter(left.flat_map(|(_, subjects)| subjects.split(", ")));
    left.sort_unstable();
    assert_eq!(
        left.join(" "),
        "configs.inline debug lan.ports volumes.rows.external volumes.unused web.build.ssh web.deploy.replicas \
         web.devices web.enviroment web.healthcheck.start_interval web.logging.options.max-file web.secrets.mode \
         web.volumes.volume.nocopy"
    );
    assert_notes(
        &imported,
        &[
            "web.privileged: the node must allow this",
            "/dev/ttyUSB0: the node must allow this",
            "did you mean \"environment\"?",
            "\"${TLS_KEY:?}\" | mcp secret set my-shop-key",
        ],
    );
}

#[test]
fn former_names_become_aliases_and_passwords_and_web_ports_are_pointed_out() {
    let imported = import_text(
        "
name: shop
services:
  web:
    image: x
    ports: ['8000:80']
    command: serve --db-password hunter2
    environment: { URL: 'postgres://app:hunter2@my_db/app', CACHE: 'pg:5432', ALSO: store, TOKEN_FILE: /t }
  my_db:
    image: x
    container_name: pg
    networks: { back: { aliases: [store] } }
    environment: { POSTGRES_PASSWORD: hunter2, ALLOW_EMPTY_PASSWORD: 'no', KEYBOARD: us }
",
    );
    assert_notes(
        &imported,
        &[
            "my_db: renamed",
            "command: seems to hold a password",
            "web.environment.URL, my_db.environment.POSTGRES_PASSWORD: looks like a password",
            "mcp secret set shop-postgres-password",
        ],
    );
    assert_eq!(checked(&imported)["my-db"]["aliases"], json!(["my_db", "pg", "store"]));
    let shared = import_text(
        "services: {a: {image: x, links: ['b:db']}, b: {image: x}, c: {image: x, links: ['a:db']}}",
    );
    assert_notes(&shared, &["db: not carried over; on the one network it would be several"]);
    assert!(!imported.stderr.contains("hunter2"));

    assert_eq!(checked(&imported)["web"]["routes"], json!([]));
    let route = &checked(&Ran { stdout: with_route(&imported.stdout), ..imported })["web"]["routes"][0];
    assert_eq!((&route["container_port"], text(&route["hostname"])), (&json!(80), "shop.example.net"));
}

/// The definition, with the route that it suggests taken up.
pub fn with_route(definition: &str) -> String {
    let (before, rest) = definition.split_once("# [[components.routes]]").unwrap();
    let (route, after) = rest.split_once("\n\n").unwrap_or((rest, ""));
    format!("{before}[[components.routes]]{}\n\n{after}", route.replace("\n# ", "\n"))
}

#[test]
fn only_what_must_complete_first_becomes_a_job() {
    let definition = checked(&import_text(
        "
services:
  web:
    image: x
    restart: no
    links: [cache]
    depends_on:
      migrate: { condition: service_completed_successfully }
      queue: { condition: service_started }
  migrate: { image: x, restart: on-failure, ports: ['1:1'] }
  queue: { image: x, restart: 'no' }
  cache: { image: x }
",
    ));
    assert_eq!(definition["web"]["depends_on"], json!(["cache", "migrate", "queue"]));
    assert_eq!(definition["migrate"]["ports"], json!([]));
    let policies = ["web", "migrate", "queue", "cache"].map(|name| text(&definition[name]["restart"]));
    assert_eq!(policies, ["no", "no", "on-failure", "on-failure"]);
}

#[test]
fn configuration_becomes_files_and_data_stays_writable_and_apart() {
    let compose = "
services:
  a:
    image: x
    volumes: [./a.ini:/a.ini, ./data:/data, data:/named, ../data:/up, ./acme.json:/acme.json, ./big:/big:ro, .:/code]
volumes: { data: }
";
    let big = "x".repeat(1 << 20);
    let files = [
        ("p/compose.yaml", compose),
        ("p/a.ini", "a"),
        ("p/data/n", "1"),
        ("p/acme.json", ""),
        ("p/big", &big),
    ];
    let project = folder(&files);
    let imported = import(&project.path().join("p"), &[]);
    let component = &checked(&imported)["a"];
    assert_eq!(component["files"].as_object().unwrap().keys().collect::<Vec<_>>(), ["/a.ini"]);
    assert_eq!(
        component["volumes"],
        json!([
            "./project/data:/data",
            "data:/named",
            "./data-2:/up",
            "./project/acme.json:/acme.json",
            "./project/big:/big:ro",
            "./project:/code"
        ])
    );
    assert_notes(
        &imported,
        &["./acme.json, ./big, ./data", "starts empty", "./a.ini: becomes `files`, which are read-only"],
    );
}

#[test]
fn mounts_that_overlap_still_do_and_what_is_written_to_stays_writable() {
    let compose = "
services:
  a: { image: x, volumes: [../media/downloads:/d, ./conf:/conf:rw, ./spool:/out, ../other/media:/o] }
  b: { image: x, volumes: ['../media:/m:ro', './conf/app.ini:/app.ini:ro', './spool:/in:ro', './own.ini:/own.ini:ro'] }
";
    let files = [
        ("p/compose.yaml", compose),
        ("p/conf/app.ini", "a"),
        ("p/spool/README", "r"),
        ("p/own.ini", "o"),
        ("media/list.txt", "l"),
    ];
    let project = folder(&files);
    let definition = checked(&import(&project.path().join("p"), &[]));
    assert_eq!(
        definition["a"]["volumes"],
        json!(["./media/downloads:/d", "./conf:/conf", "./spool:/out", "./media-2:/o"])
    );
    assert_eq!(
        definition["b"]["volumes"],
        json!(["./media:/m:ro", "./conf/app.ini:/app.ini:ro", "./spool:/in:ro"])
    );
    assert!(definition["b"]["files"]["/own.ini"].is_string());
}

#[test]
fn notes_come_once_each_the_blocking_first_and_fit_on_a_screen() {
    let bare: String = (0..422).map(|number| format!("      V{number}:\n")).collect();
    let odd: String = (0..30)
        .map(|number| format!("  s{number}: {{ image: x, environment: *env, devices: [odd{number}] }}\n"))
        .collect();
    let summary = |services: &str| {
        let project = folder(&[(
            "compose.yaml",
            &format!("name: shop\nx-a:\n  b:\n    c: &env\n{bare}services:\n{services}"),
        )]);
        let imported = run(Command::new(program("mcp")).env_clear().arg("import").arg(project.path()));
        assert!(
            imported.clone().ok().contains("V421") && imported.stderr.lines().count() < 24,
            "{}",
            imported.stderr
        );
        imported.stderr
    };
    let lines = summary(
        "  a: { image: x, restart: always, environment: *env, pid: host }\n  b: { image: x, restart: always, environment: *env }",
    );
    assert_eq!(
        lines,
        "To do before it works:\n  compose.yaml:428: a.pid: not carried over\nWorth knowing:\n  compose.yaml:5: a.environment.V0, \
         b.environment.V0, a.environment.V1 and 841 more: no value here, in the environment or in .env, so left out as in compose\n"
    );
    assert!(summary(&odd).contains("of them to do first, are in the definition's comments"));
}

#[test]
fn placement_is_carried_over_when_the_whole_stack_agrees() {
    let global = "{ image: x, platform: linux/arm64/v8, deploy: { mode: global, placement: { constraints: [node.labels.disk == ssd] } } }";
    let definition = checked(&import_text(&format!("services: {{ a: {global} }}")));
    assert_eq!(
        [&definition["replicas"], &definition["require"]],
        [&json!("all"), &json!({ "arch": "arm64", "disk": "ssd" })]
    );
    let mixed =
        import_text(&format!("services: {{ a: {global}, b: {{ image: x, platform: linux/amd64 }} }}"));
    assert_eq!(checked(&mixed)["replicas"], 1);
    assert_notes(&mixed, &["a.deploy.mode: not carried over", "b.platform: not carried over"]);
}

#[test]
fn what_compose_accepts_is_imported_with_a_note_for_each_change() {
    let imported = import_text(
        "
services:
  a:
    image: me/postgres:dev
    build: .
    ports: ['80:80', '0.0.0.0:80:80', '[::]:80:80', '8000-8010:81']
    volumes: [one:/one, './absent.conf:/etc/a.conf:ro']
    stop_grace_period: 99h
    group_add: ['${DOCKER_GID}']
    environment: ['${EXTRA:-}']
    healthcheck: { test: 'true' }
  b: { image: 'postgres:17', ports: ['8000-8010:81'], volumes: [two:/two], depends_on: [a], healthcheck: { test: [] } }
  c: { image: x, network_mode: 'service:a', entrypoint: [/x], command: [], runtime: runc }
volumes: { one: { name: shared }, two: { name: shared } }
networks: { unused: { external: true } }
",
    );
    let definition = checked(&imported);
    assert_eq!(
        [&definition["a"]["ports"], &definition["b"]["ports"]],
        [&json!(["0.0.0.0:80:80", "8000:81"]), &json!(["8001:81"])]
    );
    assert_eq!(definition["b"]["volumes"], json!(["one:/two"]));
    let (blocking, rest) = imported.stderr.split_once("Worth knowing:").unwrap();
    let subjects = blocking.lines().filter_map(|line| line.split(": ").nth(1));
    assert_eq!(Vec::from_iter(subjects), ["./absent.conf", "a.group_add", "b.image", "c.network_mode"]);
    for note in [
        "$DOCKER_GID: not set",
        "a stop waits at most",
        "wait until it is healthy",
        "[::]:80:80: not carried",
    ] {
        assert!(rest.contains(note), "{note} in {rest}");
    }
}
