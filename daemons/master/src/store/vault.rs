//! Sealing secrets for the store, and opening them.

use std::path::Path;

use anyhow::{Context, Result};
use aws_lc_rs::{
    aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey},
    hmac,
};
use base64::prelude::{BASE64_STANDARD, Engine};
use mcp_backup::keys::RecoveryKey;
use mcp_proto::files;

use super::keys::SECRETS_KEY;
use crate::model::records::SecretRecord;

/// The first byte of a sealed value, for AES-256-GCM under the one key. The nonce and the ciphertext follow.
const FORMAT: u8 = 1;

pub struct Vault {
    sealing: RandomizedNonceKey,
    pub recovery_key: RecoveryKey,
    deriving: hmac::Key,
}

impl Vault {
    pub fn open(keys: &Path) -> Result<Self> {
        let file = keys.join(SECRETS_KEY);
        let key = BASE64_STANDARD.decode(files::read_text(&file)?.trim()).unwrap_or_default();
        let sealing = RandomizedNonceKey::new(&AES_256_GCM, &key).ok();
        sealing
            .map(|sealing| Self {
                sealing,
                recovery_key: RecoveryKey::derived_from(&key),
                deriving: hmac::Key::new(hmac::HMAC_SHA256, &key),
            })
            .with_context(|| format!("{} is damaged; restore it from a backup", file.display()))
    }

    /// The signing key of etcd's certificate authority, as PKCS #8.
    pub fn etcd_key(&self) -> Vec<u8> {
        /// What comes before an Ed25519 key's 32 bytes.
        const HEAD: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
        [HEAD, hmac::sign(&self.deriving, b"mcp etcd authority").as_ref()].concat()
    }

    /// The name is sealed in, so that one value can't be put in another's place.
    pub fn seal(&self, name: &str, mut value: Vec<u8>) -> Result<Vec<u8>> {
        let nonce = self.sealing.seal_in_place_append_tag(Aad::from(name), &mut value)?;
        Ok([&[FORMAT], &nonce.as_ref()[..], &value].concat())
    }

    pub fn open_sealed(&self, name: &str, sealed: &[u8]) -> Option<Vec<u8>> {
        let (nonce, sealed) = sealed.strip_prefix(&[FORMAT])?.split_first_chunk::<NONCE_LEN>()?;
        Some(
            self.sealing
                .open_in_place(Nonce::from(nonce), Aad::from(name), &mut sealed.to_vec())
                .ok()?
                .to_vec(),
        )
    }

    pub fn unseal(&self, SecretRecord { name, sealed, .. }: &SecretRecord) -> Result<Vec<u8>> {
        self.open_sealed(name.as_str(), sealed).with_context(|| {
            format!("the secret {name} was sealed with another {SECRETS_KEY}; restore that file, or set the secret again")
        })
    }
}
