//! Settings that keep a rootful podman in one folder.

use std::{
    fs,
    path::{Path, PathBuf},
};

use rustix::process::{Resource, getrlimit};

use super::Engine;

const HELPERS: &str = "/usr/lib/podman";

pub(super) fn configure(dir: &Path) {
    let root = dir.display();
    let files = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX).min(20_000);
    let settings = format!(
        "[containers]\ndefault_ulimits = ['nofile={files}:{files}', 'nproc=4096:4096']\n\
             [engine]\nruntime = 'runc'\ncgroup_manager = 'cgroupfs'\nevents_logger = 'file'\n\
             lock_type = 'file'\nexit_command_delay = 10\ntmp_dir = '{root}/tmp'\n\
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
    mcp_proto::files::write_atomically(&dir.join("helpers/netavark"), netavark, 0o755).unwrap();
    fs::write(dir.join("containers.conf"), settings).unwrap();
    fs::write(dir.join("storage.conf"), storage).unwrap();
    let registries = format!("[[registry]]\nlocation = '{}'\ninsecure = true\n", Engine::REGISTRY);
    fs::write(dir.join("registries.conf"), registries).unwrap();
}

pub(super) fn environment(dir: &Path) -> Vec<(&'static str, PathBuf)> {
    vec![
        ("CONTAINERS_CONF", dir.join("containers.conf")),
        ("CONTAINERS_STORAGE_CONF", dir.join("storage.conf")),
        ("CONTAINERS_REGISTRIES_CONF", dir.join("registries.conf")),
    ]
}
