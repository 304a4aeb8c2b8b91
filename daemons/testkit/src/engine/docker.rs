//! Debian's dockerd, with its default settings, kept in one folder.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::CACHE;

/// dockerd and its containerd write in /run, /etc/docker and /opt whatever they are told.
const START: &str = r#"mount --bind "$1/run" /run
mount -t overlay -o "lowerdir=/etc,upperdir=$1/etc,workdir=$1/work" overlay /etc
mount -t tmpfs none /opt
exec dockerd --data-root "$1/root" --exec-root "$1/run/docker" --host "unix://$1/api.sock""#;

pub(super) fn configure(dir: &Path) {
    assert!(Path::new(CACHE).join("docker").exists(), "this test needs dockerd; run deploy/test");
    for folder in ["run", "etc", "work"] {
        fs::create_dir(dir.join(folder)).unwrap();
    }
}

pub(super) fn environment(dir: &Path) -> Vec<(&'static str, PathBuf)> {
    vec![
        ("DOCKER_HOST", format!("unix://{}/api.sock", dir.display()).into()),
        ("DOCKER_CONFIG", dir.join("client")),
        (
            "PATH",
            format!("{CACHE}/docker/usr/sbin:{CACHE}/docker/usr/bin:/usr/sbin:/usr/bin:/sbin:/bin").into(),
        ),
    ]
}

pub(super) fn daemon(dir: &Path) -> Command {
    let mut command = Command::new("unshare");
    command
        .args(["--mount", "--propagation=slave", "sh", "-ec", START, "start"])
        .arg(dir)
        .envs(environment(dir));
    command
}
