//! Authorities and their certificates.

use std::{path::Path, sync::Arc};

use mcp_proto::{files, store::KeyFiles, tls::provider};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{WebPkiClientVerifier, danger::ClientCertVerifier},
};

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pub root_pem: String,
    intermediates_pem: String,
}

fn authority(name: &str) -> (CertificateParams, KeyPair) {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    (params, KeyPair::generate().unwrap())
}

impl Authority {
    pub fn root(name: &str) -> Self {
        let (params, key) = authority(name);
        let root_pem = params.self_signed(&key).unwrap().pem();
        Self { issuer: Issuer::new(params, key), root_pem, intermediates_pem: String::new() }
    }

    pub fn intermediate(self, name: &str) -> Self {
        let (params, key) = authority(name);
        let intermediates_pem = params.signed_by(&key, &self.issuer).unwrap().pem();
        Self { issuer: Issuer::new(params, key), intermediates_pem, ..self }
    }

    pub fn issue(&self, name: &str) -> Leaf {
        self.issue_with(name, |_| {})
    }

    pub fn issue_with(&self, name: &str, adjust: impl FnOnce(&mut CertificateParams)) -> Leaf {
        let (key, serial) = (KeyPair::generate().unwrap(), fastrand::u64(1..));
        let mut params = CertificateParams::new([name.to_owned()]).unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        params.serial_number = Some(serial.into());
        adjust(&mut params);
        Leaf {
            pem: params.signed_by(&key, &self.issuer).unwrap().pem(),
            intermediates_pem: self.intermediates_pem.clone(),
            key_pem: key.serialize_pem(),
            serial: serial.to_string(),
        }
    }

    /// Demands a certificate from this authority.
    pub fn verifier(&self) -> Arc<dyn ClientCertVerifier> {
        let roots = crate::trust::roots(&self.root_pem).unwrap();
        WebPkiClientVerifier::builder_with_provider(roots.into(), provider()).build().unwrap()
    }
}

#[derive(Clone)]
pub struct Leaf {
    pub pem: String,
    pub intermediates_pem: String,
    pub key_pem: String,
    pub serial: String,
}

impl Leaf {
    pub fn alone(self) -> Self {
        Self { intermediates_pem: String::new(), ..self }
    }

    pub fn chain_pem(&self) -> String {
        self.pem.clone() + &self.intermediates_pem
    }

    pub fn write(&self, stem: &Path) -> KeyFiles {
        let [chain_path, key_path] = ["crt", "key"].map(|kind| format!("{}.{kind}", stem.display()));
        files::write_atomically(key_path.as_ref(), &self.key_pem, files::PRIVATE).unwrap();
        files::write_atomically(chain_path.as_ref(), self.chain_pem(), files::PUBLIC).unwrap();
        KeyFiles { chain_path, key_path }
    }

    pub fn der(&self) -> (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) {
        let chain = CertificateDer::pem_slice_iter(self.chain_pem().as_bytes()).map(Result::unwrap).collect();
        (chain, PrivateKeyDer::from_pem_slice(self.key_pem.as_bytes()).unwrap())
    }

    pub fn server(&self, protocols: &[&str], clients: Option<&Authority>) -> Arc<ServerConfig> {
        let (chain, key) = self.der();
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(
                clients.map_or(WebPkiClientVerifier::no_client_auth(), Authority::verifier),
            )
            .with_single_cert(chain, key)
            .unwrap();
        config.alpn_protocols = protocols.iter().copied().map(Vec::from).collect();
        config.into()
    }
}

pub fn serial_of(certificate: &CertificateDer) -> String {
    x509_parser::parse_x509_certificate(certificate).unwrap().1.serial.to_string()
}
