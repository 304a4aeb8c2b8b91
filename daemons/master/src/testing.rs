//! Fleets as plain values, for the tests of what the master decides.

use jiff::Timestamp;
use mcp_definition::Definition;
use mcp_proto::{
    assignment::Change,
    internal::{NodeUpdate, ServiceReport},
    spec::ServiceSpec,
    v1::{ComponentInfo, ComponentState, Operation, ServiceInfo},
};

use crate::{
    model::{
        fleet::{Fleet, Link},
        records::{NodeRecord, OperationRecord, Write},
        rollout::{Ending, TaskState},
    },
    plan::{Intent, Request},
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
    }
}

pub fn fleet(nodes: &[&str]) -> Fleet {
    let mut fleet = Fleet::default();
    nodes.iter().for_each(|name| fleet.join(name));
    fleet
}

/// A service of one component, which has these keys too.
pub fn spec(name: &str, keys: &str) -> ServiceSpec {
    let text = format!("name = '{name}'\n[[components]]\nname = 'web'\nimage = 'web:v1'\n{keys}");
    Definition::parse("test".as_ref(), &text).unwrap().spec
}

pub fn pinned(spec: ServiceSpec, node: &str) -> ServiceSpec {
    ServiceSpec { node: Some(node.parse().unwrap()), ..spec }
}

impl Fleet {
    pub fn join(&mut self, name: &str) {
        self.apply(Write::Node(node(name)));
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

    pub fn intent(&self, change: Change, target: &str) -> Result<Intent, tonic::Status> {
        self.intend(&Request::Change(change, None), &target.parse().unwrap(), NOW)
    }

    pub fn launch(&mut self, intent: Intent) -> OperationRecord {
        let (begun, writes) = self.begin(intent, "ada", NOW);
        writes.into_iter().for_each(|write| self.apply(write));
        begun
    }

    pub fn start(&mut self, change: Change, target: &str) -> OperationRecord {
        self.launch(self.intent(change, target).unwrap())
    }

    /// Its tasks end so, and any further ones are done.
    pub fn end(&mut self, begun: &OperationRecord, endings: &[TaskState]) -> Operation {
        let (mut record, mut endings) = (begun.clone(), endings.iter());
        while let Some(task) = record.rollout.pending() {
            let images = task.trial.as_ref().map(|trial| trial.assignment.images.clone()).unwrap_or_default();
            let ending = endings
                .next()
                .map_or(Ending::new(TaskState::Done, ""), |state| Ending::new(*state, "no luck"));
            record = self.after_task(&record, &Ending { images, ..ending });
        }
        self.conclude(&record, NOW).into_iter().for_each(|write| self.apply(write));
        let finished = self.finish(&self.operations[&begun.service], NOW);
        self.apply(Write::Operation(Box::new(finished.clone())));
        finished.operation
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
