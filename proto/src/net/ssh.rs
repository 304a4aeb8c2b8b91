//! Reaching a machine with the system's `ssh`, so that its configuration, agent and jump hosts work.

use std::{
    fmt, io,
    os::fd::OwnedFd,
    path::PathBuf,
    process::Stdio,
    str::FromStr,
    time::{Duration, Instant},
};

use tokio::{net::UnixStream, process::Command, time::timeout};

use crate::{BadValue, dial::Address};

/// Without these, `ssh` waits for minutes on a machine that has gone.
const LIVENESS: [&str; 3] = ["-oConnectTimeout=10", "-oServerAliveInterval=5", "-oServerAliveCountMax=6"];
/// A person's own settings for a host may be meant for logging in to it.
const PLAIN: [&str; 3] = ["-oRequestTTY=no", "-oRemoteCommand=none", "-oClearAllForwardings=yes"];
/// A failure that took longer was not for want of a password.
const QUICK_REFUSAL: Duration = Duration::from_secs(8);

/// `[USER@]HOST[:PORT]`. The host may be a name from ssh's configuration.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Destination {
    user: Option<String>,
    host: String,
    port: Option<u16>,
}

impl Destination {
    pub fn root_at(address: &Address) -> Self {
        Self { user: Some("root".into()), host: address.host(), port: None }
    }

    pub fn host(&self) -> &str {
        &self.host
    }

    /// The command, up to what is to be run there.
    pub fn command(&self, options: impl IntoIterator<Item = String>) -> Command {
        let mut command = Command::new("ssh");
        command.args(options).args(LIVENESS).args(PLAIN);
        command.args(self.user.iter().flat_map(|user| ["-l", user]));
        command.args(self.port.map(|port| format!("-p{port}")));
        command.args(["--", &self.host]).kill_on_drop(true);
        command
    }
}

impl FromStr for Destination {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        // ssh hands both to a shell in some of its settings.
        let is_plain = |word: &str, signs: &str| {
            word.starts_with(|it: char| it != '-')
                && word.chars().all(|it| it.is_alphanumeric() || signs.contains(it))
        };
        let parse = || {
            let whole = text.trim().trim_start_matches("ssh://");
            let (user, place) =
                whole.rsplit_once('@').map_or((None, whole), |(user, place)| (Some(user), place));
            let (host, port) = match place.rsplit_once(':') {
                Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
                    (host, Some(port.parse().ok()?))
                }
                _ => (place, None),
            };
            let host = host.trim_start_matches('[').trim_end_matches(']');
            (is_plain(host, "._-:") && user.is_none_or(|user| is_plain(user, "._-@"))).then(|| Self {
                user: user.map(Into::into),
                host: host.into(),
                port,
            })
        };
        parse().ok_or_else(|| {
            BadValue(format!("{text:?} is not a machine for ssh; write USER@HOST or USER@HOST:PORT"))
        })
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.user.iter().try_for_each(|user| write!(f, "{user}@"))?;
        match self.port {
            Some(port) if self.host.contains(':') => write!(f, "[{}]:{port}", self.host),
            Some(port) => write!(f, "{}:{port}", self.host),
            None => f.write_str(&self.host),
        }
    }
}

crate::serde_as_text!(Destination);

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Login {
    /// With a key or an agent. A full-screen program has no terminal to spare for a question.
    #[default]
    Unattended,
    /// If that fails, `ssh` may ask for a password, or about a new host key.
    MayAsk,
    /// Over the connection that has this control socket.
    Shared(PathBuf),
}

impl Login {
    pub fn options(&self) -> Vec<String> {
        match self {
            Self::Unattended => vec!["-oBatchMode=yes".into()],
            Self::MayAsk => Vec::new(),
            Self::Shared(socket) => {
                vec![format!("-S{}", socket.display()), "-oControlMaster=no".into(), "-oBatchMode=yes".into()]
            }
        }
    }
}

/// The end of what `ssh` wrote, where the cause is.
pub fn last_words(stderr: &[u8]) -> String {
    let text = String::from_utf8_lossy(stderr);
    let lines = Vec::from_iter(text.lines().map(str::trim).filter(|line| !line.is_empty()));
    lines[lines.len().saturating_sub(2)..].join("; ")
}

pub fn cannot_run(error: io::Error) -> io::Error {
    io::Error::other(format!("cannot run ssh ({error}); install OpenSSH's client"))
}

/// A way into the private network from outside it.
#[derive(Debug, Clone)]
pub struct Tunnel {
    pub destination: Destination,
    pub login: Login,
}

impl Tunnel {
    /// It asks no question.
    pub fn unattended(self) -> Self {
        Self { login: Login::Unattended, ..self }
    }

    pub fn patience(&self) -> Duration {
        Duration::from_secs(if self.login == Login::MayAsk { 120 } else { 20 })
    }

    /// Opens a stream to `address`, and hands it to `greet`. Only that shows whether `ssh` got through.
    pub async fn open<T, F>(&self, address: &Address, greet: impl Fn(UnixStream) -> F) -> io::Result<T>
    where
        F: Future<Output = io::Result<T>>,
    {
        if self.login != Login::MayAsk {
            return self.attempt(&self.login, address, &greet).await;
        }
        let began = Instant::now();
        match self.attempt(&Login::Unattended, address, &greet).await {
            Err(_) if began.elapsed() < QUICK_REFUSAL => self.attempt(&Login::MayAsk, address, &greet).await,
            outcome => outcome,
        }
    }

    async fn attempt<T, F>(
        &self,
        login: &Login,
        address: &Address,
        greet: &impl Fn(UnixStream) -> F,
    ) -> io::Result<T>
    where
        F: Future<Output = io::Result<T>>,
    {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        let mut command =
            self.destination.command(login.options().into_iter().chain([format!("-W{address}")]));
        command
            .stdin(OwnedFd::from(theirs.try_clone()?))
            .stdout(OwnedFd::from(theirs))
            .stderr(Stdio::piped());
        if *login != Login::MayAsk {
            // Out of the reach of Ctrl-C, after which a command may still have something to tell the master.
            command.process_group(0);
        }
        let mut ended = Box::pin(command.spawn().map_err(cannot_run)?.wait_with_output());
        // It holds the other end, which would hide that `ssh` has gone.
        drop(command);
        ours.set_nonblocking(true)?;
        let error = match greet(UnixStream::from_std(ours)?).await {
            Ok(greeted) => {
                tokio::spawn(ended);
                return Ok(greeted);
            }
            Err(error) => error,
        };
        match timeout(Duration::from_secs(1), &mut ended).await {
            Ok(Ok(output)) if !output.status.success() && !output.stderr.is_empty() => {
                Err(io::Error::other(format!("ssh {}: {}", self.destination, last_words(&output.stderr))))
            }
            _ => Err(error),
        }
    }
}

#[cfg(test)]
#[test]
fn a_destination_is_read_as_people_type_it_and_is_never_an_option_or_a_command() {
    let read = |text: &str| text.parse::<Destination>().ok().map(|it| it.to_string());
    for same in
        ["oak", "root@203.0.113.1", "ada@oak.example.net:2222", "root@2001:db8::1", "a@b.org@[::1]:22"]
    {
        assert_eq!(read(same).as_deref(), Some(same));
    }
    assert_eq!(read(" ssh://root@oak:22\n").as_deref(), Some("root@oak:22"));
    for bad in
        ["", "@oak", "root@", "-oProxyCommand=x", "-x@oak", "root@oak;id", "a b", "oak:port", "$(id)@oak"]
    {
        assert_eq!(read(bad), None, "{bad}");
    }
}
