//! Containers that this agent does not manage.

use anyhow::Result;
use http::Method;
use mcp_proto::v1::Orphan;
use serde::Deserialize;

use super::{
    Engine,
    model::{FLEET, Labels, SERVICE},
};

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct Listed {
    id: String,
    names: Option<Vec<String>>,
    image: String,
    state: String,
    labels: Option<Labels>,
}

impl Engine {
    /// Every container that is not another node's or another fleet's.
    pub(crate) async fn unclaimed_containers(&self) -> Result<Vec<Orphan>> {
        let listed: Vec<Listed> =
            self.api.call(Method::GET, "/containers/json", &[("all", "1")]).json().await?;
        let row = |container: Listed| {
            let mut labels = container.labels.unwrap_or_default();
            let is_ours = self.owner.owns(&labels);
            (is_ours || !labels.contains_key(FLEET)).then_some(())?;
            Some(Orphan {
                node: self.owner.node.to_string(),
                id: container.id,
                name: container.names?.first()?.trim_start_matches('/').to_owned(),
                image: container.image,
                state: container.state,
                service: labels.remove(SERVICE).filter(|_| is_ours).unwrap_or_default(),
            })
        };
        Ok(listed.into_iter().filter_map(row).collect())
    }
}
