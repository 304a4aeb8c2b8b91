//! The fleet's certificate authority and token issuer. Their keys are files, made on first use.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use mcp_chassis::{tls_key, token};
use mcp_proto::{files, holder};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, PKCS_ED25519, PublicKeyData, SerialNumber,
};
use time::OffsetDateTime;

use super::vault::Vault;
use crate::config::MasterConfig;

const DAY: Duration = Duration::from_secs(86_400);
pub const AUTHORITY_LIFE: Duration = DAY.saturating_mul(20 * 365);
/// A certificate is good from a little before it was made, for nodes whose clocks are behind.
const CLOCK_SLACK: Duration = Duration::from_secs(300);

pub const FILES: [&str; 5] = ["root.key", "intermediate.key", ROOT_CERTIFICATE, TOKEN_KEY, SECRETS_KEY];
/// A copy of what is in `root.key`, so it can be made again.
const ROOT_CERTIFICATE: &str = "ca.pem";
const TOKEN_KEY: &str = "token.key";
pub const SECRETS_KEY: &str = "secrets.key";

pub struct Authority {
    pub tokens: Arc<token::Issuer>,
    pub root_path: PathBuf,
    pub root_pem: String,
    intermediate: Issuer<'static, KeyPair>,
    intermediate_pem: String,
}

fn read_or_make(path: &Path, make: impl FnOnce() -> Result<String>) -> Result<String> {
    if !path.exists() {
        files::write_atomically(path, make()?, files::PRIVATE)?;
    }
    files::read_text(path)
}

pub fn parameters(names: Vec<String>, common_name: &str, life: Duration) -> Result<CertificateParams> {
    let mut parameters = CertificateParams::new(names)?;
    parameters.distinguished_name = DistinguishedName::new();
    // X.509 allows a common name 64 characters. Only the alternative names are verified.
    parameters.distinguished_name.push(DnType::CommonName, common_name.get(..64).unwrap_or(common_name));
    parameters.not_before = OffsetDateTime::now_utc() - CLOCK_SLACK.min(life / 20);
    parameters.not_after = OffsetDateTime::now_utc() + life;
    let mut serial = [0; 16];
    aws_lc_rs::rand::fill(&mut serial)?;
    serial[0] = serial[0] & 0x7f | 0x40;
    parameters.serial_number = Some(SerialNumber::from_slice(&serial));
    Ok(parameters)
}

/// A key and its certificate, in one text so that one write keeps both.
fn new_authority(name: &str, parent: Option<&Issuer<KeyPair>>) -> Result<String> {
    let key = tls_key::generate()?;
    // Fleets are told apart by name in a trust store that holds several.
    let name = format!("{name} {}", &mcp_proto::spec::digest(key.der_bytes())[..8]);
    let mut parameters = parameters(Vec::new(), &name, AUTHORITY_LIFE)?;
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(parent.is_none().into()));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    parameters.use_authority_key_identifier_extension = parent.is_some();
    let certificate = match parent {
        Some(parent) => parameters.signed_by(&key, parent)?,
        None => parameters.self_signed(&key)?,
    };
    Ok(key.serialize_pem() + &certificate.pem())
}

/// The issuer, and its certificate as PEM.
fn open_authority(
    path: &Path,
    make: impl FnOnce() -> Result<String>,
) -> Result<(Issuer<'static, KeyPair>, String)> {
    let both = read_or_make(path, make)?;
    let parse = || {
        let (key, certificate) =
            both.split_at(both.find("-----BEGIN CERTIFICATE").context("no certificate")?);
        anyhow::Ok((Issuer::from_ca_cert_pem(certificate, KeyPair::from_pem(key)?)?, certificate.to_owned()))
    };
    parse().with_context(|| format!("{} is damaged; restore it from a backup", path.display()))
}

/// A key that was made anew beside a fleet's state would orphan all that the old one had sealed or signed. The
/// token key is made last, so keys without it, and with no database, are a first start that was cut short.
fn check_whole(folder: &Path, database: &Path) -> Result<()> {
    let is_in_use = database.exists() || folder.join(TOKEN_KEY).exists();
    let missing = Vec::from_iter(
        FILES.into_iter().filter(|name| *name != ROOT_CERTIFICATE && !folder.join(name).exists()),
    );
    ensure!(
        missing.is_empty() || !is_in_use,
        "{} lacks {}, and a new key would orphan the fleet's secrets, tokens or certificates; put it back from a backup \
         (`mcp-master restore`), or move that folder and {} away to begin a new fleet",
        folder.display(),
        missing.join(", "),
        database.display()
    );
    Ok(())
}

/// In the order of their making. No secret can have these names.
fn sealed_names() -> impl Iterator<Item = (&'static str, String)> {
    FILES.into_iter().filter(|name| *name != SECRETS_KEY).map(|name| (name, format!("keys/{name}")))
}

/// All but the one that seals them, for etcd.
pub fn seal(vault: &Vault, folder: &Path) -> Result<BTreeMap<String, Vec<u8>>> {
    let seal = |(file, name): (&str, String)| {
        Ok((file.into(), vault.seal(&name, files::read_text(&folder.join(file))?.into())?))
    };
    sealed_names().map(seal).collect()
}

/// `None` if another key has sealed them.
pub fn unseal(vault: &Vault, sealed: &BTreeMap<String, Vec<u8>>) -> Option<Vec<(&'static str, Vec<u8>)>> {
    sealed_names().map(|(file, name)| Some((file, vault.open_sealed(&name, sealed.get(file)?)?))).collect()
}

pub fn awaits_the_rest(folder: &Path) -> bool {
    folder.join(SECRETS_KEY).exists() && !folder.join(TOKEN_KEY).exists()
}

pub fn install(folder: &Path, keys: Vec<(&str, Vec<u8>)>) -> Result<()> {
    keys.into_iter()
        .try_for_each(|(file, text)| files::write_atomically(&folder.join(file), text, files::PRIVATE))
}

impl Authority {
    pub fn open(config: &MasterConfig) -> Result<Self> {
        let folder = &config.keys_folder();
        check_whole(folder, &config.database.path)?;
        files::create_private_dir(folder)?;
        let (root, root_pem) = open_authority(&folder.join("root.key"), || new_authority("MCP root", None))?;
        let (intermediate, intermediate_pem) = open_authority(&folder.join("intermediate.key"), || {
            new_authority("MCP intermediate", Some(&root))
        })?;
        let root_path = folder.join(ROOT_CERTIFICATE);
        read_or_make(&root_path, || Ok(root_pem.clone()))?;

        read_or_make(&folder.join(SECRETS_KEY), || {
            let mut key = [0; 32];
            aws_lc_rs::rand::fill(&mut key)?;
            Ok(BASE64_STANDARD.encode(key))
        })?;

        let path = folder.join(TOKEN_KEY);
        let key = read_or_make(&path, || Ok(KeyPair::generate_for(&PKCS_ED25519)?.serialize_pem()))?;
        let issuer = || token::Issuer::from_pkcs8(KeyPair::from_pem(&key)?.serialized_der());
        let tokens =
            issuer().with_context(|| format!("{} is damaged; restore it from a backup", path.display()))?;
        Ok(Self { tokens: tokens.into(), root_path, root_pem, intermediate, intermediate_pem })
    }

    /// Whether the chain in this file is one that [`Self::certify`] made.
    pub fn has_issued(&self, chain: &Path) -> bool {
        files::read_text(chain).is_ok_and(|pem| pem.ends_with(&self.intermediate_pem))
    }

    /// The leaf and the intermediate, as PEM. Only the public key is the requester's: the rest is ours. `holder` is a
    /// node's identity, whose revocation after that time ends the trust in it.
    pub fn certify(
        &self,
        key: &impl PublicKeyData,
        names: Vec<String>,
        purpose: ExtendedKeyUsagePurpose,
        life: Duration,
        holder: Option<(&str, Timestamp)>,
    ) -> Result<String> {
        let common_name = names.first().context("a certificate needs a name")?.clone();
        let mut parameters = parameters(names, &common_name, life)?;
        if let Some((identity, issued)) = holder {
            parameters
                .distinguished_name
                .push(DnType::OrganizationalUnitName, holder::mark(identity, issued.as_second()));
        }
        parameters.is_ca = IsCa::ExplicitNoCa;
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages = vec![purpose];
        parameters.use_authority_key_identifier_extension = true;
        Ok(parameters.signed_by(key, &self.intermediate)?.pem() + &self.intermediate_pem)
    }
}
