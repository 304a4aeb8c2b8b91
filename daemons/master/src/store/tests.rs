//! What any store must do.

use jiff::Timestamp;
use mcp_chassis::scope::Scope;
use mcp_proto::assignment::Change;

use super::{sqlite::Sqlite, *};
use crate::{
    model::{fleet::Fleet, records::NodeRecord},
    plan::{self, Relocation, Request},
    testing::{NOW, fleet, node, spec},
};

fn open(dir: &tempfile::TempDir) -> impl Store + use<> {
    Sqlite::open(&dir.path().join("master.db"), Retention { events: 4, revisions: 3, operations: 5 }).unwrap()
}

async fn commit(store: &impl Store, writes: Vec<Write>) {
    store.commit(store.load().await.unwrap().version, writes).await.unwrap();
}

fn count(dir: &tempfile::TempDir, table: &str) -> u32 {
    let database = rusqlite::Connection::open(dir.path().join("master.db")).unwrap();
    database.query_row(&format!("SELECT count(*) FROM {table}"), [], |row| row.get(0)).unwrap()
}

#[tokio::test]
async fn what_was_committed_is_loaded_again_with_an_operation_under_way() {
    let (dir, mut rig) = (tempfile::tempdir().unwrap(), fleet(&["elm", "oak"]));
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
    commit(&open(&dir), rig.written.clone()).await;

    let (loaded, mut fleet) = (open(&dir).load().await.unwrap(), Fleet::default());
    loaded.state.into_iter().for_each(|write| fleet.apply(write));
    assert_eq!((&fleet.services, &fleet.nodes["oak"].record), (&rig.services, &oak));
    assert_eq!((fleet.running_operation(&wiki), loaded.last_operation), (Some(&moving), 2));
    assert_eq!(count(&dir, "specs"), 1);
}

#[tokio::test]
async fn a_commit_on_state_that_has_changed_since_stores_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(&dir);
    let read = store.load().await.unwrap().version;
    store.commit(read, vec![Write::Node(node("elm"))]).await.unwrap();
    assert!(matches!(store.commit(read, vec![Write::Node(node("oak"))]).await, Err(CommitError::Conflict)));
    assert_eq!(count(&dir, "nodes"), 1);
}

#[tokio::test]
async fn old_revisions_and_operations_go_with_their_specs_and_a_removal_leaves_no_row() {
    let (dir, mut rig) = (tempfile::tempdir().unwrap(), fleet(&["oak"]));
    let (store, wiki) = (open(&dir), "wiki".parse().unwrap());
    for round in 1..=9 {
        rig.deploy(spec("wiki", &format!("env = ['A={round}']")));
        commit(&store, std::mem::take(&mut rig.written)).await;
    }
    let numbers = Vec::from_iter(store.revisions(&wiki, 9, 100).await.unwrap().iter().map(|it| it.number));
    assert_eq!((numbers, count(&dir, "specs"), count(&dir, "operations")), (vec![9, 8, 7], 3, 5));

    rig.change("wiki", Change::Undeploy);
    rig.commit(vec![Write::ServiceRemoved(wiki)]);
    commit(&store, rig.written).await;
    assert_eq!(
        ["specs", "revisions", "services", "placements", "operations"].map(|it| count(&dir, it)),
        [0; 5]
    );
    assert_eq!(store.load().await.unwrap().last_operation, 10);
}

#[tokio::test]
async fn only_the_newest_events_are_kept() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(&dir);
    let event = |service: &str| {
        Write::Event(Timestamp::UNIX_EPOCH, v1::Event { service: service.into(), ..Default::default() })
    };
    commit(&store, ["a", "a", "a", "b", "a", "b"].map(event).into()).await;
    let last = async |service: &str, count| {
        let after =
            store.before_last_events(&Scope::default().narrow(service).unwrap(), count).await.unwrap();
        Vec::from_iter(
            store
                .events(&Scope::default().narrow(service).unwrap(), after, 100)
                .await
                .unwrap()
                .iter()
                .map(|event| event.id),
        )
    };
    assert_eq!([last("", 100).await, last("", 0).await, last("a", 1).await], [&[3, 4, 5, 6][..], &[], &[5]]);
}
