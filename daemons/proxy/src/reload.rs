//! The one task that changes what is served: it takes tables, keeps the last on disk, and does the upkeep.
//! A caller that hangs up can therefore never leave a table half applied.

use std::{fs, io, os::fd::OwnedFd, path::PathBuf, sync::Arc};

use anyhow::Context;
use mcp_proto::{files, internal::ProxyStatus, store::ProxyTable};
use prost::Message;
use tokio::{
    net::UnixListener,
    sync::{mpsc, oneshot, watch},
    task::spawn_blocking,
    time::{Instant, MissedTickBehavior, interval},
};
use tracing::{info, warn};

use crate::{
    certificate::Reread,
    client::Shared,
    failure::Complaint,
    ports::Ports,
    succession::handover::Successor,
    table::{Purpose, Table},
};

/// Asks for the status, after serving `table` if there is one.
pub struct Call {
    pub table: Option<ProxyTable>,
    pub reply: oneshot::Sender<ProxyStatus>,
}

pub struct Reloader {
    shared: Arc<Shared>,
    pub ports: Ports,
    state_path: PathBuf,
    /// The table being served, encoded.
    table: Arc<[u8]>,
    is_saved: bool,
    save_failure: Complaint,
    started_unix_seconds: i64,
    /// The status less its counts.
    outline: watch::Sender<ProxyStatus>,
}

impl Reloader {
    pub fn new(state_path: PathBuf, shared: Shared) -> Self {
        let shared = Arc::new(shared);
        Self {
            ports: Ports::new(shared.clone()),
            shared,
            state_path,
            table: Arc::default(),
            is_saved: true,
            save_failure: Complaint::default(),
            started_unix_seconds: jiff::Timestamp::now().as_second(),
            outline: watch::Sender::default(),
        }
    }

    pub fn shared(&self) -> Arc<Shared> {
        self.shared.clone()
    }

    pub fn changes(&self) -> watch::Receiver<ProxyStatus> {
        self.outline.subscribe()
    }

    /// Serves `table`, or else the saved one, on `inherited` as far as they fit it.
    pub async fn start(&mut self, table: Option<ProxyTable>, inherited: Vec<OwnedFd>) -> anyhow::Result<()> {
        self.is_saved = table.is_none();
        self.ports.inherited = inherited.into_iter().map(Into::into).collect();
        self.serve(table.unwrap_or_else(|| self.saved_table())).await?;
        self.ports.inherited.clear();
        self.publish();
        Ok(())
    }

    /// Until another proxy has taken over.
    pub async fn run(
        &mut self,
        mut inbox: mpsc::Receiver<Call>,
        successors: UnixListener,
    ) -> anyhow::Result<()> {
        let (mut upkeep, mut successor) = (interval(self.shared.limits.upkeep_interval), None);
        upkeep.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Some(call) = inbox.recv() => {
                    if let Some(table) = call.table {
                        self.is_saved = false;
                        self.serve(table).await?;
                        self.save().await?;
                        self.publish();
                    }
                    let _ = call.reply.send(self.status());
                }
                Ok((stream, _)) = successors.accept(), if successor.is_none() => successor = Some(Successor::new(stream)),
                _ = upkeep.tick() => self.upkeep().await?,
            }
            if let Some(successor) =
                successor.take_if(|it| !self.shared.is_holding() || it.due <= Instant::now())
            {
                match async { successor.hand_over(&self.ports.copies()?, &self.table).await }.await {
                    Ok(()) => return Ok(()),
                    Err(error) => warn!(error = format!("{error:#}"), "a new proxy failed to take over"),
                }
            }
        }
    }

    fn saved_table(&self) -> ProxyTable {
        let read = fs::read(&self.state_path).and_then(|bytes| Ok(ProxyTable::decode(&*bytes)?));
        read.unwrap_or_else(|error| {
            let path = self.state_path.display();
            match error.kind() {
                io::ErrorKind::NotFound => info!(%path, "no saved table; waiting for the agent"),
                _ => warn!(%path, %error, "cannot read the saved table; waiting for the agent"),
            }
            ProxyTable::default()
        })
    }

    async fn serve(&mut self, wire: ProxyTable) -> anyhow::Result<()> {
        self.table = wire.encode_to_vec().into();
        let previous = self.shared.table.load_full();
        let build = move || {
            let table = Table::build(wire, &previous);
            table.refresh(Reread::Always);
            Arc::new(table)
        };
        let table = spawn_blocking(build).await.context("cannot build the table")?;
        if self.shared.swap(table.clone()).id != table.id {
            info!(table = ?table.id, "serving a new table");
        }
        self.ports.open_only(table.sockets()).await;
        Ok(())
    }

    /// A full disk must not keep traffic on a backend that is gone, so a failure only means another try.
    async fn save(&mut self) -> anyhow::Result<()> {
        if self.is_saved {
            return Ok(());
        }
        let (path, bytes) = (self.state_path.clone(), self.table.clone());
        let saved = spawn_blocking(move || files::write_atomically(&path, bytes, files::PRIVATE)).await?;
        self.is_saved = saved.is_ok();
        // Deeper causes name a temporary file, which is new each time.
        let failure = saved.err().map(|error| {
            let kind = error.downcast_ref().map_or(io::ErrorKind::Other, io::Error::kind);
            format!("{error}: {kind}")
        });
        if let Some(error) = self.save_failure.renew(failure) {
            warn!(error, "the table is served but would not survive a restart");
        }
        Ok(())
    }

    async fn upkeep(&mut self) -> anyhow::Result<()> {
        let table = self.shared.table.load_full();
        self.ports.open_only(table.sockets()).await;
        self.shared.stalls.sweep(&self.shared.limits);
        table.routes().for_each(|route| crate::web::hop::probe_route(route, &self.shared.limits));
        spawn_blocking(move || table.refresh(Reread::IfChanged)).await.context("cannot check the files")?;
        self.save().await?;
        self.publish();
        Ok(())
    }

    fn status(&self) -> ProxyStatus {
        let table = self.shared.table.load();
        let unbound = |purpose, address| self.ports.error(purpose, address);
        ProxyStatus {
            table_id: table.id.clone(),
            version: mcp_proto::VERSION.into(),
            started_unix_seconds: self.started_unix_seconds,
            total_connections: self.shared.accepted(),
            listeners: table.describe(unbound),
            dns_error: table.zone.error(|zone| {
                unbound(Purpose::DnsUdp, zone.address).or_else(|| unbound(Purpose::DnsTcp, zone.address))
            }),
            plain_error: table.plain.error(|plain| unbound(Purpose::Plain, plain.address)),
        }
    }

    fn publish(&self) {
        let mut outline = ProxyStatus { total_connections: 0, ..self.status() };
        for listener in &mut outline.listeners {
            listener.active_connections = 0;
            listener.failures.clear();
            for route in &mut listener.routes {
                route.served = 0;
                route.failures.clear();
            }
        }
        self.outline.send_if_modified(|published| {
            let changed = *published != outline;
            *published = outline;
            changed
        });
    }
}
