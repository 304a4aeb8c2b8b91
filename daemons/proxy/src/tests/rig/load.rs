//! Clients that never pause, and expect every request to succeed.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
};

use tokio::task::JoinSet;

use super::{H1, H2, Visitor, until, whole};

pub struct Load {
    clients: JoinSet<()>,
    answered: Arc<AtomicUsize>,
    is_over: Arc<AtomicBool>,
}

impl Load {
    /// Quick and slow requests, with and without a body, in both versions of HTTP.
    pub async fn start(visitor: &Visitor) -> Self {
        let mut load = Self { clients: JoinSet::new(), answered: Arc::default(), is_over: Arc::default() };
        for protocol in [H1, H2] {
            for (path, length) in [("/", 0), ("/", 3000), ("/slow", 0), ("/slow", 100_000)] {
                let mut http = visitor.http(protocol).await;
                let (answered, is_over) = (load.answered.clone(), load.is_over.clone());
                load.clients.spawn(async move {
                    while !is_over.load(SeqCst) {
                        let page = match length {
                            0 => http.get(path).await,
                            _ => http.post(path, whole(vec![b'x'; length])).await,
                        };
                        assert_eq!(page.saw("received"), [length.to_string()]);
                        answered.fetch_add(1, SeqCst);
                    }
                });
            }
        }
        load
    }

    /// Waits for some more answers.
    pub async fn goes_on(&mut self) {
        let enough = self.answered.load(SeqCst) + 16;
        until(async || {
            assert!(self.clients.try_join_next().is_none(), "a request failed");
            self.answered.load(SeqCst) >= enough
        })
        .await;
    }

    /// Gives the number of requests made.
    pub async fn end(self) -> usize {
        self.is_over.store(true, SeqCst);
        self.clients.join_all().await;
        self.answered.load(SeqCst)
    }
}
