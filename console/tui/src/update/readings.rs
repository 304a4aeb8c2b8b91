//! What the open page needs beyond the fleet's own stream: snapshots, the stored definition and requests.

use crate::{
    event::Effect,
    model::{Link, Model, Page, Row, SnapshotList, StoredSpec, Topic},
};

pub fn keep(model: &mut Model) -> impl Iterator<Item = Effect> + use<> {
    [keep_snapshots(model), keep_stored(model), keep_requests(model)].into_iter().flatten()
}

fn keep_snapshots(model: &mut Model) -> Option<Effect> {
    let Some(Page { topic: Topic::Details(Row::Service(target)), .. }) = &model.page else {
        model.snapshot_list = None;
        return None;
    };
    let service = model.fleet.services.get(&target.service)?;
    let after = service.operation.as_ref().map(|operation| operation.get().id);
    let known = model.snapshot_list.as_ref().filter(|snapshot_list| snapshot_list.service == service.name);
    let is_fresh = known
        .is_some_and(|snapshot_list| snapshot_list.after == after || service.running_operation().is_some());
    if is_fresh || model.link != Link::Live || !model.settings.config.has_master() {
        return None;
    }
    let snapshots = known.and_then(|snapshot_list| snapshot_list.snapshots.clone());
    let after = after.filter(|_| service.running_operation().is_none());
    model.snapshot_list = Some(SnapshotList { service: service.name.clone(), after, snapshots });
    Some(Effect::ListSnapshots(service.name.clone()))
}

fn keep_stored(model: &mut Model) -> Option<Effect> {
    let Some(Topic::Details(Row::Service(target))) = model.topic() else {
        model.stored = None;
        return None;
    };
    let service = model.fleet.services.get(&target.service).filter(|_| model.link == Link::Live)?;
    if model.stored.as_ref().is_some_and(|it| it.service == service.name && it.revision == service.revision) {
        return None;
    }
    model.stored = Some(StoredSpec { service: service.name.clone(), revision: service.revision, spec: None });
    Some(Effect::ReadStored(service.name.clone()))
}

fn keep_requests(model: &mut Model) -> Option<Effect> {
    let wanted = match model.topic() {
        Some(Topic::Requests(log)) => Some(log.service.clone()),
        _ => None,
    };
    (std::mem::replace(&mut model.watched_requests, wanted.clone()) != wanted)
        .then_some(Effect::WatchRequests(wanted))
}
