//! Sealing secrets for the store, and opening them.

use std::path::Path;

use anyhow::{Context, Result};
use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use base64::prelude::{BASE64_STANDARD, Engine};
use mcp_backup::keys::RecoveryKey;
use mcp_proto::{files, names::SecretName};

use super::keys::SECRETS_KEY;
use crate::model::records::SecretRecord;

/// The first byte of a sealed value, for AES-256-GCM under the one key. The nonce and the ciphertext follow.
const FORMAT: u8 = 1;

pub struct Vault {
    sealing: RandomizedNonceKey,
    pub recovery_key: RecoveryKey,
}

impl Vault {
    pub fn open(keys: &Path) -> Result<Self> {
        let file = keys.join(SECRETS_KEY);
        let key = BASE64_STANDARD.decode(files::read_text(&file)?.trim()).unwrap_or_default();
        let sealing = RandomizedNonceKey::new(&AES_256_GCM, &key).ok();
        sealing
            .map(|sealing| Self { sealing, recovery_key: RecoveryKey::derived_from(&key) })
            .with_context(|| format!("{} is damaged; restore it from a backup", file.display()))
    }

    /// The name is sealed in, so that one secret's value can't be put in another's row.
    pub fn seal(&self, name: &SecretName, mut value: Vec<u8>) -> Result<Vec<u8>> {
        let nonce = self.sealing.seal_in_place_append_tag(Aad::from(name.as_str()), &mut value)?;
        Ok([&[FORMAT], &nonce.as_ref()[..], &value].concat())
    }

    pub fn unseal(&self, record: &SecretRecord) -> Result<Vec<u8>> {
        let open = || {
            let (nonce, sealed) = record.sealed.strip_prefix(&[FORMAT])?.split_first_chunk::<NONCE_LEN>()?;
            let mut value = sealed.to_vec();
            Some(
                self.sealing
                    .open_in_place(Nonce::from(nonce), Aad::from(record.name.as_str()), &mut value)
                    .ok()?
                    .to_vec(),
            )
        };
        open().with_context(|| format!("the secret {} was sealed with another {SECRETS_KEY}; restore that file, or set the secret again", record.name))
    }
}
