//! One suite that processes, podman and Docker must all pass.

use std::{path::Path, sync::Arc, time::Duration};

use mcp_agent::runtime::{
    Exit, InstanceId, Launch, Notice, Owner, Phase, Runtime, engine::Engine, process::Processes,
};
use mcp_definition::Definition;
use mcp_proto::v1::LogSource;
use mcp_testkit::{DEADLINE, IMAGE, program};
use tokio::{sync::mpsc, time::timeout};

use crate::IDLE;

struct Subject {
    runtime: Arc<dyn Runtime>,
    /// Another of the same, as a restarted agent would have.
    reopened: Arc<dyn Runtime>,
    key: String,
    dir: tempfile::TempDir,
    _engine: Option<mcp_testkit::Engine>,
}

impl Subject {
    fn processes() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let open = || Arc::new(Processes::new(dir.path().join("processes"), program("mcp-agent")));
        Self { runtime: open(), reopened: open(), key: "runtime = 'process'".into(), dir, _engine: None }
    }

    fn containers(engine: mcp_testkit::Engine) -> Self {
        let owner = Owner { fleet: None, node: "oak".parse().unwrap() };
        let open = || Arc::new(Engine::new(Some(engine.socket()), owner.clone()));
        let (runtime, reopened, dir) = (open(), open(), tempfile::tempdir().unwrap());
        Self { runtime, reopened, key: format!("image = '{IMAGE}'"), dir, _engine: Some(engine) }
    }

    fn launch(&self, cmd: &[&str]) -> Launch {
        let text = format!(
            "name = 'app'\n[[components]]\nname = 'web'\n{}\ncmd = {cmd:?}\nenv = ['WORD=a b']",
            self.key
        );
        let mut service = Definition::parse(Path::new("app"), &text).unwrap().spec;
        let (spec, data_folder) = (service.components.remove(0), self.dir.path().to_owned());
        Launch { fingerprint: "f1".into(), data_folder, ..Launch::bare(service.name, "app-web".into(), spec) }
    }

    async fn start(&self, script: &str) -> InstanceId {
        let id = self.runtime.create(&self.launch(&["sh", "-c", script]), "app-web").await.unwrap();
        self.runtime.start(&id).await.unwrap();
        id
    }

    async fn phase(&self, id: &InstanceId) -> Phase {
        self.runtime.inspect(id).await.unwrap().unwrap().phase
    }

    async fn output(&self, id: &InstanceId, source: LogSource) -> Vec<u8> {
        let (mut log, mut pieces) = (self.runtime.log(id, Default::default()).await.unwrap(), Vec::new());
        while let more = log.read().await.unwrap()
            && !more.is_empty()
        {
            pieces.extend(more);
        }
        let pieces = pieces.into_iter().filter(|piece| piece.source() == source);
        pieces.flat_map(|piece| piece.text.into_iter().chain((!piece.continues).then_some(b'\n'))).collect()
    }

    async fn until_output(&self, id: &InstanceId, wanted: &str) {
        until(async || self.output(id, LogSource::Stdout).await == wanted.as_bytes()).await;
    }
}

async fn until(holds: impl AsyncFn() -> bool) {
    let wait = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
    };
    timeout(DEADLINE, wait).await.unwrap();
}

async fn an_instance_is_created_started_stopped_and_removed(subject: &Subject) {
    let (runtime, launch) = (&subject.runtime, subject.launch(&["sh", "-c", IDLE]));
    runtime.check(&launch).await.unwrap();
    let id = runtime.create(&launch, "passing").await.unwrap();
    assert_eq!(subject.phase(&id).await, Phase::Created);

    runtime.start(&id).await.unwrap();
    subject.until_output(&id, "ready\n").await;
    let running = subject.phase(&id).await;
    assert!(matches!(running, Phase::Running { .. }));
    runtime.start(&id).await.unwrap();
    runtime.rename(&id, "app-web").await.unwrap();
    assert!(runtime.usage(std::slice::from_ref(&id)).await[&id].memory_bytes > 0);

    let listed = subject.reopened.list(&launch.service).await.unwrap();
    let seen: Vec<_> = listed.iter().map(|it| (&it.id, &*it.name, &*it.fingerprint, it.phase)).collect();
    assert_eq!(seen, [(&id, "app-web", "f1", running)]);
    assert_eq!(runtime.list(&"other".parse().unwrap()).await.unwrap(), []);

    for _twice in 0..2 {
        subject.reopened.stop(&id, DEADLINE).await.unwrap();
        assert_eq!(subject.phase(&id).await, Phase::Exited(Exit::Status(0)));
    }
    runtime.start(&id).await.unwrap();
    subject.until_output(&id, "ready\nready\n").await;
    for _twice in 0..2 {
        runtime.remove(&id).await.unwrap();
        assert_eq!(runtime.inspect(&id).await.unwrap(), None);
    }
}

async fn an_exit_is_announced_with_its_status_and_all_its_output(subject: &Subject) {
    let (sender, mut notices) = mpsc::channel(64);
    let runtime = subject.runtime.clone();
    let watching = tokio::spawn(async move { runtime.watch(&|notice| drop(sender.try_send(notice))).await });
    assert_eq!(timeout(DEADLINE, notices.recv()).await, Ok(Some(Notice::Watching)));

    let id = subject
        .start(r#"echo "$WORD"; head -c 40000 /dev/zero; printf '\n\377end'; echo oops >&2; exit 3"#)
        .await;
    loop {
        assert_eq!(
            timeout(DEADLINE, notices.recv()).await,
            Ok(Some(Notice::Changed("app".parse().unwrap())))
        );
        if subject.phase(&id).await == Phase::Exited(Exit::Status(3)) {
            break;
        }
    }
    let wanted = [&b"a b\n"[..], &[0; 40_000], b"\n\xffend"].concat();
    let output = subject.output(&id, LogSource::Stdout).await;
    let without_zeros = Vec::from_iter(output.iter().copied().filter(|byte| *byte != 0));
    assert!(output.starts_with(&wanted), "{} bytes: {}", output.len(), without_zeros.escape_ascii());
    assert_eq!(subject.output(&id, LogSource::Stderr).await, b"oops\n");
    watching.abort();
}

async fn what_ignores_a_stop_is_killed(subject: &Subject) {
    let id = subject.start("trap '' TERM; echo ready; sleep 600").await;
    subject.until_output(&id, "ready\n").await;
    subject.runtime.stop(&id, Duration::from_secs(1)).await.unwrap();
    assert_eq!(subject.phase(&id).await, Phase::Exited(Exit::Status(137)));
}

async fn a_missing_program_is_named(subject: &Subject) {
    let id = subject.runtime.create(&subject.launch(&["no-such-program"]), "app-web").await.unwrap();
    let error = format!("{:#}", subject.runtime.start(&id).await.unwrap_err());
    assert!(error.contains("\"no-such-program\"") && error.contains("check `cmd`"), "{error}");
    assert!(!subject.phase(&id).await.is_alive());
}

impl Drop for Subject {
    fn drop(&mut self) {
        let remove_all = async {
            for instance in self.runtime.list(&"app".parse().unwrap()).await.unwrap() {
                self.runtime.remove(&instance.id).await.unwrap();
            }
        };
        tokio::runtime::Runtime::new().unwrap().block_on(remove_all);
    }
}

macro_rules! contract {
    ($($claim:ident),+) => {$(
        mod $claim {
            fn check(subject: super::Subject) {
                tokio::runtime::Runtime::new().unwrap().block_on(super::$claim(&subject));
            }

            #[test]
            fn as_a_process() {
                check(super::Subject::processes());
            }

            #[test]
            #[ignore = "needs root and podman"]
            fn on_podman() {
                check(super::Subject::containers(mcp_testkit::Engine::podman()));
            }

            #[test]
            #[ignore = "needs root and Docker"]
            fn on_docker() {
                check(super::Subject::containers(mcp_testkit::Engine::docker()));
            }
        }
    )+};
}

contract!(
    an_instance_is_created_started_stopped_and_removed,
    an_exit_is_announced_with_its_status_and_all_its_output,
    what_ignores_a_stop_is_killed,
    a_missing_program_is_named
);

#[test]
fn stopping_a_process_lets_its_whole_group_end_cleanly() {
    let subject = Subject::processes();
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let child = "trap 'sleep 0.2; echo tidied; exit' TERM; echo ready; sleep 600 & wait";
        let id = subject.start(&format!("({child}) & wait")).await;
        subject.until_output(&id, "ready\n").await;
        subject.runtime.stop(&id, DEADLINE).await.unwrap();
        assert_eq!(subject.output(&id, LogSource::Stdout).await, b"ready\ntidied\n");
    });
}
