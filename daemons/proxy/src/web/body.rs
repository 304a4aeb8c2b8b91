//! Bodies in transit. Each passes frames on as they come, trailers included, and holds none.

use std::{
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use mcp_chassis::database::lock;
use tokio::time::Instant;

use super::serve::Busy;
use crate::{
    backend::{Link, blame},
    failure::{Cause, Tally},
};

type Polled = Poll<Option<hyper::Result<Frame<Bytes>>>>;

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

/// A request's body on its way to a backend. The default is none.
#[derive(Default)]
pub struct Upload(Option<(Incoming, Arc<Mutex<Progress>>)>);

impl Upload {
    pub fn new(body: Incoming) -> Self {
        let progress = || Mutex::new(Progress { moved_at: Instant::now(), stage: Stage::AwaitingBackend });
        Self((!body.is_end_stream()).then(|| (body, Arc::new(progress()))))
    }

    /// `None`: there is no body.
    pub fn progress(&self) -> Option<Arc<Mutex<Progress>>> {
        self.0.as_ref().map(|(_, progress)| progress.clone())
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled {
        let Some((body, progress)) = &mut self.0 else { return Poll::Ready(None) };
        let polled = Pin::new(body).poll_frame(context);
        let mut progress = lock(progress);
        match &polled {
            Poll::Pending => progress.stage = Stage::AwaitingClient,
            Poll::Ready(Some(Err(_))) => progress.stage = Stage::Abandoned,
            Poll::Ready(_) => {
                *progress = Progress { moved_at: Instant::now(), stage: Stage::AwaitingBackend }
            }
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|(body, _)| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map_or(SizeHint::with_exact(0), |(body, _)| body.size_hint())
    }
}

/// A response's body on its way to a client.
pub struct Download {
    source: Source,
    /// Keeps an HTTP/2 connection from counting as idle.
    pub busy: Option<Busy>,
}

enum Source {
    Own(Option<Bytes>),
    Backend { body: Incoming, tally: Arc<Tally>, link: Link },
}

impl Download {
    pub fn own(text: impl Into<Bytes>) -> Self {
        Self { source: Source::Own(Some(text.into()).filter(|text| !text.is_empty())), busy: None }
    }

    pub fn relayed(body: Incoming, link: Link, tally: Arc<Tally>) -> Self {
        Self { source: Source::Backend { body, tally, link }, busy: None }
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
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled {
        Poll::Ready(match &mut self.source {
            Source::Own(text) => text.take().map(|text| Ok(Frame::data(text))),
            Source::Backend { body, tally, .. } => {
                let frame = ready!(Pin::new(body).poll_frame(context));
                if let Some(Err(error)) = &frame {
                    tally.record(&Cause::ResponseIncomplete.because(blame(error).detail), None);
                }
                frame
            }
        })
    }

    fn is_end_stream(&self) -> bool {
        match &self.source {
            Source::Own(text) => text.is_none(),
            Source::Backend { body, .. } => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.source {
            Source::Own(text) => SizeHint::with_exact(text.as_ref().map_or(0, |text| text.len() as u64)),
            Source::Backend { body, .. } => body.size_hint(),
        }
    }
}
