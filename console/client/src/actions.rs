//! Deploy, undeploy, stop, start and restart.

use std::{path::PathBuf, time::Duration};

use mcp_proto::{
    definition::Definition,
    names::{ServiceName, Target, or_empty},
    v1::{
        CancelOperationRequest, FollowOperationRequest, Operation, OperationKind, Outcome, Plan, Step,
        SubmitOperationRequest,
    },
};
use tokio::time::{Instant, sleep};
use tonic::Code;

use crate::{Client, Error, Result, folder};

/// Long enough for a master to restart, after which it carries on with the operation.
const RECONNECT_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, PartialEq)]
pub struct Action {
    pub kind: OperationKind,
    pub target: Target,
    /// The definition, if it is not the one in the services folder.
    pub file: Option<PathBuf>,
    pub pull: bool,
    /// For a rollback. `None`: the one before.
    pub revision: Option<u64>,
    /// It is carried out only if it still does what the plan with this token said.
    pub plan_token: Option<String>,
}

impl Action {
    pub fn new(kind: OperationKind, target: Target) -> Self {
        Self { kind, target, file: None, pull: false, revision: None, plan_token: None }
    }

    /// What `active` should say in the definition once this has succeeded.
    fn leaves_active(&self) -> Option<bool> {
        match self.kind {
            _ if self.target.component.is_some() => None,
            OperationKind::Deploy | OperationKind::Start | OperationKind::Restart => Some(true),
            OperationKind::Stop | OperationKind::Undeploy => Some(false),
            _ => None,
        }
    }
}

/// An action, as it is sent.
struct Prepared {
    request: SubmitOperationRequest,
    /// The service's file, if it has one.
    file: Option<PathBuf>,
    /// For a deploy from a file.
    definition: Option<Definition>,
}

impl Client {
    fn prepare(&self, action: &Action) -> Result<Prepared> {
        let service = &action.target.service;
        let usual = Some(self.folder().file(service)).filter(|file| file.symlink_metadata().is_ok());
        let file = action.file.clone().or(usual);
        let is_deploy = action.kind == OperationKind::Deploy;
        let definition = file.as_ref().filter(|_| is_deploy).map(|file| folder::load_as(file, service));
        let definition = definition.transpose().map_err(|invalid| Error::Local(invalid.to_string()))?;
        let request = SubmitOperationRequest {
            kind: action.kind.into(),
            service: service.to_string(),
            component: or_empty(action.target.component.as_ref()),
            spec: definition.as_ref().map(|definition| (&definition.spec).into()),
            pull: action.pull,
            revision: action.revision.unwrap_or_default(),
            plan_token: or_empty(action.plan_token.as_ref()),
            ..SubmitOperationRequest::default()
        };
        Ok(Prepared { request, file, definition })
    }

    /// A deploy with no file falls back on the stored revision, so a refusal names both.
    fn explain(&self, action: &Action, has_file: bool, error: Error) -> Error {
        match error {
            Error::Refused { code: code @ Code::NotFound, message }
                if action.kind == OperationKind::Deploy && !has_file =>
            {
                let usual = self.folder().file(&action.target.service);
                Error::Refused { code, message: format!("there is no {}, and {message}", usual.display()) }
            }
            other => other,
        }
    }

    /// What a deploy or a rollback would do. It needs the master.
    pub async fn plan(&self, action: &Action) -> Result<Plan> {
        let Prepared { request, file, .. } = self.prepare(action)?;
        let planned = self.call(async move |mut master| master.plan_operation(request).await).await;
        planned.map_err(|error| self.explain(action, file.is_some(), error))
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
        if self.config().direct {
            return self.perform_directly(request, progress).await;
        }
        let begun = self.call(async move |mut master| master.submit_operation(request).await).await?;
        progress(&begun);
        self.follow(begun.id, progress).await
    }

    /// Carries out the action, showing `progress` each state of it. An error means that it was refused,
    /// or that its outcome is not known; an operation that failed is returned like one that succeeded.
    /// It is never sent twice.
    pub async fn perform(&self, action: &Action, mut progress: impl FnMut(&Operation)) -> Result<Operation> {
        let Prepared { request, file, definition: _definition } = self.prepare(action)?;
        let performed = self.submit(request, &mut progress).await;
        let mut operation = performed.map_err(|error| self.explain(action, file.is_some(), error))?;

        if let (Outcome::Ok, Some(file), Some(active)) = (operation.outcome(), file, action.leaves_active())
            && let Err(error) = folder::set_active(&file, active)
        {
            let warning = format!("cannot set active = {active}: {error:#}");
            operation.record(Step::new("definition", None, Outcome::Warning, warning));
            progress(&operation);
        }
        Ok(operation)
    }

    pub(crate) async fn follow(&self, id: u64, progress: &mut impl FnMut(&Operation)) -> Result<Operation> {
        let mut lost_since = None;
        loop {
            let attempt = async {
                let request = FollowOperationRequest { id };
                let mut states =
                    self.call(async move |mut master| master.follow_operation(request).await).await?;
                while let Some(operation) = states.message().await.map_err(|status| self.failed(status))? {
                    lost_since = None;
                    progress(&operation);
                    if !operation.is_running() {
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
