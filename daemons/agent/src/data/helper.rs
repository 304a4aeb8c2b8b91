//! What the agent's helper does with files.

use std::path::PathBuf;

use anyhow::{Context, Result};
use mcp_chassis::helper::{Helper, receive, send};
use mcp_proto::{
    internal::{
        ArchivePart, EraseResponse, SetAsideResponse, StagedFolder, UnpackInput, unpack_input::Input,
    },
    names::or_empty,
};
use serde::{Deserialize, Serialize};

use super::{
    files::Transfer,
    layout::{Layout, id_of},
    owners, pack, shown, snapshot, unpack,
};
use crate::{config::AgentConfig, node::namespace};

#[derive(Serialize, Deserialize)]
pub enum Job {
    Folder { layout: Layout, work: Work },
    File(Transfer),
}

#[derive(Serialize, Deserialize)]
pub enum Work {
    Survey,
    /// With `in_two_parts`, it sends the rest at an empty message.
    Pack {
        in_two_parts: bool,
        pids: Vec<Option<u32>>,
    },
    /// Takes a `SnapshotOrder`, which holds a key and so is no argument.
    Snapshot {
        pids: Vec<Option<u32>>,
    },
    /// Takes `UnpackInput`s. It sends a `StagedFolder` when that is ready, and swaps it in at an empty message.
    Unpack,
    /// Says the id of this path in the data folder, once no other helper is at work on it.
    Identify(PathBuf),
    SetAside,
    RemoveAside(String),
    Erase,
    Tidy,
}

/// Work on files that may need another user namespace, and so another process.
#[derive(clap::Args)]
pub struct HelperCommand {
    job: String,
    /// A process whose user namespace it joins. Unlike `podman unshare`, that needs no setuid helper and writes
    /// nothing, so it works within the agent's sandbox.
    beside: Option<u32>,
}

impl HelperCommand {
    pub fn run(self) -> Result<()> {
        self.beside.map(namespace::enter_user).transpose()?;
        serde_json::from_str::<Job>(&self.job)?.run()
    }
}

fn tell_of(old: Option<PathBuf>) -> Result<()> {
    Ok(send(&SetAsideResponse { path: or_empty(old.as_deref().map(shown)) })?)
}

fn unpack_and_swap(layout: &Layout) -> Result<()> {
    layout.check_movable()?;
    let (staging, mut first) = (layout.staging()?, None);
    let (new, only) = loop {
        let Some(Input::Start(start)) = receive::<UnpackInput>()?.input else {
            anyhow::bail!("a message is out of place")
        };
        let (new, only) = (staging.new_folder()?, mcp_backup::archive::inside(start.only.as_ref())?);
        let warnings = unpack::receive(&new, layout, start.part(), first.as_deref())?;
        let id = id_of(&new.join(&only)).with_context(|| format!("the snapshot has no {}", start.only))?;
        send(&StagedFolder { id, path: shown(&new), warnings, ..StagedFolder::default() })?;
        if start.part() != ArchivePart::First {
            break (new, only);
        }
        first = Some(new);
    };
    receive::<()>()?;
    layout.check_movable()?;
    let old =
        if only.as_os_str().is_empty() { staging.swap_in(&new) } else { staging.swap_part_in(&new, &only) }?;
    drop(staging);
    tell_of(old)
}

impl Job {
    pub async fn start(&self, config: &AgentConfig) -> Result<Helper> {
        let beside = owners::engine_namespace(config).await.map(|pid| pid.to_string());
        Helper::start("mcp-agent", ["data".into(), serde_json::to_string(self)?].into_iter().chain(beside))
    }

    fn run(self) -> Result<()> {
        let (layout, work) = match self {
            Self::Folder { layout, work } => (layout, work),
            Self::File(transfer) => return transfer.run(),
        };
        match work {
            Work::Survey => send(&layout.survey()?)?,
            Work::Pack { in_two_parts, pids } => pack::pack(&layout, in_two_parts, &pids)?,
            Work::Snapshot { pids } => snapshot::passes::take(&layout, receive()?, &pids)?,
            Work::Identify(path) => send(&layout.id_at(&path)?)?,
            Work::Unpack => unpack_and_swap(&layout)?,
            Work::SetAside => tell_of(layout.set_aside()?)?,
            Work::RemoveAside(name) => {
                layout.remove_aside(&name).and_then(|()| Ok(send(&EraseResponse {})?))?
            }
            Work::Erase => layout.erase().and_then(|()| Ok(send(&EraseResponse {})?))?,
            Work::Tidy => drop(layout.staging()?),
        }
        Ok(())
    }
}
