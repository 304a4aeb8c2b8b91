//! A container engine of the test's own: its own storage, and its own network namespace.

mod docker;
mod podman;

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
};

use nix::sched::{CloneFlags, setns, unshare};
use rustix::process::{Pid, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::{Background, Ran, Signal, run, until, until_eq};

/// Busybox with all its applets, and `/www/index.html`, which holds "page of v1".
pub const IMAGE: &str = "localhost/box:v1";

/// Makes two tests of a function that takes an [`Engine`], one on podman and one on Docker.
#[macro_export]
macro_rules! on_each_engine {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[test]
            #[ignore = "needs root and podman"]
            fn on_podman() {
                super::$test(&mut $crate::Engine::podman());
            }

            #[test]
            #[ignore = "needs root and Docker"]
            fn on_docker() {
                super::$test(&mut $crate::Engine::docker());
            }
        }
    )+};
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Brand {
    Podman,
    Docker,
}

pub struct Engine {
    pub brand: Brand,
    dir: TempDir,
    service: Option<Background>,
    outer_network: File,
    network: File,
}

impl Engine {
    /// Where it may use a registry without TLS.
    pub const REGISTRY: &str = "127.0.0.1:5000";

    pub fn podman() -> Self {
        Self::start(Brand::Podman)
    }

    pub fn docker() -> Self {
        Self::start(Brand::Docker)
    }

    /// Moves the calling thread, and so all that it starts, into a new network namespace. Needs root.
    fn start(brand: Brand) -> Self {
        let outer_network = File::open("/proc/thread-self/ns/net").unwrap();
        unshare(CloneFlags::CLONE_NEWNET).expect("this test needs root; run deploy/test");
        run(Command::new("ip").args(["link", "set", "lo", "up"])).ok();
        let mut engine = Self::with_own_storage(brand, outer_network);
        engine.start_service();
        engine.import(IMAGE, "page of v1");
        engine
    }

    /// A podman in the same network namespace and with no service, as on an operator's machine. Drop it first.
    pub fn beside(&self) -> Self {
        let podman = Self::with_own_storage(Brand::Podman, self.network.try_clone().unwrap());
        podman.import(IMAGE, "page of v1");
        podman
    }

    fn with_own_storage(brand: Brand, outer_network: File) -> Self {
        let network = File::open("/proc/thread-self/ns/net").unwrap();
        // Both engines refuse a long path for their sockets, so this is not under $TMPDIR.
        let dir = tempfile::Builder::new().prefix("mcp-").tempdir_in("/tmp").unwrap();
        match brand {
            Brand::Podman => podman::configure(dir.path()),
            Brand::Docker => docker::configure(dir.path()),
        }
        Self { brand, dir, service: None, outer_network, network }
    }

    /// Moves the calling thread into this one's network namespace.
    pub(crate) fn enter(&self) {
        setns(&self.network, CloneFlags::CLONE_NEWNET).unwrap();
    }

    pub(crate) fn leave(&self) {
        setns(&self.outer_network, CloneFlags::CLONE_NEWNET).unwrap();
    }

    /// Stops every container and deletes the engine's records of them, as after a crash that it did not survive.
    pub fn lose_database(&mut self) {
        self.kill_service();
        if self.brand == Brand::Docker {
            return fs::remove_dir_all(self.dir.path().join("root/containers")).unwrap();
        }
        self.run(&["stop", "--all", "--time=0"]).ok();
        for database in ["root/libpod/bolt_state.db", "root/db.sql"] {
            let _ = fs::remove_file(self.dir.path().join(database));
        }
    }

    /// What makes any `podman` or `docker` command use this engine.
    pub fn environment(&self) -> Vec<(&'static str, PathBuf)> {
        match self.brand {
            Brand::Podman => podman::environment(self.dir.path()),
            Brand::Docker => docker::environment(self.dir.path()),
        }
    }

    pub fn socket(&self) -> PathBuf {
        self.dir.path().join("api.sock")
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(match self.brand {
            Brand::Podman => "podman",
            Brand::Docker => "docker",
        });
        command.args(arguments).envs(self.environment()).env_remove("CONTAINER_HOST");
        command
    }

    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> Ran {
        run(&mut self.command(arguments))
    }

    /// Docker Compose, on this engine.
    pub fn compose(&self, folder: &Path, arguments: &[&str]) -> Ran {
        let mut compose = Command::new(Path::new(crate::CACHE).join("docker-compose/bin/docker-compose"));
        run(compose.args(arguments).current_dir(folder).env_clear().envs(self.environment()))
    }

    /// [`IMAGE`] under another name, with these lines of a Dockerfile.
    pub fn derive(&self, name: &str, lines: &str) {
        let source = tempfile::tempdir().unwrap();
        fs::write(source.path().join("Dockerfile"), format!("FROM {IMAGE}\n{lines}")).unwrap();
        // Podman's own format has no HEALTHCHECK.
        let format = (self.brand == Brand::Podman).then_some("--format=docker");
        let words = ["build", "--network=none", "--tag", name]
            .into_iter()
            .chain(format)
            .chain(source.path().to_str());
        self.run(&Vec::from_iter(words)).ok();
    }

    pub fn start_service(&mut self) {
        let address = format!("unix://{}", self.socket().display());
        let mut command = match self.brand {
            Brand::Podman => self.command(&["system", "service", "--time=0", &address]),
            Brand::Docker => docker::daemon(self.dir.path()),
        };
        // After a kill for memory, conmon leaves a file in its current folder.
        let service = Background::start(command.current_dir(self.dir.path()));
        let is_listening = || std::os::unix::net::UnixStream::connect(self.socket()).is_ok();
        until(|| (is_listening(), service.stderr()), |(is_up, _)| *is_up);
        self.service = Some(service);
        // dockerd listens long before it answers.
        self.run(&["version"]).ok();
    }

    pub fn service_pid(&self) -> u32 {
        self.service.as_ref().unwrap().pid()
    }

    /// Podman's containers go on running. Docker's stop with it.
    pub fn kill_service(&mut self) {
        if let Some(service) = self.service.take().filter(|_| self.brand == Brand::Docker) {
            crate::signal(service.pid(), Signal::TERM);
            service.finish();
        }
        let _ = fs::remove_file(self.socket());
    }

    /// Whether it has an "image", a "container", a "network" or a "volume" of this name.
    pub fn has(&self, kind: &str, name: &str) -> bool {
        self.run(&[kind, "inspect", name]).code == Some(0)
    }

    /// Ends a container at once, and removes it.
    pub fn remove(&self, container: &str) {
        match self.brand {
            Brand::Podman => self.run(&["rm", "--force", "--time=0", container]).ok(),
            Brand::Docker => self.run(&["rm", "--force", container]).ok(),
        };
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
        self.run(&["import", archive.to_str().unwrap(), name]).ok();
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

    /// What the engine says of a component's container, or null if it has none.
    pub fn inspect(&self, service: &str, component: &str) -> Value {
        let inspect = |id: String| {
            serde_json::from_str::<Value>(&self.run(&["inspect", &id]).stdout).ok()?.get(0).cloned()
        };
        let mut all = self.containers(service).into_iter().filter_map(inspect);
        all.find(|container| container["Config"]["Labels"]["mcp.component"] == component).unwrap_or_default()
    }

    /// How many conmon or shim processes there are, each of which watches a container or an exec.
    pub fn monitors(&self) -> usize {
        let name = |pid: Pid| fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
        self.helpers()
            .into_iter()
            .map(name)
            .filter(|it| ["conmon", "containerd-shim"].contains(&it.trim()))
            .count()
    }

    /// The processes whose command lines name this engine's folder.
    fn helpers(&self) -> Vec<Pid> {
        let is_ours = |process: &fs::DirEntry| {
            let words = fs::read(process.path().join("cmdline")).unwrap_or_default();
            String::from_utf8_lossy(&words).contains(&*self.dir.path().to_string_lossy())
        };
        let pid = |process: fs::DirEntry| Pid::from_raw(process.file_name().to_str()?.parse().ok()?);
        fs::read_dir("/proc").unwrap().flatten().filter(is_ours).filter_map(pid).collect()
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.enter();
        if let Some(service) = self.service.as_ref().and_then(|it| Pid::from_raw(it.pid().try_into().ok()?)) {
            let _ = kill_process(service, Signal::CONT);
        }
        let _ = match self.brand {
            Brand::Podman => self.command(&["rm", "--all", "--force", "--time=0"]).output(),
            Brand::Docker => {
                let remove = "docker ps --all --quiet | xargs -r docker rm --force";
                Command::new("sh").args(["-c", remove]).envs(self.environment()).output()
            }
        };
        self.kill_service();
        // Podman's monitor of each exec would stay for `exit_command_delay`.
        let end_helpers =
            || self.helpers().into_iter().filter(|pid| kill_process(*pid, Signal::KILL).is_ok()).count();
        until_eq(end_helpers, 0);
        self.leave();
    }
}
