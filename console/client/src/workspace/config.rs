//! The operator's configuration, `mcp.toml`.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use directories::ProjectDirs;
use mcp_proto::{
    config::{self, Config, Loaded},
    dial::Address,
    names::{NodeName, or_empty},
    node::NodeEntry,
    ssh::{Destination, Login, Tunnel},
    tls,
};
use rustls::RootCertStore;
use serde::{Deserialize, Serialize};

use super::fleets;
use crate::local::LocalFleet;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct OperatorConfig {
    pub master: MasterSection,
    pub auth: AuthSection,
    pub services: ServicesSection,
    pub build: BuildSection,
    pub mcias: MciasSection,
    pub console: ConsoleSection,
    pub nodes: Vec<NodeEntry>,
    /// How each node's machine is reached.
    pub ssh: BTreeMap<NodeName, Destination>,
    #[serde(skip)]
    pub login: Login,
    /// `--direct`: go to the agents, not to the master.
    #[serde(skip)]
    pub direct: bool,
    /// `--node`: with `--direct`, go to this one alone.
    #[serde(skip)]
    pub only_node: Option<NodeName>,
    /// Where it was read from.
    #[serde(skip)]
    pub file: PathBuf,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MasterSection {
    pub address: Option<Address>,
    /// Fallbacks.
    pub addresses: Vec<Address>,
    /// A machine on the fleet's network, for an operator who is not.
    pub ssh: Option<Destination>,
    pub ca_cert: Option<PathBuf>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct AuthSection {
    pub token_path: Option<PathBuf>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ServicesSection {
    pub dir: Option<PathBuf>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct BuildSection {
    pub workspace: Option<PathBuf>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MciasSection {
    pub ca_cert: Option<PathBuf>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ConsoleSection {
    /// What the header calls this fleet.
    pub title: Option<String>,
    /// The fleet's own. `None`: one that its title picks.
    pub colour: Option<String>,
    pub theme: Option<String>,
    pub mouse: Option<bool>,
    /// From an action's name to the keys that take the place of its own.
    pub keys: BTreeMap<String, Keys>,
    pub commands: Vec<UserCommand>,
}

/// A shell command of the operator's own. It gets the selection in its environment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct UserCommand {
    pub name: String,
    pub key: Option<String>,
    pub run: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(untagged, expecting = "a key such as \"ctrl-d\", or a list of keys")]
pub enum Keys {
    One(String),
    Several(Vec<String>),
}

impl Config for OperatorConfig {
    fn paths(&mut self) -> Vec<&mut PathBuf> {
        let Self { master, auth, services, build, mcias, .. } = self;
        [
            &mut master.ca_cert,
            &mut auth.token_path,
            &mut services.dir,
            &mut build.workspace,
            &mut mcias.ca_cert,
        ]
        .into_iter()
        .flatten()
        .collect()
    }
}

/// The user's folders for configuration and state.
pub fn user_folders() -> anyhow::Result<ProjectDirs> {
    ProjectDirs::from("", "", "mcp").context("cannot find the home folder; set $HOME")
}

/// Where logs and the default local fleet are kept.
pub fn state_folder() -> anyhow::Result<PathBuf> {
    let folders = user_folders()?;
    Ok(folders.state_dir().unwrap_or(folders.data_local_dir()).to_owned())
}

pub fn default_file() -> anyhow::Result<PathBuf> {
    Ok(user_folders()?.config_dir().join("mcp.toml"))
}

impl OperatorConfig {
    pub fn has_master(&self) -> bool {
        !self.direct
    }

    /// The file that was named, else the chosen fleet's, else the user's own, else the default local fleet's if that is running.
    pub fn locate(named: Option<&Path>) -> anyhow::Result<Option<PathBuf>> {
        if let Some(named) = named {
            return Ok(Some(named.to_owned()));
        }
        if let Some(chosen) = fleets::chosen()? {
            return fleets::existing(&chosen).map(Some);
        }
        let (own, local) = (default_file()?, LocalFleet::at(None)?);
        Ok(if own.exists() { Some(own) } else { local.is_running().then(|| local.config_file()) })
    }

    pub fn load(file: &Path) -> anyhow::Result<Loaded<Self>> {
        let mut loaded = config::load::<Self>(file)?;
        loaded.config.direct = loaded.config.master.address.is_none();
        loaded.config.file = std::path::absolute(file)?;
        Ok(loaded)
    }

    pub fn find(named: Option<&Path>) -> anyhow::Result<Loaded<Self>> {
        match Self::locate(named)? {
            Some(file) => Self::load(&file),
            None => bail!(
                "there is no fleet to talk to; run `mcp up USER@HOST` to make one, `mcp local up` to try one here, `mcp login` with an invite, or write {}",
                default_file()?.display()
            ),
        }
    }

    /// What people call the fleet.
    pub fn title(&self) -> String {
        let named =
            self.console.title.clone().or_else(|| fleets::name_of(&self.file).map(|name| name.to_string()));
        named.unwrap_or_else(|| self.place())
    }

    /// Where the master is. Fleets on private networks of their own all have the same address.
    pub fn place(&self) -> String {
        self.master.ssh.as_ref().map_or_else(|| or_empty(self.master.address.as_ref()), |it| it.host().into())
    }

    /// The way to the master, or to one node, which then needs no other machine to be up.
    pub fn tunnel(&self, to: Option<&NodeName>) -> Option<Tunnel> {
        let usual = self.master.ssh.as_ref()?;
        let destination = to.and_then(|node| self.ssh.get(node)).unwrap_or(usual).clone();
        Some(Tunnel { destination, login: self.login.clone() })
    }

    /// Whether one of these is the authority that this file names.
    pub fn trusts(&self, roots: &RootCertStore) -> bool {
        let own = self.ca_cert().and_then(|file| tls::roots(Some(file)).ok());
        own.is_some_and(|own| tls::share_a_root(&own, roots))
    }

    /// `None`: the system's roots.
    pub fn ca_cert(&self) -> Option<&Path> {
        self.master.ca_cert.as_deref().or(self.mcias.ca_cert.as_deref())
    }

    pub fn token_path(&self) -> PathBuf {
        self.auth.token_path.clone().unwrap_or_else(|| self.file.with_file_name("token"))
    }

    pub fn services_dir(&self) -> PathBuf {
        self.services.dir.clone().unwrap_or_else(|| self.file.with_file_name("services"))
    }

    /// The folder that holds the services' source folders.
    pub fn workspace(&self) -> PathBuf {
        self.build.workspace.clone().unwrap_or_else(|| self.services_dir())
    }
}

#[cfg(test)]
#[test]
fn the_example_loads_with_every_key_known() {
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/examples/mcp.toml");
    assert_eq!(mcp_proto::config::load::<OperatorConfig>(example.as_ref()).unwrap().warnings, [""; 0]);
}
