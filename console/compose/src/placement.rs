//! `platform` and `deploy`, where they say which nodes a stack may run on. All its components share one.

use anyhow::Result;
use mcp_proto::labels::{ARCH, Labels, architecture, check_label};

use crate::{document::Key, writer::Table};

pub fn write(services: &[(&str, Key)], head: &mut Table) -> Result<()> {
    let (mut required, mut global) = (Labels::new(), Vec::new());
    for (_, service) in services {
        for (label, key) in requirements(service)? {
            match label.filter(|(name, value)| check_label(name, value).is_ok()) {
                Some((name, value)) if *required.entry(name.clone()).or_insert(value.clone()) != value => {
                    key.lose(
                        "components share a node, and another asks for a different one; split the service",
                    );
                }
                Some(_) => {}
                None => key.leave("`require` takes labels and the architecture, and `node` a node's name"),
            }
        }
        // Its keys are named one by one.
        service.below(&["deploy", "resources", "reservations"])?;
        if let Some(mode) = service.below(&["deploy", "mode"])? {
            match &*mode.text()? {
                "global" => global.push(mode),
                "replicated" => {}
                _ => mode.leave("for a job, set `restart = \"no\"` or a `schedule`"),
            }
        }
        if let Some(count) = copies(service)?.filter(|count| count.text().is_ok_and(|it| it != "1")) {
            count.leave("`replicas` here copies the whole service, one to a node");
        }
    }
    if global.len() == services.len() {
        head.text("replicas", Some("all"));
    } else {
        global.iter().for_each(|mode| mode.leave("`replicas = \"all\"` would copy the other components too"));
    }
    head.inline_map("require", &required);
    Ok(())
}

pub fn copies<'a>(service: &Key<'a>) -> Result<Option<Key<'a>>> {
    Ok(service.below(&["deploy", "replicas"])?.or(service.get("scale")?))
}

/// A label's name and value, if what is asked for is one.
type Requirement<'a> = (Option<(String, String)>, Key<'a>);

fn requirements<'a>(service: &Key<'a>) -> Result<Vec<Requirement<'a>>> {
    let mut all = Vec::new();
    if let Some(key) = service.get("platform")? {
        all.extend(
            key.text()?
                .split('/')
                .find(|part| !["linux", ""].contains(part))
                .map(|arch| (Some((ARCH.to_owned(), architecture(arch))), key.clone())),
        );
    }
    let constraints = service.below(&["deploy", "placement", "constraints"])?;
    for key in constraints.map(|list| list.items()).transpose()?.unwrap_or_default() {
        let label = key.text()?.split_once("==").and_then(|(name, value)| match name.trim() {
            "node.platform.arch" => Some((ARCH.to_owned(), architecture(value.trim()))),
            name => Some((name.strip_prefix("node.labels.")?.to_owned(), value.trim().to_owned())),
        });
        all.push((label, key));
    }
    Ok(all)
}
