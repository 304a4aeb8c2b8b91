//! `image` and `build`.

use std::{collections::BTreeMap, path::Path};

use anyhow::Result;
use mcp_proto::spec::ImageRef;

use crate::{document::Key, environment, passwords::is_password, paths, writer::Table};

/// By the image's repository name.
pub type Builds = BTreeMap<String, Table>;

/// `unnamed` is the repository of an image that is built and has no name.
pub fn read(service: &Key, folder: &Path, unnamed: &str, builds: &mut Builds) -> Result<ImageRef> {
    let image = service.parsed::<ImageRef>("image")?;
    let Some(build) = service.get("build")? else {
        return image.ok_or_else(|| {
            service.error("this has neither `image` nor `build`; add one, and check the indentation")
        });
    };
    let image = image.map_or_else(|| service.parse(&format!("{unnamed}:latest")), Ok)?;
    let Some(table) = recipe(service, &build, folder)? else { return Ok(image) };
    let name = image.repository().rsplit('/').next().unwrap_or_default();
    if *builds.entry(name.into()).or_insert_with(|| table.clone()) != table {
        build.lose(format!("another image called {name} is built in another way; rename one"));
    } else if image.repository().split_once('/').is_some_and(|(first, _)| first.contains(['.', ':'])) {
        build.note("unlike compose, `mcp build` also pushes the image to its registry");
    }
    Ok(image)
}

/// A build is for every image of its name, whatever the registry and the tag.
pub fn review(services: &[(&str, Key)], builds: &Builds) -> Result<()> {
    let (mut built, mut pulled) = (Vec::new(), Vec::new());
    for (_, service) in services {
        let Some(image) = service.parsed::<ImageRef>("image")? else { continue };
        if service.get("build")?.is_some() { &mut built } else { &mut pulled }.push((image, service));
    }
    for (image, service) in pulled.iter().filter(|(image, _)| built.iter().all(|it| it.0 != *image)) {
        if builds.contains_key(image.repository().rsplit('/').next().unwrap_or_default()) {
            service.require("image")?.warn("`mcp build` would build this too, since an image that is built has its name; rename that one");
        }
    }
    Ok(())
}

fn recipe(service: &Key, build: &Key, folder: &Path) -> Result<Option<Table>> {
    let long = |name| if build.is_map() { build.text_of(name) } else { Ok(None) };
    let context = if build.is_map() { long("context")?.unwrap_or_default() } else { build.text()? };
    let written =
        if build.is_map() { build.get("context")?.unwrap_or(service.clone()) } else { build.clone() };
    if context.contains("://") || context.starts_with("git@") {
        build.lose("the source must be a folder here; clone it, and add it to [build.images]");
        return Ok(None);
    }
    if build.is_map() && build.get("dockerfile_inline")?.is_some() {
        build.lose("save `dockerfile_inline` as a file, and add it to [build.images]");
        return Ok(None);
    }
    let (context, variables) = (written.resolve(&context), build.variables());
    let dockerfile =
        paths::resolve(long("dockerfile")?.as_deref().unwrap_or("Dockerfile"), &context, variables);
    let short = |path: &Path| {
        Some(path.strip_prefix(folder).unwrap_or(path).display().to_string()).filter(|it| !it.is_empty())
    };

    let mut table = Table::default();
    table.text("context", short(&context));
    table.text("dockerfile", short(&dockerfile));
    table.text("target", long("target")?);
    if build.is_map() {
        let arguments = environment::assign(build, "args", Default::default())?;
        for (name, (_, key)) in arguments.iter().filter(|(name, (value, _))| is_password(name, value)) {
            key.named(name).note("looks like a password, and would stand in the definition as text");
        }
        table.map("args", &environment::values(&arguments));
    }
    Ok(Some(table))
}
