//! Building images, and getting them to the nodes that lack them.

pub mod engine;
pub mod supply;

use std::path::PathBuf;

use anyhow::{Context, anyhow, ensure};
use engine::{CommandFailed, LocalEngine, LocalImage, Origin};
use jiff::Timestamp;
use mcp_definition::{Definition, ImageBuild};
use mcp_proto::{
    names::ServiceName,
    spec::ImageRef,
    v1::{Operation, Outcome, Step},
};
pub(crate) use supply::Supply;

use crate::{Client, Error, Result};

/// The steps that are taken on this machine, told as an operation's are.
pub(crate) struct Journal<P> {
    pub operation: Operation,
    progress: P,
}

impl<P: FnMut(&Operation)> Journal<P> {
    pub fn new(operation: Operation, progress: P) -> Self {
        let started_at = Timestamp::now().to_string();
        Self { operation: Operation { started_at, outcome: Outcome::Running.into(), ..operation }, progress }
    }

    fn record(&mut self, step: Step) {
        self.operation.record(step);
        (self.progress)(&self.operation);
    }

    fn note(&mut self, step: &Step, outcome: Outcome, detail: impl ToString) {
        self.record(Step { outcome: outcome.into(), detail: detail.to_string(), ..step.clone() });
    }

    /// Takes back a step that came to nothing.
    fn forget(&mut self, step: &Step) {
        self.operation
            .steps
            .retain(|it| (&it.name, &it.component, &it.node) != (&step.name, &step.component, &step.node));
    }

    /// A state of the operation that these steps prepared, with them in front.
    pub fn before(&self, state: &Operation) -> Operation {
        let mut whole = Operation { steps: self.operation.steps.clone(), ..state.clone() };
        state.steps.iter().for_each(|step| whole.record(step.clone()));
        whole
    }

    pub fn tell(&mut self, state: &Operation) {
        let whole = self.before(state);
        (self.progress)(&whole);
    }

    pub fn fail(mut self, error: &anyhow::Error) -> Operation {
        let operation = &mut self.operation;
        for step in operation.steps.iter_mut().filter(|step| step.outcome() == Outcome::Running) {
            step.set_outcome(Outcome::Failed);
            step.detail.clear();
        }
        operation.set_outcome(Outcome::Failed);
        operation.set_effect(mcp_proto::v1::Effect::Unchanged);
        (operation.error, operation.finished_at) = (format!("{error:#}"), Timestamp::now().to_string());
        operation.last_lines =
            error.downcast_ref().map(|it: &CommandFailed| it.last_lines.clone()).unwrap_or_default();
        (self.progress)(operation);
        self.operation
    }
}

/// The registry that the name begins with. Nothing is published to one that is only implied, and podman's
/// `localhost` is none.
fn registry_of(image: &ImageRef) -> Option<&str> {
    image.registry().filter(|registry| *registry != "localhost")
}

fn is_pinned(image: &ImageRef) -> bool {
    image.selector().starts_with("sha256:")
}

/// Whether a key of `[build.images]` means this image.
fn is_named(image: &ImageRef, key: &str) -> bool {
    !is_pinned(image)
        && image.repository().strip_suffix(key).is_some_and(|rest| rest.is_empty() || rest.ends_with('/'))
}

/// How an image is made.
struct Recipe<'a> {
    source: PathBuf,
    how: &'a ImageBuild,
}

impl<'a> Recipe<'a> {
    fn of(client: &Client, definition: &'a Definition, image: &ImageRef) -> Option<Self> {
        let fitting = definition.build.images.iter().filter(|(key, _)| is_named(image, key));
        let (_, how) = fitting.max_by_key(|(key, _)| key.len())?;
        Some(Self { source: client.config().workspace().join(&definition.path), how })
    }

    fn check(&self, image: &ImageRef) -> anyhow::Result<()> {
        let dockerfile = self.source.join(&self.how.dockerfile);
        ensure!(
            dockerfile.is_file(),
            "{image} is built from {}, which is not there; check `path` and [build.images] in the definition, \
             and [build] workspace in the configuration",
            dockerfile.display()
        );
        Ok(())
    }

    async fn build(
        &self,
        engine: &LocalEngine,
        component: &str,
        image: &ImageRef,
        journal: &mut Journal<impl FnMut(&Operation)>,
    ) -> anyhow::Result<LocalImage> {
        self.check(image)?;
        let step = step("build", component, "");
        journal.note(&step, Outcome::Running, image);
        engine
            .build(image, &self.source, self.how, |line| journal.note(&step, Outcome::Running, line))
            .await?;
        let built = engine
            .image(image)
            .await
            .with_context(|| format!("the engine built {image}, but does not have it"))?;
        journal.note(&step, Outcome::Ok, image);
        Ok(built)
    }
}

fn step(name: &str, component: &str, node: &str) -> Step {
    Step { name: name.into(), component: component.into(), node: node.into(), ..Step::default() }
}

async fn publish(
    engine: &LocalEngine,
    component: &str,
    (image, registry): (&ImageRef, &str),
    journal: &mut Journal<impl FnMut(&Operation)>,
) -> anyhow::Result<()> {
    let step = step("push", component, "");
    journal.note(&step, Outcome::Running, image);
    engine.push(image, registry, |line| journal.note(&step, Outcome::Running, line)).await?;
    journal.note(&step, Outcome::Ok, image);
    Ok(())
}

#[derive(Debug, Clone, serde::Serialize)]
pub struct Built {
    pub image: ImageRef,
    pub id: String,
    /// False: its name has no registry, and a deploy sends it to the node.
    pub pushed: bool,
}

impl Client {
    /// Builds every image of `[build.images]`, and then pushes those that name a registry. It needs no fleet.
    pub async fn build(&self, service: &ServiceName, progress: impl FnMut(&Operation)) -> Result<Vec<Built>> {
        let definition = self.folder().load(service).map_err(|invalid| Error::Local(invalid.to_string()))?;
        let mut journal =
            Journal::new(Operation { service: service.to_string(), ..Operation::default() }, progress);
        self.build_all(&definition, &mut journal).await.map_err(|error| {
            let Operation { error, last_lines, .. } = journal.fail(&error);
            let lines: String = last_lines.iter().map(|line| format!("\n  | {line}")).collect();
            Error::Local(format!("cannot build {service}: {error}{lines}"))
        })
    }

    async fn build_all(
        &self,
        definition: &Definition,
        journal: &mut Journal<impl FnMut(&Operation)>,
    ) -> anyhow::Result<Vec<Built>> {
        let keys = &definition.build.images;
        ensure!(
            !keys.is_empty(),
            "its definition has no [build.images]; add one, such as app = \"Dockerfile\""
        );
        let mut work: Vec<(&str, &ImageRef, Recipe)> = Vec::new();
        for component in &definition.spec.components {
            if let Some(image) = component.image.as_ref().filter(|image| work.iter().all(|it| it.1 != *image))
                && let Some(recipe) = Recipe::of(self, definition, image)
            {
                recipe.check(image)?;
                work.push((component.name.as_str(), image, recipe));
            }
        }
        if let Some(key) = keys.keys().find(|key| !work.iter().any(|(_, image, _)| is_named(image, key))) {
            return Err(anyhow!(
                "[build.images] has {key:?}, but no component's image has that name with a tag; the key for \
                 \"registry.example.net/wiki:v1\" is \"wiki\""
            ));
        }
        let engine = LocalEngine::find().context("neither podman nor docker is installed on this machine")?;
        let mut all = Vec::new();
        for (component, image, recipe) in &work {
            let id = format!("sha256:{}", recipe.build(&engine, component, image, journal).await?.info.id);
            all.push(Built { image: (*image).clone(), id, pushed: registry_of(image).is_some() });
        }
        for (component, image, _) in &work {
            if let Some(registry) = registry_of(image) {
                publish(&engine, component, (image, registry), journal).await?;
            }
        }
        Ok(all)
    }
}

#[cfg(test)]
#[test]
fn a_build_key_is_the_end_of_a_repositorys_name_and_only_a_written_registry_is_pushed_to() {
    let image = |text: &str| text.parse::<ImageRef>().unwrap();
    assert!(
        ["wiki", "localhost/wiki:v1", "r.test:5000/team/wiki:v1"]
            .iter()
            .all(|it| is_named(&image(it), "wiki"))
    );
    assert!(!["my-wiki:v1", "wiki/db", "db:wiki"].iter().any(|it| is_named(&image(it), "wiki")));
    assert!(["wiki.js:v1", "me/wiki", "localhost/wiki"].iter().all(|it| registry_of(&image(it)).is_none()));
    assert_eq!(registry_of(&image("localhost:5000/wiki")), Some("localhost:5000"));
}
