//! The operations that the master begins by itself: replacing the copies of `failover` services whose nodes are lost,
//! and keeping those with `replicas = "all"` on the nodes that qualify.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use jiff::Timestamp;
use mcp_proto::names::{NodeName, ServiceName};
use tokio::time::{Instant, sleep};
use tracing::warn;

use crate::{
    agents::architectures,
    model::fleet::Fleet,
    plan::{self, Request},
    state::Master,
};

const CALLER: &str = "mcp-master";
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// So that one that keeps failing does not fill the timeline, or keep operators from the service.
const RETRY: Duration = Duration::from_secs(30);

pub async fn fail_over(master: &Master) -> Infallible {
    keep(master, |fleet| plan::stranded_copies(fleet, master.config.timeouts.failover), Request::Failover)
        .await
}

pub async fn spread(master: &Master) -> Infallible {
    keep(master, plan::spread::uneven, Request::Spread).await
}

async fn keep(
    master: &Master,
    due: impl Fn(&Fleet) -> Vec<(ServiceName, NodeName)>,
    request: fn(NodeName) -> Request,
) -> Infallible {
    let (mut tried, mut refusals) = (BTreeMap::new(), BTreeMap::new());
    loop {
        sleep(LOOK_EVERY).await;
        let copies = master.read(&due);
        tried.retain(|copy, when: &mut Instant| copies.contains(copy) && when.elapsed() < RETRY);
        refusals.retain(|copy, _| copies.contains(copy));
        for copy in copies {
            let (service, node) = copy.clone();
            if tried.contains_key(&copy) {
                continue;
            }
            let (request, target) = (request(node.clone()), service.clone().into());
            let intend = |fleet: &Fleet| plan::intend(fleet, &request, &target, Timestamp::now());
            architectures::learn(master, &Default::default(), intend).await;
            let begin = |fleet: &Fleet| Ok(plan::begin(fleet, intend(fleet)?, CALLER, Timestamp::now()));
            match master.commit(begin).await {
                Ok(_) => drop(tried.insert(copy, Instant::now())),
                Err(refusal) if refusals.insert(copy, refusal.clone()).as_ref() != Some(&refusal) => {
                    warn!(%service, %node, why = refusal.message, "cannot change its copies");
                }
                Err(_) => {}
            }
        }
    }
}
