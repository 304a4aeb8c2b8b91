//! `mcp up`.

use std::{env, io, path::Path};

use anyhow::{Context, Result, bail, ensure};
use mcp_client::{Client, actions::members, workspace::config::OperatorConfig};
use mcp_proto::{
    dial::Address,
    names::{Hostname, NodeName, or_empty},
    node::NodeRole,
    peers::{Range, USUAL_RANGE},
    ssh::Destination,
};
use serde_json::json;

use super::{
    enrol::{self, Newcomer, Options},
    facts::{Facts, Origin, Whose},
    shell::{self, Shell},
};
use crate::{Globals, arguments::Format, members::login_file, output};

const LETS_ENCRYPT: &str = "https://acme-v02.api.letsencrypt.org/directory";
pub const MASTER_PORT: u16 = 9555;

#[derive(clap::Args)]
pub struct Arguments {
    /// As for ssh. The user is root, or may use sudo [default: this machine]
    #[arg(value_name = "USER@HOST")]
    machine: Option<Destination>,
    /// A domain that public hostnames may be in [default: any]
    #[arg(long = "domain", value_name = "DOMAIN", conflicts_with = "restore")]
    domains: Vec<Hostname>,
    /// For the certificate authority to write to
    #[arg(long, conflicts_with_all = ["no_acme", "restore"])]
    email: Option<String>,
    /// The ACME authority that public names' certificates come from
    #[arg(long, value_name = "URL", default_value = LETS_ENCRYPT, conflicts_with_all = ["no_acme", "restore"])]
    acme_directory: String,
    /// Use the fleet's own authority, which browsers don't trust
    #[arg(long, conflicts_with = "restore")]
    no_acme: bool,
    /// Your name in the fleet [default: your name here]
    #[arg(long, value_name = "NAME")]
    admin: Option<String>,
    /// The private network's addresses
    #[arg(long, value_name = "CIDR", default_value = USUAL_RANGE, conflicts_with = "restore")]
    network: Range,
    /// Make no private network, and give the master this address, on an overlay or a LAN that you have
    #[arg(long, value_name = "HOST:PORT", conflicts_with_all = ["network", "restore"])]
    address: Option<Address>,
    #[command(flatten)]
    node: Options,
    /// Rebuild a lost fleet from its remote, s3://BUCKET/PREFIX or a folder on the machine. The recovery key is asked for,
    /// and a bucket's credentials come from $AWS_ACCESS_KEY_ID and $AWS_SECRET_ACCESS_KEY
    #[arg(long, value_name = "URL")]
    restore: Option<String>,
    /// The bucket's server [default: Amazon's]
    #[arg(long, value_name = "URL", requires = "restore")]
    endpoint: Option<String>,
    /// The bucket's region [default: us-east-1]
    #[arg(long, requires = "restore")]
    region: Option<String>,
    #[command(flatten)]
    format: Format,
}

/// What becomes of the machine's master.
#[derive(Clone, Copy, PartialEq)]
enum Course<'a> {
    Make,
    Restore(&'a str),
    /// An earlier `up` made it, and may have been cut short.
    Finish,
    /// It was set up by hand.
    OnlyLogIn,
}

fn course<'a>(facts: &Facts, restore: Option<&'a str>) -> Result<Course<'a>> {
    Ok(match (&facts.master, &facts.origin, restore) {
        (_, Origin::Restoring, Some(url)) => Course::Restore(url),
        (Some(_), Origin::Restoring, None) => bail!("a restore was cut short there; give --restore again"),
        (None, ..) if facts.has_master_data => {
            bail!("it has a master's data and no /etc/mcp/mcp-master.toml; put that back")
        }
        (None, ..) if facts.agent.is_some() => {
            bail!("it is a node of a fleet; remove it from that with `mcp node remove --clean`")
        }
        (None, _, restore) => restore.map_or(Course::Make, Course::Restore),
        (Some(_), Origin::Restored(from), Some(url)) if from == url => Course::Finish,
        (Some(_), _, Some(_)) => bail!("it has a fleet, which --restore would replace; use a bare machine"),
        (Some(_), Origin::ByHand, None) => Course::OnlyLogIn,
        (Some(_), _, None) => Course::Finish,
    })
}

impl Arguments {
    fn admin(&self) -> String {
        let own = env::var("SUDO_USER").or_else(|_| env::var("USER")).ok().filter(|name| name != "root");
        let is_fit = |name: &String| {
            !name.is_empty() && name != "master" && name.chars().all(|it| it.is_ascii_alphanumeric())
        };
        self.admin.clone().or(own.filter(is_fit)).unwrap_or("admin".into())
    }

    fn check(&self) -> Result<()> {
        let is_address = |it: &String| {
            it.split_once('@').is_some_and(|(name, domain)| {
                !name.is_empty() && domain.contains('.') && domain.parse::<Hostname>().is_ok()
            }) && !it.contains([' ', ',', '<', ':'])
        };
        ensure!(self.email.iter().all(is_address), "--email takes one address, like ada@example.net");
        ensure!(
            self.acme_directory.starts_with("https://"),
            "--acme-directory takes a URL that starts with https://"
        );
        Ok(())
    }

    fn changes(&self, course: Course, name: &NodeName) -> Vec<String> {
        let mut changes = vec![match course {
            Course::Make => format!(
                "make a new fleet, with its master and the node {name}, which serves ports 80 and 443"
            ),
            Course::Restore(url) => {
                format!("restore the fleet in {url}, whose old master must be down for good")
            }
            Course::Finish => {
                "keep the fleet that is there, with its settings, and finish whatever it lacks".into()
            }
            Course::OnlyLogIn => "keep the fleet that is there as it is".into(),
        }];
        if course == Course::Make && !self.no_acme {
            changes.push(match self.acme_directory.as_str() {
                LETS_ENCRYPT => "get certificates from Let's Encrypt, whose terms you accept: https://letsencrypt.org/repository/".into(),
                other => format!("get certificates from {other}, whose terms you accept"),
            });
        }
        changes.push(format!("log you in as the admin {}, here and there", self.admin()));
        changes
    }

    async fn make_master(&self, shell: &Shell) -> Result<()> {
        shell.say("making the master");
        let mut step = vec!["init_master".into(), self.admin()];
        match &self.address {
            Some(address) => step.push(format!("--address={address}")),
            None => step.extend([
                format!("--address={}:{MASTER_PORT}", self.network.address(1)),
                format!("--network={}", self.network),
            ]),
        }
        step.extend(self.domains.iter().map(|domain| format!("--allowed-domain={domain}")));
        let directory = if self.no_acme { "" } else { &self.acme_directory };
        step.extend(enrol::acme_options(directory, self.email.as_deref().unwrap_or_default()));
        shell.run(&Vec::from_iter(step.iter().map(String::as_str))).await.map(drop)
    }

    async fn restore_master(&self, shell: &Shell, url: &str, key: &[u8]) -> Result<()> {
        shell.say("restoring the master");
        let mut step = vec!["restore_master".into()];
        step.extend(
            ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"].map(|name| env::var(name).unwrap_or_default()),
        );
        step.push(url.into());
        step.extend(self.endpoint.iter().map(|it| format!("--endpoint={it}")));
        step.extend(self.region.iter().map(|it| format!("--region={it}")));
        shell.feed(&Vec::from_iter(step.iter().map(String::as_str)), key).await.map(drop)
    }
}

fn recovery_key() -> Result<Vec<u8>> {
    if shell::is_attended() {
        return shell::ask_secret("The recovery key: ");
    }
    let line = io::stdin().lines().next().transpose()?.filter(|line| !line.trim().is_empty());
    Ok(line.context("give the recovery key on standard input")?.into())
}

/// Returns a client that shares the shell's connection.
async fn log_in(shell: &Shell, facts: &Facts, admin: &str, file: &Path) -> Result<Client> {
    shell.say("logging you in");
    let invite = async || anyhow::Ok(shell.run(&["invite_admin", admin]).await?.text("invite"));
    members::log_in(file, &invite().await?, shell.destination(), shell.login()).await?;
    let is_same_account =
        shell.destination().is_none() && (facts.user == "root") == rustix::process::geteuid().is_root();
    if !is_same_account
        && let Err(error) = shell.feed(&["log_in", &facts.user], invite().await?.as_bytes()).await
    {
        output::note(format_args!("warning: {} is not logged in {error:#}", facts.user));
    }
    Ok(Client::new(OperatorConfig { login: shell.login(), ..OperatorConfig::load(file)?.config }))
}

/// From a machine that has a master's configuration, and no more perhaps, to a fleet of one.
async fn finish(
    newcomer: &mut Newcomer<'_>,
    arguments: &Arguments,
    name: &NodeName,
    file: &Path,
) -> Result<NodeName> {
    let shell = newcomer.shell;
    let facts = Facts::of(shell).await?;
    let master = facts.master.as_ref().context("the master's configuration has gone")?;
    newcomer.range = master.network.as_ref().map(|section| section.range);
    let address = master.master.addresses.first().context("the master has no [master] addresses")?;
    let mut key = None;
    if let Some(range) = newcomer.range {
        key = Some(newcomer.install_wireguard().await?);
        // A backup may be from any of several masters.
        let own = address.host().parse().ok().filter(|ip| range.has_node_at(*ip));
        newcomer.start_network(range, own.unwrap_or(range.address(1))).await?;
    }
    shell.say("starting the master");
    shell.run(&["init_master", &arguments.admin()]).await?;
    shell.run(&["start", "mcp-master"]).await?;
    newcomer.reach_master(address).await?;
    let client = log_in(shell, &facts, &arguments.admin(), file).await?;

    // A restored fleet knows what this machine's forerunner was called.
    let mut fleet = client.fleet().await?;
    let own = fleet.masters.masters.iter().find(|it| it.address == address.to_string());
    let known = own.and_then(|master| fleet.nodes.remove(master.node.as_str()));
    newcomer.role = known.as_ref().map_or(NodeRole::Master, |node| node.role);
    let name = known.filter(|_| facts.agent.is_none()).map_or(name.clone(), |node| node.name);
    if let Some(key) = key {
        newcomer.become_peer(&client, &name, key).await?;
    }
    Ok(newcomer.join(&client, &name, &client.setup().await?).await?.name)
}

pub async fn run(globals: &Globals, arguments: Arguments) -> Result<()> {
    arguments.check()?;
    let (file, shell) =
        (login_file(globals.config.as_deref())?, Shell::open(arguments.machine.clone(), None).await?);
    shell.say("checking the machine");
    let (facts, left) = (Facts::of(&shell).await?, || format!("{} was left as it is", shell.label));
    let course = course(&facts, arguments.restore.as_deref()).with_context(left)?;
    if file.exists() && !matches!(course, Course::Restore(_)) {
        let whose = facts.master_is(&shell, &OperatorConfig::load(&file)?.config).await?;
        ensure!(
            whose == Some(Whose::Ours),
            "{} is for another fleet; give this one a name with --fleet NAME, or move that file away",
            file.display()
        );
    }
    if let Some(ip) = arguments.address.as_ref().and_then(Address::ip).filter(|ip| !facts.has_address(*ip)) {
        bail!("{}: {ip} is not one of its addresses", left());
    }
    let name = arguments.node.name_for(&facts).with_context(left)?;
    let heading = format!("On {}, this will:", shell.label);
    if course == Course::OnlyLogIn {
        super::announce(&heading, &arguments.changes(course, &name), &arguments.node.consent)?;
        log_in(&shell, &facts, &arguments.admin(), &file).await?;
        return report(
            &arguments,
            &file,
            facts.node_name(),
            "You are logged in to the fleet that was there.",
        );
    }

    let range = match &facts.master {
        Some(master) => master.network.as_ref().map(|section| section.range),
        None => arguments.address.is_none().then_some(arguments.network),
    };
    let mut newcomer = Newcomer::check(&shell, &facts, &arguments.node, NodeRole::Master, range).await?;
    let changes = [newcomer.changes(), arguments.changes(course, &name)].concat();
    newcomer.warn_of_firewall();
    super::announce(&heading, &changes, &arguments.node.consent)?;
    ensure!(
        course != Course::Make || arguments.no_acme || arguments.node.consent.yes || shell::is_attended(),
        "nothing was changed; add --yes to accept the certificate authority's terms, or --no-acme"
    );
    let key = matches!(course, Course::Restore(_)).then(recovery_key).transpose()?.unwrap_or_default();

    let work = async {
        newcomer.install_programs(None).await?;
        newcomer.install_engine().await?;
        match course {
            Course::Make => arguments.make_master(&shell).await?,
            Course::Restore(url) => arguments.restore_master(&shell, url, &key).await?,
            Course::Finish | Course::OnlyLogIn => {}
        }
        finish(&mut newcomer, &arguments, &name, &file).await
    };
    let name = work.await.map_err(super::to_run_again)?;
    let next = if arguments.restore.is_some() {
        "Add each other node again with `mcp node add`, and see `mcp alerts` for the data to restore.".into()
    } else {
        let dns = or_empty(newcomer.public_address().map(|ip| format!("Point your public names at {ip}. ")));
        format!("{dns}Keep what `mcp snapshot key` prints off the machine: it opens the backups.")
    };
    report(&arguments, &file, Some(&name), &format!("{name} is up, and you are logged in.\n{next}"))
}

fn report(arguments: &Arguments, file: &Path, node: Option<&NodeName>, said: &str) -> Result<()> {
    let services = OperatorConfig::load(file)?.config.services_dir();
    let object =
        json!({ "node": node, "config": file.to_string_lossy(), "services": services.to_string_lossy() });
    let fleet = mcp_client::workspace::fleets::name_of(file)
        .map(|name| format!("\nTo make it the fleet in use, run `mcp fleet use {name}`."));
    let next =
        format!("Write a definition in {} and run `mcp deploy`, or open `mcp-console`.", services.display());
    arguments.format.print(object, format_args!("{said}\n{next}{}", or_empty(fleet)))
}
