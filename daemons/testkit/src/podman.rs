//! A podman of the test's own: its own storage, and its own network namespace.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
};

use nix::sched::{CloneFlags, setns, unshare};
use rustix::process::{Resource, getrlimit};
use serde_json::Value;
use tempfile::TempDir;

use crate::{Background, Ran, run, until_eq};

/// Busybox with all its applets, and `/www/index.html`, which holds "page of v1".
pub const IMAGE: &str = "localhost/box:v1";

const HELPERS: &str = "/usr/lib/podman";

pub struct Podman {
    dir: TempDir,
    service: Option<Background>,
    outer_network: File,
    network: File,
}

impl Podman {
    /// Where it may use a registry without TLS.
    pub const REGISTRY: &str = "127.0.0.1:5000";

    /// Moves the calling thread, and so all that it starts, into a new network namespace. Needs root.
    pub fn start() -> Self {
        let outer_network = File::open("/proc/thread-self/ns/net").unwrap();
        unshare(CloneFlags::CLONE_NEWNET).expect("this test needs root; run deploy/test");
        run(Command::new("ip").args(["link", "set", "lo", "up"])).ok();
        let mut podman = Self::with_own_storage(outer_network);
        podman.start_service();
        podman
    }

    /// Another, in the same network namespace and with no service, as on an operator's machine. Drop it first.
    pub fn beside(&self) -> Self {
        Self::with_own_storage(self.network.try_clone().unwrap())
    }

    fn with_own_storage(outer_network: File) -> Self {
        let network = File::open("/proc/thread-self/ns/net").unwrap();
        // Podman refuses a long runroot, so this is not under $TMPDIR.
        let dir = tempfile::Builder::new().prefix("mcp-").tempdir_in("/tmp").unwrap();
        let root = dir.path().display();
        let files = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX).min(20_000);
        let settings = format!(
            "[containers]\ndefault_ulimits = ['nofile={files}:{files}', 'nproc=4096:4096']\n\
             [engine]\nruntime = 'runc'\ncgroup_manager = 'cgroupfs'\nevents_logger = 'file'\n\
             lock_type = 'file'\nexit_command_delay = 1\ntmp_dir = '{root}/tmp'\n\
             helper_binaries_dir = ['{root}/helpers', '{HELPERS}']\n\
             [network]\nnetwork_backend = 'netavark'\nnetwork_config_dir = '{root}/net'\n"
        );
        let storage = format!(
            "[storage]\ndriver = 'overlay'\ngraphroot = '{root}/root'\nrunroot = '{root}/run'\n\
             [storage.options.overlay]\nskip_mount_home = 'true'\n"
        );
        // Podman gives netavark one folder for the whole machine, and so one name server, in the wrong namespace.
        let netavark = format!(
            "#!/bin/sh\ntest \"$1\" = --config && shift 2\nexec {HELPERS}/netavark --config {root}/tmp \"$@\"\n"
        );
        mcp_proto::files::write_atomically(&dir.path().join("helpers/netavark"), netavark, 0o755).unwrap();
        fs::write(dir.path().join("containers.conf"), settings).unwrap();
        fs::write(dir.path().join("storage.conf"), storage).unwrap();
        let registries = format!("[[registry]]\nlocation = '{}'\ninsecure = true\n", Self::REGISTRY);
        fs::write(dir.path().join("registries.conf"), registries).unwrap();

        let podman = Self { dir, service: None, outer_network, network };
        podman.import(IMAGE, "page of v1");
        podman
    }

    /// Moves the calling thread into this one's network namespace.
    pub(crate) fn enter(&self) {
        setns(&self.network, CloneFlags::CLONE_NEWNET).unwrap();
    }

    pub(crate) fn leave(&self) {
        setns(&self.outer_network, CloneFlags::CLONE_NEWNET).unwrap();
    }

    /// Stops every container and deletes podman's own database, as after a crash that it did not survive.
    pub fn lose_database(&mut self) {
        self.kill_service();
        self.run(&["stop", "--all", "--time=0"]).ok();
        for database in ["root/libpod/bolt_state.db", "root/db.sql"] {
            let _ = fs::remove_file(self.dir.path().join(database));
        }
    }

    /// What makes any podman command use this one's storage.
    pub fn environment(&self) -> [(&'static str, PathBuf); 3] {
        let file = |name| self.dir.path().join(name);
        [
            ("CONTAINERS_CONF", file("containers.conf")),
            ("CONTAINERS_STORAGE_CONF", file("storage.conf")),
            ("CONTAINERS_REGISTRIES_CONF", file("registries.conf")),
        ]
    }

    pub fn socket(&self) -> PathBuf {
        self.dir.path().join("api.sock")
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("podman");
        command.args(arguments).envs(self.environment()).env_remove("CONTAINER_HOST");
        command
    }

    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> Ran {
        run(&mut self.command(arguments))
    }

    pub fn start_service(&mut self) {
        let address = format!("unix://{}", self.socket().display());
        self.service =
            Some(Background::start(&mut self.command(&["system", "service", "--time=0", &address])));
        until_eq(|| std::os::unix::net::UnixStream::connect(self.socket()).is_ok(), true);
    }

    /// Containers go on running.
    pub fn kill_service(&mut self) {
        self.service = None;
        let _ = fs::remove_file(self.socket());
    }

    /// Makes an image like [`IMAGE`] with another page.
    pub fn import(&self, name: &str, page: &str) {
        self.import_with(name, page, &[]);
    }

    /// It also has these programs of this machine, and their libraries.
    pub fn import_with(&self, name: &str, page: &str, programs: &[&str]) {
        let tree = tempfile::tempdir().unwrap();
        let (bin, archive) = (tree.path().join("bin"), self.dir.path().join("image.tar"));
        for folder in ["bin", "www", "tmp"] {
            fs::create_dir(tree.path().join(folder)).unwrap();
        }
        fs::write(tree.path().join("www/index.html"), page).unwrap();
        fs::copy("/bin/busybox", bin.join("busybox"))
            .expect("this test needs busybox-static; run deploy/test");
        for applet in
            run(Command::new("/bin/busybox").arg("--list")).ok().lines().filter(|it| *it != "busybox")
        {
            std::os::unix::fs::symlink(Path::new("busybox"), bin.join(applet)).unwrap();
        }
        for program in programs {
            let libraries = run(Command::new("ldd").arg(program)).ok();
            for file in libraries.split_whitespace().filter(|word| word.starts_with('/')).chain([*program]) {
                let inside = tree.path().join(&file[1..]);
                fs::create_dir_all(inside.parent().unwrap()).unwrap();
                fs::copy(file, inside).unwrap();
            }
        }
        run(Command::new("tar").arg("-C").arg(tree.path()).arg("-cf").arg(&archive).arg(".")).ok();
        self.run(&["import", "--quiet", archive.to_str().unwrap(), name]).ok();
    }

    /// The ids of a service's containers, in any state.
    pub fn containers(&self, service: &str) -> Vec<String> {
        let filter = format!("label=mcp.service={service}");
        self.run(&["ps", "--all", "--quiet", "--no-trunc", "--filter", &filter])
            .ok()
            .lines()
            .map(Into::into)
            .collect()
    }

    /// What podman says of a component's container, or null if it has none.
    pub fn inspect(&self, service: &str, component: &str) -> Value {
        let inspect = |id: String| {
            serde_json::from_str::<Value>(&self.run(&["inspect", &id]).stdout).ok()?.get(0).cloned()
        };
        let mut all = self.containers(service).into_iter().filter_map(inspect);
        all.find(|container| container["Config"]["Labels"]["mcp.component"] == component).unwrap_or_default()
    }
}

impl Drop for Podman {
    fn drop(&mut self) {
        self.enter();
        let _ = self.command(&["rm", "--all", "--force", "--time=0"]).output();
        self.kill_service();
        // Podman's monitors and their clean-up commands end a moment after what they watched.
        let is_ours = |process: fs::DirEntry| {
            let words = fs::read(process.path().join("cmdline")).unwrap_or_default();
            String::from_utf8_lossy(&words).contains(&*self.dir.path().to_string_lossy())
        };
        if !std::thread::panicking() {
            until_eq(|| fs::read_dir("/proc").unwrap().flatten().any(is_ours), false);
        }
        self.leave();
    }
}
