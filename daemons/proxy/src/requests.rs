//! A route's requests: their counts, and the most recent. Nothing of a query, a header or a body is kept.

use std::{
    collections::{BTreeMap, VecDeque},
    net::IpAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use http::{Method, Request, StatusCode};
use jiff::Timestamp;
use mcp_chassis::database::lock;
use mcp_proto::{
    traffic::{DELAY_BUCKETS, delay_bucket},
    v1::{RequestCounts, RequestList, ServedRequest},
};

const MOST_RECENT: usize = 500;
/// Errors have a ring of their own, so that successes don't push them out.
const MOST_ERRORS: usize = 200;
const LONGEST_PATH: usize = 256;
/// As nginx has it.
const CLIENT_LEFT: u16 = 499;

static SEQUENCE: AtomicU64 = AtomicU64::new(0);

/// From the clock, so that a cursor from before a restart is below every new number.
pub fn begin_numbering() {
    SEQUENCE.fetch_max(Timestamp::now().as_microsecond().unsigned_abs(), Relaxed);
}

pub fn last_number() -> u64 {
    SEQUENCE.load(Relaxed)
}

struct Record {
    client: IpAddr,
    method: Method,
    path: Box<str>,
    began: Instant,
    status: u16,
    bytes: u64,
}

#[derive(Default)]
struct Ring {
    /// Each with its number and its duration.
    records: VecDeque<(u64, Duration, Record)>,
    last_dropped: u64,
}

#[derive(Default)]
struct Kept {
    counts: RequestCounts,
    others: Ring,
    errors: Ring,
}

#[derive(Default)]
pub struct Requests(Mutex<Kept>);

impl Requests {
    pub fn take_counts(&self) -> Option<RequestCounts> {
        Some(std::mem::take(&mut lock(&self.0).counts)).filter(|counts| counts.requests > 0)
    }

    /// Adds those with a number above `after` and up to `until`.
    pub fn list(
        &self,
        host: &str,
        only_errors: bool,
        after: Option<u64>,
        until: u64,
        list: &mut RequestList,
    ) {
        let (kept, now, time) = (lock(&self.0), Instant::now(), Timestamp::now().as_microsecond());
        for ring in [&kept.errors].into_iter().chain((!only_errors).then_some(&kept.others)) {
            list.skipped |= after.is_some_and(|after| after < ring.last_dropped);
            let wanted = ring.records.iter().filter(|(number, ..)| Some(*number) > after && *number <= until);
            list.requests.extend(wanted.map(|(_, duration, record)| ServedRequest {
                unix_micros: time - (now - record.began).as_micros() as i64,
                client: record.client.to_string(),
                method: record.method.as_str().chars().take(32).collect(),
                host: host.into(),
                path: record.path.to_string(),
                status: record.status.into(),
                duration_micros: duration.as_micros() as u64,
                bytes: record.bytes,
            }));
        }
    }
}

pub fn empty_list(until: u64) -> RequestList {
    RequestList { cursors: BTreeMap::from([(String::new(), until)]), ..RequestList::default() }
}

/// A request under way. It is counted when it is answered, and listed when this is dropped.
pub struct Pending {
    requests: Arc<Requests>,
    record: Option<Record>,
    is_counted: bool,
}

impl Pending {
    pub fn new<B>(requests: &Arc<Requests>, client: IpAddr, request: &Request<B>) -> Self {
        let (path, method) = (request.uri().path(), request.method().clone());
        let path = path[..path.floor_char_boundary(LONGEST_PATH)].into();
        let record = Record { client, method, path, began: Instant::now(), status: CLIENT_LEFT, bytes: 0 };
        Self { requests: requests.clone(), record: Some(record), is_counted: false }
    }

    pub fn answer(&mut self, status: StatusCode) {
        self.record.iter_mut().for_each(|record| record.status = status.as_u16());
        self.count();
    }

    fn count(&mut self) {
        let Some(record) = self.record.as_ref().filter(|_| !std::mem::replace(&mut self.is_counted, true))
        else {
            return;
        };
        let (bucket, counts) = (delay_bucket(record.began.elapsed()), &mut lock(&self.requests.0).counts);
        counts.requests += 1;
        counts.errors += u64::from(record.status >= 500);
        counts.by_delay.resize(DELAY_BUCKETS, 0);
        counts.by_delay[bucket] += 1;
    }

    pub fn add_bytes(&mut self, bytes: usize) {
        self.record.iter_mut().for_each(|record| record.bytes += bytes as u64);
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.count();
        let Some(record) = self.record.take() else { return };
        let (duration, kept) = (record.began.elapsed(), &mut *lock(&self.requests.0));
        let (ring, most) = if record.status >= 500 {
            (&mut kept.errors, MOST_ERRORS)
        } else {
            (&mut kept.others, MOST_RECENT)
        };
        if ring.records.len() == most {
            ring.last_dropped = ring.records.pop_front().map_or(0, |(number, ..)| number);
        }
        ring.records.push_back((SEQUENCE.fetch_add(1, Relaxed) + 1, duration, record));
    }
}
