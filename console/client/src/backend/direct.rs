//! Talking to agents when there is no master. Each answers for its own node, and their answers are merged.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::Context;
use jiff::Timestamp;
use mcp_proto::{
    dial::{self, Address, Connection, Peer},
    files,
    names::{NodeName, or_empty},
    node::{NodeEntry, NodeStatus},
    spec,
    text::nearest,
    v1::{
        self, Operation, OperationKind, Outcome, Step, SubmitOperationRequest,
        mcp_agent_service_client::McpAgentServiceClient,
    },
};
use tokio::{sync::mpsc, task::JoinSet};
use tonic::{Code, Status};

use crate::{
    Client, Error, Result,
    model::fleet::{Change, Fleet},
    workspace::config,
};

const RECONNECT: Duration = Duration::from_secs(1);

pub(crate) type Agent = McpAgentServiceClient<Connection>;

fn agent_on(connection: Connection) -> Agent {
    Agent::new(connection).max_decoding_message_size(64 << 20)
}

pub(crate) fn from_agent(node: &NodeName, status: Status) -> Error {
    let message = dial::describe(&status);
    let message = if dial::is_link_failure(&status) { format!("{node}: {message}") } else { message };
    Error::Refused { code: status.code(), message }
}

/// A node's latest snapshot and the address that it came from, or why there is none.
type Word = Result<(v1::FleetUpdate, Address)>;

pub(crate) struct DirectWatch {
    nodes: Vec<NodeEntry>,
    words: mpsc::Receiver<(NodeName, Word)>,
    /// What each said last, and whether that still holds.
    known: BTreeMap<NodeName, (v1::FleetUpdate, Option<Error>)>,
    _watchers: JoinSet<()>,
}

impl DirectWatch {
    /// The first waits for every node to answer or fail.
    pub async fn next(&mut self) -> Result<Fleet> {
        while let Some((name, word)) = self.words.recv().await {
            let (last, failure) = self.known.entry(name).or_default();
            *failure = word.as_ref().err().cloned();
            if let Ok((mut update, address)) = word {
                update.nodes.iter_mut().for_each(|node| node.address = address.to_string());
                *last = update;
            }
            if self.known.len() == self.nodes.len() {
                break;
            }
        }
        let failures: Vec<_> =
            self.known.values().filter_map(|(_, failure)| Some(failure.as_ref()?.to_string())).collect();
        let start = self
            .known
            .values()
            .filter(|(_, failure)| failure.is_none())
            .find_map(|(update, _)| update.snapshot_start.as_ref());
        let mut fleet = Fleet::starting(
            start.ok_or_else(|| Error::Local(format!("no node answers: {}", failures.join("; "))))?,
        );
        // The snapshot that this came from may be old, so its clock says nothing of now.
        fleet.clock_offset = Default::default();
        for (entry, (update, failure)) in
            self.nodes.iter().filter_map(|entry| Some((entry, self.known.get(&entry.name)?)))
        {
            let mut rows = crate::model::fleet::Rows::from(
                failure.as_ref().map_or_else(|| update.clone(), |why| stale(entry, update, why)),
            );
            for service in &mut rows.services {
                service
                    .placements
                    .extend(fleet.services.remove(&service.name).into_iter().flat_map(|it| it.placements));
            }
            fleet.apply(Change::Rows(rows));
        }
        Ok(fleet)
    }
}

fn stale(entry: &NodeEntry, last: &v1::FleetUpdate, why: &Error) -> v1::FleetUpdate {
    let mut update = last.clone();
    let unheard = || v1::NodeInfo {
        name: entry.name.to_string(),
        role: entry.role.to_string(),
        address: entry.address.to_string(),
        ..Default::default()
    };
    let node = v1::NodeInfo {
        status: NodeStatus::Unhealthy.to_string(),
        problem: why.to_string(),
        problems: Vec::new(),
        ..update.nodes.pop().unwrap_or_else(unheard)
    };
    for placement in update.services.iter_mut().flat_map(|service| &mut service.placements) {
        (placement.stale, placement.seen_at) = (true, node.last_heartbeat.clone());
    }
    update.routes.iter_mut().for_each(|routes| routes.stale = true);
    v1::FleetUpdate { nodes: vec![node], ..update }
}

impl Client {
    fn nodes_file(&self) -> anyhow::Result<PathBuf> {
        let master = spec::digest(or_empty(self.config().master.address.as_ref()).as_bytes());
        Ok(config::state_folder()?.join(format!("nodes-{master}.json")))
    }

    /// Keeps the master's list of nodes for the day that it is down. Failing to is not worth a word.
    pub(crate) fn remember_nodes(&self, nodes: &[v1::NodeInfo]) {
        let entry = |node: &v1::NodeInfo| {
            let mut addresses = node.addresses.iter().filter_map(|address| address.parse().ok());
            Some(NodeEntry {
                name: node.name.parse().ok()?,
                role: node.role.parse().ok()?,
                address: addresses.next()?,
                addresses: addresses.collect(),
            })
        };
        let remember = || {
            let (file, listed) =
                (self.nodes_file()?, serde_json::to_string(&Vec::from_iter(nodes.iter().filter_map(entry)))?);
            if nodes.is_empty() || files::read_text(&file).is_ok_and(|known| known == listed) {
                return Ok(());
            }
            files::write_atomically(&file, listed, files::PUBLIC)
        };
        let _ = remember();
    }

    /// `[[nodes]]`, and then the others that the master listed last. With `only`, that one.
    pub(crate) fn known_nodes(&self, only: Option<&NodeName>) -> Result<Vec<NodeEntry>> {
        let remembered =
            || serde_json::from_str::<Vec<NodeEntry>>(&files::read_text(&self.nodes_file().ok()?).ok()?).ok();
        let mut nodes = BTreeMap::new();
        nodes.extend(
            remembered()
                .into_iter()
                .flatten()
                .chain(self.config().nodes.clone())
                .map(|node| (node.name.clone(), node)),
        );
        let near = only.and_then(|only| nearest(only.as_str(), nodes.keys().map(NodeName::as_str)));
        let hint = near.map(|near| format!("did you mean {near:?}? If not, ")).unwrap_or_default();
        nodes.retain(|name, _| only.is_none_or(|only| only == name));
        let (what, file) =
            (only.map_or("no node is".into(), |node| format!("{node} is not")), self.config().file.display());
        let nodes = Some(Vec::from_iter(nodes.into_values())).filter(|nodes| !nodes.is_empty());
        Ok(nodes.with_context(|| {
            format!("{what} known here; {hint}add [[nodes]] with name and address to {file}")
        })?)
    }

    async fn dial_node(&self, entry: &NodeEntry) -> Result<(Connection, Address)> {
        let (roots, bearer) = self.credentials()?;
        let dialled = Peer::node(&entry.name, entry.all_addresses(), roots).dial(bearer).await;
        Ok(dialled.with_context(|| format!("cannot reach {} at {}", entry.name, entry.address))?)
    }

    pub(crate) async fn agent(&self, node: &NodeName) -> Result<Agent> {
        Ok(agent_on(self.node_link(node).await?))
    }

    pub(crate) async fn node_link(&self, node: &NodeName) -> Result<Connection> {
        let entry = self.known_nodes(Some(node))?.pop().context("no such node")?;
        Ok(self.dial_node(&entry).await?.0)
    }

    /// For a call that names its node, and that the master passes on.
    pub(crate) async fn way_to(&self, node: &NodeName) -> Result<Connection> {
        if self.config().direct { self.node_link(node).await } else { Ok(self.link().await?.0) }
    }

    /// How such a call failed.
    pub(crate) fn failed_on(&self, node: &NodeName, status: Status) -> Error {
        if self.config().direct { from_agent(node, status) } else { self.failed(status) }
    }

    /// With a connection of its own, on which a stalled transfer holds up nothing else.
    pub(crate) fn apart(&self) -> Self {
        Self::new(self.config().clone())
    }

    pub(crate) fn watch_directly(&self) -> Result<DirectWatch> {
        let nodes = self.known_nodes(self.config().only_node.as_ref())?;
        let ((sender, words), mut watchers) = (mpsc::channel(nodes.len()), JoinSet::new());
        for entry in nodes.clone() {
            let (client, sender) = (self.clone(), sender.clone());
            watchers.spawn(async move {
                loop {
                    let Err(error) = client.relay_node(&entry, &sender).await;
                    let _ = sender.send((entry.name.clone(), Err(error))).await;
                    tokio::time::sleep(RECONNECT).await;
                }
            });
        }
        Ok(DirectWatch { nodes, words, known: BTreeMap::new(), _watchers: watchers })
    }

    async fn relay_node(
        &self,
        entry: &NodeEntry,
        to: &mpsc::Sender<(NodeName, Word)>,
    ) -> Result<std::convert::Infallible> {
        let (name, (connection, address)) = (&entry.name, self.dial_node(entry).await?);
        let mut updates = agent_on(connection)
            .watch_fleet(v1::WatchFleetRequest {})
            .await
            .map_err(|status| from_agent(name, status))?
            .into_inner();
        loop {
            let update = updates.message().await.map_err(|status| from_agent(name, status))?;
            let _ = to
                .send((
                    name.clone(),
                    Ok((update.with_context(|| format!("{name} hung up"))?, address.clone())),
                ))
                .await;
        }
    }

    /// The one that has the service, else the one that is named for it, else the only one there is.
    pub(crate) async fn node_for(&self, service: &str, pinned: &str) -> Result<NodeName> {
        if let Some(node) = &self.config().only_node {
            return Ok(node.clone());
        }
        let fleet = self.fleet().await?;
        let placed = Vec::from_iter(
            fleet.services.get(service).into_iter().flat_map(|it| &it.placements).map(|it| it.node.clone()),
        );
        let only = fleet.nodes.keys().next().filter(|_| fleet.nodes.len() == 1).cloned();
        let message = match &placed[..] {
            [node] => return Ok(node.clone()),
            [] => match pinned.parse().ok().or(only) {
                Some(node) => return Ok(node),
                None => format!("no node that answers has {service}; name one with -n NODE"),
            },
            _ => format!("{service} is on several nodes; name one with -n NODE"),
        };
        Err(Error::Refused { code: Code::FailedPrecondition, message })
    }

    /// An agent says nothing until it has finished, so there are no steps on the way.
    pub(crate) async fn perform_directly(
        &self,
        request: SubmitOperationRequest,
        progress: &mut impl FnMut(&Operation),
    ) -> Result<Operation> {
        let kind = request.kind();
        let SubmitOperationRequest { service: name, component, spec, pull, node, containers, .. } = request;
        if kind == OperationKind::Deploy && spec.is_none() {
            return Err(Error::Refused {
                code: Code::NotFound,
                message: "with no master there is no stored revision".into(),
            });
        }
        let node = match node.parse() {
            Ok(named) => named,
            Err(_) => self.node_for(&name, spec.as_ref().map_or("", |spec| &spec.node)).await?,
        };
        let mut agent = self.agent(&node).await?;
        let mut operation = Operation {
            kind: kind.into(),
            service: name.clone(),
            component: component.clone(),
            node: node.to_string(),
            started_at: Timestamp::now().to_string(),
            outcome: Outcome::Running.into(),
            ..Operation::default()
        };
        progress(&operation);
        let results = match kind {
            OperationKind::Deploy | OperationKind::Adopt => agent
                .deploy(v1::DeployRequest { service: spec, component, pull, containers })
                .await
                .map(|it| it.into_inner().results),
            OperationKind::Undeploy => agent
                .undeploy_service(v1::UndeployServiceRequest { name })
                .await
                .map(|it| it.into_inner().results),
            OperationKind::Stop => agent
                .stop_service(v1::StopServiceRequest { name, component })
                .await
                .map(|it| it.into_inner().results),
            OperationKind::Start => agent
                .start_service(v1::StartServiceRequest { name, component })
                .await
                .map(|it| it.into_inner().results),
            OperationKind::Restart => agent
                .restart_service(v1::RestartServiceRequest { name, component })
                .await
                .map(|it| it.into_inner().results),
            _ => Err(Status::unimplemented(format!("only the master can do a {kind}, and it is bypassed"))),
        };
        let failure =
            results.map_err(|status| from_agent(&node, status))?.into_iter().find(|result| !result.success);
        operation.set_outcome(if failure.is_some() { Outcome::Failed } else { Outcome::Ok });
        (operation.error, operation.finished_at) =
            (or_empty(failure.map(|it| it.error)), Timestamp::now().to_string());
        operation.record(Step::new(kind, None, operation.outcome(), &operation.error));
        progress(&operation);
        Ok(operation)
    }
}
