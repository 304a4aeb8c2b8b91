//! Taking the steps of `deploy/machine` as root, on this machine or over one SSH connection.

use std::{
    io::{self, IsTerminal},
    process::{Output, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, bail, ensure};
use mcp_proto::{
    prompt::{self, Typed},
    ssh::{self, Destination, Login},
};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::{Child, Command},
};

use crate::{output, progress};

const SCRIPT: &str =
    concat!(include_str!("../../../../deploy/apt-install"), include_str!("../../../../deploy/machine"));
const CHUNK: usize = 1 << 20;
const SSH_FAILED: i32 = 255;
const NOT_FOUND: Option<i32> = Some(127);

pub fn is_attended() -> bool {
    io::stdin().is_terminal()
}

/// Reads a line from the terminal, unseen.
pub fn ask_secret(question: &str) -> Result<Vec<u8>> {
    match prompt::read(question)? {
        Typed::Line(line) => Ok([&line[..], b"\n"].concat()),
        Typed::SeveralLines => bail!("that is more than one line; nothing was changed"),
        Typed::Abandoned => bail!("nothing was changed"),
    }
}

/// What a step has told, each line under a name.
#[derive(Default)]
pub struct Told(Vec<(String, String)>);

impl Told {
    /// A login's own scripts may print other lines.
    pub fn read(output: &str) -> Self {
        let lines = output.lines().filter_map(|line| line.split_once("mcp: ")?.1.split_once(' '));
        Self(lines.map(|(name, text)| (name.into(), text.into())).collect())
    }

    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |(it, _)| it == name).map(|(_, text)| text.as_str())
    }

    /// Empty if nothing was told.
    pub fn text(&self, name: &str) -> String {
        Vec::from_iter(self.all(name)).join("\n").trim().into()
    }

    pub fn has(&self, name: &str) -> bool {
        self.all(name).next().is_some()
    }
}

/// It is made once, so that a password is asked for once. It ends when its input does, even if `mcp` is killed.
struct Connection {
    destination: Destination,
    login: Login,
    _master: Child,
    _folder: TempDir,
}

impl Connection {
    async fn open(destination: Destination, jump: Option<&Destination>) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let socket = folder.path().join("ssh");
        let mut options = vec!["-M".into(), format!("-S{}", socket.display()), "-oControlPersist=no".into()];
        options.extend(if is_attended() { Login::MayAsk } else { Login::Unattended }.options());
        options.extend(jump.map(|jump| format!("-J{jump}")));
        let mut command = destination.command(options);
        command.arg("echo mcp-is-in; cat >/dev/null");
        let mut master = piped(&mut command).spawn().map_err(ssh::cannot_run)?;
        let mut lines = BufReader::new(master.stdout.take().context("ssh has no output")?).split(b'\n');
        while let Some(line) = lines.next_segment().await? {
            if line.trim_ascii().ends_with(b"mcp-is-in") {
                return Ok(Self {
                    destination,
                    login: Login::Shared(socket),
                    _master: master,
                    _folder: folder,
                });
            }
        }
        let why = ssh::last_words(&master.wait_with_output().await?.stderr);
        bail!("cannot log in to {destination} ({why}); make sure that `ssh` gets in there")
    }
}

fn piped(command: &mut Command) -> &mut Command {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped())
}

pub struct Shell {
    /// What messages call the machine.
    pub label: String,
    connection: Option<Connection>,
    /// What precedes a command for it to run as root, and the line that this reads first.
    sudo: &'static str,
    password: Vec<u8>,
}

impl Shell {
    /// `None` is this machine.
    pub async fn open(destination: Option<Destination>, jump: Option<&Destination>) -> Result<Self> {
        let label = destination.as_ref().map_or("this machine", Destination::host).to_owned();
        let mut shell = Self { label, connection: None, sudo: "", password: Vec::new() };
        if let Some(destination) = destination {
            shell.connection = Some(Connection::open(destination, jump).await?);
        }
        shell.become_root().await?;
        Ok(shell)
    }

    async fn become_root(&mut self) -> Result<()> {
        let id = self.execute("id -u", b"", b"").await?.stdout;
        if String::from_utf8_lossy(&id).lines().last() == Some("0") {
            return Ok(());
        }
        let (label, fix) = (self.label.clone(), "log in as root, or as a user who may use sudo");
        // Without -k, a password that was typed earlier would do now, and run out midway.
        self.sudo = "sudo -k -n ";
        let tried = self.execute("true", b"", b"").await?;
        ensure!(tried.status.code() != NOT_FOUND, "{label} has no sudo; {fix}");
        if tried.status.success() {
            return Ok(());
        }
        ensure!(
            is_attended(),
            "sudo on {label} wants a password, and there is no terminal to ask on; {fix} without one"
        );
        (self.sudo, self.password) =
            ("sudo -k -S -p '' ", ask_secret(&format!("Password for sudo on {label}: "))?);
        let tried = self.execute("true", b"", b"").await?;
        ensure!(
            tried.status.success(),
            "sudo on {label} refuses ({}); {fix}",
            ssh::last_words(&tried.stderr)
        );
        Ok(())
    }

    pub fn destination(&self) -> Option<&Destination> {
        self.connection.as_ref().map(|it| &it.destination)
    }

    /// For tunnels to this machine, while the shell lasts.
    pub fn login(&self) -> Login {
        self.connection.as_ref().map(|it| it.login.clone()).unwrap_or_default()
    }

    /// The name or address that `ssh` really dials.
    pub async fn dialled_host(&self) -> Option<String> {
        let settings =
            self.destination()?.command(["-G".into()]).stdin(Stdio::null()).output().await.ok()?.stdout;
        String::from_utf8_lossy(&settings)
            .lines()
            .find_map(|line| line.strip_prefix("hostname "))
            .map(Into::into)
    }

    async fn execute(&self, line: &str, script: &[u8], input: &[u8]) -> Result<Output> {
        let mut command = match &self.connection {
            Some(Connection { destination, login, .. }) => destination.command(login.options()),
            None => {
                let mut local = Command::new("sh");
                local.arg("-c");
                local
            }
        };
        let mut child = piped(command.arg(format!("{}{line}", self.sudo))).spawn()?;
        let mut stdin = child.stdin.take().context("the shell has no input")?;
        let send = async move {
            stdin.write_all(&[&self.password, script].concat()).await?;
            let began = Instant::now();
            for (number, chunk) in input.chunks(CHUNK).enumerate() {
                let (done, total) = ((number * CHUNK) as u64, input.len() as u64);
                let rate = done.checked_div(began.elapsed().as_secs()).unwrap_or(0);
                progress::show((done > 0).then(|| format!("  {}", progress::amount(done, total, rate))));
                stdin.write_all(chunk).await?;
            }
            io::Result::Ok(())
        };
        // A command that stops reading says why by itself.
        let (_, output) = tokio::join!(send, child.wait_with_output());
        progress::clear();
        Ok(output?)
    }

    pub fn say(&self, doing: impl std::fmt::Display) {
        output::note(format_args!("{}: {doing}", self.label));
    }

    /// `step` is its name and its arguments, which no other user of the machine can see.
    pub async fn run(&self, step: &[&str]) -> Result<Told> {
        self.feed(step, b"").await
    }

    pub async fn feed(&self, step: &[&str], input: &[u8]) -> Result<Told> {
        // In braces, so that bash runs none of a line that was cut short.
        let script = format!("{SCRIPT}{{ main {}; }}\n", shlex::try_join(step.iter().copied())?);
        let Output { status, stdout, stderr } = self.execute("bash -s", script.as_bytes(), input).await?;
        let why = String::from_utf8_lossy(&stderr);
        let why = match (why.trim(), status.code()) {
            ("", Some(SSH_FAILED) | None) => "the connection was lost".into(),
            ("", Some(code)) => format!("the step {} ended with status {code}", step.first().unwrap_or(&"")),
            (why, _) => why.to_owned(),
        };
        ensure!(status.success(), "on {}: {why}", self.label);
        Ok(Told::read(&String::from_utf8_lossy(&stdout)))
    }
}
