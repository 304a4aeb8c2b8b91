//! The tasks that bring news: of the fleet, its events, the definitions folder and the logs.

use std::{sync::Arc, time::Duration};

use mcp_client::{
    Client, Error,
    actions::logs::{Line, LogItem, LogQuery},
};
use mcp_proto::v1::LogSource;
use tokio::{
    sync::{Notify, mpsc::Sender},
    task::JoinSet,
    time::sleep,
};

use super::definitions;
use crate::{
    event::{Event, LogNews, StreamId},
    model::LogLine,
    update::MOST_EVENTS,
};

const RECONNECT: Duration = Duration::from_millis(500);
/// A refusal, such as of an expired token, is not mended in a moment.
const AFTER_REFUSAL: Duration = Duration::from_secs(3);
/// The most that the loop takes in between two looks at the keyboard.
const LINES_AT_A_TIME: usize = 500;

/// They end when the set is dropped.
pub fn start(client: &Client, news: &Sender<Event>) -> JoinSet<()> {
    let (mut feeds, has_fleet) = (JoinSet::new(), Arc::new(Notify::new()));
    feeds.spawn(fleet(client.clone(), news.clone(), has_fleet.clone()));
    feeds.spawn(events(client.clone(), news.clone()));
    feeds.spawn(definitions::watch(client.folder(), news.clone(), has_fleet));
    feeds
}

async fn pause_after(error: &Error) {
    sleep(if matches!(error, Error::Unreachable { .. }) { RECONNECT } else { AFTER_REFUSAL }).await;
}

async fn fleet(client: Client, news: Sender<Event>, has_fleet: Arc<Notify>) {
    let mut last_told = String::new();
    loop {
        let error = match client.watch_fleet().await {
            Err(error) => error,
            Ok(mut watch) => loop {
                match watch.next().await {
                    Ok(change) => drop(news.send(Event::Fleet(change)).await),
                    Err(error) => break error,
                }
                has_fleet.notify_one();
                last_told.clear();
            },
        };
        let why = match error {
            Error::Unreachable { .. } => format!("{error} (mcp-console --direct works without it)"),
            _ => error.to_string(),
        };
        if why != last_told {
            tracing::warn!(why, "the link is down");
            last_told.clone_from(&why);
            let _ = news.send(Event::LinkLost(why)).await;
        }
        pause_after(&error).await;
    }
}

/// Each connection starts the history afresh, since a master with a new database counts from one again.
async fn events(client: Client, news: Sender<Event>) {
    loop {
        let follow = async {
            let mut watch = client.events(None, MOST_EVENTS as u32, 0, true).await?;
            let _ = news.send(Event::History(Ok(watch.next().await?.unwrap_or_default()))).await;
            while let Some(events) = watch.next().await? {
                let _ = news.send(Event::Happened(events)).await;
            }
            Ok::<_, Error>(())
        };
        match follow.await {
            Ok(()) => sleep(RECONNECT).await,
            Err(error) => {
                let _ = news.send(Event::History(Err(error.to_string()))).await;
                pause_after(&error).await;
            }
        }
    }
}

pub async fn log(client: Client, id: StreamId, query: LogQuery, news: Sender<Event>) {
    let tell = async |told| drop(news.send(Event::Log(id, told)).await);
    let follow = async {
        let mut reader = client.logs(&query).await?;
        while let Some(item) = reader.next().await? {
            match item {
                LogItem::Unfinished(lines) => tell(LogNews::Unfinished(make_safe(&lines))).await,
                LogItem::CaughtUp => tell(LogNews::CaughtUp).await,
                LogItem::Lines(lines) => {
                    for lines in lines.chunks(LINES_AT_A_TIME) {
                        tell(LogNews::Lines(make_safe(lines))).await;
                    }
                }
            }
        }
        Ok::<_, Error>(())
    };
    let why = follow.await.err().map(|error| error.to_string());
    tell(LogNews::Ended { why }).await;
}

pub fn make_safe(lines: &[Line]) -> Vec<LogLine> {
    let mut origin: Arc<str> = "".into();
    let safe = |line: &Line| {
        if *origin != line.component {
            origin = line.component.as_str().into();
        }
        if line.source != LogSource::Marker || origin.is_empty() {
            return LogLine::new(line, origin.clone());
        }
        // A marker is drawn with a rule where the name would be.
        let text = [line.component.as_bytes(), b" ", &line.text].concat();
        LogLine::new(&Line { text, ..line.clone() }, origin.clone())
    };
    lines.iter().map(safe).collect()
}
