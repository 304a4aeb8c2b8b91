//! Getting a trial's images onto a node ahead of it: from their registry, or else from another node.

use anyhow::{Context, Result, anyhow};
use mcp_proto::{
    assignment::Trial,
    dial,
    names::NodeName,
    spec::{ComponentSpec, ImageRef},
    store::ImagePin,
    v1::{Outcome, PullImageRequest, Step, mcp_image_service_client::McpImageServiceClient},
};
use tokio::time::timeout;
use tonic::Status;

use super::pool;
use crate::{api::images, operations::snapshots::Progress, state::Master};

struct Supply<'a> {
    master: &'a Master,
    node: &'a NodeName,
    /// The nodes that may have it.
    others: &'a [NodeName],
    component: &'a ComponentSpec,
    progress: Progress<'a>,
}

pub async fn images(master: &Master, node: &NodeName, trial: &Trial, progress: Progress<'_>) -> Result<()> {
    let assignment = &trial.assignment;
    let others = master.read(|fleet| {
        let visited = fleet.services.get(&assignment.service).into_iter().flat_map(|record| &record.visited);
        let trying = fleet.operations.get(&assignment.service).into_iter().flat_map(|it| it.rollout.trials());
        Vec::from_iter(visited.chain(trying.map(|(node, _)| node)).filter(|other| *other != node).cloned())
    });
    for component in assignment.spec.iter().flat_map(|spec| &spec.components) {
        let Some(reference) = &component.image else { continue };
        let supply = Supply { master, node, others: &others, component, progress };
        let running = supply.run(reference, assignment.images.get(component.name.as_str()));
        let ran = timeout(master.config.timeouts.deploy.0, running)
            .await
            .context("it takes longer than [timeouts] deploy");
        ran.flatten().with_context(|| format!("cannot get {reference} to {node}"))?;
    }
    Ok(())
}

fn said(status: Status) -> anyhow::Error {
    anyhow!(dial::describe(&status))
}

impl Supply<'_> {
    fn step(&self, outcome: Outcome, detail: impl Into<String>) -> Step {
        Step::new("image", Some(&self.component.name), outcome, detail)
    }

    async fn id_on(&self, node: &NodeName, image: &str) -> Result<Option<String>> {
        Ok(images::inspect(self.master, node.as_str(), image).await.map_err(said)?.map(|it| it.id))
    }

    async fn run(&self, reference: &ImageRef, pin: Option<&ImagePin>) -> Result<()> {
        let tag = reference.to_string();
        if self.id_on(self.node, pin.map_or(&tag, |pin| &pin.id)).await?.is_some() {
            return Ok(());
        }
        let (mut outcome, in_registry) =
            (Err(anyhow!("no node that answers has it")), pin.map_or(&tag, |pin| &pin.digest));
        if pin.is_none_or(|pin| pin.pulled) {
            outcome = self.pull(in_registry).await;
        }
        for other in self.others {
            if outcome.is_err()
                && let Some(name) = self.name_on(other, &tag, pin).await
            {
                let report = |bytes_done, bytes_total| {
                    (self.progress)(Step {
                        bytes_done,
                        bytes_total,
                        ..self.step(Outcome::Running, format!("from {other}"))
                    });
                };
                outcome =
                    images::copy(self.master, &name, other, self.node, report).await.map(drop).map_err(said);
            }
        }
        if outcome.is_err() && pin.is_some_and(|pin| !pin.pulled && !pin.digest.is_empty()) {
            outcome = self.pull(in_registry).await;
        }
        (self.progress)(self.step(if outcome.is_ok() { Outcome::Ok } else { Outcome::Failed }, ""));
        outcome
    }

    /// By its tag if that is right, so that it arrives with it.
    async fn name_on(&self, other: &NodeName, tag: &str, pin: Option<&ImagePin>) -> Option<String> {
        match (self.id_on(other, tag).await.ok()?, pin) {
            (Some(id), pin) if pin.is_none_or(|pin| pin.id == id) => Some(tag.to_owned()),
            (_, pin) => self.id_on(other, &pin?.id).await.ok()?,
        }
    }

    async fn pull(&self, image: &str) -> Result<()> {
        let mut agent = McpImageServiceClient::new(pool::connection(self.master, self.node).map_err(said)?);
        let request = PullImageRequest { node: self.node.to_string(), image: image.to_owned() };
        let mut news = agent.pull_image(request).await.map_err(said)?.into_inner();
        while let Some(news) = news.message().await.map_err(said)? {
            (self.progress)(self.step(Outcome::Running, news.progress));
        }
        Ok(())
    }
}
