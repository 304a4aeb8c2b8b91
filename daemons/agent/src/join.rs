//! `mcp-agent join`: from an invite to a node that is ready to start.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use mcp_chassis::{config::quoted, tls_key, token::Issuer};
use mcp_proto::{
    dial::Address,
    files::{self, PRIVATE, PUBLIC},
    invite::Invite,
    v1::{Credentials, JoinRequest},
};
use rcgen::{KeyPair, PKCS_ED25519};

use crate::{config::AgentConfig, credentials, doctor};

#[derive(clap::Args)]
pub struct Join {
    /// From `mcp node invite`
    invite: String,
    /// Where the others reach this agent. Give it again for each fallback [default: port 9444 of the
    /// address that leads to the master]
    #[arg(long = "address", value_name = "HOST:PORT")]
    addresses: Vec<Address>,
    /// For the database and the keys
    #[arg(long, value_name = "DIR", default_value = "/var/lib/mcp-agent")]
    state_dir: PathBuf,
    /// For services' data
    #[arg(long, value_name = "DIR", default_value = "/srv")]
    data_root: PathBuf,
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

impl Join {
    fn write_configs(&self, file: &Path, invite: &Invite, granted: &Credentials) -> Result<()> {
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
        let agent = format!(
            "[server]\ngrpc_addr = \":{port}\"\ntls_cert = {cert}\ntls_key = {key}\n\n[database]\npath = {database}\n\n\
             [agent]\nnode_name = {name}\n{own}data_root = {data_root}\n\n\
             [master]\n{masters}ca_cert = {ca}\ntoken_path = {token}\nkey_path = {node_key}\nrole = {role}\n"
        );
        let proxy = file.with_file_name("mcp-proxy.toml");
        if !proxy.exists() {
            files::write_atomically(&proxy, format!("[proxy]\nsocket = {socket}\n"), PUBLIC)?;
        }
        files::write_atomically(file, agent, PUBLIC)
    }

    /// An existing configuration is kept, and only its credentials are replaced.
    pub async fn run(self, file: &Path) -> Result<()> {
        let invite: Invite = self.invite.parse()?;
        let node = invite.node().context("this invite is for a user; use it with `mcp login`")?;
        // An invite is used up by the attempt, so what can fail here is tried first.
        let existing = file.exists().then(|| AgentConfig::load(file)).transpose()?;
        if existing.is_none() {
            files::create_private_dir(&self.state_dir)?;
            for folder in [&*self.state_dir, file.parent().unwrap_or(file)] {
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
            .redeem(JoinRequest {
                node_key: public_key,
                signing_request: credentials::signing_request(&tls_key)?,
            })
            .await?;
        let config = match existing {
            Some(config) => config,
            None => self.write_configs(file, &invite, &granted).and_then(|()| AgentConfig::load(file))?,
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
        let advice = if doctor::examine(&config).await {
            "Start".into()
        } else {
            format!("Mend the above, check with `mcp-agent doctor -c {}`, and start", file.display())
        };
        println!("{advice} mcp-proxy and mcp-agent: systemctl enable --now mcp-proxy mcp-agent");
        Ok(())
    }
}
