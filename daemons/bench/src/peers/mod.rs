//! The other programs: what they are, and how each is set up.

pub mod kubernetes;
pub mod nomad;
pub mod proxies;

use std::process::Command;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tool {
    pub program: &'static str,
    pub source: &'static str,
    version_argument: &'static str,
}

const fn tool(program: &'static str, source: &'static str, version_argument: &'static str) -> Tool {
    Tool { program, source, version_argument }
}

pub const K9S: Tool = tool("k9s", "conda-forge's k9s", "version");
pub const API_SERVER: Tool = tool("kube-apiserver", "conda-forge's kubernetes-server", "--version");
pub const ETCD: Tool = tool("etcd", "conda-forge's etcd", "--version");
pub const NOMAD: Tool = tool("nomad", "conda-forge's nomad", "version");
pub const CADDY: Tool = tool("caddy", "conda-forge's caddy", "version");
pub const NGINX: Tool = tool("nginx", "Debian's nginx-light", "-v");
pub const WRK: Tool = tool("wrk", "Debian's wrk", "-v");
pub const H2LOAD: Tool = tool("h2load", "Debian's nghttp2-client", "--version");
pub const DOCKER: Tool = tool("dockerd", "deploy/test-images", "--version");
pub const PODMAN: Tool = tool("podman", "Debian's podman", "--version");
pub const RUNC: Tool = tool("runc", "Debian's runc", "--version");
pub const RESTIC: Tool = tool("restic", "Debian's restic", "version");
pub const ZSTD: Tool = tool("zstd", "Debian's zstd", "--version");
pub const BUSYBOX: Tool = tool("busybox", "Debian's busybox-static", "--help");

impl Tool {
    /// `None` if it is not installed.
    pub fn version(self) -> Option<String> {
        let ran = Command::new(self.program).arg(self.version_argument).output().ok()?;
        let said = String::from_utf8_lossy(&[ran.stdout, ran.stderr].concat()).into_owned();
        let mut numbers = said.split(|it: char| !it.is_ascii_digit() && it != '.');
        let version = numbers.find(|word| word.split('.').filter(|part| !part.is_empty()).count() == 3);
        Some(version.unwrap_or("of unknown version").into())
    }
}
