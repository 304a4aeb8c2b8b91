//! A service's output: its history merged by time, then each component followed across restarts and
//! replacements, with no line twice.

use std::time::Duration;

use futures_util::{StreamExt, future::try_join_all, stream::FuturesUnordered};
use mcp_chassis::{logs::Merge, stream::Feed};
use mcp_proto::{
    assignment::select,
    names::{ComponentName, Target},
    v1::{ComponentState, LogBatch, LogsRequest},
};
use tokio::time::timeout;
use tonic::Status;

use crate::{
    host::Host,
    runtime::{
        Phase,
        log_reader::{InstanceHistory, Reader, unreadable},
    },
    service::{ComponentStatus, Service},
};

/// For a log that ended although its instance is said to run.
const REOPEN: Duration = Duration::from_secs(1);

fn reader_of(host: &Host, status: &ComponentStatus) -> Option<Reader> {
    let instance = status.instance.as_ref()?;
    Some(Reader::new(host.runtime(instance.runtime).ok()?.clone(), instance.id.clone()))
}

/// One component's place in its output.
struct Source {
    component: ComponentName,
    /// What it was doing when the reader was made, or when that was last marked.
    seen: Option<ComponentStatus>,
    reader: Option<Reader>,
}

pub async fn serve(
    host: &Host,
    service: &Service,
    request: LogsRequest,
    feed: &Feed<LogBatch>,
) -> Result<(), Status> {
    let target = Target::from_wire(&request.service, &request.component)?;
    let since = match request.since.as_str() {
        "" => 0,
        text => {
            let bad = |_| Status::invalid_argument(format!("since: {text:?} is not an RFC 3339 time"));
            text.parse::<jiff::Timestamp>().map_err(bad)?.as_nanosecond().clamp(0, i64::MAX.into()) as i64
        }
    };
    let mut snapshots = service.subscribe();
    // Just after the agent starts, it does not yet know its instances.
    let looked =
        snapshots.wait_for(|now| now.components.values().all(|c| c.info.state() != ComponentState::Unknown));
    let _ = timeout(REOPEN, looked).await;
    let snapshot = snapshots.borrow_and_update().clone();
    let Some(spec) = &snapshot.record.assignment.spec else { return Ok(()) };

    let mut sources = Vec::new();
    for component in select(spec, &target)? {
        let seen = snapshot.components.get(&component).cloned();
        if let Some(unknown) = seen.as_ref().filter(|seen| seen.info.state() == ComponentState::Unknown) {
            return Err(Status::unavailable(unknown.info.detail.clone()));
        }
        let mut reader = seen.as_ref().and_then(|seen| reader_of(host, seen));
        if let Some(reader) = &mut reader {
            reader.skip_before(since);
        }
        sources.push(Source { component, seen, reader });
    }

    send_history(&mut sources, &request, feed).await?;
    if !request.follow {
        return Ok(());
    }
    feed.send(LogBatch::default()).await?;

    let mut known: Vec<_> = sources.iter().map(|source| source.component.clone()).collect();
    let mut following: FuturesUnordered<_> =
        sources.into_iter().map(|source| follow(host, service, source, feed)).collect();
    loop {
        tokio::select! {
            Some(Err(status)) = following.next() => return Err(status),
            Ok(()) = snapshots.changed() => {}
        }
        let components: Vec<_> = snapshots.borrow_and_update().components.keys().cloned().collect();
        for component in components {
            if target.covers(&component) && !known.contains(&component) {
                known.push(component.clone());
                following.push(follow(host, service, Source { component, seen: None, reader: None }, feed));
            }
        }
    }
}

/// Sends what is there already, oldest first across components, and then each one's cursor.
async fn send_history(
    sources: &mut [Source],
    request: &LogsRequest,
    feed: &Feed<LogBatch>,
) -> Result<(), Status> {
    let mut opening = Vec::new();
    for Source { component, reader, .. } in sources.iter_mut() {
        let Some(reader) = reader else { continue };
        let cursor = request.cursors.get(component.as_str());
        if cursor.is_some_and(|cursor| !reader.resume(cursor)) {
            let note = "replaced while the link was down; the old one's last lines may be missing".into();
            feed.send(LogBatch::marker(component.as_str(), note)).await?;
        }
        let tail = request.tail.filter(|_| cursor.is_none());
        opening.push(InstanceHistory::open(component.as_str().into(), reader, tail));
    }
    // Each has its own last lines. Of those, only the last of all are wanted.
    let tail = request.tail.filter(|_| request.cursors.is_empty());
    let mut merge = Merge::new(try_join_all(opening).await.map_err(unreadable)?, tail);
    while let Some((_, batch)) = merge.next().await? {
        feed.send(batch).await?;
    }
    drop(merge);

    for Source { component, reader, .. } in sources {
        let Some(reader) = reader else { continue };
        feed.send(LogBatch { component: component.to_string(), lines: Vec::new(), cursor: reader.cursor() })
            .await?;
    }
    Ok(())
}

/// What happened between two looks at a component, if it is worth a line in its log.
fn transition(before: Option<&ComponentStatus>, now: Option<&ComponentStatus>) -> Option<String> {
    let Some(now) = now else { return before.map(|_| "removed".into()) };
    let instance = now.instance.as_ref()?;
    let Some((before, earlier)) = before.and_then(|before| Some((before, before.instance.as_ref()?))) else {
        return Some("started".into());
    };
    let (old, new) = (&before.info.version, &now.info.version);
    match instance.phase {
        // The old one has yet to say its last words.
        _ if earlier.id != instance.id && now.alive.contains(&earlier.id) => None,
        _ if earlier.id != instance.id && old != new => Some(format!("replaced: {old} → {new}")),
        _ if earlier.id != instance.id => Some("replaced".into()),
        phase if phase == earlier.phase => None,
        Phase::Running { .. } => Some(if before.info.active { "restarted" } else { "started" }.into()),
        Phase::Exited(_) if !now.info.active => Some("stopped".into()),
        Phase::Exited(exit) => Some(exit.to_string()),
        Phase::Paused => Some("paused".into()),
        Phase::Created => None,
    }
}

async fn follow(
    host: &Host,
    service: &Service,
    mut source: Source,
    feed: &Feed<LogBatch>,
) -> Result<(), Status> {
    let name = source.component.as_str();
    let mut snapshots = service.subscribe();
    loop {
        let before = source.seen.clone();
        let moved_on = async {
            let is_news = |now: Option<&ComponentStatus>| transition(before.as_ref(), now).is_some();
            let changed = snapshots.wait_for(|now| is_news(now.components.get(name))).await;
            changed.ok().map(|now| now.components.get(name).cloned())
        };
        tokio::pin!(moved_on);
        let is_alive = source.seen.iter().flat_map(|seen| &seen.instance).any(|it| it.phase.is_alive());
        let now = loop {
            let Some(reader) = source.reader.as_mut().filter(|_| is_alive) else { break moved_on.await };
            if let Some(now) = reader.relay(true, name, feed, moved_on.as_mut()).await? {
                break now;
            }
            // Following ends early when the instance does, and the instance may be removed at any moment.
            reader.drain(name, feed).await?;
            if let Ok(now) = timeout(REOPEN, moved_on.as_mut()).await {
                break now;
            }
        };
        let Some(now) = now else { return Ok(()) };

        let next = now.as_ref().and_then(|now| reader_of(host, now));
        let is_same = source.reader.as_ref().zip(next.as_ref()).is_some_and(|(old, new)| old.is_of_same(new));
        let has_restarted = is_same && now.as_ref().is_some_and(ComponentStatus::is_running);
        // After a restart, what is left to read is the new run's, and belongs below the marker.
        if let Some(reader) = source.reader.as_mut().filter(|_| !has_restarted) {
            reader.drain(name, feed).await?;
        }
        if let Some(note) = transition(source.seen.as_ref(), now.as_ref()) {
            feed.send(LogBatch::marker(name, note)).await?;
        }
        if !is_same {
            source.reader = next;
            if let Some(reader) = &mut source.reader {
                reader.drain(name, feed).await?;
            }
        }
        source.seen = now;
    }
}
