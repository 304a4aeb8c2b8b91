//! Snapshots, and the data that has been set aside.

use std::{collections::BTreeSet, io::Write, path::Path, sync::Arc};

use futures_util::{StreamExt, stream::iter};
use jiff::Timestamp;
use mcp_chassis::{
    access,
    stream::{Reply, Stream, internal, stream},
};
use mcp_proto::{
    Refusal,
    internal::archive_piece::Piece,
    names::{NodeName, ServiceName},
    spec::ServiceSpec,
    v1::{
        self, Operation, SetAside, SnapshotInfo, SnapshotName, SnapshotPiece,
        mcp_snapshot_service_server::{McpSnapshotService, McpSnapshotServiceServer},
    },
};
use tonic::{Request, Response, Status, Streaming, service::Routes};
use tracing::warn;

use crate::{
    agents::transfer,
    followers,
    model::events,
    operations::snapshots,
    plan::{self, data::Wish},
    state::Master,
    store::snapshots::{OF_MASTER, blocking, catalog::Label},
};

const SURVEYS_AT_ONCE: usize = 8;

struct Snapshots(Arc<Master>);

pub fn serve(routes: Routes, master: &Arc<Master>) -> Routes {
    routes.add_service(McpSnapshotServiceServer::new(Snapshots(master.clone())))
}

fn unmet(error: anyhow::Error) -> Status {
    Status::failed_precondition(format!("{error:#}"))
}

impl Snapshots {
    /// Before it is done. If that can't be stored, it is not done.
    async fn audit(&self, by: &str, doing: String, service: &str) -> Result<(), Refusal> {
        self.0.commit(|_| Ok(((), vec![events::of_action(by, &doing, service, "", Timestamp::now())]))).await
    }
}

#[tonic::async_trait]
impl McpSnapshotService for Snapshots {
    type ExportSnapshotStream = Stream<SnapshotPiece>;

    async fn list_snapshots(
        &self,
        request: Request<v1::ListSnapshotsRequest>,
    ) -> Reply<v1::ListSnapshotsResponse> {
        let (service, store) = (ServiceName::optional(&request.get_ref().service)?, &self.0.snapshots);
        let (scope, mut snapshots) =
            (access::scope(&request)?.narrow(&request.get_ref().service)?, Vec::new());
        self.0.wait_for(|fleet| (fleet.has_taken_stock || self.0.term.is_none()).then_some(())).await;
        for name in
            store.names().map_err(internal)?.iter().filter(|name| *name != OF_MASTER && scope.has(name))
        {
            // One that fails is shown by `mcp master list`.
            let _ = followers::gather(&self.0, name).await;
            match store.list(name).await {
                Ok(listed) => snapshots.extend(listed),
                Err(error) if service.is_some() => return Err(unmet(error)),
                Err(error) => warn!(name, error = format!("{error:#}"), "cannot list its snapshots"),
            }
        }
        self.0.read(|fleet| match service {
            Some(name) if snapshots.is_empty() && !fleet.services.contains_key(&name) => {
                Err(fleet.unknown_service(&name).into())
            }
            _ => Ok(Response::new(v1::ListSnapshotsResponse { snapshots })),
        })
    }

    async fn take_snapshot(&self, request: Request<v1::TakeSnapshotRequest>) -> Reply<Operation> {
        let (service, caller) = (
            request.get_ref().service.parse()?,
            access::caller_of(&request, &request.get_ref().service)?.name,
        );
        Ok(Response::new(snapshots::begin(&self.0, &service, &caller).await?))
    }

    async fn drill_snapshot(&self, request: Request<v1::TakeSnapshotRequest>) -> Reply<Operation> {
        let caller = access::caller_of(&request, &request.get_ref().service)?;
        Ok(Response::new(
            snapshots::begin_drill(&self.0, &request.get_ref().service.parse()?, &caller.name).await?,
        ))
    }

    async fn restore_snapshot(&self, request: Request<v1::RestoreSnapshotRequest>) -> Reply<Operation> {
        let caller = access::caller_of(&request, &request.get_ref().service)?;
        let v1::RestoreSnapshotRequest { service, id, node, path, spec } = request.into_inner();
        // A definition that is recorded may later be deployed by anyone.
        let spec = spec.filter(|spec| caller.scope.is_whole() && spec.name == service);
        let spec =
            spec.map(|spec| ServiceSpec::try_from(spec).map(Arc::new)).transpose().map_err(Refusal::from)?;
        let only = mcp_backup::archive::inside(Path::new(&path));
        let path = only.map_err(|_| {
            Refusal::invalid(format!(
                "write {path:?} from the top of the data folder, with no `..` or leading `/`"
            ))
        })?;
        let wish = Wish {
            snapshot: id,
            path: path.to_string_lossy().into(),
            node: NodeName::optional(&node)?,
            spec,
        };
        Ok(Response::new(snapshots::begin_restore(&self.0, &service.parse()?, wish, &caller.name).await?))
    }

    async fn remove_snapshot(&self, request: Request<SnapshotName>) -> Reply<SnapshotInfo> {
        let (SnapshotName { service, id }, caller) =
            (request.get_ref(), access::caller_of(&request, &request.get_ref().service)?);
        if id.is_empty() {
            return Err(Status::invalid_argument("name the snapshot to remove"));
        }
        let snapshot = snapshots::find(&self.0, &service.parse()?, id).await?;
        self.audit(&caller.name, format!("removed the snapshot {id} of {service}"), service).await?;
        self.0.snapshots.remove(&snapshot).await.map_err(internal)?;
        snapshots::note(&self.0, service, |_| {}).await;
        followers::share(&self.0, service).await;
        Ok(Response::new(snapshot))
    }

    async fn export_snapshot(&self, request: Request<SnapshotName>) -> Reply<Self::ExportSnapshotStream> {
        let (SnapshotName { service, id }, caller) =
            (request.get_ref(), access::caller_of(&request, &request.get_ref().service)?);
        let (snapshot, master) = (snapshots::find(&self.0, &service.parse()?, id).await?, self.0.clone());
        self.audit(
            &caller.name,
            format!("asked to export the snapshot {} of {service}", snapshot.id),
            service,
        )
        .await?;
        let mut export = master
            .snapshots
            .export(&snapshot, Path::new(""), mcp_backup::Compression::Anew)
            .await
            .map_err(unmet)?;
        Ok(Response::new(stream(|feed| async move {
            loop {
                match export.next().await {
                    Ok(Piece::Data(data)) => {
                        feed.send(SnapshotPiece { data: data.into(), ..SnapshotPiece::default() }).await?
                    }
                    Ok(Piece::End(_)) => return Ok(()),
                    Ok(_) => {}
                    Err(error) => {
                        return Err(unmet(master.snapshots.explain(&snapshot.service, error).await));
                    }
                }
            }
        })))
    }

    async fn import_snapshot(&self, request: Request<Streaming<SnapshotPiece>>) -> Reply<SnapshotInfo> {
        let (caller, store, mut pieces) =
            (access::caller(&request)?, &self.0.snapshots, request.into_inner());
        let mut next = pieces.message().await?;
        let service: ServiceName = next.as_ref().map_or("", |first| &first.service).parse()?;
        caller.scope.check(service.as_str())?;
        self.0.read(|fleet| plan::confinement::check_exec(fleet, &caller.scope, &service))?;
        self.audit(&caller.name, format!("asked to import a snapshot of {service}"), service.as_str())
            .await?;
        let mut draft = store.folder(service.as_str()).draft().map_err(internal)?;
        while let Some(piece) = next {
            store.check_room().map_err(unmet)?;
            draft = blocking(move || Ok(draft.write_all(&piece.data).map(|()| draft)?))
                .await
                .map_err(internal)?;
            next = pieces.message().await?;
        }
        let label = Label { created_at: Timestamp::now(), method: "import".into(), ..Label::default() };
        followers::gather(&self.0, service.as_str()).await.map_err(unmet)?;
        let mut imported = store.import(service.as_str(), draft.path(), label).await.map_err(unmet)?;
        snapshots::note(&self.0, service.as_str(), |_| {}).await;
        imported.warnings.extend(followers::secure(&self.0, service.as_str()).await);
        Ok(Response::new(imported))
    }

    async fn get_recovery_key(&self, request: Request<v1::GetRecoveryKeyRequest>) -> Reply<v1::RecoveryKey> {
        self.audit(&access::caller(&request)?.name, "asked for the recovery key".into(), "").await?;
        Ok(Response::new(v1::RecoveryKey { key: self.0.snapshots.key.to_string() }))
    }

    async fn list_set_aside(&self, request: Request<v1::ListSnapshotsRequest>) -> Reply<v1::SetAsideList> {
        let (only, scope) = (
            ServiceName::optional(&request.get_ref().service)?,
            access::scope(&request)?.narrow(&request.get_ref().service)?,
        );
        let places = self.0.read(|fleet| match only {
            Some(service) => {
                BTreeSet::from_iter(fleet.nodes.keys().map(|node| (service.clone(), node.clone())))
            }
            None => {
                let records =
                    fleet.services.values().filter(|it| it.spec.keeps_data() && scope.has(it.name.as_str()));
                let places =
                    records.flat_map(|it| it.visited.iter().map(|node| (it.name.clone(), node.clone())));
                places.filter(|(_, node)| fleet.nodes.contains_key(node)).collect()
            }
        });
        let survey = |(service, node): (ServiceName, NodeName)| async move {
            (transfer::survey(&self.0, &service, &node).await, service, node)
        };
        let (mut surveys, mut folders, mut problems) =
            (iter(places).map(survey).buffered(SURVEYS_AT_ONCE), Vec::new(), BTreeSet::new());
        while let Some((survey, service, node)) = surveys.next().await {
            problems.extend(survey.as_ref().err().map(|error| format!("{error:#}")));
            for folder in survey.unwrap_or_default().aside {
                let name = folder.path.rsplit('/').next().unwrap_or_default().into();
                folders.push(SetAside {
                    service: service.to_string(),
                    node: node.to_string(),
                    name,
                    path: folder.path,
                    bytes: folder.bytes,
                });
            }
        }
        Ok(Response::new(v1::SetAsideList { folders, problems: problems.into_iter().collect() }))
    }

    async fn remove_set_aside(&self, request: Request<SetAside>) -> Reply<SetAside> {
        let (SetAside { service, node, name, .. }, caller) =
            (request.get_ref(), access::caller_of(&request, &request.get_ref().service)?);
        let (of, on) = (service.parse()?, node.parse()?);
        self.0
            .audit(
                &caller.name,
                &format!("asked to delete the data of {service} that was set aside as {name}"),
                service,
                &on,
            )
            .await?;
        transfer::remove_aside(&self.0, &of, &on, name).await.map_err(unmet)?;
        Ok(Response::new(request.into_inner()))
    }
}
