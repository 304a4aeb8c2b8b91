//! Calls to etcd. Each has a deadline, and after one that gets no answer the next goes to another endpoint.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{StreamExt, stream};
use mcp_proto::dial::{self, PING_INTERVAL, PING_TIMEOUT};
use prost::Message;
use tokio::time::timeout;
use tonic::{
    Code, Request, Response, Status,
    metadata::MetadataValue,
    transport::{Channel, ClientTlsConfig, Endpoint},
};

use super::wire::{
    self, Compare, KeyValue, Member, Op, Span, TxnRequest, cluster_client::ClusterClient, compare,
    kv_client::KvClient, lease_client::LeaseClient, op, watch_client::WatchClient,
};

/// During etcd's own election a call may never be answered, and its next try is.
const PATIENCE: Duration = Duration::from_millis(1500);
const SLOWEST_BYTES_PER_MILLISECOND: u64 = 100;
const BULK_PATIENCE: Duration = Duration::from_secs(60);
const PAGE: i64 = 1000;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// After these two, a write may or may not have been made.
    #[error("cannot reach etcd: {0}")]
    Unreachable(String),
    #[error("etcd has no quorum, or is too slow ({0})")]
    NoQuorum(String),
    #[error("etcd refuses: {0}")]
    Refused(String),
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let why = dial::describe(&status);
        match status.code() {
            _ if std::error::Error::source(&status).is_some() => Self::Unreachable(why),
            Code::InvalidArgument
            | Code::ResourceExhausted
            | Code::PermissionDenied
            | Code::FailedPrecondition
            | Code::OutOfRange
            | Code::NotFound => Self::Refused(why),
            _ => Self::NoQuorum(why),
        }
    }
}

pub type Result<T> = std::result::Result<T, Error>;

impl Span {
    /// `folder` ends in a slash, and `0` is the character after that.
    pub fn below(folder: &str) -> Self {
        Self { key: folder.into(), range_end: format!("{}0", folder.trim_end_matches('/')) }
    }

    pub fn only(key: String) -> Self {
        Self { key, range_end: String::new() }
    }
}

impl Op {
    pub fn put(key: String, value: impl Into<Vec<u8>>) -> Self {
        Self::leased(key, value, 0)
    }

    pub fn leased(key: String, value: impl Into<Vec<u8>>, lease: i64) -> Self {
        Self { request: Some(op::Request::Put(wire::Put { key, value: value.into(), lease })) }
    }

    pub fn delete(span: Span) -> Self {
        Self { request: Some(op::Request::Delete(span)) }
    }
}

impl Compare {
    fn new(key: String, target: compare::Target, expected: compare::Expected) -> Self {
        Self { key, target: target.into(), expected: Some(expected) }
    }

    /// These two hold at zero for a key that is not there.
    pub fn created_at(key: String, revision: i64) -> Self {
        Self::new(key, compare::Target::Create, compare::Expected::CreateRevision(revision))
    }

    pub fn changed_at(key: String, revision: i64) -> Self {
        Self::new(key, compare::Target::Mod, compare::Expected::ModRevision(revision))
    }

    pub fn holds(key: String, number: impl ToString) -> Self {
        Self::new(key, compare::Target::Value, compare::Expected::Value(number.to_string().into()))
    }
}

#[derive(Clone)]
pub struct Client {
    channels: Arc<[Channel]>,
    turn: Arc<AtomicUsize>,
}

impl Client {
    /// It dials at its first call.
    pub fn new(urls: &[String], tls: Option<ClientTlsConfig>) -> anyhow::Result<Self> {
        let channel = |url: &String| {
            let endpoint = Endpoint::from_shared(url.clone())?
                .connect_timeout(PATIENCE)
                // etcd hangs up on a client that pings more often than every 5 s.
                .http2_keep_alive_interval(PING_INTERVAL * 3)
                .keep_alive_timeout(PING_TIMEOUT);
            anyhow::Ok(tls.iter().cloned().try_fold(endpoint, Endpoint::tls_config)?.connect_lazy())
        };
        Ok(Self { channels: urls.iter().map(channel).collect::<anyhow::Result<_>>()?, turn: Arc::default() })
    }

    pub fn try_next_endpoint(&self) {
        self.turn.fetch_add(1, Relaxed);
    }

    async fn call<M, T>(
        &self,
        patience: Duration,
        message: M,
        send: impl AsyncFnOnce(Channel, Request<M>) -> std::result::Result<Response<T>, Status>,
    ) -> Result<T> {
        let (turn, mut request) = (self.turn.load(Relaxed), Request::new(message));
        let channel = self.channels.iter().cycle().nth(turn % self.channels.len().max(1));
        let channel = channel.ok_or_else(|| Error::Unreachable("it has no endpoint".into()))?;
        // A member that is cut off then says so at once.
        request.metadata_mut().insert("hasleader", MetadataValue::from_static("true"));
        let answer = match timeout(patience, send(channel.clone(), request)).await {
            Ok(answer) => answer.map(Response::into_inner).map_err(Error::from),
            Err(_) => Err(Error::NoQuorum(format!("no answer within {patience:.1?}"))),
        };
        if matches!(answer, Err(Error::Unreachable(_) | Error::NoQuorum(_))) {
            let _ = self.turn.compare_exchange(turn, turn + 1, Relaxed, Relaxed);
        }
        answer
    }

    async fn page(&self, span: Span, revision: i64, patience: Duration) -> Result<wire::Page> {
        let request = wire::RangeRequest { key: span.key, range_end: span.range_end, limit: PAGE, revision };
        self.call(patience, request, async |channel, request| {
            KvClient::new(channel).max_decoding_message_size(usize::MAX).range(request).await
        })
        .await
    }

    /// A few small keys, as they are now, and that revision.
    pub async fn get(&self, span: Span) -> Result<(Vec<KeyValue>, i64)> {
        let page = self.page(span, 0, PATIENCE).await?;
        Ok((page.kvs, page.header.unwrap_or_default().revision))
    }

    /// Any number of keys, as they were at `revision`.
    pub async fn get_all(&self, mut span: Span, revision: i64) -> Result<Vec<KeyValue>> {
        let mut all = Vec::<KeyValue>::new();
        loop {
            let page = self.page(span.clone(), revision, BULK_PATIENCE).await?;
            all.extend(page.kvs);
            match all.last().filter(|_| page.more) {
                Some(last) => span.key = format!("{}\0", last.key),
                None => return Ok(all),
            }
        }
    }

    /// False if a condition did not hold, and so nothing was done.
    pub async fn txn(&self, conditions: &[Compare], ops: &[Op]) -> Result<bool> {
        let request = TxnRequest { compare: conditions.into(), success: ops.into() };
        let patience =
            PATIENCE + Duration::from_millis(request.encoded_len() as u64 / SLOWEST_BYTES_PER_MILLISECOND);
        let answer = self.call(patience, request, async |channel, it| KvClient::new(channel).txn(it).await);
        Ok(answer.await?.succeeded)
    }

    pub async fn compact(&self, revision: i64) -> Result<()> {
        let request = wire::CompactionRequest { revision };
        let answer =
            self.call(PATIENCE, request, async |channel, it| KvClient::new(channel).compact(it).await);
        answer.await.map(drop)
    }

    /// Calls `changed` at each change among the keys.
    pub async fn watch(&self, span: Span, changed: impl Fn()) -> Result<Infallible> {
        let request = wire::WatchRequest { create_request: Some(span) };
        let requests = stream::iter([request]).chain(stream::pending());
        let mut news = self
            .call(PATIENCE, requests, async |channel, it| WatchClient::new(channel).watch(it).await)
            .await?;
        while news.message().await?.is_some() {
            changed();
        }
        Err(Error::Unreachable("it hung up".into()))
    }

    pub async fn grant_lease(&self, life: Duration) -> Result<wire::LeaseState> {
        let request = wire::LeaseGrantRequest { seconds: life.as_secs().cast_signed() };
        self.call(PATIENCE, request, async |channel, it| LeaseClient::new(channel).lease_grant(it).await)
            .await
    }

    /// False if it has expired.
    pub async fn renew_lease(&self, id: i64) -> Result<bool> {
        let state = self.call(PATIENCE, stream::iter([wire::LeaseId { id }]), async |channel, request| {
            let mut states = LeaseClient::new(channel).lease_keep_alive(request).await?.into_inner();
            states.message().await?.map(Response::new).ok_or_else(|| Status::unavailable("it hung up"))
        });
        Ok(state.await?.seconds > 0)
    }

    pub async fn revoke_lease(&self, id: i64) -> Result<()> {
        let revoke = async |channel, request| LeaseClient::new(channel).lease_revoke(request).await;
        self.call(PATIENCE, wire::LeaseId { id }, revoke).await.map(drop)
    }

    pub async fn members(&self) -> Result<Vec<Member>> {
        let list = async |channel, request| ClusterClient::new(channel).member_list(request).await;
        Ok(self.call(PATIENCE, wire::Unread {}, list).await?.members)
    }

    /// It has no vote until it is promoted, so one that never starts costs no quorum. Returns all the members.
    pub async fn add_learner(&self, peer_url: String) -> Result<Vec<Member>> {
        let add = async |channel, request| ClusterClient::new(channel).member_add(request).await;
        let request = wire::MemberAddRequest { peer_urls: vec![peer_url], is_learner: true };
        Ok(self.call(PATIENCE * 2, request, add).await?.members)
    }

    /// Refused until it has caught up.
    pub async fn promote(&self, id: u64) -> Result<()> {
        let promote = async |channel, request| ClusterClient::new(channel).member_promote(request).await;
        self.call(PATIENCE * 2, wire::MemberId { id }, promote).await.map(drop)
    }

    /// Refused if those that are left would have no quorum.
    pub async fn remove_member(&self, id: u64) -> Result<()> {
        let remove = async |channel, request| ClusterClient::new(channel).member_remove(request).await;
        self.call(PATIENCE * 2, wire::MemberId { id }, remove).await.map(drop)
    }
}
