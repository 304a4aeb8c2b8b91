//! A follower's copies of the repositories, which the leader keeps the same as its own.

use std::{fs, path::PathBuf, sync::Arc};

use anyhow::{Context, Result};
use mcp_backup::{
    Files,
    folder::{Folder, Name},
};
use mcp_chassis::{
    guard::Guard,
    scope::HiddenNames,
    stream::{Reply, internal},
    token::{Audience, Verifier},
    trust::Trust,
};
use mcp_proto::{
    internal::{
        RepositoryFile, RepositoryListing, RepositoryName, RepositoryNames,
        repositories_server::{Repositories, RepositoriesServer},
    },
    size::Size,
};
use tonic::{Request, Response, service::Routes};

use crate::{
    seat::Seat,
    store::{
        remote::follower::LARGEST_FILE,
        snapshots::{SnapshotStore, blocking, helper::check_room, names_in, sharing},
    },
};

#[derive(Clone)]
struct Copies {
    dir: PathBuf,
    min_free: Size,
}

pub fn service(seat: &Seat) -> Result<Guard<Routes>> {
    let trust = Arc::new(Trust::new(None, None)?);
    trust.believe(Verifier::new(seat.authority.tokens.public_key(), &[Audience::Fleet]));
    let copies = Copies { dir: seat.config.snapshots_folder(), min_free: seat.config.snapshots.min_free };
    let routes = Routes::new(RepositoriesServer::new(copies).max_decoding_message_size(LARGEST_FILE));
    Ok(Guard { inner: routes.prepare(), trust, hidden_from: Arc::new(|_| HiddenNames::default()) })
}

impl Copies {
    fn folder(&self, name: &str) -> Result<Folder> {
        SnapshotStore::is_name(name).then(|| Folder(self.dir.join(name))).context("that is no repository")
    }

    fn file(&self, path: &str) -> Result<(Folder, Name)> {
        let (repository, file) = path.split_once('/').unwrap_or_default();
        Ok((self.folder(repository)?, Name::parse(file).context("that is no file of a repository")?))
    }

    async fn on_disk<M: Send + 'static, T: Send + 'static>(
        &self,
        request: Request<M>,
        work: fn(Self, M) -> Result<T>,
    ) -> Reply<T> {
        let copies = self.clone();
        blocking(move || work(copies, request.into_inner())).await.map(Response::new).map_err(internal)
    }
}

#[tonic::async_trait]
impl Repositories for Copies {
    async fn list_names(&self, request: Request<RepositoryNames>) -> Reply<RepositoryNames> {
        self.on_disk(request, |copies, _| {
            Ok(RepositoryNames { names: names_in(&copies.dir)?.into_iter().collect() })
        })
        .await
    }

    async fn list(&self, request: Request<RepositoryName>) -> Reply<RepositoryListing> {
        self.on_disk(request, |copies, asked| sharing::listing(&copies.folder(&asked.name)?, asked.name))
            .await
    }

    async fn get(&self, request: Request<RepositoryFile>) -> Reply<RepositoryFile> {
        self.on_disk(request, |copies, asked| {
            let (folder, name) = copies.file(&asked.path)?;
            Ok(RepositoryFile { contents: fs::read(folder.path(name))?.into(), ..asked })
        })
        .await
    }

    async fn put(&self, request: Request<RepositoryFile>) -> Reply<RepositoryName> {
        self.on_disk(request, |copies, sent| {
            check_room(&copies.dir, copies.min_free)?;
            let (folder, Name(kind, id)) = copies.file(&sent.path)?;
            folder.write(kind, &id, &[sent.contents]).map(|()| RepositoryName::default())
        })
        .await
    }

    async fn delete(&self, request: Request<RepositoryFile>) -> Reply<RepositoryName> {
        self.on_disk(request, |copies, asked| {
            let (folder, Name(kind, id)) = copies.file(&asked.path)?;
            folder.remove(kind, &id).map(|()| RepositoryName::default())
        })
        .await
    }

    async fn settle(&self, request: Request<RepositoryListing>) -> Reply<RepositoryName> {
        self.on_disk(request, |copies, leaders| {
            let folder = copies.folder(&leaders.name)?;
            folder.clear_drafts()?;
            sharing::settle(&folder, &leaders).map(|()| RepositoryName::default())
        })
        .await
    }
}
