//! `mcp-agent join`: from an invite to a node that is ready to start.

use std::{
    net::IpAddr,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use mcp_chassis::{
    config::{AcmeOptions, quoted},
    sockets, tls_key,
    token::Issuer,
};
use mcp_proto::{
    dial::Address,
    files::{self, PRIVATE, PUBLIC},
    invite::Invite,
    v1::{Credentials, JoinRequest},
};
use rcgen::{KeyPair, PKCS_ED25519};

use super::doctor;
use crate::{
    config::{AgentConfig, EdgeSection},
    machine::{self, address},
    node::credentials,
};

pub const USUAL_STATE: &str = "/var/lib/mcp-agent";

#[derive(clap::Args)]
pub struct Join {
    /// From `mcp node invite`
    invite: String,
    /// Where the others reach this agent. Give it again for each fallback [default: port 9444 of the
    /// address that leads to the master]
    #[arg(long = "address", value_name = "HOST:PORT")]
    addresses: Vec<Address>,
    /// For the database and the keys
    #[arg(long, value_name = "DIR", default_value = USUAL_STATE)]
    state_dir: PathBuf,
    /// For services' data
    #[arg(long, value_name = "DIR", default_value = "/srv")]
    data_root: PathBuf,
    /// An address that leads here and is on none of this machine's interfaces, as behind NAT
    #[arg(long = "public-address", value_name = "IP")]
    public_addresses: Vec<IpAddr>,
    #[command(flatten)]
    acme: AcmeOptions,
}

/// The keys `address` and `addresses`.
fn address_keys(addresses: &[Address]) -> String {
    let Some((first, rest)) = addresses.split_first() else { return String::new() };
    format!(
        "address = {}\naddresses = [{}]\n",
        quoted(first),
        rest.iter().map(quoted).collect::<Vec<_>>().join(", ")
    )
}

/// install-agent leaves links in /etc/mcp to a folder that the agent's user may write in.
fn behind_link(file: &Path) -> PathBuf {
    file.read_link().map_or_else(|_| file.to_owned(), |target| file.with_file_name(target))
}

/// For a node on a private network that is not Tailscale's, the key that names that network.
async fn overlay_key(own: Option<&Address>, invite: &Invite) -> Option<String> {
    let ip = match own {
        Some(address) => sockets::resolve(address).await.ok()?,
        None => address::route_to(invite.addresses.first()?).await.ok()?.0,
    };
    let private = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7"]
        .into_iter()
        .flat_map(str::parse::<IpNet>);
    let is_known = EdgeSection::default().overlay_networks.iter().any(|network| network.contains(&ip));
    let range = private.into_iter().find(|range| range.contains(&ip) && !is_known)?;
    // An interface with only its own address, as WireGuard's often is, does not tell how far the network goes.
    let link = machine::networks()
        .into_iter()
        .find(|link| link.addr() == ip && link.prefix_len() < link.max_prefix_len());
    Some(format!("overlay_networks = [\"{}\"]\n", link.map_or(range, |link| link.trunc())))
}

pub fn print_node_key(config: &Path) -> Result<()> {
    let path = AgentConfig::load(config)?.master.key_path.context("this node has no [master] key_path")?;
    let key = KeyPair::from_pem(&files::read_text(&path)?)?;
    println!("{}", mcp_proto::spec::digest(key.public_key_raw()));
    Ok(())
}

impl Join {
    async fn write_configs(&self, file: &Path, invite: &Invite, granted: &Credentials) -> Result<()> {
        let state = std::path::absolute(&self.state_dir)?;
        let [cert, key, database, ca, token, node_key, socket] =
            ["tls.pem", "tls.key", "agent.db", "ca.pem", "token", "node.key", "proxy.sock"]
                .map(|name| quoted(state.join(name).display()));
        let (name, role, data_root) = (
            quoted(&granted.name),
            quoted(&granted.role),
            quoted(std::path::absolute(&self.data_root)?.display()),
        );
        let (own, masters, port) = (
            address_keys(&self.addresses),
            address_keys(&invite.addresses),
            self.addresses.first().map_or(9444, |it| it.port),
        );
        let mut edge = overlay_key(self.addresses.first(), invite).await.unwrap_or_default();
        if !self.public_addresses.is_empty() {
            let all = Vec::from_iter(self.public_addresses.iter().map(quoted));
            edge += &format!("public_addresses = [{}]\n", all.join(", "));
        }
        let (edge, acme) =
            (if edge.is_empty() { edge } else { format!("\n[edge]\n{edge}") }, self.acme.section());
        let agent = format!(
            "[server]\ngrpc_addr = \":{port}\"\ntls_cert = {cert}\ntls_key = {key}\n\n[database]\npath = {database}\n\n\
             [agent]\nnode_name = {name}\n{own}data_root = {data_root}\n\n\
             [master]\n{masters}ca_cert = {ca}\ntoken_path = {token}\nkey_path = {node_key}\nrole = {role}\n{edge}{acme}"
        );
        let proxy = behind_link(&file.with_file_name("mcp-proxy.toml"));
        if !proxy.exists() {
            files::write_atomically(&proxy, format!("[proxy]\nsocket = {socket}\n"), PUBLIC)?;
        }
        files::write_atomically(&behind_link(file), agent, PUBLIC)
    }

    /// An existing configuration is kept, and only its credentials are replaced.
    pub async fn run(self, file: &Path) -> Result<()> {
        let invite: Invite = self.invite.parse()?;
        let node = invite.node().context("this invite is for a user; use it with `mcp login`")?;
        // An invite is used up by the attempt, so what can fail here is tried first.
        let existing = file.exists().then(|| AgentConfig::load(file)).transpose()?;
        if existing.is_none() {
            files::create_private_dir(&self.state_dir)?;
            for folder in [&*self.state_dir, behind_link(file).parent().unwrap_or(file)] {
                doctor::check_writable(&std::path::absolute(folder.join("."))?)
                    .context("run it as the user that the agent will run as")?;
            }
        }
        if let Some(own) = existing.as_ref().map(|config| &config.agent.node_name).filter(|own| **own != node)
        {
            bail!("this invite is for {node}, and {} is {own}'s; nothing was changed", file.display());
        }
        let state = existing.as_ref().map_or(self.state_dir.clone(), |config| config.database.beside(""));
        let is_anothers =
            state.metadata().is_ok_and(|folder| folder.uid() != rustix::process::getuid().as_raw());
        ensure!(
            !is_anothers,
            "{} is another user's, who could not read the keys; run this as that user",
            state.display()
        );
        let lacks_key = existing.as_ref().is_some_and(|config| config.master.key_path.is_none());
        ensure!(
            !lacks_key,
            "{} has credentials made by hand; move it away, or give it [master] key_path",
            file.display()
        );

        let (node_key, tls_key) = (KeyPair::generate_for(&PKCS_ED25519)?, tls_key::generate()?);
        let public_key = Issuer::from_pkcs8(node_key.serialized_der())?.public_key().to_vec();
        let granted = invite
            .redeem(
                JoinRequest {
                    node_key: public_key,
                    signing_request: credentials::signing_request(&tls_key)?,
                },
                None,
            )
            .await?;
        let config = match existing {
            Some(config) => config,
            None => {
                self.write_configs(file, &invite, &granted).await.and_then(|()| AgentConfig::load(file))?
            }
        };
        config
            .master
            .key_path
            .iter()
            .try_for_each(|path| files::write_atomically(path, node_key.serialize_pem(), PRIVATE))?;
        files::write_atomically(&config.server.tls_key, tls_key.serialize_pem(), PRIVATE)?;
        credentials::store(&config, &granted)?;
        let Credentials { name, role, .. } = granted;
        let is_in_role = config.master.role.as_str() == role;
        ensure!(is_in_role, "joined, in a new role; set [master] role = \"{role}\" in {}", file.display());

        println!("Joined as {name}, with the role {role}. Its configuration is {}.", file.display());
        if !doctor::examine(&config).await {
            println!("Mend the above, and check again with `mcp-agent doctor -c {}`.", file.display());
        }
        println!("Start the node with:\n\n  systemctl enable --now mcp-proxy mcp-agent");
        Ok(())
    }
}
