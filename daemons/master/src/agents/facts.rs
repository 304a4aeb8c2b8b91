//! Asking a node what a plan can't know from the master's records.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use mcp_proto::{spec::ServiceSpec, v1::GetDefinitionRequest};
use tokio::time::timeout;

use super::{images, pool};
use crate::{
    plan::{Facts, ImageFacts, Intent},
    state::Master,
};

/// An operator is waiting, and a plan is of use without these.
const PATIENCE: Duration = Duration::from_secs(5);

pub async fn gather(master: &Master, intent: &Intent) -> Facts {
    let Some(((node, _), spec)) = intent.rollout.trials().next().zip(intent.spec()) else {
        return Facts::default();
    };
    let inspections = join_all(spec.components.iter().map(|component| async move {
        let image =
            images::inspect(master, node.as_str(), &component.image.as_ref()?.to_string()).await.ok()??;
        Some((component.name.clone(), ImageFacts { id: image.id, volumes: image.volumes }))
    }));
    let unrecorded = async {
        master.read(|fleet| fleet.unrecorded_copies(&spec.name).find(|it| *it == node).map(drop))?;
        let request = GetDefinitionRequest { service: spec.name.to_string(), revision: 0 };
        let held = pool::agent(master, node).ok()?.get_definition(request).await.ok()?.into_inner().spec?;
        ServiceSpec::try_from(held).ok().map(Arc::new)
    };
    let (images, unrecorded) =
        timeout(PATIENCE, async { tokio::join!(inspections, unrecorded) }).await.unwrap_or_default();
    Facts { images: images.into_iter().flatten().collect(), unrecorded }
}
