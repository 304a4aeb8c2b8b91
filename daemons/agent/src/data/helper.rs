//! The process that touches the files, from both sides. Messages pass on its standard input and output,
//! each after its length. It is never killed: when its pipes close, it clears up and ends.

use std::{
    io::{self, Read, Write},
    process::Stdio,
};

use anyhow::{Context, Result, anyhow, ensure};
use aws_lc_rs::digest;
use mcp_proto::{
    internal::{EraseResponse, SetAsideResponse},
    names::or_empty,
};
use prost::Message;
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::{Child, ChildStdin, ChildStdout, Command},
};

use super::{
    files::Transfer,
    layout::{Layout, id_of},
    owners,
    pack::{self, Manner},
    shown, unpack,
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
    Pack(Manner),
    /// Takes `UnpackInput`s. It sends the new folder's id when that is ready, and swaps it in at an empty message.
    Unpack,
    /// Says the data folder's id, once no other helper is at work on it.
    Identify,
    SetAside,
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

impl Job {
    fn run(self) -> Result<()> {
        let (layout, work) = match self {
            Self::Folder { layout, work } => (layout, work),
            Self::File(transfer) => return transfer.run(),
        };
        let tell_of = |old: Option<std::path::PathBuf>| {
            send(&SetAsideResponse { path: or_empty(old.as_deref().map(shown)) })
        };
        match work {
            Work::Survey => send(&layout.survey()?)?,
            Work::Pack(manner) => pack::pack(&layout, manner)?,
            Work::Identify => send(&layout.folder_id()?)?,
            Work::Unpack => {
                layout.check_movable()?;
                let staging = layout.staging()?;
                let new = staging.new_folder()?;
                unpack::receive(&new, &layout)?;
                send(&id_of(&new)?)?;
                receive::<()>()?;
                layout.check_movable()?;
                let old = staging.swap_in(&new)?;
                drop(staging);
                tell_of(old)?;
            }
            Work::SetAside => tell_of(layout.set_aside()?)?,
            Work::Erase => {
                layout.erase()?;
                send(&EraseResponse {})?;
            }
            Work::Tidy => drop(layout.staging()?),
        }
        Ok(())
    }
}

fn framed(message: &impl Message) -> Vec<u8> {
    [&(message.encoded_len() as u32).to_be_bytes()[..], &message.encode_to_vec()].concat()
}

/// To the agent.
pub fn send(message: &impl Message) -> io::Result<()> {
    let mut agent = io::stdout().lock();
    agent.write_all(&framed(message))?;
    agent.flush()
}

/// From the agent.
pub fn receive<T: Message + Default>() -> io::Result<T> {
    let (mut agent, mut length) = (io::stdin().lock(), [0; 4]);
    agent.read_exact(&mut length)?;
    let mut body = vec![0; u32::from_be_bytes(length) as usize];
    agent.read_exact(&mut body)?;
    Ok(T::decode(&body[..])?)
}

pub fn in_hex(hash: digest::Context) -> String {
    hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A helper, as the agent has it.
pub struct Helper {
    child: Child,
    input: ChildStdin,
    output: ChildStdout,
}

impl Helper {
    pub async fn start(job: &Job, config: &AgentConfig) -> Result<Self> {
        // Still this program after an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("mcp-agent").args(["data", &serde_json::to_string(job)?]);
        command.args(owners::engine_namespace(config).await.map(|pid| pid.to_string()));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().context("cannot start the work on files")?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).context("it has no pipes")?;
        Ok(Self { child, input, output })
    }

    pub async fn send(&mut self, message: &impl Message) -> Result<()> {
        match self.input.write_all(&framed(message)).await {
            Ok(()) => Ok(()),
            Err(error) => Err(self.why_gone(error).await),
        }
    }

    pub async fn receive<T: Message + Default>(&mut self) -> Result<T> {
        let read = async {
            let mut body = vec![0; self.output.read_u32().await? as usize];
            self.output.read_exact(&mut body).await.map(|_| body)
        };
        match read.await {
            Ok(body) => Ok(T::decode(&body[..])?),
            Err(error) => Err(self.why_gone(error).await),
        }
    }

    /// Its last message, once it has ended.
    pub async fn answer<T: Message + Default>(mut self) -> Result<T> {
        let answer = self.receive().await?;
        self.finish().await.map(|()| answer)
    }

    pub async fn finish(mut self) -> Result<()> {
        drop(self.input);
        wait(&mut self.child).await
    }

    async fn why_gone(&mut self, broken: io::Error) -> anyhow::Error {
        wait(&mut self.child)
            .await
            .err()
            .unwrap_or_else(|| anyhow!(broken).context("the work on files ended early"))
    }
}

async fn wait(child: &mut Child) -> Result<()> {
    let mut said = Vec::new();
    if let Some(mut errors) = child.stderr.take() {
        errors.read_to_end(&mut said).await?;
    }
    let status = child.wait().await?;
    let said = String::from_utf8_lossy(&said);
    let said = said.trim().trim_start_matches("error: ");
    ensure!(status.success() || !said.is_empty(), "the work on files ended with {status}");
    ensure!(status.success(), "{said}");
    Ok(())
}
