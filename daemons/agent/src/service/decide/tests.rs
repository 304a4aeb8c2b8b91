//! The reconciler against an engine that does each job at once, on a clock that the test moves.

mod schedules;

use mcp_definition::Definition;
use mcp_proto::assignment::Assignment;

use super::*;
use crate::runtime::{Exit, Phase, Purpose};

struct Rig {
    reconciler: Reconciler,
    disk: ServiceRecord,
    instances: Vec<Instance>,
    is_full: bool,
    made: u32,
    now: Instant,
    /// The wall clock.
    time: Timestamp,
    /// "start v1", "stop v1" and so on.
    log: Vec<String>,
    outcomes: Vec<Result<(), FailureKind>>,
}

fn reconciler(record: &ServiceRecord) -> Reconciler {
    Reconciler::new(record.clone(), Owner { fleet: None, node: "oak".parse().unwrap() }, None)
}

/// A version is a process's first word. With `strategy = 'rolling'`, two can run side by side.
fn order(strategy: &str, version: &str, generation: u64, replaces: &[u64]) -> Request {
    let text = format!(
        "name = 'app'\nstrategy = '{strategy}'\n[[components]]\nname = 'web'\nruntime = 'process'\ncmd = ['{version}']\nhealth.exec = ['true']\nroutes = [{{ port = 443 }}]"
    );
    order_of(&text, generation, replaces)
}

fn order_of(text: &str, generation: u64, replaces: &[u64]) -> Request {
    let spec = Some(Definition::parse("app.toml".as_ref(), text).unwrap().spec.into());
    let (replaces, nothing) =
        (replaces.iter().copied().collect(), Assignment::nothing("app".parse().unwrap()));
    let trial =
        Assignment { spec, generation, replaces, ..nothing }.tried(mcp_proto::assignment::TrialMode::Deploy);
    Request::Order(Box::new(Order::Trial(trial)), Terms { operation: Some(generation), ..Terms::default() })
}

impl Rig {
    fn new() -> Self {
        let disk = ServiceRecord::nothing("app".parse().unwrap());
        let (instances, log, outcomes, time) = Default::default();
        Self {
            reconciler: reconciler(&disk),
            disk,
            instances,
            is_full: false,
            made: 0,
            now: Instant::now(),
            time,
            log,
            outcomes,
        }
    }

    /// With v1 running, under generation 10.
    fn serving(strategy: &str) -> Self {
        let mut rig = Self::new();
        rig.request(order(strategy, "v1", 10, &[])).judge("v1", Readiness::Ready);
        assert_eq!((rig.outcomes.remove(0), rig.log.remove(0)), (Ok(()), "start v1".into()));
        rig
    }

    fn request(&mut self, request: Request) -> &mut Self {
        self.reconciler.request(0, request);
        self.settle()
    }

    fn judge(&mut self, version: &str, readiness: Readiness) -> &mut Self {
        let watch =
            self.reconciler.watches().find(|it| it.instance.to_string().starts_with(version)).unwrap();
        self.reconciler.set_readiness(watch.id, readiness);
        self.settle()
    }

    fn kill(&mut self, version: &str) -> &mut Self {
        let killed = self.instances.iter_mut().filter(|it| it.id.to_string().starts_with(version));
        killed.for_each(|it| it.phase = Phase::Exited(Exit::Status(1)));
        self.reconciler.look_again();
        self.settle()
    }

    fn wait(&mut self, seconds: u64) -> &mut Self {
        self.now += Duration::from_secs(seconds);
        self.time += Duration::from_secs(seconds);
        self.settle()
    }

    fn settle(&mut self) -> &mut Self {
        self.reconciler.set_time(self.time);
        while let actions = self.reconciler.step(self.now)
            && !actions.is_empty()
        {
            for action in actions {
                match action {
                    Action::Store(_) if self.is_full => {
                        self.reconciler.stored(Err("the disk is full".into()), self.now)
                    }
                    Action::Store(record) => {
                        self.disk = *record.unwrap();
                        self.reconciler.stored(Ok(()), self.now);
                    }
                    Action::Run(id, job) => {
                        let output = self.run(job);
                        self.reconciler.finished(id, Ok(output), self.now);
                    }
                    Action::Tell(_, News::Ended(outcome, _)) => {
                        self.outcomes.push(outcome.map_err(|it| it.kind))
                    }
                    _ => {}
                }
            }
        }
        self
    }

    fn set(&mut self, verb: &str, id: &InstanceId, phase: Phase) {
        self.log.push(format!("{verb} {}", &id.to_string()[..2]));
        self.instances.iter_mut().filter(|it| it.id == *id).for_each(|it| it.phase = phase);
    }

    fn create(&mut self, record: &ServiceRecord, component: ComponentName, purpose: Purpose) -> InstanceId {
        self.made += 1;
        let spec = record.spec_of(&component).unwrap();
        let id = InstanceId::from(format!("{} {}", spec.cmd[0], self.made));
        self.instances.push(Instance {
            id: id.clone(),
            runtime: spec.runtime,
            name: "app-web".into(),
            fingerprint: wanted::fingerprint(spec, record.component(&component)),
            component,
            image_id: String::new(),
            purpose,
            phase: Phase::Created,
            ended_at: None,
        });
        id
    }

    fn run(&mut self, job: Job) -> Output {
        match job {
            Job::List(_) => return Output::Listed(self.instances.clone()),
            Job::Prepare { before, trial, terms, .. } => {
                let next = wanted::successor(&before, trial.assignment, &terms.secrets);
                return Output::Prepared(Box::new(Prepared { next, listening: BTreeSet::new() }));
            }
            Job::Start { record, component, existing, .. } => {
                let id = existing.unwrap_or_else(|| self.create(&record, component, Purpose::Service));
                self.set("start", &id, Phase::Running { since: jiff::Timestamp::UNIX_EPOCH });
                return Output::Started(id);
            }
            Job::Run { record, component, number } => {
                let id = self.create(&record, component, Purpose::Run(number));
                self.set("run", &id, Phase::Running { since: self.time });
            }
            Job::Stop { instance, .. } => self.set("stop", &instance.id, Phase::Exited(Exit::Status(0))),
            Job::Remove { instance, .. } => {
                self.set("remove", &instance.id, Phase::Created);
                self.instances.retain(|it| it.id != instance.id);
            }
            Job::Drain { .. } => self.log.push("drain".into()),
            _ => {}
        }
        Output::Done
    }
}

#[test]
fn the_old_version_is_supervised_while_its_replacement_is_on_trial() {
    let mut rig = Rig::serving("rolling");
    rig.request(order("rolling", "v2", 20, &[10])).kill("v1").wait(1);
    assert_eq!(rig.log, ["start v2", "start v1"]);
    assert!(rig.outcomes.is_empty());
    rig.judge("v2", Readiness::Ready);
    assert_eq!((rig.log[2..].join(", "), rig.outcomes), ("drain, remove v1".into(), vec![Ok(())]));
}

#[test]
fn a_deploy_that_fails_or_is_cancelled_puts_the_old_version_back_and_stores_nothing() {
    for is_cancelled in [false, true] {
        let mut rig = Rig::serving("recreate");
        rig.request(order("recreate", "v2", 20, &[10]));
        if is_cancelled {
            rig.reconciler.cancel(20);
        } else {
            rig.kill("v2");
        }
        rig.settle().judge("v1", Readiness::Ready);
        assert_eq!(rig.log, ["drain", "stop v1", "start v2", "remove v2", "start v1"]);
        assert_eq!((rig.outcomes, rig.disk.assignment.generation), (vec![Err(FailureKind::Plain)], 10));
    }
}

#[test]
fn the_next_agent_undoes_a_deploy_that_was_not_stored() {
    let mut rig = Rig::serving("recreate");
    rig.request(order("recreate", "v2", 20, &[10]));
    rig.reconciler = reconciler(&rig.disk);
    assert_eq!(rig.settle().log, ["drain", "stop v1", "start v2", "remove v2", "start v1"]);
}

#[test]
fn an_order_made_in_ignorance_of_a_direct_change_is_refused() {
    let mut rig = Rig::serving("rolling");
    let (target, caller) = ("app".parse().unwrap(), "ada".into());
    rig.request(Request::Direct { change: Change::Stop, target, caller, patience: Duration::ZERO });
    rig.request(order("rolling", "v2", 20, &[10]));
    assert_eq!(
        (rig.log, rig.outcomes),
        (vec!["drain".to_owned(), "stop v1".into()], vec![Ok(()), Err(FailureKind::Outdated)])
    );
}

#[test]
fn an_order_that_is_sent_again_is_carried_out_once() {
    let mut rig = Rig::serving("rolling");
    let again = || order("rolling", "v2", 20, &[10]);
    rig.request(again()).request(again()).judge("v2", Readiness::Ready).request(again());
    assert_eq!((rig.log.join(", "), rig.outcomes), ("start v2, drain, remove v1".into(), vec![Ok(()); 2]));
}
