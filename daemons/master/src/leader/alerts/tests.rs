//! The board on a clock that the test moves, with the real store across restarts.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use mcp_chassis::paging::{self, Undelivered};
use mcp_proto::v1::Alert;
use tempfile::TempDir;

use super::board::{Board, Receiver};
use crate::{
    model::records::Write,
    store::{Retention, Store, sqlite::Sqlite},
};

const MINUTE: u64 = 60;

struct Rig {
    dir: TempDir,
    board: Board,
    second: u64,
    conditions: Vec<Alert>,
    /// What the receiver answers.
    answer: Result<(), Undelivered>,
    tries: Vec<u64>,
    received: Vec<String>,
}

fn board(stored: mcp_proto::store::AlertBoard) -> Board {
    Board::new(stored, vec![Receiver::Webhook], Duration::from_secs(15 * MINUTE))
}

fn alert(kind: &str) -> Alert {
    Alert { kind: kind.into(), subject: "oak".into(), ..Alert::default() }
}

fn down(retry_after: Option<u64>, is_refused: bool) -> Result<(), Undelivered> {
    Err(Undelivered { why: "down".into(), retry_after: retry_after.map(Duration::from_secs), is_refused })
}

impl Rig {
    fn new(answer: Result<(), Undelivered>) -> Self {
        let (dir, conditions) = (tempfile::tempdir().unwrap(), vec![alert("disk")]);
        Self {
            dir,
            board: board(Default::default()),
            second: 0,
            conditions,
            answer,
            tries: Vec::new(),
            received: Vec::new(),
        }
    }

    fn run(&mut self, seconds: u64) -> &mut Self {
        for second in self.second..self.second + seconds {
            let now = Timestamp::UNIX_EPOCH + Duration::from_secs(second);
            let keyed = self.conditions.iter().map(|it| ((it.kind.clone(), it.subject.clone()), it.clone()));
            self.board.update(BTreeMap::from_iter(keyed), now);
            while let Some(page) = self.board.due(Receiver::Webhook, now).cloned() {
                self.tries.push(second);
                let said = format!("{} {}", paging::state(&page), page.alert.as_ref().unwrap().kind);
                self.received.extend(self.answer.is_ok().then_some(said));
                self.board.tried(Receiver::Webhook, &page, self.answer.clone(), now);
            }
        }
        self.second += seconds;
        self
    }

    async fn restart(&mut self) -> &mut Self {
        let open = || {
            Sqlite::open(&self.dir.path().join("db"), Retention { events: 9, revisions: 9, operations: 9 })
                .unwrap()
        };
        let store = open();
        store
            .commit(store.load().await.unwrap().version, vec![Write::Alerts(self.board.stored.clone())])
            .await
            .unwrap();
        drop(store);
        let mut writes = open().load().await.unwrap().state.into_iter();
        self.board = board(
            writes.find_map(|write| if let Write::Alerts(it) = write { Some(it) } else { None }).unwrap(),
        );
        self
    }
}

#[tokio::test]
async fn a_receiver_that_is_down_for_ten_minutes_across_a_restart_gets_the_page_once() {
    let mut rig = Rig::new(down(None, false));
    rig.run(4 * MINUTE).restart().await.run(6 * MINUTE).answer = Ok(());
    assert!(rig.received.is_empty() && rig.tries.len() < 20, "{:?}", rig.tries);
    assert_eq!(rig.run(MINUTE).received, ["firing disk"]);
    rig.restart().await.run(60 * MINUTE).conditions.clear();
    assert_eq!(rig.restart().await.run(MINUTE).received, ["firing disk", "resolved disk"]);
}

#[tokio::test]
async fn retry_after_is_honoured_across_a_restart() {
    let mut rig = Rig::new(down(Some(5 * MINUTE), false));
    assert_eq!(rig.run(MINUTE).restart().await.run(10 * MINUTE).tries, [0, 300, 600]);
}

#[test]
fn a_page_is_kept_while_its_alert_holds_and_for_a_day_otherwise() {
    for (still_holds, hours, wanted) in [(true, 30, 1), (false, 23, 2), (false, 25, 0)] {
        let mut rig = Rig::new(down(None, false));
        rig.run(1).conditions.retain(|_| still_holds);
        rig.run(1).second += hours * 60 * MINUTE;
        rig.run(1).answer = Ok(());
        assert_eq!(rig.run(2 * MINUTE).received.len(), wanted, "{hours}");
    }
}

#[test]
fn a_page_that_is_refused_holds_up_no_other() {
    let mut rig = Rig::new(down(None, true));
    rig.run(MINUTE).answer = Ok(());
    rig.conditions.push(alert("drift"));
    assert_eq!(rig.run(1).received, ["firing drift"]);
}

#[test]
fn an_alert_waits_out_its_grace_its_silence_and_its_cooldown() {
    let mut rig = Rig::new(Ok(()));
    rig.conditions = vec![alert("node-down")];
    assert_eq!(rig.run(4).board.raised().count(), 0);
    rig.conditions[0].silenced_until = "later".into();
    assert_eq!((rig.run(96).board.raised().count(), rig.tries.len()), (1, 0));
    rig.conditions = vec![alert("node-down")];
    rig.run(10).conditions.clear();
    rig.run(10).conditions.push(alert("node-down"));
    assert_eq!(rig.run(20 * MINUTE).tries, [100, 110, 1000]);
}
