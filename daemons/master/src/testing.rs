//! Fleets as plain values, for the tests of what the master decides.

use std::ops::{Deref, DerefMut};

use jiff::Timestamp;
use mcp_definition::Definition;
use mcp_proto::{
    Refusal,
    assignment::Change,
    internal::{NodeUpdate, ServiceReport},
    spec::ServiceSpec,
    v1::{ComponentInfo, ComponentState, Operation, ServiceInfo},
};

use crate::{
    model::{
        fleet::Fleet,
        node::Link,
        operation::OperationRecord,
        records::{NodeRecord, Write},
        rollout::TaskState,
    },
    plan::{
        self, Intent, Request,
        machine::{self, Answer, Call, Ending, Purpose},
    },
};

pub const NOW: Timestamp = Timestamp::UNIX_EPOCH;

/// A name that starts with a role has that role.
pub fn node(name: &str) -> NodeRecord {
    NodeRecord {
        name: name.parse().unwrap(),
        role: name.split('-').next().unwrap().parse().unwrap_or_default(),
        addresses: vec![format!("100.64.0.{}:9444", name.len()).parse().unwrap()],
        arch: "amd64".into(),
        version: "1".into(),
        last_heartbeat: None,
        is_draining: false,
        labels: Default::default(),
    }
}

/// A fleet whose nodes answer as a test says, with all that has been committed to it.
#[derive(Default)]
pub struct Rig {
    fleet: Fleet,
    pub written: Vec<Write>,
}

impl Deref for Rig {
    type Target = Fleet;

    fn deref(&self) -> &Fleet {
        &self.fleet
    }
}

impl DerefMut for Rig {
    fn deref_mut(&mut self) -> &mut Fleet {
        &mut self.fleet
    }
}

pub fn fleet(nodes: &[&str]) -> Rig {
    let mut rig = Rig::default();
    nodes.iter().for_each(|name| rig.join(name));
    rig
}

/// A service of one component, which has these keys too.
pub fn spec(name: &str, keys: &str) -> ServiceSpec {
    let text = format!("name = '{name}'\n[[components]]\nname = 'web'\nimage = 'web:v1'\n{keys}");
    Definition::parse("test".as_ref(), &text).unwrap().spec
}

pub fn pinned(spec: ServiceSpec, node: &str) -> ServiceSpec {
    ServiceSpec { node: Some(node.parse().unwrap()), ..spec }
}

impl Rig {
    pub fn commit(&mut self, writes: Vec<Write>) {
        self.written.extend(writes.clone());
        writes.into_iter().for_each(|write| self.apply(write));
    }

    pub fn join(&mut self, name: &str) {
        self.commit(vec![Write::Node(node(name))]);
        let runtimes = [("container".into(), String::new())].into();
        self.absorb(&name.parse().unwrap(), NodeUpdate { runtimes, ..NodeUpdate::default() });
        self.set_link(&name.parse().unwrap(), Link::Up);
    }

    pub fn lose(&mut self, name: &str) {
        self.set_link(&name.parse().unwrap(), Link::Down { why: "cut off".into(), last_heard: None });
    }

    pub fn hear(&mut self, node: &str, service: &str, generation: u64, state: ComponentState) {
        let components =
            vec![ComponentInfo { name: "web".into(), state: state.into(), ..Default::default() }];
        let info = Some(ServiceInfo { name: service.into(), components, ..Default::default() });
        self.report(&node.parse().unwrap(), ServiceReport { info, generation, ..Default::default() });
    }

    pub fn intent(&self, change: Change, target: &str) -> Result<Intent, Refusal> {
        plan::intend(self, &Request::Change(change, None), &target.parse().unwrap(), NOW)
    }

    pub fn launch(&mut self, intent: Intent) -> OperationRecord {
        let (begun, writes) = plan::begin(self, intent, "ada", NOW);
        self.commit(writes);
        self.running_operation(&begun.service.parse().unwrap()).unwrap().clone()
    }

    pub fn start(&mut self, change: Change, target: &str) -> OperationRecord {
        self.launch(self.intent(change, target).unwrap())
    }

    /// Its tasks end so, and all else that it asks for is done.
    pub fn end(&mut self, begun: &OperationRecord, endings: &[TaskState]) -> Operation {
        let mut endings = endings.iter();
        while let Some(record) = self.running(&begun.subject) {
            let answer = match machine::next(self, record) {
                Call::Proceed => None,
                Call::Apply { order, purpose, .. } => {
                    let told =
                        matches!(purpose, Purpose::Forward | Purpose::Undo).then(|| endings.next()).flatten();
                    let ending =
                        told.map_or(Ending::new(TaskState::Done, ""), |state| Ending::new(*state, "no luck"));
                    Some(Answer::Applied(Ending { images: order.assignment().images.clone(), ..ending }))
                }
                _ => Some(Answer::Done(String::new())),
            };
            self.commit(machine::advance(self, record, answer, NOW));
        }
        self.operation(begun.operation.id).unwrap().clone()
    }

    pub fn begin_deploy(&mut self, spec: ServiceSpec) -> OperationRecord {
        let name = spec.name.to_string();
        self.start(Change::Deploy { spec: spec.into(), pull: false }, &name)
    }

    /// Returns the node.
    pub fn deploy(&mut self, spec: ServiceSpec) -> String {
        let begun = self.begin_deploy(spec);
        self.end(&begun, &[]).node
    }

    pub fn change(&mut self, target: &str, change: Change) {
        let begun = self.start(change, target);
        self.end(&begun, &[]);
    }
}
