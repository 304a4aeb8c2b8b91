//! Deploy, undeploy, stop, start and restart.

use std::{path::PathBuf, time::Duration};

use mcp_proto::{
    names::{Target, or_empty},
    v1::{FollowOperationRequest, Operation, OperationKind, Outcome, Step, SubmitOperationRequest},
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
}

impl Action {
    pub fn new(kind: OperationKind, target: Target) -> Self {
        Self { kind, target, file: None, pull: false }
    }

    /// What `active` should say in the definition once this has succeeded.
    fn leaves_active(&self) -> Option<bool> {
        match self.kind {
            _ if self.target.component.is_some() => None,
            OperationKind::Deploy | OperationKind::Start | OperationKind::Restart => Some(true),
            OperationKind::Stop | OperationKind::Undeploy => Some(false),
            OperationKind::Unknown => None,
        }
    }
}

impl Client {
    /// Carries out the action, showing `progress` each state of it. An error means that it was refused,
    /// or that its outcome is not known; an operation that failed is returned like one that succeeded.
    /// It is never sent twice.
    pub async fn perform(&self, action: &Action, mut progress: impl FnMut(&Operation)) -> Result<Operation> {
        let service = &action.target.service;
        let usual = self.folder().file(service);
        let file = action.file.clone().or(Some(usual.clone()).filter(|file| file.symlink_metadata().is_ok()));
        let is_deploy = action.kind == OperationKind::Deploy;
        let definition = file.as_ref().filter(|_| is_deploy).map(|file| folder::load_as(file, service));
        let definition = definition.transpose().map_err(|invalid| Error::Local(invalid.to_string()))?;

        let request = SubmitOperationRequest {
            kind: action.kind.into(),
            service: service.to_string(),
            component: or_empty(action.target.component.as_ref()),
            spec: definition.map(|definition| (&definition.spec).into()),
            pull: action.pull,
        };
        let performed = async {
            if self.config().direct {
                return self.perform_directly(request, &mut progress).await;
            }
            let begun = self.call(async move |mut master| master.submit_operation(request).await).await?;
            progress(&begun);
            self.follow(begun.id, &mut progress).await
        };
        let mut operation = match performed.await {
            Err(Error::Refused { code: code @ Code::NotFound, message }) if is_deploy && file.is_none() => {
                return Err(Error::Refused {
                    code,
                    message: format!("there is no {}, and {message}", usual.display()),
                });
            }
            performed => performed?,
        };

        if let (Outcome::Ok, Some(file), Some(active)) = (operation.outcome(), file, action.leaves_active())
            && let Err(error) = folder::set_active(&file, active)
        {
            let warning = format!("cannot set active = {active}: {error:#}");
            operation.record(Step::new("definition", None, Outcome::Warning, warning));
            progress(&operation);
        }
        Ok(operation)
    }

    async fn follow(&self, id: u64, progress: &mut impl FnMut(&Operation)) -> Result<Operation> {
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
