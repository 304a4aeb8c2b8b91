//! Where a benchmark runs: its own network, with only loopback, its own processes and its own `/tmp`.
//! However it ends, the kernel ends what it started, and one folder holds all that it wrote.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use tokio::{
    io::AsyncReadExt,
    process::Command,
    signal::unix::{SignalKind, signal},
};

use crate::sampling::Size;

const PROGRAMS: [&str; 5] = ["mcp", "mcp-console", "mcp-master", "mcp-agent", "mcp-proxy"];

/// The shell stays as process 1, to reap the daemons that detach themselves. The testkit looks for MCP's
/// programs one folder above the running one.
const ENTER: &str = r#"set -e
ip link set lo up
mount --bind "$0" /tmp
for shared in /run /dev/shm /var/lib/containers /var/lib/cni; do
  [ ! -d $shared ] || mount -t tmpfs tmpfs $shared
done
cd /tmp
/tmp/bin/bench/mcp-bench --inside "$@"
exit"#;

/// A file in the sandbox.
pub fn file(name: impl AsRef<Path>) -> PathBuf {
    Path::new("/tmp").join(name)
}

pub fn write(name: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> Result<PathBuf> {
    let path = file(name);
    path.parent().into_iter().try_for_each(fs::create_dir_all)?;
    fs::write(&path, contents).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}

pub struct Sandbox(TempDir);

impl Sandbox {
    /// The programs are copied, so that a build in the meantime changes nothing.
    pub fn prepare(programs: &Path) -> Result<Self> {
        // On a disk: /tmp may be memory, where a database's syncs cost nothing.
        let folder = tempfile::Builder::new().prefix("mcp-bench-").tempdir_in("/var/tmp")?;
        let bin = folder.path().join("bin");
        fs::create_dir_all(bin.join("bench"))?;
        fs::copy(env::current_exe()?, bin.join("bench/mcp-bench"))?;
        for name in PROGRAMS {
            fs::copy(programs.join(name), bin.join(name))
                .with_context(|| format!("cannot take {name} from {}", programs.display()))?;
        }
        Ok(Self(folder))
    }

    /// Returns what the benchmark printed, or `None` if a signal asked for the end.
    pub async fn run(self, name: &str, size: &Size) -> Result<Option<String>> {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut hangup = signal(SignalKind::hangup())?;
        let mut child = Command::new("unshare")
            .args(["--net", "--pid", "--mount-proc", "--kill-child", "bash", "-c", ENTER])
            .arg(self.0.path())
            .arg(name)
            .args(size.arguments())
            .env_clear()
            .envs([("HOME", "/tmp"), ("LANG", "C.UTF-8")])
            .envs(env::var_os("PATH").map(|path| ("PATH", path)))
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot run unshare")?;
        let (mut stdout, mut output) = (child.stdout.take().context("it has no output")?, String::new());
        let has_ended = tokio::select! {
            read = stdout.read_to_string(&mut output) => read.is_ok(),
            _ = interrupt.recv() => false,
            _ = terminate.recv() => false,
            _ = hangup.recv() => false,
        };
        if !has_ended {
            child.kill().await?;
            // The pipe closes as the sandbox's processes die, and only then can their files be removed.
            stdout.read_to_string(&mut output).await?;
            return Ok(None);
        }
        let status = child.wait().await?;
        if !status.success() {
            self.show_logs();
        }
        ensure!(status.success(), "it ended with {status}");
        Ok(Some(output))
    }

    fn show_logs(&self) {
        for entry in fs::read_dir(self.0.path().join("logs")).into_iter().flatten().flatten() {
            let text = fs::read_to_string(entry.path()).unwrap_or_default();
            eprintln!("--- {}", entry.file_name().display());
            let earlier = text.lines().count().saturating_sub(5);
            text.lines().skip(earlier).for_each(|line| eprintln!("{line:.300}"));
        }
    }
}
