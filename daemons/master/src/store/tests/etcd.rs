//! The store on a real etcd, with its default limits.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use mcp_chassis::token::Epoch;
use mcp_proto::{config, internal::Presence, spec::ServiceSpec};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use super::*;
use crate::{
    model::records::SecretRecord,
    store::{
        etcd::{Etcd, Lease, Replica, Term},
        keys::Authority,
    },
};

pub struct Cluster {
    server: mcp_testkit::Etcd,
    dir: TempDir,
    term: Option<Arc<Term>>,
    tasks: JoinSet<()>,
    replicas: usize,
}

impl Cluster {
    pub fn start() -> Self {
        let (server, dir) = (mcp_testkit::Etcd::start(), tempfile::tempdir().unwrap());
        let cluster = Self { server, dir, term: None, tasks: JoinSet::new(), replicas: 0 };
        Authority::open(&cluster.config(cluster.server.port)).unwrap();
        cluster
    }

    fn config(&self, port: u16) -> MasterConfig {
        let file = self.dir.path().join("master.toml");
        let text =
            "server = { grpc_addr = ':1', tls_cert = 'c', tls_key = 'k' }\ndatabase.path = 'master.db'";
        fs::write(&file, format!("{text}\nstore.etcd = ['http://127.0.0.1:{port}']")).unwrap();
        config::load(&file).unwrap().config
    }

    fn etcd(&self) -> Etcd {
        Etcd::of(&self.config(self.server.port)).unwrap().unwrap()
    }

    /// With a new database, so that all it has is from etcd.
    async fn replica(&mut self) -> Replica {
        self.replicas += 1;
        let database = Sqlite::open(&self.database_file(), RETENTION).unwrap();
        let replica = Replica::new(database.into(), self.dir.path().join("keys")).await.unwrap();
        self.catch_up(&replica).await;
        replica
    }

    async fn catch_up(&self, replica: &Replica) {
        replica.catch_up(&self.etcd(), &replica.look(&self.etcd()).await.unwrap()).await.unwrap();
    }

    async fn elect(&mut self) -> Arc<Term> {
        let (replica, etcd) = (self.replica().await, self.etcd());
        self.server.ctl(&["del", "/mcp/control/leader"]).ok();
        let lease = Arc::new(Lease::grant(&etcd).await.unwrap());
        let kept = lease.clone();
        self.tasks.spawn(async move { drop(kept.keep().await) });
        etcd.campaign(&etcd.control().await.unwrap(), &Presence::default(), &lease).await.unwrap();
        let control = etcd.control().await.unwrap();
        let epoch =
            Epoch { lineage: control.origin.unwrap().lineage, term: control.leader.unwrap().since as u64 };
        self.term.insert(Arc::new(Term { etcd, epoch, lease, database: replica.database })).clone()
    }

    fn count(&self, prefix: &str) -> usize {
        self.server.ctl(&["get", "--prefix", "--keys-only", prefix]).ok().split_whitespace().count()
    }
}

impl Place for Cluster {
    async fn open(&mut self) -> Arc<dyn Store> {
        self.elect().await
    }

    fn database_file(&self) -> PathBuf {
        self.dir.path().join(format!("{}.db", self.replicas))
    }
}

async fn version(store: &Term) -> Version {
    store.database.standing().await.unwrap().version
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd"]
async fn a_deposed_leader_stores_nothing_though_it_believes_in_its_lease() {
    let mut cluster = Cluster::start();
    let (old, new) = (cluster.elect().await, cluster.elect().await);
    assert!(old.lease.is_held() && old.epoch < new.epoch);
    assert!(matches!(
        old.commit(version(&old).await, vec![Write::Node(node("elm"))]).await,
        Err(CommitError::Conflict)
    ));
    commit(&*new, vec![Write::Node(node("oak"))]).await;
    assert_eq!(
        Vec::from_iter(loaded(&*cluster.elect().await).await.nodes.keys().map(|it| it.as_str())),
        ["oak"]
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd"]
async fn a_commit_whose_answer_was_lost_is_found_and_not_made_twice() {
    let mut cluster = Cluster::start();
    let (term, server) = (cluster.elect().await, cluster.server.port);
    let (listener, has_lost) =
        (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::new(AtomicBool::new(false)));
    let etcd = Etcd::of(&cluster.config(listener.local_addr().unwrap().port())).unwrap().unwrap();
    let (lost, direct) = (has_lost.clone(), cluster.etcd());
    cluster.tasks.spawn(async move {
        // The first connection passes the request on, and is cut once etcd has carried it out.
        let (mut near, mut far) =
            (listener.accept().await.unwrap().0, TcpStream::connect(("127.0.0.1", server)).await.unwrap());
        let mut bytes = vec![0; 1 << 16];
        while direct.control().await.unwrap().version == 0 {
            if let Ok(count) =
                tokio::time::timeout(std::time::Duration::from_millis(20), near.read(&mut bytes)).await
            {
                far.write_all(&bytes[..count.unwrap()]).await.unwrap();
            }
        }
        lost.store(true, SeqCst);
        drop(near);
        loop {
            let (mut near, mut far) = (
                listener.accept().await.unwrap().0,
                TcpStream::connect(("127.0.0.1", server)).await.unwrap(),
            );
            let _ = tokio::io::copy_bidirectional(&mut near, &mut far).await;
        }
    });
    let cut = Term { etcd, epoch: term.epoch, lease: term.lease.clone(), database: term.database.clone() };
    commit(&cut, vec![event("a")]).await;
    assert!(has_lost.load(SeqCst));
    let store = cluster.elect().await;
    assert_eq!(store.database.events(&Scope::default(), 0, 9).await.unwrap().len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd"]
async fn five_thousand_services_and_a_huge_value_fit_and_the_log_is_folded_and_compacted() {
    let (mut cluster, mut rig) = (Cluster::start(), fleet(&["oak"]));
    let (term, follower, laggard) = (cluster.elect().await, cluster.replica().await, cluster.replica().await);
    rig.deploy(spec("first", ""));
    let mut writes = std::mem::take(&mut rig.written);
    let (record, revision) =
        (rig.services["first"].clone(), writes.iter().find(|it| matches!(it, Write::Revision(_))).cloned());
    let Some(Write::Revision(revision)) = revision else { unreachable!() };
    for number in 1..5000 {
        let (mut record, mut revision) = (record.clone(), revision.clone());
        record.name = format!("s{number}").parse().unwrap();
        record.spec = ServiceSpec { name: record.name.clone(), ..(*record.spec).clone() }.into();
        record
            .placements
            .iter_mut()
            .for_each(|(_, it)| (it.service, it.spec) = (record.name.clone(), Some(record.spec.clone())));
        revision.spec = record.spec.clone();
        writes.extend([Write::Revision(revision), Write::Service(record)]);
    }
    let secret = |bytes| SecretRecord {
        name: "huge".parse().unwrap(),
        version: 1,
        sealed: vec![7; bytes],
        updated_at: NOW,
        updated_by: String::new(),
    };
    writes.push(Write::Secret(secret(3 << 20)));
    commit(&*term, writes).await;
    for round in 0..700 {
        commit(&*term, vec![if round == 300 { Write::Secret(secret(1 << 20)) } else { event("a") }]).await;
        if round % 50 == 0 {
            cluster.catch_up(&follower).await;
            term.fold(&term.etcd.control().await.unwrap()).await.unwrap();
        }
    }
    assert_eq!(cluster.count(&format!("/mcp/state/{:016x}/log/", term.epoch.lineage)), 701 - 512);
    assert!(
        cluster.server.ctl(&["get", "--rev=5", "/mcp/control/version"]).stderr.contains("has been compacted")
    );

    let rows = term.database.all_rows().await.unwrap();
    for replica in [follower, laggard, cluster.replica().await] {
        cluster.catch_up(&replica).await;
        assert!(replica.database.all_rows().await.unwrap() == rows);
    }
    let fleet = loaded(&*cluster.elect().await).await;
    assert!(fleet.services.len() == 5000 && fleet.secrets["huge"] == secret(1 << 20));
}
