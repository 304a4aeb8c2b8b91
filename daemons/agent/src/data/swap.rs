//! Replacing a data folder in two steps, so that the master can store its decision in between.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use mcp_chassis::{database::lock, helper::Helper};
use mcp_proto::{
    internal::{
        ArchivePart, SetAsideResponse, StagedFolder, SwapResponse, UnpackInput, UnpackStart,
        unpack_input::Input,
    },
    names::ServiceName,
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic::Streaming;

use super::{Folder, helper::Work};
use crate::{
    machine::mounts::{MadeFolders, MountRules},
    service::volumes::is_a_file,
};

const FORGOTTEN: &str = "it no longer has what it unpacked, as after a restart of its agent; try again";

/// A folder that is unpacked and verified. Its helper waits for the word to swap it in, and deletes it if dropped.
/// On a move's source there is no folder, and the helper waits to send the rest.
pub struct Staged {
    pub folder: StagedFolder,
    pub helper: Helper,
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

    pub(super) async fn take(&self, service: &ServiceName) -> Result<Staged> {
        self.slot(service).lock().await.take().context(FORGOTTEN)
    }

    pub(super) async fn keep(
        &self,
        service: &ServiceName,
        folder: StagedFolder,
        helper: Helper,
        seconds: u32,
    ) {
        let (slot, expiring) = (self.slot(service), self.slot(service));
        let expiry = tokio::spawn(async move {
            tokio::time::sleep(Duration::from_secs(seconds.into())).await;
            expiring.lock().await.take();
        });
        *slot.lock().await = Some(Staged { folder, helper, _expiry: AbortOnDropHandle::new(expiry) });
    }

    pub(super) async fn stage(
        &self,
        folder: &Folder,
        start: UnpackStart,
        mut inputs: Streaming<UnpackInput>,
    ) -> Result<StagedFolder> {
        let mut helper = if start.part() == ArchivePart::Rest {
            self.take(&folder.name).await?.helper
        } else {
            self.discard(&folder.name).await;
            folder.begin(Work::Unpack).await?
        };
        helper.send(&UnpackInput { input: Some(Input::Start(start.clone())) }).await?;
        loop {
            let next = inputs.message().await.ok().flatten().context("the archive was cut short")?;
            helper.send(&next).await?;
            if matches!(next.input, Some(Input::Crc32(_))) {
                break;
            }
        }
        let staged = StagedFolder { service: start.service, only: start.only, ..helper.receive().await? };
        self.keep(&folder.name, staged.clone(), helper, start.keep_seconds).await;
        Ok(staged)
    }

    /// The folder's id on the disk has the last word, so the answer is true even after a crash.
    pub(super) async fn swap(
        &self,
        folder: &Folder,
        StagedFolder { id, only, .. }: StagedFolder,
        given_up: CancellationToken,
    ) -> Result<SwapResponse> {
        let slot = self.slot(&folder.name);
        let mut slot = slot.lock().await;
        let staged = slot.take_if(|staged| staged.folder.id == id).map(|staged| staged.helper);
        let is_first_try = staged.is_some();
        let attempt = match staged {
            Some(helper) => folder.swap_in(helper, given_up).await,
            None => Err(anyhow!(FORGOTTEN)),
        };
        let is_active =
            folder.service().is_some_and(|it| it.status().components.values().any(|seen| seen.info.active));
        Ok(match attempt {
            Ok((old, trouble)) => SwapResponse {
                swapped: true,
                old_path: old.path,
                error: trouble.unwrap_or_default(),
                is_active: Some(is_active),
            },
            Err(error) => {
                let swapped = folder.begin(Work::Identify(only.into())).await?.answer::<u64>().await? == id;
                let error = if swapped && !is_first_try { String::new() } else { format!("{error:#}") };
                SwapResponse {
                    swapped,
                    old_path: String::new(),
                    error,
                    is_active: is_first_try.then_some(is_active),
                }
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
