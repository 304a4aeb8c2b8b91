//! Devices: `host_path[:container_path[:permissions]]`.

use std::{fmt, path::PathBuf, str::FromStr};

use super::volume::climbs;
use crate::BadValue;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Device {
    pub host: PathBuf,
    pub container: PathBuf,
    /// Some of `r`, `w` and `m`.
    pub permissions: String,
}

impl FromStr for Device {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let bad = || {
            BadValue(format!(
                "{text:?} is not a valid device; write it like \"/dev/dri\" or \"/dev/ttyUSB0:/dev/zigbee:rw\""
            ))
        };
        let (host, container, permissions) = match text.trim().split(':').collect::<Vec<_>>()[..] {
            [host] => (host, host, "rwm"),
            [host, container] if container.starts_with('/') => (host, container, "rwm"),
            [host, permissions] => (host, host, permissions),
            [host, container, permissions] => (host, container, permissions),
            _ => return Err(bad()),
        };
        let is_valid = host.starts_with("/dev/")
            && [host, container].into_iter().all(|path| !climbs(path) && path.trim() == path)
            && container.starts_with('/')
            && !text.contains(char::is_control)
            && !permissions.is_empty()
            && permissions.chars().all(|letter| "rwm".contains(letter));
        let device = Self { host: host.into(), container: container.into(), permissions: permissions.into() };
        is_valid.then_some(device).ok_or_else(bad)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.host.display(), self.container.display(), self.permissions)
    }
}

crate::serde_as_text!(Device);
