//! This node as Prometheus sees it, with or without a master.

use std::convert::Infallible;

use mcp_chassis::metrics::{self, Page};
use mcp_proto::v1::ComponentInfo;

use super::Node;

pub async fn keep(node: &Node) -> Infallible {
    metrics::serve(&node.host.config.metrics, || async { Ok(page(node)) }).await
}

fn page(node: &Node) -> Page {
    let (mut page, config) = (Page::new("mcp_agent"), &node.host.config);
    let services = Vec::from_iter(node.services().iter().map(|service| service.status().info()));
    let components: Vec<([_; 2], &ComponentInfo)> = services
        .iter()
        .flat_map(|service| {
            service.components.iter().map(|it| ([("service", &*service.name), ("component", &*it.name)], it))
        })
        .collect();

    let mut states = page.gauge("component_state", "1 for the state that the component is in.");
    for ([service, name], component) in &components {
        states.add(&[*service, *name, ("state", &component.state().to_string())], 1);
    }
    let mut restarts = page.counter("component_restarts_total", "Restarts since the component was deployed.");
    components.iter().for_each(|(labels, component)| restarts.add(labels, component.restarts));
    let mut cpu = page.gauge("component_cpu_cores", "Cores in use, over the last few seconds.");
    for (labels, millicores) in
        components.iter().filter_map(|(labels, it)| Some((labels, it.cpu_millicores?)))
    {
        cpu.add(labels, f64::from(millicores) / 1000.0);
    }
    let mut memory = page.gauge("component_memory_bytes", "Memory in use.");
    for (labels, bytes) in components.iter().filter_map(|(labels, it)| Some((labels, it.memory_bytes?))) {
        memory.add(labels, bytes);
    }

    let mut runtimes = page.gauge("runtime_up", "1 if a runtime that the node allows can be used.");
    for (kind, problem) in node.runtime_problems.borrow().iter().filter(|(kind, _)| config.allows(**kind)) {
        runtimes.add(&[("runtime", kind.as_str())], u8::from(problem.is_empty()));
    }
    page.add_own_expiry(&config.server);
    page
}
