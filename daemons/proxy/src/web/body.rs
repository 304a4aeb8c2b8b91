//! A response's body in transit. Frames pass as they come, trailers included, and none is held.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::serve::Busy;
use crate::{
    backend::{Link, blame},
    failure::{Cause, Tally},
    requests::Pending,
};

type Polled = Poll<Option<hyper::Result<Frame<Bytes>>>>;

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
        let frame = match &mut self.source {
            Source::Own(text) => text.take().map(|text| Ok(Frame::data(text))),
            Source::Backend { body, tally, .. } => {
                let frame = ready!(Pin::new(body).poll_frame(context));
                if let Some(Err(error)) = &frame {
                    tally.record(&Cause::ResponseIncomplete.because(blame(error).detail), None);
                }
                frame
            }
        };
        if let (Some(pending), Some(Ok(frame))) = (&mut self.pending, &frame) {
            pending.add_bytes(frame.data_ref().map_or(0, Bytes::len));
        }
        Poll::Ready(frame)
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
