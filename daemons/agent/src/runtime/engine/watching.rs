//! Learning that a container has changed, or that the engine no longer answers. Its events are not relied on: a
//! hung engine sends none, and neither does a rootless podman that can't read the journal.

use std::{collections::BTreeSet, convert::Infallible, time::Duration};

use anyhow::{Result, bail};
use futures_util::TryStreamExt;
use http::Method;
use mcp_proto::names::ServiceName;
use tokio::time::sleep;

use super::{
    Engine,
    model::{Event, Labels, Listed, SERVICE},
};
use crate::runtime::Notice;

/// Events that change what a container is doing. Podman says `remove` where Docker says `destroy`.
const TELLING_EVENTS: [&str; 8] = ["start", "die", "died", "remove", "destroy", "pause", "unpause", "rename"];
const PING_EVERY: Duration = Duration::from_secs(5);
/// Rare, because listing every container is the dearest thing that an idle node asks of podman.
const LIST_EVERY: Duration = Duration::from_secs(120);

impl Engine {
    pub(super) async fn all_containers(&self) -> Result<Vec<Listed>> {
        self.api.call(Method::GET, "/containers/json", &[("all", "1")]).json().await
    }

    /// `None` if it is not this node's.
    pub(super) fn service_of(&self, id: &str, labels: Labels) -> Option<ServiceName> {
        let labels = self.labels_of(id, labels);
        labels.get(SERVICE).filter(|_| self.owner.owns(&labels))?.parse().ok()
    }

    /// Each container's service, id and state.
    async fn states(&self) -> Result<BTreeSet<(ServiceName, String, String)>> {
        let state = |it: Listed| Some((self.service_of(&it.id, it.labels?)?, it.id, it.state));
        Ok(self.all_containers().await?.into_iter().filter_map(state).collect())
    }

    pub(super) async fn keep_watch(&self, notify: &(dyn Fn(Notice) + Sync)) -> Result<Infallible> {
        self.api.ping().await?;
        let pings = async {
            loop {
                sleep(PING_EVERY).await;
                self.api.ping().await?;
            }
        };
        tokio::select! {
            lost = pings => lost,
            lost = self.listen(notify) => lost,
        }
    }

    async fn listen(&self, notify: &(dyn Fn(Notice) + Sync)) -> Result<Infallible> {
        let query = [("filters", r#"{"type":["container"]}"#)];
        let mut events = self.api.call(Method::GET, "/events", &query).json_lines::<Event>().await?;
        let (mut ended, mut before) = (self.tracker.ended.subscribe(), self.states().await?);
        notify(Notice::Watching);
        self.rewired.notify_one();

        let by_events = async {
            while let Some(Event { action, actor }) = events.try_next().await? {
                if TELLING_EVENTS.contains(&action.as_str())
                    && let Some(service) = self.service_of(&actor.id, actor.attributes)
                {
                    notify(Notice::Changed(service));
                }
            }
            bail!("the container engine hung up")
        };
        let by_kernel = async {
            loop {
                notify(ended.recv().await.map_or(Notice::Watching, Notice::Changed));
            }
        };
        let by_lists = async {
            loop {
                sleep(LIST_EVERY).await;
                let now = self.states().await?;
                now.symmetric_difference(&before).for_each(|(it, ..)| notify(Notice::Changed(it.clone())));
                before = now;
            }
        };
        tokio::select! {
            lost = by_events => lost,
            lost = by_kernel => lost,
            lost = by_lists => lost,
        }
    }
}
