//! Before a deploy: giving each node the images that it could not get by itself.
//!
//! The local engine takes tens of milliseconds to answer, so it is asked only about an image that the
//! node lacks, that came from an operator's machine, or that the definition builds. Whatever can't be helped
//! here is left for the deploy to report.

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use jiff::Timestamp;
use mcp_definition::Definition;
use mcp_proto::{
    dial::Connection,
    labels,
    names::{NodeName, Target},
    spec::{ComponentSpec, ImageRef, ServiceSpec},
    v1::{
        self, ImageInfo, Operation, Outcome, Step, load_image_request::Part,
        mcp_image_service_client::McpImageServiceClient as Images,
    },
};
use tonic::{Code, Status};

use super::{Journal, LocalEngine, LocalImage, Origin, Recipe, is_pinned, publish, registry_of, step};
use crate::{
    Client,
    actions::files::upload::{Meter, Upload},
    format,
};

pub(crate) struct Supply<'a> {
    client: &'a Client,
    engine: LocalEngine,
    wanted: Vec<Wanted<'a>>,
    /// `--pull`.
    is_refresh: bool,
}

struct Wanted<'a> {
    /// The first that runs it.
    component: &'a ComponentSpec,
    image: &'a ImageRef,
    recipe: Option<Recipe<'a>>,
}

fn is_newer(one: &ImageInfo, other: &ImageInfo) -> bool {
    let time = |image: &ImageInfo| image.created_at.parse::<Timestamp>().ok();
    !other.is_known_as(&one.id) && time(one) > time(other)
}

impl<'a> Supply<'a> {
    /// `None` if this machine has no engine, or the deploy no image that could be sent.
    pub fn new(
        client: &'a Client,
        (spec, definition): (&'a ServiceSpec, Option<&'a Definition>),
        target: &Target,
        is_refresh: bool,
    ) -> Option<Self> {
        let mut wanted: Vec<Wanted> = Vec::new();
        for component in &spec.components {
            if target.component.as_ref().is_none_or(|only| *only == component.name)
                && let Some(image) = &component.image
                && !is_pinned(image)
                && wanted.iter().all(|it| it.image != image)
            {
                let recipe = definition.and_then(|definition| Recipe::of(client, definition, image));
                wanted.push(Wanted { component, image, recipe });
            }
        }
        (!wanted.is_empty()).then_some(())?;
        Some(Self { client, engine: LocalEngine::find()?, wanted, is_refresh })
    }

    /// Those that were built here, or would be.
    pub async fn local_images(&self) -> v1::LocalImages {
        let mut images = v1::LocalImages::default();
        for Wanted { image, recipe, .. } in &self.wanted {
            let built_for = match self.engine.image(image).await {
                Some(local) => (!matches!(local.origin, Origin::Pulled)).then_some(local.info.architecture),
                None => recipe.as_ref().map(|_| labels::architecture(std::env::consts::ARCH)),
            };
            images.architectures.extend(built_for.map(|it| (image.to_string(), it)));
        }
        images
    }

    /// Returns whether anything was done.
    pub async fn provide(
        &self,
        node: &NodeName,
        journal: &mut Journal<impl FnMut(&Operation)>,
    ) -> Result<bool> {
        let Ok(connection) = self.client.backend().way_to(node).await else { return Ok(false) };
        let deliveries = Vec::from_iter(self.wanted.iter().map(|wanted| Delivery {
            supply: self,
            wanted,
            node,
            connection: &connection,
        }));
        let held = join_all(deliveries.iter().map(Delivery::inspect)).await;
        let steps_before = journal.operation.steps.len();
        for (delivery, held) in deliveries.iter().zip(held) {
            match held {
                Ok(Some(held)) => delivery.renew(&held, journal).await?,
                Ok(None) => delivery.procure(journal).await?,
                Err(_) => {}
            }
        }
        Ok(journal.operation.steps.len() > steps_before)
    }
}

/// One image, for one node.
struct Delivery<'a> {
    supply: &'a Supply<'a>,
    wanted: &'a Wanted<'a>,
    node: &'a NodeName,
    connection: &'a Connection,
}

impl Delivery<'_> {
    fn step(&self, name: &str) -> Step {
        step(name, self.wanted.component.name.as_str(), self.node.as_str())
    }

    async fn inspect(&self) -> Result<Option<ImageInfo>, Status> {
        let request =
            v1::InspectImageRequest { node: self.node.to_string(), image: self.wanted.image.to_string() };
        Ok(Images::new(self.connection.clone()).inspect_image(request).await?.into_inner().image)
    }

    /// The node has an image of this name, which may have been rebuilt here since.
    async fn renew(&self, held: &ImageInfo, journal: &mut Journal<impl FnMut(&Operation)>) -> Result<()> {
        let (Wanted { image, recipe, component }, is_refresh) = (self.wanted, self.supply.is_refresh);
        let has_registry = registry_of(image).is_some();
        let may_be_ours = if is_refresh { !has_registry } else { held.sent || recipe.is_some() };
        if !may_be_ours {
            return Ok(());
        }
        let Some(local) = self.supply.engine.image(image).await.filter(|it| !held.is_known_as(&it.info.id))
        else {
            return Ok(());
        };
        let should_send = match (held.sent, has_registry) {
            (true, _) => true,
            (false, false) => {
                (is_refresh || is_newer(&local.info, held)) && self.is_homemade(&local, journal).await
            }
            (false, true) => {
                is_newer(&local.info, held)
                    && match self.pull(image, journal).await {
                        Ok(pulled) => is_newer(&local.info, &pulled),
                        Err(status) => !needs_mending(&status),
                    }
            }
        };
        if !should_send {
            return Ok(());
        }
        let kept = (!is_refresh && !component.volumes.is_empty()).then_some(
            "a component with volumes keeps its old image until it changes or is deployed with --pull",
        );
        self.send(&local, kept, journal).await
    }

    /// The node has no image of this name. Its registry comes first.
    async fn procure(&self, journal: &mut Journal<impl FnMut(&Operation)>) -> Result<()> {
        let (Wanted { image, recipe, component }, engine) = (self.wanted, &self.supply.engine);
        let (mut local, registry) = (engine.image(image).await, registry_of(image));
        if local.is_none() && recipe.is_none() {
            return Ok(());
        }
        let mut trouble = None;
        let is_published = match &local {
            Some(local) if registry.is_none() => !self.is_homemade(local, journal).await,
            _ => registry.is_some(),
        };
        if is_published {
            match self.pull(image, journal).await {
                Err(status) if status.code() == Code::NotFound => {}
                Err(status) if !needs_mending(&status) => trouble = Some(status.message().to_owned()),
                _ => return Ok(()),
            }
        }
        // To a node that has not logged in, Docker Hub shows a private image as missing. A push would overwrite it.
        if local.is_none() && registry.is_some() && image.is_on_docker_hub() && trouble.is_none() {
            let pulled = engine.pull(image).await;
            trouble =
                (!matches!(pulled, Ok(None))).then(|| "may not pull it; log in to docker.io there".into());
            local = pulled.ok().flatten();
        }
        let local = match (local, recipe) {
            (Some(local), _) => local,
            (None, None) => return Ok(()),
            (None, Some(recipe)) => {
                let component = component.name.as_str();
                let built = recipe.build(engine, component, image, journal).await?;
                // Only a tag that is known to be missing is pushed, so that none is ever overwritten.
                if let Some(registry) = registry.filter(|_| trouble.is_none()) {
                    match publish(engine, component, (image, registry), journal).await {
                        Ok(()) if self.pull(image, journal).await.is_ok() => return Ok(()),
                        Ok(()) => {}
                        Err(error) => {
                            journal.note(&step("push", component, ""), Outcome::Warning, format!("{error:#}"))
                        }
                    }
                }
                // The node may use this machine's engine.
                if self
                    .inspect()
                    .await
                    .is_ok_and(|held| held.is_some_and(|it| it.is_known_as(&built.info.id)))
                {
                    return Ok(());
                }
                built
            }
        };
        self.send(&local, trouble.map(|it| format!("the node {it}")).as_deref(), journal).await
    }

    /// If it is, a public image of the same name must not run in its place.
    async fn is_homemade(&self, local: &LocalImage, journal: &mut Journal<impl FnMut(&Operation)>) -> bool {
        match &local.origin {
            Origin::Built => true,
            Origin::Pulled => false,
            Origin::Unknown(by_digest) => self.pull(by_digest, journal).await.is_err(),
        }
    }

    async fn pull(
        &self,
        image: &ImageRef,
        journal: &mut Journal<impl FnMut(&Operation)>,
    ) -> Result<ImageInfo, Status> {
        let step = self.step("pull");
        let request = v1::PullImageRequest { node: self.node.to_string(), image: image.to_string() };
        let follow = async {
            let mut news = Images::new(self.connection.clone()).pull_image(request).await?.into_inner();
            loop {
                match news.message().await?.ok_or_else(|| Status::aborted("stopped pulling it"))? {
                    v1::PullImageResponse { image: Some(pulled), .. } => return Ok(pulled),
                    v1::PullImageResponse { progress, .. } => journal.note(&step, Outcome::Running, progress),
                }
            }
        };
        let pulled = follow.await;
        match pulled {
            Ok(_) => journal.note(&step, Outcome::Ok, image),
            Err(_) => journal.forget(&step),
        }
        pulled
    }

    async fn send(
        &self,
        local: &LocalImage,
        warning: Option<&str>,
        journal: &mut Journal<impl FnMut(&Operation)>,
    ) -> Result<()> {
        let (client, node, image) = (self.supply.client, self.node, self.wanted.image);
        let mut meter =
            Meter::new(Step { detail: image.to_string(), bytes_total: local.info.size, ..self.step("send") });
        journal.record(meter.step().clone());

        let mut images = Images::new(client.apart().backend().way_to(node).await?);
        let start = v1::LoadImageStart {
            node: node.to_string(),
            name: image.to_string(),
            image: Some(local.info.clone()),
        };
        let mut upload = Upload::new();
        let requests = upload.add_call(v1::LoadImageRequest { part: Some(Part::Start(start)) });
        let load = async {
            Ok(images
                .load_image(requests)
                .await
                .map_err(|status| client.backend().failed_on(node, status))?)
        };
        let save = async {
            let (upload, mut saving) = (upload, self.supply.engine.save(&local.info.id)?);
            let archive = saving.stdout.take().context("the engine gives no archive")?;
            let wrap = |data| v1::LoadImageRequest { part: Some(Part::Data(data)) };
            let tell = |bytes| meter.add(bytes).into_iter().for_each(|step| journal.record(step.clone()));
            let Some(count) = upload.pour(archive, wrap, tell).await? else { return Ok(()) };
            let ended = saving.wait_with_output().await?;
            ensure!(ended.status.success(), "{}", String::from_utf8_lossy(&ended.stderr).trim());
            upload.send(v1::LoadImageRequest { part: Some(Part::End(count)) }).await;
            Ok(())
        };
        tokio::try_join!(save, load).with_context(|| format!("cannot send {image} to {node}"))?;

        let done = Step { bytes_total: meter.step().bytes_done, ..meter.step().clone() };
        let sent = format!("{image}, {}", format::bytes(done.bytes_done));
        match warning {
            Some(warning) => {
                let Step { detail, result, warning, .. } =
                    Step::with_warning(&done.name, sent, warning.into());
                journal.note(&Step { result, warning, ..done }, Outcome::Warning, detail)
            }
            None => journal.note(&done, Outcome::Ok, sent),
        }
        Ok(())
    }
}

/// A wrong password or architecture is for the operator to put right. Sending a copy would hide it.
fn needs_mending(status: &Status) -> bool {
    matches!(status.code(), Code::PermissionDenied | Code::InvalidArgument)
}
