//! A request's body on its way to a backend. Frames pass as they come, trailers included. A copy is kept
//! only on request, for a second backend.

use std::{
    collections::VecDeque,
    error::Error,
    future::poll_fn,
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::HeaderMap;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use mcp_chassis::database::lock;
use tokio::time::Instant;

use crate::protocol::STREAM_WINDOW;

/// More than a worker lets an edge send before it has a backend, so a body of any length can start again.
const LONGEST_COPY: usize = 2 * STREAM_WINDOW as usize;

/// Of all requests together.
const MOST_COPIED: usize = 64 << 20;
static COPIED: AtomicUsize = AtomicUsize::new(0);

/// From a client that is kept waiting, in bytes and in frames.
const MOST_READ_AHEAD: (usize, usize) = (64 * 1024, 64);

/// How far an upload has come.
#[derive(Clone, Copy)]
pub struct Progress {
    pub moved_at: Instant,
    pub stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    AwaitingBackend,
    AwaitingClient,
    /// The client broke it off.
    Abandoned,
}

struct Source {
    /// `None`: it has ended.
    body: Option<Incoming>,
    /// Read from the client, and not yet given to the present backend.
    ahead: VecDeque<Frame<Bytes>>,
    /// All that the present backend was given.
    copy: Option<Copied>,
    /// Which [`Upload`] may read.
    reader: u32,
    progress: Progress,
}

impl Source {
    fn poll_client(&mut self, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        self.progress.stage = Stage::AwaitingClient;
        let frame = ready!(Pin::new(body).poll_frame(context));
        let stage = if matches!(frame, Some(Err(_))) { Stage::Abandoned } else { Stage::AwaitingBackend };
        self.progress = Progress { moved_at: Instant::now(), stage };
        if frame.is_none() {
            self.body = None;
        }
        Poll::Ready(frame)
    }

    fn bytes_ahead(&self) -> usize {
        self.ahead.iter().filter_map(Frame::data_ref).map(Bytes::len).sum()
    }
}

/// The bytes themselves, since a short frame may keep a long buffer alive.
#[derive(Default)]
struct Copied {
    data: Vec<u8>,
    trailers: Option<HeaderMap>,
    /// Its part of [`COPIED`].
    counted: usize,
}

impl Copied {
    /// `None`: there is no room.
    fn with(mut self, frame: &Frame<Bytes>) -> Option<Self> {
        let Some(data) = frame.data_ref() else {
            self.trailers = frame.trailers_ref().cloned();
            return Some(self);
        };
        self.counted += data.len();
        let of_all = COPIED.fetch_add(data.len(), Relaxed) + data.len();
        (self.counted <= LONGEST_COPY && of_all <= MOST_COPIED).then(|| {
            self.data.extend_from_slice(data);
            self
        })
    }
}

impl Drop for Copied {
    fn drop(&mut self) {
        COPIED.fetch_sub(self.counted, Relaxed);
    }
}

/// The default is no body.
#[derive(Default)]
pub struct Upload {
    source: Option<Arc<Mutex<Source>>>,
    reader: u32,
}

impl Upload {
    pub fn new(body: Incoming) -> Self {
        let source = (!body.is_end_stream()).then(|| {
            let progress = Progress { moved_at: Instant::now(), stage: Stage::AwaitingBackend };
            let source = Source { body: Some(body), ahead: VecDeque::new(), copy: None, reader: 0, progress };
            Arc::new(Mutex::new(source))
        });
        Self { source, reader: 0 }
    }

    pub fn is_absent(&self) -> bool {
        self.source.is_none()
    }

    /// Comes before a backend is given any of it.
    pub fn follow(&self, keeps_a_copy: bool) -> Sending {
        if let Some(source) = self.source.as_ref().filter(|_| keeps_a_copy) {
            lock(source).copy = Some(Copied::default());
        }
        Sending(self.source.clone())
    }

    /// Reads ahead, since HTTP/1.1 shows that a client has left only after what it sent.
    pub async fn until_abandoned(&self) {
        poll_fn(|context| {
            let Some(mut source) = self.source.as_deref().map(lock) else { return Poll::Pending };
            while source.bytes_ahead() < MOST_READ_AHEAD.0 && source.ahead.len() < MOST_READ_AHEAD.1 {
                match ready!(source.poll_client(context)) {
                    Some(Ok(frame)) => source.ahead.push_back(frame),
                    Some(Err(_)) => return Poll::Ready(()),
                    None => break,
                }
            }
            Poll::Pending
        })
        .await;
    }
}

/// A view of an upload that a backend has been handed. The copy lasts no longer than this.
pub struct Sending(Option<Arc<Mutex<Source>>>);

impl Sending {
    /// `None`: there is no body.
    pub fn progress(&self) -> Option<Progress> {
        self.0.as_ref().map(|source| lock(source).progress)
    }

    /// The body from its start, if the copy is whole. The backend that had it gets no more.
    pub fn rewind(&self) -> Option<Upload> {
        let Some(mut source) = self.0.as_deref().map(lock) else { return Some(Upload::default()) };
        let mut copy = source.copy.take().filter(|_| source.progress.stage != Stage::Abandoned)?;
        let data = Some(std::mem::take(&mut copy.data)).filter(|data| !data.is_empty());
        let frames = [copy.trailers.take().map(Frame::trailers), data.map(|data| Frame::data(data.into()))];
        frames.into_iter().flatten().for_each(|frame| source.ahead.push_front(frame));
        source.reader += 1;
        source.progress.stage = Stage::AwaitingBackend;
        Some(Upload { source: self.0.clone(), reader: source.reader })
    }
}

impl Drop for Sending {
    fn drop(&mut self) {
        if let Some(source) = &self.0 {
            lock(source).copy = None;
        }
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = Box<dyn Error + Send + Sync>;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let Some(mut source) = self.source.as_deref().map(lock) else { return Poll::Ready(None) };
        if source.reader != self.reader {
            return Poll::Ready(Some(Err("the body has gone to another backend".into())));
        }
        let frame = match source.ahead.pop_front() {
            Some(frame) => Some(Ok(frame)),
            None => ready!(source.poll_client(context)),
        };
        if let Some(Ok(frame)) = &frame {
            source.copy = source.copy.take().and_then(|copy| copy.with(frame));
        }
        Poll::Ready(frame.map(|frame| frame.map_err(Into::into)))
    }

    fn is_end_stream(&self) -> bool {
        self.source.as_deref().map(lock).is_none_or(|source| {
            let has_ended = source.body.as_ref().is_none_or(Body::is_end_stream);
            has_ended && source.ahead.is_empty() && source.reader == self.reader
        })
    }

    fn size_hint(&self) -> SizeHint {
        let Some(source) = self.source.as_deref().map(lock) else { return SizeHint::with_exact(0) };
        let unread = source.body.as_ref().map_or(Some(0), |body| body.size_hint().exact());
        // With a length, HTTP/1.1 would have no place for trailers.
        let unread = unread.filter(|_| source.ahead.iter().all(Frame::is_data));
        let length = unread.and_then(|unread| unread.checked_add(source.bytes_ahead() as u64));
        length.map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}
