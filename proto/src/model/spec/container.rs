//! The keys that set up a container's own surroundings: its names, limits and confinement.

use std::{fmt, net::IpAddr, path::PathBuf, str::FromStr};

use serde::Serialize;

use super::volume::climbs;
use crate::{BadValue, serde_as_text, size::Size, text::suggest};

/// The engines' 64 MiB is too little for a parallel join in PostgreSQL. What is not used takes no memory.
pub const DEFAULT_SHM_SIZE: Size = Size(1 << 30);

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Container {
    /// `None`: the component's name.
    pub hostname: Option<NetworkName>,
    pub aliases: Vec<NetworkName>,
    pub extra_hosts: Vec<ExtraHost>,
    pub working_dir: Option<String>,
    /// `None`: only for an `exec` health check.
    pub init: Option<bool>,
    pub shm_size: Option<Size>,
    pub tmpfs: Vec<Tmpfs>,
    pub ulimits: Vec<Ulimit>,
    pub pids_limit: Option<u32>,
    pub read_only: bool,
    pub cap_drop: Vec<String>,
    pub group_add: Vec<String>,
    pub security_opt: Vec<SecurityOption>,
    pub privileged: bool,
}

/// A name on a container's network. Unlike a hostname on the internet, it may have an underscore.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct NetworkName(String);

impl FromStr for NetworkName {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let name = text.trim();
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && !label.starts_with('-')
                && label.bytes().all(|it| it.is_ascii_alphanumeric() || b"_-".contains(&it))
        };
        (name.len() <= 253 && name.split('.').all(is_label)).then(|| Self(name.into())).ok_or_else(|| {
            BadValue(format!(
                "{text:?} is not one host's name; use letters, digits and . _ -, as in \"app_db\""
            ))
        })
    }
}

impl fmt::Display for NetworkName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

serde_as_text!(NetworkName);

/// A line of /etc/hosts.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ExtraHost {
    pub name: NetworkName,
    /// `None`: the node.
    pub address: Option<IpAddr>,
}

const THE_NODE: &str = "host-gateway";

impl FromStr for ExtraHost {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let bad = || {
            BadValue(format!(
                "{text:?} is not a host; write it like \"nas:192.0.2.7\" or \"node:{THE_NODE}\""
            ))
        };
        let (name, address) = text.split_once(['=', ':']).ok_or_else(bad)?;
        let address = match address.trim() {
            THE_NODE => None,
            address => Some(address.trim_matches(['[', ']']).parse().map_err(|_| bad())?),
        };
        Ok(Self { name: name.parse().map_err(|_| bad())?, address })
    }
}

impl fmt::Display for ExtraHost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.name, self.address.map_or(THE_NODE.into(), |it| it.to_string()))
    }
}

serde_as_text!(ExtraHost);

/// A file system in memory: `container_path[:options]`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Tmpfs {
    pub path: PathBuf,
    pub size: Option<Size>,
    pub mode: Option<u16>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub is_executable: bool,
    pub is_read_only: bool,
}

impl Tmpfs {
    /// As the kernel takes them.
    pub fn options(&self) -> Vec<String> {
        let size = self.size.map(|size| format!("size={}", size.to_string().trim_end_matches(['i', 'B'])));
        let options = [
            size.map(|it| it.to_ascii_lowercase()),
            self.mode.map(|mode| format!("mode={mode:o}")),
            self.uid.map(|uid| format!("uid={uid}")),
            self.gid.map(|gid| format!("gid={gid}")),
            self.is_executable.then(|| "exec".into()),
            self.is_read_only.then(|| "ro".into()),
        ];
        options.into_iter().flatten().collect()
    }

    fn set(&mut self, option: &str) -> Option<()> {
        match option.split_once('=').unwrap_or((option, "")) {
            ("size", size) => self.size = Some(size.parse().ok().filter(|it: &Size| it.0 >= 4096)?),
            ("mode", mode) => self.mode = Some(u16::from_str_radix(mode, 8).ok().filter(|it| *it <= 0o7777)?),
            ("uid", id) => self.uid = Some(id.parse().ok()?),
            ("gid", id) => self.gid = Some(id.parse().ok()?),
            (flag @ ("exec" | "noexec"), "") => self.is_executable = flag == "exec",
            (flag @ ("ro" | "rw"), "") => self.is_read_only = flag == "ro",
            ("nosuid" | "nodev" | "", "") => {}
            _ => return None,
        }
        Some(())
    }
}

impl FromStr for Tmpfs {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let bad = |why: &str| BadValue(format!("{text:?} is not a valid tmpfs; {why}"));
        let (path, options) = text.trim().split_once(':').unwrap_or((text.trim(), ""));
        let is_plain =
            !climbs(path) && !path.contains(|it: char| it == ',' || it.is_whitespace() || it.is_control());
        if !path.starts_with('/') || path.trim_matches('/').is_empty() || !is_plain {
            return Err(bad("write one whole path in the container, as in \"/tmp\" or \"/run:size=64m\""));
        }
        let mut tmpfs = Self { path: PathBuf::from(path).components().collect(), ..Self::default() };
        for option in options.split(',') {
            tmpfs.set(option.trim()).ok_or_else(|| {
                bad("its options are size=64m, mode=1777, uid=, gid=, exec, noexec, ro, rw, nosuid and nodev")
            })?;
        }
        Ok(tmpfs)
    }
}

impl fmt::Display for Tmpfs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let options = self.options().join(",");
        write!(f, "{}{}{options}", self.path.display(), if options.is_empty() { "" } else { ":" })
    }
}

serde_as_text!(Tmpfs);

const LIMITS: [&str; 15] = [
    "core",
    "cpu",
    "data",
    "fsize",
    "locks",
    "memlock",
    "msgqueue",
    "nice",
    "nofile",
    "nproc",
    "rss",
    "rtprio",
    "rttime",
    "sigpending",
    "stack",
];

/// `name=soft[:hard]`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ulimit {
    pub name: &'static str,
    /// In these two, -1 is no limit.
    pub soft: i64,
    pub hard: i64,
}

impl Ulimit {
    pub fn value(&self) -> String {
        if self.soft == self.hard { self.soft.to_string() } else { format!("{}:{}", self.soft, self.hard) }
    }
}

impl FromStr for Ulimit {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let bad = |why: &str| BadValue(format!("{text:?} is not a valid limit; {why}"));
        let unreadable = || bad("write a number, -1 for none, or both limits, as in nofile = \"1024:65536\"");
        let (name, value) = text.split_once('=').ok_or_else(unreadable)?;
        let name = name.trim().to_ascii_lowercase();
        let name = LIMITS
            .into_iter()
            .find(|it| *it == name)
            .ok_or_else(|| bad(&suggest(&name, LIMITS, &format!("there are: {}", LIMITS.join(", ")))))?;
        let number = |text: &str| match &*text.trim().replace('_', "") {
            "unlimited" => Ok(-1),
            digits => digits.parse().ok().filter(|it| *it >= -1).ok_or_else(unreadable),
        };
        let (soft, hard) = value.split_once(':').unwrap_or((value, value));
        let (soft, hard): (i64, i64) = (number(soft)?, number(hard)?);
        if soft.cast_unsigned() > hard.cast_unsigned() {
            return Err(bad("the soft limit comes first, and is at most the hard one"));
        }
        Ok(Self { name, soft, hard })
    }
}

impl fmt::Display for Ulimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.name, self.value())
    }
}

serde_as_text!(Ulimit);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SecurityOption {
    NoNewPrivileges,
    NoSeccomp,
    /// A profile on the node, or `unconfined`.
    AppArmor(String),
    /// For SELinux, such as `disable` or `type:container_runtime_t`.
    Label(String),
}

impl SecurityOption {
    pub fn may_loosen(&self) -> bool {
        *self != Self::NoNewPrivileges
    }
}

impl FromStr for SecurityOption {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let is_word = |it: &str| {
            !it.is_empty() && it.chars().all(|it| it.is_ascii_alphanumeric() || "._-:,".contains(it))
        };
        let (key, value) = text.split_once(['=', ':']).unwrap_or((text, "true"));
        Ok(match (key.trim(), value.trim()) {
            ("no-new-privileges", "true") => Self::NoNewPrivileges,
            ("seccomp", "unconfined") => Self::NoSeccomp,
            ("apparmor", profile) if is_word(profile) && profile != "true" => Self::AppArmor(profile.into()),
            ("label", label) if is_word(label) && label != "true" => Self::Label(label.into()),
            _ => {
                return Err(BadValue(format!(
                    "{text:?} is not a security option; there are no-new-privileges, seccomp=unconfined, \
                     apparmor=PROFILE and label=VALUE"
                )));
            }
        })
    }
}

impl fmt::Display for SecurityOption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoNewPrivileges => f.write_str("no-new-privileges"),
            Self::NoSeccomp => f.write_str("seccomp=unconfined"),
            Self::AppArmor(profile) => write!(f, "apparmor={profile}"),
            Self::Label(label) => write!(f, "label={label}"),
        }
    }
}

serde_as_text!(SecurityOption);

#[cfg(test)]
mod tests {
    use super::*;

    fn read<T: FromStr + ToString>(text: &str) -> Option<String> {
        text.parse::<T>().ok().map(|it| it.to_string())
    }

    #[test]
    fn each_is_read_as_people_type_it_or_refused() {
        let tmpfs = [
            "/run/:rw, size=64MiB,mode=01777,nosuid",
            "/a:size=1500000,exec",
            "/a, /b",
            "/a:size=64",
            "/",
            "/a:dev",
        ];
        let wanted = [Some("/run:size=64m,mode=1777"), Some("/a:size=1500000,exec"), None, None, None, None];
        assert_eq!(tmpfs.map(read::<Tmpfs>).each_ref().map(Option::as_deref), wanted);

        let limits = [
            "NOFILE=1_024 : 4096",
            "memlock=unlimited",
            "nofile=9:1",
            "nofile=-1:9",
            "nofile=64k",
            "files=1",
        ];
        let wanted = [Some("nofile=1024:4096"), Some("memlock=-1"), None, None, None, None];
        assert_eq!(limits.map(read::<Ulimit>).each_ref().map(Option::as_deref), wanted);

        let hosts = ["a=[::1]", "a:::1", "a: host-gateway", "192.0.2.1:a", "192.0.2.1 a", "a:b"];
        let wanted = [Some("a:::1"), Some("a:::1"), Some("a:host-gateway"), None, None, None];
        assert_eq!(hosts.map(read::<ExtraHost>).each_ref().map(Option::as_deref), wanted);

        let options = [
            "no-new-privileges:true",
            "label:type:x_t",
            "no-new-privileges=false",
            "seccomp=./a.json",
            "label",
        ];
        let wanted = [Some("no-new-privileges"), Some("label=type:x_t"), None, None, None];
        assert_eq!(options.map(read::<SecurityOption>).each_ref().map(Option::as_deref), wanted);
    }
}
