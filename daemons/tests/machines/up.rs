//! `mcp up` on one machine: refused, killed, run again, and run on the machine itself.

use std::{fs, time::Duration};

use mcp_testkit::{Background, Debian, Machine, Rig, Terminal, Uplink, Wiring, program, until, until_within};

use super::{PAGE, root_at, until_page, until_well};

const LONG: Duration = Duration::from_secs(300);
const STEPS: [&str; 10] = [
    "checking the machine",
    "copying the programs",
    "installing podman",
    "making the master",
    "installing WireGuard",
    "starting the private network",
    "starting the master",
    "logging you in",
    "joining as oak",
    "checking the node",
];

fn add_user(machine: &Machine, rule: &str) {
    let script = "useradd -m ada; echo ada:sesame | chpasswd; cp -r .ssh ~ada/; chown -R ada: ~ada";
    machine.sh(&format!("{script}; echo 'ada ALL=(ALL) {rule} ALL' >/etc/sudoers.d/ada")).ok();
}

fn refusals_change_nothing(rig: &Rig, oak: &Machine) {
    let files = || oak.sh("find /usr/local /etc /srv /var/lib/dpkg/status -type f -printf '%p %T@\\n'").ok();
    let (before, root) = (files(), root_at(oak));
    rig.mcp(&["up", &root]).fails_with("add --yes to accept the certificate authority's terms");
    rig.mcp(&["up", "nobody@203.0.113.1"]).fails_with("Permission denied");

    rig.sh("mkdir arm; for name in mcp mcp-{console,master,agent,proxy}; do cp /bin/true arm/$name; printf '\\267' | dd of=arm/$name bs=1 seek=18 conv=notrunc; done").ok();
    oak.sh("systemd-run --unit=web --socket-property=ListenStream=443 true").ok();
    let ran = rig
        .mcp(&["up", &root, "--yes", "--programs", "arm"])
        .fails_with("it is amd64, and the programs are for arm64");
    assert!(ran.stderr.contains("port 443 is taken by systemd"), "{}", ran.stderr);
    oak.sh("systemctl stop web.socket").ok();
    assert_eq!(files(), before);
    assert!(!rig.config_dir().exists());
}

/// What must be made only once.
fn identity(oak: &Machine) -> Vec<String> {
    let files = "/var/lib/mcp-master/keys/{ca.pem,token.key} /var/lib/mcp-network/key /etc/mcp/*.toml";
    // The lock waits for the step that was left running.
    oak.sh(&format!("flock /run/mcp-step.lock sha256sum {files} || true"))
        .ok()
        .lines()
        .map(Into::into)
        .collect()
}

#[test]
#[ignore = "needs root and the test images"]
fn up_killed_at_each_step_and_run_again_ends_in_the_same_fleet() {
    let rig = Rig::new(Wiring::Internet);
    let oak = rig.server("oak", 1, Debian::Bookworm, Uplink::Direct);
    add_user(&oak, "NOPASSWD:");
    refusals_change_nothing(&rig, &oak);

    let (up, mut made) = (["up", "ada@203.0.113.1", "--no-acme", "--domain", "example.net"], Vec::new());
    let is_in_a_step = || {
        fs::read_dir(oak.runtime_path())
            .unwrap()
            .flatten()
            .any(|it| it.path().is_dir() && it.file_name().to_string_lossy().starts_with("mcp-step."))
    };
    for step in STEPS {
        let running = Background::start(rig.command(program("mcp")).args(up));
        let said =
            until_within(LONG, || running.stderr(), |said| said.contains(step) || said.contains("error:"));
        assert!(said.contains(step), "{said}");
        until(
            || is_in_a_step() || running.stderr() != said || !running.stdout().is_empty(),
            |has_begun| *has_begun,
        );
        drop(running);
        let now = identity(&oak);
        assert!(made.iter().all(|it| now.contains(it)), "after {step}: {made:#?} {now:#?}");
        made = now;
    }
    rig.mcp(&up).ok();
    let daemons = || oak.sh("systemctl show -P MainPID mcp-{master,network,agent,proxy}").ok();
    let running = daemons();
    rig.mcp(&up).ok();
    assert_eq!((identity(&oak), daemons()), (made.clone(), running));
    assert_eq!((made.len(), rig.list(&["node", "list"]).len(), rig.list(&["user", "list"]).len()), (7, 1, 1));
    until_well(&rig, &oak);
    assert!(rig.sh("ssh ada@203.0.113.1 mcp node list").ok().contains("healthy"));
    fs::write(
        rig.config_dir().join("services/hello.toml"),
        &rig.blocks("fleet.md", "Three commands", "toml")[0],
    )
    .unwrap();
    rig.mcp(&["deploy", "hello"]).ok();
    until_page(&rig, &oak, "hello.example.net", PAGE);

    rig.mcp(&["up", &root_at(&oak), "--restore", "/mnt/remote"])
        .fails_with("it has a fleet, which --restore would replace");
    // Another fleet has the same private address, and must not be taken for this one.
    let elm = rig.server("elm", 2, Debian::Trixie, Uplink::Direct);
    rig.mcp(&["up", &root_at(&elm), "--yes"]).fails_with("is for another fleet");
    up_on_the_machine_itself(&elm);
    rig.mcp(&["node", "add", &root_at(&elm)]).fails_with("it is the master of another fleet");
    rig.mcp(&["--fleet", "other", "up", &root_at(&elm)]).ok();
    assert_eq!(rig.list(&["--fleet", "other", "node", "list"])[0]["name"], "elm");
    assert_eq!((identity(&oak), &rig.list(&["node", "list"])[0]["name"]), (made, &"oak".into()));
}

/// From the tarball, as a user whom sudo asks for a password.
fn up_on_the_machine_itself(elm: &Machine) {
    add_user(elm, "");
    let mut package = std::process::Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/package"));
    package.args(["--tarball", "--programs"]).arg(program("")).arg("--output").arg(elm.path("/opt"));
    Background::start(&mut package).finish_within(LONG).ok();
    let up = "cd /opt; tar -xf metacircular-*.tar.gz; runuser -l ada -c '/opt/metacircular-*/mcp up --no-acme && mcp node list'";
    let mut terminal = Terminal::start(&elm.command(up), 200, 50);
    terminal.until_line(&["Password for sudo"]);
    terminal.press("sesame\r");
    terminal.until_line(&["Go on?"]);
    terminal.press("y\r");
    terminal.until_line_within(LONG, &["elm", "master", "healthy"]);
    assert!(terminal.until_exit() == 0 && !terminal.text().contains("sesame"));
}
