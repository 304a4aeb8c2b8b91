//! The fleet's masters, and what the loss of a machine would do.

use jiff::Timestamp;
use mcp_proto::{
    dial::Connection,
    names::NodeName,
    v1::{self, Fate, LossPlan, Outcome, ServiceLoss, mcp_cluster_service_client::McpClusterServiceClient},
};

use crate::{Client, Result, format::span};

impl Client {
    async fn cluster(&self) -> Result<McpClusterServiceClient<Connection>> {
        Ok(McpClusterServiceClient::new(self.link().await?.0))
    }

    pub async fn masters(&self) -> Result<v1::MasterList> {
        self.answer(self.cluster().await?.list_masters(v1::ListMastersRequest {}).await)
    }

    pub async fn add_master(&self, name: &NodeName, address: String) -> Result<v1::AddMasterResponse> {
        self.answer(
            self.cluster().await?.add_master(v1::AddMasterRequest { name: name.to_string(), address }).await,
        )
    }

    pub async fn remove_master(&self, name: &NodeName) -> Result<()> {
        let request = v1::RemoveMasterRequest { name: name.to_string() };
        self.answer(self.cluster().await?.remove_master(request).await).map(drop)
    }

    pub async fn plan_loss(&self, node: &NodeName) -> Result<LossPlan> {
        self.answer(self.cluster().await?.plan_loss(v1::PlanLossRequest { node: node.to_string() }).await)
    }
}

/// One thing that a loss would do, in words.
pub struct Consequence {
    pub outcome: Outcome,
    pub subject: String,
    pub text: String,
}

fn of_masters(plan: &LossPlan) -> (Outcome, String) {
    let LossPlan { masters, masters_left: left, master, .. } = plan;
    let stopped = "so nothing could be changed, failed over, snapshotted or renewed";
    match (*masters, plan.keeps_quorum) {
        (1, true) => (Outcome::Ok, "the master is on another machine".into()),
        (1, false) => (Outcome::Failed, format!("it has the only master, {stopped}")),
        (_, true) if master.is_empty() => {
            (Outcome::Ok, format!("it has none of the {masters}, which keep their quorum"))
        }
        (_, true) => (Outcome::Ok, format!("{left} of {masters} would be left, and keep their quorum")),
        (_, false) => {
            (Outcome::Failed, format!("{left} of {masters} would be left, with no quorum, {stopped}"))
        }
    }
}

fn of_service(loss: &ServiceLoss, after: &str, now: Timestamp) -> (Outcome, String) {
    let ServiceLoss { to, why, .. } = loss;
    let others = loss.other_nodes.join(", ");
    let (outcome, fate) = match loss.fate() {
        Fate::Survives if to.is_empty() => (Outcome::Ok, format!("goes on, on {others}")),
        Fate::Survives => {
            (Outcome::Ok, format!("goes on, on {others}, and gets a new copy on {to} after {after}"))
        }
        Fate::FailsOver => (Outcome::Warning, format!("is dark for {after}, and then fails over to {to}")),
        Fate::Dark => (Outcome::Failed, format!("goes dark, since {why}")),
    };
    let data = match loss.snapshot_at.parse() {
        _ if !loss.keeps_data => String::new(),
        Err(_) => ". Its data there has no snapshot".into(),
        Ok(_) if loss.snapshot_lost => {
            ". Its snapshots are on this machine alone, and would be lost too".into()
        }
        Ok(taken) => format!(". The data to restore is {} old", span(taken, now)),
    };
    (outcome, fate + &data)
}

/// The masters first, and then the worst. `now` is by the master's clock.
pub fn consequences(plan: &LossPlan, now: Timestamp) -> Vec<Consequence> {
    let after = mcp_proto::duration::Period::seconds(plan.failover_seconds.into()).to_string();
    let one = |subject: &str, (outcome, text)| Consequence { outcome, subject: subject.into(), text };
    let mut all =
        Vec::from_iter(plan.services.iter().map(|it| one(&it.service, of_service(it, &after, now))));
    for (subjects, outcome, text) in [
        (&plan.dark_names, Outcome::Failed, "goes dark, since this is its only edge"),
        (&plan.impaired_names, Outcome::Warning, "has another edge; take this one's address out of its DNS"),
        (&plan.cut_links, Outcome::Failed, "reach each other only through it"),
    ] {
        all.extend(subjects.iter().map(|subject| one(subject, (outcome, text.into()))));
    }
    all.sort_by_key(|it| std::cmp::Reverse(it.outcome));
    all.insert(0, one("masters", of_masters(plan)));
    all
}
