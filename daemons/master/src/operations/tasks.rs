//! Operations that change no placement, such as a snapshot. One that the master's end cuts short has failed.

use std::sync::Arc;

use jiff::Timestamp;
use mcp_chassis::stream::detached;
use mcp_proto::{
    names::{NodeName, ServiceName},
    v1::{Operation, OperationKind, Outcome, Step},
};
use tonic::Status;

use crate::{
    agents::pool,
    model::{
        fleet::Fleet,
        records::{OperationRecord, Write},
        rollout::Rollout,
    },
    operations,
    state::Master,
};

pub struct Task {
    pub master: Arc<Master>,
    pub service: ServiceName,
    pub node: NodeName,
}

impl Task {
    pub fn record(&self, step: Step) {
        self.master.observe(|fleet| fleet.record_step(&self.service, step));
    }
}

/// Stores the operation and returns it, while `work` goes on. `check` may refuse it, and says which node it
/// is on. `work` returns what it achieved, and is dropped if the operation is cancelled.
pub async fn begin<F>(
    master: &Arc<Master>,
    kind: OperationKind,
    service: ServiceName,
    caller: String,
    check: impl FnOnce(&Fleet) -> Result<NodeName, Status> + Send + 'static,
    work: impl FnOnce(Task) -> F + Send + 'static,
) -> Result<Operation, Status>
where
    F: Future<Output = anyhow::Result<String>> + Send + 'static,
{
    pool::until_all_tried(master).await;
    let master = master.clone();
    detached(async move {
        let decide = |fleet: &Fleet| {
            fleet.check_idle(&service)?;
            let node = check(fleet)?;
            let operation = fleet.new_operation(
                kind,
                &service.clone().into(),
                node.to_string(),
                &caller,
                Timestamp::now(),
            );
            let begun = OperationRecord { service: service.clone(), operation, rollout: Rollout::default() };
            Ok(((begun.clone(), node), vec![Write::Operation(Box::new(begun))]))
        };
        let (begun, node) = master.commit(decide).await?;
        let operation = begun.operation.clone();
        let working = work(Task { master: master.clone(), service: service.clone(), node });
        tokio::spawn(async move {
            let ended = tokio::select! {
            ended = working => ended,
            () = operations::until_cancelled(&master, &service) => Err(anyhow::anyhow!("it was cancelled")),
            };
            let (outcome, detail) = match ended {
                Ok(achieved) => (Outcome::Ok, achieved),
                Err(error) => (Outcome::Failed, format!("{error:#}")),
            };
            operations::persist(&master, &service, |_, record| {
                let mut record = record.clone();
                record.operation.record(Step::new(kind, None, outcome, &detail));
                vec![Write::Operation(Box::new(record))]
            })
            .await;
            operations::finish(&master, &service).await;
        });
        Ok(operation)
    })
    .await
}
