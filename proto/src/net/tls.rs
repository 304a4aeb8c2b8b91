//! The control plane's TLS policy: version 1.3 only, on aws-lc-rs.

use std::{path::Path, sync::Arc};

use anyhow::{Context, ensure};
use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
};

use super::holder::{self, Revocations};

pub const CONTROL_VERSIONS: &[&rustls::SupportedProtocolVersion] = &[&rustls::version::TLS13];

pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

pub fn read_certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let pem = crate::files::read_text(path)?;
    let chain = CertificateDer::pem_slice_iter(pem.as_bytes())
        .collect::<Result<Vec<_>, _>>()
        .with_context(|| format!("{} is not a valid PEM file", path.display()))?;
    ensure!(!chain.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(chain)
}

/// The certificates in `pem`, or the system's if it is empty.
pub fn roots_in(pem: &str) -> anyhow::Result<RootCertStore> {
    let mut found = if pem.is_empty() { roots(None)? } else { RootCertStore::empty() };
    CertificateDer::pem_slice_iter(pem.as_bytes())
        .try_for_each(|certificate| anyhow::Ok(found.add(certificate?)?))?;
    Ok(found)
}

/// Whether they have an authority in common, as two copies of one fleet's do.
pub fn share_a_root(one: &RootCertStore, other: &RootCertStore) -> bool {
    one.roots
        .iter()
        .any(|root| other.roots.iter().any(|it| it.subject_public_key_info == root.subject_public_key_info))
}

pub fn read_key(path: &Path) -> anyhow::Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(crate::files::read_text(path)?.as_bytes())
        .with_context(|| format!("{} holds no PEM private key", path.display()))
}

/// The certificates in `ca_cert`, or else the system's.
pub fn roots(ca_cert: Option<&Path>) -> anyhow::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    match ca_cert {
        Some(path) => {
            for certificate in read_certificates(path)? {
                roots.add(certificate).with_context(|| format!("cannot trust {}", path.display()))?;
            }
        }
        None => {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        }
    }
    Ok(roots)
}

/// For other people's servers, which may still be on TLS 1.2.
pub fn web_client(roots: RootCertStore) -> anyhow::Result<ClientConfig> {
    let versions = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok(versions.with_root_certificates(roots).with_no_client_auth())
}

/// Accepts a certificate that is good for any one of several names, whichever address was dialled.
#[derive(Debug)]
struct AnyName {
    names: Vec<ServerName<'static>>,
    verifier: Arc<WebPkiServerVerifier>,
    revoked: Revocations,
}

type Verdict<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        rest: &[CertificateDer],
        _: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        if holder::is_revoked(leaf, &self.revoked) {
            return Err(rustls::Error::General(holder::REVOKED_CERTIFICATE.into()));
        }
        let verdicts =
            self.names.iter().map(|name| self.verifier.verify_server_cert(leaf, rest, name, ocsp, now));
        verdicts.min_by_key(Result::is_err).unwrap_or(Err(rustls::Error::UnsupportedNameType))
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        by: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        self.verifier.verify_tls12_signature(message, by, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        by: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        self.verifier.verify_tls13_signature(message, by, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.verifier.supported_verify_schemes()
    }
}

/// For gRPC to a daemon that must prove one of `names`.
pub(crate) fn control_client(
    roots: Arc<RootCertStore>,
    names: Vec<ServerName<'static>>,
    revoked: Revocations,
) -> anyhow::Result<Arc<ClientConfig>> {
    let verifier = WebPkiServerVerifier::builder_with_provider(roots, provider())
        .build()
        .context("no authority is trusted; set ca_cert")?;
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(CONTROL_VERSIONS)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyName { names, verifier, revoked }))
        .with_no_client_auth();
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(Arc::new(config))
}
