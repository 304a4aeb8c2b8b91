//! Deploy, undeploy, stop, start and restart.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use mcp_definition::Definition;
use mcp_proto::{
    files,
    names::{NodeName, ServiceName, Target, or_empty},
    v1::{
        CancelOperationRequest, Effect, FollowOperationRequest, NodeAction, Operation, OperationKind,
        Outcome, Plan, Step, SubmitOperationRequest,
    },
};
use tokio::{
    sync::{Mutex, MutexGuard},
    time::{Instant, sleep},
};
use tonic::Code;

use super::images::{Journal, Supply};
use crate::{
    Client, Error, Result,
    backend::Begun,
    workspace::{
        folder,
        settings::{self, Setting},
    },
};

/// Long enough for a master to restart, after which it carries on with the operation.
const RECONNECT_PATIENCE: Duration = Duration::from_secs(30);

/// A deploy holds this from asking where it will run until the master has accepted it. Another deploy in
/// between could change the answer, and its images would then be on the wrong node.
static PLACING: Mutex<()> = Mutex::const_new(());

#[derive(Debug, Clone, PartialEq)]
pub struct Action {
    pub kind: OperationKind,
    pub target: Target,
    /// The definition, if it is not the one in the services folder.
    pub file: Option<PathBuf>,
    pub pull: bool,
    /// For a deploy: changes to the definition, which are saved in its file if it takes effect.
    pub settings: Vec<Setting>,
    /// For a rollback. `None`: the one before.
    pub revision: Option<u64>,
    /// It is carried out only if it still does what the plan with this token said.
    pub plan_token: Option<String>,
}

impl Action {
    pub fn new(kind: OperationKind, target: Target) -> Self {
        Self { kind, target, file: None, pull: false, settings: Vec::new(), revision: None, plan_token: None }
    }

    fn edit(&self, text: &str) -> anyhow::Result<String> {
        let edited = settings::apply(text, self.target.component.as_ref(), &self.settings);
        edited.with_context(|| format!("cannot change {}", self.target))
    }

    fn edited(&self, file: &Path) -> Result<Definition> {
        let text = self.edit(&files::read_text(file)?)?;
        Definition::parse(file, &text).map_err(|invalid| {
            Error::Local(format!("nothing was changed, since that would not be valid: {invalid}"))
        })
    }

    /// What `active` should say in the definition once this has succeeded.
    fn leaves_active(&self) -> Option<bool> {
        match self.kind {
            _ if self.target.component.is_some() => None,
            OperationKind::Deploy
            | OperationKind::Rollback
            | OperationKind::Start
            | OperationKind::Restart => Some(true),
            OperationKind::Stop | OperationKind::Undeploy => Some(false),
            _ => None,
        }
    }
}

/// An action, as it is sent.
pub(super) struct Prepared {
    pub request: SubmitOperationRequest,
    /// The service's file, if it has one.
    file: Option<PathBuf>,
    /// For a deploy from a file.
    definition: Option<Definition>,
}

/// Tells this file from a copy of it elsewhere, which may not have had the same edits.
fn origin_of(file: &Path) -> String {
    let path = file.canonicalize().unwrap_or_else(|_| file.to_owned());
    format!("{}:{}", rustix::system::uname().nodename().to_string_lossy(), path.display())
}

fn chosen_nodes(plan: &Plan) -> BTreeSet<NodeName> {
    let chosen = plan.nodes.iter().filter(|node| node.action() == NodeAction::Run);
    chosen.filter_map(|node| node.name.parse().ok()).collect()
}

/// Whether they differ in nothing that new images on the nodes could explain.
fn agree(one: &Plan, other: &Plan) -> bool {
    let changes =
        |plan: &Plan| Vec::from_iter(plan.changes.iter().filter(|it| it.field != "image id").cloned());
    chosen_nodes(one) == chosen_nodes(other)
        && one.route_changes == other.route_changes
        && changes(one) == changes(other)
}

/// A refusal is left for the operation itself to meet, and to explain.
fn unless_refused<T>(answer: Result<T>) -> Result<Option<T>> {
    match answer {
        Err(Error::Refused { .. }) => Ok(None),
        other => other.map(Some),
    }
}

impl Client {
    pub(super) fn prepare(&self, action: &Action) -> Result<Prepared> {
        let service = &action.target.service;
        let usual = Some(self.folder().file(service)).filter(|file| file.symlink_metadata().is_ok());
        let file = action.file.clone().or(usual);
        let is_deploy = action.kind == OperationKind::Deploy;
        let definition = file.as_ref().filter(|_| is_deploy).map(|file| folder::load_as(file, service));
        let definition = definition.transpose().map_err(|invalid| Error::Local(invalid.to_string()))?;
        let definition = match definition.zip(file.as_ref()) {
            Some((_, file)) if !action.settings.is_empty() => Some(action.edited(file)?),
            loaded => loaded.map(|(definition, _)| definition),
        };
        let request = SubmitOperationRequest {
            kind: action.kind.into(),
            service: service.to_string(),
            component: or_empty(action.target.component.as_ref()),
            spec: definition.as_ref().map(|definition| (&definition.spec).into()),
            pull: action.pull,
            revision: action.revision.unwrap_or_default(),
            plan_token: or_empty(action.plan_token.as_ref()),
            origin: or_empty(file.as_ref().filter(|_| is_deploy).map(|file| origin_of(file))),
            ..SubmitOperationRequest::default()
        };
        Ok(Prepared { request, file, definition })
    }

    async fn provide_file(&self, action: &Action) -> Result<()> {
        if action.settings.is_empty() { Ok(()) } else { self.export_if_missing(&action.target.service).await }
    }

    /// A deploy with no file falls back on the stored revision, so a refusal names both.
    fn explain(&self, action: &Action, has_file: bool, error: Error) -> Error {
        match error {
            Error::Refused { code: code @ Code::NotFound, message, .. }
                if action.kind == OperationKind::Deploy && !has_file =>
            {
                let usual = self.folder().file(&action.target.service);
                Error::refused(code, format!("there is no {}, and {message}", usual.display()))
            }
            other => other,
        }
    }

    /// What a deploy or a rollback would do. It needs the master.
    pub async fn plan(&self, action: &Action) -> Result<Plan> {
        self.provide_file(action).await?;
        let Prepared { mut request, file, definition } = self.prepare(action)?;
        let supply = definition
            .as_ref()
            .and_then(|it| Supply::new(self, (&it.spec, Some(it)), &action.target, action.pull));
        let plan = self.plan_with(&mut request, supply.as_ref()).await;
        plan.map_err(|error| self.explain(action, file.is_some(), error))
    }

    /// This machine's engine is slow to ask, so the master is told of its images only if it needs to know.
    async fn plan_with(
        &self,
        request: &mut SubmitOperationRequest,
        supply: Option<&Supply<'_>>,
    ) -> Result<Plan> {
        let plan = self.plan_of(request.clone()).await?;
        if !plan.asks_local_images {
            return Ok(plan);
        }
        request.local_images =
            Some(if let Some(supply) = supply { supply.local_images().await } else { Default::default() });
        self.plan_of(request.clone()).await
    }

    async fn plan_of(&self, request: SubmitOperationRequest) -> Result<Plan> {
        let request = &SubmitOperationRequest { plan_token: String::new(), ..request };
        self.call_until_answered(|mut master| async move { master.plan_operation(request.clone()).await })
            .await
    }

    /// Gives the nodes that will run a deploy the images that only this machine has or can build. The outer
    /// error is a refusal, and the inner one a failed step.
    async fn supply(
        &self,
        action: &Action,
        request: &mut SubmitOperationRequest,
        definition: Option<&Definition>,
        journal: &mut Journal<impl FnMut(&Operation)>,
    ) -> Result<anyhow::Result<()>> {
        let service = &action.target.service;
        let stored = match definition {
            None if self.has_master() => unless_refused(self.stored_definition(service, None).await)?,
            _ => None,
        };
        let spec = definition.map(|it| &it.spec).or(stored.as_ref().map(|(spec, _)| spec));
        let supply = spec.and_then(|spec| Supply::new(self, (spec, definition), &action.target, action.pull));
        let (Some(spec), Some(supply)) = (spec, supply) else { return Ok(Ok(())) };
        if let Some(node) = self.backend().choose_node(service, spec.node.as_ref()).await? {
            request.node = node.to_string();
            return Ok(supply.provide(&node, journal).await.map(drop));
        }

        request.only_placement = action.plan_token.is_none();
        let Some(first) = unless_refused(self.plan_with(request, Some(&supply)).await)? else {
            return Ok(Ok(()));
        };
        if action.plan_token.as_ref().is_some_and(|token| *token != first.token) {
            return Ok(Ok(()));
        }
        let (mut plan, mut supplied) = (first.clone(), BTreeSet::new());
        loop {
            let mut took_time = false;
            for node in chosen_nodes(&plan).into_iter().filter(|node| supplied.insert(node.clone())) {
                match supply.provide(&node, journal).await {
                    Ok(did_something) => took_time |= did_something,
                    Err(error) => return Ok(Err(error)),
                }
            }
            if !took_time {
                return Ok(Ok(()));
            }
            // The fleet may have changed meanwhile, and the token covers the nodes' images.
            plan = self.plan_of(request.clone()).await?;
            if action.plan_token.is_some() {
                if !agree(&first, &plan) {
                    return Err(Error::PlanChanged(
                        "the fleet changed while images were sent; plan again".into(),
                    ));
                }
                request.plan_token = plan.token.clone();
            }
        }
    }

    /// Asks the service's running operation to put things back, and waits for it to end.
    pub async fn cancel(
        &self,
        service: &ServiceName,
        mut progress: impl FnMut(&Operation),
    ) -> Result<Operation> {
        let request = CancelOperationRequest { service: service.to_string() };
        let running = self.call(async move |mut master| master.cancel_operation(request).await).await?;
        self.follow(running.id, &mut progress).await
    }

    pub(crate) async fn submit(
        &self,
        request: SubmitOperationRequest,
        progress: &mut impl FnMut(&Operation),
    ) -> Result<Operation> {
        self.submit_in_turn(request, None, progress).await
    }

    async fn submit_in_turn(
        &self,
        request: SubmitOperationRequest,
        turn: Option<MutexGuard<'_, ()>>,
        progress: &mut impl FnMut(&Operation),
    ) -> Result<Operation> {
        let begun = self.backend().begin(request).await?;
        drop(turn);
        match begun {
            Begun::Stored(begun) => {
                progress(&begun);
                self.follow(begun.id, progress).await
            }
            Begun::Awaited(begun, end) => {
                progress(&begun);
                end.await.inspect(progress)
            }
        }
    }

    /// Carries out the action, showing `progress` each state of it. An error means that it was refused,
    /// or that its outcome is not known; an operation that failed is returned like one that succeeded.
    /// It is never sent twice. A deploy first builds and sends the images that its nodes can't get.
    pub async fn perform(&self, action: &Action, progress: impl FnMut(&Operation)) -> Result<Operation> {
        self.provide_file(action).await?;
        let Prepared { mut request, file, definition } = self.prepare(action)?;
        let SubmitOperationRequest { kind, service, component, .. } = request.clone();
        let mut journal =
            Journal::new(Operation { kind, service, component, ..Operation::default() }, progress);
        let mut turn = None;
        if action.kind == OperationKind::Deploy {
            turn = Some(PLACING.lock().await);
            if let Err(error) = self.supply(action, &mut request, definition.as_ref(), &mut journal).await? {
                return Ok(journal.fail(&error));
            }
        }
        let performed = self.submit_in_turn(request, turn, &mut |state| journal.tell(state)).await;
        let mut operation =
            journal.before(&performed.map_err(|error| self.explain(action, file.is_some(), error))?);

        let save = |file: &Path| {
            folder::rewrite(file, |text| action.edit(text))?;
            action.leaves_active().map_or(Ok(()), |active| folder::set_active(file, active))
        };
        let changes_file = !action.settings.is_empty() || action.leaves_active().is_some();
        if let Some(file) = file.filter(|_| changes_file && operation.effect() == Effect::Applied)
            && let Err(error) = save(&file)
        {
            let warning = format!("cannot bring {} up to date: {error:#}", file.display());
            operation.record(Step::new("definition", None, Outcome::Warning, warning));
            journal.tell(&operation);
        }
        Ok(operation)
    }

    pub(crate) async fn follow(&self, id: u64, progress: &mut impl FnMut(&Operation)) -> Result<Operation> {
        self.follow_while(id, &mut |operation| {
            progress(operation);
            true
        })
        .await
    }

    /// Returns the operation once it has ended, or `goes_on` returns false.
    pub(crate) async fn follow_while(
        &self,
        id: u64,
        goes_on: &mut impl FnMut(&Operation) -> bool,
    ) -> Result<Operation> {
        let mut lost_since = None;
        loop {
            let attempt = async {
                let request = FollowOperationRequest { id };
                let mut states =
                    self.call(async move |mut master| master.follow_operation(request).await).await?;
                while let Some(operation) = states.message().await.map_err(|status| self.failed(status))? {
                    lost_since = None;
                    if !goes_on(&operation) || !operation.is_running() {
                        return Ok(operation);
                    }
                }
                Err(self.hung_up())
            };
            let (address, why) = match attempt.await {
                Err(Error::Unreachable { address, why }) => (address, why),
                settled => return settled,
            };
            if lost_since.get_or_insert_with(Instant::now).elapsed() > RECONNECT_PATIENCE {
                let why =
                    format!("{why}; the operation was accepted, and `mcp events` will show how it ended");
                return Err(Error::Unreachable { address, why });
            }
            sleep(Duration::from_millis(250)).await;
        }
    }
}
