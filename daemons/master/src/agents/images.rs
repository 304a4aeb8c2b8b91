//! Getting a trial's images onto a node ahead of it: from their registry, or else from another node.

use anyhow::{Context, Result, anyhow};
use mcp_proto::{
    assignment::Trial,
    dial,
    names::NodeName,
    spec::{ComponentSpec, ImageRef},
    store::ImagePin,
    v1::{
        self, Outcome, PullImageRequest, Step, load_image_request::Part as Loaded,
        mcp_image_service_client::McpImageServiceClient as Agent, save_image_response::Part as Saved,
    },
};
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::{Progress, forward::Forwarder, pool};
use crate::state::Master;

struct Supply<'a> {
    master: &'a Master,
    node: &'a NodeName,
    /// The nodes that may have it.
    others: &'a [NodeName],
    component: &'a ComponentSpec,
    progress: Progress<'a>,
}

pub async fn supply(master: &Master, node: &NodeName, trial: &Trial, progress: Progress<'_>) -> Result<()> {
    let assignment = &trial.assignment;
    let others = master.read(|fleet| {
        let visited = fleet.services.get(&assignment.service).into_iter().flat_map(|record| &record.visited);
        let trying = fleet.trials().filter(|(_, it)| it.assignment.service == assignment.service);
        Vec::from_iter(visited.chain(trying.map(|(node, _)| node)).filter(|other| *other != node).cloned())
    });
    for component in assignment.spec.iter().flat_map(|spec| &spec.components) {
        let Some(reference) = &component.image else { continue };
        let one = Supply { master, node, others: &others, component, progress };
        let running = one.run(reference, assignment.images.get(component.name.as_str()));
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
        Ok(inspect(self.master, node.as_str(), image).await.map_err(said)?.map(|it| it.id))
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
                outcome = copy(self.master, &name, other, self.node, report).await.map(drop).map_err(said);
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
        let progress = |news| (self.progress)(self.step(Outcome::Running, news));
        pull(self.master, self.node, image, &progress).await.map(drop).map_err(said)
    }
}

pub async fn pull(
    master: &Master,
    node: &NodeName,
    image: &str,
    progress: &(dyn Fn(String) + Sync),
) -> Result<v1::ImageInfo, Status> {
    let mut agent = Agent::new(pool::connection(master, node).map_err(|status| pool::relayed(node, status))?);
    let request = PullImageRequest { node: node.to_string(), image: image.to_owned() };
    let (mut news, mut pulled) = (agent.pull_image(request).await?.into_inner(), None);
    while let Some(news) = news.message().await? {
        progress(news.progress);
        pulled = news.image;
    }
    Ok(pulled.unwrap_or_default())
}

/// What the node has under this reference or id.
pub async fn inspect(master: &Master, node: &str, image: &str) -> Result<Option<v1::ImageInfo>, Status> {
    let forwarder = Forwarder::to(master, node).await?;
    let request = v1::InspectImageRequest { node: node.into(), image: image.into() };
    Ok(forwarder.answer(Agent::new(forwarder.connection.clone()).inspect_image(request).await)?.image)
}

/// Gives `to` the image that `from` has under this reference or id. A reference names it there too.
/// `progress` gets the bytes that have been sent, and about how many there are.
async fn copy(
    master: &Master,
    image: &str,
    from: &NodeName,
    to: &NodeName,
    progress: impl Fn(u64, u64),
) -> Result<v1::ImageInfo, Status> {
    let original = inspect(master, from.as_str(), image).await?;
    let original = original.ok_or_else(|| Status::not_found(format!("{from} does not have {image}")))?;
    if let Some(same) = inspect(master, to.as_str(), image).await?.filter(|it| it.is_known_as(&original.id)) {
        return Ok(same);
    }
    let source = Forwarder::for_bulk(master, from.as_str()).await?;
    let target = Forwarder::for_bulk(master, to.as_str()).await?;
    let request = v1::SaveImageRequest { node: from.to_string(), image: original.id.clone() };
    let mut archive = source.answer(Agent::new(source.connection.clone()).save_image(request).await)?;

    let name = if original.id.starts_with(image.trim_start_matches("sha256:")) { "" } else { image };
    let (pieces, to_target) = mpsc::channel(2);
    let pass = async {
        let (pieces, mut sent) = (pieces, 0);
        while let Some(message) = archive.message().await.map_err(|status| pool::relayed(from, status))? {
            let part = message.part.map(|part| match part {
                Saved::Start(image) => Loaded::Start(v1::LoadImageStart {
                    node: to.to_string(),
                    name: name.into(),
                    image: Some(image),
                }),
                Saved::Data(data) => {
                    sent += data.len() as u64;
                    progress(sent, original.size.max(sent));
                    Loaded::Data(data)
                }
                Saved::End(count) => Loaded::End(count),
            });
            if pieces.send(v1::LoadImageRequest { part }).await.is_err() {
                break;
            }
        }
        Ok(())
    };
    let load = async {
        target.answer(Agent::new(target.connection.clone()).load_image(ReceiverStream::new(to_target)).await)
    };
    let ((), loaded) = tokio::try_join!(pass, load)?;
    Ok(loaded.image.unwrap_or_default())
}
