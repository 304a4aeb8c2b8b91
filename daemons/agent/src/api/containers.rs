//! Containers that no service accounts for.

use std::{collections::BTreeSet, path::Path, sync::Arc};

use anyhow::{Context, anyhow, bail, ensure};
use mcp_chassis::stream::Reply;
use mcp_proto::{
    names::{ComponentName, ServiceName},
    spec::{RuntimeKind, ServiceSpec},
    text::suggest,
    v1::{
        self,
        mcp_container_service_server::{McpContainerService, McpContainerServiceServer},
    },
};
use tonic::{Request, Response, Status, service::Routes};

use crate::{machine::mounts::MountRules, node::Node};

struct Containers(Arc<Node>);

pub fn serve(routes: Routes, node: &Arc<Node>) -> Routes {
    routes.add_service(McpContainerServiceServer::new(Containers(node.clone())))
}

impl Containers {
    async fn orphans(&self) -> anyhow::Result<Vec<v1::Orphan>> {
        let mut containers = self.0.host.engine()?.unclaimed_containers().await?;
        // A service is known from its first order on, so one that is being deployed is among these.
        let services = self.0.services();
        let names = BTreeSet::from_iter(services.iter().map(|service| service.name.as_str()));
        // An adopted container has no labels.
        let seen = services.iter().flat_map(|service| service.status().components.clone().into_values());
        let supervised = BTreeSet::from_iter(seen.map(|seen| seen.info.instance));
        containers.retain(|it| !names.contains(it.service.as_str()) && !supervised.contains(&it.id));
        Ok(containers)
    }

    async fn describe(&self, service: &ServiceName) -> anyhow::Result<v1::DescribeContainersResponse> {
        let (host, mut response) = (&self.0.host, v1::DescribeContainersResponse::default());
        let (node, rules) = (&host.owner.node, MountRules::of(&host.config));
        ensure!(self.0.deployed(service).is_err(), "it is deployed on {node} already");
        let mut spec = v1::ServiceSpec {
            name: service.to_string(),
            active: true,
            node: node.to_string(),
            ..Default::default()
        };
        let mut strangers = self.orphans().await?;
        strangers.retain(|container| container.service.is_empty());
        strangers.sort_by(|a, b| a.name.cmp(&b.name));
        for v1::Orphan { name, id, state, .. } in &strangers {
            let own_name = (name == service.as_str()).then_some(name.as_str());
            let Some(component) = own_name.or(name.strip_prefix(&format!("{service}-"))) else { continue };
            if state != "running" {
                response.warnings.push(format!("{name} is left out: it is not running"));
            } else if !component.parse::<ComponentName>().is_ok_and(|it| it.as_str() == component) {
                response
                    .warnings
                    .push(format!("{name} is left out: {component:?} is not a component's name"));
            } else {
                let check_mount = |path: &Path| rules.resolve(service, path).map(drop);
                let described = host.engine()?.describe(id, component, &check_mount).await;
                let (described, warnings) = described.with_context(|| name.clone())?;
                response.warnings.extend(warnings.iter().map(|warning| format!("{name}: {warning}")));
                response.containers.insert(component.into(), id.clone());
                spec.components.push(described);
            }
        }
        if spec.components.is_empty() {
            let names = strangers.iter().map(|it| it.name.as_str());
            let hint = response
                .warnings
                .pop()
                .unwrap_or_else(|| suggest(service.as_str(), names, "see `mcp status`"));
            bail!("{node} runs no unmanaged container named {service} or {service}-COMPONENT; {hint}");
        }
        response.spec = Some((&ServiceSpec::try_from(spec).map_err(|invalid| anyhow!("{invalid}"))?).into());
        Ok(response)
    }
}

#[tonic::async_trait]
impl McpContainerService for Containers {
    async fn list_orphans(&self, request: Request<v1::ListOrphansRequest>) -> Reply<v1::ListOrphansResponse> {
        let (host, mut response) = (&self.0.host, v1::ListOrphansResponse::default());
        if host.config.allows(RuntimeKind::Container) && mcp_chassis::access::scope(&request)?.is_whole() {
            match self.orphans().await {
                Ok(orphans) => response.orphans = orphans,
                Err(error) if host.config.needs_engine() => {
                    response.problems.insert(host.owner.node.to_string(), format!("{error:#}"));
                }
                // It has no engine, and so no containers.
                Err(_) => {}
            }
        }
        Ok(Response::new(response))
    }

    async fn describe_containers(
        &self,
        request: Request<v1::DescribeContainersRequest>,
    ) -> Reply<v1::DescribeContainersResponse> {
        let service: ServiceName = request.get_ref().service.parse()?;
        let described = self.describe(&service).await;
        described
            .map(Response::new)
            .map_err(|error| Status::failed_precondition(format!("cannot adopt {service}: {error:#}")))
    }
}
