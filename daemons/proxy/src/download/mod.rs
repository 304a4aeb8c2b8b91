//! A response's body in transit. Frames pass as they come, trailers included, and none is held.

mod stalls;

use std::{
    error::Error,
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use mcp_chassis::database::lock;

pub use self::stalls::Stalls;
use self::stalls::Watched;
use crate::{
    backend::{Link, blame},
    failure::{Cause, Tally},
    requests::Pending,
};

pub type Polled = Poll<Option<Result<Frame<Bytes>, <Download as Body>::Error>>>;

/// The requests of one HTTP/2 connection.
#[derive(Default)]
pub struct Activity {
    pub begun: AtomicU64,
    pub ended: AtomicU64,
}

/// Lives as long as one request and its response.
pub struct Busy(pub Arc<Activity>);

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.ended.fetch_add(1, Relaxed);
    }
}

/// A response's body on its way to a client.
pub struct Download {
    source: Source,
    /// Keeps an HTTP/2 connection from counting as idle.
    pub busy: Option<Busy>,
    pub pending: Option<Pending>,
}

enum Source {
    Own(Option<Bytes>),
    Backend { body: Incoming, tally: Arc<Tally>, link: Link },
    Watched(Arc<Mutex<Watched>>),
}

impl Download {
    pub fn own(text: impl Into<Bytes>) -> Self {
        Self {
            source: Source::Own(Some(text.into()).filter(|text| !text.is_empty())),
            busy: None,
            pending: None,
        }
    }

    pub fn relayed(body: Incoming, link: Link, tally: Arc<Tally>) -> Self {
        Self { source: Source::Backend { body, tally, link }, busy: None, pending: None }
    }

    fn watched(watched: Arc<Mutex<Watched>>) -> Self {
        Self { source: Source::Watched(watched), busy: None, pending: None }
    }

    fn tally(&self) -> Option<&Tally> {
        match &self.source {
            Source::Backend { tally, .. } => Some(tally),
            Source::Own(_) | Source::Watched(_) => None,
        }
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        if let Source::Backend { link, .. } = std::mem::replace(&mut self.source, Source::Own(None)) {
            link.release();
        }
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = Box<dyn Error + Send + Sync>;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled {
        let frame = match &mut self.source {
            Source::Own(text) => text.take().map(|text| Ok(Frame::data(text))),
            Source::Backend { body, tally, .. } => {
                let frame = ready!(Pin::new(body).poll_frame(context));
                if let Some(Err(error)) = &frame {
                    tally.record(&Cause::ResponseIncomplete.because(blame(error).detail), None);
                }
                frame
            }
            Source::Watched(watched) => return lock(watched).poll_frame(context),
        };
        if let (Some(pending), Some(Ok(frame))) = (&mut self.pending, &frame) {
            pending.add_bytes(frame.data_ref().map_or(0, Bytes::len));
        }
        Poll::Ready(frame.map(|frame| frame.map_err(Into::into)))
    }

    fn is_end_stream(&self) -> bool {
        match &self.source {
            Source::Own(text) => text.is_none(),
            Source::Backend { body, .. } => body.is_end_stream(),
            Source::Watched(watched) => lock(watched).download().is_some_and(Body::is_end_stream),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.source {
            Source::Own(text) => SizeHint::with_exact(text.as_ref().map_or(0, |text| text.len() as u64)),
            Source::Backend { body, .. } => body.size_hint(),
            Source::Watched(watched) => lock(watched).download().map(Body::size_hint).unwrap_or_default(),
        }
    }
}
