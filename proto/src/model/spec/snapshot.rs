//! How a service's data is made fit for a snapshot.

use std::{fmt, str::FromStr};

use serde::Serialize;

use crate::{
    BadValue,
    duration::Period,
    names::{ComponentName, or_empty},
    v1,
};

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Snapshot {
    pub method: SnapshotMethod,
    pub exclude: Vec<String>,
    /// Where the method's hook runs. `None`: in the first component.
    pub component: Option<ComponentName>,
    /// `package.Service/Method`.
    pub grpc_method: Option<String>,
    /// `None`: [`Self::MAX_PAUSE`].
    pub max_pause: Option<Period>,
    /// How often. `None`: only on demand.
    pub drill: Option<Period>,
    pub not_before_deploy: bool,
}

impl Snapshot {
    pub const MAX_PAUSE: Period = Period::seconds(30);
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum SnapshotMethod {
    #[default]
    Full,
    Live,
    Stop,
    Cli,
    Grpc,
    Exec(String),
}

impl SnapshotMethod {
    pub fn has_no_hook(&self) -> bool {
        matches!(self, Self::Full | Self::Live | Self::Stop)
    }
}

impl FromStr for SnapshotMethod {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let (word, command) =
            text.split_once(':').map_or((text, None), |(word, rest)| (word, Some(rest.trim())));
        match (word.trim().to_ascii_lowercase().as_str(), command) {
            ("" | "full", None) => Ok(Self::Full),
            ("live", None) => Ok(Self::Live),
            ("stop", None) => Ok(Self::Stop),
            ("cli", None) => Ok(Self::Cli),
            ("grpc", None) => Ok(Self::Grpc),
            ("exec", Some(command)) if !command.is_empty() => Ok(Self::Exec(command.to_owned())),
            _ => Err(BadValue(format!(
                "{text:?} is not a snapshot method; use full, live, stop, cli, grpc or exec: CMD"
            ))),
        }
    }
}

impl fmt::Display for SnapshotMethod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Full => f.pad("full"),
            Self::Live => f.pad("live"),
            Self::Stop => f.pad("stop"),
            Self::Cli => f.pad("cli"),
            Self::Grpc => f.pad("grpc"),
            Self::Exec(command) => write!(f, "exec: {command}"),
        }
    }
}

crate::serde_as_text!(SnapshotMethod);

impl From<&Snapshot> for v1::SnapshotConfig {
    fn from(snapshot: &Snapshot) -> Self {
        Self {
            method: snapshot.method.to_string(),
            excludes: snapshot.exclude.clone(),
            component: or_empty(snapshot.component.as_ref()),
            grpc_method: or_empty(snapshot.grpc_method.as_ref()),
            max_pause: or_empty(snapshot.max_pause),
            drill: or_empty(snapshot.drill),
            not_before_deploy: snapshot.not_before_deploy,
        }
    }
}
