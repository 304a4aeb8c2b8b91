//! Putting a DNS-01 proof into a zone, and taking it out again.

use std::{path::Path, process::Stdio, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use hickory_proto::{
    op::{Message, ResponseCode, update_message},
    rr::{
        Name, RData, Record, TSigner,
        rdata::{TXT, tsig::TsigAlgorithm},
    },
};
use jiff::Timestamp;
use mcp_proto::{dial::Address, files, names::Hostname, text};
use regex::Regex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    process::Command,
    time::timeout,
};
use tracing::warn;

use crate::config::AcmeDnsSection;

const PATIENCE: Duration = Duration::from_secs(60);
const DEFAULT_DELAY: Duration = Duration::from_secs(10);
const TTL: u32 = 30;
/// How far the two clocks may differ, in seconds, as RFC 8945 advises.
const FUDGE: u16 = 300;

impl AcmeDnsSection {
    pub fn delay(&self) -> Duration {
        self.delay.map_or(DEFAULT_DELAY, |delay| delay.0)
    }
}

#[derive(Clone, Copy)]
enum Step {
    Present,
    Cleanup,
}

#[derive(Clone)]
pub enum Updater {
    Rfc2136(Address, TSigner),
    Command(String, Vec<String>),
}

/// From a file as `tsig-keygen` writes it.
fn read_key(path: &Path) -> Result<TSigner> {
    let file = files::read_text(path)?;
    let field = |name: &str| {
        let found = Regex::new(&format!(r#"(?m)(?:^|[{{;])\s*{name}\s+"?([^"\s;{{]+)"#))?.captures(&file);
        let value = found.and_then(|found| found.get(1)).map(|value| value.as_str());
        value.with_context(|| format!("it has no `{name}`; make it with `tsig-keygen NAME`"))
    };
    let read = || {
        let name = Name::from_ascii(field("key")?)?;
        let algorithm = TsigAlgorithm::from_name(Name::from_ascii(field("algorithm")?.to_ascii_lowercase())?);
        let secret = BASE64_STANDARD.decode(field("secret")?).ok().context("its `secret` is not base64")?;
        TSigner::new(secret, algorithm, name, FUDGE)
            .ok()
            .context("its `algorithm` must be hmac-sha256, hmac-sha384 or hmac-sha512")
    };
    read().with_context(|| format!("cannot use the key in {}", path.display()))
}

impl Updater {
    pub fn of(section: &AcmeDnsSection) -> Result<Self> {
        ensure!(!section.zones.is_empty(), "[acme.dns] zones is empty; name one, such as \"example.net\"");
        match (&section.server, &section.key_path, section.command.split_first()) {
            (Some(server), Some(key), None) => {
                let server = server.parse().or_else(|_| format!("{server}:53").parse::<Address>());
                Ok(Self::Rfc2136(server.context("[acme.dns] server is not an address")?, read_key(key)?))
            }
            (None, None, Some((program, arguments))) => Ok(Self::Command(program.clone(), arguments.into())),
            _ => bail!("[acme.dns] takes either `server` and `key_path`, or `command`"),
        }
    }
}

#[derive(Clone)]
struct Txt {
    updater: Updater,
    zone: String,
    /// With its final dot.
    name: String,
    value: String,
}

/// A record that is in the zone for as long as this is kept.
pub struct Proof(Txt);

impl Proof {
    pub async fn present(
        updater: Updater,
        zone: &Hostname,
        hostname: &Hostname,
        value: String,
    ) -> Result<Self> {
        let name = format!("_acme-challenge.{}.", hostname.as_str().trim_start_matches("*."));
        let proof = Self(Txt { updater, zone: format!("{zone}."), name, value });
        proof
            .0
            .apply(Step::Present)
            .await
            .with_context(|| format!("cannot add the record {}", proof.0.name))?;
        Ok(proof)
    }
}

impl Drop for Proof {
    fn drop(&mut self) {
        let record = self.0.clone();
        tokio::spawn(async move {
            if let Err(error) = record.apply(Step::Cleanup).await {
                warn!(record = record.name, error = format!("{error:#}"), "cannot remove a DNS-01 proof");
            }
        });
    }
}

impl Txt {
    async fn apply(&self, step: Step) -> Result<()> {
        let applying = async {
            match &self.updater {
                Updater::Rfc2136(server, key) => {
                    self.update(step, server, key).await.with_context(|| format!("at {server}"))
                }
                Updater::Command(program, arguments) => self.run(step, program, arguments).await,
            }
        };
        timeout(PATIENCE, applying).await.context("it took over a minute")?
    }

    /// It touches only its own value, since another node may be proving the same name.
    async fn update(&self, step: Step, server: &Address, key: &TSigner) -> Result<()> {
        let data = RData::TXT(TXT::try_new([self.value.as_bytes()].into_iter())?);
        let (record, zone) =
            (Record::from_rdata(Name::from_ascii(&self.name)?, TTL, data), Name::from_ascii(&self.zone)?);
        let mut update = match step {
            Step::Present => update_message::append(record.into(), zone, false, false),
            Step::Cleanup => update_message::delete_by_rdata(record.into(), zone, false),
        };
        update.finalize(key, Timestamp::now().as_second().unsigned_abs())?;
        let (update, mut tcp) = (update.to_vec()?, TcpStream::connect((&*server.host(), server.port)).await?);
        tcp.write_all(&[&u16::try_from(update.len())?.to_be_bytes(), &update[..]].concat()).await?;
        let mut answer = vec![0; tcp.read_u16().await?.into()];
        tcp.read_exact(&mut answer).await?;
        match Message::from_vec(&answer)?.metadata.response_code {
            ResponseCode::NoError => Ok(()),
            code => bail!(
                "it answers \"{code}\"; check that it is the primary of {}, that the key {} may update TXT records there, and both clocks",
                self.zone,
                key.signer_name()
            ),
        }
    }

    /// With the arguments that lego's `exec` provider gives, so that scripts for that work.
    async fn run(&self, step: Step, program: &str, arguments: &[String]) -> Result<()> {
        let verb = if matches!(step, Step::Present) { "present" } else { "cleanup" };
        let mut command = Command::new(program);
        command.args(arguments).args([verb, &self.name, &self.value]).stdin(Stdio::null()).kill_on_drop(true);
        let output = command.output().await.with_context(|| format!("cannot run {program}"))?;
        if !output.status.success() {
            // It may quote the provider's credentials, which those who see a route's error must not.
            warn!(program, said = %text::printable(String::from_utf8_lossy(&output.stderr).trim()), "a DNS-01 command failed");
            bail!("{program} failed ({}); what it said is in the agent's log", output.status);
        }
        Ok(())
    }
}

#[cfg(test)]
#[test]
fn a_key_file_is_read_as_people_save_it() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let read = |text: &str| {
        std::fs::write(&file, text).unwrap();
        read_key(file.path())
            .map(|key| (key.signer_name().to_string(), key.key().to_vec()))
            .map_err(|it| format!("{it:#}"))
    };
    for text in [
        "key \"mcp\" {\n\talgorithm hmac-sha256;\n\tsecret \"YWJj\";\n};\n",
        "\u{feff}# the key for the secret zone\r\nkey mcp. { algorithm HMAC-SHA512; secret \"YWJj\"; };\r\n",
    ] {
        assert_eq!(read(text), Ok(("mcp.".into(), b"abc".to_vec())));
    }
    assert!(read("YWJj\n").unwrap_err().contains("tsig-keygen"));
    assert!(read("key a { algorithm hmac-md5; secret \"YWJj\"; };").unwrap_err().contains("hmac-sha256"));
}
