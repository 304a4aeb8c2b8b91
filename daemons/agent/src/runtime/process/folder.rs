//! The files of one supervised process. A newer agent reads what an older supervisor writes, so these
//! formats only ever gain optional fields.

use std::{collections::BTreeMap, fs, io, path::PathBuf};

use anyhow::{Context, Result};
use jiff::Timestamp;
use mcp_proto::{
    files,
    names::{ComponentName, ServiceName},
    pid::ProcessId,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::runtime::Purpose;

/// Written by the agent.
#[derive(Serialize, Deserialize)]
pub struct Recipe {
    pub name: String,
    pub service: ServiceName,
    pub component: ComponentName,
    pub fingerprint: String,
    pub cmd: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub workdir: PathBuf,
    #[serde(default)]
    pub purpose: Purpose,
}

/// Written by the supervisor, when the process starts and when it has ended.
#[derive(Serialize, Deserialize)]
pub struct Run {
    pub supervisor: ProcessId,
    /// Of the process group.
    pub leader: ProcessId,
    pub started_at: Timestamp,
    pub exit_code: Option<i32>,
}

#[derive(Clone)]
pub struct Folder(pub PathBuf);

impl Folder {
    fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.0.join(name);
        let read = || match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            bytes => anyhow::Ok(Some(serde_json::from_slice(&bytes?)?)),
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    fn write(&self, name: &str, value: &impl Serialize) -> Result<()> {
        files::write_atomically(&self.0.join(name), serde_json::to_vec(value)?, files::PRIVATE)
    }

    pub fn recipe(&self) -> Result<Option<Recipe>> {
        self.read("recipe.json")
    }

    pub fn write_recipe(&self, recipe: &Recipe) -> Result<()> {
        self.write("recipe.json", recipe)
    }

    pub fn run(&self) -> Result<Option<Run>> {
        self.read("run.json")
    }

    /// When the supervisor last wrote, which it does as the process starts and ends.
    pub fn run_changed_at(&self) -> Option<Timestamp> {
        self.0.join("run.json").metadata().ok()?.modified().ok()?.try_into().ok()
    }

    pub fn write_run(&self, run: &Run) -> Result<()> {
        self.write("run.json", run)
    }

    /// Exists while the process is being stopped on purpose.
    pub fn stop_mark(&self) -> PathBuf {
        self.0.join("stopping")
    }

    pub fn log(&self) -> PathBuf {
        self.0.join("log")
    }

    pub fn older_log(&self) -> PathBuf {
        self.0.join("log.1")
    }
}
