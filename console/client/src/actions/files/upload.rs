//! Sending bytes in pieces, and telling how far that has come.

use std::{
    io,
    time::{Duration, Instant},
};

use mcp_proto::v1::{Outcome, Step};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    sync::mpsc,
};
use tokio_stream::wrappers::ReceiverStream;

const PIECE: u64 = 256 << 10;
const TELL_EVERY: Duration = Duration::from_millis(100);

/// A step that moves data.
pub struct Meter {
    step: Step,
    began: Instant,
    told: Instant,
}

impl Meter {
    pub fn new(mut step: Step) -> Self {
        step.set_outcome(Outcome::Running);
        Self { step, began: Instant::now(), told: Instant::now() }
    }

    pub fn step(&self) -> &Step {
        &self.step
    }

    /// Returns the step when it is time to show it again.
    pub fn add(&mut self, bytes: usize) -> Option<&Step> {
        let step = &mut self.step;
        step.bytes_done += bytes as u64;
        if step.bytes_total > 0 {
            step.bytes_total = step.bytes_total.max(step.bytes_done);
        }
        step.bytes_per_second = (step.bytes_done as f64 / self.began.elapsed().as_secs_f64()) as u64;
        (self.told.elapsed() >= TELL_EVERY).then(|| {
            self.told = Instant::now();
            &self.step
        })
    }
}

/// The requests of one or more calls that all get the same bytes. Dropped unfinished, it cuts them off.
pub struct Upload<T>(Vec<mpsc::Sender<T>>);

impl<T: Clone> Upload<T> {
    pub(crate) fn new() -> Self {
        Self(Vec::new())
    }

    pub fn add_call(&mut self, start: T) -> ReceiverStream<T> {
        let (sender, receiver) = mpsc::channel(2);
        let _has_room = sender.try_send(start);
        self.0.push(sender);
        ReceiverStream::new(receiver)
    }

    /// False if a call has ended. Its own error says why.
    pub async fn send(&self, message: T) -> bool {
        for call in &self.0 {
            if call.send(message.clone()).await.is_err() {
                return false;
            }
        }
        true
    }

    /// Returns the number of bytes, unless a call ended first.
    pub async fn pour(
        &self,
        mut source: impl AsyncRead + Unpin,
        wrap: fn(Vec<u8>) -> T,
        mut sent: impl FnMut(usize),
    ) -> io::Result<Option<u64>> {
        let mut count = 0;
        loop {
            let mut data = Vec::with_capacity(PIECE as usize);
            let length = (&mut source).take(PIECE).read_to_end(&mut data).await?;
            if length == 0 {
                return Ok(Some(count));
            }
            if !self.send(wrap(data)).await {
                return Ok(None);
            }
            count += length as u64;
            sent(length);
        }
    }
}
