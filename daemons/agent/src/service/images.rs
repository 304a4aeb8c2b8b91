//! Which image a component runs, and getting it onto the node.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, bail};
use mcp_proto::{
    assignment::TrialMode,
    spec::{ComponentSpec, ImageRef},
    store::ImagePin,
    v1::{Outcome, Step},
};

use super::{Progress, Service, Shared, pruning};
use crate::runtime::engine::{Engine, Image};

fn pin_of(image: Image, reference: &ImageRef, pulled: bool) -> ImagePin {
    let with_full_name = |digest: &String| {
        let found: ImageRef = digest.parse().ok()?;
        // Podman may have found a short name in any of its registries.
        let is_its = found.full_repository() == reference.full_repository()
            || (reference.registry().is_none()
                && found.repository().ends_with(&format!("/{}", reference.repository())));
        (is_its && found.registry() != Some("localhost"))
            .then(|| format!("{}@{}", found.full_repository(), found.selector()))
    };
    ImagePin {
        digest: image.repo_digests.iter().find_map(with_full_name).unwrap_or_default(),
        id: image.id,
        pulled,
    }
}

struct Fetch<'a> {
    shared: &'a Shared,
    engine: &'a Engine,
    spec: &'a ComponentSpec,
    reference: &'a ImageRef,
    progress: Progress<'a>,
    has_pulled: AtomicBool,
}

impl Fetch<'_> {
    fn report(&self, outcome: Outcome, detail: String) {
        (self.progress)(Step::new("pull", Some(&self.spec.name), outcome, detail));
    }

    async fn pull(&self, reference: &ImageRef) -> Result<ImagePin> {
        self.has_pulled.store(true, Ordering::Relaxed);
        let pulled = self.engine.pull(reference, &|detail| self.report(Outcome::Running, detail)).await?;
        pruning::note_arrival(self.shared, &pulled.id).await;
        Ok(pin_of(pulled, reference, true))
    }

    async fn exactly(&self, pin: &ImagePin) -> Result<ImagePin> {
        if let Some(here) = self.engine.image(&pin.id).await? {
            return Ok(ImagePin { id: here.id, ..pin.clone() });
        }
        let gone = format!("the image that {} named then is not on this node", self.reference);
        let Ok(digest) = pin.digest.parse() else {
            bail!("{gone}, and came from no registry; deploy with --pull to run what the tag names now");
        };
        Ok(ImagePin { digest: pin.digest.clone(), ..self.pull(&digest).await.context(gone)? })
    }

    /// The node's copy, unless that came from a registry which may have a newer one by now.
    async fn by_tag(&self, before: Option<&ImagePin>, insists: bool) -> Result<ImagePin> {
        let Some(present) = self.engine.image(&self.reference.to_string()).await? else {
            return self.pull(self.reference).await;
        };
        let known = before.filter(|pin| pin.id == present.id);
        let is_unmoved = known.is_some() || before.is_none();
        let mut present = known.cloned().unwrap_or_else(|| pin_of(present, self.reference, false));
        // A deploy that failed, or another service's, may have pulled the tag since.
        let was_pulled = before.is_some_and(|pin| pin.pulled) && !present.digest.is_empty();
        present.pulled = was_pulled;
        let can_move = !self.reference.to_string().contains('@')
            && !self.reference.repository().starts_with("localhost/");
        if !can_move || !(was_pulled || insists) {
            return Ok(present);
        }
        match self.pull(self.reference).await {
            // Asked to pull, it may fall back only on an image that someone has put there since.
            Err(error) if !insists || !(was_pulled || is_unmoved) => {
                self.has_pulled.store(false, Ordering::Relaxed);
                self.report(Outcome::Warning, format!("the node's copy is used: {error:#}"));
                Ok(present)
            }
            pulled => pulled,
        }
    }
}

impl Service {
    /// Gets the image that the component is to run. `None` for a process.
    pub(super) async fn fetch(
        &self,
        spec: &ComponentSpec,
        before: Option<&ImagePin>,
        mode: TrialMode,
        progress: Progress<'_>,
    ) -> Result<Option<ImagePin>> {
        let Some(reference) = &spec.image else { return Ok(None) };
        let fetch = Fetch {
            shared: &self.shared,
            engine: self.shared.host.engine()?,
            spec,
            reference,
            progress,
            has_pulled: false.into(),
        };
        let fetched = match (mode, before) {
            (TrialMode::Pull, _) | (_, None) => fetch.by_tag(before, mode == TrialMode::Pull).await,
            // A database must not be upgraded just because its tag has moved.
            (TrialMode::Deploy, _) if spec.volumes.is_empty() => fetch.by_tag(before, false).await,
            (_, Some(pin)) => fetch.exactly(pin).await,
        };
        if fetch.has_pulled.load(Ordering::Relaxed) {
            fetch.report(if fetched.is_ok() { Outcome::Ok } else { Outcome::Failed }, String::new());
        }
        fetched.map(Some)
    }
}

#[cfg(test)]
#[test]
fn a_pin_has_the_digest_under_its_full_name_however_the_engine_shortens_that() {
    let sum = format!("sha256:{}", "5".repeat(64));
    for (written, reported, wanted) in [
        ("docker.io/library/nginx:1", "nginx", Some("docker.io/library/nginx")),
        ("docker.io/nginx:1", "docker.io/library/nginx", Some("docker.io/library/nginx")),
        ("docker.io/me/app", "me/app", Some("docker.io/me/app")),
        ("nginx", "quay.io/team/nginx", Some("quay.io/team/nginx")),
        ("app", "docker.io/me/webapp", None),
        ("wiki:v1", "localhost/wiki", None),
    ] {
        let image = Image { repo_digests: vec![format!("{reported}@{sum}")], ..Image::default() };
        let wanted = wanted.map(|name| format!("{name}@{sum}")).unwrap_or_default();
        assert_eq!(pin_of(image, &written.parse().unwrap(), true).digest, wanted, "{written}");
    }
}
