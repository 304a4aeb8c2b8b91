//! Running things. A container engine and supervised host processes keep the same contract. Neither
//! restarts anything by itself: that is the agent's job.

pub mod engine;
mod pidfd;
pub mod process;
mod signals;
pub mod tail;

use std::{collections::BTreeMap, convert::Infallible, fmt, net::IpAddr, path::PathBuf, time::Duration};

use anyhow::Result;
use futures_util::{future::BoxFuture, stream::BoxStream};
use ipnet::IpNet;
use jiff::Timestamp;
use mcp_proto::{
    names::{ComponentName, NodeName, ServiceName},
    pid::ProcessStat,
    size::Size,
    spec::{ComponentSpec, RuntimeKind},
    v1::{TerminalSize, exec_output::Output},
};
use tokio::io::AsyncWrite;

/// A process's log is kept within this size.
const LOG_BYTES: u64 = mcp_proto::spec::DEFAULT_LOG_SIZE.0;

/// Whose instances these are. Ownership is never read from a name.
#[derive(Debug, Clone)]
pub struct Owner {
    pub fleet: Option<NodeName>,
    pub node: NodeName,
}

impl Owner {
    /// The service's own.
    pub fn network_name(&self, service: &ServiceName) -> String {
        match &self.fleet {
            Some(fleet) => format!("{fleet}-{}-{service}", self.node),
            None => format!("mcp-{service}"),
        }
    }

    pub fn instance_name(&self, service: &ServiceName, component: &ComponentName) -> String {
        match &self.fleet {
            Some(fleet) => format!("{fleet}-{}-{service}-{component}", self.node),
            None => format!("{service}-{component}"),
        }
    }
}

/// What an instance is for. It is kept in the runtime, as a label.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Purpose {
    #[default]
    Service,
    /// Of a scheduled component, by its number.
    Run(u64),
    /// By a number that is chosen at random.
    OneOff(u64),
    /// It is never started, and only fills a new volume.
    Seeding,
}

/// Everything needed to create an instance. It holds secrets, so it has no printable form.
#[derive(Clone)]
pub struct Launch {
    pub service: ServiceName,
    pub name: String,
    pub fingerprint: String,
    /// With its network, its mounts' real paths, its secrets, and the ports and variables that its routes add.
    pub spec: ComponentSpec,
    pub data_folder: PathBuf,
    /// For a container. None: the engine's choice.
    pub name_servers: Vec<IpAddr>,
    /// For a container: the fleet's, on the host.
    pub root_certificate: Option<PathBuf>,
    /// For a container: the image to run, whatever its tag names now.
    pub image_id: Option<String>,
    /// For a container: the last byte of its address, where the engine would not keep that the same.
    pub host_number: Option<u8>,
    /// For a container: where it reaches its node.
    pub node_address: Option<IpAddr>,
    pub purpose: Purpose,
}

impl Launch {
    /// Of the spec as it stands, with nothing of a node's added.
    pub fn bare(service: ServiceName, name: String, spec: ComponentSpec) -> Self {
        Self {
            service,
            name,
            spec,
            fingerprint: String::new(),
            data_folder: PathBuf::new(),
            name_servers: Vec::new(),
            root_certificate: None,
            image_id: None,
            host_number: None,
            node_address: None,
            purpose: Purpose::Service,
        }
    }

    /// For as long as another instance has the real one.
    pub fn passing_name(&self) -> String {
        format!("{}.{:06x}", self.name, fastrand::u32(..1 << 24))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct InstanceId(String);

impl From<String> for InstanceId {
    fn from(id: String) -> Self {
        Self(id)
    }
}

impl fmt::Display for InstanceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A container, or a process's folder. It can be started many times, and keeps its log throughout.
#[derive(Debug, Clone, PartialEq)]
pub struct Instance {
    pub id: InstanceId,
    pub runtime: RuntimeKind,
    pub name: String,
    pub component: ComponentName,
    pub fingerprint: String,
    /// Empty for a process.
    pub image_id: String,
    pub purpose: Purpose,
    pub phase: Phase,
    /// Of its last run, if that is known.
    pub ended_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Created,
    Running { since: Timestamp },
    Paused,
    Exited(Exit),
}

/// How an instance ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    /// Death by a signal is 128 plus its number.
    Status(i32),
    OutOfMemory {
        limit: Option<Size>,
    },
    Unseen,
}

impl Exit {
    const KILLED: i32 = 128 + 9;

    /// A negative status is one that was lost.
    pub fn of_status(status: i32) -> Self {
        if status < 0 { Self::Unseen } else { Self::Status(status) }
    }

    pub fn status(self) -> i32 {
        match self {
            Self::Status(status) => status,
            Self::OutOfMemory { .. } => Self::KILLED,
            Self::Unseen => -1,
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(status @ 129..=159) => write!(f, "killed by signal {}", status - 128),
            Self::Status(status) => write!(f, "exited with status {status}"),
            Self::OutOfMemory { limit: Some(limit) } => write!(f, "ran out of memory (its limit is {limit})"),
            Self::OutOfMemory { limit: None } => {
                f.write_str("ran out of memory (it has no limit of its own)")
            }
            Self::Unseen => f.write_str("ended unseen"),
        }
    }
}

impl Phase {
    pub fn is_alive(self) -> bool {
        matches!(self, Self::Running { .. } | Self::Paused)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    /// Since it was started.
    pub cpu: Duration,
    pub memory_bytes: u64,
}

impl From<ProcessStat> for Usage {
    fn from(stat: ProcessStat) -> Self {
        Self {
            cpu: Duration::from_millis(stat.cpu_ticks * 1000 / rustix::param::clock_ticks_per_second()),
            memory_bytes: stat.resident_pages * rustix::param::page_size() as u64,
        }
    }
}

impl std::ops::AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.cpu += other.cpu;
        self.memory_bytes += other.memory_bytes;
    }
}

/// A reason to look again.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Notice {
    /// Watching has begun. Anything may have changed before.
    Watching,
    Changed(ServiceName),
}

/// To be run inside an instance.
pub struct Command {
    pub cmd: Vec<String>,
    pub terminal: Option<TerminalSize>,
    /// `$TERM`.
    pub term: Option<String>,
}

/// A running command. Dropping its output hangs up on it.
pub struct Session {
    pub input: Box<dyn AsyncWrite + Send + Unpin>,
    /// Its exit code comes last.
    pub output: BoxStream<'static, Result<Output>>,
    pub resize: Box<dyn Fn(TerminalSize) -> BoxFuture<'static, ()> + Send + Sync>,
}

#[tonic::async_trait]
pub trait Runtime: Send + Sync {
    /// Fails if it is plain already that it could not be started, as when something else has its name.
    async fn check(&self, launch: &Launch) -> Result<()>;

    async fn create(&self, launch: &Launch, name: &str) -> Result<InstanceId>;

    /// Before each start, for what the runtime does not keep with the instance.
    async fn prepare_start(&self, _: &InstanceId, _: &Launch) -> Result<()> {
        Ok(())
    }

    /// Does nothing if it is running.
    async fn start(&self, id: &InstanceId) -> Result<()>;

    /// Asks it to end, and kills it after `patience`. Does nothing if it is not running.
    async fn stop(&self, id: &InstanceId, patience: Duration) -> Result<()>;

    /// Kills it if need be. Does nothing if it is gone.
    async fn remove(&self, id: &InstanceId) -> Result<()>;

    /// Returns once none of its processes can run. Its sockets still take connections.
    async fn freeze(&self, id: &InstanceId) -> Result<()>;

    async fn is_frozen(&self, id: &InstanceId) -> Result<bool>;

    /// Does nothing unless it is frozen.
    async fn thaw(&self, id: &InstanceId) -> Result<()>;

    /// Of its first process, if it runs and that can be seen from here.
    async fn pid(&self, id: &InstanceId) -> Result<Option<u32>>;

    async fn rename(&self, id: &InstanceId, name: &str) -> Result<()>;

    /// `None` if it is gone.
    async fn inspect(&self, id: &InstanceId) -> Result<Option<Instance>>;

    async fn list(&self, service: &ServiceName) -> Result<Vec<Instance>>;

    /// Of those that can be measured. They are asked for together, since that costs far less.
    async fn usage(&self, ids: &[InstanceId]) -> BTreeMap<InstanceId, Usage>;

    async fn log(&self, id: &InstanceId, after: tail::Cursor) -> Result<Box<dyn tail::LogTail>>;

    async fn exec(&self, id: &InstanceId, command: Command) -> Result<Session>;

    /// Makes an instance and starts it, joined to its caller from its first byte. A container stays until it is removed.
    async fn run(&self, launch: &Launch, terminal: Option<TerminalSize>) -> Result<Session>;

    /// The networks in which its instances have addresses of their own.
    async fn networks(&self) -> Result<Vec<IpNet>>;

    /// Returns only when the runtime can no longer be watched.
    async fn watch(&self, notify: &(dyn Fn(Notice) + Sync)) -> Result<Infallible>;
}
