//! Responses that their clients have stopped reading. Each pins buffers on both hops, so they are bounded in
//! time and in number.

use std::{
    net::IpAddr,
    pin::Pin,
    sync::{Arc, Mutex, Weak},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use hyper::body::Body;
use mcp_chassis::database::lock;
use tokio::sync::Notify;

use super::{Download, Polled};
use crate::{config::Limits, failure::Cause};

/// A response of up to this length fits a socket's buffer.
const SMALL: u64 = 16 * 1024;

/// A client that takes each piece sooner than this is reading.
const STALLED_AFTER: Duration = Duration::from_millis(250);
const SWEEP_EVERY: Duration = Duration::from_millis(25);

pub struct Watched {
    /// `None`: it has been cut.
    download: Option<Download>,
    /// `None`: the backend is what it waits for.
    awaits_client_since: Option<Instant>,
    client: IpAddr,
    /// Tells the client's connection.
    on_cut: Arc<Notify>,
}

impl Watched {
    pub fn download(&self) -> Option<&Download> {
        self.download.as_ref()
    }

    pub fn poll_frame(&mut self, context: &mut Context<'_>) -> Polled {
        let Some(download) = &mut self.download else {
            return Poll::Ready(Some(Err("the client had stopped reading".into())));
        };
        let polled = Pin::new(download).poll_frame(context);
        self.awaits_client_since = polled.is_ready().then(Instant::now);
        polled
    }

    fn cut(&mut self, why: &str) {
        if let Some(download) = self.download.take() {
            download.tally().inspect(|it| it.record(&Cause::DownloadStalled.because(why), Some(self.client)));
            drop(download);
            self.on_cut.notify_one();
        }
    }
}

#[derive(Default)]
struct Open {
    downloads: Vec<Weak<Mutex<Watched>>>,
    swept_at: Option<Instant>,
}

#[derive(Default)]
pub struct Stalls(Mutex<Open>);

impl Stalls {
    pub fn watch(
        &self,
        download: Download,
        client: IpAddr,
        on_cut: &Arc<Notify>,
        limits: &Limits,
    ) -> Download {
        if download.size_hint().upper().is_some_and(|length| length <= SMALL) {
            return download;
        }
        let (download, now) = (Some(download), Instant::now());
        let watched = Watched { download, awaits_client_since: Some(now), client, on_cut: on_cut.clone() };
        let (watched, mut open) = (Arc::new(Mutex::new(watched)), lock(&self.0));
        open.downloads.push(Arc::downgrade(&watched));
        if open.downloads.len() > limits.max_stalled_downloads
            && open.swept_at.is_none_or(|at| now > at + SWEEP_EVERY)
        {
            open.sweep(limits);
        }
        Download::watched(watched)
    }

    pub fn sweep(&self, limits: &Limits) {
        lock(&self.0).sweep(limits);
    }
}

impl Open {
    fn sweep(&mut self, limits: &Limits) {
        let (now, mut stalled) = (Instant::now(), Vec::new());
        self.swept_at = Some(now);
        self.downloads.retain(|download| {
            let Some(download) = download.upgrade().filter(|it| lock(it).download.is_some()) else {
                return false;
            };
            let waited =
                lock(&download).awaits_client_since.map(|since| now.saturating_duration_since(since));
            stalled.extend(waited.filter(|waited| *waited >= STALLED_AFTER).map(|waited| (waited, download)));
            true
        });
        stalled.sort_unstable_by_key(|(waited, _)| *waited);
        let Limits { max_stalled_downloads: most, send_timeout, .. } = limits;
        for (rank, (waited, download)) in stalled.into_iter().enumerate() {
            if waited >= send_timeout.0 {
                lock(&download).cut(&format!("the client read nothing for {send_timeout}"));
            } else if rank >= *most {
                lock(&download)
                    .cut(&format!("limits.max_stalled_downloads is {most}, and it had waited longest"));
            }
        }
    }
}
