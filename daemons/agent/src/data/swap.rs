//! Replacing a data folder in two steps, so that the master can store its decision in between.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use mcp_chassis::database::lock;
use mcp_proto::{
    internal::{SetAsideResponse, SwapResponse, UnpackInput, unpack_input::Input},
    names::ServiceName,
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic::Streaming;

use super::{
    Folder,
    helper::{Helper, Work},
};
use crate::{
    machine::mounts::{MadeFolders, MountRules},
    service::volumes::is_a_file,
};

/// A folder that is unpacked and verified. Its helper waits for the word to swap it in, and deletes it if dropped.
struct Staged {
    id: u64,
    helper: Helper,
    _expiry: AbortOnDropHandle<()>,
}

/// Locked for the whole of a swap, so that a second call finds out what the first did.
type Slot = Arc<tokio::sync::Mutex<Option<Staged>>>;

#[derive(Default)]
pub struct StagedFolders(Mutex<BTreeMap<ServiceName, Slot>>);

impl StagedFolders {
    fn slot(&self, service: &ServiceName) -> Slot {
        lock(&self.0).entry(service.clone()).or_default().clone()
    }

    pub async fn discard(&self, service: &ServiceName) {
        let Some(slot) = lock(&self.0).get(service).cloned() else { return };
        if let Some(staged) = slot.lock().await.take() {
            // It ends with an error, having been told nothing.
            let _ = staged.helper.finish().await;
        }
    }

    pub(super) async fn stage(
        &self,
        folder: &Folder,
        keep_for: Duration,
        mut inputs: Streaming<UnpackInput>,
    ) -> Result<u64> {
        self.discard(&folder.name).await;
        let mut helper = folder.begin(Work::Unpack).await?;
        loop {
            let next = inputs.message().await.ok().flatten().context("the archive was cut short")?;
            helper.send(&next).await?;
            if matches!(next.input, Some(Input::Sha256(_))) {
                break;
            }
        }
        let (id, slot) = (helper.receive().await?, self.slot(&folder.name));
        let expiring = slot.clone();
        let expiry = tokio::spawn(async move {
            tokio::time::sleep(keep_for).await;
            expiring.lock().await.take();
        });
        *slot.lock().await = Some(Staged { id, helper, _expiry: AbortOnDropHandle::new(expiry) });
        Ok(id)
    }

    /// The folder's id on the disk has the last word, so the answer is true even after a crash.
    pub(super) async fn swap(
        &self,
        folder: &Folder,
        id: u64,
        given_up: CancellationToken,
    ) -> Result<SwapResponse> {
        let slot = self.slot(&folder.name);
        let mut slot = slot.lock().await;
        let staged = slot.take_if(|staged| staged.id == id).map(|staged| staged.helper);
        let is_first_try = staged.is_some();
        let attempt = match staged {
            Some(helper) => folder.swap_in(helper, given_up).await,
            None => {
                Err(anyhow!("it no longer has what it unpacked, as after a restart of its agent; try again"))
            }
        };
        Ok(match attempt {
            Ok((old, trouble)) => {
                SwapResponse { swapped: true, old_path: old.path, error: trouble.unwrap_or_default() }
            }
            Err(error) => {
                let swapped = folder.begin(Work::Identify).await?.answer::<u64>().await? == id;
                let error = if swapped && !is_first_try { String::new() } else { format!("{error:#}") };
                SwapResponse { swapped, old_path: String::new(), error }
            }
        })
    }
}

impl Folder {
    async fn swap_in(
        &self,
        mut helper: Helper,
        given_up: CancellationToken,
    ) -> Result<(SetAsideResponse, Option<String>)> {
        let work = async move {
            ensure!(!given_up.is_cancelled(), "the master gave up");
            helper.send(&()).await?;
            let old = helper.answer().await?;
            self.make_volumes();
            Ok(old)
        };
        self.while_stopped(work).await
    }

    /// The archive may be older than a volume. One that can't be made is reported by the start that needs it.
    fn make_volumes(&self) {
        let spec = self.service().and_then(|service| service.status().record.assignment.spec.clone());
        let rules = MountRules::of(&self.node.host.config);
        for volume in spec
            .iter()
            .flat_map(|spec| &spec.components)
            .flat_map(|component| &component.volumes)
            .filter(|it| !is_a_file(it))
        {
            let _ = rules.resolve(&self.name, &volume.host).map(|path| MadeFolders::default().ensure(&path));
        }
    }
}
