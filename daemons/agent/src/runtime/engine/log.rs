//! A container's output: from podman's own file where that can be read, else through the API.
//!
//! The file has unfinished lines and exact times, is whole across rotations, and costs podman nothing.

use std::{collections::BTreeSet, fs::File, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use http::Method;
use mcp_proto::{
    unix_nanos,
    v1::{LogLine, LogSource},
};
use tokio::{io::AsyncRead, time::sleep};
use tokio_util::codec::FramedRead;

use super::{
    PULL_PATIENCE,
    api::{Api, Product},
    follow_log::Run,
    frames::Frames,
};
use crate::runtime::{
    InstanceId,
    tail::{
        Cursor, LogTail, Skip,
        file::{FileTail, records},
    },
};

pub type LogStream = BoxStream<'static, Result<Vec<LogLine>>>;

/// For a log that ended although its container may still run.
const REOPEN: Duration = Duration::from_secs(1);

pub async fn tail(
    api: &Arc<Api>,
    id: &InstanceId,
    file: Option<PathBuf>,
    after: Cursor,
) -> Result<Box<dyn LogTail>> {
    let product = api.ping().await?;
    Ok(match file.filter(|file| product != Product::Docker && File::open(file).is_ok()) {
        Some(file) => Box::new(FileTail::open(file, None, parse_cri, after)),
        None => Box::new(ApiTail { api: api.clone(), id: id.clone(), product, cursor: after, reading: None }),
    })
}

/// A record is `<RFC 3339 time> <stdout|stderr> <F|P> <text>`.
fn parse_cri(text: &[u8]) -> Vec<LogLine> {
    let mut last: Option<(&[u8], i64)> = None;
    let piece = |record| {
        let (stamp, rest) = <[u8]>::split_at(record, memchr::memchr(b' ', record)?);
        let [b' ', b's', b't', b'd', source, _, _, b' ', part, b' ', text @ ..] = rest else { return None };
        // All that conmon read at once has one time.
        if last.is_none_or(|(known, _)| known != stamp) {
            last = Some((stamp, unix_nanos(str::from_utf8(stamp).ok()?.parse().ok()?)));
        }
        let source = if *source == b'e' { LogSource::Stderr } else { LogSource::Stdout };
        Some(LogLine {
            unix_nanos: last?.1,
            source: source.into(),
            text: text.to_vec(),
            continues: *part == b'P',
        })
    };
    records(text).filter_map(piece).collect()
}

struct ApiTail {
    api: Arc<Api>,
    id: InstanceId,
    product: Product,
    cursor: Cursor,
    reading: Option<Reading>,
}

/// One pass over the log.
struct Reading {
    stream: LogStream,
    skip: Skip,
    follows: bool,
    repeats: Option<Repeats>,
}

/// Under a flood, Docker 20.10 goes back and sends lines again. It gives each line a time of its own, so these
/// are the times of the latest.
#[derive(Default)]
struct Repeats(BTreeSet<i64>);

impl Repeats {
    const WITHIN_NANOS: i64 = 5_000_000_000;

    fn remove_from(&mut self, lines: &mut Vec<LogLine>) {
        lines.retain(|line| match line.continues {
            true => !self.0.contains(&line.unix_nanos),
            false => self.0.insert(line.unix_nanos),
        });
        if let Some(last) = lines.last() {
            self.0 = self.0.split_off(&(last.unix_nanos - Self::WITHIN_NANOS));
        }
    }
}

fn frames(product: Product, reply: impl AsyncRead + Send + 'static) -> LogStream {
    FramedRead::with_capacity(reply, Frames(product), 8 << 10).boxed()
}

async fn open(
    api: &Arc<Api>,
    id: &InstanceId,
    product: Product,
    after: Cursor,
    follows: bool,
) -> Result<Reading> {
    let run = if follows { Run::of(api, id).await? } else { None };
    let (since, follow) = ((after.nanos / 1_000_000_000).to_string(), run.is_some().to_string());
    let query =
        [("stdout", "1"), ("stderr", "1"), ("timestamps", "1"), ("since", &since), ("follow", &follow)];
    let call = api.call(Method::GET, &format!("/containers/{id}/logs"), &query).allowing(PULL_PATIENCE);
    let stream = match run {
        Some(_) if product == Product::Docker => frames(product, call.reader_in_gulps().await?),
        Some(run) => run.guard(frames(product, call.reader_in_gulps().await?)),
        None => frames(product, call.reader().await?),
    };
    Ok(Reading {
        stream,
        skip: Skip::to(after),
        follows,
        repeats: (follows && product == Product::Docker).then(Repeats::default),
    })
}

impl ApiTail {
    async fn next(&mut self, follows: bool) -> Result<Vec<LogLine>> {
        let reading = match &mut self.reading {
            Some(reading) if reading.follows == follows => reading,
            other => other.insert(open(&self.api, &self.id, self.product, self.cursor, follows).await?),
        };
        let ending = loop {
            match reading.stream.try_next().await {
                Ok(Some(mut lines)) => {
                    reading.repeats.iter_mut().for_each(|repeats| repeats.remove_from(&mut lines));
                    reading.skip.apply(&mut lines);
                    if !lines.is_empty() {
                        self.cursor.pass(&lines);
                        return Ok(lines);
                    }
                }
                ending => break ending,
            }
        };
        self.reading = None;
        ending.map(|_| Vec::new())
    }
}

#[tonic::async_trait]
impl LogTail for ApiTail {
    async fn read(&mut self) -> Result<Vec<LogLine>> {
        self.next(false).await
    }

    async fn follow(&mut self) -> Result<Vec<LogLine>> {
        loop {
            match self.next(true).await? {
                lines if lines.is_empty() => sleep(REOPEN).await,
                lines => return Ok(lines),
            }
        }
    }
}
