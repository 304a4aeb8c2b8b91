//! The requests that a service has been sent.

use std::collections::BTreeMap;

use mcp_proto::{
    names::ServiceName,
    v1::{RequestList, ServedRequest},
};

/// Of each kind. The page is laid out afresh for each frame.
const MOST_REQUESTS: usize = 500;

/// Those that have ended since the last news.
#[derive(Debug, Clone, Default)]
pub struct Served {
    pub all: RequestList,
    /// The proxies keep these for longer.
    pub failed: RequestList,
}

#[derive(Debug)]
pub struct RequestLog {
    pub service: ServiceName,
    /// These two are oldest first.
    pub all: Vec<ServedRequest>,
    pub failed: Vec<ServedRequest>,
    /// They wait while the page is scrolled, so that it holds still.
    waiting: [Vec<ServedRequest>; 2],
    /// Why some are missing. `None` until the first answer.
    pub problems: Option<Vec<String>>,
    pub only_failed: bool,
}

fn keep_latest(requests: &mut Vec<ServedRequest>, more: Vec<ServedRequest>) {
    requests.extend(more);
    requests.sort_by_key(|request| request.unix_micros);
    requests.drain(..requests.len().saturating_sub(MOST_REQUESTS));
}

impl RequestLog {
    pub fn new(service: ServiceName) -> Self {
        Self {
            service,
            all: Vec::new(),
            failed: Vec::new(),
            waiting: Default::default(),
            problems: None,
            only_failed: false,
        }
    }

    pub fn receive(&mut self, news: Result<Served, String>, holds_still: bool) {
        let Ok(Served { all, failed }) = news.map_err(|why| self.problems = Some(vec![why])) else { return };
        self.problems = Some(all.problems.into_values().collect());
        let lists = [&mut self.all, &mut self.failed].into_iter().zip(&mut self.waiting);
        for ((shown, waiting), new) in lists.zip([all.requests, failed.requests]) {
            keep_latest(waiting, new);
            if !holds_still {
                keep_latest(shown, std::mem::take(waiting));
            }
        }
    }

    /// Each with its count of failures and the latest of them, the greatest first.
    pub fn failing_paths(&self) -> Vec<(usize, &ServedRequest)> {
        let mut by_path = BTreeMap::new();
        for request in &self.failed {
            let entry = by_path.entry((&request.method, &request.path)).or_insert((0, request));
            *entry = (entry.0 + 1, request);
        }
        let mut paths = Vec::from_iter(by_path.into_values());
        paths.sort_by_key(|(count, _)| std::cmp::Reverse(*count));
        paths
    }
}
