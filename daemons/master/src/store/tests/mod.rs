//! What any store must do.

mod etcd;

use std::{path::PathBuf, sync::Arc};

use jiff::Timestamp;
use mcp_chassis::scope::Scope;
use mcp_proto::{assignment::Change, v1};

use super::*;
use crate::{
    model::{
        events,
        fleet::Fleet,
        records::{Identity, NodeRecord},
    },
    plan::{self, Relocation, Request},
    testing::{NOW, fleet, node, spec},
};

const RETENTION: Retention = Retention { events: 4, revisions: 3, operations: 5 };

/// Where a store is kept.
trait Place {
    /// As the next master to start would.
    async fn open(&mut self) -> Arc<dyn Store>;

    fn database_file(&self) -> PathBuf;
}

impl Place for tempfile::TempDir {
    async fn open(&mut self) -> Arc<dyn Store> {
        Arc::new(Sqlite::open(&self.database_file(), RETENTION).unwrap())
    }

    fn database_file(&self) -> PathBuf {
        self.path().join("master.db")
    }
}

macro_rules! on_each_store {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn on_sqlite() {
                super::$test(tempfile::tempdir().unwrap()).await
            }

            #[tokio::test(flavor = "multi_thread")]
            #[ignore = "needs etcd"]
            async fn on_etcd() {
                super::$test(super::etcd::Cluster::start()).await
            }
        }
    )+};
}

on_each_store!(
    what_was_committed_is_loaded_again_with_an_operation_under_way,
    a_commit_on_state_that_has_changed_since_stores_nothing,
    old_revisions_and_operations_go_with_their_specs_and_a_removal_leaves_no_row,
    only_the_newest_events_are_kept,
    the_audit_log_and_the_alerts_and_revocations_are_kept,
);

async fn commit(store: &dyn Store, writes: Vec<Write>) {
    store.commit(store.database().standing().await.unwrap().version, writes).await.unwrap();
}

async fn loaded(store: &dyn Store) -> Fleet {
    let loaded = store.database().load().await.unwrap();
    let mut fleet = Fleet::new(Default::default(), loaded.last_operation);
    loaded.state.into_iter().for_each(|write| fleet.apply(write));
    fleet
}

fn count(place: &impl Place, table: &str) -> u32 {
    let database = rusqlite::Connection::open(place.database_file()).unwrap();
    database.query_row(&format!("SELECT count(*) FROM {table}"), [], |row| row.get(0)).unwrap()
}

fn event(service: &str) -> Write {
    Write::Event(Timestamp::UNIX_EPOCH, v1::Event { service: service.into(), ..Default::default() })
}

async fn what_was_committed_is_loaded_again_with_an_operation_under_way(mut place: impl Place) {
    let mut rig = fleet(&["elm", "oak"]);
    rig.deploy(spec("wiki", "volumes = ['db:/db']"));
    let wiki = "wiki".parse().unwrap();
    let intent = plan::intend(&rig, &Request::Migrate(Relocation::default()), &"wiki".parse().unwrap(), NOW);
    let moving = rig.launch(intent.unwrap());
    let oak = NodeRecord {
        last_heartbeat: Some("2026-03-01T12:30:45.123Z".parse().unwrap()),
        labels: mcp_proto::store::NodeLabels {
            own: [("a".into(), "b".into())].into(),
            given: [("c".into(), "d".into())].into(),
        },
        ..node("oak")
    };
    rig.commit(vec![Write::Node(oak.clone())]);
    commit(&*place.open().await, rig.written.clone()).await;

    let fleet = loaded(&*place.open().await).await;
    assert_eq!((&fleet.services, &fleet.nodes["oak"].record), (&rig.services, &oak));
    assert_eq!((fleet.running_operation(&wiki), fleet.last_operation), (Some(&moving), 2));
    assert_eq!(count(&place, "specs"), 1);
}

async fn a_commit_on_state_that_has_changed_since_stores_nothing(mut place: impl Place) {
    let store = place.open().await;
    let read = store.database().load().await.unwrap().version;
    store.commit(read, vec![Write::Node(node("elm"))]).await.unwrap();
    assert!(matches!(store.commit(read, vec![Write::Node(node("oak"))]).await, Err(CommitError::Conflict)));
    assert_eq!(count(&place, "nodes"), 1);
}

async fn old_revisions_and_operations_go_with_their_specs_and_a_removal_leaves_no_row(mut place: impl Place) {
    let mut rig = fleet(&["oak"]);
    let (store, wiki) = (place.open().await, "wiki".parse().unwrap());
    for round in 1..=9 {
        rig.deploy(spec("wiki", &format!("env = ['A={round}']")));
        commit(&*store, std::mem::take(&mut rig.written)).await;
    }
    let numbers =
        Vec::from_iter(store.database().revisions(&wiki, 9, 100).await.unwrap().iter().map(|it| it.number));
    assert_eq!((numbers, count(&place, "specs"), count(&place, "operations")), (vec![9, 8, 7], 3, 5));

    rig.change("wiki", Change::Undeploy);
    rig.commit(vec![Write::ServiceRemoved(wiki)]);
    commit(&*store, rig.written).await;
    drop(store);
    let store = place.open().await;
    assert_eq!(
        ["specs", "revisions", "services", "placements", "operations"].map(|it| count(&place, it)),
        [0; 5]
    );
    assert_eq!(store.database().load().await.unwrap().last_operation, 10);
}

async fn only_the_newest_events_are_kept(mut place: impl Place) {
    let store = place.open().await;
    commit(&*store, ["a", "a", "a", "b", "a", "b"].map(event).into()).await;
    drop(store);
    let store = place.open().await;
    let last = async |service: &str, count| {
        let after = store
            .database()
            .before_last_events(&Scope::default().narrow(service).unwrap(), count)
            .await
            .unwrap();
        Vec::from_iter(
            store
                .database()
                .events(&Scope::default().narrow(service).unwrap(), after, 100)
                .await
                .unwrap()
                .iter()
                .map(|event| event.id),
        )
    };
    assert_eq!([last("", 100).await, last("", 0).await, last("a", 1).await], [&[3, 4, 5, 6][..], &[], &[5]]);
}

async fn the_audit_log_and_the_alerts_and_revocations_are_kept(mut place: impl Place) {
    let revoked = Identity { revoked_until: Some(7), ..Identity::named("bob") };
    let silences = vec![v1::Silence { kind: "disk".into(), ..Default::default() }];
    let direct =
        Write::DirectAction(NOW, v1::AuditRecord { id: 9, node: "oak".into(), ..Default::default() });
    let writes = [Write::Identity(revoked.clone()), Write::Silences(silences.clone()), direct.clone()];
    commit(&*place.open().await, writes.into()).await;
    // More than the timeline keeps, and than etcd takes in one request. A node's record that comes again is kept once.
    let actions = (0..200).map(|number| events::recorded("ada", number.to_string(), NOW));
    commit(&*place.open().await, actions.chain([direct]).collect()).await;

    let store = place.open().await;
    let (fleet, audit) =
        (loaded(&*store).await, store.database().audit(&AuditFilter::default(), 0, 999).await.unwrap());
    assert_eq!((&fleet.identities["bob"], fleet.silences, audit.len()), (&revoked, silences, 201));
    assert!(audit[0].direct && audit[200].text.ends_with("199"));
}
