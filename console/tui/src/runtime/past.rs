//! Reading what the nodes keep: parts of a log, figures and requests.

use jiff::{SignedDuration, Timestamp};
use mcp_client::{
    Client, Result,
    actions::{
        history::{REQUESTS_EVERY, Subject},
        logs::{LogItem, LogQuery},
    },
};
use mcp_proto::{names::ServiceName, v1::Figures};
use tokio::{sync::mpsc::Sender, time::sleep};

use super::feeds::make_safe;
use crate::{
    event::Event,
    model::{Excerpt, Fetch, LogLine, Served, Window},
    update::MOST_EVENTS,
};

/// On each side of a time that is jumped to.
const LINES_AROUND: u32 = 500;

/// The last or the first `count` of the lines that the queries have between them, within these times.
async fn read(
    client: &Client,
    queries: &[LogQuery],
    since: Option<Timestamp>,
    until: Option<Timestamp>,
    count: u32,
) -> Result<Vec<LogLine>> {
    let (mut all, most) = (Vec::new(), count as usize);
    for query in queries {
        let tail = since.is_none().then_some(count);
        let (mut reader, mut lines) =
            (client.logs(&LogQuery { since, until, tail, ..query.clone() }).await?, Vec::new());
        while (tail.is_some() || lines.len() < most)
            && let Some(item) = reader.next().await?
        {
            if let LogItem::Lines(more) = item {
                lines.extend(make_safe(&more));
            }
        }
        all.extend(
            lines
                .into_iter()
                .map(|line| if queries.len() > 1 { line.of_service(&query.target.service) } else { line }),
        );
    }
    if queries.len() > 1 {
        all.sort_by_key(|line| line.time);
        // Further out, only the quieter services would have lines.
        all.drain(if since.is_none() {
            0..all.len().saturating_sub(most)
        } else {
            most.min(all.len())..all.len()
        });
    }
    Ok(all)
}

pub async fn excerpt(
    client: &Client,
    mut queries: Vec<LogQuery>,
    fetch: Fetch,
    is_filtered: bool,
) -> Result<Excerpt> {
    let just_after = |time: Timestamp| time.checked_add(SignedDuration::from_nanos(1)).ok();
    let times = |lines: Vec<LogLine>| lines.into_iter().filter(|line| !line.is_marker).map(|line| line.time);
    let centre = match fetch {
        Fetch::UpTo(time, count) => {
            return Ok(Excerpt {
                lines: read(client, &queries, None, time.and_then(just_after), count).await?,
                centre: None,
            });
        }
        Fetch::From(time, count) => {
            return Ok(Excerpt {
                lines: read(client, &queries, Some(time), None, count).await?,
                centre: None,
            });
        }
        Fetch::Around(time) => Some(time),
        Fetch::MatchUpTo(time) => {
            times(read(client, &queries, None, just_after(time), LINES_AROUND).await?).next_back()
        }
        Fetch::MatchFrom(time) => times(read(client, &queries, Some(time), None, LINES_AROUND).await?).next(),
    };
    if centre.is_none() {
        return Ok(Excerpt::default());
    }
    if !is_filtered {
        queries.iter_mut().for_each(|query| (query.grep, query.exclude) = Default::default());
    }
    let (before, after) = tokio::try_join!(
        read(client, &queries, None, centre, LINES_AROUND),
        read(client, &queries, centre, None, 10 * LINES_AROUND)
    )?;
    Ok(Excerpt { lines: [before, after].concat(), centre })
}

pub async fn figures(
    client: &Client,
    subject: &Subject,
    Window { since, until, step }: Window,
) -> Result<Figures> {
    let [since, until] = [since, until].map(|second| Timestamp::from_second(second).unwrap_or_default());
    client.figures(subject, since, Some(until), step as u32).await
}

/// On an error the fleet's latest events stand alone.
pub async fn events(client: Client, service: ServiceName) -> Event {
    let read = async { client.events(Some(&service), MOST_EVENTS as u32, 0, false).await?.next().await };
    let events = read.await.ok().flatten().unwrap_or_default();
    Event::Recalled(service, events)
}

pub async fn watch_requests(client: Client, service: ServiceName, news: Sender<Event>) {
    let (mut all, mut failed) = (client.requests(&service, false), client.requests(&service, true));
    loop {
        // Each moves its own cursor, so an answer is told even if the other is an error.
        let (all, failed) = tokio::join!(all.next(), failed.next());
        let error = all.as_ref().err().or(failed.as_ref().err()).map(ToString::to_string);
        let served = Served { all: all.unwrap_or_default(), failed: failed.unwrap_or_default() };
        for told in [Ok(served)].into_iter().chain(error.map(Err)) {
            let _ = news.send(Event::Served(service.clone(), told)).await;
        }
        sleep(REQUESTS_EVERY).await;
    }
}
