//! x
use crate::{desired::Write, master::Master};
use mcp_proto::names::{NodeName, ServiceName};
pub async fn carry_data(master: &Master, service: &ServiceName) {
    crate::operations::persist(master, service, |_, record| {
        let mut record = record.clone();
        if record.rollout.movement.is_none() {
            return Vec::new();
        }
        record.rollout.error = Some("moving data is not built yet".into());
        vec![Write::Operation(Box::new(record))]
    })
    .await;
}
pub async fn set_aside(_: &Master, _: &NodeName, _: &ServiceName) -> anyhow::Result<()> {
    Ok(())
}
