//! A certificate that follows its files, and never gives way to a worse one.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    sync::{Arc, Mutex},
};

use arc_swap::ArcSwapOption;
use jiff::Timestamp;
use mcp_chassis::database::lock;
use mcp_proto::{names::Hostname, store::KeyFiles, v1::CertificateInfo};
use rustls::{
    SignatureScheme,
    client::ResolvesClientCert,
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use tracing::{info, warn};

use crate::{failure::Complaint, key_pair::LoadedKeyPair};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reread {
    Always,
    IfChanged,
}

#[derive(Debug)]
pub struct Certificate {
    files: KeyFiles,
    /// What it must cover. `None`: it is a client's.
    name: Option<Hostname>,
    served: ArcSwapOption<LoadedKeyPair>,
    /// What the files held when they last read cleanly. It may be waiting for its first valid second.
    on_disk: Mutex<Option<([Stamp; 2], Arc<LoadedKeyPair>)>>,
    error: Mutex<Complaint>,
}

/// Changes when a file is written or replaced.
type Stamp = Option<(u64, u64, i64, i64)>;

fn stamp(path: &str) -> Stamp {
    fs::metadata(path).ok().map(|file| (file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
}

impl Certificate {
    /// Reads nothing yet. Until the files prove good it serves what `previous` did.
    pub fn new(files: &KeyFiles, name: Option<&Hostname>, previous: Option<&Arc<Self>>) -> Arc<Self> {
        previous.filter(|previous| previous.files == *files).cloned().unwrap_or_else(|| {
            Arc::new(Self {
                files: files.clone(),
                name: name.cloned(),
                served: previous.and_then(|previous| previous.served.load_full()).into(),
                on_disk: Mutex::default(),
                error: Mutex::default(),
            })
        })
    }

    pub fn refresh(&self, reread: Reread) {
        let error = match self.read(reread) {
            Ok(offered) => self.consider(offered),
            Err(error) => Some(format!("{error:#}")),
        };
        if let Some(error) = lock(&self.error).renew(error) {
            warn!(
                hostname = self.name.as_ref().map(Hostname::as_str),
                error, "a certificate needs attention"
            );
        }
    }

    fn read(&self, reread: Reread) -> anyhow::Result<Arc<LoadedKeyPair>> {
        // Stamped before reading, so that a write in between is seen next time.
        let stamps = [stamp(&self.files.chain_path), stamp(&self.files.key_path)];
        let mut on_disk = lock(&self.on_disk);
        let pair = match on_disk.take() {
            Some((known, pair)) if known == stamps && reread == Reread::IfChanged => pair,
            _ => LoadedKeyPair::read(&self.files, self.name.as_ref(), self.served.load().as_deref())?.into(),
        };
        *on_disk = Some((stamps, pair.clone()));
        Ok(pair)
    }

    /// Serves `offered` unless that would be a step down, and says what is wrong with it.
    fn consider(&self, offered: Arc<LoadedKeyPair>) -> Option<String> {
        let (now, path) = (Timestamp::now(), &self.files.chain_path);
        let harm = |pair: &LoadedKeyPair| pair.flaw(now).map(|flaw| flaw.harm);
        let served = self.served.load_full();
        let is_worse = served.as_ref().is_some_and(|served| harm(&offered) > harm(served));
        if !is_worse {
            if served.is_none_or(|served| served.key.cert != offered.key.cert) {
                info!(
                    path,
                    serial = offered.info.serial,
                    until = offered.info.not_after,
                    "using a certificate"
                );
            }
            self.served.store(Some(offered.clone()));
        }
        let outcome = if is_worse { "; the one before it is still served" } else { "" };
        offered.flaw(now).map(|flaw| format!("the certificate in {path} {}{outcome}", flaw.text))
    }

    pub fn error(&self) -> Option<String> {
        let role = if self.name.is_some() { "" } else { "client certificate: " };
        lock(&self.error).current().map(|error| format!("{role}{error}"))
    }

    pub fn describe(&self) -> Option<CertificateInfo> {
        self.served.load().as_ref().map(|pair| pair.info.clone())
    }

    pub fn key(&self) -> Option<Arc<CertifiedKey>> {
        self.served.load().as_ref().map(|pair| pair.key.clone())
    }
}

impl ResolvesServerCert for Certificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.key()
    }
}

impl ResolvesClientCert for Certificate {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.key()
    }

    fn has_certs(&self) -> bool {
        true
    }
}
