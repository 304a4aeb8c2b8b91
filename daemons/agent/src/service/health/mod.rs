//! Whether a running component is fit for traffic: what to ask it, and watching the answers.

pub mod probe;
pub mod tls;

use std::{sync::Arc, time::Duration};

use mcp_proto::{
    duration::Period,
    spec::{Backend, ComponentSpec, Health, Probe},
    store::ComponentRecord,
};
pub use probe::is_listening;
use probe::{Endpoint, Question};
use tokio::{
    sync::{Notify, RwLock, watch},
    time::{Instant, sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    machine::ports::BACKEND_IP,
    runtime::{InstanceId, Runtime},
};

/// A component that ends sooner than this did not start. It spans a shell's "not found" or a failed
/// bind, and the 200 ms that podman takes to notice them.
const SETTLE: Duration = Duration::from_millis(400);
/// While it starts, it is asked again after a tenth of the time that it has had, within these bounds.
const SOONEST: Duration = Duration::from_millis(5);
const LATEST: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Readiness {
    Starting,
    /// It was running before the agent was, and has the benefit of the doubt.
    Presumed,
    Ready,
    Failing(String),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Check {
    /// `None`: it only has to stay up.
    question: Option<Question>,
    /// Only a check that the definition or the image declares is repeated once it has passed.
    declared: Option<Health>,
    is_images: bool,
    /// Asked as well, until it first passes.
    also: Option<Question>,
}

fn endpoint(spec: &ComponentSpec, record: &ComponentRecord) -> Option<Endpoint> {
    let route = spec.checked_route().or(spec.first_tcp_route().filter(|_| spec.health.is_none()));
    let key = route.map(|route| route.backend_key()).or(spec.checked_port().map(Backend::key_of))?;
    Some(Endpoint {
        address: format!("{BACKEND_IP}:{}", record.ports.get(&key)?),
        hostname: route
            .and_then(|route| route.hostname.as_ref())
            .map_or("localhost".into(), |name| name.example().to_string()),
        tls: route.is_some_and(|route| route.backend_speaks_tls()),
    })
}

/// Where its first route leads.
fn routed_endpoint(spec: &ComponentSpec, record: &ComponentRecord) -> Option<Endpoint> {
    endpoint(&ComponentSpec { health: None, ..spec.clone() }, record)
}

pub fn routed_address(spec: &ComponentSpec, record: &ComponentRecord) -> Option<String> {
    routed_endpoint(spec, record).map(|endpoint| endpoint.address)
}

impl Check {
    pub fn of(spec: &ComponentSpec, record: &ComponentRecord) -> Self {
        let endpoint = endpoint(spec, record);
        let answers = endpoint.clone().filter(|_| spec.checked_route().is_some()).map(Question::Answers);
        let of_image = record.image_health.clone().filter(|_| spec.takes_image_health());
        let declared = spec.health.as_deref().cloned().or_else(|| of_image?.try_into().ok());
        let is_images = declared.is_some() && spec.health.is_none();
        let question = match declared.as_ref().map(|health| health.probe.clone()) {
            Some(Probe::Http(path)) => endpoint.map(|at| Question::Http(at, path)),
            Some(Probe::Tcp) => endpoint.map(Question::Listens),
            Some(Probe::Grpc) => endpoint.map(Question::Grpc),
            Some(Probe::Exec(cmd)) => Some(Question::Exec(cmd)),
            None => answers.clone(),
        };
        Self { question, declared, is_images, also: answers.filter(|_| is_images) }
    }

    /// For the replacement of one that was listening: it must listen too. A command's success does not show that,
    /// since it may have reached the old instance by a name that both answer to.
    pub fn and_listening(self, spec: &ComponentSpec, record: &ComponentRecord) -> Self {
        let listens = routed_endpoint(spec, record).map(Question::Listens);
        match self.question {
            None => Self { question: listens, ..self },
            Some(_) => Self { also: self.also.or(listens), ..self },
        }
    }

    pub fn questions(&self) -> impl Iterator<Item = &Question> {
        self.question.iter().chain(&self.also)
    }

    pub fn asks_its_port(&self) -> bool {
        self.question.as_ref().is_some_and(|question| !matches!(question, Question::Exec(_)))
    }

    pub fn start_within(&self) -> Period {
        self.declared.as_ref().map_or(Health::START_WITHIN, |it| it.start_within)
    }

    pub fn timeout(&self) -> Period {
        self.declared.as_ref().map_or(Health::TIMEOUT, |it| it.timeout)
    }

    pub fn is_declared(&self) -> bool {
        self.declared.is_some()
    }

    pub fn asks_anything(&self) -> bool {
        self.question.is_some()
    }
}

/// Checks one instance for as long as it is kept.
pub struct Monitor {
    readiness: watch::Receiver<Readiness>,
    _task: AbortOnDropHandle<()>,
}

impl Monitor {
    /// `changed` is told whenever the readiness changes. Nothing is asked while `motion` is locked.
    pub fn start(
        runtime: Arc<dyn Runtime>,
        instance: InstanceId,
        check: Check,
        first: Readiness,
        changed: Arc<Notify>,
        motion: Arc<RwLock<()>>,
    ) -> Self {
        let (sender, readiness) = watch::channel(first);
        let subject = Subject { runtime, instance, check, readiness: sender, changed, motion };
        Self { readiness, _task: AbortOnDropHandle::new(tokio::spawn(subject.watch())) }
    }

    pub fn readiness(&self) -> Readiness {
        self.readiness.borrow().clone()
    }
}

struct Subject {
    runtime: Arc<dyn Runtime>,
    instance: InstanceId,
    check: Check,
    readiness: watch::Sender<Readiness>,
    changed: Arc<Notify>,
    motion: Arc<RwLock<()>>,
}

impl Subject {
    fn set(&self, readiness: Readiness) {
        if self.readiness.send_if_modified(|now| std::mem::replace(now, readiness.clone()) != readiness) {
            self.changed.notify_one();
        }
    }

    async fn ask(&self, question: &Question) -> Result<(), String> {
        let patience = self.check.timeout();
        let _not_frozen = self.motion.read().await;
        let asked = timeout(patience.0, question.ask(&*self.runtime, &self.instance)).await;
        let answer = asked.unwrap_or_else(|_| Err(format!("{question} gave no answer within {patience}")));
        answer.map_err(|why| match question {
            Question::Exec(_) if self.check.is_images => {
                format!("{why} (it is the image's HEALTHCHECK; give the component its own `health`, or health = false)")
            }
            _ => why,
        })
    }

    async fn watch(self) {
        let declared = self.check.declared.as_ref();
        let Some(question) = &self.check.question else {
            sleep(SETTLE).await;
            return self.set(Readiness::Ready);
        };
        if *self.readiness.borrow() != Readiness::Ready {
            self.set(self.start(question, self.check.start_within()).await);
        }
        let mut failures = 0;
        while declared.is_some() || *self.readiness.borrow() != Readiness::Ready {
            sleep(declared.map_or(Health::INTERVAL, |health| health.interval).0).await;
            match self.ask(question).await {
                Ok(()) => {
                    failures = 0;
                    self.set(Readiness::Ready);
                }
                Err(why) => {
                    failures += 1;
                    // An engine that does not answer says nothing of the container.
                    let is_due = failures >= declared.map_or(Health::RETRIES, |health| health.retries);
                    if is_due && self.runtime.inspect(&self.instance).await.is_ok() {
                        self.set(Readiness::Failing(why));
                    } else if is_due {
                        failures = 0;
                    }
                }
            }
        }
    }

    async fn start(&self, question: &Question, within: Period) -> Readiness {
        let began = Instant::now();
        loop {
            let answer = match (self.ask(question).await, &self.check.also) {
                (Ok(()), Some(also)) => self.ask(also).await,
                (answer, _) => answer,
            };
            match answer {
                Ok(()) => return Readiness::Ready,
                Err(why) if began.elapsed() >= within.0 => {
                    return Readiness::Failing(format!("after {within}, {why}"));
                }
                // A command costs far more than a connection.
                Err(_) if matches!(question, Question::Exec(_)) => {
                    sleep((began.elapsed() / 4).min(LATEST) + SETTLE / 2).await
                }
                Err(_) => sleep((began.elapsed() / 10).clamp(SOONEST, LATEST)).await,
            }
        }
    }
}
