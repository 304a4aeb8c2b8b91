//! Which programs a daemon runs.

use semver::Version;

/// As container images name it.
pub fn architecture() -> &'static str {
    architecture_named(std::env::consts::ARCH)
}

/// From the kernel's name for it.
pub fn architecture_named(machine: &str) -> &str {
    match machine {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

/// The digest of the five programs, from the unit that was installed with them. Empty under any other unit.
pub fn own_build() -> String {
    std::env::var("MCP_BUILD").unwrap_or_default()
}

/// False if either is not a version.
pub fn is_older(version: &str, than: &str) -> bool {
    Version::parse(version).ok().zip(Version::parse(than).ok()).is_some_and(|(version, than)| version < than)
}

#[derive(Debug, Clone, Copy)]
pub struct Release<'a> {
    pub version: &'a str,
    pub arch: &'a str,
    pub build: &'a str,
}

impl Release<'_> {
    /// Builds have no order, but the master is upgraded first. Those for two architectures always differ.
    pub fn is_behind(self, master: Self) -> bool {
        let is_comparable =
            (self.version, self.arch) == (master.version, master.arch) && !master.build.is_empty();
        is_older(self.version, master.version) || is_comparable && self.build != master.build
    }
}

#[cfg(test)]
#[test]
fn a_node_is_behind_by_its_version_or_on_one_architecture_by_its_build() {
    let master = Release { version: "0.10.0", arch: "amd64", build: "b" };
    let nodes = [
        ("0.9.0", "arm64", "", true),
        ("0.10.0-rc.1", "amd64", "b", true),
        ("0.10.0", "amd64", "a", true),
        ("0.10.0", "amd64", "b", false),
        ("0.10.0", "arm64", "a", false),
        ("0.11.0", "amd64", "a", false),
        ("", "amd64", "", false),
    ];
    for (version, arch, build, wanted) in nodes {
        assert_eq!(Release { version, arch, build }.is_behind(master), wanted, "{version} {arch} {build}");
    }
    assert!(!master.is_behind(Release { build: "", ..master }));
}
