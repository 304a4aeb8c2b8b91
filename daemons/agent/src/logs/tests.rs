use std::{fs, io::Write, path::Path, sync::Arc};

use jiff::Timestamp;
use mcp_chassis::logs::History;
use mcp_proto::{
    duration::Period,
    size::Size,
    spec::LogRetention,
    unix_nanos,
    v1::{LogLine, LogSource, LogsRequest},
};

use super::{journal::Writer, scan::Scan, store::LogStore};

fn store(folder: &Path, max_size: u64) -> Arc<LogStore> {
    let store = LogStore::new(folder.into(), 0);
    store.set_retention(LogRetention { max_size: Size(max_size), ..LogRetention::default() });
    Arc::new(store)
}

/// One that ends in "…" goes on in the next.
async fn write(
    store: &Arc<LogStore>,
    instance: &str,
    age: i64,
    texts: impl IntoIterator<Item = impl ToString>,
) {
    let piece = |text: String| LogLine {
        unix_nanos: unix_nanos(Timestamp::now()) - age * 1_000_000_000,
        continues: text.ends_with('…'),
        text: text.trim_end_matches('…').into(),
        ..LogLine::default()
    };
    let lines = texts.into_iter().map(|text| piece(text.to_string())).collect();
    let component = instance.split('.').next().unwrap().parse().unwrap();
    store.append(&component, instance.into(), Writer::default(), lines).await.unwrap();
}

async fn read(store: &Arc<LogStore>, component: &str, request: LogsRequest) -> String {
    let filter = (&request).try_into().unwrap();
    let (mut scan, mut text) = (
        Scan::open(store, component.parse().unwrap(), filter, None, request.tail).await.unwrap(),
        Vec::new(),
    );
    while (&mut scan).next_time().await.unwrap().is_some() {
        let (_, piece) = History::take(&mut &mut scan).unwrap();
        text.extend(if piece.source() == LogSource::Marker { &b"--- "[..] } else { b"" });
        text.extend(piece.text.into_iter().chain((!piece.continues).then_some(b'\n')));
    }
    String::from_utf8(text).unwrap()
}

fn bytes_in(folder: &Path) -> u64 {
    let size = |path: &Path| if path.is_dir() { bytes_in(path) } else { path.metadata().unwrap().len() };
    fs::read_dir(folder).unwrap().map(|entry| size(&entry.unwrap().path())).sum()
}

#[tokio::test]
async fn a_flood_stays_within_its_size_says_so_and_spares_another_component() {
    let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let store = store(folder.path(), 1 << 20);
    write(&store, "quiet", 0, ["hello"]).await;
    for batch in 0..300 {
        write(
            &store,
            "loud",
            0,
            (0..200).map(|line| format!("{} {:x}", batch * 200 + line, random.u128(..))),
        )
        .await;
        assert!(bytes_in(folder.path()) <= 1 << 20);
    }
    assert_eq!(read(&store, "quiet", LogsRequest::default()).await, "hello\n");
    let all = read(&store, "loud", LogsRequest::default()).await;
    assert!(
        all.starts_with("--- older lines are gone: its log is kept for 7d, within 1MiB\n"),
        "{}",
        &all[..99]
    );
    let numbers = Vec::from_iter(
        all.lines().skip(1).map(|line| line.split(' ').next().unwrap().parse::<u32>().unwrap()),
    );
    assert!(numbers.len() > 20_000 && numbers.iter().copied().eq(numbers[0]..60_000));
    let last = read(&store, "loud", LogsRequest { tail: Some(5000), ..LogsRequest::default() }).await;
    assert!(last.starts_with("55000 ") && all.ends_with(&last));
    let found = read(
        &store,
        "loud",
        LogsRequest {
            tail: Some(3),
            grep: "^5.000 ".into(),
            exclude: "^59".into(),
            ..LogsRequest::default()
        },
    )
    .await;
    assert_eq!(Vec::from_iter(found.lines().map(|line| &line[..5])), ["56000", "57000", "58000"]);
}

#[tokio::test]
async fn a_torn_write_is_cut_off_and_a_damaged_chunk_costs_only_its_own_lines() {
    let folder = tempfile::tempdir().unwrap();
    let first = store(folder.path(), 1 << 20);
    for text in ["one", "two"] {
        write(&first, "web", 0, [text]).await;
        first.with(&"web".parse().unwrap(), |journal| journal.seal()).await.unwrap();
    }
    write(&first, "web", 0, ["three"]).await;
    let mut files =
        Vec::from_iter(fs::read_dir(folder.path().join("web")).unwrap().map(|entry| entry.unwrap().path()));
    files.sort();
    fs::write(&files[0], "rubbish").unwrap();
    let torn = format!("{:019} oF 0 unconfirmed\n\0\0", unix_nanos(Timestamp::now()));
    fs::File::options().append(true).open(&files[2]).unwrap().write_all(torn.as_bytes()).unwrap();

    let second = store(folder.path(), 1 << 20);
    write(&second, "web", 0, ["four"]).await;
    let text = read(&second, "web", LogsRequest::default()).await;
    assert!(
        text.starts_with("--- lines are missing here: their file is damaged")
            && text.ends_with(")\ntwo\nthree\nfour\n"),
        "{text}"
    );
}

#[tokio::test]
async fn a_line_is_matched_whole_and_is_never_joined_with_another_instances() {
    let folder = tempfile::tempdir().unwrap();
    let store = store(folder.path(), 1 << 20);
    write(&store, "web.old", 0, ["nee…"]).await;
    write(&store, "web.old", 0, ["dle", "waiting…"]).await;
    write(&store, "web.new", 0, ["hay"]).await;
    assert_eq!(read(&store, "web", LogsRequest::default()).await, "needle\nwaiting\nhay\n");
    assert_eq!(
        read(&store, "web", LogsRequest { grep: "^needle$".into(), ..LogsRequest::default() }).await,
        "needle\n"
    );
}

#[tokio::test]
async fn old_lines_are_hidden_at_once_and_deleted_by_a_sweep_and_the_limits_outlast_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let (store, limits) = (
        store(folder.path(), 1 << 20),
        LogRetention { keep: Period::seconds(3600), max_size: Size(2 << 20) },
    );
    store.set_retention(limits);
    write(&store, "web", 7200, ["ancient"]).await;
    let gone = "--- older lines are gone: its log is kept for 1h, within 2MiB\n";
    assert_eq!(read(&store, "web", LogsRequest::default()).await, gone);
    store.sweep().await.unwrap();
    write(&store, "web", 0, ["fresh"]).await;
    assert_eq!(read(&store, "web", LogsRequest::default()).await, format!("{gone}fresh\n"));
    assert_eq!(fs::read_dir(folder.path().join("web")).unwrap().count(), 1);
    assert_eq!(LogStore::new(folder.path().into(), 0).retention(), limits);
}
