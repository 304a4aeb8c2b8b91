//! The threads that serve clients, one for each core. Each has a runtime of its own, and a connection stays on one
//! with the backend connections that it uses, so that no request has to wake another thread.

use std::{io, sync::Arc, thread};

use tokio::{
    net::TcpStream,
    runtime::{Builder, Handle},
    sync::oneshot,
};

pub struct Workers(Vec<Worker>);

struct Worker {
    runtime: Handle,
    /// Each of its connections holds a copy.
    load: Arc<()>,
}

/// Dropping it ends the threads, and their connections.
#[derive(Default)]
pub struct Threads(Vec<(oneshot::Sender<()>, thread::JoinHandle<()>)>);

impl Drop for Threads {
    fn drop(&mut self) {
        for (keep, thread) in self.0.drain(..) {
            drop(keep);
            let _ = thread.join();
        }
    }
}

impl Workers {
    pub fn start(count: usize) -> io::Result<(Self, Threads)> {
        let (mut workers, mut threads) = (Vec::new(), Threads::default());
        for _ in 0..count {
            let (logger, (keep, stopped)) =
                (tracing::dispatcher::get_default(Clone::clone), oneshot::channel());
            let runtime = Builder::new_current_thread().enable_all().build()?;
            workers.push(Worker { runtime: runtime.handle().clone(), load: Arc::default() });
            let work = move || {
                let _logging = tracing::dispatcher::set_default(&logger);
                let _ = runtime.block_on(stopped);
                // A name's lookup can't be cancelled, and must not hold up the end.
                runtime.shutdown_background();
            };
            threads.0.push((keep, thread::Builder::new().name("worker".into()).spawn(work)?));
        }
        Ok((Self(workers), threads))
    }

    /// Runs `serve` on the thread that has the fewest connections.
    pub fn serve<F>(&self, tcp: TcpStream, serve: impl FnOnce(TcpStream) -> F + Send + 'static)
    where
        F: Future<Output = ()> + Send,
    {
        let idlest = self.0.iter().min_by_key(|worker| Arc::strong_count(&worker.load));
        let Some((worker, tcp)) = idlest.zip(tcp.into_std().ok()) else { return };
        let load = worker.load.clone();
        worker.runtime.spawn(async move {
            if let Ok(tcp) = TcpStream::from_std(tcp) {
                serve(tcp).await;
            }
            drop(load);
        });
    }
}
