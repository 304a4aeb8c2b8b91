//! Replacing the copies of `failover` services whose nodes are lost.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use jiff::Timestamp;
use tokio::time::{Instant, sleep};
use tracing::warn;

use crate::{
    model::fleet::Fleet,
    plan::{self, Request},
    state::Master,
};

const CALLER: &str = "mcp-master";
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// So that one that keeps failing does not fill the timeline, or keep operators from the service.
const RETRY: Duration = Duration::from_secs(30);

pub async fn keep(master: &Master) -> Infallible {
    let (mut tried, mut refusals) = (BTreeMap::new(), BTreeMap::new());
    loop {
        sleep(LOOK_EVERY).await;
        let stranded = master.read(|fleet| plan::stranded_copies(fleet, master.config.timeouts.failover));
        tried.retain(|copy, when: &mut Instant| stranded.contains(copy) && when.elapsed() < RETRY);
        refusals.retain(|copy, _| stranded.contains(copy));
        for copy in stranded {
            let (service, node) = copy.clone();
            if tried.contains_key(&copy) {
                continue;
            }
            let (request, target) = (Request::Failover(node.clone()), service.clone().into());
            let begin = |fleet: &Fleet| {
                let now = Timestamp::now();
                Ok(plan::begin(fleet, plan::intend(fleet, &request, &target, now)?, CALLER, now))
            };
            match master.commit(begin).await {
                Ok(_) => drop(tried.insert(copy, Instant::now())),
                Err(refusal) if refusals.insert(copy, refusal.clone()).as_ref() != Some(&refusal) => {
                    warn!(%service, %node, why = refusal.message, "cannot fail over");
                }
                Err(_) => {}
            }
        }
    }
}
