//! Replacing the copies of `failover` services whose nodes are lost.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};
use tracing::warn;

use crate::{operations, plan::Request, state::Master};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// So that one that keeps failing does not fill the timeline, or keep operators from the service.
const RETRY: Duration = Duration::from_secs(30);

pub async fn keep(master: &Arc<Master>) -> Infallible {
    let (mut tried, mut refusals) = (BTreeMap::new(), BTreeMap::new());
    loop {
        sleep(LOOK_EVERY).await;
        let stranded = master.read(|fleet| fleet.stranded_copies(master.config.timeouts.failover));
        tried.retain(|copy, when: &mut Instant| stranded.contains(copy) && when.elapsed() < RETRY);
        refusals.retain(|copy, _| stranded.contains(copy));
        for copy in stranded {
            let (service, node) = copy.clone();
            if tried.contains_key(&copy) {
                continue;
            }
            let request = (Request::Failover(node.clone()), service.clone().into());
            match operations::launch(master, "mcp-master".into(), move |_| Ok(request), None).await {
                Ok(_) => drop(tried.insert(copy, Instant::now())),
                Err(status)
                    if refusals.insert(copy, status.message().to_owned()).as_deref()
                        != Some(status.message()) =>
                {
                    warn!(%service, %node, why = status.message(), "cannot fail over");
                }
                Err(_) => {}
            }
        }
    }
}
