//! A key and its chain as read at one moment, and what is wrong with them.

use std::{
    path::Path,
    sync::{Arc, LazyLock},
};

use anyhow::{Context, anyhow, ensure};
use jiff::Timestamp;
use mcp_proto::{names::Hostname, store::KeyFiles, text, tls, v1::CertificateInfo};
use rustls::{
    RootCertStore, client::verify_server_name, pki_types::ServerName, server::ParsedCertificate,
    sign::CertifiedKey,
};
use x509_parser::{
    oid_registry::OID_PKIX_ACCESS_DESCRIPTOR_CA_ISSUERS,
    prelude::{FromDer, ParsedExtension, X509Certificate},
};

/// Read only if a chain is under suspicion.
static SYSTEM_ROOTS: LazyLock<RootCertStore> =
    LazyLock::new(|| tls::roots(None).unwrap_or_else(|_| RootCertStore::empty()));

#[derive(Debug)]
pub struct LoadedKeyPair {
    pub key: Arc<CertifiedKey>,
    pub info: CertificateInfo,
    not_before: Timestamp,
    not_after: Timestamp,
    /// The subjects of the intermediates sent, as DER.
    intermediates: Vec<Vec<u8>>,
    /// A flaw that time does not change.
    defect: Option<Flaw>,
}

#[derive(Debug, Clone)]
pub struct Flaw {
    pub harm: Harm,
    /// Follows "the certificate".
    pub text: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Harm {
    SomeClientsRefuse,
    AllClientsRefuse,
}

impl LoadedKeyPair {
    /// `name` is what the leaf must cover, and `earlier` is the pair that it would replace.
    pub fn read(files: &KeyFiles, name: Option<&Hostname>, earlier: Option<&Self>) -> anyhow::Result<Self> {
        let KeyFiles { chain_path, key_path } = files;
        for path in [chain_path, key_path].map(Path::new) {
            // Opening a pipe would block for ever.
            ensure!(path.is_file() || !path.exists(), "{} is not a file", path.display());
        }
        let (chain, key) = (tls::read_certificates(chain_path.as_ref())?, tls::read_key(key_path.as_ref())?);
        let key = CertifiedKey::from_der(chain, key, &tls::provider()).map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => {
                anyhow!("the key in {key_path} does not match the first certificate in {chain_path}")
            }
            error => anyhow!("cannot use {chain_path} with the key in {key_path}: {error}"),
        })?;
        let key = Arc::new(key);
        let chain = key.cert.iter().map(|der| X509Certificate::from_der(der).map(|(_, parsed)| parsed));
        let chain: Vec<_> =
            chain.collect::<Result<_, _>>().with_context(|| format!("cannot parse {chain_path}"))?;
        let (leaf, last) = chain.first().zip(chain.last()).context("the chain is empty")?;

        let [not_before, not_after] = [leaf.validity().not_before, leaf.validity().not_after]
            // "Never expires" is written as a date just past the last that a timestamp holds.
            .map(|time| Timestamp::from_second(time.timestamp().min(Timestamp::MAX.as_second())));
        let (not_before, not_after) = (not_before?, not_after?);
        let shown = |name| text::printable(&format!("{name}")).into_owned();
        let defect = match name.filter(|name| !covers(&key, name)) {
            Some(name) => Some(Flaw { harm: Harm::AllClientsRefuse, text: format!("does not cover {name}") }),
            None => lacks_intermediate(leaf, &chain, earlier).then(|| Flaw {
                harm: Harm::SomeClientsRefuse,
                text: format!("lacks its intermediate; append {:?} to the file", shown(leaf.issuer())),
            }),
        };
        let intermediates = chain.iter().skip(1).filter(|ca| ca.subject().as_raw() != ca.issuer().as_raw());
        Ok(Self {
            info: CertificateInfo {
                serial: leaf.serial.to_string(),
                not_before: not_before.to_string(),
                not_after: not_after.to_string(),
                chain: chain.iter().map(|certificate| shown(certificate.subject())).collect(),
                issuer: shown(last.issuer()),
            },
            intermediates: intermediates.map(|ca| ca.subject().as_raw().to_vec()).collect(),
            key: key.clone(),
            not_before,
            not_after,
            defect,
        })
    }

    pub fn flaw(&self, now: Timestamp) -> Option<Flaw> {
        let text = if now > self.not_after {
            format!("expired at {}", self.not_after)
        } else if now < self.not_before {
            format!("is not valid until {}", self.not_before)
        } else {
            return self.defect.clone();
        };
        Some(Flaw { harm: Harm::AllClientsRefuse, text })
    }
}

fn covers(key: &CertifiedKey, name: &Hostname) -> bool {
    let leaf = key.end_entity_cert().and_then(ParsedCertificate::try_from).ok();
    let name = ServerName::try_from(name.server_name()).ok();
    leaf.zip(name).is_some_and(|(leaf, name)| verify_server_name(&leaf, &name).is_ok())
}

/// A leaf signed directly by a private root is rightly alone, and the proxy can't know its clients' roots.
/// So a missing issuer counts only with a sign that it is an intermediate.
fn lacks_intermediate(
    leaf: &X509Certificate,
    chain: &[X509Certificate],
    earlier: Option<&LoadedKeyPair>,
) -> bool {
    let issuer = leaf.issuer().as_raw();
    if chain.iter().any(|certificate| certificate.subject().as_raw() == issuer) {
        return false;
    }
    if earlier.is_some_and(|earlier| earlier.intermediates.iter().any(|subject| subject == issuer)) {
        return true;
    }
    let says_so = leaf.issuer().to_string().to_lowercase().contains("intermediate");
    // Public authorities always sign through an intermediate, and say where to fetch it.
    let points_to_issuer = leaf.extensions().iter().any(|extension| {
        matches!(extension.parsed_extension(), ParsedExtension::AuthorityInfoAccess(access)
            if access.iter().any(|entry| entry.access_method == OID_PKIX_ACCESS_DESCRIPTOR_CA_ISSUERS))
    });
    // An anchor's subject lacks the outer DER header.
    (says_so || points_to_issuer) && !SYSTEM_ROOTS.roots.iter().any(|root| issuer.ends_with(&root.subject))
}
