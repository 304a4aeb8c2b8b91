//! Making the fleet match the services folder.

use anyhow::anyhow;
use futures_util::{StreamExt, stream};
use mcp_proto::{
    names::{NodeName, ServiceName},
    node::NodeStatus,
    v1::{Operation, OperationKind, Plan},
};
use tonic::Code;

use super::changes::Action;
use crate::{
    Client, Error, Result,
    model::survey::{Standing, Survey},
    workspace::config::OperatorConfig,
};

/// Each agent bounds its own deploys. This only keeps a huge folder within one connection's streams.
const AT_ONCE: usize = 64;

#[derive(Debug, Clone, Copy, Default)]
pub struct Options {
    /// Undeploy what is on record and has no file.
    pub prune: bool,
    /// Also overrule rollbacks, undeploys, other people's deploys and changes made with `--direct`.
    pub force: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Unchanged,
    Change(OperationKind),
    /// It differs, and is left so.
    Skipped,
    Invalid,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Item {
    pub service: ServiceName,
    pub verdict: Verdict,
    pub reason: String,
}

pub struct SyncPlan {
    pub survey: Survey,
    /// By name.
    pub items: Vec<Item>,
    /// Why nothing is removed though `prune` was asked for.
    pub prune_refusal: Option<String>,
}

pub enum News<'a> {
    Progress(&'a Operation),
    /// As [`Client::perform`] returns it.
    Ended(&'a Result<Operation>),
}

type Ruling = (Verdict, String);

fn change(kind: OperationKind, reason: impl Into<String>) -> Ruling {
    (Verdict::Change(kind), reason.into())
}

fn skip(reason: impl Into<String>) -> Ruling {
    (Verdict::Skipped, reason.into())
}

fn prune_refusal(survey: &Survey) -> Option<String> {
    let folder = survey.folder.path.display();
    if survey.folder.problems().next().is_some() {
        Some(format!("not all of {folder} is valid"))
    } else {
        survey.folder.definitions.is_empty().then(|| format!("there is no definition in {folder}"))
    }
}

/// What would make it match its file, whoever last changed it. `None`: it is nowhere, and not wanted.
fn wanted(standing: Standing, prune: bool) -> Option<Ruling> {
    let Some(definition) = standing.definition else {
        return match standing.has_file {
            true => Some((Verdict::Invalid, "its file is invalid".into())),
            false if !standing.is_deployed() => None,
            false if standing.is_unrecorded() => {
                Some(skip("it has no file, and the master has no record of it"))
            }
            false if prune => Some(change(OperationKind::Undeploy, "it has no file")),
            false => Some(skip("it has no file")),
        };
    };
    let stopped = standing.components().find(|component| !component.active);
    Some(match definition.active {
        false if !standing.is_active() => (Verdict::Unchanged, "inactive".into()),
        false if standing.is_unrecorded() => {
            skip("it runs though inactive, and the master has no record of it")
        }
        false => change(OperationKind::Stop, "its file says active = false"),
        true if !standing.is_deployed() => change(OperationKind::Deploy, "it was not deployed"),
        true if standing.is_unrecorded() => change(OperationKind::Deploy, "the master has no record of it"),
        true if standing.file_differs() => change(OperationKind::Deploy, "its file has changed"),
        true => match (standing.outdated_secrets(), stopped) {
            (Some(secrets), _) => change(OperationKind::Deploy, secrets),
            (None, Some(_)) => change(OperationKind::Start, "it is stopped"),
            (None, None) => (Verdict::Unchanged, String::new()),
        },
    })
}

/// Someone's last word on the service, which `kind` would undo.
fn last_word(standing: Standing, kind: OperationKind) -> Option<String> {
    let stopped = standing.components().find(|component| !component.active);
    match kind {
        OperationKind::Deploy if standing.record.is_some_and(|it| !it.deployed) => {
            Some("it was undeployed".into())
        }
        OperationKind::Deploy if standing.is_rolled_back() => Some("it was rolled back".into()),
        // A file can't say that one component is stopped, so it does not say otherwise either.
        OperationKind::Start if standing.is_active() => stopped.map(|it| format!("{} was stopped", it.name)),
        _ => None,
    }
}

fn overrule(standing: Standing, has_master: bool, force: bool, ruling: Ruling) -> Ruling {
    const DRIFTED: &str = "it was changed with --direct, or since the master's backup";
    // With no master, every change is a direct one.
    let has_drifted = standing.has_drifted() && has_master;
    let held = |word: &str| skip(format!("{word}; --force overrules that"));
    match ruling.0 {
        Verdict::Invalid | Verdict::Skipped => ruling,
        _ if has_drifted && !force => held(DRIFTED),
        // The master knows what it last asked for, and not what the node was given since.
        Verdict::Unchanged | Verdict::Change(OperationKind::Start) if has_drifted => {
            match standing.definition.is_some_and(|file| file.active) {
                true => change(OperationKind::Deploy, DRIFTED),
                false => ruling,
            }
        }
        Verdict::Change(kind) if !force => last_word(standing, kind).map_or(ruling, |word| held(&word)),
        Verdict::Change(_) | Verdict::Unchanged => ruling,
    }
}

/// With `--direct --node`, what belongs to another node is none of this sync's business.
fn is_elsewhere(standing: Standing, node: &NodeName) -> bool {
    if standing.is_deployed() {
        return standing.placements().all(|placement| placement.node != *node);
    }
    standing.definition.and_then(|file| file.spec.node.as_ref()).is_some_and(|pinned| pinned != node)
}

/// With no master, a service that is seen nowhere may be running on a node that is silent.
fn possible_twin(survey: &Survey, standing: Standing) -> Option<Ruling> {
    let is_unplaced = standing.definition.is_some_and(|file| file.active && file.spec.node.is_none());
    let silent = survey.fleet.nodes.values().find(|node| node.status != NodeStatus::Healthy)?;
    (!survey.has_master && is_unplaced && !standing.is_deployed())
        .then(|| skip(format!("it may be running on {}, which does not answer", silent.name)))
}

fn what_else_changes(plan: &Plan) -> Option<String> {
    let fields = plan.changes.iter().chain(&plan.route_changes);
    let fields =
        fields.map(|it| format!("{} {} has changed", it.component, it.field).trim_start().to_owned());
    let components = plan.components.iter().filter(|component| component.action != "keep");
    let components = components.map(|it| format!("a deploy would {} {}", it.action, it.name));
    fields.chain(components).next().filter(|_| !plan.empty)
}

impl Client {
    /// A file that differs may be one that knows nothing of someone else's deploy.
    async fn check_undoes(&self, standing: Standing<'_>, ruling: Ruling) -> Ruling {
        if ruling.0 != Verdict::Change(OperationKind::Deploy)
            || !self.has_master()
            || !standing.file_differs()
        {
            return ruling;
        }
        let undone = match self.plan(&Action::new(OperationKind::Deploy, standing.name.clone().into())).await
        {
            Ok(plan) => plan.undoes,
            // The deploy meets the same refusal, and explains it.
            Err(Error::Refused { code, .. }) if code != Code::Aborted => Vec::new(),
            Err(error) => {
                return skip(format!("its file was not compared with what was deployed since: {error}"));
            }
        };
        let Some(newest) = undone.first() else { return ruling };
        skip(format!("its file would undo {newest}; update the file, or --force overrules that"))
    }

    /// A tag that has moved on the node shows in no file, so the master is asked.
    async fn look_closer(&self, standing: Standing<'_>, ruling: Ruling) -> Ruling {
        let is_settled = standing.service.is_some_and(|it| it.running_operation().is_none())
            && standing.placements().all(|placement| !placement.stale);
        if ruling.0 != Verdict::Unchanged || !self.has_master() || !standing.is_active() || !is_settled {
            return ruling;
        }
        match self.plan(&Action::new(OperationKind::Deploy, standing.name.clone().into())).await {
            Ok(plan) => what_else_changes(&plan).map_or(ruling, |what| change(OperationKind::Deploy, what)),
            Err(error) => (Verdict::Unchanged, format!("its images were not compared: {error}")),
        }
    }

    /// Decides everything, and changes nothing.
    pub async fn plan_sync(&self, Options { prune, force }: Options) -> Result<SyncPlan> {
        let config = self.config();
        if prune && !self.has_master() && config.master.address.is_some() {
            return Err(anyhow!("--prune goes by the master's records; run it without --direct").into());
        }
        let survey = match &config.only_node {
            Some(node) => {
                let survey = Self::new(OperatorConfig { only_node: None, ..config.clone() }).survey().await?;
                survey.fleet.require_node(node).map(|()| survey)?
            }
            None => self.survey().await?,
        };
        let prune_refusal = prune_refusal(&survey).filter(|_| prune);
        let prune = prune && prune_refusal.is_none();
        let mut decisions = Vec::new();
        for standing in survey.standings() {
            if config.only_node.as_ref().is_some_and(|node| is_elsewhere(standing, node)) {
                continue;
            }
            let ruling =
                possible_twin(&survey, standing).filter(|_| !force).or_else(|| wanted(standing, prune));
            decisions.extend(ruling.map(|ruling| async move {
                let ruling = self.look_closer(standing, ruling).await;
                let ruling = overrule(standing, self.has_master(), force, ruling);
                let (verdict, reason) =
                    if force { ruling } else { self.check_undoes(standing, ruling).await };
                Item { service: standing.name.clone(), verdict, reason }
            }));
        }
        let items = stream::iter(decisions).buffered(AT_ONCE).collect().await;
        Ok(SyncPlan { survey, items, prune_refusal })
    }

    /// Makes the changes side by side. One that fails stops no other. Stops and removals come first, since
    /// they free ports and hostnames that the rest may need.
    pub async fn sync(&self, items: &[Item], tell: impl Fn(&Item, News)) {
        let (tell, mut freeing, mut taking) = (&tell, Vec::new(), Vec::new());
        for item in items {
            let Verdict::Change(kind) = item.verdict else { continue };
            let frees = matches!(kind, OperationKind::Stop | OperationKind::Undeploy);
            if frees { &mut freeing } else { &mut taking }.push(async move {
                let action = Action::new(kind, item.service.clone().into());
                let ending = self.perform(&action, |operation| tell(item, News::Progress(operation))).await;
                tell(item, News::Ended(&ending));
            });
        }
        for changes in [freeing, taking] {
            stream::iter(changes).buffer_unordered(AT_ONCE).count().await;
        }
    }
}
