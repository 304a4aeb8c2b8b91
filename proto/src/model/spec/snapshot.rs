//! How a service's data is made fit for archiving.

use std::{fmt, str::FromStr};

use serde::Serialize;

use crate::{
    BadValue,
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
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum SnapshotMethod {
    #[default]
    Full,
    Stop,
    Cli,
    Grpc,
    Exec(String),
}

impl FromStr for SnapshotMethod {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let (word, command) =
            text.split_once(':').map_or((text, None), |(word, rest)| (word, Some(rest.trim())));
        match (word.trim().to_ascii_lowercase().as_str(), command) {
            ("" | "full", None) => Ok(Self::Full),
            ("stop", None) => Ok(Self::Stop),
            ("cli", None) => Ok(Self::Cli),
            ("grpc", None) => Ok(Self::Grpc),
            ("exec", Some(command)) if !command.is_empty() => Ok(Self::Exec(command.to_owned())),
            _ => Err(BadValue(format!(
                "{text:?} is not a snapshot method; use full, stop, cli, grpc or exec: CMD"
            ))),
        }
    }
}

impl fmt::Display for SnapshotMethod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Full => f.pad("full"),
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
        }
    }
}
