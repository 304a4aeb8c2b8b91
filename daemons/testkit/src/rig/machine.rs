//! One Debian machine under systemd-nspawn.

use std::{
    fs::{self, File},
    net::Ipv4Addr,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
    time::{Duration, Instant},
};

use serde_json::json;
use tempfile::TempDir;

use super::{LONG_DEADLINE, REGISTRY_PORT, Wiring, network::Namespace, repository};
use crate::{Background, CACHE, Ran, program, run, until, until_eq};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Debian {
    /// 12, with podman 4.3 and Docker 20.10.
    Bookworm,
    /// 13, with podman 5.4 and Docker 26.
    Trixie,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Uplink {
    Direct,
    /// Through a router of its own, which forwards only SSH to it.
    Nat,
}

/// The package's name and its file, made once from the programs under test. The file is open and deleted, so that it
/// goes when the tests end.
static PACKAGE: LazyLock<(PathBuf, File)> = LazyLock::new(|| {
    let output = tempfile::tempdir().unwrap();
    let mut package = Command::new(repository().join("deploy/package"));
    package.args(["--deb", "--programs"]).arg(program("")).arg("--output").arg(output.path());
    package.env("DPKG_DEB_COMPRESSOR_TYPE", "none");
    let path = PathBuf::from(Background::start(&mut package).finish_within(LONG_DEADLINE).ok().trim());
    (path.file_name().unwrap().into(), File::open(path).unwrap())
});

static CGROUP_V2: LazyLock<PathBuf> = LazyLock::new(|| {
    let mounts = run(Command::new("findmnt").args(["-n", "-t", "cgroup2", "-o", "TARGET"])).ok();
    mounts.lines().next().unwrap().into()
});

/// In a mount namespace of its own, nspawn sees only cgroup v2, even on a hybrid machine, and a private /run.
const BOOT: &str = r#"echo $$ >"$2/cgroup.procs"
mount --bind "$1" /sys/fs/cgroup
mount -t tmpfs none /run
export SYSTEMD_NSPAWN_UNIFIED_HIERARCHY=1 SYSTEMD_NSPAWN_API_VFS_WRITABLE=network
exec systemd-nspawn --boot --directory="$3" --bind-ro="$4:/opt/debs" --machine="$5" --register=no --keep-unit \
  --console=pipe --resolv-conf=off --link-journal=no --capability=CAP_NET_ADMIN --system-call-filter='@keyring bpf'"#;

/// Joins the machine's cgroup first, or logind and podman can't place the caller.
const ENTER: &str = r#"echo $$ >"$1/payload/init.scope/cgroup.procs"
exec nsenter --target "$2" --all env -i -C /root HOME=/root TERM=xterm-256color LANG=C.UTF-8 \
  PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin bash -ec "$3""#;

struct Booted {
    init: u32,
    _nspawn: Background,
    namespace: Namespace,
}

pub struct Machine {
    pub name: String,
    number: u8,
    base: PathBuf,
    wiring: Wiring,
    uplink: Uplink,
    booted: Option<Booted>,
    dir: TempDir,
}

impl Machine {
    pub(super) fn new(name: &str, number: u8, debian: Debian, wiring: Wiring, uplink: Uplink) -> Self {
        let base = Path::new(CACHE).join(format!("{debian:?}").to_lowercase());
        assert!(base.exists(), "{} is missing; run deploy/test", base.display());
        // Not in /tmp, which may be a tmpfs, where overlay storage does not work.
        let dir = tempfile::Builder::new().prefix("mcp-machine-").tempdir_in("/var/tmp").unwrap();
        let mut machine = Self { name: name.into(), number, base, wiring, uplink, booted: None, dir };
        run(Command::new("cp").args(["-a", "--reflink=auto"]).arg(&machine.base).arg(machine.path("/"))).ok();

        machine.write("/etc/hostname", name);
        machine.write("/etc/hosts", &format!("127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {name}\n"));
        machine.write("/etc/resolv.conf", &format!("nameserver {}\n", wiring.gateway()));

        let mirror = format!("{}:{REGISTRY_PORT}", wiring.gateway());
        let for_podman =
            format!("[[registry]]\nprefix = 'docker.io'\nlocation = '{mirror}'\ninsecure = true\n");
        machine.write("/etc/containers/registries.conf.d/mirror.conf", &for_podman);
        let for_docker =
            json!({ "registry-mirrors": [format!("http://{mirror}")], "insecure-registries": [mirror] });
        machine.write("/etc/docker/daemon.json", &for_docker.to_string());
        // With hybrid cgroups, v2 has no controllers, and podman's default limit would fail every container.
        if !fs::read_to_string(CGROUP_V2.join("cgroup.subtree_control")).unwrap().contains("pids") {
            machine.write("/etc/containers/containers.conf.d/pids.conf", "[containers]\npids_limit = 0\n");
        }
        machine.boot();
        machine
    }

    pub(super) fn bring_package(&self) {
        let (package, file) = &*PACKAGE;
        let source = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file));
        fs::copy(source, self.path("/root").join(package)).unwrap();
    }

    /// Its router gets a public address that ends in `number`, until the next boot.
    pub fn renumber_router(&self, number: u8) {
        self.booted.as_ref().unwrap().namespace.renumber_router(number);
    }

    /// On the overlay, or on the LAN if that is all there is.
    pub fn address(&self) -> Ipv4Addr {
        self.wiring.private().address(self.number)
    }

    pub fn public_address(&self) -> Ipv4Addr {
        self.wiring.public().address(self.number)
    }

    /// Where one of its files is, seen from outside.
    pub fn path(&self, inside: &str) -> PathBuf {
        self.dir.path().join("root").join(inside.trim_start_matches('/'))
    }

    /// Its /run, which is not among those files.
    pub fn runtime_path(&self) -> PathBuf {
        format!("/proc/{}/root/run", self.booted.as_ref().unwrap().init).into()
    }

    pub fn write(&self, inside: &str, text: &str) {
        fs::create_dir_all(self.path(inside).parent().unwrap()).unwrap();
        fs::write(self.path(inside), text).unwrap();
    }

    fn cgroup(&self) -> PathBuf {
        CGROUP_V2.join(self.dir.path().file_name().unwrap())
    }

    /// Returns when systemd has started all that is enabled.
    pub fn boot(&mut self) {
        let mut namespace = match self.uplink {
            Uplink::Direct => Namespace::new(self.wiring, self.number),
            Uplink::Nat => Namespace::behind_nat(self.wiring, self.number),
        };
        if self.wiring != Wiring::LateOverlay {
            namespace.plug(self.wiring.private());
        }
        fs::create_dir(self.cgroup()).unwrap();
        let mut command = Command::new("nsenter");
        command.arg(format!("--net={}", namespace.path()));
        // If the tests are killed, nspawn shuts the machine down.
        command.args(["setpriv", "--pdeathsig=TERM", "unshare", "--mount", "sh", "-ec", BOOT, "boot"]);
        command.args([CGROUP_V2.clone(), self.cgroup(), self.path("/"), self.base.with_extension("debs")]);
        let nspawn = Background::start(command.arg(&self.name));

        let find_init =
            || run(Command::new("pgrep").args(["-x", "systemd", "-P", &nspawn.pid().to_string()]));
        let (init, _) = until(|| (find_init(), nspawn.stderr()), |(found, _)| found.code == Some(0));
        let init = init.stdout.trim().parse().unwrap();
        let state =
            || run(&mut self.enter(init, "systemctl is-system-running || systemctl list-jobs")).stdout;
        until(state, |state| state.starts_with("running") || state.starts_with("degraded"));
        namespace.plug(self.wiring.private());
        self.booted = Some(Booted { init, _nspawn: nspawn, namespace });
    }

    /// In good order, as `poweroff` does.
    pub fn shut_down(&mut self) {
        let _ = self.command("systemctl poweroff --no-wall").output();
        assert!(self.empties_within(LONG_DEADLINE), "{} did not shut down", self.name);
        self.cut_power();
    }

    pub fn reboot(&mut self) {
        self.shut_down();
        self.boot();
    }

    /// Kills every process. Unlike a real power cut, it loses nothing that was written and not yet synced.
    pub fn cut_power(&mut self) {
        let _ = fs::write(self.cgroup().join("cgroup.kill"), "1");
        self.empties_within(LONG_DEADLINE);
        self.booted = None;
        let _ = Command::new("find").arg(self.cgroup()).args(["-depth", "-type", "d", "-delete"]).output();
    }

    fn empties_within(&self, time: Duration) -> bool {
        let (deadline, events) = (Instant::now() + time, self.cgroup().join("cgroup.events"));
        while fs::read_to_string(&events).is_ok_and(|events| events.contains("populated 1")) {
            if Instant::now() > deadline {
                return false;
            }
            std::thread::sleep(Duration::from_millis(25));
        }
        true
    }

    fn enter(&self, init: u32, script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-ec", ENTER, "enter"]).arg(self.cgroup()).args([&init.to_string(), script]);
        command
    }

    /// Runs `script` as root, in root's home, and stops at its first failure.
    pub fn command(&self, script: &str) -> Command {
        self.enter(self.booted.as_ref().expect("the machine is down").init, script)
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> Ran {
        Background::start(&mut self.command(script)).finish_within(LONG_DEADLINE)
    }

    #[track_caller]
    pub fn until_prints(&self, script: &str, wanted: &str) {
        until_eq(|| self.sh(script).stdout.trim().to_owned(), wanted);
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if std::thread::panicking() && self.booted.is_some() {
            let journal =
                self.command("journalctl -u 'mcp-*' -o cat | grep -v ' INFO ' | tail -n 15").output();
            let text = journal.map(|output| output.stdout).unwrap_or_default();
            eprintln!("--- {}\n{}", self.name, String::from_utf8_lossy(&text));
        }
        self.cut_power();
    }
}
