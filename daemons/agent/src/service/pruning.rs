//! Removing the images that nothing needs any more. Only those in the ledger are ever removed: what the agent
//! brought onto the node, and what has fallen out of a service's kept revisions.

use std::{collections::BTreeSet, convert::Infallible, time::Duration};

use anyhow::Result;
use jiff::Timestamp;
use mcp_proto::{
    names::ServiceName,
    store::{ImageLease, ImageLedger},
};
use tracing::{info, warn};

use super::Shared;
use crate::runtime::engine::Engine;

/// How long an image waits for the deploy that it came for, or for another try of one that failed.
const LEASE_SECONDS: i64 = 3600;
const SWEEP_EVERY: Duration = Duration::from_secs(600);
const RECORD: &str = "ledger";

/// A ledger that can't be written only leaves images behind, which is no reason to fail a deploy.
async fn edit(shared: &Shared, change: impl FnOnce(&mut Vec<ImageLease>)) -> Vec<ImageLease> {
    if shared.host.config.kept_revisions().is_none() {
        return Vec::new();
    }
    let _one_writer = shared.image_ledger.lock().await;
    let write = async {
        let before = shared.host.store.all::<ImageLedger>().await?.remove(RECORD).unwrap_or_default();
        let mut ledger = before.clone();
        change(&mut ledger.leases);
        if ledger != before {
            shared.host.store.put(RECORD, &ledger).await?;
        }
        Ok(ledger.leases)
    };
    let written: Result<_> = write.await;
    written
        .inspect_err(|error| warn!(error = format!("{error:#}"), "cannot keep track of images"))
        .unwrap_or_default()
}

fn lease(leases: &mut Vec<ImageLease>, image_id: &str, service: &str, until: i64) {
    leases.retain(|it| it.image_id != image_id || it.service != service);
    leases.push(ImageLease { image_id: image_id.into(), service: service.into(), until });
}

fn from_now() -> i64 {
    Timestamp::now().as_second() + LEASE_SECONDS
}

/// The image has just been pulled or loaded.
pub async fn note_arrival(shared: &Shared, image_id: &str) {
    edit(shared, |leases| lease(leases, image_id, "", from_now())).await;
}

/// The service is about to try these images, and is done with any that it tried before.
pub async fn note_trial(shared: &Shared, service: &ServiceName, image_ids: &BTreeSet<String>) {
    let change = |leases: &mut Vec<ImageLease>| {
        leases.iter_mut().filter(|it| it.service == service.as_str()).for_each(|it| it.until = 0);
        for id in image_ids {
            if leases.iter().any(|it| it.image_id == *id) {
                leases.retain(|it| it.image_id != *id || !it.service.is_empty());
                lease(leases, id, service.as_str(), from_now());
            }
        }
    };
    edit(shared, change).await;
}

/// The images have fallen out of the service's kept revisions.
pub async fn note_aged(shared: &Shared, service: &ServiceName, image_ids: &BTreeSet<String>) {
    if image_ids.is_empty() {
        return;
    }
    edit(shared, |leases| image_ids.iter().for_each(|id| lease(leases, id, service.as_str(), 0))).await;
}

/// Removes each image whose leases have all run out, and that no kept revision has.
pub async fn sweep(shared: &Shared) {
    let Ok(engine) = shared.host.engine() else { return };
    let (leases, now) = (edit(shared, |_| {}).await, Timestamp::now().as_second());
    let mut unwanted = BTreeSet::from_iter(leases.iter().map(|it| &it.image_id));
    leases.iter().filter(|it| it.until > now).for_each(|it| _ = unwanted.remove(&it.image_id));
    for routed in shared.router.services().values() {
        let recent = routed.record.used_images.iter().flat_map(|pins| pins.by_component.values());
        for pin in recent.chain(routed.record.assignment.images.values()) {
            unwanted.remove(&pin.id);
        }
    }
    for id in unwanted {
        match engine.remove_image(id).await {
            Ok(false) => continue,
            Ok(true) => info!(id, "pruned an image"),
            // Such as the base of another image. It is not tried again.
            Err(error) if Engine::is_refusal(&error) => {
                info!(id, why = format!("{error:#}"), "an image stays")
            }
            Err(_) => return,
        }
        edit(shared, |leases| leases.retain(|it| it.image_id != *id || it.until > now)).await;
    }
}

pub async fn keep(shared: &Shared) -> Infallible {
    loop {
        tokio::time::sleep(SWEEP_EVERY).await;
        sweep(shared).await;
    }
}
