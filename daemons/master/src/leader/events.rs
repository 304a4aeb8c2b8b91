//! Storing what was observed, and what an earlier write could not.

use std::{convert::Infallible, time::Duration};

use tokio::time::sleep;
use tracing::warn;

use crate::{model::records::Write, state::Master};

const BATCH: usize = 500;
const RETRY: Duration = Duration::from_secs(2);

/// In batches, so that a storm of changes costs few writes.
pub async fn keep(master: &Master) -> Infallible {
    loop {
        let writes =
            master.observed_events(BATCH).await.into_iter().map(|(time, event)| Write::Event(time, event));
        if let Err(refusal) = master.commit(|_| Ok(((), writes.collect()))).await {
            warn!(error = refusal.message, "events were lost");
        }
        sleep(Duration::from_millis(50)).await;
    }
}

/// While the store refuses writes, tries it again, which also ends the alert about that.
pub async fn retry_store(master: &Master) -> Infallible {
    loop {
        master.wait_for(|fleet| fleet.store_error.is_some().then_some(())).await;
        sleep(RETRY).await;
        master.flush().await;
    }
}
