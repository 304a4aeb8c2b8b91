//! The fleet's recovery key, and the key of each repository, which follows from it.

use std::{fmt, str::FromStr};

use aes256ctr_poly1305aes::{Aes256CtrPoly1305Aes, aead::Aead};
use anyhow::{Context, Result};
use aws_lc_rs::hmac::{self, HMAC_SHA256, HMAC_SHA512};
use rustic_core::{Credentials, repofile::MasterKey};
use serde::{Deserialize, Serialize};

use crate::in_hex;

const DIGITS: usize = 64;

/// Its text is also the password of every repository, for stock restic.
#[derive(Clone, Serialize, Deserialize)]
pub struct RecoveryKey(String);

/// Opens one repository, and tells nothing of any other.
#[derive(Clone, Serialize, Deserialize)]
pub struct RepositoryKey(pub Vec<u8>);

fn derive(algorithm: hmac::Algorithm, secret: &[u8], purpose: &str) -> Vec<u8> {
    hmac::sign(&hmac::Key::new(algorithm, secret), purpose.as_bytes()).as_ref().to_vec()
}

impl RecoveryKey {
    /// From the key that seals the fleet's secrets, so that any backup of the master opens its snapshots.
    pub fn derived_from(secret: &[u8]) -> Self {
        Self(in_hex(&derive(HMAC_SHA256, secret, "mcp recovery key")))
    }

    pub fn of_repository(&self, name: &str) -> RepositoryKey {
        RepositoryKey(derive(HMAC_SHA512, self.0.as_bytes(), &format!("mcp repository {name}")))
    }

    /// Tells one fleet's remote from another's. It is no secret.
    pub fn fingerprint(&self) -> String {
        in_hex(&derive(HMAC_SHA256, self.0.as_bytes(), "mcp fingerprint"))
    }
}

impl fmt::Display for RecoveryKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.as_bytes().chunks(8).map(String::from_utf8_lossy)).join("-"))
    }
}

impl FromStr for RecoveryKey {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let digits = String::from_iter(text.chars().filter(|it| it.is_alphanumeric())).to_ascii_lowercase();
        let is_key = digits.len() == DIGITS && digits.bytes().all(|it| it.is_ascii_hexdigit());
        is_key
            .then_some(Self(digits))
            .context("that is not a recovery key, which is eight groups of eight hex digits")
    }
}

impl RepositoryKey {
    fn bytes(&self) -> Result<&[u8; 64]> {
        self.0[..].try_into().context("a repository's key is 64 bytes")
    }

    /// A stored blob is a nonce, the ciphertext and a MAC.
    pub(crate) fn decrypt(&self, blob: &[u8]) -> Result<Vec<u8>> {
        let (nonce, rest) = blob.split_first_chunk::<16>().context("a blob is cut short")?;
        let cipher = Aes256CtrPoly1305Aes::new(self.bytes()?.into());
        cipher.decrypt(nonce.into(), rest).ok().context("a blob fails its MAC check")
    }

    pub(crate) fn credentials(&self) -> Result<Credentials> {
        let bytes = self.bytes()?;
        let mut key = MasterKey::new();
        (key.encrypt, key.mac.k, key.mac.r) = (bytes[..32].into(), bytes[32..48].into(), bytes[48..].into());
        Ok(Credentials::Masterkey(key))
    }
}
