//! A service's log for one reader: its components' history merged by time, and then each one's new lines.

use futures_util::future::try_join_all;
use mcp_chassis::{logs::Merge, stream::Feed};
use mcp_proto::{
    names::{ComponentName, Target},
    v1::{LogBatch, LogsRequest},
};
use tonic::Status;

use super::{
    ServiceLog,
    filter::Filter,
    scan::{Scan, unreadable},
};

/// `trouble` is why the runtime can't be asked, if it can't.
pub async fn serve(
    log: &ServiceLog,
    target: &Target,
    request: LogsRequest,
    trouble: Option<String>,
    feed: &Feed<LogBatch>,
) -> Result<(), Status> {
    let (filter, store) = (Filter::try_from(&request)?, &log.store);
    log.catch_up().await;
    let mut grown = store.grown.subscribe();
    let components = || store.components().into_iter().filter(|name| target.covers(name));
    // Of the last lines of each, only the last of all are wanted.
    let tail = request.tail.filter(|_| request.cursors.is_empty());
    let open = |name: ComponentName, tail| {
        let cursor = request.cursors.get(name.as_str());
        Scan::open(store, name, filter.clone(), cursor, tail)
    };
    let mut scans =
        try_join_all(components().map(|name| open(name, request.tail))).await.map_err(unreadable)?;
    scans.sort_by(|a, b| a.component.cmp(&b.component));

    let mut merge = Merge::new(scans.iter_mut().collect(), tail);
    while let Some((_, batch)) = merge.next().await? {
        feed.send(batch).await?;
    }
    drop(merge);
    for scan in &mut scans {
        let unfinished = if request.follow { None } else { scan.finish() };
        feed.send(unfinished.unwrap_or_else(|| scan.cursor())).await?;
    }
    if let Some(why) = store.failure().or(trouble) {
        feed.send(LogBatch::marker("", format!("newer lines may be missing: {why}"))).await?;
    }
    if !request.follow {
        return Ok(());
    }
    feed.send(LogBatch::default()).await?;

    loop {
        for name in Vec::from_iter(components()) {
            if scans.iter().all(|scan| scan.component != name) {
                scans.push(open(name, None).await.map_err(unreadable)?);
            }
        }
        let mut is_idle = true;
        for scan in &mut scans {
            if let Some(batch) = scan.next_live().await.map_err(unreadable)? {
                is_idle = false;
                feed.send(batch).await?;
            }
        }
        if is_idle && grown.changed().await.is_err() {
            return Ok(());
        }
    }
}

/// Gives `take` what the component has written from `since` on, as it comes, and returns once `end` has come and all
/// has been read.
pub async fn follow_until<F: Future<Output = Result<(), Status>>>(
    log: &ServiceLog,
    component: &ComponentName,
    since: &str,
    end: impl Future<Output = ()>,
    take: impl Fn(LogBatch) -> F,
) -> Result<(), Status> {
    let filter = Filter::try_from(&LogsRequest { since: since.into(), ..LogsRequest::default() })?;
    let (mut grown, mut end, mut has_ended) = (log.store.grown.subscribe(), std::pin::pin!(end), false);
    let mut scan = Scan::open(&log.store, component.clone(), filter, None, None).await.map_err(unreadable)?;
    loop {
        while let Some(batch) = scan.next_live().await.map_err(unreadable)? {
            take(batch).await?;
        }
        if has_ended {
            return Ok(());
        }
        tokio::select! {
            () = &mut end => has_ended = true,
            changed = grown.changed() => has_ended = changed.is_err(),
        }
    }
}
