//! Finding out which architectures an image has no build for, in a fleet that has several.
//!
//! No engine can say that of every image without pulling it. So the node that placement would choose gets the image, as
//! it would for the deploy, and if it can't, placement is asked again.

use std::collections::BTreeSet;

use mcp_proto::{
    Refusal,
    labels::runs_on,
    names::NodeName,
    spec::{ImageRef, ServiceSpec},
    v1::LocalImages,
};
use tokio::time::timeout;
use tonic::Code;

use super::images;
use crate::{model::fleet::Fleet, plan::Intent, state::Master};

fn of_fleet(fleet: &Fleet) -> BTreeSet<&String> {
    fleet.nodes.values().map(|node| &node.record.arch).filter(|it| !it.is_empty()).collect()
}

pub fn is_mixed(fleet: &Fleet) -> bool {
    of_fleet(fleet).len() > 1
}

/// Whether the node is known not to run the image.
async fn is_misfit(
    master: &Master,
    node: &NodeName,
    machine: &str,
    image: &ImageRef,
    local: &LocalImages,
) -> bool {
    let (name, is_foreign) = (image.to_string(), |built_for: &str| !runs_on(built_for, machine));
    if let Ok(Some(held)) = images::inspect(master, node.as_str(), &name).await {
        return is_foreign(&held.architecture);
    }
    let sent = local.architectures.get(&name);
    // A public image that happens to have the name of the caller's own must not reach the node.
    if sent.is_none() || image.registry().is_some() {
        match timeout(master.config.timeouts.deploy.0, images::pull(master, node, &name, &|_| {})).await {
            Ok(Ok(pulled)) => return is_foreign(&pulled.architecture),
            Ok(Err(status)) if status.code() == Code::InvalidArgument => return true,
            _ => {}
        }
    }
    sent.is_some_and(|it| is_foreign(it))
}

/// The images that the nodes have from operators, which no registry is to be asked for.
fn sent_before(fleet: &Fleet, spec: &ServiceSpec) -> LocalImages {
    let mut sent = LocalImages::default();
    for (node, placed) in fleet.services.get(&spec.name).into_iter().flat_map(|it| it.deployed()) {
        let components = placed.spec.iter().flat_map(|spec| &spec.components);
        let own = components
            .filter(|it| placed.images.get(it.name.as_str()).is_some_and(|pin| pin.digest.is_empty()));
        let machine = fleet.nodes.get(node).map(|it| it.record.arch.clone()).unwrap_or_default();
        sent.architectures
            .extend(own.filter_map(|it| Some((it.image.as_ref()?.to_string(), machine.clone()))));
    }
    sent
}

/// Afterwards `intend` chooses no node that is known not to run the service. `local` is what the caller would send.
pub async fn learn(master: &Master, local: &LocalImages, intend: impl Fn(&Fleet) -> Result<Intent, Refusal>) {
    let mut asked = BTreeSet::new();
    while let Some(intent) = master.read(|fleet| is_mixed(fleet).then(|| intend(fleet).ok()).flatten())
        && let Some(spec) = intent.spec()
    {
        let (mut known, before) = (master.read(|fleet| sent_before(fleet, spec)), asked.len());
        known.architectures.extend(local.architectures.clone());
        for (node, _) in intent.rollout.trials() {
            // A node that has the service is kept whatever its images, and says for itself if it can't run one.
            let machine = master.read(|fleet| {
                fleet
                    .nodes
                    .get(node)
                    .filter(|_| !fleet.is_deployed_on(&spec.name, node))
                    .map(|it| it.record.arch.clone())
            });
            for (image, machine) in
                spec.components.iter().filter_map(|it| it.image.as_ref().zip(machine.as_ref()))
            {
                let pair = (image.to_string(), machine.clone());
                if asked.insert(pair.clone()) && is_misfit(master, node, machine, image, &known).await {
                    master.observe(|fleet| fleet.misfits.insert(pair));
                }
            }
        }
        if asked.len() == before {
            return;
        }
    }
}

/// For a deploy, since a tag may have gained a build. All is forgotten once there is too much.
pub fn forget(fleet: &mut Fleet, spec: &ServiceSpec) {
    let images = |spec: &ServiceSpec| {
        Vec::from_iter(spec.components.iter().filter_map(|it| Some(it.image.as_ref()?.to_string())))
    };
    let (renewed, is_full) = (images(spec), fleet.misfits.len() > 4 * fleet.services.len() + 1000);
    fleet.misfits.retain(|(image, _)| !is_full && !renewed.contains(image));
}
