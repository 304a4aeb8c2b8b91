//! What the local fleet needs of a node. Clients link no daemon code, so they run these hidden commands.

pub mod example;
pub mod image;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use clap::Subcommand;
pub use example::Example;
use futures_util::future::join_all;
use mcp_proto::{
    spec::{ImageRef, RuntimeKind, ServiceSpec},
    v1,
};

use crate::{
    config::AgentConfig,
    host::Host,
    node::isolation,
    runtime::{
        Launch, Owner, Runtime,
        engine::{self, Engine},
    },
};

#[derive(Subcommand)]
pub enum Command {
    /// Make the example image, prove that the engine can run it, and print the engine's socket
    Probe {
        image: ImageRef,
        /// Default: the usual places
        socket: Option<PathBuf>,
    },
    /// Make the example image if the engine lacks it, and print its name if so
    Image { image: ImageRef, socket: PathBuf },
    /// Remove the containers and end the processes of a stopped agent, which makes them again on its next start
    Halt,
}

impl Command {
    pub async fn run(self, config: &Path) -> Result<()> {
        match self {
            Self::Probe { image, socket } => {
                let mut failures = Vec::new();
                let sockets = socket.map_or_else(engine::usual_sockets, |socket| vec![socket]);
                for socket in sockets.into_iter().filter(|socket| socket.exists()) {
                    match probe(&socket, &image).await {
                        Ok(()) => {
                            println!("{}", socket.display());
                            return Ok(());
                        }
                        Err(error) => failures.push(format!("{error:#}")),
                    }
                }
                ensure!(!failures.is_empty(), "no engine is listening");
                bail!(failures.join("; "))
            }
            Self::Image { image, socket } => {
                let engine = Engine::new(Some(socket), Owner { fleet: None, node: "any".parse()? });
                if make_if_missing(&engine, &image).await? {
                    println!("{image}");
                }
                Ok(())
            }
            Self::Halt => halt(&Host::open(AgentConfig::load(config)?)?).await,
        }
    }
}

/// Returns whether it was missing.
async fn make_if_missing(engine: &Engine, image: &ImageRef) -> Result<bool> {
    let is_missing = engine.image(&image.to_string()).await?.is_none();
    if is_missing {
        engine.import(image, image::of_this_program()?).await.context("cannot import an image")?;
    }
    Ok(is_missing)
}

/// Publishes a port too, since that is what most often fails where an engine half works.
async fn probe(socket: &Path, image: &ImageRef) -> Result<()> {
    let owner =
        Owner { fleet: Some(format!("mcp-probe-{:08x}", fastrand::u32(..)).parse()?), node: "any".parse()? };
    let engine = Engine::new(Some(socket.to_owned()), owner.clone());
    make_if_missing(&engine, image).await?;
    let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let component = v1::ComponentSpec {
        name: "web".into(),
        image: image.to_string(),
        env: vec!["PORT=80".into()],
        cmd: [image::PROGRAM, "example", "web"].map(Into::into).into(),
        ports: vec![format!("127.0.0.1:{port}:80")],
        ..Default::default()
    };
    let service = v1::ServiceSpec { name: "probe".into(), components: vec![component], ..Default::default() };
    let service = ServiceSpec::try_from(service)?;
    let spec = service.components.first().context("no component")?.clone();
    let name = owner.instance_name(&service.name, &spec.name);
    let launch = Launch::bare(service.name, name, spec);

    let id = engine.create(&launch, &launch.name).await?;
    let outcome = async {
        engine.start(&id).await?;
        let answer = async {
            while !example::answers(port).await {
                tokio::time::sleep(Duration::from_millis(25)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(15), answer)
            .await
            .context("a container's port does not answer")
    };
    let outcome = outcome.await;
    outcome.and(engine.remove(&id).await)
}

async fn halt(host: &Host) -> Result<()> {
    let holdings = Vec::from_iter(host.store.services().await?.into_values().flatten());
    let halt_one = async |holding: &crate::store::ServiceRecord| {
        host.engine()
            .iter()
            .for_each(|engine| engine.set_adopted(&holding.assignment.service, &holding.adopted));
        for kind in &holding.runtimes {
            let runtime = host.runtime(*kind)?;
            for instance in runtime.list(&holding.assignment.service).await? {
                let spec =
                    holding.assignment.spec.as_ref().and_then(|spec| spec.component(&instance.component));
                runtime.stop(&instance.id, spec.map(|spec| spec.stop_timeout.0).unwrap_or_default()).await?;
                runtime.remove(&instance.id).await?;
            }
        }
        Ok(())
    };
    join_all(holdings.iter().map(halt_one)).await.into_iter().collect::<Result<()>>()?;
    if holdings.iter().any(|it| it.runtimes.contains(&RuntimeKind::Container)) {
        // With no network left this removes the table. One that stays names no interface that exists.
        let _ = isolation::apply(host).await;
    }
    Ok(())
}
