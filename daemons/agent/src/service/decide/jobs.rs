//! The reconciler's slow work, and which of its observations that work has made stale.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use mcp_proto::{
    assignment::Trial,
    names::ComponentName,
    spec::{ComponentSpec, RuntimeKind},
    store::ImagePin,
};

use super::{Action, Terms};
use crate::{
    runtime::{Instance, InstanceId},
    store::ServiceRecord,
};

pub type JobId = u64;

pub enum Job {
    /// Gives [`Output::Listed`].
    List(BTreeSet<RuntimeKind>),
    /// All of a trial that has no effect on what runs: checks, ports and images. `is_catch_up` is for an assignment
    /// that the master has stored already. Gives [`Output::Prepared`].
    Prepare {
        before: Box<ServiceRecord>,
        instances: Vec<Instance>,
        trial: Box<Trial>,
        terms: Terms,
        is_catch_up: bool,
    },
    /// Gives [`Output::Fetched`].
    Fetch {
        spec: Box<ComponentSpec>,
        pin: Option<ImagePin>,
    },
    /// Starts `existing`, or else makes an instance and starts that. Gives [`Output::Started`].
    Start {
        record: Box<ServiceRecord>,
        component: ComponentName,
        existing: Option<InstanceId>,
        is_name_taken: bool,
        is_candidate: bool,
    },
    /// Makes the instance of a scheduled component's run, and starts it.
    Run {
        record: Box<ServiceRecord>,
        component: ComponentName,
        number: u64,
    },
    Stop {
        instance: Instance,
        patience: Duration,
    },
    /// With no patience, it is killed.
    Remove {
        instance: Instance,
        patience: Option<Duration>,
    },
    Rename {
        instance: Instance,
        name: String,
    },
    /// Updates the proxy, and lets requests finish on those of these ports that it has left. Gives [`Output::Drained`].
    Drain {
        ports: Vec<u32>,
        patience: Duration,
    },
    /// Gives [`Output::Lines`].
    LastLines {
        runtime: RuntimeKind,
        instance: InstanceId,
    },
}

#[derive(Clone)]
pub enum Output {
    Done,
    Listed(Vec<Instance>),
    Prepared(Box<Prepared>),
    /// `None` for a process.
    Fetched(Option<ImagePin>),
    Started(InstanceId),
    /// How many requests were still open.
    Drained(u32),
    Lines(Vec<String>),
}

#[derive(Clone)]
pub struct Prepared {
    /// What the service holds if the trial succeeds.
    pub next: ServiceRecord,
    /// The components that listen on their routes' ports now.
    pub listening: BTreeSet<ComponentName>,
}

/// What a job is about. Each has one job at a time.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Listing,
    /// The task's own work, which touches no instance.
    Task,
    Image(ComponentName),
    /// A start by supervision.
    Start(ComponentName),
    /// A start by a deploy.
    Candidate(ComponentName),
    /// The start of a scheduled run.
    Run(ComponentName),
    Instance(InstanceId),
}

/// Why an instance is being stopped, removed or renamed.
pub enum Reason {
    /// It is shown to the task's caller as this step.
    Step(&'static str),
    Unhealthy(String),
    Quiet,
}

pub struct Jobs {
    last_id: u64,
    running: BTreeMap<JobId, Subject>,
    pub reasons: BTreeMap<JobId, (ComponentName, Reason)>,
    /// Changed since the last listing began. Nothing is decided about these.
    stale: BTreeSet<Subject>,
    /// Stale until the listing under way ends.
    being_listed: BTreeSet<Subject>,
    pub is_storing: bool,
    actions: Vec<Action>,
}

impl Jobs {
    pub fn new() -> Self {
        Self {
            last_id: 0,
            running: BTreeMap::new(),
            reasons: BTreeMap::new(),
            stale: [Subject::Listing].into(),
            being_listed: BTreeSet::new(),
            is_storing: false,
            actions: Vec::new(),
        }
    }

    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn push(&mut self, action: Action) {
        self.actions.push(action);
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    pub fn store(&mut self, record: Option<ServiceRecord>) {
        self.is_storing = true;
        self.push(Action::Store(record.map(Box::new)));
    }

    pub fn run(&mut self, subject: Subject, job: Job) -> JobId {
        let id = self.next_id();
        self.running.insert(id, subject);
        self.push(Action::Run(id, job));
        id
    }

    pub fn run_on(&mut self, instance: &Instance, reason: Reason, job: Job) {
        let id = self.run(Subject::Instance(instance.id.clone()), job);
        self.reasons.insert(id, (instance.component.clone(), reason));
    }

    /// Only for jobs that touch no instance.
    pub fn abort(&mut self, which: impl Fn(&Subject) -> bool) {
        let aborted = self.running.extract_if(.., |_, subject| which(subject));
        self.actions.extend(aborted.map(|(id, _)| Action::Abort(id)));
    }

    /// `None` for a job that was aborted.
    pub fn finish(&mut self, id: JobId, has_succeeded: bool) -> Option<Subject> {
        let subject = self.running.remove(&id)?;
        match subject {
            Subject::Listing if has_succeeded => self.being_listed.clear(),
            Subject::Listing => self.stale.append(&mut self.being_listed),
            Subject::Start(_) | Subject::Candidate(_) | Subject::Run(_) | Subject::Instance(_) => {
                self.invalidate(subject.clone())
            }
            Subject::Task | Subject::Image(_) => {}
        }
        Some(subject)
    }

    pub fn invalidate(&mut self, subject: Subject) {
        self.stale.insert(subject);
    }

    pub fn list_if_due(&mut self, runtimes: &BTreeSet<RuntimeKind>) {
        if !self.stale.is_empty() && !self.is_running(|subject| *subject == Subject::Listing) {
            self.being_listed = std::mem::take(&mut self.stale);
            self.run(Subject::Listing, Job::List(runtimes.clone()));
        }
    }

    pub fn is_running(&self, which: impl Fn(&Subject) -> bool) -> bool {
        self.running.values().any(which)
    }

    /// Whether the last listing shows how the subject stands.
    pub fn is_settled(&self, subject: &Subject) -> bool {
        self.are_settled(|other| other == subject)
    }

    pub fn are_settled(&self, which: impl Fn(&Subject) -> bool) -> bool {
        let running = self.running.values().filter(|subject| **subject != Subject::Listing);
        !running.chain(&self.stale).chain(&self.being_listed).any(which)
    }
}
